"""One optimizer step, over any number of tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestore._torch import without_grad
from wholestore.bindings.optimizer import UpdatePlan
from wholestore.comm.job import Job
from wholestore.embedding.gradient_view import as_factor
from wholestore.embedding.record import Claim
from wholestore.embedding.reduction import Reduction, Stacks
from wholestore.embedding.rule import UpdateRule
from wholestore.errors import InvalidValueError
from wholestore.store.call_gradient import CallGradient, captured_without_step
from wholestore.store.keyed.stack import end_steps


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
        overflowed = _step(job, claim, plan, scaler, overflowed)
        job.raise_deferred()


def _step(
    job: Job,
    claim: Claim,
    make_plan: Callable[[Job], Plan],
    scaler: Scaler,
    overflowed: bool,
) -> bool:
    capturing = job.runtime.capturing()
    if capturing and (job.size > 1 or scaler.found_inf is not None):
        why = "ranks vote on each step" if job.size > 1 else "a GradScaler decides on the host"
        raise InvalidValueError(f"step: it cannot be captured in a CUDA graph, since {why}")
    with job.vote("step") as vote:
        plan = make_plan(job)
        vote.signature = f"{plan.settings}, "
        plan.stacks.refresh()
        calls = claim.gradients(None if scaler.scale is None else 1 / as_factor(scaler.scale))
        if capturing or captured_without_step:
            _check_capture(plan.stacks, claim, calls)
        tables = plan.updates.begin(plan.rules, capturing)
        reduction = Reduction(vote, plan.stacks, calls)
        overflows = vote.greatest(
            overflowed or (scaler.found_inf is not None and bool(scaler.found_inf))
        )

    def use_up() -> None:
        claim.use_up()
        end_steps(plan.stacks.keyed)

    if overflows.value[0]:
        with job.publishing("step"):
            use_up()
        return True
    reduction.deliver()
    reduction.update(tables, use_up)
    return False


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
