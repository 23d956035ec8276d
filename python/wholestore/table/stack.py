"""Tables as one, so that a lookup or a step costs little more for many than for one."""

import functools
import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Self

import numpy as np
import torch

from wholestore.bindings.pooling import stack_labelled_ids, stacked_tables
from wholestore.bindings.rows import PartitionView, TableView, stack_ids
from wholestore.device.cpu import Runtime
from wholestore.exchange.bags import BagOwners
from wholestore.exchange.meter import StackMeter
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.ways import FlatExchange
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.table.call_gradient import Trace
from wholestore.table.table import Table

_MOST_MAPS = 64

_identity = operator.attrgetter("job", "number")


class Stack:
    """A rank's shard of the stack is its rows of the first table, then of the second, and so on.

    The tables have one job and one kind of exchange, and on several ranks one width. The stack
    keeps none of them alive.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        job, way = tables[0].job, tables[0].exchange
        self._tables, self._runtime = list(map(weakref.ref, tables)), job.runtime
        self._members = {_identity(table): member for member, table in enumerate(tables)}
        self.owners = [table.exchange.owners for table in tables]
        starts = np.array([owners.partition.starts for owners in self.owners]).T
        # Where each piece begins, by rank and then by table.
        self._pieces = np.concatenate([[0], np.diff(starts, axis=0).cumsum()])
        firsts = self._pieces[:-1].reshape(job.size, len(tables))
        shifts = job.runtime.upload(int64_tensor((firsts - starts[:-1]).T.copy()))
        self._shifted = [(o.view, shift) for o, shift in zip(self.owners, shifts, strict=True)]
        self.first_rows: list[int] = (firsts[job.rank] - firsts[job.rank, 0]).tolist()
        pieces = job.runtime.upload(int64_tensor(self._pieces))
        self.meter = StackMeter(pieces, [table.shards.meter for table in tables])
        partition = Partition(tuple(self._pieces[:: len(tables)].tolist()))
        assert isinstance(way, FlatExchange)
        self.exchange = type(way)(Owners(job, partition, self.meter))
        self._maps: dict[object, torch.Tensor] = {}
        self._captured: dict[object, torch.Tensor] = {}  # which a CUDA graph may read at any time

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

    def map_of(self, tables: Sequence[Table], wanted: Sequence[bool]) -> torch.Tensor:
        """For `stacked`: where those of a set's tables lie that are wanted, and the stack's."""
        key = tuple(map(_identity, tables)), tuple(wanted)
        if (found := self._maps.get(key)) is None and (found := self._captured.get(key)) is None:
            members = [self._members.get(t) if w else None for t, w in zip(*key, strict=True)]
            shifted = [None if member is None else self._shifted[member] for member in members]
            if len(self._maps) == _MOST_MAPS:
                self._maps.clear()
            found = self._maps[key] = self._runtime.constant(stacked_tables(shifted))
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
        return _Metered(self._rows_in(flat, self._pieces.tolist(), row, blocks), self.meter)

    def _rows_in(
        self, addresses: list[int], starts: list[int], row: RowFormat, keep: object
    ) -> Rows:
        on_host = any(table.placement.location == "cpu" for table in self.tables)
        return rows_in(self._runtime, addresses, starts, row, keep, on_host)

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


def rows_in(
    runtime: Runtime,
    addresses: Sequence[int],
    starts: Sequence[int],
    row: RowFormat,
    keep: object,
    on_host: bool,
) -> Rows:
    """The rows from each of the `starts` on lie at its address."""
    origins = [a - start * row.size for a, start in zip(addresses, starts[:-1], strict=True)]
    arrays = runtime.constant(np.array([*origins, *starts], np.int64).tobytes())
    on_device, bounds = arrays.view(torch.int64).split([len(origins), len(starts)])
    layout = starts[-1], row.size, element_of(row.dtype), keep, 0
    view = TableView(*layout, on_device, PartitionView(bounds, 0))
    view.on_host = on_host
    return Rows(runtime, row, view)


def _width(table: Table) -> int:
    return math.prod(table.row.shape)


_stacks: weakref.WeakKeyDictionary[Table, dict[tuple[int, ...], Stack]]
_stacks = weakref.WeakKeyDictionary()
