"""Checks of what users pass to a `LinkLoader`."""

import torch

from wholestore.checks import one_of
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.topology import Topology, is_edge_type
from wholestore.loading.loader import Rows
from wholestore.table.front.arguments import ArrayLike, as_tensor, check_ids
from wholestore.table.front.whole_tensor import WholeTensor, read_local


def check_edges(topology: Topology, edges: ArrayLike) -> tuple[int, Rows]:
    """Their type, and a row for each."""
    kind = 0
    if isinstance(edges, tuple) and len(edges) == 2 and is_edge_type(edges[0]):
        kind, edges = topology.edge_type(edges[0]), edges[1]
    elif topology.typed:
        raise InvalidTypeError(f"edges needs an edge type, as in ({topology.edges[0].name}, edges)")
    if isinstance(edges, WholeTensor):
        if edges.dtype not in (torch.int32, torch.int64) or edges.shape[1:] != (2,):
            raise InvalidTypeError(
                f"a table of edges has rows of two int32 or int64, unlike {edges}"
            )
        rows: Rows = edges
        ids = read_local(edges).T
    else:
        if isinstance(edges, list | tuple) and len(edges) == 2 and hasattr(edges[0], "shape"):
            edges = torch.stack([check_ids(ends, "edges").cpu() for ends in edges])
        ids = check_ids(edges, "edges").cpu()
        if ids.dim() != 2 or len(ids) != 2:
            raise InvalidValueError(f"edges must have the shape (2, edges), not {tuple(ids.shape)}")
        rows = ids.T
    for ends, node_type in zip(ids, topology.edges[kind][1:3], strict=True):
        check_nodes("edges", ends, topology.nodes[node_type].size)
    return kind, rows


def check_exclude(
    topology: Topology, edge_type: int, exclude: str | None
) -> list[tuple[int, bool]]:
    """The types to hide the edges from, and whether turned round."""
    if not exclude or one_of("exclude", exclude, ("auto", "self", "reverse")) == "self":
        return [(edge_type, False)] if exclude else []
    if exclude == "auto":
        return topology.with_reverses(edge_type)
    if (reverse := topology.reverse_of(edge_type)) is None:
        raise InvalidValueError(
            f"{topology.edges[edge_type].name} has no reverse type; name one rev_..., or pass "
            "exclude='auto'"
        )
    return [(edge_type, False), (reverse, True)]


def check_labels(labels: ArrayLike, edges: int) -> Rows:
    rows = labels if isinstance(labels, WholeTensor) else as_tensor("labels", labels).cpu()
    if rows.shape[:1] != (edges,):
        raise InvalidValueError(
            f"labels must have a row for each of {edges} edges, not the shape {tuple(rows.shape)}"
        )
    return rows
