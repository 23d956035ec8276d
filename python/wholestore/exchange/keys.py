"""Exchanges by key. Keys travel as they are, and only their owners know where the rows lie."""

from collections.abc import Callable, Sequence

import torch

from wholestore.bindings.keys import number_keys
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Fetch, Served
from wholestore.exchange.owners import Owners, RouteMeter
from wholestore.exchange.push import Gradients, Grouped, Push
from wholestore.exchange.route import Route
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import is_fused
from wholestore.memory.rows import ABSENT, Rows


def numbered(runtime: Runtime, keys: torch.Tensor, ranks: int = 1, share: int = 0) -> torch.Tensor:
    """For each key its owner times `share`, plus the position where it first comes."""
    ids = runtime.empty(keys.shape, torch.int64)
    number_keys(runtime.backend, keys, ranks, share, ids)
    return ids


def owners_of(job: Job, keys: torch.Tensor) -> torch.Tensor:
    return numbered(job.runtime, keys, job.size, 2**32) >> 32


def distinct(runtime: Runtime, keys: torch.Tensor) -> torch.Tensor:
    """Flat keys, each once, in the order in which they first come."""
    return keys[numbered(runtime, keys) == torch.arange(len(keys), device=keys.device)]


def refuse_skips(skips: int) -> None:
    if skips:
        raise InvalidValueError("a keyed table has no skip_negative, since -1 too is a key")


class KeyOwners(Owners):
    """A key's hash says who owns it, so their partition is of no rows."""

    def __init__(self, job: Job, meter: RouteMeter) -> None:
        super().__init__(job, Partition.even(0, job.size), meter)
        self._by_bits: dict[int, Owners] = {}

    def of_numbers(self, count: int) -> Owners:
        """Each rank has at least `count` ids, and few more, since a route sorts all their bits."""
        if (bits := count.bit_length()) not in self._by_bits:
            partition = Partition.even(self.job.size << bits, self.job.size)
            self._by_bits[bits] = Owners(self.job, partition, _Uncounted())
        return self._by_bits[bits]


class _Uncounted:
    def count(self, route: Route, row_bytes: int, to_relays: bool) -> None: ...


class KeyRoute(Route):
    """Has the distinct keys in place of `shard_rows`."""

    def __init__(self, owners: Owners, keys: torch.Tensor, skips: int = 0) -> None:
        assert isinstance(owners, KeyOwners)
        runtime, numbers = owners.runtime, owners.of_numbers(keys.numel())
        super().__init__(
            numbers, numbered(runtime, keys, owners.job.size, numbers.partition.starts[1])
        )
        positions, self.shard_rows = self.shard_rows, torch.empty_like(self.shard_rows)
        given = Rows.of(runtime, runtime.upload(keys, torch.int64).view(-1))
        given.gather(positions, self.shard_rows, ABSENT)
        self.owners = owners


class KeyExchange:
    """`trained_slots` gives the slot of each of this rank's keys, or -1 where none is to change."""

    owners: Owners

    def __init__(
        self, owners: KeyOwners, trained_slots: Callable[[torch.Tensor], tuple[torch.Tensor, int]]
    ) -> None:
        self.owners = self._key_owners = owners
        self._trained_slots = trained_slots

    def fetch(self, served: Served, ids: torch.Tensor, out: torch.Tensor, skips: int) -> Fetch:
        refuse_skips(skips)
        if not is_fused(served.mapped.row.dtype, served.wire.dtype):  # a late cast would allocate
            served = served._replace(wire=served.mapped.row)
        return Fetch(self.route(ids), served, 0, own_last=True)

    def route(self, ids: torch.Tensor) -> Route:
        return KeyRoute(self.owners, ids)

    def push(self, gradients: Gradients) -> Push:
        if self.owners.job.size == 1:
            return Push(*self.by_slot(gradients))
        return _KeyPush(self, gradients)

    def by_slot(self, gradients: Gradients) -> tuple[Owners, Gradients]:
        """For gradients of this rank's keys."""
        slots, count = self._trained_slots(gradients.ids)
        return self._key_owners.of_numbers(count), gradients._replace(ids=slots)


class _KeyPush(Push):
    def __init__(self, exchange: KeyExchange, gradients: Gradients) -> None:
        self._exchange, self._own = exchange, Grouped(exchange.owners, gradients, KeyRoute)
        self.route = self._own.route

    def arrived(self, scale: float) -> Grouped:
        route, width = self.route, self._own.width
        route.owners.meter.count(route, 4 * width, to_relays=False)
        keys = torch.cat([self.inbox.ids, route.own_rows])
        rows = self.inbox.rows, self.sums[route.remote :]
        return Grouped(*self._exchange.by_slot(Gradients(keys, rows, width, scale)))


class KeyStack:
    """Keys leave no bits for a table's number, so each keyed table is a stack of its own."""

    first_rows = (0,)

    def __init__(self, exchange: KeyExchange) -> None:
        self.exchange = exchange

    def join(self, lookups: Sequence[tuple[int, torch.Tensor]]) -> torch.Tensor:
        if len(lookups) == 1:
            return lookups[0][1]
        none = self.exchange.owners.runtime.empty((0,), torch.int64)
        return torch.cat([none, *(keys.long() for _, keys in lookups)])
