"""Another number of rows for a table on a `Disk`. Only rows that were written move."""

from collections.abc import Sequence
from dataclasses import replace

from wholestore.checks import MAX_IDS
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.in_memory import Shards
from wholestore.table.shards.paged.disk import PagedShards, paged_shards
from wholestore.table.sources.source import Plan, Write
from wholestore.table.table import Table

_MOST_BYTES = 32 * 2**20  # that a rank sends at a time


def resized(tables: Sequence[tuple[Table, float]], ids: RangeIds) -> list[Shards]:
    """Collective. New shards for a table and its companions, whose rows begin as the values."""
    (first, _), *companions = tables
    job, disk = first.job, first.placement.place
    assert disk is not None
    made = [disk.allocate(job, "resize", ids, first.row)]
    try:
        made += [disk.beside(made[0], "resize", ids, old.row, value) for old, value in companions]
        with job.vote("resize"):
            base = paged_shards(first.shards).column.base
            end = min(first.count, ids.count, first.count if base.end is None else base.end)
            made[0].renew(replace(base, end=end))
        for (old, _), shards in zip(tables, made, strict=True):
            new = Table(job, ids, shards, old.codec)
            try:
                _move(old, new, shards)
            finally:
                new.close()
    except BaseException:
        made[0].abandon()
        raise
    return made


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
            new.write_at_owners(Write(some, old.take(some)), plan := Plan(vote))
        plan.start()()
