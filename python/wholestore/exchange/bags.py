"""Bags of tables that one rank owns whole. Their ids go to the owner, and one row for each bag."""

import functools
from collections.abc import Callable

import torch

from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.exchange.inbox import Inbox
from wholestore.exchange.meter import StackMeter
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.route import BAD_STACKED_IDS, Route
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE

# Takes ids as rows of the owner's shard, each bag's first, perhaps weights, and where sums go.
SumBags = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor], None]


class BagOwners:
    """Those of a stack. Each of the two inboxes remembers its own size."""

    def __init__(self, owners: Owners, meter: StackMeter) -> None:
        job, self.meter = owners.job, meter
        self.of_bags = Owners(job, owners.partition, meter, owners.starts)
        self.of_ids = Owners(job, owners.partition, meter, owners.starts)
        small = max(owners.partition.counts) <= torch.iinfo(torch.int32).max
        self.id_format = RowFormat(torch.int32 if small else torch.int64, ())
        self.numbering = functools.cache(functools.partial(_numbering, owners))


def _numbering(owners: Owners, bits: int) -> tuple[Owners, torch.Tensor]:
    """So many bits of numbers for each rank, and where each begins, between those of no rank."""
    partition = Partition.even(owners.job.size << bits, owners.job.size)
    firsts = [-(1 << bits), *partition.starts[:-1], BAD_STACKED_IDS]
    return Owners(owners.job, partition, owners.meter), owners.runtime.upload(int64_tensor(firsts))


class _IdCounts(Route):
    """How many ids go to each rank, in the form in which a route says so."""

    def __init__(self, owners: Owners, bags: Route) -> None:
        self.owners, self.keeps_own, self.shard_rows = owners, False, bags.shard_rows
        ends = bags.starts.index_select(0, bags.summary[3:].cumsum(0))
        self.summary = torch.cat([ends.new_zeros(4), ends]).diff().long()


class BagRoute:
    """Numbers the bags that hold any ids, by owner. Negative ids are in none.

    `bag_of` gives each id a number below `bags`, which the ids of a bag share.
    """

    def __init__(
        self, owners: BagOwners, ids: torch.Tensor, bag_of: torch.Tensor, bags: int
    ) -> None:
        numbers, firsts = owners.numbering(bags.bit_length())
        self.owners, self._ids = owners, ids
        self._after_owner = torch.bucketize(ids, owners.of_bags.starts, right=True)
        numbered = firsts.index_select(0, self._after_owner).add_(bag_of)
        self.bags = Route(numbers, numbered, NEGATIVE, keeps_own=False)
        self.bags.owners = owners.of_bags
        self.routes = self.bags, _IdCounts(owners.of_ids, self.bags)

    def lay_out(self) -> None:
        """Once the counts of `routes` have been read."""
        bags, starts = self.bags, self.owners.of_bags.starts
        offsets = bags.starts[: bags.distinct + 1]
        self.order = bags.order[: self.routes[1].remote]
        self.firsts = self.order.index_select(0, offsets[:-1])  # the position of each bag's first
        self.sizes = offsets.diff().long()
        self.first_ids = self._ids.index_select(0, self.firsts)
        rows = self._ids - starts.index_select(0, self._after_owner.sub_(1).clamp_(min=0))
        self.shard_rows = rows.to(self.owners.id_format.dtype).index_select(0, self.order)
        del self._ids, self._after_owner


class BagTransfer:
    """Made inside a vote, with the route laid out. Each bag has a `row` at its owner."""

    def __init__(
        self, vote: Vote, route: BagRoute, row: RowFormat, weights: torch.Tensor | None
    ) -> None:
        self.route, self._row, self.weighted = route, row, weights is not None
        self._weights = None if weights is None else weights.index_select(0, route.order)
        weight = [] if weights is None else [RowFormat(weights.dtype, ())]
        self.bags = Inbox(vote, route.bags, row, RowFormat(torch.int64, ()))
        self.ids = Inbox(vote, route.routes[1], route.owners.id_format, *weight)

    def requests(self) -> list[Payload]:
        """The bags' sizes, which land in place of their inbox's ids, their ids and the weights."""
        route, ids = self.route, self.ids
        payloads = [self.bags.id_payload(route.sizes), ids.row_payload(route.shard_rows)]
        if self.weighted and (weights := self._weights) is not None:
            sent, size = ids.route.sent, weights.element_size()
            payloads.append(Payload(weights, sent, ids.arrays[1], ids.received, size))
        return payloads

    @property
    def arrived_weights(self) -> torch.Tensor | None:
        return self.ids.arrays[1] if self.weighted else None

    def count(self) -> None:
        route, size = self.route, self.route.owners.id_format.size
        size += self.ids.formats[1].size if self.weighted else 0
        route.owners.meter.count_bags(route.first_ids, route.sizes, self._row.size, size)


class BagFetch:
    """`rows` gets the sum of each bag, and `slots` points its first id there, and no other."""

    def __init__(
        self, route: BagRoute, row: RowFormat, weights: torch.Tensor | None, sum_bags: SumBags
    ) -> None:
        self.bag_route, self.route, self.routes = route, route.bags, route.routes
        self._row, self._weights, self._sum_bags = row, weights, sum_bags

    def prepare(self, vote: Vote) -> None:
        route, row, bags = self.bag_route, self._row, self.route
        route.lay_out()
        self._transfer = BagTransfer(vote, route, row, self._weights)
        self.inboxes = [self._transfer.bags, self._transfer.ids]
        self.rows = bags.owners.runtime.empty((bags.distinct, *row.shape), row.dtype)
        numbers = torch.arange(bags.distinct, dtype=torch.int32, device=self.rows.device)
        self.slots = bags.slots.fill_(-1).index_copy_(0, route.firsts.long(), numbers)
        self._transfer.count()

    def requests(self) -> list[Payload]:
        return self._transfer.requests()

    def answer(self) -> None:
        bags, ids = self.inboxes
        offsets = torch.cumsum(bags.ids, 0, out=bags.arrays[1]).sub_(bags.ids)
        self._sum_bags(ids.rows, offsets, self._transfer.arrived_weights, bags.rows)

    def reply(self) -> Payload:
        return self.inboxes[0].reply_payload(self.rows)
