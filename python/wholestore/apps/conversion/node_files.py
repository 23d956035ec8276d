"""Features and labels from array files, text or Parquet, in the files' order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.comm.communicator import job_of
from wholestore.formats.node_table import NodeTable, open_node_table
from wholestore.formats.open import find_files
from wholestore.formats.roles.nodes import NodeOptions
from wholestore.formats.source import naming
from wholestore.formats.tables.open import format_of_parts, open_table
from wholestore.formats.tables.table import CellType, ColumnRef, FileTable, TextOptions, summarize

if TYPE_CHECKING:
    from wholestore.formats.tables.cells import Cells


@dataclass(frozen=True)
class NodeFile:
    path: Path
    options: NodeOptions


@dataclass
class NodeRows:
    path: Path
    summary: str
    count: int = 0  # on all ranks
    table: ws.WholeTensor | None = None
    labels: dict[ColumnRef, "Cells"] = field(default_factory=dict)  # this rank's, in its place
    titles: list[ColumnRef] = field(default_factory=list)  # of the columns, unless it is an array
    ids: np.ndarray | None = None  # of this rank's rows, where the file gives them
    first_gap: str | None = None  # where this rank's first missing value is
    has_header: bool | None = None  # None unless it is text
    may_be_header: bool = False  # whether its first row fits both readings


def id_advice(kind: CellType) -> str:
    relabel = "'text'" if kind is CellType.NAME else "True"
    return f"; that column is the node's id, and strings need relabel={relabel}"


def read_rows(comm: ws.Communicator, file: NodeFile, labels: bool, id_kind: CellType) -> NodeRows:
    """Collective. The file's `labels`, or else its features."""
    job, options = job_of(comm, "convert"), file.options
    with job.vote("convert"):
        paths = find_files(file.path)
    with job.vote("convert"), naming(file.path):
        if (kind := format_of_parts(paths)) in (None, "Parquet"):
            opened = open_node_table(paths, options, words=id_kind is CellType.TEXT)
        else:
            _refuse_table_options(options, str(kind))
    if kind in (None, "Parquet"):
        return _read_table(comm, file, opened, labels, id_kind)
    values = ws.from_files(comm, paths, key=options.key)
    summary = f"{kind}\n{options.key or 'its array'}: {list(values.shape)}"
    return NodeRows(file.path, summary, len(values), values)


def read_plain(comm: ws.Communicator, path: Path, dtype: type) -> ws.WholeTensor:
    """Text that holds only numbers and commas, one row a line."""
    with job_of(comm, "convert").vote("convert"), naming(path):
        table = open_table([path], TextOptions(header=False, separator=","))
        _, values, _ = _collect(comm, table, {}, range(max(table.width, 1)), dtype)
    return ws.from_local(comm, values)


def _refuse_table_options(options: NodeOptions, kind: str) -> None:
    options.text.refuse(kind)
    for name, value in {
        "id": options.id,
        "columns": options.columns,
        "label": options.labels,
    }.items():
        if value is not None:
            raise ws.InvalidValueError(f"it is a {kind} file, which takes no {name}=")


def _read_table(
    comm: ws.Communicator, file: NodeFile, opened: NodeTable, labels: bool, id_kind: CellType
) -> NodeRows:
    (table, roles, may_be_header), job = opened, job_of(comm, "convert")
    columns = roles.labels if labels else roles.features
    taken = {
        "id": [] if roles.id is None else [roles.id],
        "label" if labels else "features": columns,
    }
    rows = NodeRows(file.path, summarize(table, taken), may_be_header=may_be_header)
    rows.titles = [table.title(index) for index in columns]
    rows.has_header = table.names is not None if table.format == "text" else None
    id_column = dict.fromkeys(taken["id"], id_kind)

    if labels and not any(map(table.holds_lists, columns)):
        with job.vote("convert"), naming(file.path):
            found = table.read_whole(columns, comm.rank, comm.size)
            rows.labels = dict(zip(rows.titles, found, strict=True))
            if len(rows.labels) < len(columns):
                raise ws.InvalidValueError("two of its labels have the same name")
            rows.ids = _collect(comm, table, id_column, [], float)[0] if id_column else None
        return replace(rows, count=sum(from_all(comm, len(found[0]))))
    if table.format == "text":
        with job.vote("convert"), naming(file.path):
            rows.ids, values, rows.first_gap = _collect(comm, table, id_column, columns, np.float32)
        rows.table = ws.from_local(comm, values)
    else:  # straight into the table, and in the columns' own dtype
        counts = None
        if id_column:
            with job.vote("convert"), naming(file.path):
                rows.ids, values, _ = _collect(comm, table, id_column, [], float)
            counts = from_all(comm, len(values))
        every = len(columns) == table.width and file.options.columns is None and not id_column
        names = None if every else list(map(str, rows.titles))
        rows.table = ws.from_files(comm, table.paths, columns=names, partition=counts)
    return replace(rows, count=len(rows.table))


def _collect(
    comm: ws.Communicator,
    table: FileTable,
    id_column: dict[int, CellType],
    columns: Sequence[int],
    dtype: type,
) -> tuple[np.ndarray | None, np.ndarray, str | None]:
    """This rank's ids and numbers, and where the first number is missing."""
    kinds, id_kind = (
        dict.fromkeys(columns, CellType.NUMBER),
        next(iter(id_column.values()), CellType.NAME),
    )
    ids = [np.empty(0, "S1" if id_kind is CellType.TEXT else np.int64)]
    values: list[np.ndarray] = [np.empty((0, len(columns)), dtype)]
    gap = None
    for found, where in table.read(kinds | id_column, comm.rank, comm.size, id_advice(id_kind)):
        ids += [found[index] for index in id_column]
        block: list[np.ndarray] = [found[index].astype(dtype) for index in columns]
        values.append(np.stack(block, 1) if block else np.empty((len(ids[-1]), 0), dtype))
        if gap is None and (missing := np.isnan(values[-1])).any():
            row, column = divmod(int(missing.argmax()), len(columns))
            gap = f"{where(row)}, column {table.title(columns[column])!r}"
    return np.concatenate(ids) if id_column else None, np.concatenate(values), gap
