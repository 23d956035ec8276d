"""A rectangle of a table, which is how WholeGraph's strides and sub-tensors are held."""

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch

from wholestore import InvalidValueError, WholeTensor
from wholestore.compat.wholegraph._checks import check_below, checking
from wholestore.device.select import cpu_runtime
from wholestore.errors import Explaining
from wholestore.memory.rows import Rows
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.table import Table


class RoundRobin(NamedTuple):
    """Deals blocks of rows to the ranks in turn."""

    rows: int  # without the padding
    ranks: int
    block: int

    @property
    def share(self) -> int:
        """The rows of each shard, which are as many as rank 0 is dealt."""
        return self.dealt_to(0)

    def dealt_to(self, rank: int) -> int:
        rounds, rest = divmod(self.rows, self.ranks * self.block)
        return rounds * self.block + min(max(rest - rank * self.block, 0), self.block)

    def table_ids(self, ids: torch.Tensor) -> torch.Tensor:
        check_below(ids, self.rows)
        blocks, within = ids.long() // self.block, ids.long() % self.block
        rows = blocks % self.ranks * self.share + blocks // self.ranks * self.block + within
        return torch.where(ids < 0, -1, rows)

    def ids_of(self, rank: int, shard_rows: torch.Tensor) -> torch.Tensor:
        blocks = shard_rows // self.block * self.ranks + rank
        return blocks * self.block + shard_rows % self.block


@dataclass(frozen=True)
class Window:
    table: WholeTensor
    spans: tuple[range, ...]  # the rows, and then the columns of a 2-D table
    cache_padding: int = 0  # the most rows that WholeGraph's cache would add to a file
    round_robin: RoundRobin | None = None  # of an embedding that was created with it

    @classmethod
    def of(cls, table: WholeTensor, sizes: list[int] | None = None) -> Self:
        return cls(table, tuple(map(range, sizes or table.shape)))

    @cached_property
    def stored(self) -> Table:
        return table_of(self.table, "table")

    def checking(self, operation: str) -> AbstractContextManager[None]:
        return checking(self.stored.job, operation, self.table.collective)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def has_all_columns(self) -> bool:
        return self.shape[1:] == self.table.shape[1:]

    def table_ids(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.spans[0]
        if len(rows) == len(self.table):
            return ids
        check_below(ids, len(rows))
        return torch.where(ids < 0, -1, ids.long() + rows.start)

    def columns_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.has_all_columns else rows[:, self.spans[1].start : self.spans[1].stop]

    def write_columns(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """By the table's ids. It leaves the other columns alone. Collective if the table is."""
        with self.stored.job.section("scatter"):
            if self.table.collective:
                self._write_in_turns(ids, values)
            else:
                with Explaining("scatter"):
                    self._write_in_place(ids, values)

    def local(self, host_view: bool) -> tuple[torch.Tensor, int]:
        """This rank's part, and the first row of that."""
        return self._part(self.stored.own_rows(self._on_device(host_view)), self.table.row_range[0])

    def whole(self, host_view: bool) -> torch.Tensor:
        if self.table.memory_type != "continuous":
            raise InvalidValueError(
                f"{self.table.memory_type} memory on {self.table.memory_location} does not lie in "
                "one address range; use continuous memory, or gather()"
            )
        return self._part(self.stored.all_rows(self._on_device(host_view)), 0)[0]

    def by_rank(self, host_view: bool) -> list[torch.Tensor]:
        if self.table.memory_type not in ("continuous", "chunked"):
            raise InvalidValueError(
                f"a rank does not map all of {self.table.memory_type} memory; use gather()"
            )
        starts, on_device = self.stored.partition.starts[:-1], self._on_device(host_view)
        return [self._part(self.stored.rows_of(r, on_device), s)[0] for r, s in enumerate(starts)]

    def _write_in_turns(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """Only whole rows travel. Ranks of one window may change them together, and no others."""
        job, columns = self.stored.job, self.spans[1]
        with job.vote("scatter") as vote:
            vote.signature = "some columns"
            self._expire_cache()  # which has not seen the owners' writes through views
            bounds = vote.gather([columns.start, columns.stop])
        windows = list(zip(*bounds.value, strict=True))
        for _, ranks in itertools.groupby(range(job.size), windows.__getitem__):
            turn = slice(None if job.rank in ranks else 0)
            rows = self.table.gather(ids[turn])
            self.columns_of(rows).copy_(values[turn])
            self.table.scatter(rows, ids[turn])

    def _write_in_place(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """A table's view has no stride, so the core scatters to a buffer, and torch from there."""
        table, on_device = self.stored, self.table.memory_location == "cuda"
        locks, starts = table.writable().locks, table.partition.starts
        check_below(ids, table.count)
        table.runtime.before_write()
        shards = [table.rows_of(rank, on_device) for rank in range(table.job.size)]
        ids, places = ids.to(shards[0].device, torch.int64).unique(return_inverse=True)
        rows = shards[0].new_empty(len(ids), values.shape[1])
        runtime = table.runtime if on_device else cpu_runtime()
        Rows.of(runtime, rows).scatter(places, runtime.upload(values.to(rows)), False)
        cuts = torch.searchsorted(ids, ids.new_tensor(starts)).tolist()

        def write() -> None:
            for shard, start, first, end in zip(shards, starts, cuts, cuts[1:], strict=False):
                self.columns_of(shard)[ids[first:end] - start] = rows[first:end]

        locks.write_through_views(write)
        self._expire_cache()

    def _expire_cache(self) -> None:
        if (cache := self.stored.caching.cache) is not None:
            cache.expire()

    def _on_device(self, host_view: bool) -> bool:
        if host_view and self.table.memory_location == "cuda":
            raise InvalidValueError("cuda memory has no host view; pass host_view=False")
        return not host_view

    def _part(self, held: torch.Tensor, first: int) -> tuple[torch.Tensor, int]:
        """The window's part of the table's rows from `first` on."""
        rows = self.spans[0]
        low, high = (min(max(row, rows.start), rows.stop) for row in (first, first + len(held)))
        part = held[low - first : high - first] if low < high else held[:0]
        return self.columns_of(part), low - rows.start
