"""What a model is given of a graph, alike in training and in prediction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import wholestore as ws
from wholestore.apps.migration.runs import hide_own_outcomes
from wholestore.apps.training.activity import Activity
from wholestore.apps.training.design import Design
from wholestore.apps.training.models import Gnn, LinkGnn
from wholestore.apps.training.scaling import rescale
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.apps.training.typed_model import DirectLinkGnn, TypedGnn, TypedLinkGnn
from wholestore.graph.graph import csc_of, topology_of
from wholestore.table.front.whole_tensor import read_local

ModelInputs = tuple[Any, ...]
Places = Sequence[tuple[Any, torch.Tensor]]  # of nodes in a batch, with their type


def name_of_rows(kind: str | None) -> str:
    """That of a node type's learned rows in a checkpoint."""
    return "rows" if kind is None else f"rows of {kind}"


class Network:
    def __init__(
        self,
        comm: ws.Communicator,
        settings: Settings,
        design: Design,
        data: TaskData,
        learned: Mapping[Any, ws.Embedding],
    ) -> None:
        """Collective."""
        self.settings, self.design, self.data, self.graph = settings, design, data, data.graph
        self.topology = topology = topology_of(data.graph)
        if topology.timed and settings.sampler == "shadow":
            raise ws.InvalidValueError("--sampler shadow takes no graph with times")
        if topology.typed and settings.model != "sage":
            raise ws.InvalidValueError(f"--model {settings.model} takes no graph with types")
        if topology.typed and design.weighted:
            raise ws.InvalidValueError("a graph with types can have no weights")
        frozen = {kind: ws.Embedding(x).requires_grad_(False) for kind, x in data.features.items()}
        self.rows = {kind: (frozen | dict(learned))[kind] for kind in design.widths}
        self.learned = {name_of_rows(kind): rows for kind, rows in learned.items()}
        kind = ws.ShadowSampler if settings.sampler == "shadow" else ws.NeighborSampler
        options: Any = {"seed": settings.seed, "edge_ids": design.weighted}
        options |= {"temporal": "last"} if topology.timed else {}
        self.sampler = kind(data.graph, settings.fanouts, **options)
        self._columns = torch.tensor(design.columns, device=comm.device)
        self._activity = Activity(topology, design.edge_types, design.windows)
        self._weights = _weights_of(comm, settings, data.graph) if design.weighted else None

    def make_model(self) -> Any:
        settings, design, links = self.settings, self.design, self.settings.task == "link"
        outputs = settings.hidden if links else len(design.typical)
        sizes = outputs, len(settings.fanouts), settings.hidden, settings.dropout
        if not self.topology.typed:
            return (LinkGnn if links else Gnn)(settings.model, design.widths[None], *sizes)
        arguments = design.widths, design.edge_types, *sizes, self._activity.widths, design.learned
        if design.ends:
            return DirectLinkGnn(design.ends[0], design.ends[1], *arguments)
        return (TypedLinkGnn if links else TypedGnn)(*arguments)

    def typed(self, kind: Any, value: Any) -> Any:
        """Seeds or edges as a loader takes them."""
        return (kind, value) if self.topology.typed else value

    def batches(self, kind: Any, nodes: torch.Tensor, time: int | None) -> Iterator[ws.Batch]:
        """Collective. These nodes at that time, or before their own. Each call draws alike."""
        times = (
            times_before(self.graph, kind, nodes) if time is None else torch.full_like(nodes, time)
        )
        seeds = self.typed(kind, nodes)
        return iter(ws.NodeLoader(self.sampler, seeds, seed_time=times, **self.settings.loading))

    def scaled(self, rows: torch.Tensor) -> torch.Tensor:
        """A batch's own copy of rows of a plain graph, as the first layer takes them."""
        return rescale(rows.float(), self._columns) if self.design.columns else rows.float()

    def degrees_and_weights(self, batch: ws.Batch, outermost: ws.Block) -> tuple[Any, Any]:
        """Collective. As a plain graph's model takes them."""
        graph, needs_degrees = self.graph, self.settings.model == "gcn"
        if self._weights is None:
            counts = needs_degrees and isinstance(graph, ws.Graph)
            return graph.in_degree(batch.n_id) if counts else None, None  # type: ignore[call-arg]
        of_nodes, of_edges = self._weights
        return of_nodes[batch.n_id] if needs_degrees else None, of_edges[outermost.e_id]

    def inputs(self, batch: ws.Batch, places: Places) -> ModelInputs:
        """Collective."""
        blocks = batch.blocks()
        if not self.topology.typed:
            x = self.scaled(self.rows[None](batch.n_id, dtype=torch.float32))
            nodes = torch.stack([index for _, index in places]).squeeze(0)
            degrees, weights = self.degrees_and_weights(batch, blocks[0])
            return x, blocks, degrees, nodes, weights
        by_type = {k: rows(batch.n_id[k], dtype=torch.float32) for k, rows in self.rows.items()}
        hide_own_outcomes(self.data, by_type, batch.batch_size)
        ages = {}
        for kind, _, times, _ in self.topology.nodes:
            if times is not None:
                seeds = batch.seed_time[batch.batch[kind]]
                ages[kind] = (seeds - times.gather(batch.n_id[kind])).clamp(min=0).float()
        return by_type, blocks, ages, places, self._activity.of(batch)

    def inputs_of_seeds(self, batch: ws.Batch, kind: Any) -> ModelInputs:
        """Collective."""
        places = torch.arange(batch.batch_size, device=batch.input_id.device)
        return self.inputs(batch, [(kind, places)])


def times_before(graph: ws.Graph | ws.HeteroGraph, kind: Any, nodes: Any) -> torch.Tensor | None:
    """Collective. What has a node's own time is part of its outcome, and must not be seen."""
    if not (topology := topology_of(graph)).timed:
        return None
    if (times := topology.nodes[topology.node_type(kind)].times) is None:
        raise ws.InvalidValueError("the graph has times, so the nodes to predict need them too")
    return times.gather(nodes).cpu() - 1


def _weights_of(
    comm: ws.Communicator, settings: Settings, graph: Any
) -> tuple[ws.WholeTensor, ws.WholeTensor]:
    """Collective. The weight of each node's in-edges, and each edge's by its id."""
    csc = csc_of(graph)
    assert csc.weights is not None
    own, degrees = read_local(csc.weights).cpu(), csc.local_degrees()
    sums = own.new_zeros(len(degrees)).index_add_(0, torch.repeat_interleave(degrees), own)
    by_id = ws.create_tensor(comm, dtype=own.dtype, sizes=(len(csc.sources),), **settings.memory)
    by_id.scatter(own, read_local(csc.edge_ids).cpu())
    comm.barrier()
    return ws.from_local(comm, sums, **settings.memory), by_id


def cache_by_degree(
    comm: ws.Communicator,
    x: ws.WholeTensor,
    graph: ws.Graph | ws.HeteroGraph,
    node_type: str | None,
    ratio: float,
) -> None:
    """Collective. A node is sampled through its out-edges, so those are what ranks it."""
    x.set_cache_policy(ws.CachePolicy(ratio=ratio))
    topology = topology_of(graph)
    degrees = torch.zeros(len(x), dtype=torch.int64, device=comm.device)
    for edges in topology.edges:
        if edges.source == topology.node_type(node_type):
            degrees += read_local(edges.csc.sources).bincount(minlength=len(x)).to(comm.device)
    dist.all_reduce(degrees, group=comm.group)
    x.warm(degrees.argsort(descending=True, stable=True))
    x.stats(reset=True)


def hit_rate(x: ws.WholeTensor) -> float | None:
    """None where no row went through a cache."""
    stats = x.stats()
    asked = stats.cache_hits + stats.cache_misses
    return stats.cache_hits / asked if asked else None
