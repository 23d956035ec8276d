"""PyG's `model.inference(loader)`, which by itself accepts no loader but PyG's own."""

import functools
from contextlib import closing
from typing import Any

import torch
from torch_geometric.nn.models.basic_gnn import BasicGNN

from wholestore.errors import InvalidValueError
from wholestore.graph.graph import Graph
from wholestore.integrations.pyg.loaders import NeighborLoader, setup_of
from wholestore.loading.layerwise import infer_layerwise
from wholestore.sampling.batch import Batch

_pygs_own = BasicGNN.inference


@functools.wraps(_pygs_own)
def _inference(model: BasicGNN, loader: Any, *arguments: Any, **options: Any) -> Any:
    infer = _infer_on_all_ranks if isinstance(loader, NeighborLoader) else _pygs_own
    return infer(model, loader, *arguments, **options)


def _infer_on_all_ranks(
    model: BasicGNN,
    loader: NeighborLoader,
    device: Any = None,
    embedding_device: Any = "cpu",
    progress_bar: bool = False,
    cache: bool = False,
) -> torch.Tensor:
    """Collective. Every rank gets the outputs of all nodes, in the order of their ids."""
    setup = setup_of(loader)
    maker, x = setup.maker, setup.features.tables().get("x")
    exact = maker.plan.fanouts == ((-1,),) and not (maker.plan.temporal or maker.plan.weighted)
    if not exact or x is None or len(loader.dataset) != maker.topology.nodes[0].size:
        raise InvalidValueError(
            "inference: it needs a loader of all nodes of a graph without types, with `x`, "
            "num_neighbors=[-1], and no times or weights; see also ws.infer_layerwise"
        )
    if model.jk_mode not in (None, "last"):
        raise InvalidValueError(f"inference: jk={model.jk_mode!r} needs all layers at once")

    def layer(depth: int, batch: Batch) -> Any:
        inputs = batch.x.to(device), batch.edge_index.to(device)
        return model.inference_per_layer(depth, *inputs, batch.batch_size)

    layers = [functools.partial(layer, depth) for depth in range(model.num_layers)]
    with closing(infer_layerwise(Graph(maker.topology), x, layers, whole_batch=True)) as outputs:
        rows: torch.Tensor = outputs[:].to(embedding_device)
    return rows


def teach_inference() -> None:
    BasicGNN.inference = _inference
