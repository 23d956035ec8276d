"""Edges from rows of numbers that are not one edge each: an adjacency matrix, or two long rows."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from wholestore.errors import InvalidValueError
from wholestore.formats.edges.blocks import EdgeBlock, EdgeFile, blocks_of, checked_block
from wholestore.formats.edges.options import EdgeOptions

Grid = Callable[[], Iterator[np.ndarray]]  # gives every row


def from_grid(grid: Grid, width: int, kind: str, options: EdgeOptions) -> EdgeFile:
    if options.layout == "matrix":
        read = functools.partial(_read_matrix, grid, width, options)
        return EdgeFile(read, f"{kind}, as an adjacency matrix: rows are sources", width)
    read = functools.partial(_read_columns, grid, width, options)
    return EdgeFile(read, f"{kind}, with an edge in each column")


def _read_matrix(
    grid: Grid, nodes: int, options: EdgeOptions, part: int, parts: int
) -> Iterator[EdgeBlock]:
    rows = 0
    for rows, row in enumerate(grid(), 1):
        node = rows - 1
        if len(row) != nodes:
            raise InvalidValueError(f"row {node} of the matrix has {len(row)} values, not {nodes}")
        if nodes * part // parts <= node < nodes * (part + 1) // parts and row.any():
            if np.isnan(row).any():
                raise InvalidValueError(f"row {node} of the matrix lacks a value")
            (targets,) = row.nonzero()
            weights = None if options.weight is None else row[targets]
            ends = [np.full(len(targets), node), targets]
            yield checked_block(ends, weights, options, lambda _: f"row {node}")  # noqa: B023
    if rows != nodes:
        raise InvalidValueError(f"an adjacency matrix is square, and this is {rows} x {nodes}")


def _read_columns(
    grid: Grid, edges: int, options: EdgeOptions, part: int, parts: int
) -> Iterator[EdgeBlock]:
    first, end = edges * part // parts, edges * (part + 1) // parts
    wanted, rows = 2 + (options.weight is not None), []
    for row in grid():
        if len(row) != edges:
            raise InvalidValueError(f"its rows have {edges} and {len(row)} values")
        rows.append(row[first:end].copy())
        if len(rows) > wanted:
            break
    if len(rows) != wanted or options.weight not in (None, 2, -1):
        raise InvalidValueError(
            "with layout='columns' it must have two rows, or a third of weights with weight=2"
        )
    return blocks_of(rows, first, options)
