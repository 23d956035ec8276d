"""Filling tables from part files, and writing them. All of it is collective."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from wholestore.checks import MAX_ROWS, whole_number
from wholestore.comm.job import Job
from wholestore.compat.wholegraph._checks import checking
from wholestore.compat.wholegraph._window import RoundRobin, Window
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError
from wholestore.formats.open import PathLike
from wholestore.formats.source import Source
from wholestore.formats.wholegraph_parts import (
    Drafts,
    count_rows,
    get_part_file_list,
    get_part_file_name,
    open_parts,
)
from wholestore.persist.from_files import read_rows
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.table import pausing_workers


class Load(NamedTuple):
    window: Window
    files: PathLike | Iterable[PathLike]
    allow_padding: bool
    round_robin_size: int = 0


def part_files(job: Job, prefix: PathLike, count: int | None) -> list[str]:
    with checking(job, "load", True):
        return get_part_file_list(prefix, job.size if count is None else count)


def own_part_file(job: Job, prefix: PathLike) -> str:
    return get_part_file_name(prefix, job.rank, job.size)


def read_files(job: Job, operation: str, loads: Sequence[Load]) -> None:
    """Checks all the files before it changes a row."""
    with job.section(operation):
        with job.vote(operation) as vote:
            job.runtime.synchronize()
            for load in loads:
                load.window.stored.writable()
            sources = [open_parts(x.files, x.window.table.dtype, x.window.shape[1:]) for x in loads]
            deals = [
                _check_rows(job, load, parts) for load, parts in zip(loads, sources, strict=True)
            ]
            vote.signature = (
                f"{[count_rows(parts) for parts in sources]} rows in the files, {deals}"
            )
        pause = pausing_workers(job, operation, [load.window.stored for load in loads])
        with pause, job.vote(operation):
            for load, parts, deal in zip(loads, sources, deals, strict=True):
                target, first = load.window.local(load.window.table.memory_location == "cpu")
                if deal is None:
                    _read_run(parts, first, target)
                else:
                    _read_dealt(parts, deal, job.rank, target)
        job.barrier(operation)


def write_files(job: Job, operation: str, files: Sequence[tuple[Window, PathLike]]) -> None:
    """Replaces no file until every rank has all of its own on the disk."""
    with job.section(operation), Drafts() as drafts:
        job.barrier(operation)
        pause = pausing_workers(job, operation, [window.stored for window, _ in files])
        with pause, job.vote(operation) as vote:
            for window, file in files:
                drafts.write(file, [window.local(window.table.memory_location == "cpu")[0]])
            targets = vote.share(drafts.targets)
        with job.vote(operation):
            for rank in job.hosts.neighbours:
                if rank != job.rank and (shared := {*targets.value[rank]} & {*drafts.targets}):
                    raise InvalidValueError(
                        f"several ranks write {min(shared)}; give each a file of its own"
                    )
            drafts.commit()


def _check_rows(job: Job, load: Load, sources: list[Source]) -> RoundRobin | None:
    found, rows = count_rows(sources), load.window.shape[0]
    deal, dealt = None, load.window.round_robin
    spare_rows = MAX_ROWS if load.allow_padding else load.window.cache_padding  # for each file
    if whole_number("round_robin_size", load.round_robin_size):
        deal = RoundRobin(found, job.size, load.round_robin_size)
        rows = (dealt and dealt.rows) or (found if deal.share * job.size == rows else rows)
    if not rows <= found <= rows + (0 if deal else spare_rows * len(sources)):
        cause = (
            "a file is missing or cut short"
            if found < rows
            else "a cache has padded them, for which pass allow_padding=True"
        )
        which = f" from {sources[0].path} on" if sources else ""
        raise InvalidValueError(
            f"the {len(sources)} files{which} hold {found} rows, but the table has {rows}; "
            f"unless the dtype or the columns differ, {cause}"
        )
    if deal and deal.dealt_to(job.rank) > len(load.window.local(False)[0]):
        raise InvalidValueError(f"round robin needs a table of {deal.share * job.size} rows")
    return deal


def _read_run(sources: list[Source], first: int, target: torch.Tensor) -> None:
    if target.is_contiguous():
        return read_rows(sources, first, target, lambda _: None)
    for piece in target.split(rows_per_chunk(target[:1].nbytes)):
        piece.copy_(_staged(sources, first, len(piece)))
        first += len(piece)


def _read_dealt(sources: list[Source], deal: RoundRobin, rank: int, target: torch.Tensor) -> None:
    # Small blocks are read along with the other ranks' between them, which saves system calls.
    blocks = max(1, rows_per_chunk(target[:1].nbytes * deal.ranks) // deal.block)
    for done in range(0, deal.dealt_to(rank), blocks * deal.block):
        end = min(done + blocks * deal.block, deal.dealt_to(rank))
        ids = deal.ids_of(rank, torch.arange(done, end, device=CPU))
        first, last = int(ids[0]), int(ids[-1])
        target[done:end].copy_(_staged(sources, first, last + 1 - first)[ids - first])


def _staged(sources: list[Source], first: int, count: int) -> torch.Tensor:
    rows = host_empty((count, *sources[0].shape[1:]), sources[0].dtype)
    read_rows(sources, first, rows, lambda _: None)
    return rows
