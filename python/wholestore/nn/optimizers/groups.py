"""An optimizer's parameter groups, and their settings."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch

from wholestore.checks import one_of
from wholestore.errors import InvalidValueError

Group = dict[str, Any]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_settings(group: Group) -> None:
    one_of("reduce", group["reduce"], ("mean", "sum"))
    sizes = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value")
    limits = [(name, group[name], math.inf) for name in sizes if name in group]
    if "alpha" in group:
        limits.append(("alpha", group["alpha"], 1))
    if "betas" in group:
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise InvalidValueError(f"betas must be two numbers, not {group['betas']!r}")
        limits += [("each of betas", beta, 1) for beta in group["betas"]]
    for name, value, end in limits:
        if not isinstance(value, numbers.Real | torch.Tensor) or not 0 <= float(value) < end:
            raise InvalidValueError(f"{name} must be at least 0 and below {end}, not {value!r}")


def describe_settings(group: Group, names: Iterable[str]) -> str:
    """For a vote's signature, since ranks whose settings differ would update their rows unalike."""
    return ", ".join([f"{name}={_plain(group[name])}" for name in names])


def _plain(value: Any) -> object:
    if isinstance(value, float | str | bool):
        return value
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, numbers.Real | torch.Tensor) else value
