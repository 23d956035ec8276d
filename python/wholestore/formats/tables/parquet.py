"""Parquet files as a table. Its columns keep their types."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from wholestore.errors import InvalidValueError
from wholestore.formats.source import naming_part
from wholestore.formats.tables.cells import Cells, texts
from wholestore.formats.tables.table import SAMPLE_ROWS, FileTable, shares

_BLOCK_VALUES = 2**20


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self.index: list[Any] = (self.schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores an index of evenly spaced integers as its bounds alone.
        self.ranges = {
            str(index["name"]): range(index["start"], index["stop"], index["step"])
            for index in self.index
            if isinstance(index, dict) and index["name"] and index["name"] not in self.schema.names
        }

    def type_of(self, name: str) -> pa.DataType:
        if name in self.ranges:
            return pa.int64()
        if self.schema.names.count(name) != 1:
            raise InvalidValueError(f"{name!r} must name one of the columns {self.schema.names}")
        kind = self.schema.field(name).type
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def batches(
        self, names: Sequence[str], first: int, end: int, size: int
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """The rows from `first` to `end`, `size` at a time, each batch with its first row."""
        types = {name: self.type_of(name) for name in names}
        stored = [name for name in types if name not in self.ranges] or self.schema.names[:1]
        with self._opened() as file:
            groups, row, start = [], 0, 0
            for group in range(file.num_row_groups):
                count = file.metadata.row_group(group).num_rows
                if start + count <= first:
                    row = start + count
                elif start < end:
                    groups.append(group)
                start += count
            for batch in file.iter_batches(size, groups, stored, False) if groups else ():
                low, high = max(row, first), min(row + len(batch), end)
                if low < high:
                    found = {name: batch[name][low - row : high - row] for name in stored}
                    found |= {name: pa.array(ids[low:high]) for name, ids in self.ranges.items()}
                    yield low, [_decoded(found[name]) for name in names]
                if (row := row + len(batch)) >= end:
                    return
        if first < end:
            raise InvalidValueError("it holds fewer rows than its footer says")

    def _opened(self) -> Any:
        # Without a buffer size, a whole column chunk would be read at once.
        return pyarrow.parquet.ParquetFile(
            self.path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )


class ParquetTable(FileTable):
    """An index that pandas did not name, or did not store, has a name beyond `width`."""

    format = "Parquet"
    names: list[str]

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self._files = paths, []
        for path in paths:
            with naming_part(path, paths):
                self._files.append(ParquetFile(path))
        self._first = file = next((its for its in self._files if its.rows), self._files[0])
        unnamed = [name for name in file.schema.names if name.startswith("__index_level_")]
        names = [name for name in file.schema.names if name not in unnamed]
        self.index = [index for index in file.index if isinstance(index, str)]
        self.index += [name for name, ids in file.ranges.items() if ids != range(len(ids))]
        width, names = len(names), list(dict.fromkeys([*names, *unnamed, *self.index]))

        plain = [name for name in names if not pa.types.is_nested(file.type_of(name))]
        count, found = min(file.rows, SAMPLE_ROWS), {name: list[str]() for name in plain}
        for _, columns in file.batches(plain, 0, count, SAMPLE_ROWS) if plain else ():
            for name, column in zip(plain, columns, strict=True):
                found[name] += texts(Cells(column, str).words())
        sample = [[found[n][row] if n in found else "[]" for n in names] for row in range(count)]
        super().__init__(width, names, sample, count == sum(its.rows for its in self._files))

    def holds_fractions(self, index: int) -> bool:
        return bool(pa.types.is_floating(self._type(index)))

    def holds_strings(self, index: int) -> bool:
        kind = self._type(index)
        named = any(word in str(kind) for word in ("string", "binary", "uuid"))
        return named and not pa.types.is_nested(kind)

    def holds_lists(self, index: int) -> bool:
        return bool(pa.types.is_nested(self._type(index)))

    def blocks(self, columns: Sequence[int], part: int, parts: int) -> Iterator[list[Cells]]:
        names, size = [self.names[i] for i in columns], _BLOCK_VALUES // len(columns) + 1
        for index, first, end in shares([file.rows for file in self._files], part, parts):
            with naming_part(path := self.paths[index], self.paths):
                for row, found in self._files[index].batches(names, first, end, size):
                    where = functools.partial(self._row, path, row)
                    yield [Cells(values, where) for values in found]

    def _type(self, index: int) -> pa.DataType:
        return self._first.type_of(self.names[index])

    def _row(self, path: Path, first: int, row: int) -> str:
        return f"{f'{path.name}, ' * (len(self.paths) > 1)}row {first + row}"


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
