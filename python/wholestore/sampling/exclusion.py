"""Keeping the edges that a batch is to predict out of its sample.

An edge is known by its two ends, so a repeated edge goes with its twin. The core can drop such
edges after a draw. But then their ends have fewer neighbours than a negative has, which a model
can count. So edges may be replaced instead: their targets draw spare edges, apart from the others.

Weighted picks come in no order that would tell the spare ones. But a draw of one more edge holds
the same picks and the next. So those targets try rising fanouts, and take the first that suffices.

A node that meets more hidden edges than it has spares is *short*. It rereads all of its edges, and
chooses among those that are visible.

A replaced edge may have a time. It is then hidden only at that time, and from the subgraphs of that
time, since to a later seed it is history.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from wholestore.bindings.sampling import Frontier, Relation
from wholestore.checks import MAX_IDS
from wholestore.device.cpu import Runtime
from wholestore.graph.csc import Csc
from wholestore.memory.rows import Rows
from wholestore.sampling.engine_types import (
    Ask,
    RandomState,
    Replaced,
    SampleCall,
    SampledEdges,
    SampledNodes,
    SamplePlan,
)

_SPREAD = 0x2545F4914F6CDD1D  # odd, with well mixed bits
_SPARE = 8  # more hidden edges than that seldom lie in one random draw

# A draw, the most edges that it gives, and the short nodes, if any.
_Choice = tuple[Frontier, int, torch.Tensor | None]


class Hidden(NamedTuple):
    """Of one type, on the host."""

    rows: torch.Tensor  # sources, targets and perhaps times
    replaced: bool


def hiding(call: SampleCall, runtime: Runtime, hidden: Mapping[int, Hidden]) -> SampleCall:
    """The call with these edges hidden, by their type."""
    dropped, replaced = {}, {}
    prepare = functools.cache(functools.partial(_replaced, runtime))  # types may share their rows
    for kind, (rows, is_replaced) in hidden.items():
        # Where the fanouts take all edges or none, there is nothing to take an edge's place.
        is_replaced &= len(rows) == 3 or any(hop[kind] > 0 for hop in call.plan.fanouts)
        if is_replaced:
            replaced[kind] = prepare(rows)
        if len(rows) == 2 and not (is_replaced and call.plan.subgraph_type == "directional"):
            dropped[kind] = runtime.upload(_by_target(rows))
    return call._replace(hidden=dropped, replaced=replaced)


def split_ask(ask: Ask, call: SampleCall) -> list[Ask]:
    """Some for the nodes that may meet a replaced edge, and one for the others."""
    if (replaced := call.replaced.get(ask.edge_type)) is None:
        return [ask]
    targets, positions, count = ask.targets, ask.positions, len(ask.targets.ids)
    if positions is None:
        positions = torch.arange(count - targets.counts[-1], count, device=targets.ids.device)
    keys = _target_keys(
        targets.ids.index_select(0, positions), _times(targets, positions, call, replaced)
    )
    exposed = replaced.marks.index_select(0, _mark_of(keys, len(replaced.marks)))
    chosen, spares = positions.masked_select(exposed), _spares(call.plan, ask.fanout, replaced)
    waiting = torch.ones_like(chosen, dtype=torch.bool) if len(spares) > 1 else None
    exposed_ask = ask._replace(positions=chosen, kept=ask.fanout, waiting=waiting)
    tries = [
        exposed_ask._replace(fanout=min(ask.fanout + n, MAX_IDS), last=n == spares[-1])
        for n in spares
    ]
    return [*tries, ask._replace(positions=positions.masked_select(~exposed))]


def choose_visible(
    csc: Csc, ask: Ask, call: SampleCall, rows: torch.Tensor, centres: torch.Tensor
) -> _Choice:
    """Chooses among an ask's visible picks.

    `rows` has each pick's source and `columns_of` the call, and `centres` its node's position.
    """
    visible = _visible(rows, centres, ask.targets, call, call.replaced[ask.edge_type])
    rereads_weights = call.rereads and call.plan.weighted and csc.weights is not None
    choose = _choose_by_weight if rereads_weights else _choose_among_picks
    return choose(csc, ask, call, rows, centres, visible)


def _choose_by_weight(
    csc: Csc,
    ask: Ask,
    call: SampleCall,
    rows: torch.Tensor,
    centres: torch.Tensor,
    visible: torch.Tensor,
) -> _Choice:
    """Among all of a node's edges, of which the hidden ones weigh nothing."""
    plan, (positions, fanout) = call.plan, _asked(ask)
    weights = rows[:, 1 + plan.edge_ids].int().view(torch.float32) * visible
    columns = rows[:, 0].contiguous(), rows[:, int(plan.edge_ids)].contiguous(), weights
    sources, edge_ids, chances = (Rows.of(csc.runtime, column).view for column in columns)
    relation = Relation(None, sources, edge_ids, chances)
    frontier = ask.frontier(relation).within(torch.stack(_ranges(centres, positions), 1))
    state = _other_numbers(call) if plan.replace else call.state  # a race must be the same race
    frontier.choosing(ask.edge_type, fanout, state, plan.replace, True)
    return frontier, ask.size * fanout if plan.replace else len(rows), None


def _choose_among_picks(
    csc: Csc,
    ask: Ask,
    call: SampleCall,
    rows: torch.Tensor,
    centres: torch.Tensor,
    visible: torch.Tensor,
) -> _Choice:
    """Evenly, or the latest."""
    plan, (positions, fanout) = call.plan, _asked(ask)
    weighted = plan.weighted and csc.weights is not None
    left, short = visible.nonzero()[:, 0], None
    starts, ends = _ranges(centres.index_select(0, left), positions)
    may_be_short = ask.waiting is not None or len(rows) - len(left) > ask.fanout - fanout
    if ask.last and ask.fanout > 0 and may_be_short:
        first_drawn, end_drawn = _ranges(centres, positions)
        is_short = (ends - starts < fanout) & (end_drawn - first_drawn == ask.fanout)
        if ask.waiting is not None:  # nor can it tell which of too many weighted picks came first
            is_short = ask.waiting & (is_short | (ends - starts > fanout) & weighted)
        short, starts = positions.masked_select(is_short), ends.where(is_short, starts)
    if ask.waiting is not None:
        served = ask.waiting & ((ends - starts >= fanout) | ask.last)
        ask.waiting.logical_xor_(served)
        starts = starts.where(served, ends)
    if csc.times is not None and plan.temporal == "last" and fanout >= 0:
        starts = starts.maximum(ends - fanout)
    answers = Relation.of_answers(rows[:, : 1 + plan.edge_ids].index_select(0, left))
    frontier = ask.frontier(answers).within(torch.stack([starts, ends], 1))
    replace = plan.replace and call.rereads
    most = ask.size * fanout if replace else len(left)
    return frontier.choosing(ask.edge_type, fanout, _other_numbers(call), replace), most, short


def _asked(ask: Ask) -> tuple[torch.Tensor, int]:
    assert ask.positions is not None
    assert ask.kept is not None
    return ask.positions, ask.kept


def _other_numbers(call: SampleCall) -> RandomState:
    """For a choice within an earlier choice."""
    return RandomState(call.state.seed ^ 1, call.state.subsequence)


def drop_hidden(
    edges: SampledEdges, sources: torch.Tensor, targets: torch.Tensor, hidden: torch.Tensor | None
) -> SampledEdges:
    """For edges that no hop drew. `sources` and `targets` are the batch's nodes of their types."""
    if hidden is None or hidden.shape[1] == 0:
        return edges
    keys, hidden_keys = torch.zeros_like(edges.ends[0]), torch.zeros_like(hidden[0])
    for nodes, ends, hidden_ends in zip((sources, targets), edges.ends, hidden, strict=True):
        known, places = hidden_ends.unique(return_inverse=True)
        keys = keys * (len(known) + 1) + _places(nodes, known)[ends]
        hidden_keys = hidden_keys * (len(known) + 1) + places
    kept = torch.isin(keys, hidden_keys, invert=True).nonzero()[:, 0]
    return SampledEdges(
        edges.ends[:, kept], None if edges.ids is None else edges.ids[kept], [len(kept)]
    )


def _visible(
    rows: torch.Tensor,
    centres: torch.Tensor,
    targets: SampledNodes,
    call: SampleCall,
    replaced: Replaced,
) -> torch.Tensor:
    times = _times(targets, centres, call, replaced)
    keys = _edge_keys(_target_keys(targets.ids.index_select(0, centres), times), rows[:, 0])
    visible = _places(keys, replaced.keys) == len(replaced.keys)
    return visible if times is None else visible | (rows[:, -1] != times)


def _ranges(centres: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the picks of each position begin and end."""
    ends = torch.searchsorted(centres, positions, right=True)
    return torch.cat([ends.new_zeros(1), ends[:-1]]), ends


def _replaced(runtime: Runtime, rows: torch.Tensor) -> Replaced:
    timed = len(rows) == 3
    targets = _target_keys(rows[1], rows[2] if timed else None)
    keys = torch.from_numpy(np.sort(_edge_keys(targets, rows[0]).numpy()))
    marks = targets.new_zeros(64 << len(targets).bit_length(), dtype=torch.bool)
    marks[_mark_of(targets, len(marks))] = True
    most = np.unique(targets.numpy(), return_counts=True)[1].max(initial=0)
    return Replaced(runtime.upload(keys), runtime.upload(marks), int(most), timed)


def _spares(plan: SamplePlan, fanout: int, replaced: Replaced) -> list[int]:
    """For each try. The graph may repeat a hidden edge, so the batch's own count is no bound."""
    if fanout <= 0:
        return [0]
    if plan.replace:  # enough where every other draw finds a hidden edge
        return [2 * fanout + 2 * _SPARE]
    most = replaced.most_into_a_node
    if plan.weighted:
        return [*range(min(most, _SPARE) + 1), 2 * _SPARE]
    return [max(most, _SPARE) if plan.temporal == "last" else _SPARE]


def _times(
    nodes: SampledNodes, positions: torch.Tensor, call: SampleCall, replaced: Replaced
) -> torch.Tensor | None:
    if not replaced.timed or nodes.groups is None or call.times is None:
        return None
    return call.times.index_select(0, nodes.groups.index_select(0, positions))


def _target_keys(targets: torch.Tensor, times: torch.Tensor | None) -> torch.Tensor:
    """Keys are hashes of 64 bits. Two that collide could only hide one edge too many."""
    return (targets if times is None else targets * _SPREAD + times) * _SPREAD


def _edge_keys(target_keys: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    return target_keys + sources


def _mark_of(target_keys: torch.Tensor, marks: int) -> torch.Tensor:
    """By their top bits. `marks` is a power of two."""
    return (target_keys >> (65 - marks.bit_length())) & (marks - 1)


def _by_target(edges: torch.Tensor) -> torch.Tensor:
    """2 x E, in the order that the core searches: by target, and then by source."""
    sources, targets = edges.numpy()
    span = int(sources.max(initial=0)) + 1
    if span * (int(targets.max(initial=0)) + 1) >= 2**63:
        return edges[:, np.lexsort((sources, targets))].contiguous()
    # One sort of packed values is many times faster, and each rank sorts the whole global batch.
    targets, sources = np.divmod(np.sort(targets * span + sources), span)
    return torch.from_numpy(np.stack([sources, targets]))


def _places(values: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Of each value in `known`, which is sorted, or else its length."""
    if len(known) == 0:
        return torch.zeros_like(values)
    found = torch.searchsorted(known, values).clamp_(max=len(known) - 1)
    return found.masked_fill_(known.index_select(0, found) != values, len(known))
