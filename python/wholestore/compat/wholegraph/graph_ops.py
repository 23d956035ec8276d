"""Operations on a sampled graph."""

import torch

from wholestore.compat.wholegraph._checks import ArgumentError, id_vector
from wholestore.device.select import select_runtime
from wholestore.errors import Explaining
from wholestore.graph.csc import check_nodes
from wholestore.sampling.native_steps import append_new

_ID_BOUND = 2**60


def append_unique(
    target_node_tensor: torch.Tensor,
    neighbor_node_tensor: torch.Tensor,
    need_neighbor_raw_to_unique: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """The targets and then the other neighbours, and on request each neighbour's place in that."""
    with Explaining("append_unique"):
        given = id_vector(target_node_tensor), id_vector(neighbor_node_tensor)
        runtime = select_runtime(given[1].device, 0)
        targets, neighbours = map(runtime.upload, given)
        check_nodes("target_node_tensor", targets, _ID_BOUND)
        check_nodes("neighbor_node_tensor", neighbours, _ID_BOUND)
        nodes, places = append_new(runtime, targets, neighbours, _ID_BOUND)
    nodes = nodes.to(torch.promote_types(targets.dtype, neighbours.dtype))
    return (nodes, places.int()) if need_neighbor_raw_to_unique else nodes


def add_csr_self_loop(
    csr_row_ptr_tensor: torch.Tensor, csr_col_ptr_tensor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Puts a loop first in each row, even in one that has a loop already."""
    with Explaining("add_csr_self_loop"):
        starts, columns = id_vector(csr_row_ptr_tensor), id_vector(csr_col_ptr_tensor)
        if not len(starts) or starts[0] or starts[-1] != len(columns) or (starts.diff() < 0).any():
            raise ArgumentError(f"csr_row_ptr_tensor must rise from 0 to {len(columns)}")
    nodes = torch.arange(len(starts), dtype=starts.dtype, device=starts.device)
    new_starts = starts + nodes
    new_columns = columns.new_empty(len(columns) + len(starts) - 1)
    is_loop = torch.zeros_like(new_columns, dtype=torch.bool)
    is_loop[new_starts[:-1]] = True
    new_columns[is_loop], new_columns[~is_loop] = nodes[:-1].to(columns.dtype), columns
    return new_starts, new_columns
