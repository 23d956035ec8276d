"""Clipping dense and row gradients together."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch

from wholestore._torch import without_grad
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.join.announced import announced
from wholestore.nn.optimizers.arguments import listed, vote_among
from wholestore.nn.weights.record import whole_records
from wholestore.nn.weights.table_gradient import norms_of
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.call_gradient import refuse_captured_tools
from wholestore.table.front.dtensors import whole

_OPERATION = "clip_grad_norm_"


@without_grad
def clip_grad_norm_(
    parameters: torch.nn.Module | torch.Tensor | Iterable[torch.nn.Module | torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """As torch's function, with one exchange for all tables, and also under FSDP.

    Collective.

    Args:
        parameters: A model, or its `parameters()`.
        max_norm: The norm that all gradients together are scaled down to.
        norm_type: The p of that norm.
        error_if_nonfinite: Raises if the norm is NaN or infinite.

    Returns:
        The norm before clipping.

    Raises:
        InvalidValueError: A number is out of range, or the norm is not finite as above.
        MismatchError: The ranks passed different numbers.
    """
    items = listed(parameters)
    try:
        max_norm, norm_type = _check(max_norm, norm_type)
        found = _parameters(items)
        for weight in weights_in(found)[:1]:
            refuse_captured_tools(weight.trained.table)
        dense = [parameter for parameter in found if not isinstance(parameter, Weight)]
        dense_norm = _dense_norm(dense, norm_type)
    except Exception:
        with vote_among(_OPERATION, items):  # in place of the one that the other ranks are in
            raise
        raise
    agree_on_clipping(items, f"{max_norm=}, {norm_type=}, errors {bool(error_if_nonfinite)}")
    members = dict.fromkeys(w.trained for w in weights_in(found) if w.grad is not None)
    records, gradients = whole_records(members), [member.own_gradient() for member in members]
    calls = [call for record in records for call in record.scaled()]
    norms = [float(dense_norm), *norms_of(_OPERATION, gradients, norm_type, calls).tolist()]
    all_norms = torch.tensor(norms, dtype=torch.float64, device="cpu")
    total: torch.Tensor = torch.linalg.vector_norm(all_norms, norm_type).float()
    if error_if_nonfinite and not total.isfinite():
        raise InvalidValueError(f"{_OPERATION}: the gradients' norm is {float(total)}")
    factor = float((max_norm / (total + 1e-6)).clamp(max=1))
    for gradient in gradients:
        gradient.scale(factor)
    for record in records:
        record.calls = [call.times(factor) for call in record.calls]
    total = total.to(dense_norm.device)
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, total)
    return total


@announced("clipping")
def agree_on_clipping(items: list[Any], settings: str) -> None:
    with vote_among(_OPERATION, items) as vote:
        if vote is not None:
            vote.signature = settings


def _check(max_norm: Any, norm_type: Any) -> tuple[float, float]:
    if not isinstance(max_norm, numbers.Real | torch.Tensor) or not float(max_norm) >= 0:
        raise InvalidValueError(f"max_norm must be a number of at least 0, not {max_norm!r}")
    if not float(norm_type) > 0:
        raise InvalidValueError(f"norm_type must be positive, not {norm_type}")
    return float(max_norm), float(norm_type)


def _parameters(items: list[Any]) -> list[torch.Tensor]:
    found: dict[torch.Tensor, None] = {}
    for item in items:
        if not isinstance(item, torch.nn.Module | torch.Tensor):
            raise InvalidTypeError(f"it takes modules and parameters, not {type(item).__name__}")
        found |= dict.fromkeys(item.parameters() if isinstance(item, torch.nn.Module) else [item])
    return list(found)


def _dense_norm(dense: list[torch.Tensor], norm_type: float) -> torch.Tensor:
    gradients = [parameter.grad for parameter in dense if parameter.grad is not None]
    return whole(torch.nn.utils.get_total_norm(gradients, norm_type))
