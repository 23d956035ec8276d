"""Numbering the nodes of each type, and finding those that links name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.by_node import TOTAL, NodeIds, refuse_two_spellings, why_no_node
from wholestore.apps.conversion.typed.reading import TablePart
from wholestore.comm.communicator import job_of
from wholestore.formats.roles.column_names import has_column
from wholestore.formats.source import naming
from wholestore.formats.tables.cells import Cells, distinct, doubtful_mark, matches
from wholestore.formats.tables.fields import shown
from wholestore.formats.tables.table import ColumnRef
from wholestore.graph.original_ids import Renumbering
from wholestore.memory.placement import choose_placement

_NULLS = r"NULL|\\N|#?N/A|<NA>|#[A-Z/0]+[!?]"  # which are no names, as NA or None may be
_AS_TEXT = "to take every id as a string, pass relabel='text'"
_WORDS_OF_A_RANK = 256


class IdColumn(NamedTuple):
    """This rank's rows of a column of keys or links."""

    cells: Cells
    integers: np.ndarray
    whole: np.ndarray  # where those hold
    missing: np.ndarray
    in_words: bool  # on any rank

    def names(self) -> np.ndarray:
        cells = self.cells if self.in_words else Cells(pa.array(self.integers), str)
        return cells.names()


@dataclass
class NodeNumbering:
    nodes: dict[str, NodeIds] = field(default_factory=dict)  # by type
    of_rows: dict[str, np.ndarray] = field(default_factory=dict)  # this rank's, by table
    links: dict[tuple[int, ColumnRef], IdColumn] = field(default_factory=dict)  # by part and column

    def find(self, node_type: str, ids: IdColumn) -> np.ndarray:
        """Collective. The node that each row names, or -1."""
        nodes = self.nodes[node_type]
        wanted = ids.names() if nodes.have_words else ids.integers
        different, places = np.unique(wanted, return_inverse=True)
        valid = ids.whole | (ids.in_words and nodes.have_words)
        return np.where(valid, nodes.find(different)[places], -1)


def number_nodes(
    comm: ws.Communicator, parts: Sequence[TablePart], text_ids: bool
) -> NodeNumbering:
    """Collective. Keys go in rising order, and rows without one in the file's.

    A type that has no table has the nodes that its links name.
    """
    numbering, named = NodeNumbering(), dict[str, list[IdColumn]]()
    for part in (part for part in parts if not part.spec.edges):
        name, counts = part.spec.name, from_all(comm, part.rows)
        if part.spec.key is None:
            numbering.nodes[name] = NodeIds(sum(counts), None)
            numbering.of_rows[name] = np.arange(part.rows) + sum(counts[: comm.rank])
            continue
        nodes, (own,) = _number(comm, [_read_ids(comm, part, part.spec.key, text_ids, True)])
        numbering.nodes[name], numbering.of_rows[name] = nodes, own
        if nodes.count < sum(counts):
            raise ws.InvalidValueError(
                f"{part.spec.file}: its key {part.spec.key!r} has only {nodes.count:,} different "
                f"values in {sum(counts):,} rows; a table that no other links to needs no key"
            )
    for place, part in enumerate(parts):
        for column, node_type in part.spec.links.items():
            makes_nodes = node_type not in numbering.nodes
            ids = _read_ids(comm, part, column, text_ids, makes_nodes)
            numbering.links[place, column] = ids
            if makes_nodes:
                named.setdefault(node_type, []).append(ids)
    for node_type, columns in named.items():
        numbering.nodes[node_type], _ = _number(comm, columns)
    for nodes in () if text_ids else numbering.nodes.values():
        refuse_two_spellings(comm, nodes)
    return numbering


def _read_ids(
    comm: ws.Communicator, part: TablePart, column: ColumnRef, text_ids: bool, makes_nodes: bool
) -> IdColumn:
    """Collective. They are integers if all are written so, unless Parquet holds strings."""
    spec, table, cells, job = part.spec, part.table, part[column], job_of(comm, "convert")
    with job.vote("convert") as vote, naming(spec.file):
        integers, whole = cells.whole()
        marked, words = cells.missing(spec.missing), cells.words()
        odd = ~whole & ~marked
        with_digits = odd.any() and (odd & matches(words, r".*\d.*")).any()
        found = vote.share([int(whole.sum()), int(odd.sum()), int(with_digits)])
    numbers, others, codes = np.sum(found.value, 0).tolist()
    is_string_column = table.format == "Parquet" and has_column(column, table)
    is_string_column = is_string_column and table.holds_strings(part.place(column))
    told = text_ids or is_string_column
    in_words, needed = told or others > 0, spec.edges or column == spec.key
    whole &= ~marked
    with job.vote("convert") as vote, naming(spec.file):
        if needed:
            cells.refuse(cells.missing(()), lambda _: f"the column {column!r} is empty")
            if spec.missing is not None or not told:
                nulls = matches(words, _NULLS) if in_words and spec.missing is None else marked
                cause = f"is no id, and the column {column!r} needs one; {_AS_TEXT}"
                cells.refuse(nulls, lambda text: f"{shown(text)} {cause}")
        if in_words:
            cells.names()  # for its checks
        if in_words and not told:
            cells.refuse_rounded_ids()
            if column == spec.key:
                cells.refuse(matches(words, TOTAL), why_no_node)
            if makes_nodes and not codes and numbers > others:
                cause = f"stands among the integers of {column!r}; remove its row, or {_AS_TEXT}"
                cells.refuse(odd, lambda text: f"{shown(text)} {cause}")
        doubtful = in_words and makes_nodes and not needed and spec.missing is None
        kinds = [distinct(words.filter(rows))[0] for rows in (marked, odd)] if doubtful else []
        seen = vote.share([word for its in kinds for word in its[:_WORDS_OF_A_RANK]])
    if mark := doubtful_mark({word for its in seen.value for word in its}):
        raise ws.InvalidValueError(
            f"{spec.file}: {mark!r} in {column!r} may be a name, or mark a missing link; add "
            f'missing = [] or missing = ["{mark}"] to [tables.{spec.name}]'
        )
    return IdColumn(cells, integers, whole, marked & (not needed), in_words)


def _number(comm: ws.Communicator, columns: list[IdColumn]) -> tuple[NodeIds, list[np.ndarray]]:
    job, renumbering = job_of(comm, "convert"), Renumbering()
    with job.vote("convert"):
        in_words = any(ids.in_words for ids in columns)
        for ids in columns:
            renumbering.add((ids.names() if in_words else ids.integers)[~ids.missing])
    own, table = renumbering.finish(job, "convert", choose_placement(job, "convert", "auto", "cpu"))
    return NodeIds(len(table), table), own
