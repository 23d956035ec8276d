"""What `Graph` and `HeteroGraph` share: both are fronts of a `Topology`."""

import numpy as np
import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.original_ids import ids_of_nodes, nodes_of_ids
from wholestore.graph.topology import Topology
from wholestore.table.front.arguments import ArrayLike
from wholestore.table.front.whole_tensor import WholeTensor


class GraphFront:
    """A graph that is held once across the ranks."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    @property
    def collective(self) -> bool:
        """Whether every rank must take part in each sample and look-up."""
        return self._topology.collective

    def close(self) -> None:
        """Closes the graph's tables on this rank. Sampling it then raises `ClosedError`."""
        nodes, edges = self._topology
        for tables in [each.tables() for each in nodes] + [each.csc.tables() for each in edges]:
            for table in tables.values():
                table.close()

    def _describe(self, nodes: object, edges: object) -> str:
        offsets = self._topology.edges[0].csc.offsets
        return (
            f"{type(self).__name__}(num_nodes={nodes}, num_edges={edges}, "
            f"{offsets.memory_type} on {offsets.memory_location})"
        )

    def _ids_of(self, nodes: ArrayLike, node_type: str | None) -> np.ndarray:
        with self._topology.section("original_ids"):
            return ids_of_nodes(self._original_ids("original_ids", node_type), nodes)

    def _nodes_of(self, original_ids: ArrayLike, node_type: str | None) -> torch.Tensor:
        with self._topology.section("find_nodes"):
            return nodes_of_ids(self._original_ids("find_nodes", node_type), original_ids)

    def _original_ids(self, operation: str, node_type: str | None) -> WholeTensor:
        topology = self._topology
        with topology.job.vote_if(operation, topology.collective):
            table = topology.nodes[topology.node_type(node_type)].original_ids
            if table is None and topology.typed:
                raise InvalidValueError(
                    f"the graph keeps no ids for {node_type!r}; only a table with a key has them, "
                    "and a folder of release 0.1 holds them apart from its graph, under 'ids'"
                )
            if table is None:
                raise InvalidValueError(
                    "the graph was made without relabel, so its nodes are its ids"
                )
        return table


def topology_of(graph: object) -> Topology:
    if not isinstance(graph, GraphFront):
        raise InvalidTypeError(f"graph must be a wholestore Graph, not {type(graph).__name__}")
    return graph._topology  # noqa: SLF001
