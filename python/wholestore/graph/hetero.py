"""The typed graph as users see it."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from wholestore.checks import MAX_EDGE_TYPES
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.from_edges import BuildOptions, GraphArrays, assemble
from wholestore.graph.graph import Graph, GraphFront
from wholestore.graph.topology import EdgeType, is_edge_type, reverse_names
from wholestore.table.front.arguments import ArrayLike
from wholestore.table.front.whole_tensor import WholeTensor


class HeteroGraph(GraphFront):
    """A graph with several types of node and edge, held once across the ranks.

    An edge type is `(source type, name, target type)`. Nodes and edges are numbered from 0 within
    their type.

    Example:
        >>> rates = "user", "rates", "item"
        >>> graph = ws.HeteroGraph.from_edges(comm, {rates: ([0, 1], [2, 2])})
        >>> graph.num_nodes
        {'user': 2, 'item': 3}
    """

    @classmethod
    def from_edges(
        cls,
        comm: Communicator,
        edges: Mapping[EdgeType, ArrayLike],
        *,
        num_nodes: Mapping[str, int] | None = None,
        weight: Mapping[EdgeType, ArrayLike] | None = None,
        edge_time: Mapping[EdgeType, ArrayLike] | None = None,
        node_time: Mapping[str, ArrayLike] | None = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph of each type's edges.

        Collective, and every rank passes all edges. The dicts after `edges` may leave types out.

        Args:
            comm: The ranks that hold the graph.
            edges: `(src, dst)` or an array of 2 x E, by edge type.
            num_nodes: By node type. By default a type's largest id plus one.
            weight: A number for each edge, 0 or positive, by edge type.
            edge_time: An integer for each edge, by edge type.
            node_time: An integer for each node, by node type, in place of `edge_time`.
            memory_type: As for a table. With "distributed" or "hierarchy", sampling is collective.
            memory_location: "cpu" or "cuda".

        Raises:
            InvalidIdError: An id lies past its type's end.
            InvalidTypeError: An edge type is not three strings, or an argument is no dict.
            InvalidValueError: A dict names an unknown type, an array has the wrong length, or a
                type has `edge_time` and its reverse has none.
        """
        operation = "HeteroGraph.from_edges"
        options = BuildOptions(True, memory_type, memory_location)
        read = functools.partial(_read, edges, num_nodes, weight, edge_time, node_time)
        return cls(assemble(job_of(comm, operation), operation, read, options))

    @classmethod
    def from_local_edges(
        cls,
        comm: Communicator,
        edges: Mapping[EdgeType, ArrayLike],
        *,
        num_nodes: Mapping[str, int] | None = None,
        weight: Mapping[EdgeType, ArrayLike] | None = None,
        edge_time: Mapping[EdgeType, ArrayLike] | None = None,
        node_time: Mapping[str, ArrayLike] | None = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph of every rank's own edges, numbered in rank order.

        Collective. It raises what `from_edges` does.

        Args:
            edges: This rank's edges by type. Every rank names the same types, in the same order.
            weight, edge_time: By type, a number for each of this rank's edges.
            node_time: By type, an integer for each node of the whole graph.
            comm, num_nodes, memory_type, memory_location: As for `from_edges`.
        """
        operation = "HeteroGraph.from_local_edges"
        options = BuildOptions(False, memory_type, memory_location)
        read = functools.partial(_read, edges, num_nodes, weight, edge_time, node_time)
        return cls(assemble(job_of(comm, operation), operation, read, options))

    @property
    def node_types(self) -> list[str]:
        """In the order in which batches list them."""
        return list(self.num_nodes)

    @property
    def edge_types(self) -> list[EdgeType]:
        """In the order in which they were given."""
        return list(self.num_edges)

    @property
    def num_nodes(self) -> dict[str, int]:
        """The number of nodes of each type."""
        return dict(self._topology.by_node_type([nodes.size for nodes in self._topology.nodes]))

    @property
    def num_edges(self) -> dict[EdgeType, int]:
        """The number of edges of each type."""
        topology = self._topology
        return dict(topology.by_edge_type([len(edges.csc.sources) for edges in topology.edges]))

    @property
    def node_time(self) -> dict[str, WholeTensor]:
        """The table of the nodes' times, for each type that has them. It must only be read."""
        return dict(self._topology.by_node_type([nodes.times for nodes in self._topology.nodes]))

    def in_degree(self, nodes: ArrayLike, edge_type: EdgeType) -> torch.Tensor:
        """How many edges of one type lead to each node.

        Collective if the graph is.

        Args:
            nodes: Ids of the edge type's targets, in any shape.
            edge_type: One of `edge_types`.

        Returns:
            int64 of that shape, on the rank's device.

        Raises:
            InvalidIdError: An id lies past its type's end.
            InvalidValueError: The graph has no such type.
        """
        topology = self._topology
        with topology.section("in_degree"):
            with topology.job.vote_if("in_degree", topology.collective):
                edges = topology.edges[topology.edge_type(edge_type)]
            return edges.csc.in_degrees(nodes, topology.nodes[edges.target].size)

    def local_edges(self, edge_type: EdgeType) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The edges of one type that this rank holds.

        Args:
            edge_type: One of `edge_types`.

        Returns:
            Their sources, targets and ids, as int64 on the host.

        Raises:
            InvalidValueError: The graph has no such type.
        """
        with Explaining("local_edges"):
            csc = self._topology.edges[self._topology.edge_type(edge_type)].csc
        return csc.local_edges()

    def original_ids(self, nodes: ArrayLike, node_type: str) -> np.ndarray:
        """The keys that these nodes had in the files of a converted folder.

        Collective if the graph is.

        Args:
            nodes: Ids in the graph.
            node_type: One of `node_types`.

        Returns:
            Integers or strings.

        Raises:
            InvalidValueError: The graph has no such type, or the type had no keys.
        """
        return self._ids_of(nodes, node_type)

    def find_nodes(self, original_ids: ArrayLike, node_type: str) -> torch.Tensor:
        """The nodes that had these keys in the files of a converted folder.

        Collective if the graph is.

        Args:
            original_ids: Integers or strings, as in the files.
            node_type: One of `node_types`.

        Returns:
            Ids in the graph, on the host.

        Raises:
            InvalidIdError: The files had no such key.
            InvalidValueError: The graph has no such type, or the type had no keys.
        """
        return self._nodes_of(original_ids, node_type)

    def __repr__(self) -> str:
        return self._describe(self.num_nodes, self.num_edges)


AnyGraph = Graph | HeteroGraph


def _read(edges: Any, *others: Any) -> GraphArrays:
    given = GraphArrays(edges, *({} if value is None else value for value in others))
    for name, value in given._asdict().items():
        if not isinstance(value, Mapping):
            raise InvalidTypeError(f"{name} must be a dict by type, not {type(value).__name__}")
    if not 0 < len(edges) <= MAX_EDGE_TYPES:
        raise InvalidValueError(f"edges must have 1 to {MAX_EDGE_TYPES} types, not {len(edges)}")
    for kind, ends in edges.items():
        if not is_edge_type(kind):
            raise InvalidTypeError(f"an edge type is ('user', 'rates', 'item'), unlike {kind!r}")
        if not hasattr(ends, "__len__") or len(ends) != 2:
            raise InvalidValueError(f"edges[{kind}] must be (src, dst), or an array of 2 x E")
    if strange := [kind for kind in given.num_nodes if not isinstance(kind, str)]:
        raise InvalidTypeError(f"a node type is a string, unlike {strange[0]!r}")
    for name in ("weight", "edge_time", "node_time"):
        known = given.node_types() if name == "node_time" else list(edges)
        if unknown := [kind for kind in getattr(given, name) if kind not in known]:
            raise InvalidValueError(f"{name} names {unknown[0]!r}, but the types are {known}")
    for kind in given.edge_time:
        for reverse in reverse_names(kind):
            if reverse in edges and reverse not in given.edge_time:
                raise InvalidValueError(
                    f"edge_time has {kind} but not its reverse {reverse}, "
                    "through which every sample would see the future; give both their times"
                )
    return given
