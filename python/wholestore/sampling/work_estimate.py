"""Estimating what each seed will cost, from a few probes into its neighbourhood."""

import torch

from wholestore.graph.topology import Topology
from wholestore.sampling.engine_types import RandomState, SamplePlan
from wholestore.sampling.native_steps import Choice, pick_in

_FIRST_PROBES, _LATER_PROBES = 4, 1
_MOST = 2**28  # keeps products and sums within 64 bits


def estimate_work(
    topology: Topology,
    plan: SamplePlan,
    node_type: int,
    nodes: torch.Tensor,
    state: RandomState,
    hop: int = 0,
) -> torch.Tensor:
    """About the size of each node's sampled tree, in integers that all backends give alike.

    Collective if the graph is. Times are left out, and so are induced edges: they hang on a few
    hubs, which the probes meet too rarely to count them well.
    """
    sizes = torch.ones_like(nodes)
    for kind, fanout in enumerate(plan.fanouts[hop] if hop < len(plan.fanouts) else ()):
        _, source, target, csc = topology.edges[kind]
        if target != node_type or fanout == 0:
            continue
        ranges = csc.ranges(nodes)
        taken = (ranges[:, 1] - ranges[:, 0]).clamp_(max=_MOST)
        if (fanout := min(fanout, _MOST)) > 0:
            taken = (taken > 0) * fanout if plan.replace else taken.clamp(max=fanout)
        if hop + 1 < len(plan.fanouts):
            choice = Choice(_LATER_PROBES if hop else _FIRST_PROBES, False, state)
            with csc.job.vote_if("sample", csc.offsets.collective):
                offsets, places, centres = pick_in(csc.runtime, nodes, ranges, choice)
            probed = csc.sources.gather(places, dtype=torch.int64)
            below = estimate_work(topology, plan, source, probed, state, hop + 1)
            sums = torch.zeros_like(nodes).index_add_(0, centres, below)
            taken = taken * sums // offsets.diff().clamp_(min=1)
        sizes.add_(taken).clamp_(max=_MOST)
    return sizes
