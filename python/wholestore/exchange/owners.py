"""Which rank to ask for a row: its owner, or the one that relays it for this host."""

import bisect
import functools
import itertools
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from wholestore.bindings.rows import PartitionView
from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.memory.partition import Partition, within_bounds
from wholestore.memory.rows import ABSENT, ABSENT_ID

if TYPE_CHECKING:
    from wholestore.exchange.route import Route


class RouteMeter(Protocol):
    def count(self, route: "Route", row_bytes: int, to_relays: bool) -> None:
        """A row for each distinct id. A relay's own ids go on, and so are counted then."""


class Owners:
    """`starts` is the partition on the rank's device. `most_senders` ranks may ask one owner."""

    takes_bags = False  # once an owner has pooled them, after which gradients also come by bag

    def __init__(
        self,
        job: Job,
        partition: Partition,
        meter: RouteMeter,
        starts: torch.Tensor | None = None,
        most_senders: int | None = None,
    ) -> None:
        self.job, self.runtime, self.partition, self.meter = job, job.runtime, partition, meter
        if starts is None:
            starts = job.runtime.upload(int64_tensor(partition.starts))
        self.starts = starts
        self.view = PartitionView(starts, partition.even_share)
        self.own = partition.range_of(job.rank)
        self.most_senders = job.size - 1 if most_senders is None else most_senders
        self.inbox_rows = 0  # what an exchange sets aside before it knows what it will receive

    @functools.cached_property
    def undivided(self) -> "Owners":
        """All rows as the first rank's, so that a route lists its distinct ids as they are."""
        counts = [self.partition.rows] + [0] * (self.job.size - 1)
        return Owners(self.job, Partition.from_counts(counts), self.meter)


def int64_tensor(numbers: object) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=CPU)


class Relays(Owners):
    """The ranks of a host, each of which fetches and sends a range of the other hosts' rows."""

    def __init__(self, owners: Owners) -> None:
        job, hosts = owners.job, owners.job.hosts
        ranges = _relay_ranges(owners.partition, hosts.neighbours)
        super().__init__(job, ranges, owners.meter, most_senders=hosts.most_ranks - 1)
        self._bounds = owners.partition.bounds_of(hosts.neighbours)
        self._device_bounds = job.runtime.upload(int64_tensor(self._bounds))

    def split(self, ids: torch.Tensor, skips: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids on this host, and all others. Each is absent from the other tensor."""
        if len(self._bounds) == 2 and ids.dtype == torch.int64:
            near = (ids >= self._bounds[0]).logical_and_(ids < self._bounds[1])
        else:
            near = within_bounds(ids, self._device_bounds)
        far = ids if skips & ABSENT else ids + (ids == ABSENT_ID)
        return torch.where(near, ids, ABSENT_ID), torch.where(near, ABSENT_ID, far)


def _relay_ranges(partition: Partition, neighbours: list[int]) -> Partition:
    """All rows in one range for each neighbour, with equal shares of the other hosts' rows."""
    near, counts = set(neighbours), partition.counts
    far = [0, *itertools.accumulate(count * (r not in near) for r, count in enumerate(counts))]
    ends = []
    for place in range(1, len(neighbours)):
        share = far[-1] * place // len(neighbours)
        rank = bisect.bisect_right(far, share) - 1
        ends.append(partition.starts[rank] + share - far[rank])
    sizes = dict(zip(neighbours, np.diff([0, *ends, partition.rows]).tolist(), strict=True))
    return Partition.from_counts(sizes.get(rank, 0) for rank in range(len(counts)))
