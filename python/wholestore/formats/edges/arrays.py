"""Edges from the arrays of .npy, .npz, .pt and safetensors files."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from wholestore.errors import InvalidValueError
from wholestore.formats.edges.blocks import EdgeBlock, EdgeFile, blocks_of
from wholestore.formats.edges.grids import from_grid
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.edges.sparse import count_nodes, open_sparse_npz
from wholestore.formats.open import ReadOptions, keys_of, open_array
from wholestore.formats.roles import column_names
from wholestore.formats.roles.edges import edge_roles
from wholestore.formats.source import ByteSource, Source, choose_key, read_whole
from wholestore.formats.tables.table import TableHead

_Run = Callable[[int, int], np.ndarray]  # one value for each edge from the first to the end


def open_arrays(path: Path, kind: str, options: EdgeOptions) -> EdgeFile:
    """One matrix of edges, or an array each of sources and targets. Weights may be another."""
    options.text.refuse(kind)
    keys, key = keys_of(path), options.key
    if keys is None:
        options.refuse(kind, "key")
    is_sparse = kind == ".npz" and key is None and {"format", "shape", "data"} <= set(keys or ())
    if is_sparse and "row" not in (keys or ()):
        return open_sparse_npz(path, options)

    def array(name: str | None) -> Source:
        return open_array(path, ReadOptions(key=name))

    vectors = [column for column in options.columns or () if keys and isinstance(column, str)]
    if keys and key is None and not vectors:
        if "edge_index" in keys:
            key = "edge_index"
        elif ends := _named_ends(keys):
            vectors = [keys[index] for index in ends]
    weights = [options.weight] if keys and isinstance(options.weight, str) else []

    runs: list[_Run] = []
    if vectors:
        if len(vectors) != 2 or isinstance(options.weight, int):
            raise InvalidValueError(f"columns and weight must all be names among {keys}")
        count, summary = array(vectors[0]).shape[0], f"\nsource: {vectors[0]}\ntarget: {vectors[1]}"
    else:
        matrix = array(key := None if keys is None else choose_key(keys, key))
        if options.layout == "matrix" and len(matrix.shape) == 2:
            return from_grid(functools.partial(_rows, matrix), matrix.shape[1], kind, options)
        if key == "edge_index" and matrix.shape == (2, 2) and options.columns is None:
            options = replace(options, layout=options.layout or "columns")
        count, runs, way = _runs_of(matrix, replace(options, weight=None) if weights else options)
        summary = f"\n{key or 'its array'}: {list(matrix.shape)}, with an edge in each {way}"
    runs += [_run_of_vector(array(name), name, count) for name in (*vectors, *weights)]

    def read(part: int, parts: int) -> Iterator[EdgeBlock]:
        first, end = count * part // parts, count * (part + 1) // parts
        return blocks_of([run(first, end) for run in runs], first, options)

    file = EdgeFile(read, kind + summary + "".join(f"\nweight: {name}" for name in weights))
    if is_sparse:
        shape = tuple(read_whole(array("shape")).tolist())
        file.num_nodes = count_nodes(shape, options)
    return file


def _named_ends(keys: list[str]) -> tuple[int, int] | None:
    return (
        column_names.directed_ends(keys)
        or column_names.user_and_item(keys)
        or column_names.numbered_ends(keys)
    )


def _run_of_vector(source: Source, name: str, count: int) -> _Run:
    if source.shape not in ((count,), (count, 1)):
        raise InvalidValueError(
            f"the array {name} must have a value for each of {count} edges, not the shape "
            f"{source.shape}"
        )
    return lambda first, end: read_whole(source, first, end).numpy().ravel()


def _lies_across(shape: tuple[int, ...], options: EdgeOptions) -> bool:
    """Whether an edge is a column of the matrix, as in PyG."""
    square = len(shape) == 2 and shape[0] == shape[1] > 2
    listed = options.columns is not None or options.weight is not None
    if len(shape) != 2 or min(shape) > 16 or (square and not listed):
        advice = "; if it is an adjacency matrix, pass layout='matrix'" * square
        raise InvalidValueError(f"edges must have the shape (2, E) or (E, 2), not {shape}{advice}")
    if options.layout is not None or listed:
        return options.layout == "columns"
    if shape == (2, 2):
        raise InvalidValueError(
            "an array of 2 x 2 may hold an edge in each row or in each column; pass "
            "layout='rows' or layout='columns'"
        )
    return shape[0] == 2


def _runs_of(source: Source, options: EdgeOptions) -> tuple[int, list[_Run], str]:
    """The number of edges, their sources, targets and perhaps weights, and what holds one edge."""
    across = _lies_across(source.shape, options)
    count, width = source.shape[::-1] if across else source.shape
    roles = edge_roles(TableHead(width), options.columns, options.weight, words=False)
    chosen = [index for index in roles[:3] if index is not None]

    @functools.lru_cache(1)
    def rows(first: int, end: int) -> np.ndarray:
        if isinstance(source, ByteSource):
            return _elements(source, first * width, end * width).reshape(-1, width)
        return (
            read_whole(source).numpy().T[first:end]
            if across
            else read_whole(source, first, end).numpy()
        )

    def run(index: int, first: int, end: int) -> np.ndarray:
        if isinstance(source, ByteSource) and across != source.fortran_order:
            return _elements(source, index * count + first, index * count + end)
        return rows(first, end)[:, index]

    return count, [functools.partial(run, i) for i in chosen], "column" if across else "row"


def _elements(source: ByteSource, first: int, end: int) -> np.ndarray:
    flat = replace(source, shape=(math.prod(source.shape),), fortran_order=False)
    return read_whole(flat, first, end).numpy()


def _rows(matrix: Source) -> Iterator[np.ndarray]:
    step = 2**22 // max(matrix.shape[1], 1) + 1
    for first in range(0, matrix.shape[0], step):
        yield from read_whole(matrix, first, min(first + step, matrix.shape[0])).numpy()
