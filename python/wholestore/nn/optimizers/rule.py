"""An optimizer's step and its tables, as the core takes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from wholestore.bindings.constants import Rule
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.table import Table

Number = float | torch.Tensor


class UpdateRule(NamedTuple):
    """What a parameter group does to a row. optimizer.hpp describes the numbers and the states."""

    kind: Rule
    learning_rate: Number
    rate_decay: Number = 0.0
    weight_decay: Number = 0.0
    epsilon: Number = 0.0
    beta1: Number = 0.0
    beta2: Number = 0.0
    decoupled: bool = False
    # The names of the state's tables.
    mean: str | None = None
    squares: str | None = None
    row_steps: str | None = None
    row_powers: str | None = None
    on_device: torch.Tensor | None = None  # the settings, if the GPU is to read its own

    @property
    def settings(self) -> tuple[Number, ...]:
        """The fields of `Settings`."""
        return self[1:7]

    @property
    def states(self) -> tuple[str | None, ...]:
        return self[8:12]


class TrainedTable(NamedTuple):
    """A table that an optimizer trains."""

    tables: tuple[Table | None, ...]  # itself, and then one for each of its rule's `states`
    state: dict[str, Any]  # which counts its "step"
    group: int  # the place of its rule
    step_on_device: torch.Tensor | None = None

    @classmethod
    def of(
        cls,
        table: Table,
        rule: UpdateRule,
        tables: Mapping[str, Any],
        state: dict[str, Any],
        group: int = 0,
    ) -> Self:
        beside = [None if name is None else table_of(tables[name], name) for name in rule.states]
        return cls((table, *beside), state, group)
