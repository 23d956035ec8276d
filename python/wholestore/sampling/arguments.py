"""Checks of what users pass to samplers and loaders."""

import warnings
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any

import torch

from wholestore.checks import MAX_IDS, one_of, seed_bits, whole_number
from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.edge_list import check_vector
from wholestore.graph.topology import Topology
from wholestore.graph.walks import draw_seed
from wholestore.sampling.engine_types import SamplePlan
from wholestore.table.front.arguments import ArrayLike, check_ids

Fanouts = Iterable[int] | Mapping[tuple[str, str, str], Iterable[int]]


def check_fanout(fanout: int) -> int:
    return whole_number("a fanout", fanout, -1, MAX_IDS)


def check_fanouts(topology: Topology, fanouts: Fanouts) -> tuple[tuple[int, ...], ...]:
    """By hop, and then by edge type."""
    if not isinstance(fanouts, Mapping):
        return tuple((fanout,) * len(topology.edges) for fanout in _fanout_list(fanouts))
    given = {topology.edge_type(name): _fanout_list(its) for name, its in fanouts.items()}
    if missing := [s.name for kind, s in enumerate(topology.edges) if kind not in given]:
        raise InvalidValueError(
            f"fanouts lacks the edge types {missing}; give zeros to skip a type"
        )
    if len(lengths := {len(its) for its in given.values()}) > 1:
        raise InvalidValueError(f"each edge type needs as many fanouts, not {sorted(lengths)}")
    return tuple(zip(*(given[kind] for kind in sorted(given)), strict=True))


def check_temporal(topology: Topology, temporal: str | EllipsisType | None) -> str | None:
    """`...` stands for an argument that was left out."""
    if temporal is not ...:
        return temporal
    if topology.timed:
        raise InvalidValueError(
            "the graph has times; give a NeighborSampler temporal='uniform' or 'last' to keep each "
            "seed's future out of its sample, or pass temporal=None to ignore the times"
        )
    return None


def check_plan(topology: Topology, plan: SamplePlan) -> SamplePlan:
    one_of("subgraph_type", plan.subgraph_type, ("directional", "bidirectional", "induced"))
    if plan.weighted and all(edges.csc.weights is None for edges in topology.edges):
        raise InvalidValueError("weighted=True needs a graph that was made with weight=")
    if plan.subgraph_type == "bidirectional":
        alone = [s.name for k, s in enumerate(topology.edges) if topology.reverse_of(k) is None]
        if alone:
            warnings.warn(f"{alone} have no reverse type, and so get no reverses", stacklevel=4)
    if plan.window is not None:
        plan = plan._replace(window=whole_number("window", plan.window, 1))
        if plan.temporal is None:
            raise InvalidValueError("window= needs temporal='uniform' or 'last'")
    if plan.temporal is None:
        return plan
    one_of("temporal", plan.temporal, ("uniform", "last"))
    if not topology.timed:
        raise InvalidValueError("temporal= needs a graph made with edge_time= or node_time=")
    if plan.temporal == "last" and (plan.weighted or plan.replace):
        raise InvalidValueError("temporal='last' draws nothing, so takes no weighted or replace")
    if plan.subgraph_type == "induced":
        raise InvalidValueError(
            "an induced subgraph would hold later edges; pass temporal=None if it may"
        )
    _check_reverses_have_times(topology)
    return plan._replace(disjoint=True)


def _check_reverses_have_times(topology: Topology) -> None:
    for kind in filter(topology.has_edge_times, range(len(topology.edges))):
        for reverse in topology.possible_reverses(kind):
            if not topology.has_edge_times(reverse):
                raise InvalidValueError(
                    f"{topology.edges[reverse].name} has no times, but may hold the reverses of "
                    f"{topology.edges[kind].name}, and would show each seed its future; give it "
                    "edge_time too, which is the earliest time for edges that were always known"
                )


def by_type(topology: Topology, seeds: Any) -> dict[int, Any]:
    """Arrays by node type, from a pair (type, array), a dict, or a plain graph's array."""
    is_pair = isinstance(seeds, tuple) and len(seeds) == 2 and isinstance(seeds[0], str)
    if is_pair or isinstance(seeds, Mapping):
        pairs = [seeds] if is_pair else seeds.items()
        return {topology.node_type(kind): array for kind, array in pairs}
    if topology.typed:
        example = topology.nodes[0].name
        raise InvalidTypeError(f"seeds needs a node type, as in ({example!r}, seeds)")
    return {0: seeds}


def check_seed_times(plan: SamplePlan, times: ArrayLike, count: int) -> torch.Tensor:
    """Wherever they lie."""
    if plan.temporal is None:
        raise InvalidValueError("seed_time needs a sampler that was made with temporal=")
    checked = check_ids(times, "seed_time")
    check_vector("seed_time", checked.shape)
    if len(checked) != count:
        raise InvalidValueError(
            f"seed_time must have {count} times, one a seed, not {len(checked)}"
        )
    return checked


def own_times(topology: Topology, node_type: int) -> Any:
    """The table that gives seeds their time where the caller gives none."""
    if (times := topology.nodes[node_type].times) is None:
        raise InvalidValueError("the seeds have no node_time of their own; pass seed_time=")
    return times


def choose_seed(job: Job, operation: str, seed: int | None) -> int:
    """Collective if `seed` is None, which takes one from rank 0's torch generator."""
    if seed is not None:
        return seed_bits(seed)
    with job.vote(operation) as vote:
        vote.signature = "seed=None"
        drawn = draw_seed()
        first = vote.greatest(drawn if job.rank == 0 else 0)
    return first.value[0]


def _fanout_list(fanouts: Iterable[int]) -> list[int]:
    if not isinstance(fanouts, Iterable):
        raise InvalidTypeError(f"fanouts must be a list such as [15, 10], not {fanouts!r}")
    return [check_fanout(fanout) for fanout in fanouts]
