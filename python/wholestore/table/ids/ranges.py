"""Ids that are the numbers of rows."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from wholestore.bindings.rows import raise_bad_id
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.errors import Explaining
from wholestore.exchange.exchange import Exchange, RelayedExchange
from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import ABSENT
from wholestore.memory.storage import allocate
from wholestore.memory.write_locks import WorkersPause
from wholestore.table.ids.ids import Arrived, Dependent, Distinct, Ids, Listing, PrepareWrite
from wholestore.table.shards.in_memory import MemoryShards
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.cache import Cache, CachedSource
from wholestore.table.sources.source import CallPlan, RowSource

if TYPE_CHECKING:
    from wholestore.table.ids.slots import Follower


class RangeIds:
    """The numbers from 0 on, each of which is its own slot."""

    keyed, lowest, changes, clock = False, 0, 0, 0
    capacity = padding = None

    def __init__(self, job: Job, partition: Partition) -> None:
        self._job, self.partition, self.count = job, partition, partition.rows
        self.slot_ranges, self.bound = partition, partition.rows

    def pad(self, padding_idx: int) -> int:
        """A negative one counts from the end, as in torch.nn.Embedding."""
        return whole_number("padding_idx", padding_idx, -self.count, self.count - 1) % self.count

    def add_dependent(self, dependent: Dependent) -> None:
        pass

    def takes_all(self, count: int) -> bool:
        return count == self.count

    def add_follower(self, follower: "Follower") -> None:
        pass

    def initial_rows(self, row: RowFormat) -> Base:
        return Base()

    def listing(self, whole: bool = False, ascending: bool = False) -> Listing:
        first, end = (0, self.count) if whole else self.partition.range_of(self._job.rank)
        return Listing(end - first, first)

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        return ids

    def owners_of(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.bucketize(ids, ids.new_tensor(self.partition.starts[1:]), right=True)

    def may_exist(self, ids: torch.Tensor) -> torch.Tensor:
        if len(ids) and (highest := int(ids.max())) >= self.count:
            raise_bad_id(highest, self.count)
        return ids >= 0

    def distinct(self, ids: torch.Tensor, owners: Owners, plan: CallPlan | None) -> Distinct:
        return Distinct(*distinct_ids(owners, ids, 0, plan), ABSENT)

    def locating(self, by_slot: RowSource) -> RowSource:
        return by_slot

    def exchange(self, shards: Shards) -> Exchange:
        job = self._job
        relayed = not shards.direct and shards.placement.shared and job.hosts.most_ranks > 1
        owners = Owners(job, self.partition, shards.meter, shards.starts)
        return (RelayedExchange if relayed else Exchange)(owners)

    def caching(self, exchanged: RowSource, cache: Cache, row: RowFormat) -> CachedSource:
        return CachedSource(exchanged, cache)

    def watch(self, cache: Cache) -> None:
        pass

    def locator(self) -> None:
        pass

    def writer(self, vote: Vote, shards: Shards) -> Callable[[Arrived, PrepareWrite], None]:
        job, operation = self._job, vote.operation

        def write(arrived: Arrived, prepare: PrepareWrite) -> None:
            with WorkersPause(job, operation, [shards.locks]):
                with job.vote(operation) as vote:  # so that no rank writes unless all can
                    prepare(arrived, plan := CallPlan(vote))
                with job.channel.committed(operation), Explaining(operation):
                    plan.start()()
                if shards.direct:  # or a rank could miss its own writes
                    job.barrier(operation)

        return write

    def end_step(self) -> None:
        pass

    def copy(self, operation: str, placement: Placement) -> tuple[Ids, Placement]:
        return self, placement

    def allocate(
        self, operation: str, placement: Placement, row: RowFormat, value: float | None
    ) -> Shards:
        job, partition = self._job, self.partition
        storage = allocate(job, operation, placement, partition, row.size)
        shards = MemoryShards(job, placement, partition, row, storage)
        if value is not None:
            with job.publishing(operation):
                if value:
                    shards.own_tensor(partition.counts[job.rank]).fill_(value)
        return shards

    def for_worker(self, frozen: bool) -> Callable[[Job], Ids]:
        return functools.partial(RangeIds, partition=self.partition)


def distinct_ids(
    owners: Owners, ids: torch.Tensor, skips: int, plan: CallPlan | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each once, on a GPU followed by absent ones, and each id's place among them."""
    route = Route(owners.undivided, ids, skips, keeps_own=False)
    if ids.is_cpu:  # where the count costs no wait
        read_counts([route])
        return route.shard_rows[: route.distinct], route.slots
    if plan is not None:
        plan.checked.append(route)
    return route.shard_rows, route.slots
