"""The tables that one of torch's optimizers lists, and its state in tables beside them."""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import optim

from wholestore.errors import InvalidValueError
from wholestore.nn.optimizers.groups import Group, parameters_of
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.shard_tensor import ShardTensor, load_rows
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import Table

_ELEMENTWISE = (
    *(optim.SGD, optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)

# The state that torch does not begin with zeros, and the setting that it begins with.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}


@dataclass(eq=False)
class ListedWeight:
    """Where an optimizer lists a table, and what stands there during a step."""

    group: Group
    index: int
    weight: Weight
    stand_in: torch.Tensor = field(default_factory=lambda: torch.nn.Parameter(torch.empty(0)))
    shards: dict[str, torch.Tensor] = field(default_factory=dict)  # of the state, as they were lent
    moves: bool = False
    leader: int | None = None  # the rank whose copy counts, if some have not stepped theirs
    writes: int = 0  # the table's count of them, when its rows were copied

    @property
    def table(self) -> Table:
        return self.weight.trained.table


def places_in(optimizer: optim.Optimizer) -> Iterator[ListedWeight]:
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if isinstance(parameter, Weight):
                yield ListedWeight(group, index, parameter)


def steps_by_shard(optimizer: optim.Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return any(inspect.unwrap(kind.step) is step for kind in _ELEMENTWISE)


def shard_state(optimizer: optim.Optimizer) -> None:
    """Collective. Moves whole state into tables, as its next step would."""
    for place in places_in(optimizer) if steps_by_shard(optimizer) else ():
        state_in_tables(optimizer, place)


def state_in_tables(optimizer: optim.Optimizer, place: ListedWeight) -> dict[str, WholeTensor]:
    state, tables = optimizer.state.get(place.weight, {}), {}
    for name in sorted(state):
        if isinstance(state[name], torch.Tensor) and state[name].dim():
            tables[name] = _as_table(optimizer, place, name, state[name])
            state[name] = ShardTensor(tables[name])
    return tables


def _as_table(
    optimizer: optim.Optimizer, place: ListedWeight, name: str, value: torch.Tensor
) -> WholeTensor:
    """Collective. State that was loaded, or that the optimizer was made with, is whole."""
    if isinstance(value, ShardTensor) and table_of(value.table, name) in place.table.companions:
        return value.table
    if value.shape != place.weight.shape:
        raise InvalidValueError(
            f"step: {type(optimizer).__name__} has a {name} of {tuple(value.shape)} for a "
            f"table of {tuple(place.weight.shape)}; if ws.optim trained the table when this "
            "state was saved, make that optimizer too"
        )
    load_rows(kept := new_state(place.group, place.weight, name), value, name)
    return kept


def new_state(group: Group, weight: Weight, name: str) -> WholeTensor:
    """Collective. Rows that the table gains later begin as torch's state does."""
    first, table = float(group.get(_FIRST_VALUES.get(name, ""), 0)), weight.trained.table
    with table.job.section("step"):
        return front_of(table.beside("step", table.row, first))


def add_saving_hooks(optimizer: optim.Optimizer) -> None:
    optimizer.register_state_dict_pre_hook(_before_saving)
    lifted: dict[Weight, dict[str, ShardTensor]] = {}
    optimizer.register_load_state_dict_pre_hook(functools.partial(_lift_tables, lifted))
    optimizer.register_load_state_dict_post_hook(functools.partial(_put_tables_back, lifted))


def _before_saving(optimizer: optim.Optimizer) -> None:
    for weight in weights_in(parameters_of(optimizer)):
        if weight.trained.owners:
            optimizer.state.pop(weight, None)
        for name, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, ShardTensor):  # whose table may have grown since
                optimizer.state[weight][name] = ShardTensor(value.table)


def _lift_tables(
    lifted: dict[Weight, dict[str, ShardTensor]], optimizer: optim.Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    """torch would cast each to its parameter's device and dtype, and so read it whole."""
    lifted.clear()
    states = dict(saved["state"])
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for parameter, index in zip(parameters_of(optimizer), indices, strict=False):
        if isinstance(parameter, Weight) and index in states:
            state = states.pop(index)
            if not parameter.trained.owners:
                tables = {
                    n: v for n, v in state.items() if isinstance(v, WholeTensor | ShardTensor)
                }
                states[index] = {name: state[name] for name in state if name not in tables}
                lifted[parameter] = {
                    n: v if isinstance(v, ShardTensor) else ShardTensor(v)
                    for n, v in tables.items()
                }
    return {**saved, "state": states}


def _put_tables_back(
    lifted: dict[Weight, dict[str, ShardTensor]], optimizer: optim.Optimizer
) -> None:
    while lifted:
        weight, tables = lifted.popitem()
        optimizer.state[weight].update(tables)
