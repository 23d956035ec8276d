"""New tables from the blocks of old ones: clones, quantized copies and other sizes."""

from collections.abc import Iterable, Iterator

import torch

from wholestore.checks import MAX_ROWS, whole_number
from wholestore.errors import InvalidValueError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import choose_placement
from wholestore.table.codecs import Codec, Plain, codec_for
from wholestore.table.gather import gather_together
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.paged.disk import PagedShards
from wholestore.table.shards.paged.resizing import resized
from wholestore.table.shards.shards import Shards
from wholestore.table.table import Caching, RowBlock, Table, allocate_shards, pausing_workers

_BLOCK_BYTES = 4 * 2**20  # encoding takes a few copies of these


def rows_per_block(table: Table) -> int:
    return max(1, _BLOCK_BYTES // table.row.size) if table.row.size else MAX_ROWS


def copy_table(table: Table, operation: str, format: str | None) -> Table:
    """Collective. It sees every rank's earlier writes. Without a `format`, the copy is plain."""
    job = table.job
    with job.publishing(operation) as vote:
        vote.signature, placement = f"{table.name}, {format}", table.placement
        into_memory = table.shards.why_read_only is not None or not table.shards.in_memory
        codec: Codec = Plain(table.row)
        if operation == "quantize":
            codec = codec_for(format, table.row)  # type: ignore[arg-type]
    if into_memory:
        placement = choose_placement(job, operation, "auto", "cpu")
    ids, placement = table.ids.copy(operation, placement)
    copy = Table(job, ids, allocate_shards(job, operation, ids, placement, codec.stored), codec)
    with pausing_workers(job, operation, [table]):
        filled(copy, operation, encoded(copy, table.blocks(rows_per_block(table), decoded=True)))
    # A copy of quantized rows is rounded, where a load of the floats would not be.
    is_exact = table.codec.name is None
    copy.origins = table.origins.of_copy(table.stamp if is_exact else None, copy.stamp)
    return copy


def encoded(table: Table, numbers: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """The same rows as the table stores them."""
    step = rows_per_block(table)
    for ids, rows in numbers:
        for part in (slice(start, start + step) for start in range(0, len(ids), step)):
            yield RowBlock(ids[part], table.codec.encode(rows[part], ids[part]))


def filled(table: Table, operation: str, stored: Iterable[RowBlock]) -> Table:
    """Collective. A new table with these rows of each rank, or if that fails, a closed one."""
    try:
        with table.job.publishing(operation):
            for block in stored:
                table.put(block)
    except BaseException:
        table.close()
        raise
    return table


def resize(table: Table, rows: int) -> None:
    """Collective, for numbered rows. Nothing changes until the table and its companions all fit."""
    job = table.job
    with job.publishing("resize") as vote:
        table.writable()
        if table.is_companion:
            raise InvalidValueError("an optimizer's state follows its table; resize that")
        if table.workers and table.workers.are_reading():
            raise InvalidValueError(
                "a worker process uses the table, and would be left with its old rows; end the "
                "workers first, such as a DataLoader's persistent ones"
            )
        ids = RangeIds(job, Partition.even(whole_number("rows", rows, 0, MAX_ROWS), job.size))
        for check in table.cut_checks.values():
            check(ids.count)
        # An optimizer that was dropped may still await the collector on some ranks.
        numbers = vote.share([each.number for each in table.companions if not each.closed])
        vote.signature = f"{table.name}, {rows} rows"
    with job.vote("resize"):
        if table.workers:
            table.workers.shut_out()
    everyones = set.intersection(*map(set, numbers.value))
    companions = sorted(table.companions.items(), key=lambda pair: pair[0].number)
    moving = [(table, 0.0), *(pair for pair in companions if pair[0].number in everyones)]
    if isinstance(table.shards, PagedShards):
        moved = resized(moving, ids)
    else:
        moved = []
        for each, value in moving:
            first = moved[0] if moved else None
            shards = allocate_shards(job, "resize", ids, each.placement, each.row, value, first)
            moved.append(_copy_rows(each, ids, shards))
    for (each, _), shards in zip(moving, moved, strict=True):
        each.replace_parts(ids, shards, Caching(at_owner=each.caching.at_owner))
    for each, _ in companions:
        if each.number in set().union(*numbers.value):  # it has kept its old number and size
            each.close()
    job.barrier("resize")


def _copy_rows(old: Table, ids: RangeIds, shards: Shards) -> Shards:
    job, step = old.job, 8 * rows_per_block(old)
    new = Table(job, ids, shards, old.codec)
    first, end = (min(bound, old.count) for bound in new.row_range)
    kept = range(first, end)
    for start in range(0, min(ids.partition.counts[0], old.count) * bool(old.row.size), step):
        with job.vote("resize"):
            part = kept[start : start + step]
            wanted = torch.arange(len(part), device=job.runtime.device) + part.start
            rows = None if old.exchanges else old.take(wanted)
        if rows is None:
            (rows,) = gather_together("resize", [(old, wanted)])
        with job.publishing("resize"):
            if part:
                new.put(RowBlock(part, rows))
    new.close()
    return shards
