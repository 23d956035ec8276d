"""Parquet's chosen columns as one array, side by side. A list column gives several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.numpy_files import torch_dtype
from wholestore.formats.source import Progress, Source
from wholestore.table.front.arguments import as_tensor
from wholestore.table.front.create import rows_per_chunk

if TYPE_CHECKING:  # pyarrow is imported on first use
    from wholestore.formats.tables.parquet import ParquetFile

_BATCH_BYTES = 4 * 2**20  # decoding takes several times this


@dataclass
class ParquetSource(Source):
    file: "ParquetFile"
    widths: dict[str, int]  # of each column

    def describe_rows(self) -> str:
        return f"{super().describe_rows()}, from columns of the widths {self.widths}"

    def read(self, first: int, target: torch.Tensor, progress: Progress) -> None:
        flat, end = target.view(len(target), math.prod(self.shape[1:])), first + len(target)
        size = rows_per_chunk(self.row_bytes, _BATCH_BYTES)
        for row, columns in self.file.batches(list(self.widths), first, end, size):
            rows = flat[row - first :][: len(columns[0])]
            pieces = rows.split(list(self.widths.values()), 1)
            for name, column, piece in zip(self.widths, columns, pieces, strict=True):
                piece.copy_(as_tensor(name, _values(column, name, row, piece.shape[1])))
            progress(rows.numel())


def open_parquet(path: Path, columns: str | Sequence[str] | None) -> Source:
    from wholestore.formats.tables.parquet import ParquetFile

    file = ParquetFile(path)
    if columns is None:
        names = [name for name in file.schema.names if name not in file.index]
    else:
        names = [columns] if isinstance(columns, str) else list(columns)
    if not names or len(set(names)) < len(names):
        raise InvalidValueError(f"choose among the columns {file.schema.names}, each at most once")
    types = {name: file.type_of(name) for name in names}
    dtypes = {name: _element_dtype(name, kind) for name, kind in types.items()}
    # An id column beside the features would silently become one of them.
    if columns is None and len({dtype.kind for dtype in dtypes.values()}) > 1:
        listed = ", ".join(f"{name} ({kind})" for name, kind in list(types.items())[:12])
        raise InvalidValueError(f"its columns differ in type: {listed}; choose with columns=")
    lists = [name for name in names if _is_list(types[name])]
    widths = {n: getattr(types[n], "list_size", 0) if n in lists else 1 for n in names}
    for _, firsts in file.batches(lists, 0, min(file.rows, 1), 1) if lists else ():
        for name, first in zip(lists, firsts, strict=True):
            _refuse_nulls(first, name, 0, 1)
            widths[name] = len(first[0])
    is_vector = isinstance(columns, str) and not lists
    shape = (file.rows,) if is_vector else (file.rows, sum(widths.values()))
    return ParquetSource(path, torch_dtype(np.result_type(*dtypes.values())), shape, file, widths)


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _element_dtype(name: str, kind: Any) -> np.dtype:
    import pyarrow as pa

    element, types = kind.value_type if _is_list(kind) else kind, pa.types
    if not (types.is_integer(element) or types.is_floating(element) or types.is_boolean(element)):
        raise InvalidTypeError(
            f"the column {name!r} holds {kind}, not numbers or lists of them; choose with columns="
        )
    dtype: np.dtype = pa.array([], element).to_numpy(False).dtype
    return dtype


def _values(column: Any, name: str, first: int, width: int) -> np.ndarray:
    rows = len(column)
    _refuse_nulls(column, name, first, 1)
    if _is_list(column.type):
        lengths = np.full(rows, width)
        if not hasattr(column.type, "list_size"):
            lengths = column.value_lengths().to_numpy()
        if (lengths != width).any():
            row = (lengths != width).argmax()
            raise InvalidValueError(
                f"the column {name!r} has {lengths[row]} values in row {first + row}, "
                f"but {width} in row 0"
            )
        column = column.flatten()
        _refuse_nulls(column, name, first, width)
    values: np.ndarray = column.to_numpy(zero_copy_only=False)
    return values.reshape(rows, width)


def _refuse_nulls(values: Any, name: str, first: int, width: int) -> None:
    if values.null_count:
        row = first + values.is_null().to_numpy(zero_copy_only=False).argmax() // width
        raise InvalidValueError(
            f"the column {name!r} has a null in row {row}; fill or drop nulls first"
        )
