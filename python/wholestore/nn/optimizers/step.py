"""One optimizer step over any number of tables, and what is prepared once for all steps."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wholestore.bindings.optimizer import StepTables, UpdatePlan
from wholestore.bindings.section import refuse_handler
from wholestore.bindings.snapshot import Snapshot, same_objects
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError, explained
from wholestore.nn.optimizers.cuda_graphs import GroupOnDevice
from wholestore.nn.optimizers.groups import Group
from wholestore.nn.optimizers.reduction import Reduction, update_alone
from wholestore.nn.optimizers.rule import TrainedTable, UpdateRule
from wholestore.nn.optimizers.stacks import Stacks
from wholestore.nn.weights.gradient_view import as_factor
from wholestore.nn.weights.record import Claim
from wholestore.table.call_gradient import CallGradient, captured_without_step
from wholestore.table.stack import end_steps
from wholestore.table.table import Table

State = dict[str, Any]

_STEP = operator.itemgetter("step")
_NO_CAPTURE = "it cannot be captured in a CUDA graph, since"


class StepPlan(NamedTuple):
    """What an optimizer makes of its next step on the tables of one job."""

    settings: str
    stacks: Stacks
    updates: UpdatePlan  # of their tables
    rules: list[UpdateRule]  # for each parameter group


class Scaler(NamedTuple):
    """What a GradScaler tells a step."""

    found_inf: torch.Tensor | None  # None without a scaler
    scale: torch.Tensor | None  # None after `unscale_`


class PreparedTables:
    """Only making it runs Python for each table."""

    def __init__(
        self,
        members: Sequence[tuple[Table, State, int]],
        state: Mapping[Any, State],
        groups: Sequence[Group],
        rules: Sequence[UpdateRule],
    ) -> None:
        """Each member is a table, its part of `state`, and the place of its group."""
        named = [(its, name) for _, its, n in members for name in rules[n].states if name]
        self._state_tables = Snapshot(named)
        self._parts, self._layout = [*groups, *state.values()], _layout(groups, rules)
        self._groups, self._states = list(groups), [list[State]() for _ in groups]
        self._rules: Sequence[UpdateRule] = rules  # the latest that fit the layout
        pairs = zip(groups, self._states, strict=True)
        self._on_device = [(each, its) for each, its in pairs if isinstance(each, GroupOnDevice)]
        targets: dict[Job, list[TrainedTable]] = {}
        averaged: dict[Job, dict[Table, bool]] = {}
        for table, its_state, index in members:
            group, earlier = groups[index], self._states[index]
            target = TrainedTable.of(table, rules[index], its_state, its_state, index)
            if isinstance(group, GroupOnDevice):
                target = target._replace(step_on_device=group.steps[len(earlier)])
            earlier.append(its_state)
            targets.setdefault(table.job, []).append(target)
            averaged.setdefault(table.job, {})[table] = group["reduce"] == "mean"
        self._stacks = {job: Stacks([*its], [*its.values()]) for job, its in averaged.items()}
        self._updates = {job: UpdatePlan(its) for job, its in targets.items()}
        for target in (target for its in targets.values() for target in its):
            for each in filter(None, target.tables):
                each.dependents.add(self)

    def forget(self) -> None:
        """One of the tables has changed its parts, or put them away."""
        for job, stacks in self._stacks.items():
            stacks.forget()
            self._updates[job].forget()

    def is_current(
        self, state: Mapping[Any, State], groups: Sequence[Group], rules: Sequence[UpdateRule]
    ) -> bool:
        """Trainers replace parts of an optimizer's state, as when they move it to a device."""
        if not same_objects([*groups, *state.values()], self._parts):
            return False
        if rules is not self._rules and _layout(groups, rules) != self._layout:
            return False
        self._rules = rules
        return self._state_tables.is_current()

    def plan(self, job: Job, settings: str, rules: list[UpdateRule]) -> StepPlan:
        rules = rules.copy()
        for index, group in enumerate(self._groups):
            if isinstance(group, GroupOnDevice):
                rules[index] = group.for_step(rules[index], self._states[index])
            elif job.runtime.capturing():
                raise InvalidValueError(
                    "a CUDA graph can capture only a step on the tables of one communicator, with "
                    "the parameter groups that the optimizer made; change those, and replace none"
                )
        return StepPlan(settings, self._stacks[job], self._updates[job], rules)

    def note_counts(self) -> None:
        """After a step, whose kernels have copied them to the GPU."""
        for group, states in self._on_device:
            group.counted = list(map(_STEP, states))


def step_tables(claims: dict[Job, Claim], plan: Callable[[Job], StepPlan], scaler: Scaler) -> None:
    """Collective, with gradients off. If any rank's have overflowed, no row moves."""
    overflowed = False
    for job, claim in claims.items():
        step = _step_alone if job.size == 1 else _step_together
        overflowed = step(job, claim, plan, scaler, overflowed)
        job.raise_deferred()


def _step_together(
    job: Job, claim: Claim, make_plan: Callable[[Job], StepPlan], scaler: Scaler, overflowed: bool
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
    job: Job, claim: Claim, make_plan: Callable[[Job], StepPlan], scaler: Scaler, overflowed: bool
) -> bool:
    """It has nobody to vote with, and a vote would take a tenth of a small step."""
    refuse_handler("step")
    job.channel.check("step")
    try:
        if (capturing := job.runtime.capturing()) and scaler.found_inf is not None:
            raise InvalidValueError(f"{_NO_CAPTURE} a GradScaler decides on the host")
        stacks = (plan := make_plan(job)).stacks
        calls, tables = _begin(plan, claim, scaler, capturing)
        overflowed = overflowed or bool(scaler.found_inf)
    except Exception as error:
        raise explained("step", error)  # noqa: B904
    if overflowed:
        return _skip(claim, stacks)
    with stacks.pause:
        try:
            update_alone(stacks, calls, tables, functools.partial(_use_up, claim, stacks))
        except Exception as error:
            raise explained("step", error)  # noqa: B904
        # No stream puts the host's use of a view behind the GPU's writes.
        job.publish_alone("step", stacks.on_host and not capturing)
    return False


def _begin(
    plan: StepPlan, claim: Claim, scaler: Scaler, capturing: bool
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
    elif stacks.keyed or not stacks.in_memory:
        raise InvalidValueError(
            "a CUDA graph cannot capture the step of a keyed table or of one on disk, since the "
            "host finds their rows; give those an optimizer of their own, outside the graph"
        )
    elif not calls or not all(call.captured for call in calls):
        raise InvalidValueError(
            "a captured step takes only the gradients of a captured backward(); call zero_grad() "
            "before the capture, and capture the lookup and backward() too"
        )


def _layout(groups: Sequence[Group], rules: Sequence[UpdateRule]) -> list[object]:
    return [(group["reduce"], rule.states) for group, rule in zip(groups, rules, strict=True)]
