"""The hooks through which torch's optimizers train tables, or leave them to a row optimizer."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import optim

from wholestore import _torch, _torch_patches
from wholestore.errors import InvalidTypeError
from wholestore.nn.optimizers.groups import parameters_of
from wholestore.nn.optimizers.lent_weight import lent_by_this_thread
from wholestore.nn.optimizers.loan import Loan, give_memory
from wholestore.nn.optimizers.torch_state import add_saving_hooks, places_in, steps_by_shard
from wholestore.nn.weights.weight import weights_in


@_torch.never_compiled
def before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    """The script's own hooks run outside the loan, and so see the tables."""
    if _needs_no_loan(optimizer):
        return
    for weight in lent_by_this_thread():  # for an optimizer that is calling this one
        give_memory(optimizer.state.get(weight, {}))
    if weights_in(parameters_of(optimizer)):
        watch_optimizer(optimizer)
        if not _torch_patches.inside_step_hooks(type(optimizer), _lending):
            raise InvalidTypeError(
                f"a decorator hides {type(optimizer).__name__}.step, which therefore cannot train "
                "a table; write that decorator with functools.wraps"
            )


def _lending(step: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.not_compiled_itself
    def step_with_loan(optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (loan := _loan_for(optimizer)) is None:
            return step(optimizer, *args, **kwargs)
        try:
            args, kwargs = loan.open(args, kwargs)
            try:
                result = step(optimizer, *args, **kwargs)
            except BaseException as error:
                loan.settle(error)
                raise
            loan.settle()
            return result
        finally:
            try:
                loan.close()
            finally:  # for a Ctrl-C in the first call
                loan.close()

    return step_with_loan


@_torch.without_grad
def follow_step(optimizer: optim.Optimizer) -> None:
    """On a rank that has run out of batches under `join`, where none of the script's code runs.

    Its hooks, and an optimizer of its own, may depend on what only a rank with a batch has.
    """
    watch_optimizer(optimizer)
    if steps_by_shard(optimizer):
        _lending(inspect.unwrap(type(optimizer).step))(optimizer)
        return
    with closing(Loan(optimizer, sys._getframe())) as loan:  # noqa: SLF001
        loan.only_follows = True
        loan.open((), {})
        loan.settle()


@_torch.never_compiled
def _loan_for(optimizer: optim.Optimizer) -> Loan | None:
    if _needs_no_loan(optimizer) or not weights_in(parameters_of(optimizer)):
        return None
    return Loan(optimizer, sys._getframe(1))  # noqa: SLF001


def _needs_no_loan(optimizer: optim.Optimizer) -> bool:
    return getattr(optimizer, "_steps_rows", False) or _torch.only_wraps(optimizer)


def watch_optimizer(optimizer: optim.Optimizer) -> None:
    """For one that lists a table. No hook of torch's sees an optimizer being made."""
    if optimizer in _watched:
        return
    _watched.add(optimizer)
    if type(optimizer).zero_grad is optim.Optimizer.zero_grad:
        vars(optimizer).setdefault("zero_grad", functools.partial(_zero, weakref.proxy(optimizer)))
    add_saving_hooks(optimizer)


_watched: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()


@_torch.never_compiled
def _zero(optimizer: optim.Optimizer, set_to_none: bool = True) -> None:
    """After its step, it leaves the gradients that still await their owner's."""
    waiting = [place for place in places_in(optimizer) if place.weight.trained.waits]
    try:
        for place in waiting:
            place.group["params"][place.index] = place.stand_in
        optim.Optimizer.zero_grad(optimizer, set_to_none)
    finally:
        for place in waiting:
            place.group["params"][place.index] = place.weight


def take_out(optimizer: torch.optim.Optimizer, owned: Container[object]) -> list[list[int]]:
    """ListedWeight twice, a table would count twice for whatever clips or saves all the groups."""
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
