"""Filling a table's cache from a ranking."""

import math

import torch

from wholestore.bindings.rows import raise_bad_id
from wholestore.memory.partition import within_bounds
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.table.sources.source import Plan
from wholestore.table.table import Table

_PART_BYTES = 32 * 2**20
_TIERS = 8


def warm(table: Table, ranking: ArrayLike) -> None:
    """Collective if the table is."""
    with table.job.vote_if("warm", table.exchanges) as vote:
        ids = as_ids(ranking, table.runtime).flatten().long()
        for negative in ids[~table.ids.may_exist(ids)][:1].tolist():
            raise_bad_id(negative, table.count)
        ids = _candidates(table, ids)
        if table.exchanges:
            vote.signature, longest = table.name, vote.greatest(len(ids))
    most = longest.value[0] if table.exchanges else len(ids)
    step = max(1, min(_PART_BYTES // max(table.shards.row.size, 1), math.ceil(most / _TIERS)))
    for first in range(0, most, step):
        # Counts as low as those of rows that just get in, so that real use soon takes over.
        _offer(table, ids[first : first + step], _TIERS - _TIERS * first // max(len(ids), 1))


def _candidates(table: Table, ids: torch.Tensor) -> torch.Tensor:
    """The best that the cache takes, as it knows them, and enough others to fill every set."""
    _, at_owner, cache = table.caching
    if cache is None:
        return ids[:0]
    if not table.exchanges:
        ids = table.ids.slots_of(ids)
        ids = ids[ids >= 0]
    if at_owner:
        first, end = table.row_range
        ids = ids[(ids >= first) & (ids < end)] - first
    elif cache.near:
        ids = ids[~within_bounds(ids, ids.new_tensor(cache.near))]
    return ids[: 2 * cache.capacity]


def _offer(table: Table, ids: torch.Tensor, uses: int) -> None:
    exchanges = table.exchanges and not table.caching.at_owner
    with table.job.vote_if("warm", table.exchanges) as vote:
        plan, row = Plan(vote) if exchanges else None, table.shards.row
        if table.cached is not None:
            table.cached.warm(ids, uses, plan)
        elif plan is not None:  # the other ranks may have a cache, and ask for this one's rows
            table.at_owners.read(ids, table.runtime.empty((0, *row.shape), row.dtype), 0, plan)
        if plan is not None:
            plan.prepare()
    if plan is not None:
        plan.start()()
