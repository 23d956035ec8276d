"""The edges for training, validation and testing, and the graph that a model may see of them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import wholestore as ws
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.bindings.graph import draw_below
from wholestore.comm.communicator import job_of
from wholestore.graph.graph import csc_of, topology_of
from wholestore.graph.topology import EdgeType
from wholestore.table.front.whole_tensor import read_local

_PERCENTS = (85, 90)  # where validation and testing begin


class Links(NamedTuple):
    edges: ws.WholeTensor  # E x 2
    times: torch.Tensor | None = None  # in rising order

    @property
    def own(self) -> torch.Tensor:
        return self.edges.local().cpu().long()


def choose_edge_type(settings: Settings, data: TaskData) -> EdgeType | None:
    """None on a plain graph."""
    if not isinstance(data.graph, ws.HeteroGraph):
        if settings.edge_type is not None:
            raise ws.InvalidValueError("--edge-type needs a graph with types")
        return None
    kinds = [kind for kind in data.graph.edge_types if not kind[1].startswith("rev_")]
    names = {f"{k[0]}.{k[1]}" if sum(o[1] == k[1] for o in kinds) > 1 else k[1]: k for k in kinds}
    wanted = settings.edge_type or (next(iter(names)) if len(names) == 1 else data.target)
    if wanted not in names:
        raise ws.InvalidValueError(f"choose the links with --edge-type, among {', '.join(names)}")
    return names[wanted]


def split_links(
    comm: ws.Communicator, settings: Settings, data: TaskData
) -> tuple[ws.Graph | ws.HeteroGraph, EdgeType | None, list[Links]]:
    """Collective. By time, as the files were split, or else at random."""
    graph, kind = data.graph, choose_edge_type(settings, data)
    topology = topology_of(graph)
    csc = topology.edges[topology.edge_type(kind)].csc
    edges = torch.stack(csc.local_edges()[:2], 1)

    def table(own: torch.Tensor) -> ws.WholeTensor:
        return ws.from_local(comm, own, **settings.memory)

    def by_time(own: torch.Tensor, its_times: torch.Tensor) -> Links:
        rising, order = table(its_times)[:].cpu().sort(stable=True)
        places = order.tensor_split(comm.size)[comm.rank]
        return Links(table(table(own).gather(places).cpu()), rising)

    if topology.timed:
        if csc.times is None:
            raise ws.InvalidValueError(f"the graph has times, but its edges {kind} have none")
        times = read_local(csc.times).cpu()
        uses = torch.bucketize(times, _percentiles(comm, times), right=True)
        parts = [by_time(edges[uses == use], times[uses == use]) for use in range(3)]
    elif kind is not None and data.held_out:
        given = (held.get(kind[1]) for held in data.held_out)
        parts = [Links(table(edges)), *(Links(table(edges[:0]) if t is None else t) for t in given)]
    else:
        with job_of(comm, "train").vote("splitting the edges"):
            uses = _draw_uses(edges, csc.nodes, kind is None or kind[0] == kind[2], settings.seed)
        graph = _with_only(comm, settings, graph, kind, edges, uses == 0)
        parts = [Links(table(edges[uses == use])) for use in range(3)]
    if not all(len(part.edges) for part in parts):
        raise ws.InvalidValueError(
            f"{settings.source}: it has too few edges to keep some for validation and testing"
        )
    return graph, kind, parts


def _draw_uses(edges: torch.Tensor, targets: int, of_one_type: bool, seed: int) -> torch.Tensor:
    """An edge goes with its repeats and, within one type of node, with its reverse."""
    first, second = (edges.amin(1), edges.amax(1)) if of_one_type else edges.T
    lots = first * targets + second
    draw_below(100, seed, 0, lots)
    return torch.bucketize(lots, torch.tensor(_PERCENTS), right=True)


def _with_only(
    comm: ws.Communicator,
    settings: Settings,
    graph: ws.Graph | ws.HeteroGraph,
    kind: Any,
    own: torch.Tensor,
    stays: torch.Tensor,
) -> ws.Graph | ws.HeteroGraph:
    """Messages pass along the training edges alone. The old graph is closed."""
    options = {"num_nodes": graph.num_nodes, **settings.memory}
    kept = own[stays].T
    if isinstance(graph, ws.Graph):
        weights = csc_of(graph).weights
        weight = None if weights is None else read_local(weights).cpu()[stays]
        graph.close()
        return ws.Graph.from_local_edges(comm, *kept, weight=weight, **options)
    topology = topology_of(graph)
    edges: dict[Any, Any] = {other: graph.local_edges(other)[:2] for other in graph.edge_types}
    if (reverse := topology.reverse_of(topology.edge_type(kind))) is not None:
        edges[topology.edges[reverse].name] = kept.flip(0)
    graph.close()
    return ws.HeteroGraph.from_local_edges(comm, edges | {kind: kept}, **options)


def _percentiles(comm: ws.Communicator, times: torch.Tensor) -> torch.Tensor:
    """Of all ranks' times, by bisection, so that they do not depend on the number of ranks."""
    rising = times.sort().values

    def up_to(limits: list[int]) -> list[int]:
        counts = torch.searchsorted(rising, torch.tensor(limits), right=True).to(comm.device)
        dist.all_reduce(counts, group=comm.group)
        return list(counts.tolist())

    found, (total,) = [], up_to([2**63 - 1])
    for percent in _PERCENTS:
        low, high = -(2**63), 2**63 - 1
        while low < high:
            middle = (low + high) // 2
            enough = 100 * up_to([middle])[0] > percent * total
            low, high = (low, middle) if enough else (middle + 1, high)
        found.append(low)
    return torch.tensor(found)
