"""Stacks of PyG's layers, one for each hop. Each layer computes only its own block's targets."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch_geometric.nn import GCNConv, SAGEConv

import wholestore as ws
from wholestore.apps.training.settings import DROPOUT, HIDDEN
from wholestore.sampling.adjacency import as_csr


class Gnn(torch.nn.Module):
    def __init__(
        self,
        kind: str,
        features: int,
        outputs: int,
        hops: int,
        hidden: int = HIDDEN,
        dropout: float = DROPOUT,
    ) -> None:
        super().__init__()
        self.normalizes, self.dropout = kind == "gcn", dropout
        widths = itertools.pairwise([features, *[hidden] * (hops - 1), outputs])
        self.layers = torch.nn.ModuleList(
            GCNConv(*pair, normalize=False) if self.normalizes else SAGEConv(*pair)
            for pair in widths
        )

    def forward(
        self,
        x: torch.Tensor,
        blocks: Sequence[ws.Block],
        degree: torch.Tensor | None,
        nodes: torch.Tensor,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The outputs of `nodes`.

        For GCN, `degree` is the count or the weight of each node's in-edges in the whole graph.
        `weights` are those of the first block's edges, with which every other block's begin.
        """
        for depth, block in enumerate(blocks):
            x = self.step(depth, x, block, degree, weights)
        return x.index_select(0, nodes.flatten()).view(*nodes.shape, x.shape[1])

    def step(
        self,
        depth: int,
        x: torch.Tensor,
        block: ws.Block,
        degree: torch.Tensor | None,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if depth > 0:
            x = torch.nn.functional.dropout(x.relu(), self.dropout, self.training)
        layer: Any = self.layers[depth]
        weights = None if weights is None else weights[: block.edge_index.shape[1]]
        if degree is not None and self.normalizes:
            return _gcn(layer, x, block, degree[: block.num_sources].to(x.dtype), weights)
        if weights is not None:
            mean = weighted_means(x, block.edge_index, block.num_targets, weights)
            return layer.lin_l(mean) + layer.lin_r(x[: block.num_targets])  # type: ignore[no-any-return]
        edges = block.adj_t if takes_csr(x) else block.edge_index
        return layer((x, x[: block.num_targets]), edges)  # type: ignore[no-any-return]


class LinkScores(torch.nn.Module):
    """Before a GNN among a class's bases, it scores pairs by the dot product of their outputs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, *inputs: Any) -> torch.Tensor:
        return self.score(*self.ends(*inputs))

    def score(self, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.sum(sources * targets, 1) + self.bias

    def ends(self, *inputs: Any) -> torch.Tensor:
        return super().forward(*inputs)  # type: ignore[no-any-return]


class LinkGnn(LinkScores, Gnn):
    pass


def takes_csr(x: torch.Tensor) -> bool:
    """On a GPU, a CSR tensor costs a sort and a wait for each block."""
    return x.is_cpu


def _gcn(
    layer: GCNConv,
    x: torch.Tensor,
    block: ws.Block,
    degree: torch.Tensor,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """With self loops, and factors with which a layer estimates GCN on the whole graph.

    GCNConv's own factors would use the degrees in the sample, where the outermost nodes have none.
    """
    targets, scale = block.num_targets, (degree + 1).rsqrt()
    means = weighted_means(x, block.edge_index, targets, weights, scale)
    mixed = scale[:targets, None] * (
        means * degree[:targets, None] + scale[:targets, None] * x[:targets]
    )
    return layer.lin(mixed) + layer.bias  # type: ignore[no-any-return]


def weighted_means(
    x: torch.Tensor,
    edges: torch.Tensor,
    targets: int,
    weights: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Of the rows of each target's neighbours, each times its `scale`. Edges are a block's."""
    neighbours, centres = edges
    weights = x.new_ones(len(centres)) if weights is None else weights
    totals = weights.new_zeros(targets).index_add_(0, centres, weights)
    factors = weights / totals.masked_fill_(totals == 0, 1)[centres]
    factors = factors if scale is None else factors * scale[neighbours]
    if not takes_csr(x):
        messages = x[neighbours] * factors[:, None]
        return x.new_zeros(targets, x.shape[1]).index_add_(0, centres, messages)
    starts = torch.searchsorted(centres, torch.arange(targets + 1, device=x.device))
    adjacency = as_csr(starts, neighbours, factors, len(x))
    return torch.sparse.mm(adjacency, x, "sum")  # type: ignore[no-any-return]
