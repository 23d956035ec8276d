"""The ways to make a table. All are collective, and end in a barrier."""

import zlib
from collections.abc import Callable, Iterable, Sequence

import torch

from wholestore.checks import MAX_ROW_BYTES, MAX_ROWS, whole_number
from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome, Vote
from wholestore.device.host import CPU, as_bytes, copy_into
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Place, Placement, choose_placement
from wholestore.memory.row_format import RowFormat, check_cast, check_dtype
from wholestore.table.codecs import Plain
from wholestore.table.front.arguments import ArrayLike, as_tensor
from wholestore.table.front.cache_policy import CachePolicy, check_policy, set_policy
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import RowBlock, Table

CHUNK_BYTES = 32 * 2**20  # bounds the temporaries of work on a whole shard
_DIGEST_BYTES = 4 * 2**20


@collective("create_tensor")
def create_tensor(
    comm: Communicator,
    memory_type: str,
    memory_location: str | Place,
    dtype: torch.dtype,
    sizes: Sequence[int],
    *,
    partition: Iterable[int] | None = None,
    cache_policy: CachePolicy | None = None,
) -> WholeTensor:
    """Collective. A table of zeros.

    Args:
        comm: The ranks that hold the table.
        memory_type: "continuous", "chunked", "distributed", "hierarchy" or "auto".
        memory_location: "cpu", "cuda" or a `Disk`.
        dtype: Any with a fixed size.
        sizes: The number of rows, and then the shape of one.
        partition: Each rank's number of rows; by default they are even.
        cache_policy: The size of a cache of hot rows on each rank.

    Raises:
        InvalidValueError: A size or the partition is wrong, or the ranks cannot share this type.
        MismatchError: The ranks passed different arguments.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> ws.create_tensor(comm, "auto", "cpu", torch.float16, [1000, 64]).shape
        torch.Size([1000, 64])
    """
    job = job_of(comm, "create_tensor")
    with job.vote("create_tensor") as vote:
        owners, row = check_shape(job, dtype, sizes, partition)
        vote.signature = describe(owners, row, cache_policy)
    placement = choose_placement(job, "create_tensor", memory_type, memory_location)
    return build(job, "create_tensor", placement, owners, row, None, cache_policy)


@collective("from_tensor")
def from_tensor(
    comm: Communicator,
    full: ArrayLike,
    *,
    memory_type: str = "auto",
    memory_location: str | Place = "cpu",
    dtype: torch.dtype | None = None,
    partition: Iterable[int] | None = None,
    cache_policy: CachePolicy | None = None,
) -> WholeTensor:
    """Collective. A table with a copy of the rows of `full`.

    Args:
        comm: The ranks that hold the table.
        full: All rows, the same on every rank.
        memory_type: "continuous", "chunked", "distributed", "hierarchy" or "auto".
        memory_location: "cpu", "cuda" or a `Disk`.
        dtype: What to cast the rows to.
        partition: Each rank's number of rows; by default they are even.
        cache_policy: The size of a cache of hot rows on each rank.

    Raises:
        MismatchError: The ranks' rows differ. Beyond 4 MiB, a sample of them is compared.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> ws.from_tensor(comm, torch.tensor([10, 20, 30])).gather([2, 2]).tolist()
        [30, 30]
    """
    job = job_of(comm, "from_tensor")
    with job.vote("from_tensor") as vote:
        source = as_tensor("full", full)
        owners, row = check_shape(job, stored_dtype(source.dtype, dtype), source.shape, partition)
        vote.signature = describe(owners, row, cache_policy)
        if job.size > 1:
            vote.signature += f", rows with the checksum {digest_of(source):08x}"
    placement = choose_placement(job, "from_tensor", memory_type, memory_location)
    own = source[slice(*owners.range_of(job.rank))]
    return build(
        job,
        "from_tensor",
        placement,
        owners,
        row,
        lambda t: put_own_rows(t, own),
        cache_policy,
    )


@collective("from_local")
def from_local(
    comm: Communicator,
    shard: ArrayLike,
    *,
    memory_type: str = "auto",
    memory_location: str | Place = "cpu",
    dtype: torch.dtype | None = None,
    cache_policy: CachePolicy | None = None,
) -> WholeTensor:
    """Collective. A table of every rank's `shard`, in rank order.

    Args:
        comm: The ranks that hold the table.
        shard: The rows that this rank is to own, which may be none.
        memory_type: "continuous", "chunked", "distributed", "hierarchy" or "auto".
        memory_location: "cpu", "cuda" or a `Disk`.
        dtype: What to cast the rows to.
        cache_policy: The size of a cache of hot rows on each rank.

    Raises:
        MismatchError: The ranks' rows differ in shape or dtype.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> len(ws.from_local(comm, torch.zeros(5, 8))) // comm.size
        5
    """
    job = job_of(comm, "from_local")
    with job.vote("from_local") as vote:
        own = as_tensor("shard", shard)
        _, row = check_shape(job, stored_dtype(own.dtype, dtype), own.shape, None)
        vote.signature = f"rows of shape {row.shape}, {row.dtype}{describe_cache(cache_policy)}"
        counts = vote.share(len(own))
    owners = Partition.from_counts(counts.value)
    placement = choose_placement(job, "from_local", memory_type, memory_location)
    return build(
        job, "from_local", placement, owners, row, lambda t: put_own_rows(t, own), cache_policy
    )


def build(
    job: Job,
    operation: str,
    placement: Placement,
    partition: Partition,
    row: RowFormat,
    fill: Callable[[WholeTensor], None] | None = None,
    cache_policy: CachePolicy | None = None,
) -> WholeTensor:
    """Allocates a table, and lets `fill` write this rank's rows before any rank reads them."""
    table = Table.numbered(job, operation, placement, partition, Plain(row))
    tensor, shards = WholeTensor(table), table.shards
    try:
        with job.publishing(operation):
            if fill is not None:
                fill(tensor)
        if cache_policy is not None:
            set_policy(table, operation, cache_policy)
    except BaseException:
        tensor.close()
        shards.abandon()
        raise
    return tensor


def check_shape(
    job: Job, dtype: torch.dtype, sizes: Iterable[int], partition: Iterable[int] | None
) -> tuple[Partition, RowFormat]:
    check_dtype(dtype)
    if not isinstance(sizes, Iterable):
        raise InvalidTypeError(f"sizes must be a list such as [rows, columns], not {sizes!r}")
    shape = [whole_number("each size", size) for size in sizes]
    if not shape:
        raise InvalidValueError("a table needs at least one dimension, its rows")
    rows, row = (
        whole_number("the number of rows", shape[0], 0, MAX_ROWS),
        RowFormat(dtype, tuple(shape[1:])),
    )
    whole_number("the bytes in a row", row.size, 0, MAX_ROW_BYTES)
    return Partition.from_argument(partition, rows, job.size), row


def describe(partition: Partition, row: RowFormat, cache_policy: CachePolicy | None) -> str:
    even = partition == Partition.even(partition.rows, len(partition.counts))
    counts = "" if even else f", partition={partition.counts}"
    return f"{row.dtype}, {[partition.rows, *row.shape]}{counts}{describe_cache(cache_policy)}"


def describe_cache(policy: CachePolicy | None) -> str:
    check_policy(policy)
    return "" if policy is None else f", {policy}"


def draw_seed(vote: Vote) -> Outcome[list[int]]:
    """Every rank draws, so that generators that were seeded alike stay alike."""
    return vote.share(int(torch.randint(2**62, (), device="cpu")))


def stored_dtype(source: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    if wanted is None or wanted == source:
        return source
    check_cast(source, check_dtype(wanted))
    return wanted


def rows_per_chunk(row_bytes: int, chunk_bytes: int = CHUNK_BYTES) -> int:
    return max(1, chunk_bytes // max(1, row_bytes))


def digest_of(rows: torch.Tensor) -> int:
    """Of all rows, or of some that are evenly spaced from the last one down."""
    if rows.numel() == 0:
        return 0
    if rows.nbytes > _DIGEST_BYTES:  # few rows, since each may cost a page of a mapped file
        step = -(-len(rows) // min(1024, rows_per_chunk(rows[0].nbytes, _DIGEST_BYTES)))
        rows = rows[(len(rows) - 1) % step :: step]
    sample = copy_into(torch.empty(rows.shape, dtype=rows.dtype, device=CPU), rows.detach())
    return zlib.crc32(as_bytes(sample).numpy().data)


def put_own_rows(table: WholeTensor, rows: torch.Tensor) -> None:
    """All of this rank's, from any device and dtype."""
    step, ids = rows_per_chunk(rows[:1].nbytes), range(*table.row_range)
    for first in range(0, len(rows) if rows.numel() else 0, step):
        part = slice(first, first + step)
        table_of(table, "table").put(RowBlock(ids[part], rows[part]))


def copy_rows(target: torch.Tensor, source: torch.Tensor) -> None:
    step = rows_per_chunk(source[:1].nbytes)
    for first in range(0, len(source) if source.numel() else 0, step):
        copy_into(target[first : first + step], source[first : first + step])
