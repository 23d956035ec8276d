"""The seam between samplers and the memory of a graph."""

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
    SampleCall,
    SampledEdges,
    SampledNodes,
    Sets,
    Subgraph,
)
from wholestore.sampling.exclusion import choose_visible, split_ask
from wholestore.sampling.native_steps import draw


class Engine(ABC):
    """Seeds and a plan in, a subgraph out. All tensors are int64, on the rank's device.

    An engine serves one `with` block. On a collective graph, every rank makes the same calls in
    it and no other collective, and whatever the block raises on one rank it raises on all.

    Replaced edges seldom leave a node short, so only a `thorough` engine spends a vote in each hop
    on asking. Another tells by `came_short`, after its block, that a thorough one must repeat it.
    """

    came_short = False

    def __init__(
        self,
        topology: Topology,
        tables: Sequence[EdgeTables],
        buffers: BatchBuffers,
        thorough: bool,
    ) -> None:
        self.topology, self.runtime = topology, tables[0].offsets.runtime
        self._tables, self._buffers, self._thorough = tables, buffers, thorough
        self._short: list[Ask] = []

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

    def sample(self, seeds: Sequence[SampledNodes], call: SampleCall) -> Subgraph:
        """All hops of the plan. A seed that is out of range raises."""
        check_seeds(self.topology, seeds)
        fanouts, edge_sets = call.plan.fanouts, self.topology.edges

        def asks(hop: int, nodes: list[SampledNodes]) -> list[Ask]:
            return [Ask(k, n, nodes[edge_sets[k].target]) for k, n in enumerate(fanouts[hop])]

        return self.sample_by_hop(seeds, call, asks)

    @abstractmethod
    def induce(self, edge_type: int, members: Sets, centres: Sets, set_count: int) -> Induced:
        """The edges into each centre from the members of its set, which are sorted by id."""

    @abstractmethod
    def anyone(self, wants: bool) -> bool:
        """Whether any rank that takes part wants to go on."""

    @abstractmethod
    def _rereads_now(self) -> bool:
        """After a hop's draws, whether to serve the nodes that came short on any rank."""

    @abstractmethod
    def _frontiers(
        self, asks: Sequence[Ask], call: SampleCall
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
            wanted = [ask for ask in asks(hop, nodes) if ask.fanout and ask.size]
            if call.replaced:
                wanted = [part for ask in wanted for part in split_ask(ask, call) if part.size]
            found = self._frontiers(wanted, call)
            if call.replaced and self._rereads_now():
                short, self._short = self._short, []
                wanted += short
                found += self._frontiers(short, call._replace(rereads=True))
            job = buffers.job(nodes, call)
            for ask, (frontier, most) in zip(wanted, found, strict=True):
                job.add_step(0, ask.edge_type, frontier, most)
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
        ask = Ask(edge_type, fanout, SampledNodes(nodes, groups, [len(nodes)]))
        ((frontier, _),) = self._frontiers([ask], call)
        offsets, rows, centres = draw(self.runtime, frontier, fanout, 1 + call.plan.edge_ids)
        ids = rows[:, 1].contiguous() if call.plan.edge_ids else None
        return offsets, rows[:, 0].contiguous(), centres.long(), ids

    def _draw(
        self,
        frontier: Callable[[str], native.Frontier],
        fanout: int,
        columns: Sequence[str],
        bare: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """As `draw`, from `frontier(column)`. A row has the source, and then those columns.

        The core gives only one of them at a time, but it picks the same edges each time.
        """
        runtime, (first, *others) = self.runtime, columns or ["edge_ids"]
        offsets, rows, items = draw(runtime, frontier(first), fanout, 1 + bool(columns), bare)
        for column in others:
            rows = torch.cat([rows, draw(runtime, frontier(column), fanout, 2, bare)[1][:, 1:]], 1)
        return offsets, rows, items

    def _replacing(
        self, ask: Ask, call: SampleCall, rows: torch.Tensor, centres: torch.Tensor
    ) -> tuple[native.Frontier, int]:
        """One of `_frontiers`, from the ask's picks as `_draw` gives them, and who drew each."""
        csc = self.topology.edges[ask.edge_type].csc
        frontier, most, short = choose_visible(csc, ask, call, rows, centres)
        if short is not None and len(short):
            self._short.append(Ask(ask.edge_type, -1, ask.targets, short, ask.kept))
        return frontier, most


def choosing(
    frontier: native.Frontier, edge_type: int, fanout: int, call: SampleCall
) -> native.Frontier:
    plan = call.plan
    weighted, latest = plan.weighted and not call.rereads, plan.temporal == "last"
    return frontier.choosing(
        edge_type, fanout, call.state, plan.replace, weighted, call.times, latest
    )


def columns_of(call: SampleCall, timed: bool) -> list[str]:
    """What a pick's row needs after its source."""
    ids, weights = call.plan.edge_ids, call.rereads and call.plan.weighted
    return ["edge_ids"] * ids + ["weights"] * weights + ["times"] * timed


def most_edges(nodes: int, fanout: int) -> int:
    return nodes * fanout if fanout >= 0 else MAX_IDS


def _join(hops: Sequence[SampledEdges]) -> SampledEdges:
    if len(hops) == 1:
        return hops[0]
    ids = [hop.ids for hop in hops if hop.ids is not None]
    ends = torch.cat([hop.ends for hop in hops], 1)
    return SampledEdges(ends, torch.cat(ids) if ids else None, [hop.counts[0] for hop in hops])
