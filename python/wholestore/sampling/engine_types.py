"""What goes into a sampler engine, and what comes out. Lists are in the graph's order of types."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from wholestore.bindings.sampling import Frontier, Relation


class RandomState(NamedTuple):
    """RAFT's RngState. A node's neighbours depend on this, their type and its id alone."""

    seed: int
    subsequence: int


class SamplePlan(NamedTuple):
    fanouts: tuple[tuple[int, ...], ...]  # by hop, and then by edge type
    replace: bool = False
    weighted: bool = False
    edge_ids: bool = False
    disjoint: bool = False
    temporal: str | None = None
    subgraph_type: str = "directional"
    window: int | None = None


class Replaced(NamedTuple):
    """Hidden edges of one type, whose places others take."""

    keys: torch.Tensor  # of the edges, sorted
    marks: torch.Tensor  # true for their targets, and for a few other nodes
    most_into_a_node: int
    timed: bool


class SampleCall(NamedTuple):
    """All that one sample depends on, but for its seeds."""

    plan: SamplePlan
    state: RandomState
    groups: int = 1  # each of which has a subgraph of its own
    times: torch.Tensor | None = None  # of each group
    hidden: Mapping[int, torch.Tensor] = {}  # by edge type, from `exclusion.hiding`
    replaced: Mapping[int, Replaced] = {}  # likewise
    rereads: bool = False  # whether the asks are of nodes that replaced edges have left short


class SampledNodes(NamedTuple):
    """A batch's nodes of one type: the seeds, and then those of each hop."""

    ids: torch.Tensor
    groups: torch.Tensor | None
    counts: list[int]


class SampledEdges(NamedTuple):
    """A batch's edges of one type."""

    ends: torch.Tensor  # 2 x E positions: the neighbours, then the nodes that drew them
    ids: torch.Tensor | None
    counts: list[int]


class Subgraph(NamedTuple):
    nodes: list[SampledNodes]
    edges: list[SampledEdges]
    by_target: bool = True  # whether the edges lie in order of their targets' positions


class Ask(NamedTuple):
    """One draw of a hop, for the `targets` that the hop before found, or those at `positions`."""

    edge_type: int
    fanout: int
    targets: SampledNodes
    positions: torch.Tensor | None = None
    kept: int | None = None  # if set, replaced edges are dropped, and the rest cut to this fanout
    # If set, it is one of several tries for the same positions. They share this mask of the nodes
    # that no try has served, and a try but the last serves only those that it leaves enough edges.
    waiting: torch.Tensor | None = None
    last: bool = True

    @property
    def size(self) -> int:
        return self.targets.counts[-1] if self.positions is None else self.positions.shape[0]

    def frontier(self, relation: Relation | None) -> Frontier:
        ids, groups, counts = self.targets
        return Frontier(relation).over(ids, groups, sum(counts) - counts[-1], self.positions)


class Sets(NamedTuple):
    """Nodes, each with the number of its set. Both are int64."""

    ids: torch.Tensor
    sets: torch.Tensor


class Induced(NamedTuple):
    """Edges as positions among some members and centres, in order of centre."""

    members: torch.Tensor
    centres: torch.Tensor
    ids: torch.Tensor
