"""From the arrays that users pass to the tables of a graph, with or without types."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

import torch

from wholestore.checks import MAX_ROWS, whole_number
from wholestore.comm.job import Job
from wholestore.errors import Explaining, InvalidValueError
from wholestore.graph.build import build_csc, nodes_needed
from wholestore.graph.csc import EDGE_TABLES, Csc
from wholestore.graph.edge_list import EdgeList, as_edge_list, check_columns
from wholestore.graph.edge_values import check_times, time_table, with_times
from wholestore.graph.topology import NodeSet, Topology, end_types
from wholestore.memory.partition import Partition
from wholestore.memory.placement import choose_placement
from wholestore.table.front.arguments import ArrayLike
from wholestore.table.front.whole_tensor import WholeTensor


class GraphArrays(NamedTuple):
    """Each is a dict by type. A plain graph's one type is None."""

    edges: Mapping[Any, tuple[ArrayLike, ArrayLike]]
    num_nodes: Mapping[Any, int]
    weight: Mapping[Any, ArrayLike]
    edge_time: Mapping[Any, ArrayLike]
    node_time: Mapping[Any, ArrayLike]

    def node_types(self) -> list[Any]:
        ends = [end for kind in self.edges for end in end_types(kind)]
        return list(dict.fromkeys([*ends, *self.num_nodes]))


class BuildOptions(NamedTuple):
    in_full: bool  # whether every rank passes all edges, or its own
    memory_type: str
    memory_location: str
    undirected: bool = False
    reverse_loops: bool = False


def assemble(
    job: Job, operation: str, read: Callable[[], GraphArrays], options: BuildOptions
) -> Topology:
    """Collective. `read()` checks the arguments, inside the first vote."""
    with job.section(operation), ExitStack() as undo:
        topology = _assemble(job, operation, read, options, undo)
        undo.pop_all()
    return topology


def _assemble(
    job: Job,
    operation: str,
    read: Callable[[], GraphArrays],
    options: BuildOptions,
    undo: ExitStack,
) -> Topology:
    with job.vote(operation) as vote:
        given = read()
        if given.edge_time and given.node_time:
            raise InvalidValueError("a graph has edge_time or node_time, but not both")
        parts = {kind: _own_edges(job, given, kind, options.in_full) for kind in given.edges}
        times = {kind: check_times("node_time", t, None, "") for kind, t in given.node_time.items()}
        most = vote.greatest(*_least_counts(given, parts, times))
        shape = [(kind, kind in given.edge_time, note) for kind, (_, _, note) in parts.items()]
        sizes = {kind: int(count) for kind, count in given.num_nodes.items()}
        vote.signature = f"{shape}, num_nodes={sizes}, node_time for {list(times)}"
    counts = dict(zip(given.node_types(), most.value, strict=True))
    with job.vote(operation):
        for kind, its_times in times.items():
            with _naming(kind):
                check_times("node_time", its_times, counts[kind], "nodes")
    placement = choose_placement(job, operation, options.memory_type, options.memory_location)

    def table_of_times(own: torch.Tensor) -> WholeTensor:
        return undo.enter_context(closing(time_table(job, operation, placement, own)))

    def undoable(csc: Csc) -> Csc:
        for table in csc.tables().values():
            undo.callback(table.close)
        return csc

    node_times = {
        kind: table_of_times(its[slice(*Partition.even(len(its), job.size).range_of(job.rank))])
        for kind, its in times.items()
    }
    build = functools.partial(
        build_csc, job, undirected=options.undirected, reverse_loops=options.reverse_loops
    )
    by_type = {}
    for kind, (edges, edge_times, _) in parts.items():
        source, target = end_types(kind)
        name = operation if kind is None else f"{operation} of {' '.join(kind)}"
        csc = undoable(build(name, placement, edges, counts[target], num_sources=counts[source]))
        table = node_times.get(source) if edge_times is None else table_of_times(edge_times)
        if table is not None:
            spent = [t for name, t in csc.tables().items() if name in EDGE_TABLES]
            csc = undoable(with_times(operation, csc, table, edge_times is None))
            for unsorted in spent + [table] * (edge_times is not None):
                unsorted.close()
        by_type[kind] = csc
    nodes = (NodeSet(kind, count, node_times.get(kind)) for kind, count in counts.items())
    return Topology.of(nodes, by_type)


def _own_edges(
    job: Job, given: GraphArrays, kind: Any, in_full: bool
) -> tuple[EdgeList, torch.Tensor | None, str]:
    """This rank's edges and their times, and what must be the same on every rank."""
    with _naming(kind):
        columns = check_columns(*given.edges[kind], given.weight.get(kind))
        count, note = len(columns["src"]), ""
        first, end = Partition.even(count, job.size).range_of(job.rank) if in_full else (0, count)
        edges = as_edge_list(**{name: c[first:end] for name, c in columns.items()}, first=first)
        if in_full and job.size > 1:
            note = f"{count} edges whose ids sum to {[_sum(columns[n]) for n in ('src', 'dst')]}"
        if kind not in given.edge_time:
            return edges, None, note
        times = check_times("edge_time", given.edge_time[kind], count, "edges")
        return edges, times[first:end], note


def _least_counts(
    given: GraphArrays,
    parts: Mapping[Any, tuple[EdgeList, Any, str]],
    times: Mapping[Any, torch.Tensor],
) -> list[int]:
    """The nodes of each type, as far as this rank can tell."""
    counts = {kind: len(times.get(kind, ())) for kind in given.node_types()}
    for kind, (edges, _, _) in parts.items():
        for end, ids in zip(end_types(kind), edges[:2], strict=True):
            if end not in given.num_nodes:
                counts[end] = max(counts[end], nodes_needed(ids))
    for kind, count in given.num_nodes.items():
        counts[kind] = whole_number("num_nodes", count, 0, MAX_ROWS - 1)
    return list(counts.values())


def _naming(kind: Any) -> Any:
    return nullcontext() if kind is None else Explaining(repr(kind))


def _sum(ids: torch.Tensor) -> int:
    # torch would first copy int32 to int64.
    return int(ids.numpy().sum(dtype="int64") if ids.is_cpu else ids.sum())
