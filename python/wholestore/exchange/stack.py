"""Tables of one width as one, so that a step costs little more for many than for one."""

from collections.abc import Sequence

import numpy as np
import torch

from wholestore.bindings.rows import stack_ids
from wholestore.exchange.meter import Meter
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.route import Route
from wholestore.exchange.ways import Exchange, FlatExchange
from wholestore.memory.partition import Partition

_PAST_ALL_ROWS = 2**63 - 1


class Stack:
    """A rank's shard of the stack is its rows of the first table, then of the second, and so on.

    The exchanges are all of one kind, and the meters are their tables'.
    """

    def __init__(self, exchanges: Sequence[Exchange], meters: Sequence[Meter], width: int) -> None:
        tables = [exchange.owners for exchange in exchanges]
        job, upload = tables[0].job, tables[0].runtime.upload
        starts = np.array([owners.partition.starts for owners in tables]).T
        # Where each piece begins, by rank and then by table.
        pieces = np.concatenate([[0], np.diff(starts, axis=0).cumsum()])
        firsts = pieces[:-1].reshape(job.size, len(tables))
        shifts = upload(int64_tensor((firsts - starts[:-1]).T.copy()))
        self._tables = [(owners.view, shift) for owners, shift in zip(tables, shifts, strict=True)]
        self.first_rows: list[int] = (firsts[job.rank] - firsts[job.rank, 0]).tolist()
        meter = _StackMeter(upload(int64_tensor(pieces)), meters, 4 * width)
        partition = Partition(tuple(pieces[:: len(tables)].tolist()))
        way = exchanges[0]
        assert isinstance(way, FlatExchange)
        self.exchange = type(way)(Owners(job, partition, meter))

    def join(self, lookups: Sequence[tuple[int, torch.Tensor]]) -> torch.Tensor:
        """The stack's ids, from each lookup's table and ids. Negative ones stay so."""
        if len(self._tables) == len(lookups) == 1 and lookups[0][1].dtype == torch.int64:
            return lookups[0][1]
        runtime = self.exchange.owners.runtime
        joined = runtime.empty((sum(ids.numel() for _, ids in lookups),), torch.int64)
        stack_ids(runtime.backend, [(ids, *self._tables[table]) for table, ids in lookups], joined)
        return joined


class _StackMeter:
    """Counts the distinct ids before each piece, on the device until a table's stats are read."""

    def __init__(self, pieces: torch.Tensor, meters: Sequence[Meter], row_bytes: int) -> None:
        self._pieces, self._meters, self._row_bytes = pieces, meters, row_bytes
        self._to_owners, self._to_relays = torch.zeros_like(pieces), torch.zeros_like(pieces)
        for meter in meters:
            meter.pending.append(self.flush)

    def count(self, route: Route, row_bytes: int, to_relays: bool) -> None:
        ascending: Sequence[torch.Tensor]
        if route.owners.job.size == 1:  # whose counts were never read
            ascending = [torch.where(route.shard_rows < 0, _PAST_ALL_ROWS, route.shard_rows)]
        else:
            firsts = route.order.index_select(0, route.starts[: route.distinct])
            ascending = route.ids.index_select(0, firsts).tensor_split((route.remote,))
        for ids in ascending[:1] if to_relays else ascending:
            counts = self._to_relays if to_relays else self._to_owners
            counts += torch.searchsorted(ids, self._pieces)

    def flush(self) -> None:
        counts = torch.stack([self._to_owners, self._to_relays]).diff()
        by_table = counts.view(2, -1, len(self._meters)).permute(2, 0, 1).tolist()
        for meter, (by_owner, to_relays) in zip(self._meters, by_table, strict=True):
            meter.count_by_owner(by_owner, sum(to_relays), self._row_bytes)
        self._to_owners.zero_()
        self._to_relays.zero_()
