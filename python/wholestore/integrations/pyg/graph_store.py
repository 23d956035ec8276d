"""PyG's GraphStore over graphs."""

import copy
from typing import Any

import torch
import torch_geometric.data as pyg
from torch_geometric.index import index2ptr, ptr2index

from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.graph.graph import Graph, csc_of


class GraphStore(pyg.GraphStore):  # type: ignore[misc]
    """A graph for each edge type, which is None on a homogeneous graph.

    Putting is collective, and every rank passes the same edges. Getting copies all of a graph's
    edges to the caller, which sampling never does.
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
        self._graphs: dict[Any, tuple[Any, Graph]] = {}

    def put_graph(self, graph: Graph, edge_type: Any = None) -> None:
        """Takes a graph as it is."""
        size = (csc_of(graph).nodes,) * 2
        self._graphs[edge_type] = pyg.EdgeAttr(edge_type, "coo", size=size), graph

    def graph(self, edge_type: Any = None) -> Graph:
        if edge_type not in self._graphs:
            raise InvalidValueError(
                f"the store has no edge type {edge_type}; it holds {list(self._graphs)}"
            )
        return self._graphs[edge_type][1]

    def get_all_edge_attrs(self) -> list[Any]:
        return [copy.copy(attr) for attr, _ in self._graphs.values()]

    def _put_edge_index(self, edge_index: Any, edge_attr: Any) -> bool:
        rows, columns = edge_index
        layout, attr = edge_attr.layout.value, copy.copy(edge_attr)
        nodes = attr.size and max(attr.size)
        if layout != "coo" and nodes is None:
            pointers, ids = (rows, columns) if layout == "csr" else (columns, rows)
            nodes = max(len(pointers) - 1, int(ids.max()) + 1 if len(ids) else 0)
        rows = ptr2index(rows) if layout == "csr" else rows
        columns = ptr2index(columns) if layout == "csc" else columns
        graph = Graph.from_edges(self._comm, rows, columns, num_nodes=nodes, **self._memory)
        attr.size = attr.size or (graph.num_nodes,) * 2
        self._graphs[attr.edge_type] = attr, graph
        return True

    def _get_edge_index(self, edge_attr: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        attr, graph = self._graphs.get(edge_attr.edge_type, (None, None))
        if attr is None or attr.layout != edge_attr.layout:
            return None
        csc = csc_of(graph)
        order = csc.edge_ids[:].argsort(stable=True)
        rows, columns = csc.sources[:].long()[order], ptr2index(csc.offsets[:])[order]
        if attr.layout.value == "csr":
            return index2ptr(rows, attr.size[0]), columns
        return rows, index2ptr(columns, attr.size[1]) if attr.layout.value == "csc" else columns

    def _remove_edge_index(self, edge_attr: Any) -> bool:
        return self._graphs.pop(edge_attr.edge_type, None) is not None
