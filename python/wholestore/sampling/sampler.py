"""The samplers as users see them."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.edge_list import check_vector
from wholestore.graph.graph import topology_of
from wholestore.graph.hetero import AnyGraph
from wholestore.graph.topology import EdgeType
from wholestore.sampling import arguments
from wholestore.sampling.arguments import Fanouts
from wholestore.sampling.batch import Batch
from wholestore.sampling.batch_maker import BatchMaker, Seeds
from wholestore.sampling.engine_types import RandomState, SampleCall, SamplePlan
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.tracing import traced


class OneHop(NamedTuple):
    """The neighbours of nodes[i] are neighbors[offsets[i] : offsets[i + 1]]. All are int64.

    Args:
        offsets: One for each node, and one more.
        neighbors: Node ids.
        centers: Each neighbour's i.
        e_id: Each edge's id, if the sampler was made with `edge_ids=True`.
    """

    offsets: torch.Tensor
    neighbors: torch.Tensor
    centers: torch.Tensor
    e_id: torch.Tensor | None


class Sampler:
    """What the samplers share."""

    def __init__(
        self,
        graph: AnyGraph,
        fanouts: Fanouts,
        seed: int | None,
        temporal: str | EllipsisType | None,
        plan: SamplePlan,
    ) -> None:
        with Explaining(type(self).__name__):
            topology = topology_of(graph)
            seed = arguments.choose_seed(topology.job, "choosing a seed", seed)
            plan = plan._replace(
                fanouts=arguments.check_fanouts(topology, fanouts),
                temporal=arguments.check_temporal(topology, temporal),
            )
            self._maker = BatchMaker(topology, arguments.check_plan(topology, plan), seed)
        self._calls = 0

    @traced("sample")
    def sample(self, seeds: Any, *, seed_time: Any = None) -> Batch:
        """A new sample around the seeds, on each call.

        Collective if the graph is. Each rank passes seeds of its own, or none.

        Args:
            seeds: Node ids. On a typed graph, `(node_type, ids)` or a dict of ids by type.
            seed_time: For a temporal sampler, a time for each seed, in a dict if the seeds are. By
                default their node times.

        Returns:
            The subgraph, on the rank's device. Its first nodes are the seeds.

        Raises:
            InvalidIdError: A seed is no node.
            InvalidValueError: A type is unknown, or the times are missing or of the wrong length.
        """
        maker = self._maker
        with maker.section():
            timed = self._at_node_times(seeds) if maker.plan.temporal and seed_time is None else {}
            with maker.engine() as engine:
                given = timed or self._check_seeds(seeds, seed_time)
                batch = maker.as_batch(maker.sample(engine, given, self._state()))
            self._calls += 1
        return batch

    def _state(self) -> RandomState:
        return RandomState(self._maker.seed, self._calls)

    def _check_seeds(self, seeds: Any, times: Any) -> dict[int, Seeds]:
        topology, found = self._maker.topology, {}
        for kind, given in arguments.by_type(topology, seeds).items():
            its_times, name = times, topology.nodes[kind].name
            if times is not None and isinstance(times, Mapping):
                if name not in times:
                    raise InvalidValueError(f"seed_time lacks the type {name!r}")
                its_times = times[name]
            found[kind] = self._as_seeds(given, its_times, "seeds")
        return found

    def _as_seeds(self, given: ArrayLike, times: ArrayLike, name: str) -> Seeds:
        runtime = self._maker.topology.runtime
        ids = runtime.upload(as_ids(given, runtime, name), torch.int64)
        check_vector(name, ids.shape)
        if times is not None:
            times = arguments.check_seed_times(self._maker.plan, times, len(ids))
            times = runtime.upload(times, torch.int64)
        return Seeds(ids, times)

    def _at_node_times(self, seeds: Any) -> dict[int, Seeds]:
        topology = self._maker.topology
        with topology.job.vote_if("sample", topology.collective):
            given = self._check_seeds(seeds, None)
            tables = {kind: arguments.own_times(topology, kind) for kind in given}
            for kind, its in given.items():
                check_nodes("seeds", its.ids, topology.nodes[kind].size)
        return {
            kind: Seeds(its.ids, tables[kind].gather(its.ids, dtype=torch.int64))
            for kind, its in given.items()
        }


class NeighborSampler(Sampler):
    """Samples up to `fanouts[i]` in-neighbours of each node that hop i - 1 found.

    Samples depend on the seed and the count of calls, and not on the ranks or the memory type.

    Args:
        graph: A `Graph` or a `HeteroGraph`.
        fanouts: One for each hop, where -1 takes all neighbours. On a typed graph a list holds for
            every edge type, and a dict gives each type its own.
        seed: Of the draws. Collective if None, which takes one from rank 0's torch generator.
        replace: Whether an edge may be drawn twice.
        weighted: Draws edges in proportion to the graph's weights, and never one of weight 0.
        edge_ids: Whether batches have `e_id`.
        disjoint: Gives each seed a subgraph of its own, and each node its seed in `batch.batch`.
        temporal: Takes only edges up to the seed's time, any of them ("uniform") or the latest
            ("last"). It implies `disjoint`. None ignores times. A graph with times needs one of the
            three, since ignoring them shows each seed its future.
        window: With `temporal`, takes only edges newer than the seed's time minus this.
        subgraph_type: Keeps the edges drawn ("directional"), adds their reverses ("bidirectional"),
            or takes all edges among the nodes ("induced").

    Raises:
        InvalidValueError: The fanouts lack an edge type or name an unknown one, the graph lacks the
            weights or times that an option needs, or it has times and `temporal` was not given.

    Example:
        >>> graph = ws.Graph.from_edges(comm, [1, 2, 3], [0, 0, 1])
        >>> ws.NeighborSampler(graph, [10, 10]).sample([0]).n_id.tolist()
        [0, 1, 2, 3]
    """

    def __init__(
        self,
        graph: AnyGraph,
        fanouts: Fanouts,
        *,
        seed: int | None = 0,
        replace: bool = False,
        weighted: bool = False,
        edge_ids: bool = False,
        disjoint: bool = False,
        temporal: str | EllipsisType | None = ...,
        window: int | None = None,
        subgraph_type: str = "directional",
    ) -> None:
        flags = bool(replace), bool(weighted), bool(edge_ids), bool(disjoint)
        plan = SamplePlan((), *flags, None, subgraph_type, window)
        super().__init__(graph, fanouts, seed, temporal, plan)

    @traced("one_hop")
    def one_hop(
        self,
        nodes: ArrayLike,
        *,
        fanout: int | None = None,
        edge_type: EdgeType | None = None,
        seed_time: ArrayLike = None,
    ) -> OneHop:
        """A new sample of each node's neighbours, by their ids in the graph.

        Collective if the graph is.

        Args:
            nodes: Ids, which may repeat.
            fanout: By default the sampler's first.
            edge_type: The type to follow, on a typed graph.
            seed_time: A time for each node, for a temporal sampler.

        Returns:
            The neighbours, node after node.

        Raises:
            InvalidIdError: An id is no node.
            InvalidValueError: The fanout, the edge type or the times are missing.
        """
        topology, plan = self._maker.topology, self._maker.plan
        with self._maker.section(), self._maker.engine() as engine:
            kind = topology.edge_type(edge_type)
            if fanout is None and not plan.fanouts:
                raise InvalidValueError("the sampler has no fanouts; pass fanout=")
            if plan.temporal and seed_time is None:
                raise InvalidValueError("one hop of a temporal sampler needs seed_time=")
            fanout = plan.fanouts[0][kind] if fanout is None else arguments.check_fanout(fanout)
            ids, times, _ = self._as_seeds(nodes, seed_time, "nodes")
            check_nodes("nodes", ids, topology.nodes[topology.edges[kind].target].size)
            hop = OneHop(
                *engine.one_hop(kind, ids, fanout, SampleCall(plan, self._state(), times=times))
            )
            self._calls += 1
        return hop


class ShadowSampler(Sampler):
    """Samples each seed's neighbourhood as `NeighborSampler` would, and takes all edges within it.

    The seeds' subgraphs are disjoint, so a node comes once for each seed that reached it, and
    `batch.batch` gives that seed's position. It raises what `NeighborSampler` does.

    Args:
        graph: The graph to sample.
        fanouts: The most neighbours of a node at each hop; -1 for all.
        seed, replace, weighted, edge_ids: As for `NeighborSampler`.
        temporal: Must be given as None on a graph with times, which an induced subgraph ignores.

    Example:
        >>> graph = ws.Graph.from_edges(comm, [1, 2, 1], [0, 0, 2])
        >>> ws.ShadowSampler(graph, [10]).sample([0]).num_edges
        3
    """

    def __init__(
        self,
        graph: AnyGraph,
        fanouts: Fanouts,
        *,
        seed: int | None = 0,
        replace: bool = False,
        weighted: bool = False,
        edge_ids: bool = False,
        temporal: EllipsisType | None = ...,
    ) -> None:
        flags = bool(replace), bool(weighted), bool(edge_ids)
        super().__init__(
            graph, fanouts, seed, temporal, SamplePlan((), *flags, True, None, "induced")
        )


def maker_of(sampler: object, operation: str) -> BatchMaker:
    if not isinstance(sampler, Sampler):
        raise InvalidTypeError(
            f"{operation}: the first argument must be a sampler, not {type(sampler).__name__}"
        )
    return sampler._maker  # noqa: SLF001
