"""Changes that all ranks make to a table as to one tensor. Each is collective, and is made once."""

from typing import Any

import torch

from wholestore import _torch
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.initial_rows import reset_rows
from wholestore.nn.weights.torch_functions import TorchCall, plain_copy
from wholestore.nn.weights.trainable import Trainable
from wholestore.table.copies import rows_per_block
from wholestore.table.front.create import digest_of
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import RowBlock, Table, pausing_workers

_OPERATION = "a write to a weight"


def write_rows(trained: Trainable, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """All ranks pass the same ids. Rank 0's rows count, as DDP's would."""
    table, job = trained.table, trained.table.job
    with job.section(_OPERATION):
        with job.publishing(_OPERATION) as vote:  # so that all reads are over
            table.writable()
            vote.signature = (
                f"{table.name}, ids with the checksum {job.size > 1 and digest_of(ids)}"
            )
        step = rows_per_block(table)
        for first in range(0, len(ids), step):
            part = slice(first, first + step * (job.rank == 0))
            trained.front.scatter(rows[part], ids[part])
        job.barrier(_OPERATION)


def write_random(trained: Trainable, call: TorchCall) -> None:
    """For a table too large to draw whole on each rank. The rows depend on one seed."""
    if call.kwargs.get("generator") is not None:
        raise InvalidValueError(
            f"{call.name} with a generator draws the whole table on each rank; leave the "
            "generator out, or raise weight.read_limit"
        )
    with trained.table.job.section(call.name):
        first, mean = call.first, call.argument(1, "mean", default=0)
        deviation = call.argument(2, "std", default=1)
        if call.name == "normal_" and mean == 0 and deviation > 0:
            reset_rows(trained.front, deviation=deviation)  # which writes no row to a disk
        else:
            reset_rows(trained.front, lambda block: call.run(lambda t: block if t is first else t))


@_torch.without_grad
def write_elements(trained: Trainable, call: TorchCall) -> None:
    """Each owner applies the call to its rows, a block at a time."""
    table, job, target = trained.table, trained.table.job, call.first
    with job.section(call.name):
        # Reading an operand may be collective, and so comes before the vote.
        operands = {id(t): _operand(table, t, call.name) for t in call.tensors() if t is not target}
        with job.publishing(call.name) as vote:  # so that all reads are over
            table.writable()
            vote.signature = table.name
            for operand in operands.values():
                if not isinstance(operand, Table):
                    _check_fits(table, operand, call.name)
        with pausing_workers(job, call.name, [table]), table.shards.rewriting(call.name):
            done = 0
            for ids, stored in table.blocks(rows_per_block(table)):
                rows = stored.to(target.dtype, copy=True) if _widens(trained) else stored.clone()
                parts = {key: _part(table, each, done, ids) for key, each in operands.items()}
                call.run(lambda tensor: parts.get(id(tensor), rows))  # noqa: B023
                table.put(RowBlock(ids, rows.to(stored.dtype)))
                done += len(ids)
            expire_cache(table)


@_torch.without_grad
def follow_keys(target: WholeTensor, source: WholeTensor, call: TorchCall) -> None:
    """A copy or an average has its source's keys. One that is new begins with the source's row."""
    with table_of(target, "target").job.section(call.name):
        _follow_keys(target, front_of(table_of(source, "source")), call)


def _follow_keys(target: Any, source: Any, call: TorchCall) -> None:
    table, given = table_of(source, "source"), (call.first, call.argument(1, "src", "end"))
    with table.job.publishing(call.name) as vote:
        vote.signature = f"{table_of(target, 'target').name}, {table.name}"
        own, keys, step = target.local_keys(), source.local_keys(), rows_per_block(table)
        most = vote.greatest(len(keys))
    target.remove(own[~source.contains(own)])
    for first in range(0, most.value[0], step):
        part = keys[first : first + step]
        theirs, ours, held = source.gather(part), target.gather(part), target.contains(part)
        rows = {id(given[1]): theirs.to(ours), id(given[0]): ours}
        call.run(lambda tensor: rows.get(id(tensor), tensor))  # noqa: B023
        ours[~held] = theirs.to(ours)[~held]
        target.scatter(ours, part)
    table.job.barrier(call.name)


def expire_cache(table: Table) -> None:
    """After the owner has written its shard directly."""
    if (cache := table.caching.cache) is not None:
        cache.expire()


def _widens(trained: Trainable) -> bool:
    dtype = trained.lookup_dtype
    return dtype is not None and dtype.itemsize > trained.table.row.dtype.itemsize


def _operand(table: Table, tensor: torch.Tensor, operation: str) -> Table | torch.Tensor:
    """A table whose shards lie as those of the target do, or else a plain tensor."""
    if isinstance(tensor, WholeTensor) and _lie_alike(table, other := table_of(tensor, "operand")):
        return other
    plain: torch.Tensor = plain_copy(tensor, operation)
    return plain


def _lie_alike(table: Table, other: Table) -> bool:
    if table.keyed or other.keyed:
        return other.ids is table.ids
    same_ranks = other.job is table.job and other.partition == table.partition
    return same_ranks and other.row.shape == table.row.shape


def _check_fits(table: Table, operand: torch.Tensor, operation: str) -> None:
    def broadcasts(*shape: int) -> bool:
        pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
        return operand.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)

    if table.keyed and not broadcasts(1, *table.row.shape):
        raise InvalidTypeError(
            f"{operation} pairs rows by their place, which a keyed table's do not have; use "
            "local_keys(), gather() and scatter()"
        )
    if not broadcasts(*(shape := (table.count, *table.row.shape))):
        raise InvalidValueError(f"{tuple(operand.shape)} does not fit a table of {shape}")


def _part(
    table: Table, operand: Table | torch.Tensor, done: int, ids: range | torch.Tensor
) -> torch.Tensor:
    if isinstance(operand, Table):
        return operand.span(operand.ids.listing(), done, done + len(ids), operand.row.dtype)
    if isinstance(ids, range) and operand.dim() > len(table.row.shape) and len(operand) > 1:
        operand = operand[ids.start : ids.stop]
    return operand.to(table.runtime.device) if operand.dim() else operand
