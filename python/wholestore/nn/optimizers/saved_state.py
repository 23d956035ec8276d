"""Checking an optimizer's saved state, on all ranks together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.nn.optimizers.arguments import vote_among
from wholestore.nn.optimizers.groups import Group, parameters_of
from wholestore.table.front.shard_tensor import check_rows

_inside_vote = ContextVar("_inside_vote", default=False)


def saved_groups(optimizer: torch.optim.Optimizer, state_dict: Any) -> list[Group]:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= {*state_dict}:
        raise InvalidTypeError("pass what an optimizer's state_dict() has returned")
    groups = list(state_dict["param_groups"])
    ours, theirs = ([len(g["params"]) for g in each] for each in (optimizer.param_groups, groups))
    if ours != theirs:
        raise InvalidValueError(
            f"the groups hold {ours} embeddings or parameters, but {theirs} were saved"
        )
    return groups


def saved_row_states(optimizer: torch.optim.Optimizer, state_dict: Any) -> list[dict[str, Any]]:
    """For each table of a row optimizer whose groups are known to fit."""
    # torch.distributed.checkpoint adds what it cannot load in place under the key as a string.
    by_index: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for index, state in state_dict["state"].items():
        by_index[str(index)].update(state)
    states = [by_index[str(n)] for group in state_dict["param_groups"] for n in group["params"]]
    for handle, saved in zip(parameters_of(optimizer), states, strict=True):
        state = optimizer.state.get(handle, {})
        if state.keys() != saved.keys():
            raise InvalidValueError(
                f"{type(optimizer).__name__} keeps {list(state)}, but {list(saved)} were saved"
            )
        for name in state.keys() - {"step"}:
            check_rows(state[name], saved[name], name)
    return list(filter(None, states))


def vote_on_loading(optimizer: torch.optim.Optimizer) -> AbstractContextManager[Any]:
    operation, handles = "load_state_dict", parameters_of(optimizer)
    return Explaining(operation) if _inside_vote.get() else vote_among(operation, handles)


@contextmanager
def loading_inside_vote() -> Iterator[None]:
    """For `ws.load`, which gives all ranks one state. Votes do not nest."""
    token = _inside_vote.set(True)
    try:
        yield
    finally:
        _inside_vote.reset(token)
