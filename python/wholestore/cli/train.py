"""Train a GNN to classify nodes or links, from one sharded copy of a graph and its features."""

import argparse
import dataclasses
import importlib.util
import json
from pathlib import Path

from wholestore.cli.ranks import add_ranks_argument, at_least, run_on_ranks
from wholestore.comm.communicator import Communicator
from wholestore.errors import BackendError
from wholestore.memory.placement import MEMORY_LOCATIONS, MEMORY_TYPES
from wholestore.training.settings import Report, Settings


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
    add_ranks_argument(parser, default="torchrun's, else one for each GPU, else 1")
    add("--model", choices=("sage", "gcn"), default="sage", help="default: sage")
    add("--task", choices=("node", "link"), default="node", help="default: node")
    add("--sampler", choices=("neighbor", "shadow"), default="neighbor", help="default: neighbor")
    add("--memory-type", choices=MEMORY_TYPES, default="auto", help="default: auto")
    add("--memory-location", choices=MEMORY_LOCATIONS, default="cpu", help="default: cpu")
    add(
        "--fanouts",
        type=_fanouts,
        default=[25, 10],
        metavar="N,N",
        help="neighbours to sample at each hop, one layer a hop; write --fanouts=-1,-1 for all "
        "(default: 25,10)",
    )
    add("--batch-size", type=at_least(1), default=1024, help="seeds for each rank (default: 1024)")
    add("--epochs", type=at_least(1), help="default: 40, and 2 for links")
    add("--seed", type=at_least(0), default=0, help="default: 0")
    add("--train-embedding", action="store_true", help="learn a row for each node, in place of x")
    add("--json", action="store_true", help="end with the results as one line of JSON")


def run(options: argparse.Namespace) -> None:
    if importlib.util.find_spec("torch_geometric") is None:
        raise BackendError("train needs PyG, from the extra `train`; run `pip install '.[train]'`")
    options.epochs = options.epochs or (2 if options.task == "link" else 40)
    settings = Settings(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Settings)})
    report = run_on_ranks(_train, options.ranks, settings)
    if report is None:
        return
    print(
        f"Test accuracy {report.test_accuracy:.1%}, from epoch {report.best_epoch} "
        f"(validation {report.validation_accuracy:.1%}).\n"
        f"An epoch took {1e3 * report.epoch_seconds:.1f} ms: "
        f"sampling {1e3 * report.sample_seconds:.1f}, gathering {1e3 * report.gather_seconds:.1f}, "
        f"computing {1e3 * report.compute_seconds:.1f}. "
        f"The tables were {report.memory_type} on {report.memory_location}."
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(report)))


def _train(comm: Communicator, settings: Settings) -> Report:
    from wholestore.training.trainer import Trainer  # PyG takes seconds to import

    return Trainer(comm, settings).run()


def _fanouts(text: str) -> list[int]:
    try:
        fanouts = [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        fanouts = []
    if not fanouts or min(fanouts) < -1:
        raise argparse.ArgumentTypeError(f"must be counts such as 25,10 (-1 for all), not {text!r}")
    return fanouts
