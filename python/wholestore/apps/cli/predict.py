"""Write each node's prediction, embedding or best new links, from a model that train has saved."""

import argparse
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.cli.ranks import add_ranks_argument, at_least, run_on_ranks
from wholestore.apps.cli.train import add_memory_arguments, require_pyg
from wholestore.apps.prediction.writers import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the --output of train")
    add("output", type=Path, metavar="OUT", help="a .csv, .parquet or .npy file to write")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--embeddings", action="store_true", help="write the last hidden layer")
    either("--top", type=at_least(1), metavar="K", help="write each node's K best new links")
    add("--keep-existing", action="store_true", help="let --top offer links that a node has too")
    add("--node-type", metavar="NAME", help="whose embeddings to write, on a typed graph")
    add(
        "--data",
        type=Path,
        help="the data to score, such as from `convert --like DIR` (default: the run's own)",
    )
    add_ranks_argument(parser, default="torchrun's, else one for each GPU, else 1")
    add_memory_arguments(parser)


def run(options: argparse.Namespace) -> None:
    require_pyg("predict")
    check_output(options.output)
    given = {name: value for name, value in vars(options).items() if name not in ("run", "ranks")}
    if summary := run_on_ranks(_predict, options.ranks, given):
        print(summary)


def _predict(comm: ws.Communicator, given: dict[str, Any]) -> str:
    from wholestore.apps.prediction.predict import (  # PyG takes seconds to import
        PredictOptions,
        predict,
    )

    return predict(comm, PredictOptions(**given))
