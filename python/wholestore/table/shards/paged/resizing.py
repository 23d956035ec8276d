"""Another number of rows for a table on a `Disk`. Only rows that were written move."""

from collections.abc import Sequence
from dataclasses import replace

from wholestore.checks import MAX_IDS
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.paged.disk import PagedShards, paged_shards
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.source import CallPlan, Write
from wholestore.table.table import Table, allocate_shards

_MOST_BYTES = 32 * 2**20  # that a rank sends at a time


def resized(tables: Sequence[tuple[Table, float]], ids: RangeIds) -> list[Shards]:
    """Collective. New shards for a table and its companions, whose rows begin as the values."""
    (first, _), *companions = tables
    job, placement = first.job, first.placement
    made = [own := paged_shards(allocate_shards(job, "resize", ids, placement, first.row))]
    try:
        for old, value in companions:
            shards = allocate_shards(job, "resize", ids, placement, old.row, value, own)
            made.append(paged_shards(shards))
        with job.vote("resize"):
            base = paged_shards(first.shards).column.base
            end = min(first.count, ids.count, first.count if base.end is None else base.end)
            own.renew(replace(base, end=end))
        for (old, _), shards in zip(tables, made, strict=True):
            new = Table(job, ids, shards, old.codec)
            try:
                _move(old, new, shards)
            finally:
                new.close()
    except BaseException:
        own.abandon()
        raise
    return [*made]


def _move(old: Table, new: Table, shards: PagedShards) -> None:
    job, source = old.job, paged_shards(old.shards)
    with job.vote("resize") as vote:
        written = source.pages.written_ids(source.column)
        written, room = written[written < new.count], shards.pages.room()
        # All ranks may send to one owner, which must hold a write's rows at once.
        fitting = MAX_IDS if room == shards.pages.most_rows else room // job.size
        limits = vote.greatest(len(written), -fitting)
    most, step = limits.value[0], max(1, min(-limits.value[1], _MOST_BYTES // (old.row.size + 8)))
    for start in range(0, most, step):
        with job.vote("resize") as vote:
            some = job.runtime.upload(written[start : start + step])
            new.write_at_owners(Write(some, old.take(some)), plan := CallPlan(vote))
        plan.start()()
