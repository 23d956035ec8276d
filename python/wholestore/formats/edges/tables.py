"""Edges from text and Parquet."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.edges.blocks import EdgeBlock, EdgeFile, checked_block
from wholestore.formats.edges.grids import from_grid
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.roles.edges import EdgeRoles, edge_roles, is_header, refuse_header_like_ids
from wholestore.formats.tables.open import format_of_parts, open_table
from wholestore.formats.tables.table import CellType, FileTable, summarize
from wholestore.formats.tables.text import TextTable, rows_of_numbers


def open_edge_table(paths: Sequence[Path], options: EdgeOptions) -> EdgeFile:
    by_name = any(isinstance(column, str) for column in (*(options.columns or ()), options.weight))

    def holds_names(row: list[str], below: list[list[str]]) -> bool:
        # Without relabel, the next row's error will say what to do about strings.
        return by_name or not options.relabel or is_header(row, below)

    options.refuse(kind := format_of_parts(paths) or "text", "key")
    if options.layout in ("columns", "matrix"):
        if kind != "text":
            raise InvalidValueError(f"it is a {kind} file, which takes no layout=")

        def grid() -> Iterator[np.ndarray]:
            return itertools.chain(*(rows_of_numbers(path, options.text) for path in paths))

        return from_grid(grid, len(next(grid(), ())), kind, options)
    table = open_table(paths, options.text, holds_names, words=bool(options.relabel))
    if table.width == 0:
        return EdgeFile(lambda *_: iter(()), "it is empty")
    if table.width == 1 and isinstance(table, TextTable):
        raise InvalidValueError(
            f"line {table.first_line}: an edge needs a source and a target, but the rows have "
            "one field; name what separates them with separator="
        )
    roles = edge_roles(table, options.columns, options.weight, bool(options.relabel))
    if options.header is None and kind == "text":
        refuse_header_like_ids(table)
    if options.relabel != "text":
        _refuse_remarks_in_names(table, roles)
    taken = {"source": [roles.source], "target": [roles.target]}
    taken |= {} if roles.weight is None else {"weight": [roles.weight]}
    read = functools.partial(_read, table, roles, options)
    return EdgeFile(read, summarize(table, taken))


def id_kind(table: FileTable, columns: Sequence[int], relabel: bool | str) -> tuple[CellType, str]:
    """How to read these columns of ids, and the advice for one that is no integer."""
    strings = [index for index in columns if table.holds_strings(index)]
    if not relabel:
        if strings and table.format == "Parquet":
            title = table.title(strings[0])
            raise InvalidTypeError(f"the column {title!r} holds strings; pass relabel=True")
        return CellType.INTEGER, "; if ids are strings, pass relabel=True"
    kind = CellType.TEXT if strings or relabel == "text" else CellType.NAME
    return kind, "; to take every id as a string, pass relabel='text'"


def _read(
    table: FileTable, roles: EdgeRoles, options: EdgeOptions, part: int, parts: int
) -> Iterator[EdgeBlock]:
    ends, weight = roles[:2], roles.weight
    kind, advice = id_kind(table, ends, options.relabel)
    kinds = dict.fromkeys(ends, kind) | ({} if weight is None else {weight: CellType.NUMBER})
    may_clash = roles.two_kinds and kind is not CellType.TEXT
    for columns, where in table.read(kinds, part, parts, advice):
        weights = None if weight is None else columns[weight]
        block = checked_block([columns[index] for index in ends], weights, options, where)
        if may_clash and len(shared := _shared_ids(*block.ends)):
            source, target = map(table.title, ends)
            raise InvalidValueError(
                f"{source} {shared[0]} and {target} {shared[0]} may be one node or two. For one, "
                f"pass columns={(source, target)}; for two kinds of node, give `wholestore "
                "convert` the option --typed"
            )
        yield block


def _shared_ids(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    apart = sources.max() < targets.min() or targets.max() < sources.min()
    return sources[:0] if apart else np.intersect1d(sources[: 2**12], targets[: 2**14])


def _refuse_remarks_in_names(table: FileTable, roles: EdgeRoles) -> None:
    """A name may hold " # ", but then what comes before that is hardly a name too."""
    ids = dict.fromkeys(name for end in roles[:2] for name in table.column(end))
    for name in (name for name in ids if " # " in name and name.partition(" # ")[0].strip() in ids):
        raise InvalidValueError(
            f"{name!r} may end in a comment; remove that, or if it is one id, pass relabel='text'"
        )
