"""A trained model's output for every node."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from wholestore._torch import without_grad
from wholestore.apps.training.activity import time_range
from wholestore.apps.training.network import Network
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.loading.layerwise import infer_layerwise
from wholestore.sampling.batch import Batch
from wholestore.table.front.create import create_tensor
from wholestore.table.front.whole_tensor import WholeTensor


@without_grad
def outputs_of(
    comm: Communicator, network: Network, model: Any, kinds: Collection[Any], hidden: bool
) -> dict[Any, WholeTensor]:
    """Collective. For the nodes of these types. `hidden` stops before the last layer."""
    typed, layers = network.topology.typed, len(model.layers)
    if hidden and not typed and layers == 1:
        raise InvalidValueError("a model of one hop has no hidden layer; train with two --fanouts")
    depth = layers - (hidden and not typed)

    def finish(x: Any, kind: Any) -> torch.Tensor:
        if typed:
            return x[kind] if hidden else model.output(x[kind])  # type: ignore[no-any-return]
        return x.relu() if hidden else x  # type: ignore[no-any-return]

    if network.topology.timed or network.settings.sampler == "shadow":
        return {kind: _sampled(comm, network, model, kind, depth, finish) for kind in kinds}

    def layer(index: int, batch: Batch) -> Any:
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
    found = infer_layerwise(network.graph, given, steps, batch_size=size, whole_batch=True)
    return found if typed else {None: found}


def _sampled(
    comm: Communicator, network: Network, model: Any, kind: Any, depth: int, finish: Any
) -> WholeTensor:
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
            memory_type, location = settings.memory.values()
            sizes = len(nodes), rows.shape[1]
            table = create_tensor(comm, memory_type, location, rows.dtype, sizes)
        table.scatter(rows, batch.input_id)
    job_of(comm, "predict").barrier("predict")
    assert table is not None
    return table
