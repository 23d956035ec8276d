"""The calls that `block.py` announces: each as JSON, and as a rank with no batch makes it."""

import functools
import gc
import inspect
import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from wholestore._torch import with_grad_mode
from wholestore.errors import InvalidValueError
from wholestore.nn.join.announced import CONTINUED
from wholestore.nn.lookups import lookup
from wholestore.nn.lookups.bag_arguments import Bags
from wholestore.nn.lookups.table_set import TableSet, WeightUse
from wholestore.nn.optimizers.clip import agree_on_clipping
from wholestore.nn.optimizers.groups import parameters_of
from wholestore.nn.optimizers.row_optimizer import RowOptimizer
from wholestore.nn.optimizers.torch_optimizers import follow_step
from wholestore.nn.weights.table_gradient import TableGradient, norms_of, overflows
from wholestore.nn.weights.trainable import Trainable
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.table import Table

Repeat = Callable[[], object]


class Announcements:
    """For a model's weights. `describe_x` takes a call's arguments, and `prepare_x` its result."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._places: dict[Trainable | Table, int] = {}
        for place, weight in reversed(list(enumerate(weights))):
            self._places[weight.trained] = self._places[weight.trained.table] = place
        self._stepped: dict[str, torch.optim.Optimizer] = {}
        self._has_forgotten = False

    def describer(self, name: str, args: Any, kwargs: Any) -> Callable[[], list[Any]] | None:
        """For when the call turns out to be collective. None for the rest of an announced one."""
        if name == CONTINUED:
            return None
        tracks = torch.is_grad_enabled()

        def describe() -> list[Any]:
            try:
                method = getattr(self, f"describe_{name}")
                return [name, tracks, *with_grad_mode(tracks, method, *args, **kwargs)]
            except LookupError:
                return ["unknown", "a call on a table outside the model"]

        return describe

    def prepared(self, name: str, *description: Any) -> Repeat:
        if name == "unknown":
            raise InvalidValueError(
                f"it is out of batches, and cannot take part in {description[0]}. It follows only "
                "the model's lookups, clipping by norm, a GradScaler and steps; do the rest "
                "outside join()"
            )
        if not self._has_forgotten:  # as in torch, it adds nothing to the others' gradients
            self._has_forgotten = True
            for weight in self._weights:
                weight.trained.forget()
        tracks, *arguments = description
        repeat = getattr(self, f"prepare_{name}")(*arguments)
        return functools.partial(with_grad_mode, tracks, repeat)

    def describe_rows(
        self, use: WeightUse, _: object, dtype: torch.dtype | None = None, *__: Any
    ) -> Any:
        dtype = dtype or use.trained.lookup_dtype or use.trained.table.row.dtype
        return self._described(use), use.trained.requires_grad, str(dtype).removeprefix("torch.")

    def prepare_rows(self, use: list[Any], trains: bool, dtype: str) -> Repeat:
        function = lookup.look_up if trains else lookup.gather
        return functools.partial(function, self._use(use), self._no_ids(), getattr(torch, dtype))

    def describe_gather(self, *args: Any) -> Any:
        use, _, dtype = self.describe_rows(*args)
        return use, False, dtype

    prepare_gather = prepare_rows

    def describe_set(
        self, prepared: TableSet, operation: str, check: Any, gathers: Any = ()
    ) -> Any:
        if gathers:
            raise LookupError
        uses, weighs = list(map(self._described, prepared.uses())), None
        with suppress(Exception):  # which the call itself raises on all ranks
            given = prepared.inspect(check)
            weighs = None if given.weights is None else given.weighs  # they decide who pools
        return operation, uses, prepared.modes, prepared.record.trains, weighs

    def prepare_set(
        self, operation: str, uses: Any, modes: list[str], trains: bool, weighs: bool | None
    ) -> Repeat:
        prepared, ids = TableSet(list(map(self._use, uses)), modes), self._no_ids()
        weights = None if weighs is None else ids.float().requires_grad_(weighs)
        empty = [Bags(ids, (0,), 1, None, weights if mode == "sum" else None) for mode in modes]
        return lambda: prepared.forward(
            operation, lambda: empty, trains and torch.is_grad_enabled()
        )

    def describe_norms(self, operation: str, gradients: Any, order: Any, *_: Any) -> Any:
        return operation, [(self._places[g.table], g.averaged) for g in gradients], str(order)

    def prepare_norms(self, operation: str, tables: Any, order: str) -> Repeat:
        return functools.partial(norms_of, operation, self._no_gradients(tables), float(order))

    def describe_overflows(self, operation: str, gradients: Any, *_: Any, **__: Any) -> Any:
        return self.describe_norms(operation, gradients, None)[:2]

    def prepare_overflows(self, operation: str, tables: Any) -> Repeat:
        return functools.partial(overflows, operation, self._no_gradients(tables))

    def describe_clipping(self, _: object, settings: str) -> Any:
        return [settings]

    def prepare_clipping(self, settings: str) -> Repeat:
        return functools.partial(agree_on_clipping, self._weights, settings)

    def describe_step(self, stepping: Any) -> Any:
        optimizer = getattr(stepping, "optimizer", stepping)
        self._stepped[name := self._name(optimizer)] = optimizer
        settings = [
            {key: _plain(value) for key, value in group.items() if _is_number(value)}
            for group in optimizer.param_groups
        ]
        scaler = {name: getattr(optimizer, name, None) for name in ("found_inf", "grad_scale")}
        return name, settings, {n: float(value) for n, value in scaler.items() if value is not None}

    def prepare_step(self, name: str, settings: list[Any], scaler: dict[str, float]) -> Repeat:
        if name not in self._stepped:  # this rank had no batch at all
            found = [each for each in _live_objects() if self._is_named(each, name)]
            if len(found) != 1:
                raise InvalidValueError(f"it has {len(found)} optimizers like the others', not one")
            self._stepped[name] = found[0]
        return functools.partial(_step_tables, self._stepped[name], settings, scaler)

    def _name(self, optimizer: torch.optim.Optimizer) -> str:
        places = [self._places[w.trained] for w in weights_in(parameters_of(optimizer))]
        return f"{type(optimizer).__module__}.{type(optimizer).__name__}{places}"

    def _is_named(self, thing: Any, name: str) -> bool:
        if not issubclass(type(thing), torch.optim.Optimizer) or "state" not in vars(thing):
            return False
        weights = weights_in(parameters_of(thing))
        return all(w.trained in self._places for w in weights) and self._name(thing) == name

    def _described(self, use: WeightUse) -> list[Any]:
        """An alias of a weight counts as the weight."""
        return [self._places.get(use.trained, self._places[use.trained.table]), *use[1:]]

    def _use(self, described: list[Any]) -> WeightUse:
        return WeightUse(self._weights[described[0]].trained, *described[1:])

    def _no_ids(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.int64, device=self._weights[0].device)

    def _no_gradients(self, tables: Any) -> list[TableGradient]:
        return [TableGradient(self._weights[n].trained.table, averaged) for n, averaged in tables]


def _live_objects() -> list[Any]:
    """With those that `gc.freeze()` hides."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    found = gc.get_objects()
    if was_frozen:
        gc.freeze()
    return found


def _step_tables(optimizer: Any, settings: list[dict[str, Any]], scaler: dict[str, float]) -> None:
    """With the others' settings, since their schedule has gone on, and with no dense gradient."""
    groups, parameters = optimizer.param_groups, parameters_of(optimizer)
    own = [
        {key: group[key] for key in theirs} for group, theirs in zip(groups, settings, strict=True)
    ]
    gradients = {p: p.grad for p in parameters if not isinstance(p, Weight)}
    device = weights_in(parameters)[0].device
    try:
        for group, theirs in zip(groups, settings, strict=True):
            group.update({key: _like(group[key], value) for key, value in theirs.items()})
        for parameter in gradients:
            parameter.grad = None
        vars(optimizer).update({n: torch.tensor(v, device=device) for n, v in scaler.items()})
        if isinstance(optimizer, RowOptimizer):
            inspect.unwrap(RowOptimizer.step)(optimizer)  # without the script's hooks
        else:
            follow_step(optimizer)
    finally:
        for group, its in zip(groups, own, strict=True):
            group.update(its)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for name in scaler:
            vars(optimizer).pop(name, None)
        for weight in weights_in(parameters):  # a step on a copy leaves all ranks its gradient
            weight.trained.forget()


def _is_number(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and not value.dim())


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def _like(own: Any, value: Any) -> Any:
    """Of the type that this rank has, since the ranks compare how their settings print."""
    if isinstance(own, tuple):
        return tuple(map(_like, own, value))
    if isinstance(own, torch.Tensor):
        return own.new_tensor(value)
    return value if type(own) in (bool, int, float) else type(own)(value)
