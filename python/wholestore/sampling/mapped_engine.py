"""The engine for a graph that this rank reads directly."""

from collections.abc import Sequence
from types import TracebackType

import torch

from wholestore.bindings import sampling as native
from wholestore.errors import Explaining
from wholestore.sampling.engine import Engine, choosing, columns_of, most_edges
from wholestore.sampling.engine_types import Ask, Induced, SampleCall, SampledNodes, Sets, Subgraph
from wholestore.sampling.native_steps import edges_within


class MappedEngine(Engine):
    """All hops and edge types are one native call, unless hidden edges are to be replaced."""

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            Explaining("sample").__exit__(kind, error, traceback)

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

    def _rereads_now(self) -> bool:
        return bool(self._short)

    def _frontiers(
        self, asks: Sequence[Ask], call: SampleCall
    ) -> list[tuple[native.Frontier, int]]:
        return [self._of_ask(ask, call) for ask in asks]

    def _of_ask(self, ask: Ask, call: SampleCall) -> tuple[native.Frontier, int]:
        def frontier(column: str) -> native.Frontier:
            relation = self._tables[ask.edge_type].whole(column)
            return choosing(ask.frontier(relation), ask.edge_type, ask.fanout, call)

        if ask.kept is None:
            return frontier("edge_ids"), most_edges(ask.size, ask.fanout)
        columns = columns_of(call, call.replaced[ask.edge_type].timed)
        _, rows, centres = self._draw(frontier, ask.fanout, columns)
        return self._replacing(ask, call, rows, centres.long())
