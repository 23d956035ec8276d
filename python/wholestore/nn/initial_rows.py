"""Random rows, which depend on a seed and the row's id alone."""

import math
from collections.abc import Callable
from typing import Any

import torch

from wholestore._torch import NO_TORCH_FUNCTION, with_grad_mode
from wholestore.device.host import CPU, as_bytes
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.table.front.create import draw_seed, rows_per_chunk
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.ids.key_set import KeySet
from wholestore.table.table import RowBlock, pausing_workers

Init = Callable[[torch.Tensor], object]

_BLOCK_BYTES = 4 * 2**20  # seeded results depend on it


def reset_rows(
    weight: WholeTensor,
    init: Init | None = None,
    padding: int | None = None,
    deviation: float | None = None,
) -> None:
    """Collective. Without `init`, numbered rows are normal with that deviation, by default 1."""
    table = table_of(weight, "weight")
    with table.job.publishing("reset_parameters") as vote:  # so that all reads are over
        shards = table.writable()
        if table.keyed and (init, deviation) != (None, None):
            raise InvalidTypeError(
                "the rows of a keyed table's later keys could not follow `init`; leave it out"
            )
        if init is None and not (weight.dtype.is_floating_point or weight.dtype.is_complex):
            raise InvalidTypeError(f"a table of {weight.dtype} needs an `init`")
        vote.signature, seeds = f"{table.name}, default {init is None}", draw_seed(vote)
    pause = pausing_workers(table.job, "reset_parameters", [table])
    with pause, table.job.publishing("reset_parameters"):
        if isinstance(keys := table.ids, KeySet):
            keys.reseed(seeds.value[0], shards)
        else:
            if init is None:
                fill_with_normal(weight, seeds.value[0], (deviation or 1) ** -2)
            else:
                _fill_with(weight, seeds.value[0], init)
            zero_row(weight, padding)
        if (cache := table.caching.cache) is not None:
            cache.expire()


def fill_with_normal(weight: WholeTensor, seed: int, precision: float) -> None:
    """This rank's rows, with the variance 1 / `precision`."""
    table = table_of(weight, "weight")
    if table.row.size:
        table.shards.fill_normal(seed, (precision * (2 if weight.dtype.is_complex else 1)) ** -0.5)


def _fill_with(weight: WholeTensor, seed: int, init: Init) -> None:
    """This rank's rows, from blocks that begin at the same ids on any number of ranks."""
    table, (first, end) = table_of(weight, "weight"), weight.row_range
    dtype = torch.promote_types(weight.dtype, torch.float32) if weight.dtype.itemsize > 1 else None
    step = rows_per_chunk(4 * math.prod(weight.shape[1:]), _BLOCK_BYTES)
    for start in range(first - first % step, end if end > first and table.row.size else 0, step):
        shape = (min(step, len(weight) - start), *weight.shape[1:])
        block = torch.zeros(shape, dtype=dtype or torch.float32, device=CPU)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + start // step)
            with_grad_mode(False, init, passed := _PartOfTable.of(block, len(weight)))
        if passed.numel() != block.numel():
            raise InvalidValueError("init must fill its tensor in place, element by element")
        low, high = max(start, first), min(start + step, end)
        table.put(RowBlock(range(low, high), block[low - start : high - start]))


def zero_row(weight: WholeTensor, row: int | None) -> None:
    first, end = weight.row_range
    if row is not None and first <= row < end:
        zeros = torch.empty((1, *weight.shape[1:]), dtype=weight.dtype, device=CPU)
        as_bytes(zeros).zero_()
        table_of(weight, "weight").put(RowBlock(range(row, row + 1), zeros))


class _PartOfTable(torch.Tensor):
    """`size(0)` gives the whole table's rows, from which xavier and kaiming take their scale."""

    rows: int

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, block: torch.Tensor, rows: int) -> "_PartOfTable":
        made = block.as_subclass(cls)
        made.rows = rows
        return made

    def size(self, dim: Any = None) -> Any:
        return self.rows if dim == 0 else super().size() if dim is None else super().size(dim)
