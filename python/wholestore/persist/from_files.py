"""Making a table from array files."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from tqdm import tqdm

from wholestore.comm.collective import collective
from wholestore.comm.communicator import Communicator, job_of
from wholestore.comm.job import Job
from wholestore.device.host import host_empty
from wholestore.errors import InvalidValueError
from wholestore.formats.open import PathLike, ReadOptions, find_files
from wholestore.formats.parts import check_alike, open_sources
from wholestore.formats.source import ByteSource, Progress, Source, naming
from wholestore.memory.placement import choose_placement
from wholestore.memory.row_format import RowFormat
from wholestore.store.codec import Plain, codec_for
from wholestore.store.copies import filled
from wholestore.store.disk_files import Extent
from wholestore.store.table import RowBlock, Table
from wholestore.tensor.cache_policy import CachePolicy, set_policy
from wholestore.tensor.create import build, check_shape, describe, rows_per_chunk, stored_dtype
from wholestore.tensor.on_disk import build_on_disk
from wholestore.tensor.whole_tensor import WholeTensor

_MOST_READS = 16


@collective("from_files")
def from_files(
    comm: Communicator,
    paths: PathLike | Iterable[PathLike],
    *,
    key: str | None = None,
    columns: str | Sequence[str] | None = None,
    file_dtype: Any = None,
    row_shape: int | Sequence[int] | None = None,
    memory_type: str = "auto",
    memory_location: str = "cpu",
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    partition: Iterable[int] | None = None,
    cache_policy: CachePolicy | None = None,
    progress: bool = True,
) -> WholeTensor:
    """A table of the files' rows, one file after another.

    Collective. Each rank reads only its own rows.

    Args:
        comm: The ranks that are to hold it.
        paths: A path, a glob, a folder of parts or a list of them.
        key: The array of an .npz, safetensors or .pt file.
        columns: Those of a Parquet file.
        file_dtype: Of raw binary.
        row_shape: Of raw binary.
        memory_type: As for `create_tensor`.
        memory_location: "cpu", "cuda", or "disk", with which the rows stay in the files.
        dtype: What to cast the rows to.
        quantize: As for `WholeTensor.quantize`, but the full-size table is never held.
        partition: Each rank's number of rows.
        cache_policy: For a cache of hot rows.
        progress: Whether rank 0 shows a bar, after a second.

    Returns:
        The table, which is frozen if it is quantized or on disk.

    Raises:
        FileError: A file cannot be read.
        InvalidValueError: A file is damaged, or the files' rows are not alike.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> x = ws.from_files(comm, "features/*.npy", dtype=torch.float16)
    """
    job = job_of(comm, "from_files")
    with job.vote("from_files") as vote:
        options = ReadOptions(key, columns, file_dtype, row_shape)
        sources = open_sources(find_files(paths), options)
        model = check_alike(sources)
        sizes = (sum(source.shape[0] for source in sources), *model.shape[1:])
        owners, row = check_shape(job, stored_dtype(model.dtype, dtype), sizes, partition)
        vote.signature = f"{len(sources)} files, {describe(owners, row, cache_policy)}"
        codec = None if quantize is None else codec_for(quantize, row)
        vote.signature += f", {quantize}" * bool(quantize)
        if on_disk := memory_location == "disk":
            vote.signature += ", on disk"
            if quantize is not None or row.dtype != model.dtype:
                raise InvalidValueError(
                    f"rows on disk stay {model.dtype}; leave out dtype and quantize, and pass "
                    "dtype to gather(), or call quantize() on the table"
                )
            extents = _extents(sources)

    if on_disk:
        _verify_together(job, sources)
        return build_on_disk(
            job, "from_files", memory_type, owners, Plain(row), lambda: (extents, []), cache_policy
        )
    placement = choose_placement(job, "from_files", memory_type, memory_location)
    _verify_together(job, sources)
    first, end = owners.range_of(job.rank)
    title, size = f"reading {model.path.name}", (end - first) * row.size
    hidden = not progress or job.rank > 0
    with tqdm(desc=title, total=size, unit="B", unit_scale=True, delay=1, disable=hidden) as bar:

        def advance(elements: int) -> None:
            bar.update(elements * row.dtype.itemsize)

        def fill(table: WholeTensor) -> None:
            read_rows(sources, first, table.local(), advance)

        if codec is None:
            return build(job, "from_files", placement, owners, row, fill, cache_policy)
        parts = _in_parts(sources, first, end, row, advance)
        table = Table.numbered(job, "from_files", placement, owners, codec)
        set_policy(filled(table, "from_files", parts), "from_files", cache_policy)
        return WholeTensor(table)


def _verify_together(job: Job, sources: Sequence[Source]) -> None:
    """Collective. The ranks share the reading of zip files, which each would else read whole."""
    members, parts = [member for source in sources for member in source.members], []
    with job.vote("from_files") as vote:
        vote.signature = f"{len(members)} checksums"
        for member in members:
            with naming(member.path):
                parts.append(member.partial_checksum(job.rank, job.size))
        everyones = vote.share(parts)
    with job.vote("from_files"):
        for member, checksums in zip(members, zip(*everyones.value, strict=True), strict=True):
            with naming(member.path):
                member.accept(reduce(operator.xor, checksums))


def _extents(sources: Sequence[Source]) -> list[Extent]:
    extents = []
    for source in sources:
        if not isinstance(source, ByteSource) or not source.readable_in_place:
            raise InvalidValueError(
                f"{source.path}: its rows cannot be read in place; that takes a raw, safetensors, "
                ".npy or uncompressed .npz file, in C order and this machine's byte order"
            )
        extents.append(Extent(source.path, source.offset, source.shape[0]))
    return extents


def _in_parts(
    sources: Sequence[Source], first: int, end: int, row: RowFormat, progress: Progress
) -> Iterator[RowBlock]:
    # Few reads, since each starts from the beginning of a compressed file.
    step = min(max(rows_per_chunk(row.size), (end - first) // _MOST_READS + 1), end - first)
    buffer = host_empty((step, *row.shape), row.dtype)
    for start in range(first, end, max(step, 1)):
        read_rows(sources, start, buffer[: end - start], progress)
        yield RowBlock(range(start, end)[:step], buffer[: end - start])


def read_rows(
    sources: Iterable[Source], first: int, target: torch.Tensor, progress: Progress
) -> None:
    """Fills `target` with the rows from `first` on, of the sources taken as one array."""
    start = 0
    for source in sources:
        low, high = max(start, first), min(start + source.shape[0], first + len(target))
        if low < high:
            with naming(source.path):
                source.read(low - start, target[low - first : high - first], progress)
        start += source.shape[0]
