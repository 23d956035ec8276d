"""Exchanges by key. Keys travel as they are, and only their owners know where the rows lie."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.keys import Numbering
from wholestore.comm.job import Job
from wholestore.comm.payload import Payload
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU
from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Fetch, Served
from wholestore.exchange.inbox import Inbox
from wholestore.exchange.meter import Meter
from wholestore.exchange.owners import Owners, RouteMeter
from wholestore.exchange.push import Gradients, Grouped, Push
from wholestore.exchange.route import Route
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat, is_fused
from wholestore.memory.rows import NEGATIVE

_NO_ROW = RowFormat(torch.uint8, (0,))


class KeyBatch(NamedTuple):
    """Keys of one table or of several. keys.hpp describes the fields."""

    keys: torch.Tensor
    places: torch.Tensor | None = None
    members: torch.Tensor | None = None
    trained_only: bool = False
    paired: bool = False

    @classmethod
    def arrived(cls, keys: torch.Tensor) -> "KeyBatch":
        """As a `KeyRoute` sends them."""
        return cls(keys, None, None, False, keys.dim() > 1)

    @property
    def size(self) -> int:
        return self.keys.numel() >> self.paired

    @classmethod
    def joined(cls, batches: Sequence["KeyBatch"]) -> "KeyBatch":
        if len(batches) == 1:
            return batches[0]
        keys = torch.cat([b.keys[:, 0] if b.paired else b.keys.view(-1).long() for b in batches])
        if all(b.places is None and b.members is None and not b.paired for b in batches):
            return cls(keys)
        return cls(keys, torch.cat([batch.tables() for batch in batches]), None, True)

    def renumbered(self, runtime: Runtime, tables: Sequence[int]) -> "KeyBatch":
        """`tables` has a new number for each of its tables, or -1 to leave one out."""
        numbers = runtime.upload(torch.tensor([*tables, -1], dtype=torch.int32, device=CPU))
        return self._replace(members=numbers if self.members is None else numbers[self.members])

    def tables(self) -> torch.Tensor:
        """Each key's, or a negative number where it is left out."""
        if self.paired:
            places = self.keys[:, 1].int()
        elif self.places is None:
            places = torch.zeros(self.size, dtype=torch.int32, device=self.keys.device)
        else:
            places = self.places if self.trained_only else torch.maximum(self.places, ~self.places)
        if self.members is None:
            return places
        return torch.where(places < 0, places, self.members[places.clamp(min=0)])


def numbered(runtime: Runtime, keys: torch.Tensor, ranks: int = 1, bits: int = 0) -> torch.Tensor:
    """For each key the position where it first comes, with its owner above so many bits."""
    ids = runtime.empty(keys.shape, torch.int64)
    Numbering(runtime.backend, KeyBatch(keys), ranks, 1, bits, ids)
    return ids


def owners_of(job: Job, keys: torch.Tensor) -> torch.Tensor:
    return numbered(job.runtime, keys, job.size, 32) >> 32


def refuse_skips(skips: int) -> None:
    if skips:
        raise InvalidValueError("a keyed table has no skip_negative, since -1 too is a key")


class Uncounted:
    def count(self, route: Route, row_bytes: int, to_relays: bool) -> None: ...


class KeyMeter(Uncounted):
    """Routes of several tables count their own keys, on the device until stats are read."""

    def __init__(self, job: Job, meters: Sequence[Meter | None], row_bytes: int) -> None:
        self._meters, self._bytes = meters, row_bytes + 8 * (len(meters) > 1)
        with torch.inference_mode(False):
            self.counts = job.runtime.empty((job.size, len(meters)), torch.int64).zero_()
        for meter in filter(None, meters):
            meter.pending.append(self.flush)

    def flush(self) -> None:
        for meter, by_owner in zip(self._meters, self.counts.T.tolist(), strict=True):
            if meter is not None:
                meter.count_by_owner(by_owner, 0, self._bytes)
        self.counts.zero_()


class KeyOwners(Owners):
    """Of so many tables. A key's hash says who owns it, so their partition is of no rows."""

    def __init__(self, job: Job, meter: RouteMeter, tables: int = 1) -> None:
        super().__init__(job, Partition.even(0, job.size), meter)
        self.tables = tables
        self._by_bits: dict[int, Owners] = {}

    def of_numbers(self, bits: int) -> Owners:
        """Each rank has that many bits of ids for each table."""
        if bits not in self._by_bits:
            partition = Partition.even(self.job.size * self.tables << bits, self.job.size)
            self._by_bits[bits] = Owners(self.job, partition, Uncounted())
        return self._by_bits[bits]


class KeyRoute(Route):
    """Has the distinct keys in place of `shard_rows`, or for several tables pairs with a table."""

    def __init__(self, owners: Owners, batch: KeyBatch) -> None:
        assert isinstance(owners, KeyOwners)
        runtime, count = owners.runtime, batch.keys.numel()
        ids, bits = runtime.empty(batch.keys.shape, torch.int64), count.bit_length()
        numbering = Numbering(runtime.backend, batch, owners.job.size, owners.tables, bits, ids)
        super().__init__(owners.of_numbers(bits), ids, NEGATIVE)
        if owners.tables > 1:
            self.shard_rows = runtime.empty((count, 2), torch.int64)
        counts = owners.meter.counts if isinstance(owners.meter, KeyMeter) else None
        numbering.list_distinct(self.order, self.starts, self.summary, self.shard_rows, counts)
        self.owners = owners


def arrived_keys(fetch: Fetch) -> KeyBatch:
    """A copy."""
    return KeyBatch.arrived(torch.cat(fetch.arrived()))


class KeyExchange:
    def __init__(self, owners: KeyOwners) -> None:
        self.owners: Owners = owners

    def push(self, gradients: Gradients) -> Push:
        raise AssertionError("a step stacks keyed tables in a way of their own")

    def fetch(self, served: Served, ids: torch.Tensor, out: torch.Tensor, skips: int) -> Fetch:
        refuse_skips(skips)
        if not is_fused(served.mapped.row.dtype, served.wire.dtype):  # a late cast would allocate
            served = served._replace(wire=served.mapped.row)
        return Fetch(self.route(ids), served, 0, own_last=True)

    def route(self, ids: torch.Tensor) -> Route:
        return KeyRoute(self.owners, KeyBatch(ids))


class Announcement(Fetch):
    """Keys whose rows this rank reads by itself, once every owner has answered that it may."""

    def __init__(self, route: Route) -> None:
        self.route, self.routes = route, [route]

    def prepare(self, vote: Vote) -> None:
        self._set_aside(vote, _NO_ROW)
        owners = self.route.owners
        self._receipts = owners.runtime.empty((2, owners.job.size), torch.int64)

    def answer(self) -> None:
        pass

    def reply(self) -> Payload:
        """To every rank, since one that has sent no key may read any afterwards."""
        (sent, received), one_each = self._receipts, [1] * self.route.owners.job.size
        return Payload(sent, one_each, received, one_each, 8)


class Verdicts:
    """Beside a fetch's reply, the owners say which of its keys have no row, if `find` wants to."""

    routes: Sequence[Route] = ()
    inboxes: Sequence[Inbox] = ()

    def __init__(self, fetch: Fetch, find: Callable[[torch.Tensor], bool]) -> None:
        self.route, self._fetch, self._find = fetch.route, fetch, find

    def prepare(self, vote: Vote) -> None:
        pass

    def requests(self) -> list[Payload]:
        return []

    def set_aside(self, arrived: int) -> None:
        """Once so many keys have come, this rank's own among them."""
        empty = self.route.owners.runtime.empty
        self._found, self._told = (empty((n,), torch.int64) for n in (arrived, self.route.remote))

    def answer(self) -> None:
        self._wanted = self._find(self._found)

    def reply(self) -> Payload:
        counts = self._fetch.inbox.received, self.route.sent
        del self._fetch, self._find  # since a lookup keeps this until its gradient is used
        sent, received = counts if self._wanted else [[0] * len(counts[0])] * 2
        return Payload(self._found, sent, self._told, received, 8)

    def lacking(self) -> torch.Tensor:
        """For each key of the call."""
        route, found = self.route, self._found
        own = found[len(found) - (route.distinct - route.remote) :]
        return torch.cat([self._told, own, own.new_zeros(1)])[route.slots] < 0


class KeyPush(Push):
    """`to_slots` gives the keys that arrive their slots among those of the owners it returns."""

    def __init__(
        self,
        route: Route,
        gradients: Gradients,
        to_slots: Callable[[KeyBatch], tuple[Owners, torch.Tensor]],
    ) -> None:
        super().__init__(route.owners, gradients._replace(route=route, reserves_for=0))
        self.counted, self._to_slots = False, to_slots

    def arrived(self, scale: float) -> Grouped:
        route = self.route
        owners, slots = self._to_slots(
            KeyBatch.arrived(torch.cat([self.inbox.ids, route.own_rows]))
        )
        rows = self.inbox.rows, self.sums[route.remote :]
        return Grouped(owners, Gradients(slots, rows, self._own.width, scale))
