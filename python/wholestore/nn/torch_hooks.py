"""The hooks by which tables work with torch's modules, optimizers, DDP, FSDP and checkpoints."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wholestore import _torch, _torch_patches
from wholestore.nn.optimizers.groups import parameters_of
from wholestore.nn.optimizers.torch_optimizers import before_step, take_out
from wholestore.nn.optimizers.torch_state import shard_state
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.front.shard_tensor import ShardTensor, load_rows


@functools.cache
def watch_torch() -> None:
    register_module_parameter_registration_hook(_when_given_parameter)
    register_module_module_registration_hook(_when_wrapped)
    register_optimizer_step_pre_hook(before_step)
    _torch_patches.around_fsdps_grouping(_leave_out_of_fsdp)
    _torch_patches.around_making_state_to_load(_make_state_to_load)


def add_state_hooks(module: torch.nn.Module) -> None:
    """Its state dict then shows each of its own tables as a shard, and loads are collective."""
    if not _torch.has_state_hook(module, _show_shards):
        module.register_state_dict_post_hook(_show_shards)
        module.register_load_state_dict_pre_hook(_load_tables)


def remove_state_hooks(module: torch.nn.Module) -> None:
    _torch.remove_state_hooks(module, _show_shards, _load_tables)


def _when_given_parameter(module: torch.nn.Module, name: str, parameter: object) -> None:
    if isinstance(parameter, Weight):
        add_state_hooks(module)


def _own_weights(module: torch.nn.Module, prefix: str) -> dict[str, Weight]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {prefix + name: weight for name, weight in named if isinstance(weight, Weight)}


def _show_shards(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, weight in _own_weights(module, prefix).items():
        if isinstance(state.get(name), Weight) and state[name] is not weight:  # as by keep_vars
            state[name] = ShardTensor(weight.table)


def _load_tables(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """torch then copies or assigns each weight to itself."""
    for name, weight in _own_weights(module, prefix).items():
        if name in state:
            given = state[name]
            if isinstance(given, Weight):
                given = given.table if given.table is weight.table else ShardTensor(given.table)
            load_rows(weight.table, given, name)
            state[name] = weight


def _when_wrapped(parent: torch.nn.Module, _: str, module: torch.nn.Module | None) -> None:
    """DDP is to pass over the tables, whose steps average their gradients."""
    if module is None or not isinstance(parent, DistributedDataParallel):
        return
    named = module.named_parameters(remove_duplicate=False)
    if names := [name for name, parameter in named if isinstance(parameter, Weight)]:
        from wholestore.nn.join.block import watch_joins  # which imports this module

        _torch_patches.hide_from_ddp(parent, names)
        watch_joins()


def _leave_out_of_fsdp(
    parameters: list[torch.Tensor], param_dtype: torch.dtype | None
) -> list[torch.Tensor]:
    """They are sharded already. Their lookups follow FSDP's mixed precision."""
    for weight in weights_in(parameters):
        if param_dtype is not None and weight.is_floating_point():
            weight.trained.set_lookup_dtype(param_dtype)
    return [parameter for parameter in parameters if not isinstance(parameter, Weight)]


def _make_state_to_load(
    torchs: Callable[[torch.optim.Optimizer], None], optimizer: torch.optim.Optimizer
) -> None:
    """Collective. A load fills only the state that is there, which torch makes by an idle step.

    It makes none if any state or gradient exists, as a row optimizer's and a table's always do.
    """
    if not weights_in(parameters_of(optimizer)):
        return torchs(optimizer)
    for inner in getattr(optimizer, "optimizers", [optimizer]):
        if not getattr(inner, "_steps_rows", False):
            # The helpers find a group by its parameters, and would confuse two that share one.
            take_out(inner, {w for w in weights_in(parameters_of(inner)) if w.trained.owners})
            if not any(inner.state.values()):
                _step_idly(inner)
            shard_state(inner)
    return None


def _step_idly(optimizer: torch.optim.Optimizer) -> None:
    moving = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    gradients = [parameter.grad for parameter in moving]
    groups = [group for group in optimizer.param_groups if "lr" in group]
    rates = [group["lr"] for group in groups]
    try:
        for parameter in moving:
            parameter.grad = torch.zeros_like(parameter)
        for group in groups:
            group["lr"] = 0 * group["lr"]
        optimizer.step()
    finally:
        for parameter, gradient in zip(moving, gradients, strict=True):
            parameter.grad = gradient
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
