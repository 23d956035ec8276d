"""Show the build, the GPUs and the memory limits, and try each memory type."""

import argparse
import importlib.metadata
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

import wholestore as ws
from wholestore.apps.cli.ranks import add_ranks_argument, run_on_ranks
from wholestore.bindings.backend import instruction_set
from wholestore.checks import size_text
from wholestore.device.cuda import CUDA_LIBRARY
from wholestore.device.limits import host_allowances
from wholestore.device.select import why_no_cuda
from wholestore.memory.placement import MEMORY_LOCATIONS, MEMORY_TYPES
from wholestore.table.shards.disk_files import USES_IO_URING, direct_block


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ranks_argument(parser, default="torchrun's, else one for each GPU and at least 2")


def run(options: argparse.Namespace) -> None:
    try:
        trials = run_on_ranks(try_memory_types, options.ranks, fewest=2)
    except ws.WholeStoreError as error:
        trials = [f"none, since the ranks did not run: {error}"]
    if trials is None:
        return
    sections = {"Build": _build(), "GPUs": _gpus(), "Memory": _limits(), "Memory types": trials}
    for title, lines in sections.items():
        print(title, *lines, sep="\n  ")


def try_memory_types(comm: ws.Communicator) -> list[str]:
    rows = torch.arange(1000 * 8).view(1000, 8)
    ids = torch.arange(999, -1, -1)
    lines = [f"tried on {comm.size} ranks, the first on {comm.device}"]
    last_reason = None
    for location in MEMORY_LOCATIONS:
        for memory_type in MEMORY_TYPES:
            try:
                table = ws.from_tensor(
                    comm, rows, memory_type=memory_type, memory_location=location
                )
                verdict = "works" if table[ids].cpu().equal(rows[ids]) else "gives wrong rows"
                if memory_type == "auto":
                    verdict += f", as {table.memory_type}"
            except ws.WholeStoreError as error:
                reason = str(error).partition(": ")[2]
                verdict = "no: as above" if reason == last_reason else f"no: {reason}"
                last_reason = reason
            lines.append(f"{memory_type + ' on ' + location:<20} {verdict}")
    return lines


def _build() -> Iterator[str]:
    python = platform.python_version()
    yield f"wholestore {ws.__version__}, Python {python}, torch {torch.__version__}"
    threads = torch.get_num_threads()
    yield f"CPU backend: {instruction_set()} on {platform.machine()}, {threads} threads"
    yield f"CUDA backend: {'built' if CUDA_LIBRARY.exists() else 'not built'}"
    installed = importlib.metadata.packages_distributions()
    for module in ("rmm", "cupy", "torch_geometric"):
        names = installed.get(module)
        yield f"{module}: {importlib.metadata.version(names[0]) if names else 'not installed'}"


def _gpus() -> Iterator[str]:
    if reason := why_no_cuda():
        yield f"none can be used: {reason}"
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for gpu in gpus:
        card = torch.cuda.get_device_properties(gpu)
        peers = [str(p) for p in gpus if p != gpu and torch.cuda.can_device_access_peer(gpu, p)]
        yield (
            f"{gpu}: {card.name}, sm_{card.major}{card.minor}, {size_text(card.total_memory)}, "
            f"peer access to {', '.join(peers) or 'none'}"
        )


def _limits() -> Iterator[str]:
    for allowance in host_allowances():
        yield f"{allowance.name} has {size_text(allowance.free)} free"
    for name, limit in (
        ("open files", resource.RLIMIT_NOFILE),
        ("bytes of locked memory", resource.RLIMIT_MEMLOCK),
        ("bytes of address space", resource.RLIMIT_AS),
    ):
        soft, _ = resource.getrlimit(limit)
        yield f"{name}: {'unlimited' if soft == resource.RLIM_INFINITY else soft}"
    reader = "by io_uring" if USES_IO_URING else "on threads, since io_uring is not available"
    try:
        direct = f"in this folder {'with' if direct_block(Path()) else 'without'} O_DIRECT"
    except OSError:  # it may not write here
        direct = "with O_DIRECT where their file system has it"
    yield f"tables on disk are read {reader}, {direct}"
    yield "/dev/shm is not used, so its size does not matter"
