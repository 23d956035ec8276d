"""Making a table from array files."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, TypeGuard

import torch

from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.comm.job import Job
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError
from wholestore.formats.open import PathLike, ReadOptions, find_files
from wholestore.formats.parts import check_alike, open_sources
from wholestore.formats.source import ByteSource, Progress, Source, naming
from wholestore.memory.placement import choose_placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.storage import Contents, allocate
from wholestore.persist.scales import Scale, refuse_unscaled, rows_in_place
from wholestore.progress import ProgressBar
from wholestore.table.codecs import codec_or_plain
from wholestore.table.copies import encoded, filled, rows_per_block
from wholestore.table.front.cache_policy import CachePolicy, set_policy
from wholestore.table.front.create import build, check_shape, describe, rows_per_chunk, stored_dtype
from wholestore.table.front.on_disk import build_on_disk, build_paged
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.file_rows import FileRows
from wholestore.table.shards.in_memory import MemoryShards
from wholestore.table.shards.paged.disk import Disk
from wholestore.table.table import RowBlock, Table

_MOST_READS = 16


@collective("from_files")
def from_files(
    comm: Communicator,
    paths: PathLike | Iterable[PathLike],
    *,
    key: str | None = None,
    scale: Scale | None = None,
    columns: str | Sequence[str] | None = None,
    file_dtype: Any = None,
    row_shape: int | Sequence[int] | None = None,
    memory_type: str = "auto",
    memory_location: str | Disk = "cpu",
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
        paths: A path, a glob, a folder of parts, a model's folder or a list of them.
        key: The array of an .npz, safetensors or .pt file. With `*` for any text, the arrays that
            match are joined in the order of their numbers.
        scale: Of FP8 rows: a number, one for each block of columns, or the key of such an array.
        columns: Those of a Parquet file.
        file_dtype: Of raw binary.
        row_shape: Of raw binary.
        memory_type: As for `create_tensor`.
        memory_location: "cpu", "cuda", or "disk", with which the rows stay in the files. With a
            `Disk` they do too, and can be trained: rows that change go to its folder.
        dtype: What to cast the rows to. Without it, rows with a scale stay quantized, but on a
            `Disk` become float32.
        quantize: As for `WholeTensor.quantize`, but the full-size table is never held.
        partition: Each rank's number of rows.
        cache_policy: For a cache of hot rows.
        progress: Whether rank 0 shows a bar, after a second.

    Returns:
        The table, which is frozen if it is quantized or on "disk".

    Raises:
        FileError: A file cannot be read.
        InvalidValueError: A file is damaged, or the files' rows are not alike.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> x = ws.from_files(comm, "features/*.npy", dtype=torch.float16)
    """
    job = job_of(comm, "from_files")
    with job.vote("from_files") as vote:
        options, files = ReadOptions(key, columns, file_dtype, row_shape), find_files(paths)
        sources = open_sources(files, options)
        model, on_disk = check_alike(sources), memory_location == "disk"
        sizes = (sum(source.shape[0] for source in sources), *model.shape[1:])
        numbers = model.dtype if scale is None else torch.float32
        owners, row = check_shape(job, stored_dtype(numbers, dtype), sizes, partition)
        paged = isinstance(memory_location, Disk)
        if paged and quantize is not None:
            raise InvalidValueError(
                "quantized rows cannot be trained; leave out quantize or the Disk"
            )
        if scale is None and (row.dtype != numbers or quantize):
            refuse_unscaled(files, sources)
        codec = codec_or_plain(quantize, row)
        if on_disk and (quantize or row.dtype != numbers):
            raise InvalidValueError(
                f"rows on disk stay {model.dtype}; leave out dtype and quantize, and pass "
                "dtype to gather(), or call quantize() on the table"
            )
        stays = on_disk or paged
        in_place = rows_in_place(files, sources, scale) if stays or scale is not None else None
        if in_place is not None and dtype is None and quantize is None and not paged:
            codec = in_place.codec
        vote.signature = f"{len(sources)} files, {describe(owners, row, cache_policy)}"
        vote.signature += f", {codec.name}" * bool(codec.name) + ", on disk" * stays
        if scale is not None:
            vote.signature += f", scale={scale.tolist() if torch.is_tensor(scale) else scale}"

    if in_place is not None and stays:
        _verify_together(job, sources)
        if isinstance(memory_location, Disk):
            place = memory_type, memory_location
            return build_paged(job, "from_files", *place, owners, row, in_place, cache_policy)
        return build_on_disk(job, "from_files", memory_type, owners, lambda: in_place, cache_policy)
    placement = choose_placement(job, "from_files", memory_type, memory_location)
    _verify_together(job, sources)
    first, end = owners.range_of(job.rank)
    title, size = f"reading {model.path.name}", (end - first) * row.size
    hidden = not progress or job.rank > 0
    with ProgressBar(
        desc=title, total=size, unit="B", unit_scale=True, delay=1, disable=hidden
    ) as bar:

        def advance(elements: int) -> None:
            bar.update(elements * row.dtype.itemsize)

        def fill(table: WholeTensor) -> None:
            read_rows(sources, first, table.local(), advance)

        blocks: Iterable[RowBlock] = ()
        if in_place is None and quantize is None:
            if placement.location != "cpu" or row.dtype != model.dtype or not _are_bytes(sources):
                return build(job, "from_files", placement, owners, row, fill, cache_policy)
            contents = _contents(sources, first * row.size, bar.update)
            storage = allocate(job, "from_files", placement, owners, row.size, contents)
            shards = MemoryShards(job, placement, owners, row, storage)
            table = Table(job, RangeIds(job, owners), shards, codec)
        else:
            table = Table.numbered(job, "from_files", placement, owners, codec)
            if in_place is None:
                blocks = encoded(table, _in_parts(sources, first, end, row, advance))
            else:
                blocks = _scaled(in_place, table, advance)
        set_policy(filled(table, "from_files", blocks), "from_files", cache_policy)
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


def _are_bytes(sources: Sequence[Source]) -> TypeGuard[Sequence[ByteSource]]:
    return all(isinstance(source, ByteSource) and source.readable_in_place for source in sources)


def _contents(sources: Sequence[ByteSource], first: int, progress: Progress) -> Contents:
    """The sources' bytes, one after another, from `first` on."""
    starts = [0, *accumulate(source.shape[0] * source.row_bytes for source in sources)]

    def read(offset: int, buffer: memoryview) -> None:
        offset += first
        while buffer:
            index = bisect_right(starts, offset) - 1
            part = buffer[: starts[index + 1] - offset]
            with naming(sources[index].path), sources[index].opened() as read_at:
                read_at(offset - starts[index], part)
            offset, buffer = offset + len(part), buffer[len(part) :]
            progress(len(part))

    return read


def _scaled(files: FileRows, table: Table, progress: Progress) -> Iterator[RowBlock]:
    """This rank's rows, as the table stores them. They are never quantized twice."""
    own, step = range(*table.row_range), rows_per_block(table)
    as_stored = table.codec == files.codec
    row = table.codec.stored if as_stored else table.row
    for span in (own[start : start + step] for start in range(0, len(own), step)):
        rows = host_empty((len(span), *row.shape), row.dtype)
        read = files.read if as_stored else files.read_numbers
        read(torch.arange(span.start, span.stop, device=CPU), rows)
        yield RowBlock(span, rows if as_stored else table.codec.encode(rows, span))
        progress(len(span) * math.prod(table.row.shape))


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
