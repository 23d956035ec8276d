"""A row optimizer's tables, made ready once for all of its steps."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from wholestore.bindings.optimizer import UpdatePlan
from wholestore.bindings.snapshot import Snapshot
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError
from wholestore.nn.optimizers.cuda_graphs import GroupOnDevice
from wholestore.nn.optimizers.groups import Group
from wholestore.nn.optimizers.reduction import Stacks
from wholestore.nn.optimizers.rule import TrainedTable, UpdateRule
from wholestore.nn.optimizers.step import Plan
from wholestore.table.table import Table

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
            stacks.is_stale = True
            self._updates[job].forget()

    def is_current(
        self, state: Mapping[Any, State], groups: Sequence[Group], rules: Sequence[UpdateRule]
    ) -> bool:
        """Trainers replace parts of an optimizer's state, as when they move it to a device."""
        parts = [*groups, *state.values()]
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            return False
        if rules is not self._rules and _layout(groups, rules) != self._layout:
            return False
        self._rules = rules
        return self._state_tables.is_current()

    def plan(self, job: Job, settings: str, rules: list[UpdateRule]) -> Plan:
        rules = rules.copy()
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
        for group, states in self._on_device:
            group.counted = list(map(_STEP, states))


def _layout(groups: Sequence[Group], rules: Sequence[UpdateRule]) -> list[object]:
    return [(group["reduce"], rule.states) for group, rule in zip(groups, rules, strict=True)]
