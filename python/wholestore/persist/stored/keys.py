"""The keys of a saved table: arrays of them and of their usage, in the order of its rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wholestore.bindings.key_group import shares
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.comm.transport import Payload
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError
from wholestore.exchange.keys import owners_of
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Place, Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.persist.stored.data_files import DataFiles
from wholestore.persist.stored.ids import INT64, NO_VALUES, SavedIds, ids_of
from wholestore.persist.stored.parts import ArrayInParts
from wholestore.persist.stored.well_formed import check_key_rules, require
from wholestore.table.codecs import Codec
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.keyed_tensor import build_keyed
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.ids.fixed_keys import FixedKeys
from wholestore.table.ids.keys import KeyRules, keys_of, scores_of
from wholestore.table.shards.disk_files import DiskFiles
from wholestore.table.table import RowBlock, Table


class OwnKeys(NamedTuple):
    """As `OwnIds`, with where each lies among the saved rows, and in that order."""

    keys: torch.Tensor
    places: torch.Tensor
    uses: torch.Tensor | None

    @property
    def ids(self) -> torch.Tensor:
        return self.keys

    def covers(self, table: Table) -> bool:
        return True

    def held_by(self, table: Table) -> "OwnKeys":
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

    def among(self, chosen: torch.Tensor) -> "OwnKeys":
        uses = None if self.uses is None else self.uses[chosen]
        return OwnKeys(self.keys[chosen], self.places[chosen], uses)

    def best(self, count: int, policy: str) -> "OwnKeys":
        """Those that eviction would leave."""
        if count >= len(self.keys):
            return self
        order = self.keys.argsort(descending=True)
        if self.uses is not None:
            order = order[scores_of(self.uses[order], policy).argsort(descending=True, stable=True)]
        return self.among(order[:count].sort().values)


class KeyList(NamedTuple):
    """The keys that have a row, or those that await admission, one saving rank's after another."""

    counts: list[int]  # by saving rank
    arrays: dict[str, ArrayInParts]  # "keys", and "uses" where those are kept

    def own(self, job: Job) -> OwnKeys:
        """A rank has one range of the hash, so it reads only the saved ranks that overlap it."""
        starts, has_uses = [0, *itertools.accumulate(self.counts)], "uses" in self.arrays
        ranks, none = len(self.counts), job.runtime.empty((0,), torch.int64)
        span = range(
            starts[job.rank * ranks // job.size], starts[-(-(job.rank + 1) * ranks // job.size)]
        )
        keys, places, uses = [none], [none], [none]

        def read(array: str, part: range) -> torch.Tensor:
            self.arrays[array].read(part.start, numbers := host_empty((len(part),), torch.int64))
            return job.runtime.upload(numbers)

        for first in range(0, len(span), step := rows_per_chunk(64)):
            found = read("keys", part := span[first : first + step])
            own = (owners_of(job, found) == job.rank).nonzero()[:, 0]
            keys.append(found[own])
            places.append(own + part.start)
            if has_uses:
                uses.append(read("uses", part)[own])
        return OwnKeys(torch.cat(keys), torch.cat(places), torch.cat(uses) if has_uses else None)


class SavedKeys(SavedIds):
    keyed, only_fills = True, "was saved as a keyed table, and fills only a keyed table"

    def __init__(self, name: str, entries: Mapping[str, Any], data: DataFiles) -> None:
        super().__init__(name, entries, data)
        self.described = entries[name]["keyed"]
        self.capacity = self.described["capacity"]

        def key_list(listed: Mapping[str, Any]) -> KeyList:
            arrays = {
                role: ArrayInParts(array, entries[array], SavedIds(array, entries, data), data)
                for role, array in listed["arrays"].items()
            }
            return KeyList(listed["counts"], arrays)

        self.held = key_list(self.described["held"])
        self.waiting = key_list(self.described.get("waiting", {"counts": [], "arrays": {}}))
        self.waiting_arrays = [array.name for array in self.waiting.arrays.values()]
        self.arrays = [*self.described["held"]["arrays"].values(), *self.waiting_arrays]

    @property
    def numbering(self) -> object:
        return self.described["held"]["arrays"], len(self.held.counts)

    def marked(self) -> list[Any]:
        return [self.held.arrays["keys"].entry]

    def check(self, history: Sequence[Any]) -> None:
        check_key_rules(self.described)
        whole_number("the clock", self.described["clock"])
        whole_number("the uses since aging", self.described.get("uses_since_aging", 0))
        for counts, arrays in [self.held, self.waiting][: 1 + ("waiting" in self.described)]:
            layout = "int64", [sum(whole_number("a count of keys", count) for count in counts)]
            fits = all(
                (its.entry["dtype"], its.entry["shape"]) == layout for its in arrays.values()
            )
            require(
                fits and "keys" in arrays, f"the keys of {self.name} are not as many as it counts"
            )
            for array in arrays.values():
                array.check()
        require(sum(self.held.counts) == self.count, f"{self.name} has not a key for each row")
        for piece in history:
            whole_number(f"a rank of {self.name}", piece["rank"], 0, len(self.held.counts) - 1)

    def own(self, table: Table) -> OwnKeys:
        return self.held.own(table.job)

    def claim(self, operation: str, table: Table) -> OwnKeys:
        """As many as the table's capacity holds, unless it shares another's keys."""
        job, capacity = table.job, table.ids.capacity
        with job.vote(operation) as vote:
            own = self.own(table)
            counts = vote.send_counts([len(own.keys)] * job.size)
        if sum(counts.value) != self.count:
            raise InvalidValueError(
                f"{operation}: the keys of {self.name} do not lie with their owners"
            )
        if table.is_companion or capacity is None or capacity >= self.count:
            return own
        with job.vote(operation):
            return own.best(shares(capacity, counts.value)[job.rank], keys_of(table).rules.evict)

    def new_table(
        self,
        job: Job,
        codec: Codec,
        partition: Partition,
        placement: Placement,
        asked: tuple[str, str | Place],
    ) -> Table:
        return table_of(build_keyed(job, "open", *asked, codec, *self._rules()), self.name)

    def fixed(self, job: Job, partition: Partition) -> FixedKeys:
        """Every rank reads them all, which checks their blocks."""
        keys_at, step = self.open(), rows_per_chunk(32)
        parts = (
            keys_at(torch.arange(first, min(first + step, self.count), device=CPU))
            for first in range(0, self.count, step)
        )
        return FixedKeys.of(job, *self._rules(), self.count, parts)

    def open(self) -> Callable[[torch.Tensor], torch.Tensor]:
        extents, replaced = self.held.arrays["keys"].extents()
        files = DiskFiles(extents, 8, replaced)

        def keys_at(places: torch.Tensor) -> torch.Tensor:
            files.read(places, keys := host_empty(places.shape, torch.int64))
            return keys

        return keys_at

    def own_pieces(self, table: Table, pieces: Sequence[Any], row: RowFormat) -> list[RowBlock]:
        blocks = super().own_pieces(table, pieces, row)
        are_own = len(self.held.counts) % table.job.size == 0
        return blocks if are_own or not pieces else [_to_owners(table.job, blocks, row)]

    def _share_of(
        self, table: Table, piece: Mapping[str, Any], row: RowFormat
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Ranks whose range of the hash overlaps a saving rank's divide its pieces among them."""
        rank, size, count = table.job.rank, table.job.size, piece["count"]
        bounds = (r * len(self.held.counts) - piece["rank"] * size for r in (rank, rank + 1))
        if span := range(*(count * min(max(bound, 0), size) // size for bound in bounds)):
            keys = self._data.numbers(piece["ids"], count, span)
            if row is NO_VALUES:
                yield keys, keys.new_empty((len(keys), 0), dtype=row.dtype)
            else:
                yield keys, self._data.rows(piece["values"], row, count, span)

    def _rules(self) -> tuple[KeyRules, int]:
        """And the seed."""
        rules = KeyRules(*(self.described[field] for field in KeyRules._fields))
        return rules, self.described["seed"]


def _to_owners(job: Job, blocks: list[RowBlock], row: RowFormat) -> RowBlock:
    """Collective."""
    runtime = job.runtime

    def room(count: int) -> list[torch.Tensor]:
        return [runtime.empty((count, *each.shape), each.dtype) for each in (INT64, row)]

    with job.vote("load") as vote:
        keys = torch.cat([room(0)[0], *map(ids_of, blocks)])
        owners, order = owners_of(job, keys).sort()
        sent, places, start = room(len(keys)), order.argsort(), 0
        sent[0].copy_(keys[order])
        for _, rows in blocks if row.size else ():
            Rows.of(runtime, sent[1]).scatter(
                places[start : (start := start + len(rows))], rows, True
            )
        counts = owners.bincount(minlength=job.size).tolist()
        arrivals = vote.send_counts(counts)
    blocks.clear()
    with job.vote("load"):
        received = room(sum(arrivals.value))
    payloads = [
        Payload(out, counts, into, arrivals.value, each.size)
        for out, into, each in zip(sent, received, (INT64, row), strict=True)
        if each.size
    ]
    with job.channel.committed("load"):
        job.transport.start("load", payloads)()
    return RowBlock(*received)
