"""The rows of an array that one rank saves, in their stored form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from wholestore.comm.job import Job
from wholestore.device.host import CPU, as_bytes, host_empty, make_room, to_host, typed
from wholestore.memory.partition import Partition
from wholestore.persist.stored.data_files import with_rows
from wholestore.persist.stored.values import Array
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.dtensors import whole
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.ids.keys import Keys
from wholestore.table.ids.slots import SlotColumn
from wholestore.table.table import Table


@dataclass(frozen=True)
class OwnRows:
    layout: dict[str, Any]  # the whole array's entry in a manifest, without its files
    first: int
    count: int
    tensor: torch.Tensor  # without rows, if they have to be fetched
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
        return math.prod(self.tensor.shape[1:]) * self.tensor.itemsize

    def captured(self) -> Self:
        """With a copy on the host, which takes `tensor.nbytes`, unless the rows never change."""
        if self.may_change:
            return replace(self, tensor=self.span(0, self.count), fetch=None)
        rows = to_host(self.tensor, host_empty(self.tensor.shape, self.tensor.dtype))
        return replace(self, tensor=rows)

    def span(self, start: int, stop: int) -> torch.Tensor:
        """Contiguous and on the host, and a copy only if it has to be. Rows count from 0."""
        if self.fetch is not None:
            return self.take(torch.arange(start, min(stop, self.count), device=CPU))
        rows = self.tensor[start:stop]
        if rows.is_cpu and rows.is_contiguous():
            return rows
        return to_host(rows, torch.empty(rows.shape, dtype=rows.dtype, device=CPU))

    def take(self, ids: torch.Tensor) -> torch.Tensor:
        """A copy on the host, for ascending int64 ids on the host."""
        if self.fetch is not None:
            return self.fetch(ids)
        rows = self.tensor if self.tensor.is_contiguous() else self.span(0, self.count)
        size = self.row_bytes
        raw, taken = as_bytes(rows).view(self.count, -1), host_empty((len(ids), size), torch.uint8)
        if raw.is_cpu:
            torch.index_select(raw, 0, ids, out=taken)
        else:
            step = rows_per_chunk(size)
            for some, part in zip(ids.split(step), taken.split(step), strict=True):
                to_host(raw.index_select(0, some.to(raw.device)), part)
        return typed(taken, (len(ids), *rows.shape[1:]), rows.dtype)


def add_keys(saved: dict[str, OwnRows], tables: Mapping[str, Table]) -> None:
    """Adds the arrays of keyed tables, once for those that share keys."""
    described: dict[Keys, dict[str, Any]] = {}

    def describe(
        name: str,
        keys: torch.Tensor | None,
        usage: SlotColumn | None,
        partition: Partition,
        rank: int,
    ) -> dict[str, Any]:
        (first, end), names = partition.range_of(rank), {}
        for part, numbers in ("keys", keys), ("uses", usage.tensor if usage else None):
            if numbers is not None:
                names[part] = f"{name}{part}"
                while names[part] in saved:
                    names[part] += "~"
                layout = {"dtype": "int64", "shape": [partition.rows]}
                rows = numbers[: end - first]
                saved[names[part]] = OwnRows(layout, first, end - first, rows, by_key=True)
        return {"counts": partition.counts, "arrays": names}

    for name, table in tables.items():
        if not isinstance(keys := table.ids, Keys):
            continue
        if keys not in described:
            rank, own = table.job.rank, table.ids.listing().keys
            entry = described[keys] = {**keys.rules._asdict(), "seed": keys.seed}
            entry |= {"clock": keys.clock, "uses_since_aging": keys.uses_since_aging}
            entry["held"] = describe(f"{name}:", own, keys.usage, table.partition, rank)
            if waiting := keys.waiting:
                waiting.check_intact()
                arrays = waiting.keys, waiting.usage, Partition.from_counts(waiting.counts)
                entry["waiting"] = describe(f"{name}:waiting_", *arrays, rank)
        saved[name] = replace(saved[name], layout=saved[name].layout | {"keyed": described[keys]})


def room_to_join(job: Job, dtensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """For FSDP's tensors, on rank 0. It belongs in a vote: no rank may fail between all-gathers."""
    if job.rank > 0 or not dtensors:
        return {}
    make_room(sum(each.numel() * each.dtype.itemsize for each in dtensors.values()))
    return {name: torch.empty(t.shape, dtype=t.dtype, device=CPU) for name, t in dtensors.items()}


def joined(dtensors: Mapping[str, Any], room: Mapping[str, torch.Tensor]) -> dict[str, OwnRows]:
    """Collective. One at a time, so that a GPU never holds more."""
    for name, dtensor in dtensors.items():
        tensor = whole(dtensor)
        if name in room:
            room[name].copy_(tensor)
    return {name: OwnRows.of(tensor) for name, tensor in room.items()}


def _layout(dtype: torch.dtype, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
