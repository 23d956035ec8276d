"""Any source, behind a cache."""

from typing import Protocol

import torch

from wholestore.memory.rows import ABSENT, ABSENT_ID
from wholestore.table.sources.cache import Cache
from wholestore.table.sources.source import Plan, RowSource, Write, afterwards


class Warmable(RowSource, Protocol):
    def warm(self, ids: torch.Tensor, uses: int, plan: Plan | None) -> None:
        """Reads past the cache, and offers it the rows as if each had been used so often."""


class CachedSource:
    def __init__(self, source: RowSource, cache: Cache) -> None:
        self._source, self._cache = source, cache

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        cache = self._cache
        # A cast would fill all of `out`, also the rows that are another source's.
        if cache.bypassed or (skips & ABSENT and out.dtype != cache.rows.row.dtype):
            return self._source.read(ids, out, skips, plan)
        rows = cache.landing(out)
        misses = cache.look_up(ids, rows)
        if skips & ABSENT:
            misses.ids.masked_fill_(ids == ABSENT_ID, ABSENT_ID)
        self._source.read(misses.ids, rows, skips | ABSENT, plan)
        afterwards(plan, lambda: cache.admit(misses, rows, out))

    def warm(self, ids: torch.Tensor, uses: int, plan: Plan | None) -> None:
        cache, row = self._cache, self._cache.rows.row
        rows = cache.rows.runtime.empty((len(ids), *row.shape), row.dtype)
        self._source.read(ids, rows, 0, plan)
        afterwards(plan, lambda: cache.offer(ids, rows, uses))

    def write(self, write: Write, plan: Plan | None) -> None:
        self._source.write(write, plan)
        afterwards(plan, self._cache.expire)
