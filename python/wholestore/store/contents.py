"""An open table's memory, and the sources that are stacked on it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from wholestore.bindings.rows import TableView
from wholestore.comm.job import Job
from wholestore.exchange.meter import Meter
from wholestore.exchange.owners import Owners
from wholestore.exchange.ways import Exchange, FlatExchange, RelayedExchange
from wholestore.memory.additions import Additions
from wholestore.memory.partition import Partition
from wholestore.memory.placement import ON_DISK, Placement
from wholestore.memory.row_format import RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.memory.storage import Storage
from wholestore.store.cache import Cache
from wholestore.store.cached import CachedSource
from wholestore.store.codec import Codec
from wholestore.store.decoded import DecodedSource, MappedDecodedSource
from wholestore.store.disk import DiskSource
from wholestore.store.exchanged import ExchangedSource
from wholestore.store.mapped import MappedSource
from wholestore.store.source import RowSource


class Caching(NamedTuple):
    rows: int = 0  # that were asked for, which like `at_owner` is the same on every rank
    at_owner: bool = False  # of the rank's own shard, and not of what it reads
    cache: Cache | None = None  # absent where it would bring no row nearer


@dataclass(frozen=True)
class Contents:
    """A call holds this, so that `close()` on another thread frees nothing in use."""

    storage: Storage
    shard: Rows  # this rank's rows, numbered from 0
    mapped: Rows  # the rows that it reaches by global id: all, its host's, or none
    exchange: Exchange
    meter: Meter
    source: RowSource
    through_owners: RowSource  # for a collective call, whatever the memory type
    caching: Caching
    additions: Additions
    codec: Codec | None = None  # of quantized rows, which only `source` and `take_own` decode
    disk: DiskSource | None = None  # with which `shard` and `mapped` have no rows

    @classmethod
    def over(
        cls,
        job: Job,
        name: str,
        placement: Placement,
        partition: Partition,
        row: RowFormat,
        storage: Storage,
    ) -> Self:
        meter = Meter(job, row.size, storage.counters)
        owners = Owners(job, partition, meter, storage.starts)
        first, end = owners.own
        in_memory = placement != ON_DISK
        shard = Rows.at(job.runtime, row, (end - first) * in_memory, storage.own.address, storage)
        direct = placement.mapped or job.size == 1
        if storage.origins is not None:
            shards = storage, 0, storage.origins, owners.view
            view = TableView(partition.rows, row.size, element_of(row.dtype), *shards)
            mapped = Rows(job.runtime, row, view)
        else:
            count = partition.rows if direct and in_memory else 0
            mapped = Rows.at(job.runtime, row, count, storage.blocks[0].address, storage)
        mapped.view.on_host = shard.view.on_host = placement.location == "cpu"
        mapped.view.count_in(storage.counters, first, end)
        relayed = not direct and placement.shared and job.hosts.most_ranks > 1
        exchange = (RelayedExchange if relayed else FlatExchange)(owners)
        additions = Additions(job, placement, storage.lock)
        sources = _sources(name, direct, exchange, mapped, shard, Caching(), additions)
        return cls(storage, shard, mapped, exchange, meter, *sources, Caching(), additions)

    @property
    def plain(self) -> bool:
        """Whether `shard` and `mapped` hold the very rows that `source` gives."""
        return self.codec is None and self.disk is None

    def with_caching(self, name: str, direct: bool, caching: Caching) -> Self:
        source, exchanged = _sources(
            name, direct, self.exchange, self.mapped, self.shard, caching, self.additions
        )
        if self.disk is not None:
            source = self.disk if caching.cache is None else CachedSource(self.disk, caching.cache)
        if self.codec is not None and direct and caching.cache is None and self.disk is None:
            source = MappedDecodedSource(self.mapped, self.codec)
        elif self.codec is not None:
            source = DecodedSource(self.shard.runtime, source, self.codec)
        return replace(self, source=source, through_owners=exchanged, caching=caching)

    def with_codec(self, name: str, direct: bool, codec: Codec | None) -> Self:
        return replace(self, codec=codec).with_caching(name, direct, self.caching)

    def take_own(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Rows of this rank's shard, numbered from 0."""
        runtime, row = self.shard.runtime, self.codec.decoded if self.codec else self.shard.row
        out = runtime.empty((*rows.shape, *row.shape), dtype)
        if self.disk is not None:
            disk = DecodedSource(runtime, self.disk, self.codec) if self.codec else self.disk
            disk.read(rows + self.exchange.owners.own[0], out, 0, None)
        elif self.codec is not None:
            self.codec.decode(self.shard, rows, out)
        else:
            self.shard.gather(rows, out)
        return out


def _sources(
    name: str,
    direct: bool,
    exchange: Exchange,
    mapped: Rows,
    shard: Rows,
    caching: Caching,
    additions: Additions,
) -> tuple[RowSource, RowSource]:
    def cached(source: RowSource, wanted: bool) -> RowSource:
        cache = caching.cache
        return CachedSource(source, cache) if wanted and cache is not None else source

    own = cached(MappedSource(shard, additions), caching.at_owner)
    exchanged: RowSource = ExchangedSource(name, exchange, mapped, shard, own, caching.rows > 0)
    exchanged = cached(exchanged, not caching.at_owner)
    return cached(MappedSource(mapped, additions), True) if direct else exchanged, exchanged
