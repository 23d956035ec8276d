"""What FSDP and the helpers of torch.distributed.checkpoint must be told about tables."""

from collections.abc import Callable

import torch

from wholestore.nn.optimizers.taking_out import take_out
from wholestore.nn.optimizers.torch_state import parameters_of, shard_state
from wholestore.nn.weights.weight import Weight, weights_in


def leave_tables_out(
    parameters: list[torch.Tensor], param_dtype: torch.dtype | None
) -> list[torch.Tensor]:
    """They are sharded already. Their lookups follow FSDP's mixed precision."""
    for weight in weights_in(parameters):
        if param_dtype is not None and weight.is_floating_point():
            weight.trained.set_lookup_dtype(param_dtype)
    return [parameter for parameter in parameters if not isinstance(parameter, Weight)]


def make_state_to_load(
    torchs: Callable[[torch.optim.Optimizer], None], optimizer: torch.optim.Optimizer
) -> None:
    """Collective. A load fills only the state that is there, which torch makes by an idle step.

    It makes none if any state or gradient exists, as a row optimizer's and a table's always do.
    """
    if not weights_in(parameters_of(optimizer)):
        return torchs(optimizer)
    for inner in getattr(optimizer, "optimizers", [optimizer]):
        if not getattr(inner, "_steps_rows", False):
            # The helpers find a group by its parameters, and would confuse two that share one.
            take_out(inner, {w for w in weights_in(parameters_of(inner)) if w.trained.owners})
            if not any(inner.state.values()):
                _step_idly(inner)
            shard_state(inner)
    return None


def _step_idly(optimizer: torch.optim.Optimizer) -> None:
    moving = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    gradients = [parameter.grad for parameter in moving]
    groups = [group for group in optimizer.param_groups if "lr" in group]
    rates = [group["lr"] for group in groups]
    try:
        for parameter in moving:
            parameter.grad = torch.zeros_like(parameter)
        for group in groups:
            group["lr"] = 0 * group["lr"]
        optimizer.step()
    finally:
        for parameter, gradient in zip(moving, gradients, strict=True):
            parameter.grad = gradient
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
