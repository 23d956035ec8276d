"""What the readers of edges, features and labels know of a table, whatever its format."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.tables.fields import is_code, is_fraction, is_number, shown

if TYPE_CHECKING:  # pyarrow is imported on first use
    from wholestore.formats.tables.cells import Cells

SAMPLE_ROWS = 400
_MOST_LISTED = 6

ColumnRef = str | int  # as an option gives it: by name, or by position


class CellType(enum.Enum):
    INTEGER = enum.auto()  # int64
    NAME = enum.auto()  # the same, but not with leading zeros or a plus, as part of the name
    NUMBER = enum.auto()  # float64, with NaN for a missing value
    TEXT = enum.auto()  # bytes of UTF-8, and empty for a missing value


@dataclass(frozen=True)
class TextOptions:
    """What the user says of a text file, in place of what its first lines would tell."""

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None

    def refuse(self, kind: str) -> None:
        for name in (name for name, value in vars(self).items() if value is not None):
            raise InvalidValueError(f"it is a {kind} file, which takes no {name}=")


@dataclass
class TableHead:
    """A table's names and first rows, which tell the roles of its columns."""

    width: int
    names: list[str] | None = None
    sample: list[list[str]] = field(default_factory=list)  # the first rows, as text
    complete: bool = False  # whether those are all

    def column(self, index: int) -> list[str]:
        return [fields[index] for fields in self.sample if index < len(fields)]

    def title(self, index: int) -> ColumnRef:
        """What an option would call the column."""
        return (self.names[index] if index < len(self.names or ()) and self.names else "") or index

    def holds_fractions(self, index: int) -> bool:
        return any(map(is_fraction, self.column(index)))

    def holds_strings(self, index: int) -> bool:
        """A few words among numbers are more likely damage, and get an error."""
        column = self.column(index)
        if any(map(is_code, column)):
            return True
        return 2 * sum(not is_number(field) for field in column) >= max(len(column), 1)

    def holds_lists(self, index: int) -> bool:
        return False


class FileTable(TableHead):
    """The rows of one file, or of several parts one after another."""

    paths: Sequence[Path]
    format: str
    remark: str = ""  # on the format, for the user
    index: Sequence[str] = ()  # the columns that pandas held as one
    first_row: list[str]  # of text, even if it is too short to be in the sample

    def skip_first_row(self) -> None:
        raise NotImplementedError

    def blocks(self, columns: Sequence[int], part: int, parts: int) -> Iterator[list["Cells"]]:
        """These columns of one of `parts` runs of rows, in blocks of at least one row."""
        raise NotImplementedError

    def read(
        self, kinds: Mapping[int, CellType], part: int, parts: int, advice: str = ""
    ) -> Iterator[tuple[dict[int, np.ndarray], Callable[[int], str]]]:
        """The same, converted, with each row's line. `advice` follows the refusal of an integer."""

        def converted(cells: "Cells", kind: CellType) -> np.ndarray:
            if kind in (CellType.INTEGER, CellType.NAME):
                return cells.integers(kind is CellType.NAME, advice)
            return cells.numbers() if kind is CellType.NUMBER else cells.names()

        for block in self.blocks(list(kinds), part, parts):
            columns = dict(zip(kinds, map(converted, block, kinds.values()), strict=True))
            yield columns, block[0].where

    def read_whole(self, columns: Sequence[int], part: int, parts: int) -> list["Cells"]:
        """The same in one block, which may be empty."""
        import pyarrow as pa

        from wholestore.formats.tables.cells import Cells, joined

        def where(row: int) -> str:
            """It reads again, so that no block's text need be kept for a message."""
            for first, *_ in self.blocks(columns, part, parts):
                if row < len(first):
                    break
                row -= len(first)
            return first.where(row)

        found = [[replace(c, where=where) for c in b] for b in self.blocks(columns, part, parts)]
        if not found:
            return [Cells(pa.array([], pa.string()), where) for _ in columns]
        return [
            replace(pieces[0], values=joined([cells.values for cells in pieces]))
            for pieces in zip(*found, strict=True)
        ]


def shares(sizes: Sequence[int], part: int, parts: int) -> Iterator[tuple[int, int, int]]:
    """One of `parts` even runs through files of these sizes: each file's place, first and end."""
    first, end = sum(sizes) * part // parts, sum(sizes) * (part + 1) // parts
    for index, size in enumerate(sizes):
        if max(first, 0) < min(end, size):
            yield index, max(first, 0), min(end, size)
        first, end = first - size, end - size


def as_integers(ids: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    if ids.dtype.kind == "f":
        exact = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
        bad, cause = (
            ~((abs(ids) < exact) & (ids == ids.round())),
            f"is no exact integer in {ids.dtype}",
        )
    elif ids.dtype.kind in "iu":
        bad, cause = ids >= 2**63 if ids.dtype == np.uint64 else np.False_, "does not fit in int64"
    else:
        raise InvalidTypeError(f"its ids are {ids.dtype}, not integers")
    if bad.any():
        raise InvalidValueError(f"{where(int(bad.argmax()))}: the id {ids[bad][0]} {cause}")
    return ids.astype(np.int64, copy=False)


def summarize(table: FileTable, roles: Mapping[str, Sequence[int]]) -> str:
    """Lines with its format, the columns of each role, and the first row."""
    used = {index for columns in roles.values() for index in columns}
    roles = {**roles, "unused": [index for index in range(table.width) if index not in used]}
    header = (
        "" if table.format != "text" else " with a header" if table.names else " with no header"
    )
    lines = [
        f"{table.format}{header}{table.remark}"
        + f", in {len(table.paths)} parts" * (len(table.paths) > 1)
    ]
    for role, columns in roles.items():
        titles = [table.title(index) for index in columns]
        if titles:
            listed = [f"column {t}" if isinstance(t, int) else shown(t) for t in titles]
            lines.append(f"{role}: {_listed(listed)}")
    if table.sample:
        lines.append(f"first row: {_listed([shown(field) for field in table.sample[0]])}")
    return "\n".join(lines)


def _listed(items: list[str]) -> str:
    if len(items) <= _MOST_LISTED:
        return ", ".join(items)
    return f"{', '.join(items[: _MOST_LISTED - 2])}, ..., {items[-1]} ({len(items):,} in all)"
