"""Making a table whose rows stay in their files."""

from collections.abc import Callable

from wholestore.checks import one_of
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import MEMORY_TYPES, ON_DISK, choose_placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.front.cache_policy import CachePolicy, set_policy
from wholestore.table.front.create import build
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.ids.ids import Ids
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.file_rows import FileRows, RowsOnDisk
from wholestore.table.shards.in_files import FileShards
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.paged.disk import Disk, paged_shards
from wholestore.table.table import Table


def build_on_disk(
    job: Job,
    operation: str,
    memory_type: str,
    partition: Partition,
    open_files: Callable[[], RowsOnDisk],
    cache_policy: CachePolicy | None = None,
    find_ids: Callable[[], Ids] | None = None,
) -> WholeTensor:
    """Collective. Every rank opens every file, and so reads any row without the others.

    Without `find_ids`, an id is its row's number.
    """
    with job.vote(operation) as vote:
        vote.signature = "on disk"
        if one_of("memory_type", memory_type, MEMORY_TYPES) not in ("auto", ON_DISK.memory_type):
            raise InvalidValueError(
                f"a table on disk cannot be {memory_type}, since every rank reads the files for "
                "itself; leave out memory_type"
            )
        files = open_files()
        row = files.codec.stored
        if row.size > 0 and files.rows != partition.rows:
            raise InvalidValueError(f"the files hold {files.rows} rows, and not {partition.rows}")
        files.rows = partition.rows  # rows without bytes need no file
        ids = RangeIds(job, partition) if find_ids is None else find_ids()
        shards = FileShards(job, partition, row, files)
    table = Table(job, ids, shards, files.codec)
    try:
        if cache_policy is not None:
            set_policy(table, operation, cache_policy)
    except BaseException:
        table.close()
        raise
    return front_of(table)


def build_paged(
    job: Job,
    operation: str,
    memory_type: str,
    disk: Disk,
    partition: Partition,
    row: RowFormat,
    files: FileRows,
    cache_policy: CachePolicy | None = None,
) -> WholeTensor:
    """Collective. A table that can be trained, whose rows are the files' until they are written."""

    def fill(tensor: WholeTensor) -> None:
        paged_shards(table_of(tensor, "table").shards).renew(Base(files=files))

    placement = choose_placement(job, operation, memory_type, disk)
    return build(job, operation, placement, partition, row, fill, cache_policy)
