"""Gathering through other ranks. Each distinct id travels once, and all tables travel together."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.exchange.inbox import Inbox, open_inboxes
from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.row_format import RowFormat, is_fused
from wholestore.memory.rows import ABSENT, NEGATIVE, Rows

_SLOT = RowFormat(torch.int64, ())


class Locator(Protocol):
    """The stage in front of an owner's rows, where the ids that arrive are keys."""

    def find(self, keys: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Fills `slots`, with -1 for a key that has no row, and returns it."""


class Served(NamedTuple):
    """This rank's side of a table."""

    read_shard: Callable[[torch.Tensor, torch.Tensor], None]  # allocates only for a cast
    mapped: Rows  # by global id: at least this host's, where the exchange is relayed
    wire: RowFormat  # as the rows travel
    locator: Locator | None = None  # with which `wire` must need no cast


class Fetching(Protocol):
    """What `prepare_fetches` and `start_fetches` carry out."""

    route: Route

    @property
    def routes(self) -> Sequence[Route]: ...

    @property
    def inboxes(self) -> Sequence[Inbox]: ...

    def prepare(self, vote: Vote) -> None: ...
    def requests(self) -> list[Payload]: ...
    def answer(self) -> None: ...
    def reply(self) -> Payload: ...


class Fetch:
    """One table's distinct ids on their way to the owners. `rows` gets the row of each.

    With a locator this rank reads its own keys as late as the others', whose arrival may add rows.
    """

    locator: Locator | None = None

    def __init__(self, route: Route, served: Served, skips: int = 0) -> None:
        self.route, self._served, self._skips = route, served, NEGATIVE | skips
        self.locator, self.routes = served.locator, [route]

    def prepare(self, vote: Vote) -> None:
        """With the route's counts read, it does all that might fail."""
        route, stored, wire = self.route, self._served.mapped.row, self._served.wire
        if self.locator is None:
            self._set_aside(vote, *[wire] if is_fused(stored.dtype, wire.dtype) else [wire, stored])
            self._served.read_shard(route.own_rows, self.rows[route.remote :])
        else:
            self._set_aside(vote, wire, _SLOT)
            self._slots = route.owners.runtime.empty((route.distinct - route.remote,), torch.int64)

    def route_to(self, owners: Owners) -> Route:
        """Its route, for another table with the same partition."""
        route = copy.copy(self.route)
        route.owners = owners
        return route

    def requests(self) -> list[Payload]:
        return [self.inbox.id_payload()]

    def reply(self) -> Payload:
        return self.inbox.reply_payload(self.rows)

    def arrived(self) -> list[torch.Tensor]:
        """All ranks' ids of this rank's rows, between their arrival and the `answer`."""
        return [self.inbox.ids, self.route.own_rows]

    def answer(self) -> None:
        """Fills the inbox's rows. The other ranks count on them, so it allocates nothing."""
        route, inbox, read = self.route, self.inbox, self._served.read_shard
        if (locator := self.locator) is None:
            read(inbox.ids, inbox.arrays[-1])
            if len(inbox.arrays) > 1:
                inbox.rows.copy_(inbox.arrays[-1])
        else:
            with route.owners.job.key_lock("gather"):
                read(locator.find(route.own_rows, self._slots), self.rows[route.remote :])
                read(locator.find(inbox.ids, inbox.arrays[1]), inbox.rows)
        route.owners.meter.count(route, self._served.wire.size, to_relays=False)

    def expand(self, out: torch.Tensor, slots: torch.Tensor | None = None) -> None:
        """Once the rows have arrived, gives each id its own."""
        route, rows = self.route, self.rows
        held = Rows.at(
            route.owners.runtime, self._served.wire, route.distinct, rows.data_ptr(), rows
        )
        held.gather(route.slots if slots is None else slots, out, self._skips)

    def _set_aside(self, vote: Vote, wire: RowFormat, *others: RowFormat) -> None:
        runtime = self.route.owners.runtime
        self.rows = runtime.empty((self.route.distinct, *wire.shape), wire.dtype)
        self.inbox = Inbox(vote, self.route, wire, *others)
        self.inboxes = [self.inbox]


class RelayedFetch(Fetch):
    """Reads this host's rows directly. Each other row comes to one rank, which passes it on."""

    def __init__(
        self,
        owners: Owners,
        to_relays: Route,
        served: Served,
        near: torch.Tensor,
        out: torch.Tensor,
        skips: int,
    ) -> None:
        self._owners, self.near, self._out = owners, near, out
        super().__init__(to_relays, served, skips | ABSENT)

    def prepare(self, vote: Vote) -> None:
        self._set_aside(vote, self._served.wire)

    def onward(self) -> Fetch:
        """Inside the second vote, so that it reads what the owners would have sent."""
        self._served.mapped.gather(self.near, self._out, ABSENT)
        asked = torch.cat([self.inbox.ids, self.route.own_rows]).add_(self.route.owners.own[0])
        self._onward = Fetch(Route(self._owners, asked), self._served)
        return self._onward

    def answer(self) -> None:
        slots, others = self._onward.route.slots, len(self.inbox.ids)
        self._onward.expand(self.inbox.rows, slots[:others])
        self._onward.expand(self.rows[self.route.remote :], slots[others:])
        self.route.owners.meter.count(self.route, self._served.wire.size, to_relays=True)


def prepare_fetches(vote: Vote, fetches: Sequence[Fetching], checked: Sequence[Route] = ()) -> None:
    """Inside the call's vote. Its one wait also finds a bad id in the `checked` routes."""
    read_counts([*checked, *(route for fetch in fetches for route in fetch.routes)])
    for fetch in fetches:
        fetch.prepare(vote)


def start_fetches(
    operation: str, fetches: Sequence[Fetching], on_arrival: Callable[[], None] = lambda: None
) -> Callable[[], object]:
    """After the vote. Serves the other ranks, and returns what waits for this one's rows.

    `on_arrival` is called once the ids are with their owners, and may vote.
    """
    job = fetches[0].route.owners.job
    channel, _, transport = job.connection
    open_inboxes(operation, [inbox for fetch in fetches for inbox in fetch.inboxes])
    with channel.committed(operation):
        transport.start(operation, [part for fetch in fetches for part in fetch.requests()])()
    on_arrival()
    wait_for_owners = None
    if relayed := [fetch for fetch in fetches if isinstance(fetch, RelayedFetch)]:
        with job.vote(operation) as vote:
            onward = [fetch.onward() for fetch in relayed]
            prepare_fetches(vote, onward)
        wait_for_owners = start_fetches(operation, onward)
    with channel.committed(operation):
        if wait_for_owners is not None:
            wait_for_owners()
        for fetch in fetches:
            fetch.answer()
        return transport.start(operation, [fetch.reply() for fetch in fetches])
