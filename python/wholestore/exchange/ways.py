"""The ways from a rank to the owners: straight, or through one rank of its host for each row."""

from typing import Protocol

import torch

from wholestore.exchange.fetch import Fetch, RelayedFetch, Served
from wholestore.exchange.owners import Owners
from wholestore.exchange.push import Gradients, Push, RelayedPush
from wholestore.exchange.relays import Relays
from wholestore.exchange.route import Route
from wholestore.memory.rows import ABSENT


class Exchange(Protocol):
    """Plans one table's part of a call. fetch.py and push.py carry out any number together."""

    owners: Owners

    def route(self, ids: torch.Tensor) -> Route:
        """Straight to the owners."""

    def fetch(self, served: Served, ids: torch.Tensor, out: torch.Tensor, skips: int) -> Fetch:
        """`Fetch.expand(out)` completes `out`."""

    def push(self, gradients: Gradients) -> Push: ...


class FlatExchange:
    def __init__(self, owners: Owners) -> None:
        self.owners = owners

    def route(self, ids: torch.Tensor) -> Route:
        return Route(self.owners, ids)

    def fetch(
        self,
        served: Served,
        ids: torch.Tensor,
        out: torch.Tensor,
        skips: int,
        like: Fetch | None = None,
    ) -> Fetch:
        """It takes the route of `like`, a fetch of the same ids over the same partition."""
        route = Route(self.owners, ids, skips) if like is None else like.route_to(self.owners)
        return Fetch(route, served, skips)

    def push(self, gradients: Gradients) -> Push:
        return Push(self.owners, gradients)


class RelayedExchange(FlatExchange):
    def __init__(self, owners: Owners) -> None:
        self.owners, self._relays = owners, Relays(owners)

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
        return RelayedFetch(self.owners, route, served, ids, near, out, skips)

    def push(self, gradients: Gradients) -> Push:
        return RelayedPush(self.owners, self._relays, gradients)
