"""Opening an edge list, in whatever format it has."""

from collections.abc import Iterator
from dataclasses import replace

from wholestore.errors import InvalidValueError
from wholestore.formats.edges.arrays import open_arrays
from wholestore.formats.edges.blocks import EdgeBlock, EdgeFile
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.edges.sparse import is_matrix_market, open_matrix_market
from wholestore.formats.open import PathLike, as_path, find_files
from wholestore.formats.source import naming
from wholestore.formats.tables.open import format_of_parts


def open_edges(path: PathLike, options: EdgeOptions) -> EdgeFile:
    """`path` is a file, or a glob or folder of text or Parquet parts. Errors name it."""
    paths = find_files(as_path(path))
    with naming(path):
        kind = format_of_parts(paths)
        if kind is None and len(paths) == 1 and is_matrix_market(paths[0], options.encoding):
            file = open_matrix_market(paths[0], options)
        elif kind in (None, "Parquet"):
            from wholestore.formats.edges.tables import open_edge_table

            file = open_edge_table(paths, options)
        elif len(paths) > 1:
            raise InvalidValueError(f"edges in parts must be text or Parquet, and these are {kind}")
        else:
            file = open_arrays(paths[0], str(kind), options)

    def read(part: int, parts: int) -> Iterator[EdgeBlock]:
        with naming(path):
            yield from file.read(part, parts)

    return replace(file, read=read)
