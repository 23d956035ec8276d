"""Opening text or Parquet that has a row for each node."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wholestore.errors import InvalidValueError
from wholestore.formats.roles.nodes import NodeOptions, NodeRoles, is_header, node_roles
from wholestore.formats.tables.fields import filled, is_number
from wholestore.formats.tables.open import open_table
from wholestore.formats.tables.table import FileTable


class NodeTable(NamedTuple):
    table: FileTable
    roles: NodeRoles
    # The first row is 0, 1, 2 and so on: values, or the names that pandas gives to columns.
    may_be_header: bool = False


def open_node_table(paths: Sequence[Path], options: NodeOptions, words: bool) -> NodeTable:
    """With `words`, the ids are words."""
    table, may_be_header = open_table(paths, options.text, is_header, words), False
    if options.key is not None:
        raise InvalidValueError(f"it is a {table.format} file, which takes no key=")
    if table.format == "text" and table.names is None and table.sample:
        first = table.first_row[: filled(table.first_row)]
        if _is_word2vec(table, first):
            table.skip_first_row()
            options = replace(options, id=0 if options.id is None else options.id)
        elif options.text.header is None and _numbers_columns(first):
            may_be_header = all(map(is_number, first))
            if not may_be_header or _all_have_points(table.sample[1:]):
                table = open_table(paths, replace(options.text, header=True), is_header, words)
    if not table.width or (table.complete and not table.sample):
        raise InvalidValueError("it holds no row")
    return NodeTable(table, node_roles(table, options), may_be_header)


def _is_word2vec(table: FileTable, first: list[str]) -> bool:
    """Its first line gives the number of rows, and that of the values after each word."""
    if len(first) != 2 or table.width < 3 or first[1] != str(table.width - 1):
        return False
    return first[0] == str(len(table.sample)) if table.complete else first[0].isdecimal()


def _numbers_columns(row: list[str]) -> bool:
    numbers = [field for field in row if is_number(field)]
    names = [field for field in row if not is_number(field)]
    if not numbers or numbers != list(map(str, range(len(numbers)))):
        return False
    return not names or (not is_number(row[0]) and is_header(row, []))


def _all_have_points(rows: list[list[str]]) -> bool:
    fields = [field for row in rows for field in row if field]
    return bool(fields) and not any(field.lstrip("-").isdecimal() for field in fields)
