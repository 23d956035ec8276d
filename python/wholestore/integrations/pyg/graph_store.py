"""PyG's GraphStore over graphs."""

import copy
from typing import Any, NamedTuple

import torch
import torch_geometric.data as pyg
from torch_geometric.index import index2ptr, ptr2index

from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import Csc
from wholestore.graph.graph import Graph, csc_of, topology_of
from wholestore.graph.hetero import AnyGraph
from wholestore.graph.topology import Topology
from wholestore.table.front.whole_tensor import WholeTensor


class StoredEdges(NamedTuple):
    attr: Any
    graph: Graph
    node_times: tuple[WholeTensor | None, WholeTensor | None] = (None, None)  # of its two ends


class GraphStore(pyg.GraphStore):  # type: ignore[misc]
    """PyG's GraphStore, with a graph for each edge type and layout.

    The type is None on a homogeneous graph. Collective to put edges, and every rank passes the same
    ones. Getting copies all of a graph's edges to the caller, which sampling never does. Samplers
    use the edges that were put last, but the same edges in another layout keep the numbers that
    they had, and so their features.

    Args:
        comm: The ranks that hold the graphs.
        memory_type: That of the graphs that it makes.
        memory_location: "cpu" or "cuda".
    """

    def __init__(
        self, comm: Communicator, *, memory_type: str = "auto", memory_location: str = "cpu"
    ) -> None:
        super().__init__()
        job_of(comm, "GraphStore")
        self._comm = comm
        self._memory: dict[str, Any] = {
            "memory_type": memory_type,
            "memory_location": memory_location,
        }
        self._layouts: dict[tuple[Any, str], StoredEdges] = {}
        self._sampled: dict[Any, StoredEdges] = {}
        self._conversions: set[tuple[Any, str]] = set()  # the layouts that hold the sampled edges

    def put_graph(self, graph: AnyGraph, edge_type: Any = None) -> None:
        """Takes a graph as it is, without a copy.

        Args:
            graph: A `Graph`, or a `HeteroGraph`, which brings its own edge types.
            edge_type: The type of a `Graph`'s edges.
        """
        nodes, edge_sets = topology_of(graph)
        for name, source, target, csc in edge_sets:
            size = nodes[source].size, nodes[target].size
            attr = pyg.EdgeAttr(name or edge_type, "coo", size=size)
            its_graph = graph if isinstance(graph, Graph) else Graph(Topology.plain(csc))
            self._put(StoredEdges(attr, its_graph, (nodes[source].times, nodes[target].times)))

    def graph(self, edge_type: Any = None) -> Graph:
        """The graph that is sampled for an edge type.

        Args:
            edge_type: None on a homogeneous graph.

        Raises:
            InvalidValueError: The store has no such type.
        """
        if edge_type not in self._sampled:
            raise InvalidValueError(
                f"the store has no edge type {edge_type}; it holds {list(self._sampled)}"
            )
        return self._sampled[edge_type].graph

    def get_all_edge_attrs(self) -> list[Any]:
        """An `EdgeAttr` for each edge type and layout that was put."""
        return [copy.copy(stored.attr) for stored in self._layouts.values()]

    def _put_edge_index(self, edge_index: Any, edge_attr: Any) -> bool:
        rows, columns = edge_index
        layout, attr, kind = edge_attr.layout.value, copy.copy(edge_attr), edge_attr.edge_type
        if attr.size is None:
            pointers = layout == "csr", layout == "csc"
            attr.size = tuple(map(_nodes_in, (rows, columns), pointers))
            if kind is None or kind[0] == kind[-1]:
                attr.size = (max(attr.size),) * 2
        rows = ptr2index(rows) if layout == "csr" else rows
        columns = ptr2index(columns) if layout == "csc" else columns
        graph = Graph.from_edges(
            self._comm, rows, columns, num_nodes=max(attr.size), **self._memory
        )
        earlier = self._sampled.get(kind)
        is_other_layout = earlier is not None and earlier.attr.layout != attr.layout
        if is_other_layout and _digests(graph) == _digests(self.graph(kind)):
            self._layouts[kind, layout] = StoredEdges(attr, graph)
            self._conversions.add((kind, layout))
        else:
            self._put(StoredEdges(attr, graph))
        return True

    def _get_edge_index(self, edge_attr: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        layout = edge_attr.layout.value
        if (stored := self._layouts.get((edge_attr.edge_type, layout))) is None:
            return None
        rows, columns = all_edges(csc_of(stored.graph))
        if layout == "csr":
            return index2ptr(rows, stored.attr.size[0]), columns
        return rows, index2ptr(columns, stored.attr.size[1]) if layout == "csc" else columns

    def _remove_edge_index(self, edge_attr: Any) -> bool:
        kind, key = edge_attr.edge_type, (edge_attr.edge_type, edge_attr.layout.value)
        if self._layouts.pop(key, None) is None:
            return False
        self._conversions.discard(key)
        if not any(its == kind for its, _ in self._conversions):
            del self._sampled[kind]
            for stored in [s for (its, _), s in self._layouts.items() if its == kind][-1:]:
                self._put(stored)
        return True

    def _put(self, stored: StoredEdges) -> None:
        kind, key = stored.attr.edge_type, (stored.attr.edge_type, stored.attr.layout.value)
        self._layouts[key] = self._sampled[kind] = stored
        self._conversions = {other for other in self._conversions if other[0] != kind} | {key}


def sampled_edges(store: GraphStore) -> dict[Any, StoredEdges]:
    """By edge type."""
    return store._sampled  # noqa: SLF001


def all_edges(csc: Csc) -> tuple[torch.Tensor, torch.Tensor]:
    """In order of their ids. Collective if the graph is."""
    order = csc.edge_ids[:].argsort(stable=True)
    return csc.sources[:].long()[order], ptr2index(csc.offsets[:])[order]


def _digests(graph: Graph) -> list[int]:
    return csc_of(graph).digests("put_edge_index")


def _nodes_in(column: torch.Tensor, is_pointers: bool) -> int:
    if is_pointers:
        return len(column) - 1
    return int(column.max()) + 1 if len(column) else 0
