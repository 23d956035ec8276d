"""Exact outputs for every node, one layer at a time."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from wholestore._torch import without_grad
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.graph import topology_of
from wholestore.graph.hetero import AnyGraph
from wholestore.graph.topology import Topology, unwrapped, wrapped
from wholestore.loading.node_loader import NodeLoader
from wholestore.memory.partition import Partition
from wholestore.memory.row_format import RowFormat
from wholestore.nn.embedding import Embedding
from wholestore.sampling.batch_maker import Sample
from wholestore.sampling.sampler import NeighborSampler, maker_of
from wholestore.table.front.create import build
from wholestore.table.front.whole_tensor import WholeTensor

OPERATION = "infer_layerwise"

Layer = Callable[..., Any]
_DEPTH = 4  # as in a partial of a function that uses a list of modules


@without_grad
def infer_layerwise(
    graph: AnyGraph,
    x: Any,
    layers: Iterable[Layer],
    *,
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None,
    batch_size: int = 1024,
    whole_batch: bool = False,
) -> Any:
    """Each node's exact output, from all of its neighbours, one layer at a time.

    Collective. The layers run without gradients and in `eval()` mode, and get their own modes
    back. Where a layer is a function or a method, that goes for the modules that it refers to.

    Args:
        graph: A `Graph` or a `HeteroGraph`.
        x: A table or an embedding with a row for each node. On a typed graph, a dict by node type.
        layers: Each is called as `layer((sources, targets), edge_index)`, as PyG's `SAGEConv` is.
            On a typed graph it takes both as dicts by edge type and gives a dict by node type, as
            `HeteroConv` does.
        activation: Comes between the layers.
        batch_size: The nodes that a rank computes at a time.
        whole_batch: Calls `layer(batch)` instead, with a batch of one hop that has `x` and `e_id`.

    Returns:
        A table that is placed like the graph, or a dict of them by node type.

    Raises:
        InvalidValueError: A layer gives the wrong number of rows, or the graph has times, with
            which one output for each node would draw on its future.

    Example:
        >>> from torch_geometric.nn import SAGEConv
        >>> graph = ws.Graph.from_edges(comm, [1, 2, 3], [0, 0, 1])
        >>> x = ws.from_tensor(comm, torch.randn(4, 8))
        >>> ws.infer_layerwise(graph, x, [SAGEConv(8, 2).to(comm.device)]).shape
        torch.Size([4, 2])
    """
    with Explaining(OPERATION):
        topology = topology_of(graph)
    with topology.job.vote(OPERATION) as vote:
        if topology.timed:
            raise InvalidValueError(
                "the graph has times, and a node has no one output for all of them; sample with "
                "temporal=, or make the graph without times"
            )
        if not (layers := list(layers)):
            raise InvalidValueError("layers is empty")
        if isinstance(x, Mapping) != topology.typed:
            raise InvalidTypeError("x must be a table, or for a typed graph a dict of them by type")
        vote.signature = f"{len(layers)} layers"
    tables = {kind: t.table if isinstance(t, Embedding) else t for kind, t in wrapped(x).items()}
    sampler = NeighborSampler(graph, [-1], edge_ids=whole_batch)
    as_batch = maker_of(sampler, OPERATION).as_batch

    for depth, layer in enumerate(layers, 1):

        def compute(sample: Sample, kind: Any, layer: Layer = layer, depth: int = depth) -> Any:
            out = layer(as_batch(*sample)) if whole_batch else layer(*_arguments(topology, sample))
            out = out.get(kind) if topology.typed else out
            is_hidden = out is not None and depth < len(layers)
            return activation(out) if activation and is_hidden else out

        with ExitStack() as spent, _evaluating([*layers, activation]):
            for table in tables.values() if depth > 1 else ():
                spent.callback(table.close)
            tables = _outputs(topology, sampler, tables, compute, batch_size)
    return unwrapped(tables)


class _SampleLoader(NodeLoader):
    def _hand_out(self, sample: Sample) -> Sample:
        return sample


def _outputs(
    topology: Topology,
    sampler: NeighborSampler,
    inputs: dict[Any, WholeTensor],
    compute: Callable[[Sample, Any], torch.Tensor | None],
    batch_size: int,
) -> dict[Any, WholeTensor]:
    """Of one layer, for the node types that it gives any."""
    job, placement = topology.job, topology.edges[0].csc.stored("offsets").placement
    features: Any = {kind: {"x": table} for kind, table in inputs.items()}
    options: Any = {"batch_size": batch_size, "features": features}
    outputs = {}
    with ExitStack() as undo:
        for kind, count, *_ in topology.nodes:
            seeds = {kind: torch.arange(count, device=CPU)}
            samples: Iterable[Any] = _SampleLoader(sampler, seeds, shuffle=False, seed=0, **options)
            for sample in samples:
                ids = sample.fields["input_id"]
                rows = _checked(topology, functools.partial(compute, sample, kind), len(ids))
                if rows is None:
                    continue
                if kind not in outputs:
                    row = RowFormat(rows.dtype, tuple(rows.shape[1:]))
                    owners = Partition.even(count, job.size)
                    outputs[kind] = build(job, OPERATION, placement, owners, row)
                    undo.callback(outputs[kind].close)
                outputs[kind].scatter(rows, ids, assume_unique=True)
        job.barrier(OPERATION)  # the next layer reads what other ranks wrote
        undo.pop_all()
    return outputs


def _checked(
    topology: Topology, compute: Callable[[], torch.Tensor | None], targets: int
) -> torch.Tensor | None:
    """Computes outside the vote, since a layer may make collective calls of its own."""
    rows, failure = None, None
    try:
        rows = compute()
    except Exception as error:
        failure = error
    with topology.job.vote(OPERATION) as vote:
        if failure is not None:
            raise failure
        if rows is not None and len(rows) != targets:
            raise InvalidValueError(f"a layer gave {len(rows)} rows for {targets} targets")
        vote.signature = "" if rows is None else f"{rows.shape[1:]}, {rows.dtype}"
    return rows


def _arguments(topology: Topology, sample: Sample) -> tuple[Any, Any]:
    """The rows of both ends, and the edges, for the types whose ends have rows."""
    x, (nodes, edges, _) = sample.features.get("x", {}), sample.subgraph
    rows, ends = {}, {}
    for (name, source, target, _), its in zip(topology.edges, edges, strict=True):
        sources, targets = (x.get(topology.nodes[end].name) for end in (source, target))
        if sources is not None and targets is not None:
            rows[name], ends[name] = (sources, targets[: nodes[target].counts[0]]), its.ends
    return unwrapped(rows), unwrapped(ends)


@contextmanager
def _evaluating(callables: Iterable[object]) -> Iterator[None]:
    """Puts the modules behind the callables in `eval()` mode, and then each in its own again."""
    roots = list(dict.fromkeys(_modules_behind(callables, _DEPTH)))
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        # Parents come before their children, whose modes they overwrite.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _modules_behind(values: Iterable[object], depth: int) -> Iterator[torch.nn.Module]:
    for value in values:
        if isinstance(value, torch.nn.Module):
            yield value
        elif depth:
            yield from _modules_behind(_used_by(value), depth - 1)


def _used_by(value: object) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        used = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                used.append(cell.cell_contents)
        return *used, *map(value.__globals__.get, value.__code__.co_names)
    if isinstance(value, list | tuple | dict):
        return filter(callable, value.values() if isinstance(value, dict) else value)
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return filter(callable, getattr(value, "__dict__", {}).values())
