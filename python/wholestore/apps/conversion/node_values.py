"""A file's features or labels, as a table with a row for each node."""

from typing import Any

import pyarrow as pa
import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.by_node import NodeIds, by_node
from wholestore.apps.conversion.folder import has_label
from wholestore.apps.conversion.labels import LabelOptions, describe, make_labels
from wholestore.apps.conversion.node_files import NodeRows
from wholestore.apps.conversion.report import ConversionReport
from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.table import ColumnRef
from wholestore.table.front.create import rows_per_chunk


def features_by_node(
    comm: ws.Communicator,
    rows: NodeRows,
    nodes: NodeIds,
    fill: float | None,
    report: ConversionReport,
) -> ws.WholeTensor:
    """Collective. `fill` takes the place of missing values and rows."""
    assert rows.table is not None
    gaps, first = _fill_gaps(rows.table, fill)
    found = from_all(comm, [gaps, rows.first_gap or first])
    gaps = sum(count for count, _ in found)
    if gaps and fill is None:
        where = next(place for count, place in found if count)
        report.warn(
            f"{rows.path}: {where} has no value. All {gaps:,} missing values are stored as NaN, "
            "which train refuses; to store zeros, pass --fill 0"
        )
    x, unused, lacking = by_node(comm, rows, rows.table, nodes, fill)
    report.count(
        f"{len(rows.table):,} rows, {gaps:,} missing values; {lacking:,} nodes without features"
    )
    report.warn_of_unused(rows.path, unused)
    return ws.from_local(comm, x.local()[:, None]) if len(x.shape) == 1 else x


def labels_by_node(
    comm: ws.Communicator,
    rows: NodeRows,
    nodes: NodeIds,
    options: LabelOptions,
    report: ConversionReport,
) -> dict[str, Any]:
    """Collective. `y`, with the `target` and its `classes` as far as there are any."""
    found: dict[str, Any] = {}
    table, what = rows.table, "several numbers for each"
    if table is None or _is_a_target(comm, table):
        columns = rows.labels if table is None else _columns_of(table)
        labels = make_labels(comm, columns, options, rows.path)
        table, what = ws.from_local(comm, labels.rows), describe(labels)
        found = {"target": {"kind": labels.kind}}
        found |= {"classes": labels.classes} if labels.classes else {}
        report.warn_of_strangers(rows.path, labels.strangers)
    y, unused, _ = by_node(
        comm, rows, table, nodes, -1 if table.dtype == torch.int64 else torch.nan
    )

    labelled = sum(from_all(comm, int(has_label(y.local()).sum())))
    if nodes.count and not labelled and not options.like_run:
        raise ws.InvalidValueError(f"{rows.path}: it gives no node a label")
    report.count(f"{len(table):,} rows, {what}; {nodes.count - labelled:,} nodes without a label")
    report.warn_of_unused(rows.path, unused)
    return {"y": y, **found}


def _is_a_target(comm: ws.Communicator, table: ws.WholeTensor) -> bool:
    """Collective. Rows of several values that are not just 0 and 1 are stored as they are."""
    own = table.local()
    bits = len(table.shape) == 2 and bool(((own == 0) | (own == 1) | (own != own)).all())
    return table.shape[1:].numel() == 1 or all(from_all(comm, bits))


def _columns_of(table: ws.WholeTensor) -> dict[ColumnRef, Cells]:
    own, first = table.local(), table.row_range[0]
    own = own.double() if own.is_floating_point() else own.long()
    columns = own.reshape(len(own), table.shape[1:].numel()).T.numpy()
    return {i: Cells(pa.array(c), lambda row: f"row {first + row}") for i, c in enumerate(columns)}


def _fill_gaps(table: ws.WholeTensor, fill: float | None) -> tuple[int, str | None]:
    """How many of this rank's values are NaN, and the row of the first."""
    own, count, first = table.local(), 0, None
    step = rows_per_chunk(own[:1].nbytes)
    for start in range(0, len(own) if own.is_floating_point() else 0, step):
        gaps = own[start : start + step].isnan()
        if found := int(torch.count_nonzero(gaps)):
            count += found
            first = first or f"row {table.row_range[0] + start + int(gaps.nonzero()[0, 0])}"
            if fill is not None:
                own[start : start + step].masked_fill_(gaps, fill)
    return count, first
