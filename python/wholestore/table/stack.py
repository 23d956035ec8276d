"""Tables as one, so that a lookup or a step costs little more for many than for one."""

import functools
import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch

from wholestore.bindings import key_ledger
from wholestore.bindings.pooling import stack_labelled_ids, stacked_tables
from wholestore.bindings.rows import stack_ids
from wholestore.exchange.bags import BagOwners
from wholestore.exchange.keys import KeyBatch, KeyRouter, Uncounted
from wholestore.exchange.meter import StackMeter
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.push import GradientRows, Gradients, Push
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.table.call_gradient import Trace
from wholestore.table.ids.finder import Finder, members_on
from wholestore.table.table import Table

_MOST_MAPS = 64

_identity = operator.attrgetter("job", "number")
_ids_of, _ledger_of = operator.attrgetter("ids"), operator.attrgetter("ids.ledger")


class Stack:
    """A rank's shard of the stack is its slots of the first table, then of the second, and so on.

    The tables have one job and one `stacking`, and on several ranks one width. The stack keeps
    none of them alive.

    Keys pass a finder first, which makes them the stack's ids: before they travel if the tables
    are mapped, and otherwise at their owners. Gradients keep their keys, so rows may move until
    the step, and the stack is laid out anew whenever an index has grown.
    """

    meter: StackMeter
    first_rows: list[int]  # of each table, in this rank's shard

    def __init__(self, tables: Sequence[Table]) -> None:
        job, count = tables[0].job, len(tables)
        self._tables, self._job, self._runtime = list(map(weakref.ref, tables)), job, job.runtime
        self._members = {_identity(table): member for member, table in enumerate(tables)}
        self.owners = [table.exchange.owners for table in tables]
        self._meters = [table.shards.meter for table in tables]
        self._exchange_type = type(tables[0].exchange)
        self._pieces: list[int] = []  # where each begins, by rank and then by table
        self._maps: dict[object, Any] = {}
        self._captured: dict[object, Any] = {}  # which a CUDA graph may read at any time
        self._finder: Finder | None = None
        self._router: KeyRouter | None = None  # where keys travel as they are
        if tables[0].keyed:
            self._finder = Finder(job, count, range(count), tables[0].exchanges, stacked=True)
            if tables[0].exchanges:
                self._router = KeyRouter.counting(job, self._meters, 4 * _width(tables[0]))
        else:
            starts = np.array([owners.partition.starts for owners in self.owners]).T
            pieces = np.concatenate([[0], np.diff(starts, axis=0).cumsum()])
            shifts = (pieces[:-1].reshape(job.size, count) - starts[:-1]).T.copy()
            views = [owners.view for owners in self.owners]
            self._shifted = list(zip(views, job.runtime.upload(int64_tensor(shifts)), strict=True))
            self._lay_out(pieces.tolist())
        # Whether an owner knows before a step's first vote how much memory it will need.
        self.reserves = self._router is None and not tables[0].shards.paged

    @classmethod
    def of(cls, tables: Iterable[Table]) -> Self:
        """The same one for the same tables, since it remembers how much arrives in an exchange."""
        # A GPU updates neighbours of one width and dtype in one launch.
        ordered = sorted(set(tables), key=lambda t: (_width(t), str(t.row.dtype), t.number))
        known = _stacks.setdefault(ordered[0], {})
        stack = known.get(key := tuple(table.number for table in ordered))
        if not isinstance(stack, cls) or stack.owners != [t.exchange.owners for t in ordered]:
            stack = known[key] = cls(ordered)
        return stack

    @property
    def tables(self) -> list[Table]:
        return [table for reference in self._tables if (table := reference()) is not None]

    @functools.cached_property
    def bag_owners(self) -> BagOwners:
        """For tables that each lie whole at one rank."""
        return BagOwners(self.exchange.owners, self.meter)

    def join(self, traces: Sequence[Trace]) -> torch.Tensor:
        """The stack's id for each id of the traces, or -1 where that trains none of its rows."""
        if (finder := self._finder) is not None:
            batches = self._batches(finder, traces)
            return finder.find(batches[0]) if len(batches) == 1 else finder.find_all(batches)
        if len(traces) == 1 and traces[0].table_of is not None:
            return self._join_labelled(
                traces[0], self._runtime.empty(traces[0].ids.shape, torch.int64)
            )
        members = [self._member_of(trace) for trace in traces]
        if len(self._tables) == 1 and members == [0] and traces[0].ids.dtype == torch.int64:
            return traces[0].ids
        joined = self._runtime.empty((sum(trace.ids.numel() for trace in traces),), torch.int64)
        first = 0
        for lone, group in groupby(zip(traces, members, strict=True), lambda x: x[1] is not None):
            run = list(group)
            for part in [run] if lone else ([each] for each in run):
                end = first + sum(trace.ids.numel() for trace, _ in part)
                out, first = joined if end - first == joined.numel() else joined[first:end], end
                if lone:
                    lookups = [(trace.ids, *self._shifted[member or 0]) for trace, member in part]
                    stack_ids(self._runtime.backend, lookups, out)
                else:
                    self._join_labelled(part[0][0], out)
        return joined

    def push(
        self,
        traces: Sequence[Trace],
        rows: Sequence[GradientRows],
        width: int,
        scale: float,
        reserves_for: int,
    ) -> Push:
        """Of the traces' gradients, which `Gradients` describes."""
        if self._router is not None and (finder := self._finder) is not None:
            batches = self._batches(finder, traces)
            batches = batches or [KeyBatch(self._runtime.empty((0,), torch.int64))]
            by_key = self._router.route_batch(KeyBatch.joined(batches))
            gradients = Gradients(by_key.ids, rows, width, scale, by_key)
            return Push(by_key.owners, gradients, functools.partial(self._find_arrived, finder))
        route = traces[0].routes.get(self) if len(traces) == 1 else None
        ids = self.join(traces) if route is None else route.ids
        return self.exchange.push(Gradients(ids, rows, width, scale, route, reserves_for))

    def map_of(self, tables: Sequence[Table], wanted: Sequence[bool]) -> Any:
        """Where those of a set's tables lie that are wanted, and the stack's.

        It is a tensor for `stacked`, or the `members` of a batch of keys.
        """
        key = tuple(map(_identity, tables)), tuple(wanted)
        if (found := self._maps.get(key, self)) is self:
            if len(self._maps) == _MOST_MAPS:
                self._maps.clear()
            found = self._maps[key] = (
                self._captured[key] if key in self._captured else self._map(*key)
            )
        if self._runtime.capturing():
            self._captured[key] = found
        return found

    def stacked(
        self, ids: torch.Tensor, table_of: torch.Tensor, tables: torch.Tensor, with_padding: bool
    ) -> torch.Tensor:
        """The stack's id for each labelled id of a set whose `map_of` is given, or else -1."""
        out = self._runtime.empty(ids.shape, torch.int64)
        stack_labelled_ids(self._runtime.backend, ids, table_of, tables, with_padding, out)
        return out

    def own_rows(self, row: RowFormat) -> Rows:
        """This rank's shard, if all tables store such rows in memory."""
        blocks = [table.shards.own_block() for table in self.tables]
        first, end = self.exchange.owners.own
        starts = [*self.first_rows, end - first]
        return self._rows_in([block.address for block in blocks], starts, row, blocks)

    def host_rows(self, row: RowFormat) -> Rows:
        """By the stack's ids, of which only those of this host's ranks may be read."""
        job, blocks = self.exchange.owners.job, [table.shards.blocks() for table in self.tables]
        addresses = [[0] * len(blocks)] * job.size
        for rank, its_blocks in zip(job.hosts.neighbours, zip(*blocks, strict=True), strict=True):
            addresses[rank] = [block.address for block in its_blocks]
        flat = [address for of_rank in addresses for address in of_rank]
        return _Metered(self._rows_in(flat, self._pieces, row, blocks), self.meter)

    def _rows_in(
        self, addresses: list[int], starts: list[int], row: RowFormat, keep: object
    ) -> Rows:
        on_host = any(table.placement.location == "cpu" for table in self.tables)
        return Rows.in_pieces(self._runtime, row, addresses, starts, keep, on_host)

    def _lay_out(self, pieces: list[int]) -> None:
        job, count = self._job, len(self._tables)
        if self._router is None:
            meter = StackMeter(job.runtime.upload(int64_tensor(pieces)), self._meters)
            owners, first = Owners(job, Partition(tuple(pieces[::count])), meter), job.rank * count
            if self._pieces:
                self.meter.retire()
            self.meter = meter
        else:  # the pieces are only this rank's
            counts = [pieces[-1] * (rank == job.rank) for rank in range(job.size)]
            owners, first = Owners(job, Partition.from_counts(counts), Uncounted()), 0
        self.first_rows = [piece - pieces[first] for piece in pieces[first : first + count]]
        self.exchange, self._pieces = self._exchange_type(owners), pieces

    def _map(self, tables: Sequence[Any], wanted: Sequence[bool]) -> torch.Tensor | None:
        members = [
            self._members.get(t, -1) if w else -1 for t, w in zip(tables, wanted, strict=True)
        ]
        if self._finder is not None:
            return members_on(self._runtime, members)
        shifted = [None if member < 0 else self._shifted[member] for member in members]
        return self._runtime.constant(stacked_tables(shifted))

    def _batches(self, finder: Finder, traces: Sequence[Trace]) -> list[KeyBatch]:
        finder.follow(list(map(_ids_of, map(operator.call, self._tables))))
        if finder.pieces != self._pieces:
            self._lay_out(finder.pieces)
        return [KeyBatch(t.ids, t.table_of, self.map_of(t.tables, t.trained), True) for t in traces]

    def _find_arrived(
        self, finder: Finder, _: Owners, keys: list[torch.Tensor]
    ) -> tuple[Owners, torch.Tensor]:
        batch = KeyBatch.arrived(torch.cat(keys))
        return self.exchange.owners, finder.find(batch._replace(trained_only=True))

    def _member_of(self, trace: Trace) -> int | None:
        """For the trace of a lone table that the stack trains."""
        if trace.table_of is not None or not trace.trained[0]:
            return None
        return self._members.get(_identity(trace.tables[0]))

    def _join_labelled(self, trace: Trace, out: torch.Tensor) -> torch.Tensor:
        if (table_of := trace.table_of) is None:
            return out.fill_(-1)
        tables = self.map_of(trace.tables, trace.trained)
        stack_labelled_ids(self._runtime.backend, trace.ids, table_of, tables, False, out)
        return out


class _Metered(Rows):
    """No tally can tell the stack's tables apart."""

    def __init__(self, rows: Rows, meter: StackMeter) -> None:
        super().__init__(rows.runtime, rows.row, rows.view)
        self._meter = meter

    def gather(self, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        super().gather(ids, out, skips)
        self._meter.count_direct(ids, self.row.size)


def stacking(table: Table) -> object:
    """Equal for tables that may share a stack."""
    if table.shards.paged:  # whose rows a step makes resident, one table at a time
        return table
    return ("keys", table.exchanges) if table.keyed else type(table.exchange)


def end_steps(tables: Sequence[Table]) -> None:
    """An optimizer has used up the gradients of these keyed tables' lookups so far."""
    key_ledger.end_steps(list(map(_ledger_of, tables)))


def _width(table: Table) -> int:
    return math.prod(table.row.shape)


_stacks: weakref.WeakKeyDictionary[Table, dict[tuple[int, ...], Stack]]
_stacks = weakref.WeakKeyDictionary()
