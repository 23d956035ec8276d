"""Array files as rows that are read in place, and the scales that FP8 rows have apart."""

import math
import numbers
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.open import keys_of
from wholestore.formats.parts import check_alike, open_matching
from wholestore.formats.source import ByteSource, Source, naming, read_whole
from wholestore.memory.row_format import RowFormat
from wholestore.table.codecs import Plain, fp8_in_blocks
from wholestore.table.shards.disk_files import Extent
from wholestore.table.shards.file_rows import FileRows, Scales

Scale = str | float | Sequence[float] | torch.Tensor

_CODES = torch.float8_e4m3fn


def rows_in_place(paths: list[Path], sources: Sequence[Source], scale: Scale | None) -> FileRows:
    """The sources' rows. A `scale` that is a name is looked for in all of `paths`."""
    model = check_alike(sources)
    row = RowFormat(model.dtype, model.shape[1:])
    if scale is None:
        return FileRows(Plain(row), _extents(sources))
    if row.dtype != _CODES:
        raise InvalidValueError(
            f"{model.path}: only rows of {_CODES} take a scale, and these are {row.dtype}"
        )
    if isinstance(scale, str):
        scales = _stored_scales(sources, open_matching(paths, scale, single_numbers=True), row)
    else:
        values = _given_scales(scale)
        scales = Scales(RowFormat(torch.float32, (len(values),)), [values] * len(sources))
    if not all(math.isfinite(value) for values in scales.shared for value in values):
        raise InvalidValueError(f"the scale {scale} holds NaN or an infinity")
    return FileRows(fp8_in_blocks(row.shape, *scales.row.shape), _extents(sources), (), scales)


def refuse_unscaled(paths: list[Path], sources: Sequence[Source]) -> None:
    """For FP8 rows that are to become numbers, which they are not if a scale lies beside them."""
    model = check_alike(sources)
    if model.dtype != _CODES:
        return
    for path in paths:
        with naming(path):
            held = keys_of(path) or []
        for name in scales_beside(sources, held):
            raise InvalidValueError(
                f"the rows are {model.dtype}, and {path} holds {name}; name their scale with "
                "scale=, or pass scale=1 if they have none"
            )


def scales_beside(sources: Sequence[Source], keys: Sequence[str]) -> list[str]:
    """The keys that name a scale inside the module whose weight the sources are."""
    names = zip(*(source.name.split(".")[:-1] for source in sources), strict=False)
    module = "".join(f"{each[0]}." for each in takewhile(lambda each: len(set(each)) == 1, names))
    return [key for key in keys if key.startswith(module) and "scale" in key[len(module) :]]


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


def _given_scales(scale: Scale) -> list[float]:
    values = scale.float().tolist() if isinstance(scale, torch.Tensor) else scale
    listed = list(values) if isinstance(values, Sequence) else [values]
    if not listed or not all(isinstance(value, numbers.Real) for value in listed):
        raise InvalidTypeError(
            "scale must be a number, a list with one for each block of columns, or the name of an "
            f"array in the files, not {scale!r:.80}"
        )
    return [float(value) for value in listed]


def _stored_scales(parts: Sequence[Source], found: Sequence[Source], row: RowFormat) -> Scales:
    """One array for the table, one for each part, or any that join to a row for each row."""
    counts = [part.shape[0] for part in parts]
    for source in found:
        if not source.dtype.is_floating_point:
            raise InvalidValueError(
                f"{source.title}: scales must be floating-point numbers, not {source.dtype}; save "
                "e8m0 exponents as torch.float8_e8m0fnu"
            )
    rows = sum(source.shape[0] for source in found)
    if rows == sum(counts) and not all(_could_be_blocks(source, row) for source in found):
        model = check_alike(found)
        each = RowFormat(model.dtype, (math.prod(model.shape[1:]),))
        return Scales(each, extents=_extents(found))
    if len(found) not in (1, len(parts)):
        raise InvalidValueError(f"there are {len(found)} arrays of scales for {len(parts)} of rows")
    shared = []
    for source, count in zip(found, counts if len(found) > 1 else [sum(counts)], strict=True):
        if source.shape[0] == count > 1 and _could_be_blocks(source, row):
            raise InvalidValueError(
                f"{source.title}: its {count} scales may be those of the rows or of blocks of "
                f"columns; give it the shape [{count}, 1] or [1, {count}]"
            )
        if source.shape[0] != 1 and not _could_be_blocks(source, row):
            raise InvalidValueError(
                f"{source.title}: scales of shape {list(source.shape)} do not fit {count} rows of "
                f"{row.size}; the shapes that do are [], [blocks], [1, blocks] and [rows, blocks]"
            )
        with naming(source.path):
            shared.append(read_whole(source).float().flatten().tolist())
    if len({len(values) for values in shared}) > 1:
        raise InvalidValueError(f"the scales that match {found[0].name} differ in their shapes")
    each = RowFormat(torch.float32, (len(shared[0]),))
    return Scales(each, shared * (len(parts) // len(shared)))


def _could_be_blocks(scales: Source, row: RowFormat) -> bool:
    return len(scales.shape) == 1 and scales.shape[0] > 0 and row.size % scales.shape[0] == 0
