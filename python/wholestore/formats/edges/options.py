"""What the caller asks of an edge list."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from wholestore.checks import MAX_ROWS, one_of, whole_number
from wholestore.errors import (
    InvalidTypeError,
    InvalidValueError,
)
from wholestore.formats.tables.table import ColumnRef, TextOptions

LAYOUTS = ("rows", "columns", "matrix")


@dataclass(frozen=True)
class EdgeOptions:
    columns: Sequence[ColumnRef] | None = None
    weight: ColumnRef | None = None
    header: bool | None = None
    key: str | None = None
    relabel: bool | str = False
    num_nodes: int | None = None
    layout: str | None = None
    separator: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    most_nodes: int = field(default=MAX_ROWS, repr=False)  # for which there might be memory

    @property
    def text(self) -> TextOptions:
        return TextOptions(self.header, self.separator, self.encoding, self.skip_rows)

    def checked(self) -> Self:
        columns, nodes = self.columns, self.num_nodes
        if columns is not None and (not isinstance(columns, list | tuple) or len(columns) != 2):
            raise InvalidTypeError(f"columns must name the source and the target, not {columns!r}")
        for column in (*(columns or ()), *(() if self.weight is None else [self.weight])):
            if not isinstance(column, str | int) or isinstance(column, bool):
                raise InvalidTypeError(
                    f"a column of a file is chosen by name or position, not by {column!r}"
                )
        if self.relabel not in (False, True, "text"):
            raise InvalidValueError(f"relabel must be True, False or 'text', not {self.relabel!r}")
        if self.header not in (None, False, True):
            raise InvalidTypeError(f"header must be True or False, not {self.header!r}")
        if self.layout is not None:
            one_of("layout", self.layout, LAYOUTS)
        if self.layout not in (None, "rows") and columns is not None:
            raise InvalidValueError(f"columns= does not go with layout={self.layout!r}")
        if nodes is not None and self.relabel:
            raise InvalidValueError("with relabel the nodes are those of the edges; omit num_nodes")
        nodes = None if nodes is None else whole_number("num_nodes", nodes, 0, MAX_ROWS - 1)
        return replace(self, columns=columns and tuple(columns), num_nodes=nodes)

    def refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InvalidValueError(f"it is a {kind} file, which takes no {name}=")
