"""Running a command on its own ranks, or on those that a launcher has started."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from wholestore.comm.communicator import init
from wholestore.comm.launch import launch
from wholestore.comm.launchers import find_launcher
from wholestore.errors import InvalidValueError
from wholestore.runtime.select import why_no_cuda

Result = TypeVar("Result")


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 2**62:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to 2^62, not {text}")
        return int(text)

    return integer


def add_ranks_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--ranks", type=at_least(1), help=f"processes to start (default: {default})"
    )


def run_on_ranks(
    fn: Callable[..., Result],
    ranks: int | None,
    *args: Any,
    fewest: int = 1,
    device: str | None = None,
) -> Result | None:
    """Rank 0's result of `fn(comm, *args)`, in the one process that should print it."""
    launcher = find_launcher()
    if launcher is not None and (launcher.size > 1 or "RANK" in os.environ):
        started = launcher.size
        if ranks not in (None, started):
            raise InvalidValueError(
                f"--ranks is {ranks}, but the launcher started {started}; leave it out"
            )
    else:
        ranks = ranks or max(fewest, 0 if device or why_no_cuda() else torch.cuda.device_count())
        if ranks > 1:
            return launch(fn, ranks, *args, device=device)[0]
    with init(device=device) as comm:
        result = fn(comm, *args)
        comm.barrier()
        return result if comm.rank == 0 else None
