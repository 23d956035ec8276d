"""Sampling one hop, straight from the caller's CSR tables."""

import random
from contextlib import AbstractContextManager

import torch

from wholestore.checks import MAX_IDS, seed_bits, whole_number
from wholestore.compat.wholegraph._checks import ArgumentError, id_vector, left_out
from wholestore.compat.wholegraph.tensor import WholeMemoryTensor, window_of
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.memory.rows import Rows
from wholestore.sampling.engine_types import RandomState
from wholestore.sampling.native_steps import Choice, pick_in, ranges_of


def unweighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """The offsets and the neighbours, and on request their centres' places and their edges'."""
    return weighted_sample_without_replacement(
        wm_csr_row_ptr_tensor,
        wm_csr_col_ptr_tensor,
        None,
        center_nodes_tensor,
        max_sample_count,
        random_seed,
        need_center_local_output,
        need_edge_output,
    )


def weighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    wm_csr_weight_ptr_tensor: WholeMemoryTensor | None,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Edges of weight 0 are picked last. A count of 0 or less takes every edge."""
    starts, columns = wm_csr_row_ptr_tensor, wm_csr_col_ptr_tensor
    weights = wm_csr_weight_ptr_tensor
    runtime = window_of(starts).stored.runtime
    with _before_reading(starts, columns, weights):
        check_csr(starts, columns)
        if weights is not None and weights.shape != columns.shape:
            raise ArgumentError(f"weights must have the shape {columns.shape}, not {weights.shape}")
        nodes = runtime.upload(id_vector(center_nodes_tensor), torch.int64)
        check_nodes("center_nodes_tensor", nodes, starts.shape[0] - 1)
        count = min(whole_number("max_sample_count", max_sample_count, -(2**63)), MAX_IDS)
        seed = seed_bits(random.getrandbits(64) if random_seed is None else random_seed)
    ranges = starts.gather(torch.stack([nodes, nodes + 1], 1).flatten()).view(-1, 2)
    choice = Choice(count if count > 0 else -1, False, RandomState(seed, 0))
    # The draws depend on these. With places for ids, a repeated centre is sampled afresh.
    keys = torch.arange(len(nodes), device=nodes.device)

    with _before_reading(weights, columns):
        _check_ranges(nodes, ranges, columns.shape[0])
        if weights is None:
            picks = pick_in(runtime, keys, ranges, choice)
        else:
            picks = pick_in(runtime, keys, ranges)
    if weights is not None:
        every, values = picks, weights.gather(picks.places, force_dtype=torch.float32)
        with _before_reading(columns):
            view = Rows.of(runtime, _positive(values, every.places)).view
            picks = pick_in(runtime, keys, ranges_of(every.offsets, keys), choice, view)
            picks = picks._replace(places=every.places[picks.places])
    return (
        picks.offsets.int(),
        columns.gather(picks.places),
        *([picks.centres.int()] if need_center_local_output else []),
        *([picks.places] if need_edge_output else []),
    )


def check_csr(starts: WholeMemoryTensor, columns: WholeMemoryTensor) -> None:
    if starts.dim() != 1 or starts.dtype != torch.int64 or starts.shape[0] < 1:
        raise ArgumentError("csr_row_ptr must be 1-D int64, with one entry more than the nodes")
    if columns.dim() != 1 or columns.dtype not in (torch.int32, torch.int64):
        raise ArgumentError("csr_col_ind must be 1-D, and int32 or int64")


def _before_reading(*tensors: WholeMemoryTensor | None) -> AbstractContextManager[None]:
    """A failure reaches the other ranks in the first of these gathers that is collective."""
    given = [tensor for tensor in tensors if tensor is not None]
    shared = next((tensor for tensor in given if tensor.table.collective), given[0])
    return window_of(shared).checking("sample")


def _check_ranges(nodes: torch.Tensor, ranges: torch.Tensor, edges: int) -> None:
    first, end = ranges.unbind(1)
    if len(bad := ((first < 0) | (end < first) | (end > edges)).nonzero()):
        node, span = int(nodes[bad[0, 0]]), ranges[bad[0, 0]].tolist()
        raise InvalidValueError(
            f"csr_row_ptr gives node {node} the edges {span}, of {edges} in all"
        )


def _positive(weights: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    """The core never picks an edge of weight 0, but WholeGraph does once no other is left."""
    if len(bad := (~(weights.isfinite() & (weights >= 0))).nonzero()):
        raise InvalidValueError(
            f"the weight of edge {int(edges[bad[0, 0]])} is {float(weights[bad[0, 0]])} as a "
            "float32; a weight must be finite and not negative"
        )
    return weights.clamp_(min=torch.finfo(torch.float32).tiny)


_ADVICE = "it replays WholeGraph's own generator, and the samples here come from other draws"
generate_random_positive_int_cpu = left_out("generate_random_positive_int_cpu", _ADVICE)
generate_exponential_distribution_negative_float_cpu = left_out(
    "generate_exponential_distribution_negative_float_cpu", _ADVICE
)
