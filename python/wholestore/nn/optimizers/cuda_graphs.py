"""A step in a CUDA graph. Its replays run no Python, so they read their numbers on the GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch

from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError
from wholestore.nn.optimizers.groups import Group, check_settings
from wholestore.nn.optimizers.rule import Number, UpdateRule
from wholestore.table.table import Table


class GroupOnDevice(dict[str, Any]):
    """A parameter group whose settings and step counts also lie in the memory of a lone rank's GPU.

    A capture cannot put them there, since every replay would do so again. So each assignment, such
    as a scheduler's, is sent at once, in the stream's order. From the first capture on the GPU's
    counts are the only ones, and each state's "step" is a tensor, as with torch's `capturable`.
    """

    def __init__(
        self, group: Group, rule_of: Callable[[Group], UpdateRule], runtime: Runtime, tables: int
    ) -> None:
        super().__init__(group)
        self._rule_of, self._runtime = rule_of, runtime
        self._captured: UpdateRule | None = None
        self._sent: list[Number | None] = [None] * len(rule_of(group).settings)
        self._settings = runtime.empty((len(self._sent),), torch.float64)
        self._counts = runtime.empty((tables,), torch.int64).zero_()
        self.steps = self._counts.unbind()
        self.counted = [0] * tables  # what `steps` will hold, until the first capture

    @classmethod
    def if_capturable(
        cls, group: Group, rule_of: Callable[[Group], UpdateRule], tables: Sequence[Table]
    ) -> Group:
        job = tables[0].job
        if (
            job.size > 1
            or job.runtime.device.type != "cuda"
            or any(t.job is not job for t in tables)
        ):
            return group
        return cls(group, rule_of, job.runtime, len(tables))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[type, tuple[Group]]:
        return dict, (dict(self),)

    def update(self, *given: Any, **named: Any) -> None:
        changed = {**self, **dict(*given, **named)}
        if self._captured is not None or self._runtime.capturing():
            check_settings(changed)
            self._send(self._rule_of(changed))
        else:
            with suppress(TypeError, ValueError):  # the next step says what is wrong
                self._send(self._rule_of(changed))
        super().update(changed)

    def for_step(self, rule: UpdateRule, states: Sequence[dict[str, Any]]) -> UpdateRule:
        """`states` are those of its tables."""
        self._send(rule)
        if self._captured is None and self._runtime.capturing():
            if any(isinstance(value, torch.Tensor) and value.is_cpu for value in rule.settings):
                raise InvalidValueError(
                    "a replay cannot follow a setting that is a tensor on the host; use a number"
                )
            if [state["step"] for state in states] != self.counted:
                raise InvalidValueError("take one step between changing a step count and capturing")
            self._captured = rule
            self._show_counts(states)
        return rule if self._captured is None else rule._replace(on_device=self._settings)

    def take_counts(self, states: Sequence[dict[str, Any]]) -> None:
        """After a load."""
        self.counted = [int(state["step"]) for state in states]
        self._counts.copy_(self._runtime.upload(torch.tensor(self.counted, device="cpu")))
        if self._captured is not None:
            self._show_counts(states)

    def _show_counts(self, states: Sequence[dict[str, Any]]) -> None:
        for state, step in zip(states, self.steps, strict=True):
            state["step"] = step

    def _send(self, rule: UpdateRule) -> None:
        captured = self._captured
        if captured is not None and (rule.kind, rule.states) != (captured.kind, captured.states):
            raise InvalidValueError(
                "a CUDA graph has captured this optimizer's step, and cannot follow it to another "
                "rule; keep momentum on or off, and per_row_step as it is"
            )
        for place, value in enumerate(rule.settings):
            if isinstance(value, torch.Tensor) and not value.is_cpu:  # which may change in place
                self._settings[place].copy_(value.view(()))
                self._sent[place] = None
            elif float(value) != self._sent[place]:
                if self._runtime.capturing():
                    raise InvalidValueError(
                        "every replay would set this setting again; step the scheduler between "
                        "the replays, and take one step before capturing"
                    )
                self._settings[place].fill_(float(value))
                self._sent[place] = float(value)
