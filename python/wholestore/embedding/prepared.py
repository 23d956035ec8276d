"""A row optimizer's tables, made ready once for all of its steps."""

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from wholestore.comm.job import Job
from wholestore.embedding.arguments import Group
from wholestore.embedding.reduction import Stacks
from wholestore.embedding.replays import GroupOnDevice
from wholestore.embedding.rule import Target, UpdateRule
from wholestore.embedding.step import Plan
from wholestore.errors import InvalidValueError
from wholestore.store.table import Table
from wholestore.tensor.whole_tensor import WholeTensor

State = dict[str, Any]

_STEP = operator.itemgetter("step")
_IS_TABLE = type.__instancecheck__.__get__(WholeTensor)  # which runs no Python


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
        self._parts, self._layout = _parts(state, groups), _layout(groups, rules)
        self._groups, self._states = list(groups), [list[State]() for _ in groups]
        self._targets: dict[Job, list[Target]] = {}
        averaged: dict[Job, dict[Table, bool]] = {}
        for table, its_state, index in members:
            group, earlier = groups[index], self._states[index]
            target = Target.of(table, rules[index], its_state, its_state, index)
            if isinstance(group, GroupOnDevice):
                target = target._replace(step_on_device=group.steps[len(earlier)])
            earlier.append(its_state)
            self._targets.setdefault(table.job, []).append(target)
            averaged.setdefault(table.job, {})[table] = group["reduce"] == "mean"
        self._stacks = {job: Stacks([*its], [*its.values()]) for job, its in averaged.items()}

    def is_current(
        self, state: Mapping[Any, State], groups: Sequence[Group], rules: Sequence[UpdateRule]
    ) -> bool:
        """Trainers replace parts of an optimizer's state, as when they move it to a device."""
        parts = _parts(state, groups)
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
        return Plan(settings, self._stacks[job], self._targets[job], rules)

    def note_counts(self) -> None:
        """After a step, whose kernels have copied them to the GPU."""
        for group, states in zip(self._groups, self._states, strict=True):
            if isinstance(group, GroupOnDevice):
                group.counted = list(map(_STEP, states))


def _parts(state: Mapping[Any, State], groups: Sequence[Group]) -> list[object]:
    values = chain.from_iterable(map(dict.values, state.values()))
    return [*groups, *state.values(), *filter(_IS_TABLE, values)]


def _layout(groups: Sequence[Group], rules: Sequence[UpdateRule]) -> list[object]:
    return [(group["reduce"], rule.states) for group, rule in zip(groups, rules, strict=True)]
