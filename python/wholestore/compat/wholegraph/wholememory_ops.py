"""Gather and scatter as functions."""

import torch

from wholestore.compat.wholegraph.tensor import WholeMemoryTensor


def wholememory_gather_forward_functor(
    wholememory_tensor: WholeMemoryTensor,
    indices_tensor: torch.Tensor,
    requires_grad: bool = False,
    torch_output_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    rows = wholememory_tensor.gather(indices_tensor, force_dtype=torch_output_dtype)
    return rows.requires_grad_(requires_grad)


def wholememory_scatter_functor(
    input_tensor: torch.Tensor, indices_tensor: torch.Tensor, wholememory_tensor: WholeMemoryTensor
) -> None:
    wholememory_tensor.scatter(input_tensor, indices_tensor)
