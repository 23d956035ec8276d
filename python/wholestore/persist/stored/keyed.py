"""Keys in a checkpoint: arrays of them and of their usage, in the order of the table's rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from wholestore.bindings.key_ledger import shares
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError
from wholestore.exchange.keys import owners_of
from wholestore.memory.partition import Partition
from wholestore.memory.rows import Rows
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import extents_of, read_array
from wholestore.persist.writing.own_rows import Shard
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.ids.key_set import KeySet, key_set_of, rearranging
from wholestore.table.ids.keys import FixedKeys, KeyRules, Keys, keys_of
from wholestore.table.ids.slots import Column, KeySlots
from wholestore.table.ids.usage import scores_of
from wholestore.table.shards.disk_files import DiskFiles
from wholestore.table.table import RowBlock, Table


def add_keys(shards: dict[str, Shard], tables: Mapping[str, Table]) -> None:
    """Adds the arrays of keyed tables, once for those that share keys."""
    described: dict[Keys, dict[str, Any]] = {}

    def describe(
        name: str, keys: torch.Tensor | None, usage: Column | None, partition: Partition, rank: int
    ) -> dict[str, Any]:
        (first, end), names = partition.range_of(rank), {}
        for part, numbers in ("keys", keys), ("uses", usage.tensor if usage else None):
            if numbers is not None:
                names[part] = f"{name}{part}"
                while names[part] in shards:
                    names[part] += "~"
                layout = {"dtype": "int64", "shape": [partition.rows]}
                own = numbers[: end - first]
                shards[names[part]] = Shard(layout, first, end - first, own, by_key=True)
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
        shards[name] = replace(
            shards[name], layout=shards[name].layout | {"keyed": described[keys]}
        )


def saved_rules(manifest: Manifest, array: str) -> tuple[KeyRules, int]:
    """And the seed."""
    saved = manifest.arrays[array]["keyed"]
    return KeyRules(*(saved[field] for field in KeyRules._fields)), saved["seed"]


def keys_on_disk(job: Job, manifest: Manifest, array: str) -> FixedKeys:
    """All of them, for rows that stay in their files. Reading them so checks their blocks."""
    name, count = (
        manifest.arrays[array]["keyed"]["held"]["arrays"]["keys"],
        manifest.layout(array)[1][0],
    )
    extents, replaced = extents_of(manifest, name)
    files = DiskFiles(extents, 8, replaced)

    def parts() -> Iterator[torch.Tensor]:
        for first in range(0, count, step := rows_per_chunk(32)):
            places = torch.arange(first, min(first + step, count), device=CPU)
            files.read(places, keys := host_empty(places.shape, torch.int64))
            yield keys

    return FixedKeys.of(job, *saved_rules(manifest, array), count, parts())


class SavedKeys(NamedTuple):
    """As `SavedIds`, with where each lies among the saved rows, and in that order."""

    keys: torch.Tensor
    places: torch.Tensor
    uses: torch.Tensor | None

    @classmethod
    def read(cls, job: Job, manifest: Manifest, entry: Mapping[str, Any] | None) -> "SavedKeys":
        """A rank has one range of the hash, so it reads only the saved ranks that overlap it."""
        arrays = entry["arrays"] if entry else {}
        starts = [0, *itertools.accumulate(entry["counts"] if entry else ())]
        ranks, none = len(starts) - 1, job.runtime.empty((0,), torch.int64)
        span = range(
            starts[job.rank * ranks // job.size], starts[-(-(job.rank + 1) * ranks // job.size)]
        )
        keys, places, uses = [none], [none], [none]

        def read(array: str, part: range) -> torch.Tensor:
            read_array(
                manifest, array, part.start, numbers := host_empty((len(part),), torch.int64)
            )
            return job.runtime.upload(numbers)

        for first in range(0, len(span), step := rows_per_chunk(64)):
            found = read(arrays["keys"], part := span[first : first + step])
            own = (owners_of(job, found) == job.rank).nonzero()[:, 0]
            keys.append(found[own])
            places.append(own + part.start)
            if "uses" in arrays:
                uses.append(read(arrays["uses"], part)[own])
        return cls(
            torch.cat(keys), torch.cat(places), torch.cat(uses) if "uses" in arrays else None
        )

    @property
    def ids(self) -> torch.Tensor:
        return self.keys

    def covers(self, table: Table) -> bool:
        return True

    def held_by(self, table: Table) -> "SavedKeys":
        return self.among(table.ids.slots_of(self.keys) >= 0)

    def includes(self, table: Table, ids: torch.Tensor) -> torch.Tensor:
        ids = table.runtime.upload(ids)
        return ((table.ids.slots_of(ids) >= 0) & (table.ids.owners_of(ids) == table.job.rank)).cpu()

    def place_in(self, table: Table) -> None:
        return None

    def blocks(
        self, runtime: Runtime, read: Callable[[range], torch.Tensor], step: int
    ) -> Iterator[RowBlock]:
        end = int(self.places[-1]) + 1 if len(self.places) else 0
        firsts = torch.arange(0, end + step, step, device=runtime.device)
        for low, high in itertools.pairwise(torch.searchsorted(self.places, firsts).tolist()):
            if low < high:
                places = self.places[low:high]
                rows = read(span := range(int(places[0]), int(places[-1]) + 1))
                chosen = Rows.of(runtime, runtime.upload(rows)).take(places - span.start)
                yield RowBlock(self.keys[low:high], chosen)

    def among(self, chosen: torch.Tensor) -> "SavedKeys":
        uses = None if self.uses is None else self.uses[chosen]
        return SavedKeys(self.keys[chosen], self.places[chosen], uses)

    def best(self, count: int, policy: str) -> "SavedKeys":
        """Those that eviction would leave."""
        if count >= len(self.keys):
            return self
        order = self.keys.argsort(descending=True)
        if self.uses is not None:
            order = order[scores_of(self.uses[order], policy).argsort(descending=True, stable=True)]
        return self.among(order[:count].sort().values)


def own_saved_keys(operation: str, manifest: Manifest, array: str, table: Table) -> SavedKeys:
    """Collective. As many as the table's capacity holds, unless it shares another's keys."""
    job, entry = table.job, manifest.arrays[array]["keyed"]["held"]
    with job.vote(operation) as vote:
        saved = SavedKeys.read(job, manifest, entry)
        counts = vote.send_counts([len(saved.keys)] * job.size)
    if sum(counts.value) != sum(entry["counts"]):
        raise InvalidValueError(f"{operation}: the keys of {array} do not lie with their owners")
    keys = keys_of(table)
    if (
        table.is_companion
        or keys.rules.capacity is None
        or keys.rules.capacity >= sum(counts.value)
    ):
        return saved
    with job.vote(operation):
        return saved.best(shares(keys.rules.capacity, counts.value)[job.rank], keys.rules.evict)


def count_lacking(operation: str, table: Table, saved: SavedKeys) -> int:
    """Collective. How many of all ranks' saved keys the table does not hold."""
    with table.job.vote(operation) as vote:
        own = int((table.ids.slots_of(saved.keys) < 0).sum())
        counts = vote.send_counts([own] * table.job.size)
    return sum(counts.value)


def restore_keys(
    operation: str, manifest: Manifest, array: str, table: Table, saved: SavedKeys
) -> None:
    """Collective. The table then has just these keys. Those that it had keep their slots."""
    entry, keys, shards = manifest.arrays[array]["keyed"], key_set_of(table), table.shards
    with rearranging(operation, keys):
        restore_clock(keys, entry)
        _restore(keys.slots, saved, None if shards.paged else shards.blank())
        restore_waiting(keys, manifest, entry)


def restore_clock(keys: KeySet, entry: Mapping[str, Any]) -> None:
    """Before the keys of a saved table, and their usage, take the place of these."""
    has_uses = "uses" in entry["held"]["arrays"]
    keys.seed, keys.slots.step_began = entry["seed"], 0
    keys.clock = entry["clock"] if has_uses else max(keys.clock, entry["clock"])
    keys.uses_since_aging = entry.get("uses_since_aging", 0)
    keys.slots.spare_anew()


def restore_waiting(keys: KeySet, manifest: Manifest, entry: Mapping[str, Any]) -> None:
    if (waiting := keys.slots.waiting) is not None:
        # Only these can be too many, where ranks are merged.
        saved = SavedKeys.read(keys.job, manifest, entry.get("waiting"))
        _restore(waiting, saved.best(waiting.capacity, "lru"), None)


def add_state_keys(operation: str, table: Table, saved: SavedKeys, adds: bool) -> None:
    """Collective, for an optimizer's state. No key goes, and an unsaved one's state begins anew."""
    keys, shards = key_set_of(table), table.shards
    with rearranging(operation, keys):
        held = keys.slots.find(saved.keys) >= 0
        if int(held.sum()) < keys.slots.count:
            shards.renew()
        if adds and not held.all():
            keys.slots.add(saved.keys[~held])


def _restore(slots: KeySlots, saved: SavedKeys, blank: object) -> None:
    unsaved = torch.ones(slots.count + 1, dtype=torch.bool, device=slots.runtime.device)
    found = slots.find(saved.keys)
    unsaved[found] = False  # -1 is the spare last
    slots.apply(slots.prepare(unsaved[:-1].nonzero()[:, 0], saved.keys[found < 0]), blank)
    if slots.usage is not None and saved.uses is not None:
        slots.usage.rows.scatter(slots.find(saved.keys), saved.uses, assume_unique=True)
