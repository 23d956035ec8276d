"""Sampling one rank's part of a global batch just as the unsplit batch would have it.

A node's neighbours depend on its id and its fanout. Its fanout is that of the first hop to reach
it, and another rank's seeds may reach it sooner than this rank's do.
"""

import itertools
from collections.abc import Sequence

import torch

from wholestore.sampling.engine import Engine
from wholestore.sampling.engine_types import Ask, SampleCall, SampledNodes, Subgraph
from wholestore.sampling.native_steps import append_new


def sample_part(
    engine: Engine,
    seeds: Sequence[SampledNodes],
    everyones: Sequence[SampledNodes],
    call: SampleCall,
) -> Subgraph:
    """The subgraph of `seeds`, which are among `everyones`. The hops' fanouts are not all equal."""
    fanouts, (node_sets, edge_sets) = call.plan.fanouts, engine.topology
    # The last hop with other fanouts than the final one bounds how far the whole batch matters.
    depth = max(hop for hop, its in enumerate(fanouts) if its != fanouts[-1])
    inner_plan = call.plan._replace(fanouts=fanouts[:depth], edge_ids=False)
    inner = engine.sample(everyones, call._replace(plan=inner_plan)).nodes

    def by_depth(
        hop: int, own: SampledNodes, whole: SampledNodes, bound: int
    ) -> list[torch.Tensor]:
        """The positions of the frontier's nodes, for each hop that may reach them first."""
        first = len(own.ids) - own.counts[-1]
        _, places = append_new(engine.runtime, whole.ids, own.ids[first:], bound)
        ends = places.new_tensor(list(itertools.accumulate(whole.counts))[:hop])
        depths = torch.bucketize(places, ends, right=True)
        return [(depths == d).nonzero()[:, 0] + first for d in range(min(hop, depth + 1) + 1)]

    def asks(hop: int, nodes: list[SampledNodes]) -> list[Ask]:
        chosen = [
            by_depth(hop, own, whole, node_set.size)
            for own, whole, node_set in zip(nodes, inner, node_sets, strict=True)
        ]
        return [
            Ask(kind, fanouts[reached][kind], nodes[edge_set.target], positions)
            for kind, edge_set in enumerate(edge_sets)
            for reached, positions in enumerate(chosen[edge_set.target])
        ]

    return engine.sample_by_hop(seeds, call, asks)._replace(by_target=False)
