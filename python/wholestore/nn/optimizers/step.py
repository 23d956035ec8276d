"""One optimizer step, over any number of tables."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestore._torch import without_grad
from wholestore.bindings.optimizer import StepTables, UpdatePlan
from wholestore.bindings.section import refuse_handler
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError, explained
from wholestore.nn.optimizers.reduction import Reduction, Stacks, update_alone
from wholestore.nn.optimizers.rule import UpdateRule
from wholestore.nn.weights.gradient_view import as_factor
from wholestore.nn.weights.record import Claim
from wholestore.table.call_gradient import CallGradient, captured_without_step
from wholestore.table.stack import end_steps

_NO_CAPTURE = "it cannot be captured in a CUDA graph, since"


class Plan(NamedTuple):
    """What an optimizer makes of its next step on the tables of one job."""

    settings: str
    stacks: Stacks
    updates: UpdatePlan  # of their tables
    rules: list[UpdateRule]  # for each parameter group


class Scaler(NamedTuple):
    """What a GradScaler tells a step."""

    found_inf: torch.Tensor | None  # None without a scaler
    scale: torch.Tensor | None  # None after `unscale_`


@without_grad
def step_tables(claims: dict[Job, Claim], plan: Callable[[Job], Plan], scaler: Scaler) -> None:
    """Collective. If any rank's gradients overflowed, no row moves."""
    overflowed = False
    for job, claim in claims.items():
        step = _step_alone if job.size == 1 else _step_together
        overflowed = step(job, claim, plan, scaler, overflowed)
        job.raise_deferred()


def _step_together(
    job: Job, claim: Claim, make_plan: Callable[[Job], Plan], scaler: Scaler, overflowed: bool
) -> bool:
    if job.runtime.capturing():
        raise InvalidValueError(f"step: {_NO_CAPTURE} ranks vote on each step")
    with job.vote("step") as vote:
        plan = make_plan(job)
        vote.signature = f"{plan.settings}, "
        calls, tables = _begin(plan, claim, scaler, False)
        reduction = Reduction(vote, plan.stacks, calls)
        overflows = vote.greatest(overflowed or bool(scaler.found_inf))
    if overflows.value[0]:
        return _skip(claim, plan.stacks)
    reduction.deliver()
    reduction.update(tables, functools.partial(_use_up, claim, plan.stacks))
    return False


def _step_alone(
    job: Job, claim: Claim, make_plan: Callable[[Job], Plan], scaler: Scaler, overflowed: bool
) -> bool:
    """It has nobody to vote with, and a vote would take a tenth of a small step."""
    refuse_handler("step")
    job.channel.check("step")
    try:
        if (capturing := job.runtime.capturing()) and scaler.found_inf is not None:
            raise InvalidValueError(f"{_NO_CAPTURE} a GradScaler decides on the host")
        stacks = (plan := make_plan(job)).stacks
        calls, tables = _begin(plan, claim, scaler, capturing)
        if not (overflowed := overflowed or bool(scaler.found_inf)):
            update_alone(stacks, calls, tables, functools.partial(_use_up, claim, stacks))
    except Exception as error:
        raise explained("step", error)  # noqa: B904
    if overflowed:
        return _skip(claim, stacks)
    # No stream puts the host's use of a view behind the GPU's writes.
    job.publish_alone("step", stacks.on_host and not capturing)
    return False


def _begin(
    plan: Plan, claim: Claim, scaler: Scaler, capturing: bool
) -> tuple[list[CallGradient], StepTables]:
    plan.stacks.refresh()
    calls = claim.gradients(None if scaler.scale is None else 1 / as_factor(scaler.scale))
    if capturing or captured_without_step:
        _check_capture(plan.stacks, claim, calls)
    return calls, plan.updates.begin(plan.rules, capturing)


def _use_up(claim: Claim, stacks: Stacks) -> None:
    claim.use_up()
    if stacks.keyed:
        end_steps(stacks.keyed)


def _skip(claim: Claim, stacks: Stacks) -> bool:
    with stacks.job.publishing("step"):
        _use_up(claim, stacks)
    return True


def _check_capture(stacks: Stacks, claim: Claim, calls: Sequence[CallGradient]) -> None:
    """A replay tells nobody of its gradients, so a graph must hold both `backward` and the step."""
    awaited = not captured_without_step.isdisjoint(stacks.tables)
    captured_without_step.difference_update(stacks.tables)
    if not stacks.job.runtime.capturing():
        if awaited:
            claim.use_up()
            raise InvalidValueError(
                "a CUDA graph has captured these tables' backward() without their step, so its "
                "replays would not train them; capture the step too, or look up outside the graph"
            )
    elif stacks.keyed or stacks.paged:
        raise InvalidValueError(
            "a CUDA graph cannot capture the step of a keyed table or of one on disk, since the "
            "host finds their rows; give those an optimizer of their own, outside the graph"
        )
    elif not calls or not all(call.captured for call in calls):
        raise InvalidValueError(
            "a captured step takes only the gradients of a captured backward(); call zero_grad() "
            "before the capture, and capture the lookup and backward() too"
        )
