"""The ways from a rank to the owners: straight, or through one rank of its host for each row."""

from typing import Protocol

import torch

from wholestore.exchange.fetch import Fetch, RelayedFetch, Served
from wholestore.exchange.owners import Owners
from wholestore.exchange.push import Gradients, Push, RelayedPush
from wholestore.exchange.relays import Relays
from wholestore.exchange.route import Route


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

    def fetch(self, served: Served, ids: torch.Tensor, out: torch.Tensor, skips: int) -> Fetch:
        return Fetch(Route(self.owners, ids, skips), served, skips)

    def push(self, gradients: Gradients) -> Push:
        return Push(self.owners, gradients)


class RelayedExchange(FlatExchange):
    def __init__(self, owners: Owners) -> None:
        self.owners, self._relays = owners, Relays(owners)

    def fetch(self, served: Served, ids: torch.Tensor, out: torch.Tensor, skips: int) -> Fetch:
        return RelayedFetch(self.owners, self._relays, served, ids, out, skips)

    def push(self, gradients: Gradients) -> Push:
        return RelayedPush(self.owners, self._relays, gradients)
