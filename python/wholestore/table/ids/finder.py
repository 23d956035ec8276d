"""Finding the keys of any number of tables in one native call."""

import array
import math
import operator
import weakref
from collections.abc import Sequence

import torch

from wholestore.bindings.keys import SLOTS_OF_RANK, find_keys
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.exchange.fetch import Fetch, Served
from wholestore.exchange.keys import KeyBatch, KeyRouter
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE, Rows
from wholestore.table.ids.directory import NO_SHARD, Index
from wholestore.table.ids.key_set import KeySet
from wholestore.table.ids.keys import Keys, keys_of
from wholestore.table.table import Table

_layout_of = operator.attrgetter("layout")


class Finder:
    """For the tables with these `numbers`, among `count`. It keeps none of their memory alive.

    It finds the keys of all ranks, or only this rank's `own`. A slot is a table's, unless they are
    `stacked`: by rank, and then by table, with `pieces` saying where each begins.
    """

    def __init__(
        self, job: Job, count: int, numbers: Sequence[int], own: bool = False, stacked: bool = False
    ) -> None:
        self._job, self._count, self._numbers = job, count, numbers
        self._own, self._stacked = own, stacked
        self._layouts: list[int] = []
        self.pieces: list[int] = []

    def follow(self, keys: Sequence[Keys]) -> bool:
        """Before each call, which keeps these alive. Returns whether any has grown."""
        if (layouts := list(map(_layout_of, keys))) == self._layouts:
            return False
        indexes = list(map(self._indexes_of, keys))
        self._ranks, pieces = max(map(len, indexes)), [0]
        shards = [NO_SHARD] * (self._count * self._ranks)
        for rank in range(self._ranks):
            for number, its_keys, its in zip(self._numbers, keys, indexes, strict=True):
                owner = rank % len(its)  # read-only keys have one index for all ranks
                first = pieces[-1] if self._stacked else owner * SLOTS_OF_RANK
                shards[number * self._ranks + rank] = its[owner].native(first, its_keys.padding)
                pieces.append(pieces[-1] + its[owner].room + 1)
        self._shards = self._job.runtime.constant(b"".join(shards))
        self.pieces, self._layouts = pieces, layouts
        return True

    def find(self, batch: KeyBatch, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Each key's slot, or -1."""
        runtime = self._job.runtime
        slots = runtime.empty((batch.size,), torch.int64) if slots is None else slots
        find_keys(runtime.backend, self._shards, self._ranks, batch, slots)
        return slots

    def find_all(self, batches: Sequence[KeyBatch]) -> torch.Tensor:
        """The slots of one batch after another."""
        sizes = [batch.size for batch in batches]
        slots = self._job.runtime.empty((sum(sizes),), torch.int64)
        for batch, part in zip(batches, slots.split(sizes) if sizes else (), strict=True):
            self.find(batch, part)
        return slots

    def _indexes_of(self, keys: Keys) -> Sequence[Index]:
        if not self._own:
            return keys.directory().indexes
        assert isinstance(keys, KeySet)
        keys.slots.check_intact()
        return [keys.slots.index]


class KeyStage:
    """Stands in front of a lookup in those of a set's tables that have these `numbers`.

    Mapped tables give `slots_of` their keys. Other tables store the same rows, and give a `fetch`.
    """

    def __init__(self, tables: Sequence[Table], numbers: Sequence[int]) -> None:
        members = [tables[number] for number in numbers]
        job, exchanges, stored = members[0].job, members[0].exchanges, members[0].codec.stored
        self.numbers, self._runtime, self._keys = numbers, job.runtime, list(map(keys_of, members))
        self._finder = Finder(job, len(tables), numbers, own=exchanges, stacked=exchanges)
        if exchanges:
            self._shards = [table.shards for table in members]
            self._row = RowFormat(stored.dtype, (math.prod(stored.shape),))
            self._router = router_for(tables, job, (tuple(numbers), self._row.size))
            places = [number if number in numbers else -1 for number in range(len(tables))]
            self._members = members_on(job.runtime, places)
            self._of_pieces: list[int] | None = None

    def slots_of(self, batch: KeyBatch) -> torch.Tensor:
        """In each key's own table. The caller holds the key lock until it has read them."""
        self._keys[0].check_outside_graphs()
        self._finder.follow(self._keys)
        return self._finder.find(batch)

    def fetch(self, batch: KeyBatch) -> Fetch:
        """Inside a vote. The owners read the rows after any admission."""
        route = self._router.route_batch(batch._replace(members=self._members))
        self.follow()
        return Fetch(route, Served(self._read, self._own, self._row, self))

    def find(self, keys: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """As a `Locator`: among this rank's rows of all the tables."""
        self.follow()  # since a loader's thread may have met a call that moves keys
        return self._finder.find(KeyBatch.arrived(keys), slots)

    def follow(self) -> None:
        """Finds this rank's rows anew, if a table has grown."""
        self._finder.follow(self._keys)
        if self._of_pieces is not (pieces := self._finder.pieces):
            blocks = [shards.own_block() for shards in self._shards]
            addresses = [block.address for block in blocks]
            on_host = any(shards.own.view.on_host for shards in self._shards)
            self._own = Rows.in_pieces(self._runtime, self._row, addresses, pieces, blocks, on_host)
            self._of_pieces = pieces

    def _read(self, slots: torch.Tensor, out: torch.Tensor) -> None:
        self._own.gather(slots, out, NEGATIVE)


def key_stage(tables: Sequence[Table], numbers: Sequence[int]) -> KeyStage | None:
    """For tables of one kind. Numbered rows need none."""
    return KeyStage(tables, numbers) if tables[numbers[0]].keyed else None


def members_on(runtime: Runtime, members: Sequence[int]) -> torch.Tensor | None:
    """As a `KeyBatch` takes them."""
    if list(members) == list(range(len(members))):
        return None
    return runtime.constant(array.array("i", members).tobytes()).view(torch.int32)


def router_for(
    tables: Sequence[Table], job: Job, counted: tuple[tuple[int, ...], int] | None = None
) -> KeyRouter:
    """The same for the same set, since it remembers how much arrives.

    `counted` are the numbers of the tables whose rows travel, and the bytes of a row.
    """
    known = _routers.setdefault(next(table for table in tables if table.job is job), {})
    if (key := (tuple(table.number for table in tables), counted)) not in known:
        if counted is None:
            known[key] = KeyRouter(job, None, len(tables))
        else:
            meters = [t.shards.meter if n in counted[0] else None for n, t in enumerate(tables)]
            known[key] = KeyRouter.counting(job, meters, counted[1])
    return known[key]


_routers = weakref.WeakKeyDictionary[Table, dict[object, KeyRouter]]()
