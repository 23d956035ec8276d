"""GraphSAGE for typed graphs: each type of node and edge has weights of its own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import SAGEConv

import wholestore as ws
from wholestore.apps.training.models import LinkScores, takes_csr, weighted_means
from wholestore.graph.topology import EdgeType

ByType = dict[str, torch.Tensor]

_FREQUENCIES = (0.25, 0.5, 1.0, 2.0)  # over the logarithm of an age, so that its unit is no matter
_CORRECTION = 0.3  # keeps the untrained layers from drowning small rows


class TypedLayer(nn.Module):
    def __init__(self, nodes: Sequence[str], edges: Sequence[EdgeType], width: int) -> None:
        super().__init__()
        self.node_types, self.edge_types = list(nodes), list(edges)
        self.roots = nn.ModuleList(nn.Linear(width, width) for _ in nodes)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in nodes)
        self.messages = nn.ModuleList(
            SAGEConv(width, width, root_weight=False, bias=False) for _ in edges
        )

    def forward(self, x: ByType, block: ws.Block) -> ByType:
        targets = {kind: x[kind][: block.num_targets[kind]] for kind in self.node_types}
        sums = {kind: root(targets[kind]) for kind, root in zip(targets, self.roots, strict=True)}
        for kind, message in zip(self.edge_types, self.messages, strict=True):
            if block.edge_index[kind].numel():
                edges = (block.adj_t if takes_csr(x[kind[0]]) else block.edge_index)[kind]
                sums[kind[2]] = sums[kind[2]] + message((x[kind[0]], targets[kind[2]]), edges)
        return {kind: norm(sums[kind]).relu() for kind, norm in zip(sums, self.norms, strict=True)}


class TypedGnn(nn.Module):
    def __init__(
        self,
        features: Mapping[str, int],
        edges: Sequence[EdgeType],
        outputs: int,
        hops: int,
        hidden: int,
        dropout: float,
        counts: Mapping[str, int],
        learned: Collection[str],
    ) -> None:
        """`counts` has the width of the activity of each type of node that has any."""
        super().__init__()
        self.node_types, self.dropout = list(features), nn.Dropout(dropout)
        self.inputs = nn.ModuleList(nn.Linear(width, hidden) for width in features.values())
        self.ages = nn.Linear(2 * len(_FREQUENCIES), hidden, bias=False)
        self.layers = nn.ModuleList(TypedLayer(self.node_types, edges, hidden) for _ in range(hops))
        self.head = nn.Linear(hidden, outputs)
        self.activity_widths, self.learned_types = dict(counts), list(learned)
        self.activities = nn.ModuleList(nn.Linear(width, hidden) for width in counts.values())

    def forward(
        self,
        x: ByType,
        blocks: Sequence[ws.Block],
        ages: ByType,
        nodes: Sequence[tuple[str, torch.Tensor]],
        activity: ByType,
    ) -> torch.Tensor:
        """The outputs of one or two lists of nodes. An age is the time from a node to its seed."""
        for depth, block in enumerate(blocks):
            x = self.step(depth, x, block, ages, activity)
        outputs = [self.output(x[kind].index_select(0, places)) for kind, places in nodes]
        return torch.stack(outputs).squeeze(0)

    def output(self, rows: torch.Tensor) -> torch.Tensor:
        """From what the last step gave."""
        return self.head(rows)  # type: ignore[no-any-return]

    def step(
        self, depth: int, x: ByType, block: ws.Block, ages: ByType, activity: ByType
    ) -> ByType:
        if depth == 0:
            x = {kind: f(x[kind]) for kind, f in zip(self.node_types, self.inputs, strict=True)}
            for kind, its in ages.items():
                angles = its.log1p()[:, None] * its.new_tensor(_FREQUENCIES)
                x[kind] = x[kind] + self.ages(torch.cat([angles.sin(), angles.cos()], 1))
            for kind, encode in zip(self.activity_widths, self.activities, strict=True):
                x[kind][: len(activity[kind])] += encode(activity[kind])
        else:
            x = {kind: self.dropout(rows) for kind, rows in x.items()}
        return self.layers[depth](x, block)  # type: ignore[no-any-return]


class TypedLinkGnn(LinkScores, TypedGnn):
    """The layers alone, as release 0.1 trained them."""


class DirectLinkGnn(TypedLinkGnn):
    """Learned rows and recent popularity reach the output directly, and the layers correct them.

    Behind the layers' biases and norms, small rows make all nodes look alike, and nothing is
    learned. So an output begins as a node's row plus the mean of its neighbours', as in matrix
    factorization. Each step carries that sum beside its own result.
    """

    def __init__(self, source: str, target: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.source, self.target, self.popularity = source, target, None
        if target in self.activity_widths:
            width = self.activity_widths[target]
            # A pair's score starts with the logarithm of its target's recent count of edges. With
            # one type, the source's count multiplies that.
            total = 0.5 if source == target else 2.0
            self.popularity = nn.Parameter(torch.full((width,), total / width))

    def step(
        self, depth: int, x: ByType, block: ws.Block, ages: ByType, activity: ByType
    ) -> ByType:
        if depth == 0:
            direct = self._direct(x, block, activity)
        else:
            x, direct = ({k: rows.chunk(2, 1)[half] for k, rows in x.items()} for half in (0, 1))
        x = super().step(depth, x, block, ages, activity)
        return {kind: torch.cat([rows, direct[kind][: len(rows)]], 1) for kind, rows in x.items()}

    def output(self, rows: torch.Tensor) -> torch.Tensor:
        hidden, direct = rows.chunk(2, 1)
        return direct + _CORRECTION * super().output(hidden)

    def _direct(self, x: ByType, block: ws.Block, activity: ByType) -> ByType:
        width, counts = self.head.in_features, block.num_targets
        sums = {kind: rows.new_zeros(counts[kind], width) for kind, rows in x.items()}
        for kind in self.learned_types:
            sums[kind] = sums[kind] + x[kind][: counts[kind]]
        for kind, edges in block.edge_index.items():
            if kind[0] in self.learned_types and edges.numel():
                sums[kind[2]] = sums[kind[2]] + weighted_means(x[kind[0]], edges, counts[kind[2]])
        if self.popularity is not None:
            for kind in (self.source, self.target):
                sums[kind][:, -1] = float(kind == self.source)
            recent = activity[self.target]
            sums[self.target][: len(recent), -1] += recent @ self.popularity
        return sums
