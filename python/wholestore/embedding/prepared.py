"""A row optimizer's tables, made ready once for all of its steps."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from wholestore.bindings.optimizer import UpdatePlan
from wholestore.comm.job import Job
from wholestore.embedding.arguments import Group
from wholestore.embedding.reduction import Stacks
from wholestore.embedding.replays import GroupOnDevice
from wholestore.embedding.rule import Target, UpdateRule
from wholestore.embedding.step import Plan
from wholestore.errors import InvalidValueError
from wholestore.store.table import Table

State = dict[str, Any]

_STEP = operator.itemgetter("step")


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
        self._holders, self._names = [its for its, _ in named], [name for _, name in named]
        self._parts, self._layout = self._parts_of(state, groups), _layout(groups, rules)
        self._groups, self._states = list(groups), [list[State]() for _ in groups]
        targets: dict[Job, list[Target]] = {}
        averaged: dict[Job, dict[Table, bool]] = {}
        for table, its_state, index in members:
            group, earlier = groups[index], self._states[index]
            target = Target.of(table, rules[index], its_state, its_state, index)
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
            stacks.is_stale = True
            self._updates[job].forget()

    def is_current(
        self, state: Mapping[Any, State], groups: Sequence[Group], rules: Sequence[UpdateRule]
    ) -> bool:
        """Trainers replace parts of an optimizer's state, as when they move it to a device."""
        parts = self._parts_of(state, groups)
        same = len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))
        return same and _layout(groups, rules) == self._layout

    def plan(self, job: Job, settings: str, rules: list[UpdateRule]) -> Plan:
        for index, group in enumerate(self._groups):
            if isinstance(group, GroupOnDevice):
                rules[index] = group.for_step(rules[index], self._states[index])
            elif job.runtime.capturing():
                raise InvalidValueError(
                    "a CUDA graph can capture only a step on the tables of one communicator, with "
                    "the parameter groups that the optimizer made; change those, and replace none"
                )
        return Plan(settings, self._stacks[job], self._updates[job], rules)

    def note_counts(self) -> None:
        """After a step, whose kernels have copied them to the GPU."""
        for group, states in zip(self._groups, self._states, strict=True):
            if isinstance(group, GroupOnDevice):
                group.counted = list(map(_STEP, states))

    def _parts_of(self, state: Mapping[Any, State], groups: Sequence[Group]) -> list[object]:
        return [*groups, *state.values(), *map(dict.get, self._holders, self._names)]


def _layout(groups: Sequence[Group], rules: Sequence[UpdateRule]) -> list[object]:
    return [(group["reduce"], rule.states) for group, rule in zip(groups, rules, strict=True)]
