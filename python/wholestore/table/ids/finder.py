"""Finding the keys of any number of tables in one native call."""

import array
import operator
import weakref
from collections.abc import Sequence

import torch

from wholestore.bindings.keys import SLOTS_OF_RANK, find_keys
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.exchange.fetch import Fetch
from wholestore.exchange.keys import KeyBatch, KeyExchange
from wholestore.exchange.route import Route
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE
from wholestore.table.ids.directory import NO_SHARD, Index
from wholestore.table.ids.key_set import KeySet
from wholestore.table.ids.keys import Keys, keys_of
from wholestore.table.ids.slots import NUMBER
from wholestore.table.stack import rows_in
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
        self._job, self._count, self.numbers = job, count, numbers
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
            for number, its_keys, its in zip(self.numbers, keys, indexes, strict=True):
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

    def _indexes_of(self, keys: Keys) -> Sequence[Index]:
        if not self._own:
            return keys.directory().indexes
        assert isinstance(keys, KeySet)
        keys.slots.check_intact()
        return [keys.slots.index]


class OwnRows:
    """This rank's rows, by key, of tables that store them alike."""

    def __init__(self, finder: Finder, tables: Sequence[Table], row: RowFormat) -> None:
        self.finder, self.row = finder, row
        self._keys, self._shards = list(map(keys_of, tables)), [table.shards for table in tables]
        self._of_pieces: list[int] | None = None

    def follow(self) -> None:
        self.finder.follow(self._keys)
        if self._of_pieces is not (pieces := self.finder.pieces):
            shards = self._shards
            blocks = [each.own_block() for each in shards]
            addresses, on_host = (
                [b.address for b in blocks],
                any(s.own.view.on_host for s in shards),
            )
            self._rows = rows_in(
                shards[0].job.runtime, addresses, pieces, self.row, blocks, on_host
            )
            self._of_pieces = pieces

    def read(self, keys: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
        self._rows.gather(self.finder.find(KeyBatch.arrived(keys), slots), out, NEGATIVE)


class KeyFetch(Fetch):
    """The rows of any number of tables' keys, which their owners read after any admission."""

    def __init__(self, route: Route, own: OwnRows) -> None:
        self.route, self.routes, self._own = route, [route], own
        self.finder, self.follow = own.finder, own.follow

    def prepare(self, vote: Vote) -> None:
        route = self.route
        self._set_aside(vote, self._own.row, NUMBER)
        self._slots = route.owners.runtime.empty((route.distinct - route.remote,), torch.int64)
        self.follow()

    def answer(self) -> None:
        route, inbox = self.route, self.inbox
        with route.owners.job.key_lock("gather"):
            self.follow()  # since a loader's thread may have met a call that moves keys
            self._own.read(route.own_rows, self._slots, self.rows[route.remote :])
            self._own.read(inbox.ids, inbox.arrays[1], inbox.rows)


def members_on(runtime: Runtime, members: Sequence[int]) -> torch.Tensor | None:
    """As a `KeyBatch` takes them."""
    if list(members) == list(range(len(members))):
        return None
    return runtime.constant(array.array("i", members).tobytes()).view(torch.int32)


def exchange_for(
    tables: Sequence[Table], job: Job, counted: tuple[tuple[int, ...], int] | None = None
) -> KeyExchange:
    """The same for the same set, since it remembers how much arrives.

    `counted` are the numbers of the tables whose rows travel, and the bytes of a row.
    """
    known = _exchanges.setdefault(next(table for table in tables if table.job is job), {})
    if (key := (tuple(table.number for table in tables), counted)) not in known:
        if counted is None:
            known[key] = KeyExchange(job, None, len(tables))
        else:
            meters = [t.shards.meter if n in counted[0] else None for n, t in enumerate(tables)]
            known[key] = KeyExchange.counting(job, meters, counted[1])
    return known[key]


_exchanges = weakref.WeakKeyDictionary[Table, dict[object, KeyExchange]]()
