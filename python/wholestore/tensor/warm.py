"""Filling a table's cache from a ranking."""

import math
from dataclasses import replace

import torch

from wholestore.bindings.rows import raise_bad_id
from wholestore.memory.partition import within_bounds
from wholestore.store.contents import Caching
from wholestore.store.source import Plan
from wholestore.store.table import Table
from wholestore.tensor.arguments import ArrayLike, as_ids

_PART_BYTES = 32 * 2**20
_TIERS = 8


def warm(table: Table, ranking: ArrayLike) -> None:
    """Collective if the table is."""
    with table.job.vote_if("warm", table.exchanges) as vote:
        contents = table.contents()
        ids = as_ids(ranking, table.runtime).flatten().long()
        for extreme in torch.stack(torch.aminmax(ids)).tolist() if len(ids) else ():
            if not 0 <= extreme < table.partition.rows:
                raise_bad_id(extreme, table.partition.rows)
        ids = _candidates(table, contents.caching, ids)
        if table.exchanges:
            vote.signature, longest = table.name, vote.greatest(len(ids))
    most = longest.value[0] if table.exchanges else len(ids)
    step = max(1, min(_PART_BYTES // max(table.stored_row.size, 1), math.ceil(most / _TIERS)))
    cache = contents.caching.cache
    for first in range(0, most, step):
        part = ids[first : first + step]
        rows = _read_past_cache(table, part)
        if cache is not None and len(part):
            # Counts as low as those of rows that just get in, so that real use soon takes over.
            cache.offer(part, rows, _TIERS - _TIERS * first // len(ids))


def _candidates(table: Table, caching: Caching, ids: torch.Tensor) -> torch.Tensor:
    """The best ids that the cache takes, and enough further ones to fill every set."""
    if caching.cache is None:
        return ids[:0]
    if caching.at_owner:
        first, end = table.row_range
        ids = ids[(ids >= first) & (ids < end)] - first
    elif caching.cache.near:
        ids = ids[~within_bounds(ids, ids.new_tensor(caching.cache.near))]
    return ids[: 2 * caching.cache.capacity]


def _read_past_cache(table: Table, ids: torch.Tensor) -> torch.Tensor:
    with table.job.vote_if("warm", table.exchanges) as vote:
        contents, plan = table.contents(), Plan(vote) if table.exchanges else None
        rows = table.runtime.empty((len(ids), *table.stored_row.shape), table.stored_row.dtype)
        if contents.caching.at_owner:
            contents.shard.gather(ids, rows)
        else:
            uncached = replace(contents, codec=None).with_caching(
                table.name, not table.exchanges, Caching()
            )
            uncached.source.read(ids, rows, 0, plan)
        if plan is not None:
            plan.prepare()
    if plan is not None:
        plan.start()()
    return rows
