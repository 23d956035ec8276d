"""A table: its ids, its shards and its codec, and the sources that are stacked on them."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from wholestore.bindings.gate import Gate
from wholestore.comm.hosts import Peer
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.device.cuda_graphs import keep_for_graph, retire_graphs
from wholestore.device.host import export, typed
from wholestore.errors import BackendError, ClosedError, InvalidTypeError, InvalidValueError
from wholestore.exchange.exchange import Exchange
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.storage import MemoryBlock
from wholestore.memory.write_locks import WorkersPause
from wholestore.table.codecs import Codec, Plain
from wholestore.table.ids.ids import Dependent, Ids, Listing
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.origins import Origins
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.cache import Cache, CachedSource, Warmable
from wholestore.table.sources.decoded import decoding
from wholestore.table.sources.exchanged import ExchangedSource
from wholestore.table.sources.source import CallPlan, RowSource, Write
from wholestore.table.views import Views
from wholestore.table.workers import Ticket, Workers

_log = logging.getLogger("wholestore")

Part = TypeVar("Part")


class Caching(NamedTuple):
    rows: int = 0  # that were asked for, which like `at_owner` is the same on every rank
    at_owner: bool = False  # of the rank's own shard, and not of what it reads
    cache: Cache | None = None  # absent where it would bring no row nearer


class RowBlock(NamedTuple):
    """Some rows of one rank, with their ids."""

    ids: range | torch.Tensor
    rows: torch.Tensor


class _WhileUsable(Generic[Part]):
    """An attribute that costs nothing to read, and raises once the table has put it away."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: "Table", owner: type) -> Part:
        table.check_usable()
        part: Part = vars(table)[self._name]
        return part


class Table:
    """A call keeps the parts that it reads, so `close()` on another thread frees nothing in use."""

    ids = _WhileUsable[Ids]()
    shards = _WhileUsable[Shards]()
    caching = _WhileUsable[Caching]()
    exchange = _WhileUsable[Exchange]()
    source = _WhileUsable[RowSource]()  # of numbers by id
    at_owners = _WhileUsable[ExchangedSource]()  # of stored rows, for a collective call
    cached = _WhileUsable[Warmable | None]()  # the one among the sources that has the cache

    def __init__(self, job: Job, ids: Ids, shards: Shards, codec: Codec) -> None:
        """Every rank makes it, so that they number their tables alike."""
        self.job, self.runtime = job, job.runtime
        self.codec, self.placement = codec, shards.placement
        self.row, self.keyed, self.lowest_id = codec.decoded, ids.keyed, ids.lowest
        self.exchanges = not shards.direct  # whether reading goes through the other ranks
        self.writes_at_owners = self.exchanges or ids.keyed  # since those insert keys
        self.views, self.writes, self.origins = Views(), 0, Origins()
        self._loads, self._is_written_by_graphs = 0, False
        self.gate = Gate()  # which a read passes unless it holds the job's section, as a load does
        self.why_frozen = shards.why_read_only or codec.why_read_only
        # Where a load or a resize may change it.
        self.workers = Workers() if shards.why_read_only is None else None
        self.settled = self.frozen  # whether no view is left through which rows might change
        # The tables that have a row for each of its rows, and what a new one of theirs is full of.
        self.companions: weakref.WeakKeyDictionary[Table, float] = weakref.WeakKeyDictionary()
        # By whoever has a say, what raises if the table cannot be cut to so many rows.
        self.cut_checks = weakref.WeakKeyDictionary[object, Callable[[int], None]]()
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.is_companion = self.closed = False
        self._put_away: dict[str, Any] = {}
        self._when_used: Callable[[Table], None] | None = None
        self.replace_parts(ids, shards)
        job.tables.add(self)
        _log.debug("%s: %d rows of %s, %s", self.name, ids.count, self.row, self.placement)

    @classmethod
    def numbered(
        cls, job: Job, operation: str, placement: Placement, partition: Partition, codec: Codec
    ) -> Self:
        """Collective. Zeros in memory, which other ranks may use after a barrier."""
        ids = RangeIds(job, partition)
        return cls(job, ids, allocate_shards(job, operation, ids, placement, codec.stored), codec)

    def beside(self, operation: str, row: RowFormat, value: float) -> "Table":
        """Collective. A table whose rows come and go with this one's, and begin full of `value`."""
        # Only owners train it. But where one rank can save the rows alone, it can save this too.
        placement = Placement("distributed", self.placement.location, place=self.placement.place)
        if self.placement.mapped:
            placement = replace(self.placement, memory_type="chunked", for_workers=False)
        shards = allocate_shards(self.job, operation, self.ids, placement, row, value, self.shards)
        companion = Table(self.job, self.ids, shards, Plain(row))
        self.companions[companion], companion.is_companion = value, True
        return companion

    # What it is. All of this can be asked of a closed table too.

    @property
    def count(self) -> int:
        return self._last_count if (ids := vars(self).get("ids")) is None else ids.count

    @property
    def partition(self) -> Partition:
        """How many ids each rank owns."""
        return self._last_partition if (ids := vars(self).get("ids")) is None else ids.partition

    @property
    def row_range(self) -> tuple[int, int]:
        return self.partition.range_of(self.job.rank)

    @property
    def frozen(self) -> bool:
        return self.why_frozen is not None

    @property
    def version(self) -> int:
        """Changes with this rank's writes and barriers, and so on all ranks if it exchanges."""
        if self.settled or "ids" not in vars(self):
            return -self._loads
        return 1 + self.writes + self.ids.changes + self.job.users_barriers

    @property
    def stamp(self) -> object:
        """Changes with whatever this rank does to the rows or keys. None where it cannot tell."""
        if "ids" not in vars(self) or self._is_written_by_graphs or self.views.any_alive():
            return None
        if (lock := self.shards.locks.table_lock) is not None and lock.worker_has_written:
            return None
        return self.writes, self.ids.changes, self.ids.clock, self.views.given

    # Reading and writing.

    def check_usable(self) -> None:
        if self._when_used is not None:
            self._when_used(self)

    def check_loadable(self) -> None:
        """A load is the one use of a table that the last one has left half filled."""
        if not self._put_away:
            self.check_usable()

    def freeze(self, has_views: bool) -> None:
        """An earlier view can still be written to, so caches then go on expiring at barriers."""
        if not self.frozen:
            self.why_frozen = "was frozen"
        self.settled = not has_views

    def writable(self) -> Shards:
        """Every write begins here."""
        shards = self.shards
        if self.why_frozen:
            raise InvalidValueError(
                f"the table {self.why_frozen}, and so is read-only; write to a copy"
            )
        self.writes += 1
        if self.runtime.capturing():
            self._is_written_by_graphs = True
            keep_for_graph([self])
        return shards

    def write_at_owners(self, write: Write, plan: CallPlan) -> None:
        """Whatever the memory type."""
        self.at_owners.write(write, plan)
        if (cache := self.caching.cache) is not None:
            plan.last_steps.append(cache.expire)

    def take(self, slots: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of slots that this rank reaches: as numbers of `dtype`, or else as stored."""
        rows, places = self.shards.reach(slots)
        if dtype is None:
            return rows.take(places)
        out = self.runtime.empty((*slots.shape, *self.row.shape), dtype)
        self.codec.decode(rows, places, out)
        return out

    def blocks(self, step: int, decoded: bool = False) -> Iterator[RowBlock]:
        """This rank's rows on its device, as stored unless `decoded`. They must only be read."""
        listing, dtype = self.ids.listing(), self.row.dtype if decoded else None
        for start in range(0, listing.size, step):
            stop = min(start + step, listing.size)
            yield RowBlock(listing.ids_in(start, stop), self.span(listing, start, stop, dtype))

    def put(self, block: RowBlock) -> None:
        """Stores rows of this rank's, even in a frozen table. A barrier must follow."""
        (ids, rows), shards = block, self.shards
        if isinstance(ids, range):
            self.await_writes_to_host()
            shards.store(range(ids.start - shards.first, ids.stop - shards.first), rows)
        else:
            shards.store(self.ids.slots_of(ids) - shards.first, rows)

    def span(
        self, listing: Listing, start: int, stop: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`take` for those places of a listing, without a copy where the rows lie so."""
        as_stored = dtype in (None, self.codec.stored.dtype)
        if as_stored and self.placement.location == self.runtime.device.type:
            own = self.stored_view(listing)
            if own is not None:
                return own[start:stop]
        places = torch.arange(start, stop, device=self.runtime.device)
        return self.take(listing.slots_at(places), dtype)

    def stored_view(self, listing: Listing) -> torch.Tensor | None:
        """The listing's rows for reading, if they are those of this rank's memory, in order."""
        shards, own = self.shards, self.ids.listing()
        if not shards.in_memory or listing.slots is not None or listing[:2] != own[:2]:
            return None
        self.await_writes_to_host()
        return shards.own_tensor(listing.size)

    # Views.

    def own_rows(self, on_device: bool = False) -> torch.Tensor:
        """This rank's rows, without a copy. Those of a frozen table must only be read.

        With `on_device`, host rows come as a tensor of the rank's GPU, where that can be done.
        """
        count = self.partition.counts[self.job.rank]
        return self._expose(self.viewable().own_block(), count, on_device)

    def all_rows(self, on_device: bool = False) -> torch.Tensor:
        if self.placement.memory_type != "continuous":
            raise InvalidValueError(
                f"a {self.placement.memory_type} table does not lie in one address range; create "
                "it with memory_type='continuous', or use local() or gather()"
            )
        return self._expose(self.viewable().blocks()[0], self.count, on_device)

    def rows_of(self, rank: int, on_device: bool = False) -> torch.Tensor:
        """Of a continuous or chunked table."""
        first, end = self.partition.range_of(rank)
        if self.placement.memory_type == "continuous":
            return self.all_rows(on_device)[first:end]
        return self._expose(self.viewable().blocks()[rank], end - first, on_device)

    def await_writes_to_host(self) -> None:
        """No stream puts the host's use of a view behind a GPU's writes."""
        if self.placement.location == "cpu" and not self.runtime.capturing():
            self.runtime.synchronize()

    def viewable(self) -> Shards:
        if self.codec.why_read_only or not self.shards.in_memory:
            cause = self.codec.why_read_only or f"lies on {self.placement.location}"
            raise InvalidValueError(
                f"the table {cause}, and so has no rows of numbers to view; "
                "read it with gather(), or make a plain copy with clone()"
            )
        return self.shards

    def _expose(self, block: MemoryBlock, rows: int, on_device: bool) -> torch.Tensor:
        # A storage of its own, so that nothing done to the tensor reaches the table's.
        raw = block.part(0, rows * self.row.size).raw
        # A GPU sees registered host memory at the host's own address, on all but old systems.
        if on_device and block.memory is not None and block.address == raw.data_ptr():
            raw = export(block.memory, block.offset, len(raw), self.runtime.device)
        elif on_device and len(raw) == 0:
            raw = raw.to(self.runtime.device)
        if raw.is_cpu:
            self.await_writes_to_host()
        if not self.frozen:
            self.views.add(raw)
            if lock := self.shards.locks.workers_lock:
                lock.note_workers_write()
        return typed(raw, (rows, *self.row.shape), self.row.dtype)

    # Its parts.

    def replace_parts(self, ids: Ids, shards: Shards, caching: Caching = Caching()) -> None:  # noqa: B008
        """On every rank. It takes a new number, since steps remember a table's layout by that."""
        retire_graphs(self, "has been resized")
        self.number, self.name = self.job.tables_made, f"table {self.job.tables_made}"
        self.job.tables_made += 1
        self.writes += 1
        self._stack(ids, shards, ids.exchange(shards), caching)

    def set_caching(self, caching: Caching) -> None:
        self._stack(self.ids, self.shards, self.exchange, caching)

    def _stack(self, ids: Ids, shards: Shards, exchange: Exchange, caching: Caching) -> None:
        rows, at_owner, cache = caching
        cached: Warmable | None = None
        own = shards.own_source()
        if cache is not None and at_owner:
            own = cached = CachedSource(own, cache)
        at_owners = ExchangedSource(self.name, ids, shards, exchange, own, as_stored=rows > 0)
        stored = shards.source if shards.direct else at_owners
        if cache is not None and not at_owner:
            by_slot = CachedSource(stored, cache)
            stored = cached = by_slot if shards.direct else ids.caching(stored, cache, shards.row)
            ids.watch(cache)
        source = decoding(self.runtime, stored, self.codec)
        source = ids.locating(source) if shards.direct else source
        parts = ids, shards, caching, exchange, source, at_owners, cached
        vars(self).update(zip(_PARTS, parts, strict=True))
        self._tell_dependents()

    def _tell_dependents(self) -> None:
        for dependent in list(self.dependents):
            dependent.forget()

    def _take_parts(self, when_used: Callable[["Table"], None]) -> dict[str, Any]:
        if "ids" in vars(self):
            self._last_count = self.count
            self._last_partition = vars(self.ids).get("partition") or Partition.even(
                self.count, self.job.size
            )
        self._when_used = when_used
        parts = {name: vars(self).pop(name) for name in _PARTS if name in vars(self)}
        self._tell_dependents()
        return parts

    # Its life.

    def stand_in(self) -> "Table":
        """The same parts, which can be used even while this table is half loaded."""
        self.check_loadable()
        stand_in = Table.__new__(Table)
        vars(stand_in).update(vars(self), **self._put_away, _when_used=None)
        return stand_in

    def begin_load(self) -> "Table":
        """The table refuses use until `end_load`. Returns a stand-in through which to fill it."""
        stand_in = self.stand_in()
        self._put_away = {name: getattr(stand_in, name) for name in _PARTS}
        self._take_parts(_refuse_half_loaded)
        self.writes += 1
        self._loads += 1
        return stand_in

    def end_load(self) -> None:
        """After a barrier."""
        if (cache := self._put_away["caching"].cache) is not None:
            cache.expire()
        vars(self).update(self._put_away, _put_away={}, _when_used=None)

    def close(self) -> None:
        retire_graphs(self, "has been closed")
        self._take_parts(_refuse_closed)
        self._put_away, self.workers, self.closed = {}, None, True

    def memory_in_use(self) -> list[Callable[[], object]]:
        """Weak references to what every call on the table keeps alive."""
        shards = vars(self).get("shards") or self._put_away.get("shards")
        return [weakref.ref(block) for block in shards.blocks()] if shards else []

    def leave_to_parent(self) -> None:
        """In a forked process, which must not call CUDA, not even to free something."""
        _kept_for_ever.append(dict(vars(self)))
        if "ids" not in vars(self):
            return
        on_gpu = isinstance(self.runtime, CudaRuntime)
        try:
            if on_gpu:
                self._take_parts(functools.partial(_map_again, *self._for_worker()))
            elif self.workers is not None:
                if not self.frozen:  # it goes on with its parent's mappings, if the ids allow that
                    self.ids.for_worker(False)
                parts = {name: vars(self)[name] for name in _PARTS}
                self._take_parts(functools.partial(_go_on, self.workers.ticket(), parts))
        except InvalidTypeError as error:
            self._take_parts(functools.partial(_refuse_worker, str(error)))
        if on_gpu:
            self.job = Job.for_worker(self.job.rank, self.job.peers)
            self.runtime = self.job.runtime

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker that is being spawned."""
        recipes = self._for_worker()
        return _in_worker, (self.job.rank, self.job.peers, *recipes, self.codec, self.why_frozen)

    def _for_worker(self) -> tuple[Ticket | None, Callable[[Job], Ids], Callable[[Job], Shards]]:
        recipes = self.ids.for_worker(self.frozen), self.shards.for_worker()
        return self.workers.ticket() if self.workers else None, *recipes


def pausing_workers(job: Job, operation: str, tables: Iterable[Table]) -> WorkersPause:
    """For the job's tables, which a load may have left half filled."""
    return WorkersPause(job, operation, [table.stand_in().shards.locks for table in tables])


def allocate_shards(
    job: Job,
    operation: str,
    ids: Ids,
    placement: Placement,
    row: RowFormat,
    value: float | None = None,
    beside: Shards | None = None,
) -> Shards:
    """Collective. As `Ids.allocate`, in any place. A companion's lie `beside` its table's."""
    if (place := placement.place) is None:
        return ids.allocate(operation, placement, row, value)
    shards: Shards = (
        place.allocate(job, operation, ids, row)
        if beside is None
        else place.beside(beside, operation, ids, row, value or 0.0)
    )
    return shards


_PARTS = "ids", "shards", "caching", "exchange", "source", "at_owners", "cached"

_kept_for_ever: list[object] = []


def _refuse_closed(table: Table) -> None:
    cause = "its communicator was finalized" if table.job.channel.closed else "it was closed"
    raise ClosedError(f"the table cannot be used, because {cause}; create it again")


def _refuse_half_loaded(table: Table) -> None:
    with table.gate:  # another thread's load may only be under way
        if "ids" in vars(table):
            return
    raise BackendError(
        "a load into the table was cut short, and left it with old rows and new; load it again"
    )


def _refuse_worker(message: str, table: Table) -> None:
    raise InvalidTypeError(message)


def _go_on(ticket: Ticket, parts: dict[str, Any], table: Table) -> None:
    ticket.redeem()
    vars(table).update(parts, _when_used=None)


def _map_again(
    ticket: Ticket | None, ids: Callable[[Job], Ids], shards: Callable[[Job], Shards], table: Table
) -> None:
    if ticket is not None:
        ticket.redeem()
    table.replace_parts(ids(table.job), shards(table.job))
    table._when_used = None  # noqa: SLF001


def _in_worker(
    rank: int,
    peers: Sequence[Peer],
    ticket: Ticket | None,
    ids: Callable[[Job], Ids],
    shards: Callable[[Job], Shards],
    codec: Codec,
    why_frozen: str | None,
) -> Table:
    if ticket is not None:
        ticket.redeem()
    job = Job.for_worker(rank, peers)
    table = Table(job, ids(job), shards(job), codec)
    table.why_frozen = why_frozen
    return table
