"""PyG's BaseSampler over a wholestore sampler."""

from types import EllipsisType
from typing import Any

import torch
import torch_geometric.sampler as pyg
from torch_geometric.sampler.neighbor_sampler import neg_sample

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.integrations.pyg.feature_store import FeatureStore
from wholestore.integrations.pyg.graph_store import GraphStore
from wholestore.integrations.pyg.sampler_setup import SamplerOptions, edge_type_named, make_sampler
from wholestore.sampling.arguments import check_seed_times, own_times
from wholestore.sampling.batch_maker import Seeds
from wholestore.sampling.engine_types import RandomState
from wholestore.sampling.sampler import maker_of

_OPERATION = "NeighborSampler"


class NeighborSampler(pyg.BaseSampler):  # type: ignore[misc]
    """A sampler for PyG's own `NodeLoader` and `LinkLoader`.

    Collective to make with `seed=None`, or with times or weights from the features.

    Args:
        data: A `GraphStore`, or the pair that `from_data` returns.
        num_neighbors: A fanout for each hop, or such a list for each edge type.
        edge_type: Keeps to that one type.
        seed: Of the draws. None takes one from rank 0's torch generator.
        weighted: Draws by the graph's weights, or else by the feature `edge_weight`.
        window: With `time_attr`, leaves out edges that are at least this much older than the seed.
        replace, disjoint, subgraph_type: As for PyG's `NeighborSampler`.
        temporal_strategy, time_attr, weight_attr: As for PyG's `NeighborSampler`.
        is_sorted, share_memory: Ignored, since they concern PyG's own copy of the graph.

    Raises:
        InvalidTypeError: `data` has no wholestore `GraphStore`.
        InvalidValueError: The features lack `time_attr` or `weight_attr`, or a graph from
            `put_graph` has times and `time_attr` was not given.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *,
        edge_type: Any = None,
        seed: int | None = 0,
        replace: bool = False,
        weighted: bool = False,
        window: int | None = None,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | EllipsisType | None = ...,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
    ) -> None:
        graphs = data[-1] if isinstance(data, tuple) else data
        if not isinstance(graphs, GraphStore):
            raise InvalidTypeError(
                f"NeighborSampler: data must be what from_data() returns, not {type(data).__name__}"
            )
        features = data[0] if graphs is not data and isinstance(data[0], FeatureStore) else None
        options = SamplerOptions(
            replace,
            subgraph_type,
            disjoint,
            temporal_strategy,
            time_attr,
            weight_attr,
            True,
            weighted,
            window,
        )
        sampler = make_sampler(
            _OPERATION, (features, graphs), num_neighbors, options, seed, edge_type
        )
        self._maker, self._calls = maker_of(sampler, _OPERATION), 0
        temporal = self._maker.plan.temporal
        self._node_times = [
            nodes.times[:].cpu().long() if temporal and nodes.times is not None else None
            for nodes in self._maker.topology.nodes
        ]

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        """PyG's sampler output for a `NodeSamplerInput`. Collective if the graph is."""
        kind, times = self._maker.topology.node_type(index.input_type), index.time
        if self._maker.plan.temporal and times is None:
            own_times(self._maker.topology, kind)
            times = self._node_times[kind][index.node]  # type: ignore[index]
        return self._sample({kind: Seeds(index.node, times)}, (index.input_id, index.time))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        """PyG's sampler output for an `EdgeSamplerInput`, with binary or triplet negatives.

        Collective if the graph is.
        """
        topology, count, times = self._maker.topology, len(index.row), index.time
        _, source, target, _ = topology.edges[
            topology.edge_type(edge_type_named(topology, index.input_type))
        ]
        sources, targets, labels = index.row, index.col, index.label
        if self._maker.plan.temporal and times is None:
            raise InvalidValueError("NeighborSampler: time_attr needs edge_label_time")
        binary = neg_sampling is None or neg_sampling.is_binary()
        if neg_sampling is not None:
            targets = self._with_negatives(targets, target, "dst", neg_sampling, times)
        if neg_sampling is not None and binary:
            sources = self._with_negatives(sources, source, "src", neg_sampling, times)
            labels = torch.ones(count) if labels is None else labels
            labels = torch.cat(
                [labels, labels.new_zeros((len(sources) - count, *labels.shape[1:]))]
            )

        seeds, places, device = {}, list[torch.Tensor](), topology.runtime.device
        for kind in dict.fromkeys((source, target)):
            ends = [ids for its, ids in ((source, sources), (target, targets)) if its == kind]
            ids, inputs = torch.cat(ends), torch.cat([torch.arange(len(e)) % count for e in ends])
            if self._maker.plan.disjoint:
                seeds[kind] = Seeds(ids, None if times is None else times[inputs], inputs)
                positions = torch.arange(len(ids))
            else:
                ids, positions = ids.unique(return_inverse=True)
                seeds[kind] = Seeds(ids, times)
            places += positions.to(device).split(list(map(len, ends)))
        if binary:
            times = None if times is None else times[torch.arange(len(sources)) % count].to(device)
            labels = None if labels is None else labels.to(device)
            return self._sample(seeds, (index.input_id, torch.stack(places), labels, times))
        others = places[1][count:]
        others = others.view(-1, count).T if self._maker.plan.disjoint else others.view(count, -1)
        triplets = places[0], places[1][:count], others.squeeze(-1)
        return self._sample(seeds, (index.input_id, *triplets, times))

    def _with_negatives(
        self, ids: torch.Tensor, kind: int, end: str, neg_sampling: Any, times: Any
    ) -> torch.Tensor:
        size = self._maker.topology.nodes[kind].size
        return torch.cat(
            [ids, neg_sample(ids, neg_sampling, size, times, self._node_times[kind], end)]
        )

    def _sample(self, seeds: dict[int, Seeds], metadata: tuple[Any, ...]) -> Any:
        maker, state = self._maker, RandomState(self._maker.seed, self._calls)
        self._calls += 1
        # Each epoch's workers start from a copy of the same call count.
        if worker := torch.utils.data.get_worker_info():
            state = state._replace(seed=state.seed ^ worker.seed % 2**64)
        with maker.section(), maker.engine() as engine:
            for kind, given in seeds.items():
                if given.times is not None:
                    check_seed_times(maker.plan, given.times, len(given.ids))
                seeds[kind] = given.on(engine.runtime)
            nodes, edges, _ = maker.sample(engine, seeds, state)
        by_node, by_edge = maker.topology.by_node_type, maker.topology.by_edge_type
        ids, groups, node_counts = zip(*nodes, strict=True)
        ends, edge_ids, edge_counts = zip(*edges, strict=True)
        by_hop = maker.plan.subgraph_type == "directional"
        return (pyg.HeteroSamplerOutput if maker.topology.typed else pyg.SamplerOutput)(
            node=by_node(ids),
            row=by_edge([its[0] for its in ends]),
            col=by_edge([its[1] for its in ends]),
            edge=by_edge(edge_ids),
            batch=by_node(groups) if maker.plan.disjoint else None,
            num_sampled_nodes=by_node(node_counts) if by_hop else None,
            num_sampled_edges=by_edge(edge_counts) if by_hop else None,
            metadata=metadata,
        )
