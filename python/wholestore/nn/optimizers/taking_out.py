"""Taking the tables that a row optimizer trains out of the groups of torch's optimizers."""

import functools
from collections.abc import Container, Mapping
from typing import Any

import torch

from wholestore.nn.optimizers.torch_optimizers import watch_optimizer
from wholestore.nn.optimizers.torch_state import parameters_of
from wholestore.nn.weights.weight import weights_in


def take_out(optimizer: torch.optim.Optimizer, owned: Container[object]) -> list[list[int]]:
    """Listed twice, a table would count twice for whatever clips or saves all the groups."""
    taken_out = []
    for group in optimizer.param_groups:
        places = [place for place, parameter in enumerate(group["params"]) if parameter in owned]
        for place in reversed(places):
            optimizer.state.pop(group["params"].pop(place), None)
            if "param_names" in group:
                del group["param_names"][place]
        taken_out.append(places)
    if any(taken_out):
        optimizer.register_load_state_dict_pre_hook(functools.partial(without_tables, taken_out))
    if not getattr(optimizer, "_steps_rows", False) and weights_in(parameters_of(optimizer)):
        watch_optimizer(optimizer)
    return taken_out


def without_tables(taken_out: list[list[int]], optimizer: torch.optim.Optimizer, saved: Any) -> Any:
    """For a state that was saved while the groups still listed the tables, or their anchors."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= {*saved}:
        return saved
    groups, dropped = [dict(group) for group in saved["param_groups"]], set()
    for group, own, places in zip(groups, optimizer.param_groups, taken_out, strict=False):
        if places and len(group["params"]) == len(own["params"]) + len(places):
            dropped |= {group["params"][place] for place in places}
            for name in {"params", "param_names"} & group.keys():
                group[name] = [item for at, item in enumerate(group[name]) if at not in places]
    state = {index: value for index, value in saved["state"].items() if index not in dropped}
    return {**saved, "state": state, "param_groups": groups}
