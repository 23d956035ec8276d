"""The ways from a rank to the owners: straight, or through one rank of its host for each row."""

import functools
from collections.abc import Callable

import torch

from wholestore.exchange.fetch import Fetch, RelayedFetch, Served
from wholestore.exchange.owners import Owners, Relays
from wholestore.exchange.push import Gradients, Push, RelayedPush
from wholestore.exchange.route import Route
from wholestore.memory.rows import ABSENT


class Exchange:
    """Plans one table's part of a call. fetch.py and push.py carry out any number together.

    `route` is a stage in front, for ids whose owners no partition tells. It takes ids and skips.
    """

    def __init__(self, owners: Owners, route: Callable[..., Route] | None = None) -> None:
        self.owners, self.route = owners, route or functools.partial(Route, owners)
        # Equal for the exchanges that give the same ids the same route.
        self.routing = type(self), None if route else owners.partition

    def fetch(
        self,
        served: Served,
        ids: torch.Tensor,
        out: torch.Tensor,
        skips: int,
        like: Fetch | None = None,
    ) -> Fetch:
        """`Fetch.expand(out)` completes `out`. `like` has the same ids and `routing`."""
        route = self.route(ids, skips) if like is None else like.route_to(self.owners)
        return Fetch(route, served, skips)

    def push(self, gradients: Gradients) -> Push:
        return Push(self.owners, gradients)


class RelayedExchange(Exchange):
    def __init__(self, owners: Owners) -> None:
        super().__init__(owners)
        self._relays = Relays(owners)

    def fetch(
        self,
        served: Served,
        ids: torch.Tensor,
        out: torch.Tensor,
        skips: int,
        like: Fetch | None = None,
    ) -> Fetch:
        if isinstance(like, RelayedFetch):
            near, route = like.near, like.route_to(self._relays)
        else:
            near, far = self._relays.split(ids, skips)
            route = Route(self._relays, far, skips | ABSENT)
        return RelayedFetch(self.owners, route, served, near, out, skips)

    def push(self, gradients: Gradients) -> Push:
        return RelayedPush(self.owners, self._relays, gradients)
