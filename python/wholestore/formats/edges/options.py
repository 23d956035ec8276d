"""What the caller asks of an edge list, and the checks of each block that is read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from wholestore.checks import MAX_ROWS, one_of, whole_number
from wholestore.errors import (
    InvalidIdError,
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
)
from wholestore.formats.tables.table import Column, TextOptions, as_integers

LAYOUTS = ("rows", "columns", "matrix")
_BLOCK_EDGES = 2**20


class EdgeBlock(NamedTuple):
    ends: np.ndarray  # 2 x edges, of int64 or of bytes
    weights: np.ndarray  # float32, and empty unless they were asked for


@dataclass(frozen=True)
class EdgeOptions:
    columns: Sequence[Column] | None = None
    weight: Column | None = None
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


def blocks_of(
    columns: Sequence[np.ndarray], first: int, options: EdgeOptions
) -> Iterator[EdgeBlock]:
    """From the sources, the targets and perhaps the weights of the edges from `first` on."""
    for done in range(0, len(columns[0]), _BLOCK_EDGES):
        sources, targets, *weights = (column[done : done + _BLOCK_EDGES] for column in columns)
        where = functools.partial(_edge_number, first + done)
        yield checked_block([sources, targets], weights[0] if weights else None, options, where)


def _edge_number(first: int, edge: int) -> str:
    return f"edge {first + edge}"


def checked_block(
    ends: Sequence[np.ndarray],
    weights: np.ndarray | None,
    options: EdgeOptions,
    where: Callable[[int], str],
) -> EdgeBlock:
    """`where` gives the line or row of one of the block's edges, of which there is at least one."""
    ends = [ids if ids.dtype.kind == "S" else as_integers(ids, where) for ids in ends]
    if options.relabel == "text" or any(ids.dtype.kind == "S" for ids in ends):
        ends = [ids.astype("S") for ids in ends]
    both = np.stack(ends)
    if both.dtype.kind == "S" and (empty := (both == b"").any(0)).any():
        raise InvalidValueError(f"{where(int(empty.argmax()))}: an id is empty")
    if not options.relabel:
        _check_range(both, options, where)
    return EdgeBlock(both, _as_weights(np.empty(0) if weights is None else weights, where))


def _check_range(ends: np.ndarray, options: EdgeOptions, where: Callable[[int], str]) -> None:
    limit = options.most_nodes if options.num_nodes is None else options.num_nodes
    if ends.min() >= 0 and ends.max() < limit:
        return
    edge, side = np.argwhere(((ends < 0) | (ends >= limit)).T)[0]
    place = f"{where(int(edge))}: the id {ends[side, edge]}"
    if ends[side, edge] < 0:
        raise InvalidIdError(f"{place} is negative; pass relabel=True to number the ids from 0")
    if options.num_nodes is not None:
        raise InvalidIdError(f"{place} is out of range for {limit} nodes; ids count from 0")
    raise OutOfMemoryError(
        f"{place} is so large that the offsets of as many nodes cannot fit in memory; pass "
        "relabel=True to number the ids densely"
    )


def _as_weights(given: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    if given.dtype.kind not in "biuf":
        raise InvalidTypeError(f"its weights are {given.dtype}, not real numbers")
    with np.errstate(over="ignore"):
        weights = given.astype(np.float32)
    if (edge := find_bad_weight(given, weights)) is not None:
        raise InvalidValueError(f"{where(edge)}: the weight is {given[edge]}; {WEIGHT_RULE}")
    return weights


WEIGHT_RULE = "a weight is 0, or a positive number within the range of float32"


def find_bad_weight(given: np.ndarray, stored: np.ndarray) -> int | None:
    valid = (given == 0) | ((stored > 0) & (stored < np.inf))
    return None if valid.all() else int(valid.argmin())
