"""What all row optimizers share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from wholestore._torch import with_grad_mode
from wholestore._torch_patches import with_hooks_if_any
from wholestore.bindings.snapshot import same_objects
from wholestore.comm.job import Job, sections_of
from wholestore.memory.row_format import RowFormat
from wholestore.nn.join.announced import announced
from wholestore.nn.optimizers.arguments import (
    check_trainable,
    find_weights,
    listed,
    section_among,
    vote_among,
)
from wholestore.nn.optimizers.cuda_graphs import GroupOnDevice
from wholestore.nn.optimizers.groups import Group, check_settings, describe_settings
from wholestore.nn.optimizers.rule import UpdateRule
from wholestore.nn.optimizers.saved_state import saved_groups, saved_row_states, vote_on_loading
from wholestore.nn.optimizers.step import PreparedTables, Scaler, StepPlan, step_tables
from wholestore.nn.weights.record import Claim
from wholestore.nn.weights.weight import Weight
from wholestore.table.front.cache_policy import prepare_for_training
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.shard_tensor import ShardTensor, load_rows
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.table import Table
from wholestore.tracing import traced

# Embeddings, a module that holds some, or parameter groups whose "params" are either.
Embeddings = torch.nn.Module | Iterable[Any]


class Member(NamedTuple):
    """A table of an optimizer, with the Parameters over it."""

    weights: list[Weight]
    table: Table
    group: int

    @property
    def handle(self) -> Weight:
        """Under which the optimizer keeps the table's state."""
        return self.weights[0]


class StateTable(NamedTuple):
    per_element: bool = True  # or one value for a row
    dtype: torch.dtype = torch.float32
    initial: float = 0.0


class RowOptimizer(torch.optim.Optimizer):
    """Updates the rows that some rank has looked up. Making it and `step` are collective.

    `state[weight]` holds "step" and WholeTensors that are sharded as the embedding is. Where
    several Parameters lie over one table, the first has it.
    """

    _step_supports_amp_scaling = True  # so a GradScaler always calls `step`, on every rank
    _steps_rows = True

    def __init__(self, params: Embeddings, **defaults: Any) -> None:
        self._members: list[Member] = []
        self._jobs: list[Job] = []  # of the members
        self._claims: dict[Job, Claim] = {}
        self._checked: list[str] = []  # the settings of each group, as the last step found them
        self._described = ""  # for a vote
        self._constants: list[object] | None = None  # their values, unless one may change in place
        self._rules: list[UpdateRule] = []
        self._prepared: PreparedTables | None = None
        groups = listed(params)
        if not groups or not isinstance(groups[0], dict):
            groups = [{"params": groups}]
        super().__init__(groups, defaults)

    def _state_tables(self, group: Group) -> dict[str, StateTable]:
        """The tables that this optimizer keeps beside each embedding of the group."""
        raise NotImplementedError

    @classmethod
    def _rule(cls, group: Group) -> UpdateRule:
        """It names those tables."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        """Collective. Adds embeddings with settings of their own.

        Args:
            param_group: The settings, with the embeddings under "params".
        """
        name = type(self).__name__
        items = listed(param_group.get("params") if isinstance(param_group, dict) else param_group)
        with section_among(name, items):
            self._add_group(name, items, param_group)

    def _add_group(self, name: str, items: list[Any], param_group: Group) -> None:
        with vote_among(name, items) as vote:
            weights, group = find_weights(items), {**self.defaults, **param_group}
            check_settings(group)
            members, known = self._join(weights), {member.table for member in self._members}
            for member in members:
                check_trainable(member.table, known)
            numbers = [(member.table.number, len(member.weights)) for member in members]
            vote.signature = f"tables {numbers}, {describe_settings(group, self.defaults)}"
        for member in members:
            prepare_for_training(member.table, name)
        states = [self._complete({"step": 0}, member.table, group) for member in members]
        group["params"] = [weight for member in members for weight in member.weights]
        tables = [member.table for member in members]
        super().add_param_group(GroupOnDevice.if_capturable(group, self._rule, tables))
        self.state.update(zip([member.handle for member in members], states, strict=True))
        self._members += members
        self._jobs = list(dict.fromkeys(member.table.job for member in self._members))
        self._claims = {job: self._claim(job) for job in self._jobs}

    def _claim(self, job: Job) -> Claim:
        pairs = [(m, weight) for m in self._members if m.table.job is job for weight in m.weights]
        claim = Claim([weight.trained for _, weight in pairs])
        reductions = [self.param_groups[member.group]["reduce"] for member, _ in pairs]
        claim.summed = {place for place, reduce in enumerate(reductions) if reduce == "sum"}
        return claim

    def _join(self, weights: list[Weight]) -> list[Member]:
        """The Parameters of one table are one member, so that each row still gets one update."""
        by_table: dict[Table, list[Weight]] = {}
        for weight in weights:
            by_table.setdefault(weight.trained.table, []).append(weight)
        return [Member(its, table, len(self.param_groups)) for table, its in by_table.items()]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has used.

        Args:
            set_to_none: As for torch's optimizers. Row gradients are dropped either way.
        """
        for claim in self._claims.values():
            claim.drop()

    @with_hooks_if_any
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Gives each row that has a gradient one update, and uses the gradients up.

        Args:
            closure: Computes the loss, which is returned.

        Raises:
            MismatchError: The ranks have different settings or tables.
            InvalidValueError: A table is frozen, or a setting is out of range.
        """
        return step_after(closure, self._step)

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout. Its tensors are the live state tables, and no copies."""
        packed = super().state_dict()
        packed["state"] = {
            index: {
                name: ShardTensor(value) if isinstance(value, WholeTensor) else value
                for name, value in state.items()
            }
            | {"step": int(state["step"])}  # which a captured step counts on the GPU
            for index, state in packed["state"].items()
            if state
        }
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Takes over the settings and the state.

        Args:
            state_dict: What `state_dict()` gave.

        Raises:
            MismatchError: The ranks load different settings or step counts.
        """
        with sections_of("load_state_dict", self._jobs):
            self._load(state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._complete_all()
        with vote_on_loading(self) as vote:
            pairs = zip(self.param_groups, saved_groups(self, state_dict), strict=True)
            groups = [{**own, **saved} for own, saved in pairs]
            saved_states = saved_row_states(self, state_dict)
            for group in groups:
                check_settings(group)
            steps = [int(saved["step"]) for saved in saved_states]
            settings = [describe_settings(group, self.defaults) for group in groups]
            if vote is not None:
                vote.signature = f"{type(self).__name__}, {settings}, step counts {steps}"
        for member, saved, step in zip(self._members, saved_states, steps, strict=True):
            state = self.state[member.handle]
            for name in sorted(state.keys() - {"step"}):
                load_rows(state[name], saved[name], name)
            state["step"] = step
        for index, (own, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            own.update(group, params=own["params"])
            if isinstance(own, GroupOnDevice):
                own.take_counts([self.state[m.handle] for m in self._members if m.group == index])

    def _complete_all(self) -> None:
        """Collective. A scheduler may have turned momentum on, which needs more tables."""
        for group in self.param_groups:
            last = next(handle for handle in reversed(group["params"]) if self.state.get(handle))
            if not self._state_tables(group).keys() <= self.state[last].keys():
                for member in self._members:
                    state = self.state[member.handle]
                    self._complete(state, member.table, self.param_groups[member.group])

    def _complete(self, state: dict[str, Any], table: Table, group: Group) -> dict[str, Any]:
        for name, wanted in self._state_tables(group).items():
            if name not in state:
                row = RowFormat(wanted.dtype, table.row.shape if wanted.per_element else ())
                state[name] = front_of(table.beside(type(self).__name__, row, wanted.initial))
        return state

    @traced("step")
    @announced("step")
    def _step(self) -> None:
        # A GradScaler sets these two for the time of the call.
        scaler = Scaler(getattr(self, "found_inf", None), getattr(self, "grad_scale", None))
        with sections_of("step", self._jobs):
            if not same_objects(self._values(), self._constants or []):
                self._constants = None
                self._complete_all()
            with_grad_mode(False, step_tables, self._claims, self._plan, scaler)
        if self._prepared is not None:
            self._prepared.note_counts()

    def _plan(self, job: Job) -> StepPlan:
        """Inside the step's vote."""
        groups = self.param_groups
        if self._constants is None:
            self._read_settings(job.runtime.capturing())
        rules = self._rules
        if self._prepared is None or not self._prepared.is_current(self.state, groups, rules):
            members = [(m.table, self.state[m.handle], m.group) for m in self._members]
            self._prepared = PreparedTables(members, self.state, groups, rules)
        return self._prepared.plan(job, self._described, rules)

    def _values(self) -> list[object]:
        values: list[object] = []
        for group in self.param_groups:
            values += map(group.get, self.defaults)
        return values

    def _read_settings(self, capturing: bool) -> None:
        groups = self.param_groups
        if not capturing:  # under which a setting's tensor cannot be read
            settings = [describe_settings(group, self.defaults) for group in groups]
            if settings != self._checked:
                for group in groups:
                    check_settings(group)
                self._checked, self._described = settings, f"{type(self).__name__}, {settings}"
        self._rules = list(map(self._rule, groups))
        if not capturing and all(map(_is_constant, values := self._values())):
            self._constants = values


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, float | int | str)


def step_after(closure: Callable[[], Any] | None, step: Callable[[], None]) -> Any:
    """Returns the closure's loss. The closure is the user's, and so runs outside the section."""
    loss = None if closure is None else with_grad_mode(True, closure)
    (torch.compiler.disable(step) if torch.compiler.is_compiling() else step)()
    return loss


def jobs_of(optimizer: RowOptimizer) -> list[Job]:
    return optimizer._jobs  # noqa: SLF001


def complete_state(optimizer: RowOptimizer) -> None:
    """Collective. Gives it all the tables that its settings need."""
    optimizer._complete_all()  # noqa: SLF001
