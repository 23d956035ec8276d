"""Bringing every rank's gradient rows to their owners, grouped by row."""

import math
from typing import NamedTuple

import torch

from wholestore.bindings.optimizer import GradientGroups
from wholestore.embedding.gradients import Lookup
from wholestore.runtime.cpu import Runtime
from wholestore.tensor.dtypes import RowFormat
from wholestore.tensor.route import Mail, Route
from wholestore.tensor.table import Table


class Reduced(NamedTuple):
    """The gradients of this rank's own rows, not yet summed."""

    groups: GradientGroups
    shard_rows: torch.Tensor
    width: int

    def sums(self, runtime: Runtime) -> torch.Tensor:
        out = runtime.empty((len(self.shard_rows), self.width), torch.float32)
        self.groups.sum(out)
        return out


def reduce_gradients(
    table: Table, operation: str, lookups: list[Lookup], unscale: float, average: bool
) -> Reduced:
    """Collective. Every rank's earlier reads of the table are complete when it returns."""
    job, runtime = table.job, table.job.runtime
    width = math.prod(table.row.shape)
    with job.agree(operation) as call:
        call.signature = f"table {table.number}, {average=}"
        runtime.before_write()
        ids, rows, scale = _joined(runtime, lookups, unscale, width)
        route = Route(table, ids, skip_negative=True)
        groups = GradientGroups(runtime.backend, route.order, route.starts, rows, rows, scale)
        own = Reduced(groups, route.shard_rows, width)
        if job.size == 1 and not job.transport.loop_back:
            return own
        sums, mail = own.sums(runtime), Mail(table, call, route)

    mail.deliver_ids(operation, RowFormat(torch.float32, (width,)))
    with job.channel.committed(operation):
        mail.send(operation, sums)()
    with job.agree(operation):
        shard_rows = torch.cat([mail.ids, route.shard_rows[route.remote :]])
        merged = Route(table, shard_rows.add_(table.row_range[0]))
        scale = 1 / job.size if average else 1
        groups = GradientGroups(
            runtime.backend, merged.order, merged.starts, mail.rows, sums[route.remote :], scale
        )
    return Reduced(groups, merged.shard_rows, width)


def _joined(
    runtime: Runtime, lookups: list[Lookup], unscale: float, width: int
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The ids and float32 rows of all lookups, and a factor that the rows still lack."""
    if len(lookups) == 1:
        (only,) = lookups
        rows = runtime.upload(only.rows, torch.float32).view(len(only.ids), width)
        return only.ids, rows, only.factor(unscale)
    counts = [len(lookup.ids) for lookup in lookups]
    ids = runtime.empty((sum(counts),), torch.int64)
    rows = runtime.empty((sum(counts), width), torch.float32)
    factors = [lookup.factor(unscale) for lookup in lookups]
    shared = len(set(factors)) == 1
    for index, lookup in enumerate(lookups):
        part = slice(first := sum(counts[:index]), first + counts[index])
        ids[part] = lookup.ids
        rows[part].view(lookup.rows.shape).copy_(lookup.rows)
        if not shared:
            rows[part] *= factors[index]
    return ids, rows, factors[0] if shared else 1.0
