"""FSDP's tensors in a checkpoint, which holds them whole, as it does any dense tensor."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

from wholestore.comm.job import Job
from wholestore.device.host import CPU, make_room
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import decode
from wholestore.persist.writing.own_rows import Shard
from wholestore.table.front.dtensors import is_dtensor, whole


def room_to_join(job: Job, dtensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """On rank 0. It belongs in a vote, since no rank may fail between the all-gathers."""
    if job.rank > 0 or not dtensors:
        return {}
    make_room(sum(each.numel() * each.dtype.itemsize for each in dtensors.values()))
    return {name: torch.empty(t.shape, dtype=t.dtype, device=CPU) for name, t in dtensors.items()}


def joined(dtensors: Mapping[str, Any], room: Mapping[str, torch.Tensor]) -> dict[str, Shard]:
    """Collective. One at a time, so that a GPU never holds more."""
    for name, dtensor in dtensors.items():
        tensor = whole(dtensor)
        if name in room:
            room[name].copy_(tensor)
    return {name: Shard.of(tensor) for name, tensor in room.items()}


def sharded_state(manifest: Manifest, thing: object, entry: Any) -> dict[str, torch.Tensor]:
    """New DTensors for an optimizer's saved state, which torch would leave whole on each rank."""
    if not isinstance(thing, torch.optim.Optimizer):
        return {}
    parameters = list(chain(*(group["params"] for group in thing.param_groups)))
    if not any(map(is_dtensor, parameters)):
        return {}
    saved = decode(entry["value"], lambda tag, array: (array,) if tag == "tensor" else None)
    indices = chain(*(group["params"] for group in saved["param_groups"]))
    made = {}
    for parameter, index in zip(parameters, indices, strict=False):  # the optimizer checks them
        for value in saved["state"].get(index, {}).values() if is_dtensor(parameter) else ():
            if isinstance(value, tuple) and manifest.layout(value[0])[1] == parameter.shape:
                dtype = manifest.layout(value[0])[0]
                made[value[0]] = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    return made
