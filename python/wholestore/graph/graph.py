"""The graph as users see it."""

from typing import Self

import torch

from wholestore.checks import MAX_ROWS, whole_number
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidIdError, InvalidTypeError, InvalidValueError
from wholestore.graph.csc import Csc, EdgeList, build_csc
from wholestore.memory.placement import choose_placement
from wholestore.runtime.select import cpu_runtime
from wholestore.tensor.arguments import ArrayLike, check_ids


class Graph:
    """A directed graph, held once across the ranks. Sampling follows a node's in-edges."""

    def __init__(self, csc: Csc) -> None:
        self._csc = csc

    @classmethod
    def from_edges(
        cls,
        comm: Communicator,
        src: ArrayLike,
        dst: ArrayLike,
        *,
        num_nodes: int | None = None,
        undirected: bool = False,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """Collective. The graph of the edges src[i] -> dst[i], which every rank passes in full.

        Edge i has the id i. `undirected` adds each edge's reverse, which shares its id.
        `num_nodes` defaults to the largest id plus one.
        """
        operation = "Graph.from_edges"
        job = job_of(comm, operation)
        with job.agree(operation) as call:
            edges = EdgeList(_ends("src", src), _ends("dst", dst))
            if len(edges.sources) != len(edges.targets):
                raise InvalidValueError(
                    f"src and dst must be equally long, not {len(edges.sources)} and "
                    f"{len(edges.targets)}"
                )
            nodes = _count_nodes(edges, num_nodes)
            sums = [int(ends.numpy().sum(dtype="int64")) for ends in edges]
            call.signature = (
                f"{len(edges.sources)} edges whose ids sum to {sums}, {nodes} nodes, {undirected=}"
            )
        placement = choose_placement(job, operation, memory_type, memory_location)
        lists = [edges, EdgeList(edges.targets, edges.sources)] if undirected else [edges]
        return cls(build_csc(job, operation, placement, nodes, lists))

    @property
    def num_nodes(self) -> int:
        return len(self._csc.offsets) - 1

    @property
    def num_edges(self) -> int:
        """The directed edges stored, which for an undirected graph is twice the input's."""
        return len(self._csc.sources)

    @property
    def collective(self) -> bool:
        """Whether every rank must take part in each sample."""
        return self._csc.offsets.collective

    def close(self) -> None:
        for table in self._csc:
            table.close()

    def __repr__(self) -> str:
        offsets = self._csc.offsets
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"{offsets.memory_type} on {offsets.memory_location})"
        )


def csc_of(graph: object) -> Csc:
    if not isinstance(graph, Graph):
        raise InvalidTypeError(f"graph must be a wholestore Graph, not {type(graph).__name__}")
    return graph._csc


def check_nodes(name: str, ids: torch.Tensor, nodes: int) -> None:
    if ids.numel() > 0:
        for node in torch.stack(torch.aminmax(ids)).tolist():
            if not 0 <= node < nodes:
                raise InvalidIdError(
                    f"{name} holds id {node}, which is out of range for {nodes} nodes; "
                    "ids count from 0"
                )


def _ends(name: str, ids: ArrayLike) -> torch.Tensor:
    tensor = check_ids(ids, name)
    if tensor.dim() != 1:
        raise InvalidValueError(
            f"{name} must have one dimension, not the shape {tuple(tensor.shape)}"
        )
    return cpu_runtime().upload(tensor)


def _count_nodes(edges: EdgeList, num_nodes: int | None) -> int:
    if num_nodes is None:
        num_nodes = max(0, *(int(ends.max()) + 1 for ends in edges)) if len(edges.sources) else 0
    nodes = whole_number("the number of nodes", num_nodes, 0, MAX_ROWS - 1)
    check_nodes("src", edges.sources, nodes)
    check_nodes("dst", edges.targets, nodes)
    return nodes
