"""Keeping the edges that a batch is to predict out of its sample.

An edge is hidden by its two ends, so a repeated edge goes with its twin, and the core drops those.
An event is hidden by its ends and its time, and only from the subgraphs of that time, since to a
later seed it is history.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from wholestore.device.cpu import Runtime
from wholestore.graph.topology import Topology
from wholestore.sampling.plan import Ask, Call, Edges, Events, Nodes

_SPREAD = 0x2545F4914F6CDD1D  # odd, so that nodes of one time never share a key


def hiding(call: Call, runtime: Runtime, hidden: Mapping[int, torch.Tensor]) -> Call:
    """`hidden` lies on the host. By edge type, it has sources, targets and, for events, times."""
    edges, events = {}, {}
    for kind, rows in hidden.items():
        if len(rows) == 2:
            edges[kind] = runtime.upload(_by_target(rows))
        else:
            keys, counts = _key(rows[1], rows[2]).unique(return_counts=True)
            most = int(counts.max()) if len(counts) else 0
            events[kind] = Events(runtime.upload(rows), runtime.upload(keys), most)
    return call._replace(hidden=edges, events=events)


def asks_around_events(
    topology: Topology, call: Call, hop: int, nodes: Sequence[Nodes]
) -> list[Ask]:
    """A hop's draws. The few nodes that may meet a hidden event draw apart from the others.

    Those draw spare edges. Otherwise the end of an event, which is its latest edge, would always
    have one neighbour fewer than a negative has, and that would give the label away.
    """
    asks, plan = [], call.plan
    for kind, fanout in enumerate(plan.fanouts[hop]):
        if kind not in call.events or fanout == 0:
            asks.append(Ask(kind, fanout))
            continue
        ids, groups, counts = nodes[topology.edges[kind].target]
        assert groups is not None
        assert call.times is not None
        first, events = len(ids) - counts[-1], call.events[kind]
        keys = _key(ids[first:], call.times.index_select(0, groups[first:]))
        exposed = _places(keys, events.keys) < len(events.keys)
        spare = 0 if fanout < 0 or plan.weighted or plan.replace else events.most_into_a_node
        asks += [
            Ask(kind, min(fanout + spare, 2**31 - 1), exposed.nonzero()[:, 0] + first, fanout),
            Ask(kind, fanout, (~exposed).nonzero()[:, 0] + first),
        ]
    return asks


def drop_hidden(
    edges: Edges, sources: torch.Tensor, targets: torch.Tensor, hidden: torch.Tensor | None
) -> Edges:
    """For edges that no hop drew. `sources` and `targets` are the batch's nodes of their types."""
    if hidden is None or hidden.shape[1] == 0:
        return edges
    keys, hidden_keys = torch.zeros_like(edges.ends[0]), torch.zeros_like(hidden[0])
    for nodes, ends, hidden_ends in zip((sources, targets), edges.ends, hidden, strict=True):
        known, places = hidden_ends.unique(return_inverse=True)
        keys = keys * (len(known) + 1) + _places(nodes, known)[ends]
        hidden_keys = hidden_keys * (len(known) + 1) + places
    kept = torch.isin(keys, hidden_keys, invert=True).nonzero()[:, 0]
    return Edges(edges.ends[:, kept], None if edges.ids is None else edges.ids[kept], [len(kept)])


def among(columns: Sequence[torch.Tensor], known: torch.Tensor) -> torch.Tensor:
    """Which of the tuples that `columns` make up is one of those that the rows of `known` do."""
    numbers = torch.zeros_like(torch.cat([columns[0], known[0]]))
    for column, known_column in zip(columns, known, strict=True):
        places = torch.cat([column, known_column]).unique(return_inverse=True)[1]
        numbers = (numbers * len(numbers) + places).unique(return_inverse=True)[1]
    own, theirs = numbers.split([len(columns[0]), known.shape[1]])
    return torch.zeros_like(numbers, dtype=torch.bool).index_fill_(0, theirs, True)[own]


def _by_target(edges: torch.Tensor) -> torch.Tensor:
    """2 x E, in the order that the core searches: by target, and then by source."""
    sources, targets = edges.numpy()
    span = int(sources.max(initial=0)) + 1
    if span * (int(targets.max(initial=0)) + 1) >= 2**63:
        return edges[:, np.lexsort((sources, targets))].contiguous()
    # One sort of packed values is many times faster, and each rank sorts the whole global batch.
    targets, sources = np.divmod(np.sort(targets * span + sources), span)
    return torch.from_numpy(np.stack([sources, targets]))


def _key(nodes: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
    """It may wrap around. Two pairs that share a key only cost a needless check."""
    return nodes * _SPREAD + times


def _places(values: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Of each value in `known`, which is sorted, or else its length."""
    if len(known) == 0:
        return torch.zeros_like(values)
    found = torch.searchsorted(known, values).clamp_(max=len(known) - 1)
    return found.masked_fill_(known[found] != values, len(known))
