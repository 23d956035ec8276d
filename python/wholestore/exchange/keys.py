"""The stage that routes keys. They travel as they are, and only their owners know their slots."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from wholestore.bindings.keys import Numbering
from wholestore.comm.job import Job
from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU
from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Fetch
from wholestore.exchange.inbox import Inbox
from wholestore.exchange.meter import Meter
from wholestore.exchange.owners import Owners, RouteMeter
from wholestore.exchange.route import Route
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat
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
        """As a `KeyRouter` sends them."""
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


def arrived_keys(fetch: Fetch) -> KeyBatch:
    """A copy."""
    return KeyBatch.arrived(torch.cat(fetch.arrived()))


class KeyRouter:
    """For so many tables. A key's hash says who owns it, so the owners' partition is of no rows."""

    def __init__(self, job: Job, meter: RouteMeter | None = None, tables: int = 1) -> None:
        self.owners = Owners(job, Partition.even(0, job.size), meter or Uncounted())
        self._tables, self._of_numbers = tables, dict[int, Owners]()
        self._counts: torch.Tensor | None = None  # of distinct keys, by owner and table

    @classmethod
    def counting(cls, job: Job, meters: Sequence[Meter | None], row_bytes: int) -> Self:
        """Its routes count each table's keys, on the device until that one's stats are read."""
        router = cls(job, None, len(meters))
        with torch.inference_mode(False):
            router._counts = job.runtime.empty((job.size, len(meters)), torch.int64).zero_()
        size = row_bytes + 8 * (len(meters) > 1)
        for meter in filter(None, meters):
            meter.pending.append(functools.partial(_flush, router._counts, meters, size))
        return router

    def route(self, ids: torch.Tensor, skips: int = 0) -> Route:
        refuse_skips(skips)
        return self.route_batch(KeyBatch(ids))

    def route_batch(self, batch: KeyBatch) -> Route:
        """Its `shard_rows` are the distinct keys, or for several tables pairs with a table."""
        job, runtime, count = self.owners.job, self.owners.runtime, batch.keys.numel()
        ids, bits = runtime.empty(batch.keys.shape, torch.int64), count.bit_length()
        numbering = Numbering(runtime.backend, batch, job.size, self._tables, bits, ids)
        if bits not in self._of_numbers:  # each rank has that many bits of ids for each table
            partition = Partition.even(job.size * self._tables << bits, job.size)
            self._of_numbers[bits] = Owners(job, partition, Uncounted())
        route = Route(self._of_numbers[bits], ids, NEGATIVE)
        if self._tables > 1:
            route.shard_rows = runtime.empty((count, 2), torch.int64)
        numbering.list_distinct(
            route.order, route.starts, route.summary, route.shard_rows, self._counts
        )
        route.owners = self.owners
        return route


def _flush(counts: torch.Tensor, meters: Sequence[Meter | None], row_bytes: int) -> None:
    for meter, by_owner in zip(meters, counts.T.tolist(), strict=True):
        if meter is not None:
            meter.count_by_owner(by_owner, 0, row_bytes)
    counts.zero_()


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
