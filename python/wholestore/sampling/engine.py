"""The seam between samplers and the memory of a graph."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Self

import torch

from wholestore.bindings import sampling as native
from wholestore.checks import MAX_IDS
from wholestore.graph.csc import EdgeTables
from wholestore.graph.topology import Topology
from wholestore.sampling.buffers import BatchBuffers, check_seeds
from wholestore.sampling.engine_types import (
    Ask,
    Induced,
    RandomState,
    SampleCall,
    SampledEdges,
    SampledNodes,
    Sets,
    Subgraph,
)
from wholestore.sampling.exclusion import split_ask, visible_picks
from wholestore.sampling.native_steps import draw


class Engine(ABC):
    """Seeds and a plan in, named columns out. All tensors are int64, on the rank's device.

    An engine serves one `with` block. On a collective graph, every rank makes the same calls in
    it and no other collective, and whatever the block raises on one rank it raises on all.
    """

    def __init__(
        self,
        topology: Topology,
        tables: Sequence[EdgeTables],
        buffers: BatchBuffers,
        operation: str,
    ) -> None:
        self.topology, self.runtime = topology, tables[0].offsets.runtime
        self._tables, self._buffers, self._operation = tables, buffers, operation

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

    def sample(self, seeds: Sequence[SampledNodes], call: SampleCall) -> Subgraph:
        """All hops of the plan. A seed that is out of range raises."""
        check_seeds(self.topology, seeds)
        fanouts = call.plan.fanouts
        return self.sample_by_hop(
            seeds, call, lambda hop, _: list(itertools.starmap(Ask, enumerate(fanouts[hop])))
        )

    @abstractmethod
    def induce(self, edge_type: int, members: Sets, centres: Sets, set_count: int) -> Induced:
        """The edges into each centre from the members of its set, which are sorted by id."""

    @abstractmethod
    def anyone(self, wants: bool) -> bool:
        """Whether any rank that takes part wants to go on."""

    @abstractmethod
    def _frontiers(
        self, nodes: Sequence[SampledNodes], asks: Sequence[Ask], call: SampleCall
    ) -> list[tuple[native.Frontier, int]]:
        """For each ask, what this rank draws from, and the most edges that it can give."""

    def sample_by_hop(
        self,
        seeds: Sequence[SampledNodes],
        call: SampleCall,
        asks: Callable[[int, list[SampledNodes]], list[Ask]],
    ) -> Subgraph:
        """As `sample`, with the draws that `asks(hop, nodes so far)` gives. The seeds are valid."""
        nodes, hops, buffers = list(seeds), [], self._buffers
        for hop in range(len(call.plan.fanouts)):
            wanted = [
                part
                for ask in asks(hop, nodes)
                if ask.fanout and self._count(nodes, ask)
                for part in split_ask(ask, self._targets(nodes, ask), call)
                if self._count(nodes, part)
            ]
            job = buffers.job(nodes, call)
            for ask, found in zip(wanted, self._frontiers(nodes, wanted, call), strict=True):
                job.add_step(0, ask.edge_type, *found)
            nodes, edges, _ = buffers.extend(self.runtime, job, nodes, 1, call.plan)
            hops.append(edges)
        if not hops:
            return buffers.extend(self.runtime, buffers.job(nodes, call), nodes, 0, call.plan)
        return Subgraph(
            nodes, [_join(parts) for parts in zip(*hops, strict=True)], not call.replaced
        )

    def one_hop(
        self, edge_type: int, nodes: torch.Tensor, fanout: int, call: SampleCall
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Offsets, neighbours, centres and edge ids for valid nodes, without relabelling."""
        groups = None if call.times is None else torch.arange(len(nodes), device=nodes.device)
        lists = [SampledNodes(nodes, groups, [len(nodes)])] * len(self.topology.nodes)
        ((frontier, _),) = self._frontiers(lists, [Ask(edge_type, fanout)], call)
        offsets, rows, centres = draw(self.runtime, frontier, fanout, 1 + call.plan.edge_ids)
        ids = rows[:, 1].contiguous() if call.plan.edge_ids else None
        return offsets, rows[:, 0].contiguous(), centres.long(), ids

    def _draw(
        self, frontier: Callable[[bool], native.Frontier], fanout: int, ids: bool, times: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """As `draw`. A row has the source, then the id and the time if they are wanted.

        `frontier(times_as_ids)` is what to draw from. The core gives only two columns, but it picks
        the same edges each time.
        """
        offsets, rows, items = draw(
            self.runtime, frontier(times and not ids), fanout, 1 + (ids or times)
        )
        if ids and times:
            rows = torch.cat([rows, draw(self.runtime, frontier(True), fanout, 2)[1][:, 1:]], 1)
        return offsets, rows, items

    def _replacing(
        self,
        nodes: Sequence[SampledNodes],
        ask: Ask,
        call: SampleCall,
        rows: torch.Tensor,
        centres: torch.Tensor,
    ) -> tuple[native.Frontier, int]:
        """One of `_frontiers`, from the ask's picks as `_draw` gives them, and who drew each."""
        assert ask.positions is not None
        assert ask.kept is not None
        replaced, fanout = call.replaced[ask.edge_type], ask.kept
        left = visible_picks(rows, centres, self._targets(nodes, ask), call, replaced)
        ends = torch.searchsorted(centres.index_select(0, left), ask.positions, right=True)
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        if ask.waiting is not None:
            served = ask.waiting & ((ends - starts >= fanout) | ask.last)
            ask.waiting.logical_xor_(served)
            starts = starts.where(served, ends)
        timed = self.topology.edges[ask.edge_type].csc.times is not None
        if timed and call.plan.temporal == "last" and fanout >= 0:
            starts = starts.maximum(ends - fanout)
        answers = native.Relation.of_answers(
            rows[:, : 1 + call.plan.edge_ids].index_select(0, left)
        )
        frontier = self._frontier(answers, nodes, ask).within(torch.stack([starts, ends], 1))
        # A uniform choice within a uniform choice is uniform, if its random numbers are others.
        state = RandomState(call.state.seed ^ 1, call.state.subsequence)
        return frontier.choosing(ask.edge_type, fanout, state), len(left)

    def _targets(self, nodes: Sequence[SampledNodes], ask: Ask) -> SampledNodes:
        return nodes[self.topology.edges[ask.edge_type].target]

    def _count(self, nodes: Sequence[SampledNodes], ask: Ask) -> int:
        if ask.positions is not None:
            return len(ask.positions)
        return self._targets(nodes, ask).counts[-1]

    def _frontier(
        self, relation: native.Relation | None, nodes: Sequence[SampledNodes], ask: Ask
    ) -> native.Frontier:
        ids, groups, counts = self._targets(nodes, ask)
        return native.Frontier(relation).over(ids, groups, sum(counts) - counts[-1], ask.positions)


def choosing(
    frontier: native.Frontier, edge_type: int, fanout: int, call: SampleCall
) -> native.Frontier:
    plan = call.plan
    latest = plan.temporal == "last"
    return frontier.choosing(
        edge_type, fanout, call.state, plan.replace, plan.weighted, call.times, latest
    )


def most_edges(nodes: int, fanout: int) -> int:
    return nodes * fanout if fanout >= 0 else MAX_IDS


def _join(hops: Sequence[SampledEdges]) -> SampledEdges:
    if len(hops) == 1:
        return hops[0]
    ids = [hop.ids for hop in hops if hop.ids is not None]
    ends = torch.cat([hop.ends for hop in hops], 1)
    return SampledEdges(ends, torch.cat(ids) if ids else None, [hop.counts[0] for hop in hops])
