"""WholeGraph's optimizers as update rules of the core, over states in WholeGraph's own form."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from wholestore import InvalidValueError
from wholestore.bindings import constants
from wholestore.checks import one_of
from wholestore.nn.optimizers.rule import UpdateRule

_DEFAULTS: dict[str, dict[str, float]] = {
    "sgd": {},
    "adam": {"epsilon": 1e-8, "beta1": 0.9, "beta2": 0.999, "adam_w": 0},
    "adagrad": {"epsilon": 1e-8},
    "rmsprop": {"epsilon": 1e-8, "alpha": 0.99},
}
# The field of UpdateRule for each state.
_STATES: dict[str, dict[str, str]] = {
    "sgd": {},
    "adam": {"m": "mean", "v": "squares", "beta12t": "row_powers"},
    "adagrad": {"state_sum": "squares"},
    "rmsprop": {"v": "squares"},
}


class OptimizerRule:
    def __init__(self, kind: str, given: Mapping[str, float]) -> None:
        self._kind = one_of("optimizer_type", kind, _DEFAULTS)
        defaults = {"weight_decay": 0, **_DEFAULTS[kind]}
        for name in given:
            one_of(f"a parameter of {kind}", name, defaults)
        self._values = {
            name: check_number(name, value) for name, value in {**defaults, **given}.items()
        }
        self.state_names = list(_STATES[kind])

    def for_step(self, rate: float) -> UpdateRule:
        values = self._values
        names: dict[str, Any] = {field: name for name, field in _STATES[self._kind].items()}
        return UpdateRule(
            constants.Rule[self._kind.upper()],
            rate,
            weight_decay=values["weight_decay"],
            epsilon=values.get("epsilon", 0.0),
            beta1=values.get("beta1", 0.0),
            beta2=values.get("beta2", values.get("alpha", 0.0)),
            decoupled=values.get("adam_w", 0) > 0.5,
            **names,
        )


def check_number(name: str, value: object) -> float:
    """As a float32, which is what WholeGraph computes with."""
    end = 1 if name in ("beta1", "beta2", "alpha") else math.inf
    if (
        not isinstance(value, numbers.Real | torch.Tensor)
        or not 0 <= np.float32(float(value)) < end
    ):
        raise InvalidValueError(f"{name} must be at least 0 and below {end}, not {value!r}")
    return float(np.float32(float(value)))
