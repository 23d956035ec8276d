"""Keyed tables in a checkpoint: rows by slot, beside arrays of their keys and usage."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from wholestore.comm.job import Job
from wholestore.device.host import host_empty
from wholestore.errors import InvalidValueError
from wholestore.exchange.keys import owners_of
from wholestore.memory.partition import Partition
from wholestore.memory.rows import Rows
from wholestore.persist.manifest import Manifest
from wholestore.persist.parts import read_array
from wholestore.persist.shards import Shard
from wholestore.store.keyed.key_set import KeyRules, KeySet, changing
from wholestore.store.keyed.slots import Column, KeySlots
from wholestore.store.keyed.table import KeyedTable
from wholestore.store.keyed.usage import Usage
from wholestore.store.table import Table
from wholestore.tensor.create import rows_per_chunk
from wholestore.tensor.keyed import KeyedTensor, build_keyed
from wholestore.tensor.whole_tensor import table_of


def add_keys(shards: dict[str, Shard], tables: Mapping[str, Table]) -> None:
    """Adds the arrays of keyed tables, once for those that share keys."""
    described: dict[KeySet, dict[str, Any]] = {}

    def add(name: str, numbers: torch.Tensor, partition: Partition, rank: int) -> str:
        while name in shards:
            name += "~"
        first, count = partition.starts[rank], partition.counts[rank]
        layout = {"dtype": "int64", "shape": [partition.rows]}
        shards[name] = Shard(layout, first, count, numbers[:count])
        return name

    def describe(
        name: str, slots: KeySlots, usage: Usage | None, partition: Partition, rank: int
    ) -> dict[str, Any]:
        slots.check_intact()
        arrays = {"keys": slots.keys} | ({"uses": usage.column.tensor()} if usage else {})
        names = {part: add(f"{name}{part}", a, partition, rank) for part, a in arrays.items()}
        return {"counts": partition.counts, "arrays": names}

    for name, table in tables.items():
        if not isinstance(table, KeyedTable):
            continue
        keys, rank = table.key_set, table.job.rank
        if not keys.counts_known:
            raise InvalidValueError(
                f"a change to the keys of {name} was interrupted; call remove([]) on every rank, "
                "so that the ranks count them again"
            )
        if keys not in described:
            entry = described[keys] = {**keys.rules._asdict(), "seed": keys.seed}
            entry["clock"] = keys.clock
            entry["held"] = describe(f"{name}:", keys.slots, keys.usage, keys.partition, rank)
            if waiting := keys.waiting:
                entry["waiting"] = describe(
                    f"{name}:waiting_", waiting.slots, waiting.usage, keys.waiting_partition, rank
                )
        shards[name] = replace(
            shards[name], layout=shards[name].layout | {"keyed": described[keys]}
        )


def check_keyed(manifest: Manifest, array: str, target: object) -> bool:
    """Whether a keyed table is to be filled, which then takes the saved number of rows."""
    if manifest.is_keyed(array) != isinstance(target, KeyedTensor):
        saved, given = ("a", "only a") if manifest.is_keyed(array) else ("no", "no")
        raise InvalidValueError(
            f"{array} was saved as {saved} keyed table, and fills {given} keyed table"
        )
    if not isinstance(target, KeyedTensor):
        return False
    if (count := manifest.layout(array)[1][0]) > (target.capacity or count):
        raise InvalidValueError(
            f"{array} has {count} keys, which a capacity of {target.capacity} cannot hold"
        )
    return True


def open_keyed(job: Job, manifest: Manifest, array: str, location: str) -> KeyedTensor:
    """Collective."""
    if location == "disk":
        raise InvalidValueError(f"open: {array} is a keyed table, which cannot stay on disk")
    saved = manifest.arrays[array]["keyed"]
    rules = KeyRules(*(saved[field] for field in KeyRules._fields))
    tensor = build_keyed(job, "open", location, manifest.stored_row(array), rules, saved["seed"])
    load_keyed("open", manifest, array, table_of(tensor, array))
    return tensor


def load_keyed(operation: str, manifest: Manifest, array: str, table: Table) -> None:
    """Collective. The table, and any that shares its keys, then has just the saved keys."""
    assert isinstance(table, KeyedTable)
    saved, keys = manifest.arrays[array]["keyed"], table.key_set
    with changing(operation, [keys]):
        keys.seed, keys.step_began = saved["seed"], None
        held = _SavedKeys(table.job, manifest, saved["held"])
        keys.clock = saved["clock"] if "uses" in held.arrays else max(keys.clock, saved["clock"])
        held.restore(keys.slots, keys.usage, {array: table.source.column})
        if keys.waiting is not None:
            waiting = _SavedKeys(table.job, manifest, saved.get("waiting"))
            waiting.restore(keys.waiting.slots, keys.waiting.usage, {})
    if keys.partition.rows != sum(saved["held"]["counts"]):
        raise InvalidValueError(f"{operation}: the keys of {array} do not lie with their owners")


class _SavedKeys:
    """A rank has one range of the hash, so it reads only the saved ranks that overlap with it."""

    def __init__(self, job: Job, manifest: Manifest, entry: Mapping[str, Any] | None) -> None:
        self._job, self._manifest = job, manifest
        self.arrays: Mapping[str, str] = entry["arrays"] if entry else {}
        starts = [0, *itertools.accumulate(entry["counts"] if entry else ())]
        ranks = len(starts) - 1
        self._first = starts[job.rank * ranks // job.size]
        self._end = starts[-(-(job.rank + 1) * ranks // job.size)]

    def restore(self, slots: KeySlots, usage: Usage | None, columns: dict[str, Column]) -> None:
        if usage is not None:
            usage.forget_candidates()
            columns = columns | (
                {self.arrays["uses"]: usage.column} if "uses" in self.arrays else {}
            )
        step = rows_per_chunk(64 + sum(column.row.size for column in columns.values()))
        unsaved = torch.ones(slots.count + 1, dtype=torch.bool, device=slots.runtime.device)
        count = 0
        for _, keys, _ in self._own(step, slots.most):
            unsaved[slots.find(keys)], count = False, count + len(keys)  # -1 is the spare last
        slots.reserve(count)
        slots.drop(unsaved[:-1].nonzero()[:, 0])
        for span, keys, places in self._own(step, slots.most):
            new = keys[slots.find(keys) < 0]
            slots.replace(new[:0], new, next(iter(columns.values()), None))
            targets = slots.find(keys)
            for array, column in columns.items():
                rows = Rows.of(slots.runtime, self._read(array, span)).take(places)
                column.rows.scatter(targets, rows, assume_unique=True)

    def _own(self, step: int, most: int) -> Iterator[tuple[range, torch.Tensor, torch.Tensor]]:
        """Spans of the saved rows, each with this rank's keys and their places in the span.

        Only waiting keys can be more than `most`, where ranks are merged.
        """
        for first in range(self._first, self._end, step):
            keys = self._read(self.arrays["keys"], span := range(first, self._end)[:step])
            places = (owners_of(self._job, keys) == self._job.rank).nonzero()[:most, 0]
            most -= len(places)
            yield span, keys[places], places.contiguous()

    def _read(self, array: str, span: range) -> torch.Tensor:
        dtype, (_, *row_shape) = self._manifest.layout(array)
        rows = host_empty((len(span), *row_shape), dtype)
        read_array(self._manifest, array, span.start, rows)
        return self._job.runtime.upload(rows)
