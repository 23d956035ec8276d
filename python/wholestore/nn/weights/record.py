"""The gradients of a set's lookups between `backward` and `step`, and their autograd node.

A record keeps whole calls, and a row optimizer takes them through its claim, so neither runs any
Python for each table. Only when a tool uses a Parameter's `.grad` are the calls split by table.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

from wholestore import _torch
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.weights.table_gradient import MANY_BYTES, MANY_CALLS, TableGradient, bytes_of
from wholestore.table.call_gradient import CallGradient, Factor, join_small

if TYPE_CHECKING:
    from wholestore.nn.weights.trainable import Trainable

Results = TypeVar("Results", torch.Tensor, tuple[torch.Tensor, ...])

_CALLS_AT_ONCE = 512  # whose objects fit in the processor's cache

_running: dict[int, list[CallGradient]] = {}  # the latest `backward`, and its calls so far


class TrackedLookup(Protocol):
    """What a lookup keeps for its `backward`."""

    hold: Any  # keeps its keys from eviction

    def gradient(self, of_results: Any) -> CallGradient: ...
    def gradient_of_weights(self, of_results: Any) -> torch.Tensor: ...


class Record:
    """For Parameters in the order of a set's tables.

    Attributes:
        trains: Whether any of them requires a gradient.
        has_owners: Whether a row optimizer trains any of them.
        lookup_dtypes: What each one's lookups are cast to, or None if none is cast.
        token: The leaf on which the autograd node hangs. It never gets a gradient.
        touched: Those of them that must hear of the next `backward`.
        scaled_by: One of their gradients, whose note of a GradScaler holds for the calls too.
    """

    scaled_by: TableGradient | None = None

    def __init__(self, members: "Sequence[Trainable]") -> None:
        self._members = list(map(weakref.ref, members))  # each keeps a record of its own
        self.calls: list[CallGradient] = []
        self.touched: dict[weakref.ref[Trainable], None] = {}
        self._bytes = self._counted = self._passes = 0
        self._last_pass, self.refreshes = -1, 0
        with torch.inference_mode(False):
            self.token = torch.empty(0, device=members[0].table.runtime.device, requires_grad=True)
        self.refresh()
        for member in members:
            member.join(self)
        for claim in dict.fromkeys(claim for member in members for claim in member.owners):
            claim.join(self)

    def __del__(self) -> None:
        self.split()

    def members(self) -> "list[Trainable | None]":
        return [member() for member in self._members]

    def refresh(self) -> None:
        """After a Parameter was frozen, cast or claimed."""
        members, self.refreshes = self.members(), self.refreshes + 1
        self._trained = tuple(bool(member and member.requires_grad) for member in members)
        self.trains, self._all_train = any(self._trained), all(self._trained)
        self.has_owners = any(member.owners for member in members if member)
        self._refusal = next((m.refusal for m in members if m and m.refusal), None)
        dtypes = tuple(member.lookup_dtype if member else None for member in members)
        self.lookup_dtypes = dtypes if any(dtype is not None for dtype in dtypes) else None

    def track(
        self, results: Results, lookup: TrackedLookup, weights: torch.Tensor | None = None
    ) -> Results:
        """The results with one node, whose `backward` comes to this record and to `weights`."""
        token = self.token if self.trains else None
        refuse_transforms()
        tracked: Results = _apply_lookup(token, weights, (self, lookup, results))
        return tracked

    def add(self, call: CallGradient) -> None:
        """During `backward`."""
        if self._refusal is not None:
            raise InvalidTypeError(self._refusal)
        if self.touched:
            self._reopen()
        if not self._all_train:  # some are frozen, perhaps since the lookup
            if (trained := call.only(self._trained)) is None:
                return
            call = trained
        if not self.calls:
            self._bytes = self._counted = self._passes = 0
        self.calls.append(call)
        if (number := _torch.backward_pass()) >= 0:
            _calls_of_pass(number).append(call)
        if number != self._last_pass or number < 0:
            self._last_pass, self._passes = number, self._passes + 1
            if self._passes >= MANY_CALLS:
                self._bound_memory()

    def split(self) -> None:
        """Hands each Parameter its part of the calls."""
        if not (calls := self.calls):
            return
        parts = [
            (member, [part for call in calls if (part := call.part(place))])
            for place, member in enumerate(self.members())
            if member is not None
        ]
        self.calls = []
        for member, its_parts in parts:
            if its_parts:
                member.add_parts(its_parts)

    def scaled(self, unscale: Factor | None = None) -> list[CallGradient]:
        """The calls. `unscale` replaces what a GradScaler has passed."""
        if len(self.calls) > _CALLS_AT_ONCE:
            self._join_small()
        for call in self.calls:
            call.check_unchanged()
        if unscale is None and self.scaled_by is not None:
            unscale = self.scaled_by.unscale
        return self.calls if unscale is None else [call.times(unscale) for call in self.calls]

    def keep_only(self, wanted: Sequence[bool]) -> None:
        self.calls = [kept for call in self.calls if (kept := call.only(wanted))]
        self._bytes = self._counted = 0

    def _join_small(self) -> None:
        """Checks, joins and frees a few at a time, so that each is read from memory only once."""
        calls = self.calls
        if calls[0].trace.tables[0].runtime.capturing():  # the copies would be made only later
            return
        self._bytes = self._counted = 0
        for first in reversed(range(0, len(calls), _CALLS_AT_ONCE)):
            some = slice(first, first + _CALLS_AT_ONCE)
            for call in calls[some]:
                call.check_unchanged()
            calls[some] = join_small(calls[some])

    def _reopen(self) -> None:
        for member in [member() for member in self.touched]:
            if member is not None:
                member.reopen()
        self.touched.clear()
        self.scaled_by = None

    def _bound_memory(self) -> None:
        """Each Parameter then sums its parts by row."""
        self._bytes += bytes_of(self.calls[self._counted :])
        self._counted = len(self.calls)
        if self._bytes > MANY_BYTES and not self.calls[0].trace.tables[0].runtime.capturing():
            for call in self.calls:
                call.check_unchanged()
            self.split()


class Claim:
    """A row optimizer's hold on Parameters, which torch's optimizers skip for as long as it lives.

    Attributes:
        summed: The places of those whose gradients it adds over the ranks, and does not average.
        touched: Those of them that keep a gradient, or marks, outside the records.
        shared: Those of them that have another owner too.
    """

    def __init__(self, members: "Sequence[Trainable]") -> None:
        self.members = {member: place for place, member in enumerate(members)}
        self.summed: set[int] = set()
        self.touched: dict[Trainable, None] = {}
        self.shared: set[Trainable] = set()
        # Each record, and which of its Parameters are not this claim's, if any is not.
        self._records: list[tuple[weakref.ref[Record], tuple[bool, ...] | None]] = []
        for record in dict.fromkeys(r for member in self.members for r in member.records()):
            self.join(record)
        for member in self.members:
            member.set_owner(self, True)

    def __del__(self) -> None:
        for member in self.members:
            member.set_owner(self, False)

    def join(self, record: Record) -> None:
        others = tuple(member not in self.members for member in record.members())
        alive = [entry for entry in self._records if entry[0]() is not None]
        self._records = [*alive, (weakref.ref(record), others if any(others) else None)]

    def gradients(self, unscale: Factor | None) -> list[CallGradient]:
        """With all factors. `unscale` is given if a GradScaler leaves that to the step."""
        if self.shared and any(member.used_by not in (None, id(self)) for member in self.shared):
            raise InvalidValueError(
                "another optimizer from ws.optim has used up a table's gradients; give each table "
                "to one of them, or call zero_grad() and backward() for each"
            )
        calls = [call for member in self.touched for call in member.calls_for_owner(unscale)]
        for reference, others in self._records:
            if (record := reference()) is None or not record.calls:
                continue
            if unscale is None and record.scaled_by is not None and record.scaled_by.overflowed:
                continue  # it steps without the scaler that found this
            if others is None:
                calls += record.scaled(unscale)
            else:
                own = [not other for other in others]
                calls += filter(None, (call.only(own) for call in record.scaled(unscale)))
        return calls

    def use_up(self) -> None:
        self._clear(used=True)

    def drop(self) -> None:
        self._clear(used=False)

    def _clear(self, used: bool) -> None:
        for member in self.shared:
            member.note_use(id(self) if used and member.has_gradient() else None)
        for reference, others in self._records:
            if (record := reference()) is not None and record.calls:
                if others is None:
                    record.calls = []
                else:
                    record.keep_only(others)
        if self.touched:
            touched, self.touched = self.touched, {}
            for member in touched:
                member.start_anew(used)


def refuse_transforms() -> None:
    if _torch.is_transforming():
        raise InvalidTypeError(
            "torch.func cannot transform a lookup that takes a gradient; look the rows up first, "
            "and pass them to the function"
        )


def whole_records(members: "Collection[Trainable]") -> list[Record]:
    """For a tool that treats all of these alike: the records whose calls it can leave whole.

    Their other records are split, so each one's gradient is its own and its part of those.
    """
    whole = []
    for record in dict.fromkeys(r for member in members for r in member.records() if r.calls):
        trained = [member for member in record.members() if member and member.requires_grad]
        alike = len({call.trace.trained for call in record.calls}) == 1
        fits = alike and sum(record.calls[0].trace.trained) == len(trained) > 1
        if fits and all(member in members and member.owners for member in trained):
            whole.append(record)
        else:
            record.split()
    return whole


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token: torch.Tensor | None,
        weights: torch.Tensor | None,
        given: tuple[Record, TrackedLookup, Any],
    ) -> Any:
        # In a tuple, since autograd would take results that are an input for a view of it.
        ctx.record, ctx.lookup, results = given
        ctx.several = isinstance(results, tuple)
        if ctx.several:
            ctx.set_materialize_grads(False)
        if weights is not None:
            ctx.like = weights.shape, weights.device, weights.dtype
        return results

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[None, torch.Tensor | None, None]:
        lookup, (trains, weighs, _) = ctx.lookup, ctx.needs_input_grad
        gradient = tuple(map(_strided, given)) if ctx.several else _strided(given[0])
        if trains and (not weighs or _torch.accumulates(ctx.next_functions[0][0])):
            ctx.record.add(lookup.gradient(gradient))
        if lookup.hold is not None and not _torch.keeps_graph():
            lookup.hold = None
        if not weighs:
            return None, None, None
        shape, device, dtype = ctx.like
        return None, lookup.gradient_of_weights(gradient).view(shape).to(device, dtype), None


_apply_lookup = _torch.direct_apply(_Lookup)


def _strided(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    return gradient.detach() if gradient.requires_grad else gradient


def _calls_of_pass(number: int) -> list[CallGradient]:
    if (calls := _running.get(number)) is None:
        _running.clear()
        calls = _running[number] = []
        _torch.after_backward(functools.partial(_copy_shared_rows, calls))
    return calls


def _copy_shared_rows(calls: list[CallGradient]) -> None:
    """Autograd may have made another view of the rows some parameter's `.grad`, which changes."""
    if len(calls) == 1 and _torch.storage_users(calls[0].rows)[1] <= 1:  # as in most passes
        calls.clear()
        return
    sharing: defaultdict[tuple[int, int], list[CallGradient]] = defaultdict(list)
    for call in calls:
        sharing[_torch.storage_users(call.rows)].append(call)
    calls.clear()
    for (_, users), ours in sharing.items():
        if users > len({id(call.rows) for call in ours}):
            for call in ours:
                call.rows, call.version = call.rows.clone(), None
