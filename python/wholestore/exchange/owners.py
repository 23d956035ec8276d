"""Which rank to ask for a row."""

import functools
from typing import TYPE_CHECKING, Protocol

import torch

from wholestore.bindings.rows import PartitionView
from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.memory.partition import Partition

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
