"""Finding the tables among what an optimizer is given."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from wholestore.comm.communicator import live_jobs
from wholestore.comm.job import Job, sections_of
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.nn.embedding import TableModule
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.table import Table


def listed(params: Any) -> list[Any]:
    """What is wrong with the items is for a vote to find."""
    single = isinstance(params, torch.nn.Module | torch.Tensor | WholeTensor | dict)
    return [params] if single or not isinstance(params, Iterable) else list(params)


def vote_among(operation: str, items: list[Any]) -> AbstractContextManager[Any]:
    """A vote of the ranks that hold these embeddings, even if this rank was given none."""
    if jobs := _jobs_among(items):
        return jobs[0].vote(operation)
    jobs = live_jobs()
    return jobs[0].vote(operation) if len(jobs) == 1 else Explaining(operation)


def section_among(operation: str, items: list[Any]) -> AbstractContextManager[object]:
    return sections_of(operation, _jobs_among(items))


def _jobs_among(items: list[Any]) -> list[Job]:
    weights = (w for i in items for w in weights_in(i if isinstance(i, torch.nn.Module) else [i]))
    return list(dict.fromkeys(weight.trained.table.job for weight in weights))


def find_weights(items: list[Any]) -> list[Weight]:
    found: list[Weight] = []
    for item in items:
        if isinstance(item, torch.nn.Module):
            is_asked_for = isinstance(item, TableModule)
            found += [
                weight for weight in weights_in(item) if is_asked_for or not _is_fixed(weight)
            ]
        elif isinstance(item, Weight) and isinstance(item, torch.nn.Parameter):
            found.append(item)
        else:
            raise InvalidTypeError(
                f"this optimizer trains wholestore Embeddings, not a {type(item).__name__}; pass "
                "them or the model, and give dense parameters to one from torch.optim"
            )
    if not found:
        raise InvalidValueError("there is no wholestore Embedding to train")
    return list(dict.fromkeys(found))


def _is_fixed(weight: Weight) -> bool:
    """A part of a model that neither can train nor is meant to, such as quantized features."""
    return weight.table.frozen and not weight.requires_grad


def check_trainable(table: Table, of_other_groups: set[Table]) -> None:
    if table.row.dtype not in TRAINABLE_DTYPES:
        raise InvalidTypeError(f"a table of {table.row.dtype} cannot be trained; use a float dtype")
    if table in of_other_groups:
        raise InvalidValueError("a table appears twice; put all its modules in one parameter group")
    table.writable()
