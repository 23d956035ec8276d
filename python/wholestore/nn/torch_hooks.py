"""The hooks by which torch's modules, DDP and optimizers work with tables."""

import functools
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wholestore import _torch
from wholestore.nn.optimizers.torch_optimizers import before_step
from wholestore.nn.parallel.torch_distributed import leave_tables_out, make_state_to_load
from wholestore.nn.weights.weight import Weight
from wholestore.table.front.shard_tensor import ShardTensor, load_rows


@functools.cache
def watch_torch() -> None:
    register_module_parameter_registration_hook(_when_given_parameter)
    register_module_module_registration_hook(_when_wrapped)
    register_optimizer_step_pre_hook(before_step)
    _torch.around_fsdps_grouping(leave_tables_out)
    _torch.around_making_state_to_load(make_state_to_load)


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
        from wholestore.nn.parallel.join import (
            watch_joins,  # which needs the modules, as they do this
        )

        _torch.hide_from_ddp(parent, names)
        watch_joins()
