"""Edges from Matrix Market files and SciPy's sparse matrices, which SciPy reads whole."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wholestore.errors import InvalidValueError
from wholestore.formats.edges.blocks import EdgeBlock, EdgeFile, blocks_of
from wholestore.formats.edges.options import EdgeOptions

_BANNER = re.compile(r"\W*%\s*MatrixMarket\b", re.IGNORECASE)


def is_matrix_market(path: Path, encoding: str | None) -> bool:
    from wholestore.formats.text.lines import TextFile

    return bool(_BANNER.match(TextFile(path, encoding).start(1)[0]))


def open_matrix_market(path: Path, options: EdgeOptions) -> EdgeFile:
    import scipy.io

    from wholestore.formats.text.lines import TextFile

    options.refuse("Matrix Market", "key", "header", "columns", "separator", "skip_rows")
    file = TextFile(path, options.encoding)
    text = "".join(block.text for block in file.blocks(0, 0, file.size))
    matrix = scipy.io.mmread(io.StringIO(_BANNER.sub("%%MatrixMarket", text, 1) + "\n"))
    return _from_matrix(matrix, "Matrix Market", options)


def open_sparse_npz(path: Path, options: EdgeOptions) -> EdgeFile:
    import scipy.sparse

    options.refuse("sparse matrix", "columns")
    return _from_matrix(scipy.sparse.load_npz(path), "SciPy's sparse matrix", options)


def count_nodes(shape: tuple[int, ...], options: EdgeOptions) -> int:
    if options.layout not in (None, "matrix"):
        raise InvalidValueError(f"it is a sparse matrix, which takes no layout={options.layout!r}")
    if shape[0] != shape[1] and options.layout is None:
        raise InvalidValueError(
            f"the matrix is {shape[0]} x {shape[1]}, so its rows and columns may be two kinds of "
            "node; if row 0 and column 0 are one node, pass layout='matrix'"
        )
    return max(shape)


def _from_matrix(matrix: Any, kind: str, options: EdgeOptions) -> EdgeFile:
    import scipy.sparse

    if options.weight not in (None, "data", 2, -1):
        raise InvalidValueError("the weights of a matrix are its values; pass weight='data'")
    shape = matrix.shape
    matrix = scipy.sparse.coo_array(matrix)
    columns = [matrix.row, matrix.col, *([] if options.weight is None else [matrix.data])]

    def read(part: int, parts: int) -> Iterator[EdgeBlock]:
        first, end = (len(columns[0]) * index // parts for index in (part, part + 1))
        return blocks_of([column[first:end] for column in columns], first, options)

    summary = f"{kind}, {shape[0]:,} x {shape[1]:,}: rows are sources"
    return EdgeFile(read, summary, count_nodes(shape, options))
