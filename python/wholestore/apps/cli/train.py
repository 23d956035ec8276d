"""Train a GNN to predict labels or links, from one sharded copy of a graph and its features."""

import argparse
import dataclasses
import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.cli.ranks import add_ranks_argument, at_least, run_on_mixed_ranks, run_on_ranks
from wholestore.apps.training import plot
from wholestore.apps.training.report import RunReport
from wholestore.apps.training.settings import DROPOUT, HIDDEN, LEARNING_RATE, Settings
from wholestore.memory.placement import MEMORY_LOCATIONS, MEMORY_TYPES
from wholestore.table.codecs import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="a folder from `wholestore convert`, or an .npz file of x, edge_index, y, train_idx, "
        "val_idx and test_idx (default: a generated graph)",
    )
    add(
        "--attach",
        metavar="NAME",
        help="train on what `wholestore serve NAME` holds, in place of DATA",
    )
    add_ranks_argument(parser, default="torchrun's, else one for each GPU, else 1")
    add("--cpu-ranks", type=at_least(0), metavar="C", help="ranks on cores of their own")
    add("--gpu-ranks", type=at_least(0), metavar="G", help="ranks on GPUs, which come first")
    add(
        "--balance",
        choices=("none", "static", "dynamic", "dynamic_hard"),
        help="split each batch evenly, by --shares or by speed (default with both kinds of rank: "
        "dynamic)",
    )
    add("--shares", type=_shares, metavar="N,N", help="each rank's, for --balance static")
    add("--model", choices=("sage", "gcn"), default="sage", help="default: sage")
    add("--task", choices=("node", "link"), default="node", help="default: node")
    add("--sampler", choices=("neighbor", "shadow"), default="neighbor", help="default: neighbor")
    add("--y-kind", choices=("classes", "numbers"), help="of an .npz file's y (default: classes)")
    add("--edge-type", metavar="NAME", help="the links to predict, on a typed graph")
    add_memory_arguments(parser)
    add("--quantize", choices=FORMATS, help="hold x in fewer bytes")
    add(
        "--cache-ratio",
        type=_ratio,
        default=0.0,
        metavar="R",
        help="the part of x, from 0 to 1, that each rank caches (default: 0)",
    )
    add(
        "--fanouts",
        type=_fanouts,
        default=[],
        metavar="N,N",
        help="neighbours to sample at each hop, one layer a hop; write --fanouts=-1,-1 for all "
        "(default: 25,10, and 25 for links with times)",
    )
    add("--batch-size", type=at_least(1), default=1024, help="seeds for each rank (default: 1024)")
    add(
        "--epochs",
        type=at_least(1),
        help="default: 40, and for links until validation stops rising",
    )
    add("--learning-rate", type=_rate, default=LEARNING_RATE, help="default: %(default)s")
    add(
        "--hidden",
        type=at_least(1),
        default=HIDDEN,
        help="the layers' width (default: %(default)s)",
    )
    add("--dropout", type=_dropout, default=DROPOUT, help="default: %(default)s")
    add("--seed", type=at_least(0), default=0, help="default: 0")
    add("--train-embedding", action="store_true", help="learn a row for each node, in place of x")
    add("--output", type=Path, metavar="DIR", help="save the best model there, and resume from it")
    add("--deterministic", action="store_true", help="on a GPU, add numbers in a fixed order")
    add("--all-known", action="store_true", help="state that a timed folder of 0.1 cannot leak")
    add("--plot", type=Path, metavar="FILE", help="draw the loss, the score and the times")
    add("--json", action="store_true", help="end with the results as one line of JSON")


def add_memory_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory-type", choices=MEMORY_TYPES, default="auto", help="default: auto")
    add(
        "--memory-location",
        choices=(*MEMORY_LOCATIONS, "disk"),
        default="cpu",
        help="with disk, x stays in its files and the rest is on cpu (default: cpu)",
    )


def require_pyg(command: str) -> None:
    if importlib.util.find_spec("torch_geometric") is None:
        raise ws.BackendError(
            f"{command} needs PyG, from the extra `train`; run `pip install '.[train]'`"
        )


def run(options: argparse.Namespace) -> None:
    require_pyg("train")
    if options.plot is not None:
        plot.check_plot(options.plot)
    settings = settings_of(options)
    if options.cpu_ranks is None and options.gpu_ranks is None:
        report = run_on_ranks(_train, options.ranks, settings)
    elif options.ranks is None:
        kinds = options.gpu_ranks or 0, options.cpu_ranks or 0
        report = run_on_mixed_ranks(_train, *kinds, settings)
    else:
        raise ws.InvalidValueError("pass either --ranks, or --cpu-ranks and --gpu-ranks")
    if report is None:
        return
    _print(report, settings)
    if options.plot is not None:
        plot.draw(report, options.plot)
    if options.json:
        print(json.dumps(report.as_json()))


def settings_of(options: argparse.Namespace) -> Settings:
    if options.edge_type is not None and options.task != "link":
        raise ws.InvalidValueError("--edge-type needs --task link")
    if options.y_kind is not None and options.task != "node":
        raise ws.InvalidValueError("--y-kind needs --task node")
    epochs = options.epochs or (None if options.task == "link" else 40)
    given: dict[str, Any] = vars(options) | {"epochs": epochs, "balance": _balance(options)}
    if options.attach is not None and options.data is not None:
        raise ws.InvalidValueError("pass either DATA or --attach")
    return Settings(**{field.name: given[field.name] for field in dataclasses.fields(Settings)})


def _print(report: RunReport, settings: Settings) -> None:
    print(*report.lines(), sep="\n")
    print(
        f"An epoch took {1e3 * report.epoch_seconds:.1f} ms: "
        f"sampling {1e3 * report.sample_seconds:.1f}, gathering {1e3 * report.gather_seconds:.1f}, "
        f"computing {1e3 * report.compute_seconds:.1f}. "
        f"{'x was' if settings.x_on_disk else 'The tables were'} {report.memory_type} on "
        f"{report.memory_location}."
    )
    if settings.balance is not None:
        shares = ", ".join(f"{share:.0%}" for share in report.shares)
        print(f"The ranks took {shares} of the last epoch's seeds.")
    if report.cache_hit_rate is not None:
        print(f"The cache held {report.cache_hit_rate:.1%} of the rows that rank 0 asked it for.")
    elif settings.cache_ratio:
        print("Rank 0 used no cache, which would have brought no row nearer to it.")
    if settings.output is not None:
        print(f"The best model is in {settings.output}, for `wholestore predict`.")


def _train(comm: ws.Communicator, settings: Settings) -> RunReport:
    from wholestore.apps.training.trainer import GnnTrainer  # PyG takes seconds to import

    return GnnTrainer(comm, settings).run()


def _balance(options: argparse.Namespace) -> str | list[float] | None:
    if options.shares is None:
        if options.balance == "static":
            raise ws.InvalidValueError("--balance static needs --shares, such as --shares 3,1")
        return options.balance or ("dynamic" if options.cpu_ranks and options.gpu_ranks else None)
    if options.balance not in (None, "static"):
        raise ws.InvalidValueError(f"--balance {options.balance} takes no --shares")
    return list(options.shares)


def _shares(text: str) -> list[float]:
    try:
        shares = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        shares = []
    if not 0 < sum(shares) < math.inf or min(shares) < 0:
        raise argparse.ArgumentTypeError(
            f"must be a share for each rank, such as 3,1, not {text!r}"
        )
    return shares


def _ratio(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be from 0 to 1, such as 0.2, not {text!r}")


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, such as 0.003, not {text!r}")
    return float(text)


def _dropout(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to below 1, such as 0.2, not {text!r}")
    return float(text)


def _fanouts(text: str) -> list[int]:
    try:
        fanouts = [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        fanouts = []
    if not fanouts or min(fanouts) < -1:
        raise argparse.ArgumentTypeError(f"must be counts such as 25,10 (-1 for all), not {text!r}")
    return fanouts
