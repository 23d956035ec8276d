"""What each layer of a model needs of a batch.

A batch's edges lie in order of hop and of target, so a layer's edges are a prefix of them, and
its targets and sources are prefixes of the nodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from wholestore.graph.topology import end_types, unwrapped, wrapped
from wholestore.sampling.adjacency import as_csr


class _Prefix(NamedTuple):
    """Of the edges of one type."""

    edge_index: torch.Tensor
    e_id: torch.Tensor | None
    targets: int
    sources: int


class Block:
    """One layer's edges, from the batch's first `num_sources` nodes to its first `num_targets`.

    `edge_index` and `e_id` are views of the batch's. On a typed graph, each field is a dict by
    type. A layer takes it as in `conv((x, x[: block.num_targets]), block.adj_t)`.
    """

    num_targets: Any
    num_sources: Any
    edge_index: Any
    e_id: Any

    def __init__(
        self,
        targets: dict[Any, int],
        sources: dict[Any, int],
        edges: dict[Any, _Prefix],
        dtype: torch.dtype,
    ) -> None:
        self.num_targets, self.num_sources = unwrapped(targets), unwrapped(sources)
        self._edges, self._dtype = edges, dtype
        self._adj_t: Any = None
        self.edge_index = self._each(lambda prefix: prefix.edge_index)
        ids = {kind: prefix.e_id for kind, prefix in edges.items() if prefix.e_id is not None}
        self.e_id = unwrapped(ids) if ids else None

    @property
    def adj_t(self) -> Any:
        """The edges as a CSR tensor of ones, with a row for each target.

        A row's columns are not sorted. They repeat where the graph repeats an edge, or with
        `replace`. On a GPU its products use a merged copy, since cuSPARSE takes no repeats.
        """
        if self._adj_t is None:
            self._adj_t = self._each(self._as_csr)
        return self._adj_t

    def __repr__(self) -> str:
        edges = self._each(lambda prefix: prefix.edge_index.shape[1])
        return f"Block(sources={self.num_sources}, targets={self.num_targets}, edges={edges})"

    def _each(self, value: Callable[[_Prefix], object]) -> Any:
        return unwrapped({kind: value(prefix) for kind, prefix in self._edges.items()})

    def _as_csr(self, prefix: _Prefix) -> torch.Tensor:
        columns, rows = prefix.edge_index
        starts = torch.searchsorted(rows, torch.arange(prefix.targets + 1, device=rows.device))
        return as_csr(starts, columns, torch.ones_like(columns, dtype=self._dtype), prefix.sources)


def blocks_of(
    edge_index: Any,
    e_id: Any,
    node_counts: Any,
    edge_counts: Any,
    by_hop: bool,
    by_target: bool,
    dtype: torch.dtype,
) -> list[Block]:
    """From a batch's fields. Only edges that are not `by_target` are sorted, and so copied."""
    edges, ids = dict(wrapped(edge_index)), dict(wrapped(e_id))
    node_counts, edge_counts = wrapped(node_counts), wrapped(edge_counts)
    for kind, ends in () if by_target else edges.items():
        order = _order_of(ends[1])
        edges[kind] = torch.stack([row.index_select(0, order) for row in ends])
        ids[kind] = None if ids.get(kind) is None else ids[kind].index_select(0, order)

    def block(hops: int) -> Block:
        targets = {kind: sum(counts[:hops]) for kind, counts in node_counts.items()}
        sources = {kind: sum(counts[: hops + 1]) for kind, counts in node_counts.items()}
        prefixes = {}
        for kind, ends in edges.items():
            count, its_ids = sum(edge_counts[kind][:hops]), ids.get(kind)
            its_ids = None if its_ids is None else its_ids[:count]
            source, target = end_types(kind)
            prefixes[kind] = _Prefix(ends[:, :count], its_ids, targets[target], sources[source])
        return Block(targets, sources, prefixes, dtype)

    layers = len(next(iter(node_counts.values()))) - 1
    if not by_hop:
        return [block(layers + 1)] * layers
    return [block(hops) for hops in range(layers, 0, -1)]


def _order_of(targets: torch.Tensor) -> torch.Tensor:
    """They lie in a few sorted runs, which NumPy merges and torch would sort anew."""
    if targets.is_cpu:
        return torch.from_numpy(targets.numpy().argsort(kind="stable"))
    return targets.argsort(stable=True)
