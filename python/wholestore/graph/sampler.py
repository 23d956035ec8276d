"""Uniform neighbour sampling over several hops."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from wholestore.bindings.graph import Hop, relabel
from wholestore.checks import MAX_IDS, seed_bits, whole_number
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.batch import Batch
from wholestore.graph.graph import Graph, check_nodes, csc_of
from wholestore.tensor.arguments import ArrayLike, as_ids
from wholestore.tensor.whole_tensor import table_of


class RandomState(NamedTuple):
    """RAFT's RngState. A node's neighbours depend on this and on its id alone."""

    seed: int
    subsequence: int


class _HopEdges(NamedTuple):
    neighbours: torch.Tensor  # positions in the batch
    centres: torch.Tensor
    places: torch.Tensor  # in the graph's edge tables


class NeighborSampler:
    """Samples up to `fanouts[i]` in-neighbours of each node that hop i - 1 found. -1 takes all."""

    def __init__(
        self,
        graph: Graph,
        fanouts: Iterable[int],
        *,
        seed: int = 0,
        replace: bool = False,
        edge_ids: bool = False,
    ) -> None:
        with Explaining("NeighborSampler"):
            self._csc = csc_of(graph)
            if not isinstance(fanouts, Iterable):
                raise InvalidTypeError(f"fanouts must be a list such as [15, 10], not {fanouts!r}")
            self._fanouts = [whole_number("a fanout", fanout, -1, MAX_IDS) for fanout in fanouts]
            self._state = RandomState(seed_bits(seed), 0)
        self._graph, self._replace, self._edge_ids = graph, bool(replace), bool(edge_ids)
        self._job = table_of(self._csc.offsets, "graph").job

    def sample(self, seeds: ArrayLike) -> Batch:
        """A new sample on each call. On a collective graph, every rank calls."""
        batch = self._sample(seeds, self._state)
        self._state = self._state._replace(subsequence=self._state.subsequence + 1)
        return batch

    def _sample(self, seeds: ArrayLike, state: RandomState) -> Batch:
        # All that differs between memory types lies in the tables' gathers.
        with self._step():
            table_of(self._csc.offsets, "graph").access()
            nodes = as_ids(seeds, self._job.runtime, "seeds").to(torch.int64, copy=True)
            if nodes.dim() != 1:
                raise InvalidValueError(f"seeds must have one dimension, not {nodes.dim()}")
            check_nodes("seeds", nodes, self._graph.num_nodes)
        node_counts, hops = [len(nodes)], []
        for fanout in self._fanouts:
            known = len(nodes)
            nodes, edges = self._expand(nodes, known - node_counts[-1], fanout, state)
            node_counts.append(len(nodes) - known)
            hops.append(edges)

        edge_counts = [len(hop.places) for hop in hops]
        with self._step():
            edge_index = self._job.runtime.empty((2, sum(edge_counts)), torch.int64)
            places = self._job.runtime.empty((sum(edge_counts) * self._edge_ids,), torch.int64)
            if hops:
                torch.cat([hop.neighbours for hop in hops], out=edge_index[0])
                torch.cat([hop.centres for hop in hops], out=edge_index[1])
            if hops and self._edge_ids:
                torch.cat([hop.places for hop in hops], out=places)
        e_id = self._csc.edge_ids.gather(places, dtype=torch.int64) if self._edge_ids else None
        return Batch(nodes, edge_index, e_id, node_counts, edge_counts)

    def _expand(
        self, nodes: torch.Tensor, first: int, fanout: int, state: RandomState
    ) -> tuple[torch.Tensor, _HopEdges]:
        """Samples the neighbours of nodes[first:], and appends the new ones to the nodes."""
        runtime, known, frontier = self._job.runtime, len(nodes), nodes[first:]
        bounds = runtime.empty((len(frontier), 2), torch.int64)
        bounds[:, 0] = frontier
        torch.add(frontier, 1, out=bounds[:, 1])
        ranges = self._csc.offsets.gather(bounds)
        with self._step():
            hop = Hop(runtime.backend, frontier, ranges, first, fanout, self._replace)
            offsets = runtime.empty((len(frontier) + 1,), torch.int64)
            hop.count_picks(offsets)
            count = int(offsets[-1])
            if known + count > MAX_IDS:
                raise InvalidValueError(
                    f"a batch holds at most {MAX_IDS} nodes and edges of one hop, not "
                    f"{known + count}; use fewer seeds or smaller fanouts"
                )
            places, centres, positions = (runtime.empty((count,), torch.int64) for _ in range(3))
            hop.pick_edges(*state, offsets, places, centres)
            grown = runtime.empty((known + count,), torch.int64)
            grown[:known] = nodes
        neighbours = self._csc.sources.gather(places)
        with self._step():
            total = runtime.empty((), torch.int64)
            relabel(
                runtime.backend, grown, known, self._graph.num_nodes, neighbours, positions, total
            )
            return grown[: int(total)], _HopEdges(positions, centres, places)

    def _step(self) -> AbstractContextManager[object]:
        return self._job.step("sample", self._graph.collective)
