"""The subgraphs that hold other edges than those drawn."""

import torch

from wholestore.graph.topology import Topology
from wholestore.sampling.engine import Engine
from wholestore.sampling.engine_types import SampleCall, SampledEdges, SampledNodes, Sets, Subgraph
from wholestore.sampling.exclusion import drop_hidden


def induced(engine: Engine, drawn: Subgraph, call: SampleCall) -> Subgraph:
    """All edges among the nodes, within each group. A repeated seed's first place is the source."""
    node_sets, edge_sets = engine.topology
    ordered = [_sorted(n, s.size) for n, s in zip(drawn.nodes, node_sets, strict=True)]
    edges = []
    for kind, (_, source, target, _) in enumerate(edge_sets):
        (members, sources), (centres, targets) = ordered[source], ordered[target]
        if not call.plan.disjoint:  # of equal members, the core finds the last
            sources = sources[torch.searchsorted(members.ids, members.ids)]
        found = engine.induce(kind, members, centres, call.groups)
        ends = torch.stack([sources[found.members], targets[found.centres]])
        edges.append(
            SampledEdges(ends, found.ids if call.plan.edge_ids else None, [len(found.ids)])
        )
    return Subgraph(drawn.nodes, _visible(engine.topology, drawn.nodes, edges, call), False)


def bidirectional(topology: Topology, drawn: Subgraph, call: SampleCall) -> Subgraph:
    """Adds each edge's reverse to the reverse type, merges repeats, and sorts by target."""
    parts = [[edges] for edges in drawn.edges]
    for kind, edges in enumerate(drawn.edges):
        if (reverse := topology.reverse_of(kind)) is not None:
            ids = edges.ids if reverse == kind else None  # an id names no edge of another type
            parts[reverse].append(SampledEdges(edges.ends.flip(0), ids, edges.counts))
    merged = [
        _merge(its_parts, len(drawn.nodes[edge_set.source].ids))
        for its_parts, edge_set in zip(parts, topology.edges, strict=True)
    ]
    return Subgraph(drawn.nodes, _visible(topology, drawn.nodes, merged, call))


def _sorted(nodes: SampledNodes, span: int) -> tuple[Sets, torch.Tensor]:
    """By group and then by id, and where each was."""
    groups = torch.zeros_like(nodes.ids) if nodes.groups is None else nodes.groups
    order = (groups * span + nodes.ids).argsort(stable=True)
    return Sets(nodes.ids[order], groups[order]), order


def _merge(parts: list[SampledEdges], sources: int) -> SampledEdges:
    ends = torch.cat([part.ends for part in parts], 1)
    keys, order = (ends[1] * sources + ends[0]).sort(stable=True)
    firsts = order[keys.diff(prepend=keys[:1] - 1).nonzero()[:, 0]]
    ids = [part.ids for part in parts if part.ids is not None]
    kept = torch.cat(ids)[firsts] if len(ids) == len(parts) else None
    return SampledEdges(ends[:, firsts], kept, [len(firsts)])


def _visible(
    topology: Topology, nodes: list[SampledNodes], edges: list[SampledEdges], call: SampleCall
) -> list[SampledEdges]:
    return [
        drop_hidden(edges[kind], nodes[source].ids, nodes[target].ids, call.hidden.get(kind))
        for kind, (_, source, target, _) in enumerate(topology.edges)
    ]
