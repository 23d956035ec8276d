"""The graph as users see it, and what it shares with `HeteroGraph`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.open import PathLike
from wholestore.graph.csc import Csc, check_nodes
from wholestore.graph.from_csc import copy_csc
from wholestore.graph.from_edges import BuildOptions, GraphArrays, assemble
from wholestore.graph.from_file import read_edges
from wholestore.graph.original_ids import ids_of_nodes, nodes_of_ids
from wholestore.graph.topology import Topology
from wholestore.graph.walks import random_walks
from wholestore.memory.placement import choose_placement
from wholestore.table.front.arguments import ArrayLike, check_ids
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
            table = self._original_ids("original_ids", node_type)
            with self._topology.job.vote_if("original_ids", table.collective):
                check_nodes("nodes", check_ids(nodes, "nodes"), len(table))
            return ids_of_nodes(table, nodes)

    def _nodes_of(self, original_ids: ArrayLike, node_type: str | None) -> torch.Tensor:
        with self._topology.section("find_nodes"):
            return nodes_of_ids(self._original_ids("find_nodes", node_type), original_ids)

    def _original_ids(self, operation: str, node_type: str | None) -> WholeTensor:
        topology = self._topology
        with topology.job.vote_if(operation, topology.collective):
            table = topology.nodes[topology.node_type(node_type)].original_ids
            if table is None:
                raise InvalidValueError(
                    f"the graph keeps no ids for {node_type!r}; only a table with a key has them"
                    if topology.typed
                    else "the graph was made without relabel, so its nodes are its ids"
                )
        return table


def topology_of(graph: object) -> Topology:
    if not isinstance(graph, GraphFront):
        raise InvalidTypeError(f"graph must be a wholestore Graph, not {type(graph).__name__}")
    return graph._topology  # noqa: SLF001


class Graph(GraphFront):
    """A directed graph, held once across the ranks. Sampling follows a node's in-edges.

    Make one with a `from_` method. Edges are numbered in the input's order.

    Example:
        >>> graph = ws.Graph.from_edges(comm, [0, 1, 2], [1, 2, 1])
        >>> graph.in_degree([0, 1, 2]).tolist()
        [0, 2, 1]
    """

    @classmethod
    def from_edges(
        cls,
        comm: Communicator,
        src: ArrayLike,
        dst: ArrayLike,
        *,
        num_nodes: int | None = None,
        weight: ArrayLike = None,
        undirected: bool = False,
        reverse_loops: bool = False,
        edge_time: ArrayLike = None,
        node_time: ArrayLike = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph of the edges src[i] -> dst[i].

        Collective, and every rank passes all edges.

        Args:
            comm: The ranks that hold the graph.
            src: Each edge's source.
            dst: Each edge's target.
            num_nodes: By default the largest id plus one.
            weight: A number for each edge, 0 or positive. It is stored as float32.
            undirected: Adds each edge's reverse, which shares its id, weight and time.
            reverse_loops: Makes `undirected` store a self loop twice, though it is its own reverse.
            edge_time: An integer for each edge, for temporal sampling.
            node_time: An integer for each node, in place of `edge_time`.
            memory_type: As for a table. With "distributed" or "hierarchy", sampling is collective.
            memory_location: "cpu" or "cuda".

        Raises:
            InvalidIdError: An id is negative, or not below `num_nodes`.
            InvalidValueError: The lengths differ, or a weight is negative or not finite.
            MismatchError: The ranks passed different numbers of edges, or different options.
        """
        options = BuildOptions(
            True, memory_type, memory_location, bool(undirected), bool(reverse_loops)
        )
        values = num_nodes, weight, edge_time, node_time
        return cls(_assemble(comm, "Graph.from_edges", (src, dst), values, options))

    @classmethod
    def from_local_edges(
        cls,
        comm: Communicator,
        src: ArrayLike,
        dst: ArrayLike,
        *,
        num_nodes: int | None = None,
        weight: ArrayLike = None,
        undirected: bool = False,
        reverse_loops: bool = False,
        edge_time: ArrayLike = None,
        node_time: ArrayLike = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph of every rank's own edges, numbered in rank order.

        Collective. It raises what `from_edges` does.

        Args:
            src, dst: The ends of this rank's edges.
            weight, edge_time: A number for each of this rank's edges.
            node_time: An integer for each node of the whole graph.
            comm, num_nodes, undirected, reverse_loops: As for `from_edges`.
            memory_type, memory_location: As for `from_edges`.
        """
        options = BuildOptions(
            False, memory_type, memory_location, bool(undirected), bool(reverse_loops)
        )
        values = num_nodes, weight, edge_time, node_time
        return cls(_assemble(comm, "Graph.from_local_edges", (src, dst), values, options))

    @classmethod
    def from_csc(
        cls,
        comm: Communicator,
        offsets: ArrayLike,
        sources: ArrayLike,
        *,
        weight: ArrayLike = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph in which v's in-neighbours are sources[offsets[v] : offsets[v + 1]].

        Collective. Every rank passes the same arrays, memory maps or tables, and reads only its own
        part.

        Args:
            comm: The ranks that hold the graph.
            offsets: One for each node and one more, rising from 0 to the number of edges.
            sources: Each edge's source, in order of target.
            weight: A number for each edge, in the order of `sources`.
            memory_type: As for `from_edges`.
            memory_location: "cpu" or "cuda".

        Raises:
            InvalidIdError: A source is no node.
            InvalidValueError: The offsets fall, or do not span the sources.
        """
        job = job_of(comm, "Graph.from_csc")
        with job.section("Graph.from_csc"):
            placement = choose_placement(job, "Graph.from_csc", memory_type, memory_location)
            return cls(Topology.plain(copy_csc(job, placement, offsets, sources, weight)))

    @classmethod
    def from_file(
        cls,
        comm: Communicator,
        path: PathLike,
        *,
        num_nodes: int | None = None,
        weight: str | int | None = None,
        undirected: bool = False,
        relabel: bool | str = False,
        columns: Sequence[str | int] | None = None,
        header: bool | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        skip_rows: int | None = None,
        key: str | None = None,
        layout: str | None = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
    ) -> Self:
        """The graph of a file of edges.

        Collective. Where another reading of the file would fit, it raises, and names the option
        that settles it.

        Args:
            comm: The ranks that hold the graph.
            path: A file, or a glob or folder of text or Parquet parts.
            num_nodes: By default the largest id plus one.
            weight: The column of the weights, by name or position.
            undirected: Adds each edge's reverse, but for self loops.
            relabel: Numbers string or sparse ids in rising order. "text" takes numbers as strings
                too.
            columns: Those of the source and the target, by name or position.
            header: Whether text has one.
            separator: Of text: a character, "::", or " " for any run of spaces and tabs.
            encoding: Of text, by its name in Python.
            skip_rows: The lines of text above the header, or above the first row.
            key: One of the file's arrays.
            layout: Edges are "rows" or "columns", or the file is an adjacency "matrix".
            memory_type: As for `from_edges`.
            memory_location: "cpu" or "cuda".

        Raises:
            WholeStoreError: The file is missing or damaged, or the options leave its reading open.
        """
        job = job_of(comm, "Graph.from_file")
        with job.section("Graph.from_file"):
            placement = choose_placement(job, "Graph.from_file", memory_type, memory_location)
            text = separator, encoding, skip_rows
            options = EdgeOptions(columns, weight, header, key, relabel, num_nodes, layout, *text)
            edges = read_edges(job, placement, path, options)
            return cls(edges.build(bool(undirected)))

    @property
    def num_nodes(self) -> int:
        """The nodes are the ids below this."""
        return self._csc.nodes

    @property
    def num_edges(self) -> int:
        """The directed edges stored, with the reverses that `undirected` has added."""
        return len(self._csc.sources)

    @property
    def node_time(self) -> WholeTensor | None:
        """The table of the nodes' times, if they have any. It must only be read."""
        return self._topology.nodes[0].times

    def in_degree(self, nodes: ArrayLike) -> torch.Tensor:
        """How many edges lead to each node.

        Collective if the graph is.

        Args:
            nodes: Ids, in any shape.

        Returns:
            int64 of that shape, on the rank's device.

        Raises:
            InvalidIdError: An id is no node.
        """
        return self._csc.in_degrees(nodes, self.num_nodes)

    def local_edges(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The edges that this rank holds.

        Returns:
            Their sources, targets and ids, as int64 on the host.
        """
        return self._csc.local_edges()

    def original_ids(self, nodes: ArrayLike) -> np.ndarray:
        """What the file of a relabelled graph called these nodes.

        Collective if the graph is.

        Args:
            nodes: Ids in the graph.

        Returns:
            Integers or strings.

        Raises:
            InvalidValueError: The graph was made without `relabel`.
        """
        return self._ids_of(nodes, None)

    def find_nodes(self, original_ids: ArrayLike) -> torch.Tensor:
        """The nodes of a relabelled graph that its file called so.

        Collective if the graph is.

        Args:
            original_ids: Integers or strings, as in the file.

        Returns:
            Ids in the graph, on the host.

        Raises:
            InvalidIdError: The file had no such id.
            InvalidValueError: The graph was made without `relabel`.
        """
        return self._nodes_of(original_ids, None)

    def random_walks(
        self,
        starts: ArrayLike,
        length: int,
        *,
        p: float = 1.0,
        q: float = 1.0,
        seed: int | None = None,
        weighted: bool = True,
    ) -> torch.Tensor:
        """One walk from each start. Like sampling, a step goes from a node to an in-neighbour.

        Collective if the graph is. Each rank passes starts of its own, or none.

        Args:
            starts: Node ids, which may repeat. Each walker draws independently.
            length: The number of steps.
            p: As in node2vec: a step back to the node before is `p` times less likely.
            q: A step to a node that is no neighbour of the node before is `q` times less likely.
            seed: By default one from this rank's torch generator.
            weighted: Whether steps follow the graph's weights, if it has any.

        Returns:
            int64 of the shape `[len(starts), length + 1]`, on the rank's device. Each row begins
            with its start, and is -1 after a dead end.

        Raises:
            InvalidIdError: A start is no node.
            InvalidValueError: `p` or `q` is not between 0.01 and 100.

        Example:
            >>> ws.Graph.from_edges(comm, [1, 2], [0, 1]).random_walks([0, 1], 2).tolist()
            [[0, 1, 2], [1, 2, -1]]
        """
        return random_walks(self._csc, starts, length, p, q, seed, bool(weighted))

    def __repr__(self) -> str:
        return self._describe(self.num_nodes, self.num_edges)

    @property
    def _csc(self) -> Csc:
        return self._topology.edges[0].csc


def csc_of(graph: object) -> Csc:
    if not isinstance(graph, Graph):
        raise InvalidTypeError(f"graph must be a wholestore Graph, not {type(graph).__name__}")
    return graph._csc  # noqa: SLF001


def _assemble(
    comm: Communicator, operation: str, ends: Any, values: Sequence[Any], options: BuildOptions
) -> Topology:
    given = GraphArrays({None: ends}, *({} if value is None else {None: value} for value in values))
    return assemble(job_of(comm, operation), operation, lambda: given, options)
