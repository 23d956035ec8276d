"""Which of a model's tables of bags lie whole at one rank, which then pools them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wholestore.comm.job import Job
from wholestore.memory.placement import MEMORY_LOCATIONS, choose_placement


class TableSize(NamedTuple):
    rows: int
    row_bytes: int
    summed: bool  # whether its lookups are sums or means, for which an owner sends one row a bag


def partitions_for(
    job: Job, operation: str, sizes: Sequence[TableSize], options: Mapping[str, Any]
) -> list[list[int] | None]:
    """Collective. The `partition` of each table that is to be made with these options."""
    location = options.get("memory_location", "cpu")
    # A cache and a disk work on single rows, and on a mapped table nothing travels.
    by_rows = options.get("cache_policy") or location not in MEMORY_LOCATIONS
    if (
        job.size == 1
        or by_rows
        or not any(size.summed for size in sizes)
        or options.get("partition") is not None
    ):
        return [options.get("partition")] * len(sizes)
    if choose_placement(job, operation, options.get("memory_type", "auto"), location).mapped:
        return [None] * len(sizes)
    owners = choose_owners(sizes, job.size)
    return [
        None if owner is None else [size.rows * (rank == owner) for rank in range(job.size)]
        for size, owner in zip(sizes, owners, strict=True)
    ]


def choose_owners(sizes: Sequence[TableSize], ranks: int) -> list[int | None]:
    """A rank for each table of at most half a rank's share of all bytes. The others are divided."""
    weights = [size.rows * size.row_bytes for size in sizes]
    most = sum(weights) / ranks / 2
    small = [n for n, size in enumerate(sizes) if size.summed and weights[n] <= most]
    even, loads, counts = sum(weights[n] for n in small) / ranks, [0] * ranks, [0] * ranks
    owners: list[int | None] = [None] * len(sizes)
    for n in sorted(small, key=weights.__getitem__, reverse=True):
        # A tiny table is as much work as a large one, so those with room take turns.
        roomy = [rank for rank in range(ranks) if loads[rank] + weights[n] <= max(even, *loads)]
        owner = min(roomy, key=lambda r: (counts[r], loads[r]), default=loads.index(min(loads)))
        owners[n], loads[owner], counts[owner] = owner, loads[owner] + weights[n], counts[owner] + 1
    return owners
