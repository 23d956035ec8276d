"""A trained model's output for every node, and from those each node's best links."""

import functools
from collections.abc import Collection
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.training.activity import time_range
from wholestore.apps.training.network import Network

_NODES_AT_ONCE = 4096  # on each rank


@torch.no_grad()
def outputs_of(
    comm: ws.Communicator, network: Network, model: Any, kinds: Collection[Any], hidden: bool
) -> dict[Any, ws.WholeTensor]:
    """Collective. For the nodes of these types. `hidden` stops before the last layer."""
    typed, layers = network.topology.typed, len(model.layers)
    if hidden and not typed and layers == 1:
        raise ws.InvalidValueError(
            "a model of one hop has no hidden layer; train with two --fanouts"
        )
    depth = layers - (hidden and not typed)

    def finish(x: Any, kind: Any) -> torch.Tensor:
        if typed:
            return x[kind] if hidden else model.output(x[kind])  # type: ignore[no-any-return]
        return x.relu() if hidden else x  # type: ignore[no-any-return]

    if network.topology.timed or network.settings.sampler == "shadow":
        return {kind: _sampled(comm, network, model, kind, depth, finish) for kind in kinds}

    def layer(index: int, batch: ws.Batch) -> Any:
        (block,), last = batch.blocks(), index == depth - 1
        if not typed:
            x = network.scaled(batch.x) if index == 0 else batch.x
            x = model.step(index, x, block, *network.degrees_and_weights(batch, block))
            return finish(x, None) if last else x
        x = model.step(index, {kind: rows.float() for kind, rows in batch.x.items()}, block, {}, {})
        return {kind: finish(x, kind) for kind in kinds} if last else x

    rows, steps = network.rows, [functools.partial(layer, i) for i in range(depth)]
    size = network.settings.batch_size
    given = rows if typed else rows[None]
    found = ws.infer_layerwise(network.graph, given, steps, batch_size=size, whole_batch=True)
    return found if typed else {None: found}


def _sampled(
    comm: ws.Communicator, network: Network, model: Any, kind: Any, depth: int, finish: Any
) -> ws.WholeTensor:
    """As validation does: before each node's time, or for links after all times."""
    settings, topology = network.settings, network.topology
    nodes = torch.arange(topology.nodes[topology.node_type(kind)].size)
    time = time_range(topology)[1] if settings.task == "link" and topology.timed else None
    table = None
    for batch in network.batches(kind, nodes, time):
        x, blocks, of_nodes, _, more = network.inputs_of_seeds(batch, kind)
        for index, block in enumerate(blocks[:depth]):
            x = model.step(index, x, block, of_nodes, more)
        rows = finish(x, kind)[: batch.batch_size]
        if table is None:
            sizes = len(nodes), rows.shape[1]
            table = ws.create_tensor(comm, dtype=rows.dtype, sizes=sizes, **settings.memory)
        table.scatter(rows, batch.input_id, assume_unique=True)
    comm.barrier()
    assert table is not None
    return table


def best_links(
    comm: ws.Communicator,
    network: Network,
    edge_type: Any,
    sources: ws.WholeTensor,
    targets: ws.WholeTensor,
    count: int,
    keep_existing: bool,
) -> tuple[ws.WholeTensor, ws.WholeTensor]:
    """Collective. The products and the targets for each source, with -1 where none is left."""
    edges = network.topology.edges[network.topology.edge_type(edge_type)]
    # A graph holds in-edges, so the reversed one gives each source's targets.
    ends = [ids[: 0 if keep_existing else None] for ids in edges.csc.local_edges()[1::-1]]
    nodes_in_all = max(len(sources), len(targets))
    reverse = ws.Graph.from_local_edges(comm, ends[0], ends[1], num_nodes=nodes_in_all)
    del ends
    sampler, sizes = ws.NeighborSampler(reverse, [-1]), (len(sources), min(count, len(targets)))
    products = ws.create_tensor(comm, "auto", "cpu", torch.float32, sizes)
    chosen = ws.create_tensor(comm, "auto", "cpu", torch.int64, sizes)
    for first in range(0, len(sources), _NODES_AT_ONCE * comm.size):
        everyones = torch.arange(first, min(first + _NODES_AT_ONCE * comm.size, len(sources)))
        nodes = everyones.tensor_split(comm.size)[comm.rank]
        hop = sampler.one_hop(nodes)
        linked = [its.tolist() for its in hop.neighbors.cpu().split(hop.offsets.diff().tolist())]
        if edges.source == edges.target:
            linked = [[*its, node] for its, node in zip(linked, nodes.tolist(), strict=False)]
        scores, ids = targets.topk(sources.gather(nodes), sizes[1], exclude=linked[: len(nodes)])
        products.scatter(scores, nodes)
        chosen.scatter(ids, nodes)
    comm.barrier()
    reverse.close()
    return products, chosen
