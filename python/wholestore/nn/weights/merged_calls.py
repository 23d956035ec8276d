"""Joining many small lookups, each of which would cost a step more than its rows do."""

from collections.abc import Iterator, Sequence

import torch

from wholestore.table.call_gradient import CallGradient
from wholestore.table.table import Table

FEW_LOOKUPS = 16

_SMALL_ELEMENTS = 2**12  # larger gradients are not worth a copy


def joined(calls: Sequence[CallGradient]) -> Iterator[CallGradient]:
    """Each table's stay in their order, so that the sums have the same bits."""
    runs: dict[Table, tuple[object, list[CallGradient]]] = {}
    for call in calls:
        if (layout := _layout(call)) is None:
            yield from (_as_one(run) for _, run in runs.values())
            yield call
            runs.clear()
        elif (found := runs.get(table := call.trace.tables[0])) and found[0] == layout:
            found[1].append(call)
        else:
            if found:
                yield _as_one(found[1])
            runs[table] = layout, [call]
    yield from (_as_one(run) for _, run in runs.values())


def _as_one(run: list[CallGradient]) -> CallGradient:
    if len(run) == 1:
        return run[0]
    trace = run[0].trace._replace(ids=torch.cat([call.trace.ids for call in run]), routes={})
    rows = torch.cat([call.rows for call in run])
    return CallGradient(trace, rows, [call.hold for call in run], run[0].factor)


def _layout(call: CallGradient) -> tuple[float, object, object] | None:
    trace, rows = call.trace, call.rows
    if trace.table_of is not None or trace.cell_of is not None or trace.factors is not None:
        return None
    if rows.dim() == 0 or rows.numel() > _SMALL_ELEMENTS:
        return None
    return call.factor, rows.dtype, rows.shape[1:]
