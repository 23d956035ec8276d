"""The engine for a graph that this rank reads directly."""

from collections.abc import Sequence
from types import TracebackType

import torch

from wholestore.bindings import sampling as native
from wholestore.errors import Explaining
from wholestore.sampling.engine import Engine, choosing, most_edges
from wholestore.sampling.engine_types import Ask, Induced, SampleCall, SampledNodes, Sets, Subgraph
from wholestore.sampling.native_steps import edges_within


class MappedEngine(Engine):
    """All hops and edge types are one native call, unless hidden edges are to be replaced."""

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            Explaining(self._operation).__exit__(kind, error, traceback)

    def sample(self, seeds: Sequence[SampledNodes], call: SampleCall) -> Subgraph:
        if call.replaced:
            return super().sample(seeds, call)
        relations, fanouts = [tables.whole() for tables in self._tables], call.plan.fanouts
        job = self._buffers.job(seeds, call)
        job.add_hops(
            fanouts, lambda kind, n: choosing(native.Frontier(relations[kind]), kind, n, call)
        )
        return self._buffers.extend(self.runtime, job, seeds, len(fanouts), call.plan)

    def induce(self, edge_type: int, members: Sets, centres: Sets, set_count: int) -> Induced:
        csc = self.topology.edges[edge_type].csc
        ranges = csc.offsets.gather(torch.stack([centres.ids, centres.ids + 1], 1))
        view = csc.stored("sources").shards.mapped.view
        places, sources, targets = edges_within(
            self.runtime, members, centres.sets, set_count, ranges, view
        )
        return Induced(sources, targets, csc.edge_ids.gather(places, dtype=torch.int64))

    def anyone(self, wants: bool) -> bool:
        return wants

    def _frontiers(
        self, nodes: Sequence[SampledNodes], asks: Sequence[Ask], call: SampleCall
    ) -> list[tuple[native.Frontier, int]]:
        return [self._of_ask(nodes, ask, call) for ask in asks]

    def _of_ask(
        self, nodes: Sequence[SampledNodes], ask: Ask, call: SampleCall
    ) -> tuple[native.Frontier, int]:
        def frontier(times_as_ids: bool) -> native.Frontier:
            relation = self._tables[ask.edge_type].whole(times_as_ids)
            return choosing(self._frontier(relation, nodes, ask), *ask[:2], call)

        if ask.kept is None:
            return frontier(False), most_edges(self._count(nodes, ask), ask.fanout)
        _, rows, centres = self._draw(
            frontier, ask.fanout, call.plan.edge_ids, call.replaced[ask.edge_type].timed
        )
        return self._replacing(nodes, ask, call, rows, centres.long())
