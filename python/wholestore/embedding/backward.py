"""How a lookup's gradient gets from autograd to its embedding."""

from collections import defaultdict
from typing import Any

import torch

from wholestore import _torch
from wholestore.embedding.advice import Advice
from wholestore.embedding.gradients import RowGradients
from wholestore.embedding.sparse_gradient import Lookup, Pooled
from wholestore.store.keyed.holds import Hold

_running: dict[int, list[Lookup]] = {}  # the latest `backward`, and its lookups so far


class Tracked(torch.autograd.Function):
    """Makes rows that were gathered depend on the anchor."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        given: tuple[RowGradients, torch.Tensor, bool, Hold | None, torch.Tensor],
    ) -> torch.Tensor:
        # In a tuple, since autograd would take rows that are an input for a view of it.
        ctx.gradients, ctx.ids, ctx.padded, ctx.hold, rows = given
        ctx.gradients.current()  # a `backward` that failed is known for one only outside another
        return rows

    @staticmethod
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        return take_gradient(ctx, ctx.gradients, ctx.ids, rows, ctx.padded), None


def take_gradient(
    node: Any,
    gradients: RowGradients,
    ids: torch.Tensor,
    rows: torch.Tensor,
    padded: bool,
    pooled: Pooled | None = None,
) -> torch.Tensor | None:
    """In the `backward` of a node whose first input is the anchor. Returns that one's gradient."""
    lacking = None
    if (hold := node.hold) is not None:
        if not _torch.keeps_graph():
            node.hold = None
        if hold.before_gradient is not None:
            lacking = hold.before_gradient()
    if not _torch.accumulates(node.next_functions[0][0]):
        gradients.adviser.warn(Advice.NOT_ACCUMULATED)
        return torch.zeros_like(gradients.anchor)
    if not gradients.anchor.requires_grad:  # frozen since the lookup
        return None
    if rows.layout is not torch.strided:
        rows = rows.to_dense()
    if rows.requires_grad:
        rows = rows.detach()
    if lacking is not None and pooled is not None:
        factors = torch.ones_like(lacking, dtype=torch.float32)
        factors = factors if pooled.factors is None else pooled.factors
        pooled = pooled._replace(factors=factors.masked_fill(lacking, 0))
    elif lacking is not None and rows.numel():
        rows = rows.reshape(len(ids), -1).masked_fill(lacking[:, None], 0)
    lookup = Lookup(ids, rows, 1.0, _torch.version_of(rows), padded, pooled, hold)
    _lookups_of_this_pass().append(lookup)
    return gradients.record(lookup)


def _lookups_of_this_pass() -> list[Lookup]:
    number = _torch.backward_pass()
    if (lookups := _running.get(number)) is None:
        _running.clear()
        lookups = _running[number] = []
        _torch.after_backward(lambda: _copy_shared_rows(lookups))
    return lookups


def _copy_shared_rows(lookups: list[Lookup]) -> None:
    """Autograd may have made another view of the rows some parameter's `.grad`, which changes."""
    sharing: defaultdict[tuple[int, int], list[Lookup]] = defaultdict(list)
    for lookup in lookups:
        sharing[_torch.storage_users(lookup.rows)].append(lookup)
    lookups.clear()
    for (_, users), ours in sharing.items():
        if users > len({id(lookup.rows) for lookup in ours}):
            for lookup in ours:
                lookup.rows, lookup.version = lookup.rows.clone(), None
