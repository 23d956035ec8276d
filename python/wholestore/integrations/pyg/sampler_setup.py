"""From PyG's stores and arguments to a wholestore sampler."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch_geometric.sampler import NumNeighbors

from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.build import build_csc
from wholestore.graph.csc import Csc
from wholestore.graph.edge_list import EdgeList
from wholestore.graph.edge_values import with_times, with_weights
from wholestore.graph.graph import Graph, csc_of, topology_of
from wholestore.graph.hetero import HeteroGraph
from wholestore.graph.topology import EdgeSet, EdgeType, NodeSet, Topology
from wholestore.integrations.pyg.feature_store import EDGES, FeatureStore, node_counts, rows_of
from wholestore.integrations.pyg.graph_store import GraphStore, StoredEdges, sampled_edges
from wholestore.sampling.sampler import NeighborSampler
from wholestore.table.front.whole_tensor import WholeTensor, read_local


class SamplerOptions(NamedTuple):
    """PyG's, `weighted` and `window`."""

    replace: bool = False
    subgraph_type: Any = "directional"
    disjoint: bool = False
    temporal_strategy: str = "uniform"
    time_attr: str | EllipsisType | None = ...  # which stands for an argument that was left out
    weight_attr: str | None = None
    directed: bool = True
    weighted: bool = False
    window: int | None = None


def make_sampler(
    operation: str,
    stores: tuple[FeatureStore | None, GraphStore],
    num_neighbors: Any,
    options: SamplerOptions,
    seed: int | None = 0,
    edge_type: Any = None,
    unsampled: Any = None,
) -> NeighborSampler:
    """Collective if it has to copy a graph: for times or weights from the feature store.

    `unsampled` is an edge type to add, without edges.
    """
    features, stored = stores[0], sampled_edges(stores[1])
    if not stored:
        raise InvalidValueError(
            f"{operation}: the data has no edge type to sample; give one an edge_index, which may "
            "be empty"
        )
    if edge_type is not None or None in stored:
        stores[1].graph(edge_type)
        stored = {edge_type: stored[edge_type]}
    job = csc_of(next(iter(stored.values())).graph).job
    with job.section(operation):
        topology = _topology(operation, features if edge_type is None else None, stored)
        weight_attr = options.weight_attr
        if options.weighted and all(edges.csc.weights is None for edges in topology.edges):
            weight_attr = weight_attr or "edge_weight"
        if weight_attr is not None:
            topology = _weighted(operation, topology, features, weight_attr)
        if options.time_attr is ... and topology.timed:
            raise InvalidValueError(
                f"{operation}: the graph has times; pass time_attr='time' to keep each seed's "
                "future out of its sample, or time_attr=None to ignore the times"
            )
        temporal = None
        if options.time_attr is not ... and options.time_attr is not None:
            temporal = options.temporal_strategy
            topology = _timed(operation, topology, features, options.time_attr)
        elif options.window is not None:
            raise InvalidValueError(f"{operation}: window needs time_attr")
        fanouts = _fanouts(topology, num_neighbors)
        if unsampled is not None:
            topology = _with_empty_type(operation, topology, unsampled)
    if unsampled is not None and isinstance(fanouts, Mapping):
        fanouts = {**fanouts, unsampled: [0] * len(next(iter(fanouts.values()), ()))}
    subgraph_type = getattr(options.subgraph_type, "value", options.subgraph_type)
    return NeighborSampler(
        HeteroGraph(topology) if topology.typed else Graph(topology),
        fanouts,
        seed=seed,
        replace=options.replace,
        weighted=options.weighted or weight_attr is not None,
        edge_ids=True,
        disjoint=options.disjoint,
        temporal=temporal,
        window=options.window,
        subgraph_type=subgraph_type if options.directed else "induced",
    )


def edge_type_named(topology: Topology, name: Any) -> Any:
    """PyG also takes a pair of node types, or the middle name alone, where only one type fits."""
    if name is None:
        return None
    given = (name,) if isinstance(name, str) else tuple(name)
    fits = [s.name for s in topology.edges if s.name and given in (s.name[::2], s.name[1:2])]
    return fits[0] if len(fits) == 1 else given


def _fanouts(topology: Topology, given: Any) -> Any:
    if isinstance(given, NumNeighbors):
        return given.get_values([s.name for s in topology.edges] if topology.typed else None)
    if isinstance(given, Mapping):
        return {edge_type_named(topology, name): its for name, its in given.items()}
    return given


def _topology(
    operation: str, features: FeatureStore | None, stored: Mapping[Any, StoredEdges]
) -> Topology:
    if None in stored:
        return topology_of(stored[None].graph)
    nodes: dict[str, NodeSet] = {}
    for kind, (attr, _, times) in stored.items():
        for name, size, its_times in zip(kind[::2], attr.size, times, strict=True):
            known = nodes.get(name, NodeSet(name, 0, its_times))
            nodes[name] = known._replace(size=max(known.size, size))
    for name, size in ({} if features is None else node_counts(features)).items():
        if name not in nodes or nodes[name].size < size:
            nodes[name] = nodes.get(name, NodeSet(name, 0))._replace(size=size)
    edges = {
        kind: _padded(operation, graph, nodes[kind[0]].size, nodes[kind[2]].size)
        for kind, (_, graph, _) in stored.items()
    }
    return Topology.of(nodes.values(), edges)


def _with_empty_type(operation: str, topology: Topology, name: EdgeType) -> Topology:
    with Explaining(operation):
        source, target = map(topology.node_type, name[::2])
    placement, nodes = topology.edges[0].csc.stored("offsets").placement, topology.nodes
    none = torch.empty(0, dtype=torch.int64, device=CPU)
    arguments = topology.job, operation, placement, EdgeList(none, none), nodes[target].size
    csc = build_csc(*arguments, num_sources=nodes[source].size)
    return topology._replace(edges=(*topology.edges, EdgeSet(name, source, target, csc)))


def _padded(operation: str, graph: Graph, sources: int, targets: int) -> Csc:
    """Edges that were put without a size may end before their type's nodes do."""
    csc = csc_of(graph)
    if csc.nodes >= targets:
        return csc
    if csc.times is not None:
        raise InvalidValueError(
            f"{operation}: a graph has {csc.nodes} nodes, and their features {targets}; make it "
            "with num_nodes="
        )
    weights = None if csc.weights is None else read_local(csc.weights).cpu()
    src, dst, ids = graph.local_edges()
    placement, edges = csc.stored("offsets").placement, EdgeList(src, dst, weights, ids)
    return build_csc(csc.job, operation, placement, edges, targets, num_sources=sources)


def _weighted(
    operation: str, topology: Topology, features: FeatureStore | None, name: str
) -> Topology:
    tables = [_column(operation, features, s.name or EDGES, name) for s in topology.edges]
    if all(table is None for table in [*tables, *(s.csc.weights for s in topology.edges)]):
        raise InvalidValueError(
            f"{operation}: the edges have no {name!r}, and the graph was not made with weight="
        )
    edges = (
        s if table is None else s._replace(csc=with_weights(operation, s.csc, table))
        for s, table in zip(topology.edges, tables, strict=True)
    )
    return topology._replace(edges=tuple(edges))


def _timed(
    operation: str, topology: Topology, features: FeatureStore | None, name: str
) -> Topology:
    of_nodes = [_column(operation, features, s.name, name) for s in topology.nodes]
    of_edges = [_column(operation, features, s.name or EDGES, name) for s in topology.edges]
    on_nodes, on_edges = (any(t is not None for t in tables) for tables in (of_nodes, of_edges))
    if not on_nodes and not on_edges and topology.timed:
        return topology
    if on_nodes == on_edges:
        found = "both nodes and edges have" if on_nodes else "neither nodes nor edges have"
        raise InvalidValueError(f"{operation}: time_attr is {name!r}, which {found}")
    for table in of_nodes + of_edges:
        if table is not None and table.dtype not in (torch.int32, torch.int64):
            raise InvalidTypeError(
                f"{operation}: {name!r} must be int32 or int64, not {table.dtype}"
            )
    edges = []
    for edge_set, own in zip(topology.edges, of_edges, strict=True):
        table = of_nodes[edge_set.source] if on_nodes else own
        csc = edge_set.csc._replace(times=None)
        csc = csc if table is None else with_times(operation, csc, table, on_nodes)
        edges.append(edge_set._replace(csc=csc))
    nodes = (s._replace(times=t) for s, t in zip(topology.nodes, of_nodes, strict=True))
    return Topology(tuple(nodes), tuple(edges))


def _column(
    operation: str, features: FeatureStore | None, group: Any, name: str
) -> WholeTensor | None:
    if features is None or (table := features.tables(group).get(name)) is None:
        return None
    if len((rows := rows_of(table)).shape) != 1:
        raise InvalidValueError(
            f"{operation}: {name!r} must have one dimension, not the shape {tuple(rows.shape)}"
        )
    return rows
