"""A cache in front of an exchange by key."""

from collections.abc import Callable

import torch

from wholestore.device.host import as_bytes, typed
from wholestore.exchange.keys import refuse_skips
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import ABSENT_ID
from wholestore.table.sources.cache import Cache
from wholestore.table.sources.cached import CachedSource
from wholestore.table.sources.source import Plan, RowSource, afterwards

HASHES = 2**47

_KEY_BYTES, _ODD = 8, -0x61C8864680B583EB


def with_key(row: RowFormat) -> RowFormat:
    """What such a cache holds of a row."""
    return RowFormat(torch.uint8, (row.size + _KEY_BYTES,))


class CachedByKey(CachedSource):
    """A cache's ids are shorter than keys. So it goes by a hash, and keeps the key with the row."""

    def __init__(self, source: RowSource, cache: Cache, row: RowFormat) -> None:
        super().__init__(source, cache)
        self._row, self._runtime = row, cache.rows.runtime

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        refuse_skips(skips)
        keys, row = ids.view(-1).long(), self._row
        entries = self._runtime.empty((len(keys), row.size + _KEY_BYTES), torch.uint8)
        misses = self._cache.look_up(_hashes(keys), entries)
        others = (entries[:, row.size :] != _bytes_of(keys, _KEY_BYTES)).any(1)
        places = (others | (misses.ids != ABSENT_ID)).nonzero()[:, 0]
        fetched = self._fetch(keys[places], plan)

        def complete() -> None:
            entries[places] = fetched()
            self._cache.admit(misses, entries, entries)
            rows = self._runtime.empty((len(keys), row.size), torch.uint8)
            out.copy_(typed(rows.copy_(entries[:, : row.size]), out.shape, row.dtype))

        afterwards(plan, complete)

    def warm(self, ids: torch.Tensor, uses: int, plan: Plan | None) -> None:
        fetched = self._fetch(ids, plan)
        afterwards(plan, lambda: self._cache.offer(_hashes(ids), fetched(), uses))

    def _fetch(self, keys: torch.Tensor, plan: Plan | None) -> Callable[[], torch.Tensor]:
        row = self._row
        rows = self._runtime.empty((len(keys), *row.shape), row.dtype)
        self._source.read(keys, rows, 0, plan)
        return lambda: torch.cat([_bytes_of(rows, row.size), _bytes_of(keys, _KEY_BYTES)], 1)


def _hashes(keys: torch.Tensor) -> torch.Tensor:
    return (keys * _ODD >> 17) & (HASHES - 1)


def _bytes_of(rows: torch.Tensor, size: int) -> torch.Tensor:
    return as_bytes(rows).view(len(rows), size)
