"""An optimizer's state, as a checkpoint is to fill it."""

from itertools import chain
from typing import Any

import torch

from wholestore.nn.optimizers.combined import Combined
from wholestore.nn.optimizers.groups import parameters_of
from wholestore.nn.optimizers.torch_optimizers import watch_optimizer, without_tables
from wholestore.nn.optimizers.torch_state import new_state
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import decode
from wholestore.table.front.dtensors import is_dtensor

_TABLE = object()


def watch_tables(thing: object) -> list[torch.optim.Optimizer]:
    """Returns the torch optimizers in it that list a table."""
    while isinstance(getattr(thing, "optimizer", None), torch.optim.Optimizer):
        if not isinstance(thing, torch.optim.Optimizer):  # such as a scheduler
            return []
        thing = thing.optimizer  # type: ignore[attr-defined]  # of a trainer's wrapper
    inner = thing.optimizers if isinstance(thing, Combined) else [thing]
    found = [
        optimizer
        for optimizer in inner
        if isinstance(optimizer, torch.optim.Optimizer)
        and not getattr(optimizer, "_steps_rows", False)
        and weights_in(parameters_of(optimizer))
    ]
    for optimizer in found:
        watch_optimizer(optimizer)
    return found


def as_listed(optimizer: torch.optim.Optimizer, saved: Any) -> Any:
    """The saved state without the tables that a `Combined` has taken out of the groups."""
    return without_tables(getattr(optimizer, "taken_out", []), optimizer, saved)


def state_to_fill(optimizer: torch.optim.Optimizer, node: Any) -> Any:
    """Collective. Its state dict, numbered as the saved one, and with a table for each saved table.

    torch's optimizers make their state only in a step. The optimizer itself does not change here.
    """
    watch_tables(optimizer)
    own = optimizer.state_dict()
    saved = as_listed(optimizer, decode(node, lambda tag, _: _TABLE if tag == "table" else None))
    if not (isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys() & own.keys()):
        return own
    ours, theirs = ([group["params"] for group in each["param_groups"]] for each in (own, saved))
    if list(map(len, ours)) != list(map(len, theirs)):
        return own
    listed = [(group, p) for group in optimizer.param_groups for p in group["params"]]
    states = {}
    for (group, weight), index, saved_index in zip(
        listed, chain(*ours), chain(*theirs), strict=True
    ):
        states[saved_index] = state = own["state"].get(index, {})
        if isinstance(weight, Weight) and not weight.trained.owners:
            states[saved_index] = {
                name: state[name].table
                if hasattr(state.get(name), "table")
                else new_state(group, weight, name)
                for name, value in saved["state"].get(saved_index, {}).items()
                if value is _TABLE
            }
    return {**own, "state": states}


def has_saved_shapes(manifest: Manifest, thing: object, node: Any) -> bool:
    """torch's optimizers take any state, and would fail only at their next step."""
    if not isinstance(thing, torch.optim.Optimizer):
        return True
    saved = decode(node, lambda tag, a: tag == "tensor" and manifest.array(a).shape)
    groups = thing.param_groups, as_listed(thing, saved)["param_groups"]
    ours, theirs = ([group["params"] for group in each] for each in groups)
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(
        value in ((), parameter.shape)
        for parameter, index in zip(chain(*ours), chain(*theirs), strict=True)
        for value in saved["state"].get(index, {}).values()
        if isinstance(value, tuple)
        and not (isinstance(parameter, Weight) and parameter.trained.owners)
    )


def sharded_state(manifest: Manifest, thing: object, node: Any) -> dict[str, torch.Tensor]:
    """Under FSDP, new DTensors for the saved state, which torch would leave whole on each rank."""
    if not isinstance(thing, torch.optim.Optimizer):
        return {}
    parameters = list(chain(*(group["params"] for group in thing.param_groups)))
    if not any(map(is_dtensor, parameters)):
        return {}
    saved = decode(node, lambda tag, array: manifest.array(array) if tag == "tensor" else None)
    indices = chain(*(group["params"] for group in saved["param_groups"]))
    return {
        array.name: torch.empty_like(parameter, dtype=array.dtype, requires_grad=False)
        for parameter, index in zip(parameters, indices, strict=False)  # the optimizer checks them
        if is_dtensor(parameter)
        for array in saved["state"].get(index, {}).values()
        if isinstance(array, SavedArray) and array.shape == parameter.shape
    }
