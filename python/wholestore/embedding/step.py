"""One optimizer step, over any number of tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from wholestore._torch import without_grad
from wholestore.comm.job import Job
from wholestore.embedding.gradient_view import as_factor
from wholestore.embedding.joining import FEW_LOOKUPS, joined
from wholestore.embedding.record import Claim
from wholestore.embedding.reduction import Reduction, by_table
from wholestore.embedding.rule import UpdateRule
from wholestore.embedding.weight import Weight
from wholestore.store.table import Table


class Member(NamedTuple):
    """A table of an optimizer, with the Parameters over it."""

    weights: list[Weight]
    table: Table
    group: int

    @property
    def handle(self) -> Weight:
        """Under which the optimizer keeps the table's state."""
        return self.weights[0]


class Plan(NamedTuple):
    """What an optimizer makes of its next step. The lists have an entry for each member."""

    settings: str
    states: list[dict[str, Any]]
    rules: list[UpdateRule]
    averaged: list[bool]


class Scaler(NamedTuple):
    """What a GradScaler tells a step."""

    found_inf: torch.Tensor | None  # None without a scaler
    scale: torch.Tensor | None  # None after `unscale_`


@without_grad
def step_tables(
    claims: dict[Job, Claim],
    members: list[Member],
    plan: Callable[[list[Member]], Plan],
    scaler: Scaler,
) -> bool:
    """Collective. Returns whether any rank's gradients overflowed, in which case no row moves."""
    by_job: dict[Job, list[Member]] = {}
    for member in members:
        by_job.setdefault(member.table.job, []).append(member)
    overflowed = scaler.found_inf is not None and bool(scaler.found_inf)
    for job, its_members in by_job.items():
        overflowed = _step(claims[job], its_members, plan, scaler, overflowed)
        job.raise_deferred()
    return overflowed


def _step(
    claim: Claim,
    members: list[Member],
    make_plan: Callable[[list[Member]], Plan],
    scaler: Scaler,
    overflowed: bool,
) -> bool:
    job = members[0].table.job
    with job.vote("step") as vote:
        plan = make_plan(members)
        vote.signature = f"{plan.settings}, "
        unscale = None if scaler.scale is None else 1 / as_factor(scaler.scale)
        tables = [member.table for member in members]
        rows = by_table(tables, claim.gradients(unscale))
        rows = [list(joined(its)) if len(its) > FEW_LOOKUPS else its for its in rows]
        reduction = Reduction(vote, tables, rows, plan.averaged)
        overflows = vote.greatest(overflowed)
    overflowed = bool(overflows.value[0])
    steps = [state["step"] + used for state, used in zip(plan.states, reduction.used, strict=True)]

    def use_up() -> None:
        claim.use_up()
        for member, state, step in zip(members, plan.states, steps, strict=True):
            member.table.ids.end_step()
            if not overflowed:
                state["step"] = step

    if overflowed:
        with job.publishing("step"):
            use_up()
    else:
        reduction.deliver()
        reduction.update(steps, plan.rules, use_up)
    return overflowed
