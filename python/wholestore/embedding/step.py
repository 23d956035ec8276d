"""One optimizer step, over any number of tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from wholestore._torch import without_grad
from wholestore.comm.job import Job
from wholestore.embedding.gradients import RowGradients
from wholestore.embedding.joining import FEW_LOOKUPS, joined
from wholestore.embedding.module import Embedding
from wholestore.embedding.reduction import Reduction, RowGradient
from wholestore.embedding.rule import UpdateRule
from wholestore.embedding.sparse_gradient import Lookup
from wholestore.embedding.stand_in import as_factor
from wholestore.store.table import Table


class Member(NamedTuple):
    """A table of an optimizer, with the modules that look it up."""

    embeddings: list[Embedding]  # which stay known by their parameters for as long as they live
    table: Table
    gradients: list[RowGradients]
    group: int

    @property
    def handle(self) -> torch.nn.Parameter:
        """Under which the optimizer keeps the table's state."""
        return self.gradients[0].handle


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
    optimizer: object, members: list[Member], plan: Callable[[list[Member]], Plan], scaler: Scaler
) -> bool:
    """Collective. Returns whether any rank's gradients overflowed, in which case no row moves."""
    by_job: dict[Job, list[Member]] = {}
    for member in members:
        by_job.setdefault(member.table.job, []).append(member)
    overflowed = scaler.found_inf is not None and bool(scaler.found_inf)
    for job, its_members in by_job.items():
        overflowed = _step(optimizer, its_members, plan, scaler, overflowed)
        job.raise_deferred()
    return overflowed


def _step(
    optimizer: object,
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
        rows = [
            for_reduction([x for each in m.gradients for x in each.for_step(optimizer, unscale)])
            for m in members
        ]
        reduction = Reduction(vote, [member.table for member in members], rows, plan.averaged)
        overflows = vote.greatest(overflowed)
    overflowed = bool(overflows.value[0])
    steps = [state["step"] + used for state, used in zip(plan.states, reduction.used, strict=True)]

    def use_up() -> None:
        for member, state, step in zip(members, plan.states, steps, strict=True):
            for gradients in member.gradients:
                gradients.use_up(optimizer)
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


def for_reduction(lookups: list[Lookup]) -> list[RowGradient]:
    gradients = ((lookup.ids, lookup.for_step(), lookup.factor) for lookup in lookups)
    return list(joined(gradients) if len(lookups) > FEW_LOOKUPS else gradients)
