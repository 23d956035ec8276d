"""The rows of an array that one rank saves, in their stored form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from wholestore.device.host import CPU, as_bytes, host_empty, to_host, typed
from wholestore.persist.stored.values import Array
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.whole_tensor import WholeTensor, table_of


@dataclass(frozen=True)
class Shard:
    layout: dict[str, Any]  # the whole array's entry in a manifest, without its files
    first: int
    count: int
    rows: torch.Tensor  # none, if they have to be fetched
    fetch: Callable[[torch.Tensor], torch.Tensor] | None = None  # `take`, where there is no view
    by_key: bool = False  # whether each rank has a list of its own, in which rows come and go
    may_change: bool = False  # whether what `fetch` gives may

    @classmethod
    def of(cls, array: Array) -> Self:
        """This rank's rows of a table, or all of a tensor."""
        if not isinstance(array, WholeTensor):
            rows = with_rows(array)
            return cls(_layout(array.dtype, array.shape), 0, len(rows), rows)
        table = table_of(array, "table")
        row, listing, shards = table.codec.stored, table.ids.listing(), table.shards
        layout = _layout(row.dtype, (len(array), *row.shape)) | table.codec.description()
        first, view = table.row_range[0], table.stored_view(listing)
        if view is not None:
            return cls(layout, first, listing.size, view, None, table.keyed)
        listing = listing._replace(
            keys=None, slots=None if listing.slots is None else listing.slots.cpu()
        )
        return cls(
            layout,
            first,
            listing.size,
            host_empty((0, *row.shape), row.dtype),
            lambda places: shards.on_host(listing.slots_at(places)),
            table.keyed,
            shards.why_read_only is None,
        )

    @property
    def row_bytes(self) -> int:
        return math.prod(self.rows.shape[1:]) * self.rows.itemsize

    def captured(self) -> Self:
        """With a copy on the host, which takes `rows.nbytes`, unless the rows never change."""
        if self.may_change:
            return replace(self, rows=self.span(0, self.count), fetch=None)
        rows = to_host(self.rows, host_empty(self.rows.shape, self.rows.dtype))
        return replace(self, rows=rows)

    def span(self, start: int, stop: int) -> torch.Tensor:
        """Contiguous and on the host, and a copy only if it has to be. Rows count from 0."""
        if self.fetch is not None:
            return self.take(torch.arange(start, min(stop, self.count), device=CPU))
        rows = self.rows[start:stop]
        if rows.is_cpu and rows.is_contiguous():
            return rows
        return to_host(rows, torch.empty(rows.shape, dtype=rows.dtype, device=CPU))

    def take(self, ids: torch.Tensor) -> torch.Tensor:
        """A copy on the host, for ascending int64 ids on the host."""
        if self.fetch is not None:
            return self.fetch(ids)
        rows = self.rows if self.rows.is_contiguous() else self.span(0, self.count)
        size = self.row_bytes
        raw, taken = as_bytes(rows).view(self.count, -1), host_empty((len(ids), size), torch.uint8)
        if raw.is_cpu:
            torch.index_select(raw, 0, ids, out=taken)
        else:
            step = rows_per_chunk(size)
            for some, part in zip(ids.split(step), taken.split(step), strict=True):
                to_host(raw.index_select(0, some.to(raw.device)), part)
        return typed(taken, (len(ids), *rows.shape[1:]), rows.dtype)


def with_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() else tensor[None]


def _layout(dtype: torch.dtype, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
