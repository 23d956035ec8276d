"""The DTensors of FSDP. Their module is slow to import, and has been if there are any."""

import sys
from typing import Any

import torch

_MODULE = "torch.distributed.tensor"


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def whole(tensor: Any) -> torch.Tensor:
    """Collective for a DTensor. Any other tensor is whole already."""
    result: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return result


def sharded_like(model: Any, tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that every rank has, if `model` is a DTensor."""
    if not is_dtensor(model):
        return tensor
    result: torch.Tensor = sys.modules[_MODULE].distribute_tensor(
        tensor, model.device_mesh, model.placements, src_data_rank=None
    )
    return result
