"""Running a command on its own ranks, or on those that a launcher has started."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import wholestore as ws
from wholestore.checks import MAX_LAUNCHED_RANKS, whole_number
from wholestore.comm.rendezvous import find_launcher
from wholestore.device.select import launchers_local_rank, why_no_cuda
from wholestore.launching.ranks import Ranks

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
    if started := _launched():
        if ranks not in (None, started):
            raise ws.InvalidValueError(
                f"--ranks is {ranks}, but the launcher started {started}; leave it out"
            )
    else:
        ranks = ranks or max(fewest, 0 if device or why_no_cuda() else torch.cuda.device_count())
        if ranks > 1:
            return ws.launch(fn, ranks, *args, device=device)[0]
    return _run_here(fn, args, device)


def run_on_mixed_ranks(
    fn: Callable[..., Result], gpu_ranks: int, cpu_ranks: int, *args: Any
) -> Result | None:
    """The same, with so many ranks of each kind on each host, and each on cores of its own."""
    ranks = gpu_ranks + cpu_ranks
    if ranks == 0:
        raise ws.InvalidValueError(
            "--cpu-ranks and --gpu-ranks are both 0; ask for at least one rank"
        )
    if gpu_ranks and (reason := why_no_cuda()):
        raise ws.BackendError(f"--gpu-ranks is {gpu_ranks}, but {reason}")
    if not _launched():
        with Ranks(whole_number("the number of ranks", ranks, 1, MAX_LAUNCHED_RANKS)) as started:
            result: Result | None = started.run(_run_mixed, fn, args, gpu_ranks)[0]
            return result
    here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if here != ranks:
        raise ws.InvalidValueError(
            f"--cpu-ranks and --gpu-ranks add up to {ranks}, but the launcher started {here} here"
        )
    return _run_mixed(fn, args, gpu_ranks)


def _launched() -> int:
    """How many ranks a launcher has started. One task of srun or mpiexec may start its own."""
    launcher = find_launcher()
    return launcher.size if launcher and (launcher.size > 1 or "RANK" in os.environ) else 0


def _run_mixed(fn: Callable[..., Result], args: tuple[Any, ...], gpu_ranks: int) -> Result | None:
    def pinned(comm: ws.Communicator) -> Result:
        ws.pin_cores(comm)
        return fn(comm, *args)

    return _run_here(pinned, (), "cuda" if launchers_local_rank() < gpu_ranks else "cpu")


def _run_here(
    fn: Callable[..., Result], args: tuple[Any, ...], device: str | None
) -> Result | None:
    with ws.init(device=device) as comm:
        result = fn(comm, *args)
        comm.barrier()
        return result if comm.rank == 0 else None
