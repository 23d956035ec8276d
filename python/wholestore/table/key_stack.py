"""Keyed tables as one, for a step. Gradients keep their keys, so rows may move until then."""

import math
import operator
from collections.abc import Sequence
from typing import Self

import torch

from wholestore.bindings import key_ledger
from wholestore.exchange.keys import (
    KeyBatch,
    KeyExchange,
    Uncounted,
)
from wholestore.exchange.meter import StackMeter
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.push import Gradients, Push
from wholestore.memory.partition import Partition
from wholestore.table.call_gradient import Trace
from wholestore.table.ids.finder import Finder, members_on
from wholestore.table.table import Table

_MOST_MAPS = 64

_identity, _keys_of = operator.attrgetter("job", "number"), operator.attrgetter("ids")
_ledger_of = operator.attrgetter("ids.ledger")


class KeyStack:
    """A rank's shard of the stack is its slots of the first table, then of the second, and so on.

    Where the tables are mapped, keys become such ids before they travel, and the rest is as for
    plain tables. Otherwise they travel as they are, and their owners do that.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables, self._job = tables, tables[0].job
        self._members = {_identity(table): member for member, table in enumerate(tables)}
        self._maps: dict[object, torch.Tensor | None] = {}
        self._meters = [table.shards.meter for table in tables]
        self._finder = Finder(self._job, len(tables), range(len(tables)), tables[0].exchanges, True)
        self._pieces: list[int] = []
        self.meter: StackMeter | None = None
        self._by_key: KeyExchange | None = None
        if tables[0].exchanges:
            row_bytes = 4 * math.prod(tables[0].row.shape)
            self._by_key = KeyExchange.counting(self._job, self._meters, row_bytes)

    @property
    def exchange(self) -> Self:
        return self

    def join(self, traces: Sequence[Trace]) -> torch.Tensor:
        """As for a `Stack`. `push` follows with the result."""
        keys, runtime = list(map(_keys_of, self._tables)), self._job.runtime
        keys[0].check_outside_graphs()
        if self._finder.follow(keys) and self._finder.pieces != self._pieces:
            self._number()
        batches = [KeyBatch(t.ids, t.table_of, self._map_of(t), True) for t in traces]
        if self._by_key is not None:
            batch = KeyBatch.joined(batches or [KeyBatch(runtime.empty((0,), torch.int64))])
            self._route = self._by_key.route_batch(batch)
            return self._route.ids
        if len(batches) == 1:
            return self._finder.find(batches[0])
        sizes = [batch.size for batch in batches]
        slots = runtime.empty((sum(sizes),), torch.int64)
        for batch, part in zip(batches, slots.split(sizes) if sizes else (), strict=True):
            self._finder.find(batch, part)
        return slots

    def push(self, gradients: Gradients) -> Push:
        if self._by_key is None:
            return Push(self.owners, gradients)
        route = vars(self).pop("_route")
        push = Push(route.owners, gradients._replace(route=route, reserves_for=0), self._to_slots)
        push.counted = False  # unlike a route that a lookup has left
        return push

    def _to_slots(self, _: Owners, keys: list[torch.Tensor]) -> tuple[Owners, torch.Tensor]:
        batch = KeyBatch.arrived(torch.cat(keys))
        return self.owners, self._finder.find(batch._replace(trained_only=True))

    def _number(self) -> None:
        """Whenever an index has grown."""
        job, pieces, tables = self._job, self._finder.pieces, len(self._tables)
        if self._by_key is not None:
            counts = [pieces[-1] * (rank == job.rank) for rank in range(job.size)]
            self.owners, first = Owners(job, Partition.from_counts(counts), Uncounted()), 0
        else:
            if self.meter is not None:
                self.meter.flush()
                for meter in self._meters:
                    meter.pending.remove(self.meter.flush)
            self.meter = StackMeter(job.runtime.upload(int64_tensor(pieces)), self._meters)
            self.owners = Owners(job, Partition(tuple(pieces[::tables])), self.meter)
            first = job.rank * tables
        self.first_rows = [piece - pieces[first] for piece in pieces[first : first + tables]]
        self._pieces = pieces

    def _map_of(self, trace: Trace) -> torch.Tensor | None:
        """Where its tables lie in the stack."""
        key = tuple(map(_identity, trace.tables)), trace.trained
        if key not in self._maps:
            members = [self._members.get(t, -1) if on else -1 for t, on in zip(*key, strict=True)]
            if len(self._maps) == _MOST_MAPS:
                self._maps.clear()
            self._maps[key] = members_on(self._job.runtime, members)
        return self._maps[key]


def end_steps(tables: Sequence[Table]) -> None:
    """An optimizer has used up the gradients of these keyed tables' lookups so far."""
    key_ledger.end_steps(list(map(_ledger_of, tables)))
