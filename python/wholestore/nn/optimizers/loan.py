"""Lending tables to one of torch's optimizers, for one step.

If the optimizer treats each element by itself, the rank's own shard takes the table's place in the
groups, and the state lies in tables beside it. For any other optimizer the weight itself becomes a
copy of all rows, since that may know it by its identity or its attributes.
"""

import functools
import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import optim

from wholestore import _torch
from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.join.announced import CONTINUED, announced
from wholestore.nn.optimizers.groups import Group
from wholestore.nn.optimizers.lent_weight import give_back, lend
from wholestore.nn.optimizers.torch_state import (
    ListedWeight,
    new_state,
    places_in,
    state_in_tables,
    steps_by_shard,
)
from wholestore.nn.weights.gradient_view import as_factor
from wholestore.nn.weights.table_gradient import at_owners
from wholestore.nn.weights.weight import Weight
from wholestore.nn.weights.writes import expire_cache
from wholestore.table.call_gradient import captured_without_step
from wholestore.table.front.shard_tensor import ShardTensor
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import RowBlock, pausing_workers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Loan:
    """The stand-ins of the step that `frame` runs."""

    def __init__(self, optimizer: optim.Optimizer, frame: FrameType) -> None:
        self.optimizer = optimizer
        self._frame: FrameType | None = frame  # until it is closed
        self.places: list[ListedWeight] = []
        # These keep other threads and workers away, also during later calls of a closure, after
        # which a line search restores the rows that it saw before.
        self._held: list[AbstractContextManager[object]] = []
        self.by_shard = steps_by_shard(optimizer)
        self.only_follows = False  # under `join`, and so takes the new rows from another rank
        self.sparse = self.by_shard and isinstance(optimizer, optim.SparseAdam)

    @_torch.never_compiled
    def open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments for the step. One with a closure begins only after that."""
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            self._begin()
            return args, kwargs
        lending = functools.partial(self._around, closure)
        return ((lending, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": lending})

    @_torch.never_compiled
    def settle(self, error: BaseException | None = None) -> None:
        """What a step has changed before an error stays so, as in torch."""
        alone = all(place.table.job.size == 1 for place in self.places)
        if error is None or isinstance(error, Exception) or alone:  # Ctrl-C must wait for no rank
            self._end()

    @_torch.never_compiled
    def close(self) -> None:
        """Local, and so all that can be done after a failure. It may be repeated."""
        self._take_back()
        while self._held:
            self._held[-1].__exit__(None, None, None)
            self._held.pop()
        self._frame = None

    def _around(self, closure: Callable[[], Any]) -> Any:
        """LBFGS calls it several times in a step, and changes the rows in between."""
        if self._frame is None:  # the optimizer has kept it beyond its step
            return closure()
        self._end()
        loss = closure()
        self._begin()
        return loss

    @_torch.without_grad
    @announced("step")
    def _begin(self) -> None:
        """Collective, unless no listed table is this optimizer's to train."""
        places = list(places_in(self.optimizer))
        for place in places:
            if place.weight.trained.owners:
                self._leave_to_owner(place.weight)
        trained = [place for place in places if _may_move(place.weight)]
        idle = [place for place in places if place not in trained]
        if not self.by_shard:  # one copy serves a weight that is listed twice
            trained = list({id(place.weight): place for place in trained}.values())
        jobs = dict.fromkeys(place.table.job for place in trained)
        for job in sorted(jobs, key=id):  # as in `sections_of`
            self._hold(job.channel.section.lease(self._frame, "step", job.channel.timeout))
        for job in jobs:
            self._agree(job, its := [place for place in trained if place.table.job is job])
            tables = [place.table for place in its if place.moves or not self.by_shard]
            self._hold(pausing_workers(job, "step", tables))
        self._make_stand_ins(trained)
        self.places = trained + idle
        for place in self.places if self.by_shard else idle:
            place.group["params"][place.index] = place.stand_in
            self._lend_state(place)
        for place in () if self.by_shard else trained:
            lend(place.weight, place.stand_in)

    @_torch.without_grad
    @announced(CONTINUED)
    def _end(self) -> None:
        """Collective, as `_begin` was. All ranks then see the new rows."""
        moved = [place for place in self.places if place.moves]
        lent = [self.optimizer.state.get(place.stand_in, {}) for place in moved]
        self._take_back()
        for place, state in zip(moved, lent, strict=True):
            if self.by_shard:
                self._keep_state(place, state)
            else:
                _keep_copy(place)
            place.table.ids.end_step()
            expire_cache(place.table)
        for job in dict.fromkeys(place.table.job for place in moved):
            job.barrier("step")

    def _hold(self, block: AbstractContextManager[object]) -> None:
        self._held.append(block)  # first, so that Ctrl-C cannot come between the two
        block.__enter__()

    def _take_back(self) -> None:
        for place in self.places:
            give_back(place.weight)
            place.group["params"][place.index] = place.weight
            self.optimizer.state.pop(place.stand_in, None)
        self.places = []

    def _leave_to_owner(self, weight: Weight) -> None:
        weight.trained.wait_for_owner()
        self.optimizer.state.pop(weight, None)
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            weight.trained.gradient().note_unscale(1 / as_factor(scale))  # as a fused step would

    def _agree(self, job: Job, places: list[ListedWeight]) -> None:
        with job.vote("step") as vote:
            settings = [(place.table.name, _settings(place.group)) for place in places]
            vote.signature = f"{type(self.optimizer).__name__}, {settings}"
            has_gradient = [place.weight.trained.has_gradient() for place in places]
            for place, has in zip(places, has_gradient, strict=True):
                if has:
                    self._check(place)
            anywhere = vote.greatest(*has_gradient)
            roles = vote.greatest(self.only_follows, -1 if self.only_follows else job.rank)
        any_follows, last_that_steps = roles.value
        for place, moves in zip(places, anywhere.value, strict=True):
            place.moves, place.leader = bool(moves), last_that_steps if any_follows else None

    def _make_stand_ins(self, places: list[ListedWeight]) -> None:
        if self.by_shard:
            moving = [place for place in places if place.moves]
            gradients = [place.weight.trained.gradient() for place in moving]
            for place, sums in zip(moving, at_owners("step", gradients), strict=True):
                self._lend_shard(place, sums)
        else:
            for place in places:
                self._lend_copy(place)
                give_memory(self.optimizer.state.get(place.weight, {}))

    def _check(self, place: ListedWeight) -> None:
        name, table, weight = type(self.optimizer).__name__, place.table, place.weight
        rows_only = "an optimizer from ws.optim, which updates only the rows that were looked up"
        if table.runtime.capturing() or table in captured_without_step:
            captured_without_step.discard(table)
            raise InvalidValueError(
                f"{name} would not train a table in a CUDA graph's replays; use an optimizer from "
                "ws.optim and capture its step too, or look up outside the graph"
            )
        if table.frozen:
            raise InvalidValueError(
                f"a table {table.why_frozen}, so {name} cannot train it; call "
                "requires_grad_(False) on its weight"
            )
        if not table.shards.in_memory or (table.keyed and not self.sparse):
            kind = "is keyed" if table.shards.in_memory else "lies on disk"
            raise InvalidTypeError(f"{name} cannot train a table that {kind}; use {rows_only}")
        if weight.dtype.itemsize > table.row.dtype.itemsize:
            raise InvalidTypeError(
                f"{name} would lose small updates of {weight.dtype} in a table of "
                f"{table.row.dtype}; use an optimizer from ws.optim, which rounds stochastically"
            )
        rate = place.group.get("lr")
        if torch.is_tensor(rate) and not rate.is_cpu and table.placement.location == "cpu":
            raise InvalidValueError(
                f"{name} cannot read a rate on the GPU for a table on the host; pass lr as a number"
            )
        size = max(table.partition.counts) * table.row.size
        if size > weight.update_limit and not self.sparse:
            raise InvalidValueError(
                f"{name} would update all {size:,} bytes of a rank's rows in each step; use "
                f"{rows_only}, or raise weight.update_limit from {weight.update_limit:,}"
            )
        if not self.by_shard:
            weight.trained.check_readable_whole(f"{name}, which may mix a parameter's elements,")

    def _lend_shard(
        self, place: ListedWeight, sums: tuple[torch.Tensor, torch.Tensor] | None
    ) -> None:
        table, state = place.table, state_in_tables(self.optimizer, place)
        place.shards = {name: _own_rows(kept) for name, kept in state.items()}
        rows = _own_rows(place.weight.table)
        place.stand_in = torch.nn.Parameter(rows)
        # A fused step would copy these from the GPU to a shard on the host, and not wait for them.
        for name in ("grad_scale", "found_inf") if rows.is_cpu else ():
            if (value := getattr(self.optimizer, name, None)) is not None:
                setattr(self.optimizer, name, value.cpu())
        slots, values = torch.empty(0, dtype=torch.int64, device=rows.device), rows[:0]
        if sums is not None:
            slots = (table.ids.slots_of(sums[0]) - table.shards.first).to(rows.device)
            values = sums[1].to(rows).view(len(slots), *table.row.shape)
        if self.sparse:
            gradient = torch.sparse_coo_tensor(
                slots[None], values, rows.shape, check_invariants=False
            )
        else:
            gradient = torch.zeros_like(rows).index_copy_(0, slots, values)
        place.stand_in.grad = gradient

    def _lend_copy(self, place: ListedWeight) -> None:
        """It may change rows that have no gradient, as an average or a random search does."""
        weight, dtype = place.weight, place.table.row.dtype
        weight.trained.check_readable_whole(type(self.optimizer).__name__)
        place.stand_in, place.moves = torch.nn.Parameter(weight.table[:]), not place.table.frozen
        gradient = weight.trained.gradient().dense("step")  # after all ranks have read
        place.stand_in.grad = None if gradient is None else gradient.to(dtype)
        if place.table.job.size > 1:
            place.stand_in.register_hook(_refuse_backward)
        if place.moves:
            place.table.writable()
        place.writes = place.table.writes

    def _lend_state(self, place: ListedWeight) -> None:
        if place.moves and (state := self.optimizer.state.get(place.weight)):
            lent = self.optimizer.state[place.stand_in] = {**state, **place.shards}
            if place.group.get("fused") and torch.is_tensor(state.get("step")):
                lent["step"] = state["step"].to(place.stand_in.device)

    def _keep_state(self, place: ListedWeight, lent: dict[str, Any]) -> None:
        for name in sorted(lent):
            value = lent[name]
            if isinstance(value, torch.Tensor) and value.dim():
                known = self.optimizer.state[place.weight].get(name)
                kept = (
                    known.table
                    if name in place.shards
                    else new_state(place.group, place.weight, name)
                )
                if value is not place.shards.get(name):
                    _own_rows(kept).copy_(value)
                value = ShardTensor(kept)
            self.optimizer.state[place.weight][name] = value


def give_memory(state: dict[str, Any]) -> None:
    """A constant that an optimizer was made with may be one expanded element."""
    state.update({name: v.contiguous() for name, v in state.items() if torch.is_tensor(v)})


def _keep_copy(place: ListedWeight) -> None:
    """With its gradient, which the step may have zeroed or changed."""
    if place.table.writes != place.writes:
        raise InvalidValueError(
            "the optimizer wrote to a table through a .data or a view from before its step; take "
            "that from the parameter inside step()"
        )
    (first, end), trained, job = place.table.row_range, place.weight.trained, place.table.job
    if place.leader is not None:
        with job.vote("step"):
            new = place.stand_in.data = place.stand_in.data.contiguous()
        with job.channel.committed("step"):
            dist.broadcast(new, group=job.groups.users, group_src=place.leader)
    rows = place.stand_in[first:end].to(place.table.row.dtype)
    place.table.put(RowBlock(range(first, end), rows))
    if place.stand_in.grad is None:
        trained.assign(None)
    else:
        trained.gradient().set_dense(place.stand_in.grad)


def _refuse_backward(gradient: torch.Tensor) -> None:
    raise InvalidValueError(
        "a table's gradient from a backward inside step() would not be averaged over the ranks; "
        "run it in the closure, as step's first argument, or outside step()"
    )


def _may_move(weight: Weight) -> bool:
    """The same on all ranks."""
    trained = weight.trained
    alone = trained.table.job.size == 1
    return not trained.owners and (trained.requires_grad or (alone and trained.has_gradient()))


def _settings(group: Group) -> list[object]:
    """Owners whose settings differ would update their rows unalike."""
    return [value for _, value in sorted(group.items()) if isinstance(value, numbers.Real | tuple)]


def _own_rows(tensor: WholeTensor) -> torch.Tensor:
    table_of(tensor, "state").writable()
    return tensor.local()
