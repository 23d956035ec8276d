"""How large a table's cache is, where it stands, and filling it from a ranking."""

import math
import numbers
from dataclasses import dataclass

import torch

from wholestore.bindings.rows import raise_bad_id
from wholestore.checks import MAX_IDS, whole_number
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.memory.memory_check import require_memory
from wholestore.memory.partition import within_bounds
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.table.sources.cache import Cache
from wholestore.table.sources.hashed import HASHES, with_key
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Caching, Table

_BOOKKEEPING_BYTES = 24  # for each row
_PART_BYTES = 32 * 2**20
_TIERS = 8


@dataclass(frozen=True, kw_only=True)
class CachePolicy:
    """How many hot rows each rank keeps near it.

    Args:
        ratio: A share of the table's rows, or of a keyed table's capacity, from 0 to 1.
        rows: A number of rows, in place of `ratio`.

    Raises:
        InvalidValueError: Both are given, or neither, or one is out of range.
    """

    ratio: float | None = None
    rows: int | None = None

    def __post_init__(self) -> None:
        with Explaining("CachePolicy"):
            if (self.ratio is None) == (self.rows is None):
                raise InvalidValueError("give either ratio or rows")
            if self.rows is not None:
                object.__setattr__(self, "rows", whole_number("rows", self.rows, 0, MAX_IDS))
            elif isinstance(self.ratio, bool) or not isinstance(self.ratio, numbers.Real):
                raise InvalidTypeError(f"ratio must be a number, not {self.ratio!r}")
            elif not 0 <= float(self.ratio) <= 1:
                raise InvalidValueError(f"ratio must be from 0 to 1, not {self.ratio}")


def check_policy(policy: object) -> None:
    if not isinstance(policy, CachePolicy | None):
        raise InvalidTypeError(f"cache_policy must be a CachePolicy or None, not {policy!r}")


def set_policy(table: Table, operation: str, policy: CachePolicy | None) -> None:
    """Collective."""
    with table.job.vote(operation) as vote:
        check_policy(policy)
        at_owner = table.caching.at_owner
        rows = 0 if policy is None else policy.rows
        if policy is not None and policy.ratio is not None:
            rows = min(round(policy.ratio * (table.ids.capacity or table.count)), MAX_IDS)
        vote.signature = f"table {table.number}, a cache of {rows} rows"
    _install(table, operation, rows or 0, at_owner)


def prepare_for_training(table: Table, operation: str) -> None:
    """Collective. Each step would expire the readers' copies, but an owner can keep its own."""
    private = table.placement.memory_type == "distributed" and table.placement.location == "cpu"
    among_gpus = table.job.size > 1 and any(peer.gpu for peer in table.job.peers)
    rows, at_owner, _ = table.caching
    if private and among_gpus and not at_owner and not table.keyed:
        _install(table, operation, rows, at_owner=True)


def _install(table: Table, operation: str, rows: int, at_owner: bool) -> None:
    job, shards, on_gpu = table.job, table.shards, isinstance(table.runtime, CudaRuntime)
    table.set_caching(Caching(0, at_owner))
    if rows == 0 or shards.row.size == 0:
        return
    row, span = shards.row, shards.slots.counts[job.rank] if at_owner else shards.slots.rows
    near = [] if at_owner else _near_bounds(table, on_gpu)
    if table.keyed and table.exchanges:  # whose slots only the owners know
        row, span, near = with_key(row), HASHES, []
    far = 0 if at_owner and not on_gpu else span - sum(near[1::2]) + sum(near[::2])
    # Sets fill unevenly, so holding every row takes more slots than rows.
    capacity = min(rows, 2 * far)
    size = capacity * (row.size + _BOOKKEEPING_BYTES)
    require_memory(job, operation, "cpu", 0 if on_gpu else size)  # RMM's attempt is its check
    with job.vote(operation):
        cache = None
        if capacity > 0:
            views = table.views if at_owner or job.size == 1 else None
            cache = Cache(job.runtime, row, capacity, span, near, shards.counters, views)
            cache.frozen = table.settled
        job.runtime.synchronize()
    table.set_caching(Caching(rows, at_owner, cache))


def _near_bounds(table: Table, on_gpu: bool) -> list[int]:
    """The slots that a cache would bring no nearer."""
    job = table.job
    if not table.shards.in_memory or (on_gpu and table.placement.location == "cpu"):
        return []
    shared = table.placement.shared and not on_gpu
    return table.shards.slots.bounds_of(job.hosts.neighbours if shared else [job.rank])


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
        plan, row = CallPlan(vote) if exchanges else None, table.shards.row
        if table.cached is not None:
            table.cached.warm(ids, uses, plan)
        elif plan is not None:  # the other ranks may have a cache, and ask for this one's rows
            table.at_owners.read(ids, table.runtime.empty((0, *row.shape), row.dtype), 0, plan)
        if plan is not None:
            plan.prepare()
    if plan is not None:
        plan.start()()
