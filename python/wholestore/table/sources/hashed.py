"""The stage in front of a cache of an exchange by key.

A cache's ids are shorter than keys. So it goes by a hash, and keeps each key behind its row.
"""

import torch

from wholestore.device.cpu import Runtime
from wholestore.device.host import as_bytes, typed
from wholestore.exchange.keys import refuse_skips
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import ABSENT_ID
from wholestore.table.sources.cache import Cache, CachedSource
from wholestore.table.sources.source import CallPlan, ReadOnly, RowSource, afterwards

HASHES = 2**47

_KEY_BYTES, _ODD = 8, -0x61C8864680B583EB


def with_key(row: RowFormat) -> RowFormat:
    """What such a cache holds of a row."""
    return RowFormat(torch.uint8, (row.size + _KEY_BYTES,))


class HashedSource(ReadOnly):
    """Writes go through the owners, who insert keys."""

    def __init__(self, source: RowSource, cache: Cache, row: RowFormat) -> None:
        self._source, self._cache, self._row = source, cache, row

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        refuse_skips(skips)
        keys, row, empty = ids.view(-1).long(), self._row, self._cache.rows.runtime.empty
        entries = empty((len(keys), row.size + _KEY_BYTES), torch.uint8)
        self._cached(keys).read(_hashes(keys), entries, 0, plan)

        def complete() -> None:
            rows = empty((len(keys), row.size), torch.uint8).copy_(entries[:, : row.size])
            out.copy_(typed(rows, out.shape, row.dtype))

        afterwards(plan, complete)

    def warm(self, ids: torch.Tensor, uses: int, plan: CallPlan | None) -> None:
        self._cached(ids).warm(_hashes(ids), uses, plan)

    def _cached(self, keys: torch.Tensor) -> CachedSource:
        entries = _Entries(self._cache.rows.runtime, self._source, self._row, keys)
        return CachedSource(entries, self._cache)


class _Entries(ReadOnly):
    """Behind the cache, for one call's keys. It also replaces a hit that is another key's row."""

    def __init__(
        self, runtime: Runtime, source: RowSource, row: RowFormat, keys: torch.Tensor
    ) -> None:
        self._runtime, self._source, self._row, self._keys = runtime, source, row, keys

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        row = self._row
        others = (out[:, row.size :] != _bytes_of(self._keys, _KEY_BYTES)).any(1)
        places = (others | (ids != ABSENT_ID)).nonzero()[:, 0]
        keys, rows = self._keys[places], self._runtime.empty((len(places), *row.shape), row.dtype)
        self._source.read(keys, rows, 0, plan)

        def complete() -> None:
            out[places] = torch.cat([_bytes_of(rows, row.size), _bytes_of(keys, _KEY_BYTES)], 1)

        afterwards(plan, complete)


def _hashes(keys: torch.Tensor) -> torch.Tensor:
    return (keys * _ODD >> 17) & (HASHES - 1)


def _bytes_of(rows: torch.Tensor, size: int) -> torch.Tensor:
    return as_bytes(rows).view(len(rows), size)
