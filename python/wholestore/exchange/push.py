"""Bringing gradient rows to their owners. A rank sends one sum for each distinct id."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.constants import SUMMARY_FIRST_OWNER
from wholestore.bindings.optimizer import GradientGroups, owners_workspace, with_allocator
from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.exchange.inbox import Inbox, open_inboxes
from wholestore.exchange.owners import Owners, Relays
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE

EVERY_ID_WINS = -2  # among the winners, in a feature that is no maximum
_ALIGNMENT = 256
_BYTES_FOR_AN_ID = 8 + 8 + 4 + 4 + 4  # itself, and its entries in a route's arrays
_ARRAYS = 9  # those, the route's summary, two workspaces, and the last entry of its `starts`


class BagRows(NamedTuple):
    """A lookup's gradient, whose rows the ids of a bag share. gradients.hpp has the fields."""

    rows: torch.Tensor
    unit: int
    cell_of: torch.Tensor | None
    factors: torch.Tensor | None
    winners: torch.Tensor | None


GradientRows = torch.Tensor | BagRows


def scaled(part: GradientRows, factor: float) -> GradientRows:
    if factor == 1:
        return part
    return part._replace(rows=part.rows * factor) if isinstance(part, BagRows) else part * factor


class Gradients(NamedTuple):
    ids: torch.Tensor  # a negative one is left out
    rows: Sequence[GradientRows]  # float32, and in all one for each id
    width: int  # the greatest, on a lone rank
    scale: float  # which the rows still lack
    route: Route | None = None  # of `ids`, if there is one already
    reserves_for: int = 0  # so many stacked tables, if the owners are to allocate before the vote


class Grouped:
    """Gradients by their distinct ids, not yet summed."""

    def __init__(self, owners: Owners, gradients: Gradients) -> None:
        ids, rows, self.width, scale, known, _ = gradients
        route = self.route = known or Route(owners, ids, NEGATIVE)
        self.groups = GradientGroups(
            owners.runtime.backend,
            route.order,
            route.starts,
            route.summary,
            rows,
            self.width,
            scale,
        )

    def sums(self) -> torch.Tensor:
        """Once the route's counts have been read."""
        out = self.route.owners.runtime.empty((self.route.distinct, self.width), torch.float32)
        self.groups.sum(out)
        return out


class _InboxWithReserve(Inbox):
    """Also holds the memory for the update of as many rows as it can take, and of the own ones."""

    def __init__(self, vote: Vote, route: Route, row: RowFormat, tables: int) -> None:
        self._tables = tables
        super().__init__(vote, route, row)

    def allocate(self, count: int) -> None:
        vars(self).pop("reserve", None)  # first, so that it makes room
        super().allocate(count)
        route, (width,) = self.route, self.formats[0].shape
        self.reserve = _Reserve(
            route.owners, count + route.distinct - route.remote, width, self._tables
        )


# From the owners and what has reached this one: the owners of its ids, and those ids.
Locate = Callable[[Owners, list[torch.Tensor]], tuple[Owners, torch.Tensor]]


def _from_shard_rows(owners: Owners, parts: list[torch.Tensor]) -> tuple[Owners, torch.Tensor]:
    ids = torch.cat(parts, out=owners.runtime.empty((sum(map(len, parts)),), torch.int64))
    return owners, ids.add_(owners.own[0])


class Push:
    """A rank's gradients on their way to `owners`."""

    to_relays, _reserves_for = False, 0

    def __init__(
        self, owners: Owners, gradients: Gradients, locate: Locate = _from_shard_rows
    ) -> None:
        self._own, self._reserves_for = Grouped(owners, gradients), gradients.reserves_for
        self.route = self._own.route
        self.routes, self._locate = [self.route], locate

    def prepare(self, vote: Vote) -> None:
        """Once the route's counts have been read."""
        self.sums, row = self._own.sums(), RowFormat(torch.float32, (self._own.width,))
        if self._reserves_for:
            self.inbox: Inbox = _InboxWithReserve(vote, self.route, row, self._reserves_for)
            self._count()
        else:
            self.inbox = Inbox(vote, self.route, row)
        self.inboxes = [self.inbox]

    def payloads(self) -> list[Payload]:
        return [self.inbox.id_payload(), self.inbox.row_payload(self.sums)]

    def arrived(self, scale: float) -> Grouped:
        """All ranks' gradients of this rank's rows. Without a reserve it belongs inside a vote."""
        route, owners = self.route, self.route.owners
        if owners.job.size == 1:
            self._count()
            return self._own
        if isinstance(self.inbox, _InboxWithReserve):
            owners = copy.copy(owners)
            owners.runtime = self.inbox.reserve
        else:
            self._count()
        owners, ids = self._locate(owners, [self.inbox.ids, route.own_rows])
        rows = self.inbox.rows, self.sums[route.remote :]
        return Grouped(owners, Gradients(ids, rows, self._own.width, scale))

    def _count(self) -> None:
        self.route.owners.meter.count(self.route, 4 * self._own.width, self.to_relays)


class RelayedPush(Push):
    """A host adds up its gradients of other hosts' rows, so that each row crosses once."""

    to_relays = True

    def __init__(self, owners: Owners, relays: Relays, gradients: Gradients) -> None:
        near, far = relays.split(gradients.ids, NEGATIVE)
        self._owners, self._near = owners, gradients._replace(ids=near)
        super().__init__(relays, gradients._replace(ids=far, route=None, reserves_for=0))

    def onward(self, relayed: Grouped) -> Push:
        """`relayed` is what has arrived at this relay, with its counts read."""
        near, rows, width, scale, _, reserves_for = self._near
        far = relayed.route.own_rows + self.route.owners.own[0]
        rows = [*(scaled(part, scale) for part in rows), relayed.sums()]
        ids = torch.cat([near, far])
        return Push(self._owners, Gradients(ids, rows, width, 1, None, reserves_for))


def prepare_pushes(vote: Vote, pushes: Sequence[Push]) -> None:
    """Inside the call's vote. A lone rank sends nothing, and so never waits for its counts."""
    if pushes[0].route.owners.job.size > 1:
        read_counts([route for push in pushes for route in push.routes if not route.counted])
        for push in pushes:
            push.prepare(vote)


def deliver_pushes(operation: str, pushes: Sequence[Push]) -> list[Push]:
    """After the vote. Returns for each the push that has reached the owners."""
    job = pushes[0].route.owners.job
    if job.size == 1:
        return list(pushes)
    open_inboxes(operation, [inbox for push in pushes for inbox in push.inboxes])
    with job.channel.committed(operation):
        job.transport.start(operation, [each for push in pushes for each in push.payloads()])()
    relayed = [push for push in pushes if isinstance(push, RelayedPush)]
    if not relayed:
        return list(pushes)
    with job.vote(operation) as vote:
        at_relays = [push.arrived(1) for push in relayed]
        read_counts([grouped.route for grouped in at_relays])
        onward = list(map(RelayedPush.onward, relayed, at_relays))
        prepare_pushes(vote, onward)
    delivered = iter(deliver_pushes(operation, onward))
    return [next(delivered) if push.to_relays else push for push in pushes]


class _Reserve(Runtime):
    """Memory that an owner sets aside before a vote, for its work on what arrives after it.

    It stands for the runtime while the owner routes and updates, so that neither can fail.
    """

    def __init__(self, owners: Owners, ids: int, width: int, tables: int) -> None:
        """For so many ids of a stack of so many tables."""
        runtime = owners.runtime
        size = owners_workspace(runtime.backend, ids, owners.partition.rows, width, tables)
        size += ids * _BYTES_FOR_AN_ID + 8 * (SUMMARY_FIRST_OWNER + owners.job.size)
        # Apart from this object, or the backend would close a cycle that keeps the memory.
        self._bytes = _Bytes(runtime.scratch(size + _ARRAYS * _ALIGNMENT))
        self.device, self.backend = runtime.device, with_allocator(runtime.backend, self._bytes.cut)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._bytes.cut(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class _Bytes:
    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self._used = memory, 0

    def cut(self, size: int) -> torch.Tensor:
        first = self._used
        if first + size > len(self._memory):  # a library's sort may want more for fewer ids
            return self._memory.new_empty(size)
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._memory[first : first + size]
