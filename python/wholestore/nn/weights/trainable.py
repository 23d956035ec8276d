"""What stands behind a Parameter that is a table, as a plain object with no torch function."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.weights.record import Claim, Record
from wholestore.nn.weights.table_gradient import TableGradient
from wholestore.table.call_gradient import CallGradient, Factor
from wholestore.table.front.whole_tensor import WholeTensor, table_of

TRAINABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class Limits:
    """In bytes. A Parameter shares them with its aliases."""

    read: int = 2**30  # of a table that a rank reads whole
    update: int = 2**30  # of a shard all of whose rows a torch optimizer updates


class Trainable:
    """Its gradient is its own `TableGradient` and its part of the later calls in its records.

    A torch optimizer may list it although a row optimizer owns it. The two then step and zero in
    any order: once torch's has stepped, the gradient waits for the owner, even if it is zeroed.
    """

    requires_grad = False
    lookup_dtype: torch.dtype | None = None  # once the model has been cast
    refusal: str | None = None  # what to raise if a gradient arrives
    was_torchs = False  # a plain Parameter, until `shard_embeddings`
    is_former = False  # an alias that has kept its rows when `.data` was assigned others
    waits = False  # for its owner's step
    used_by: int | None = None  # the id of the one among several owners that has stepped
    _cleared = False  # while it waited
    _gradient: TableGradient | None = None

    def __init__(self, front: WholeTensor, limits: Limits) -> None:
        self.front, self.table, self.limits = front, table_of(front, "weight"), limits
        self.owners: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._sparse_optimizers: list[weakref.ref[object]] = []
        self.lone_sets: dict[object, Any] = {}  # by the settings of a lookup in it alone
        self._records: list[weakref.ref[Record]] = []

    @functools.cached_property
    def record(self) -> Record:
        """That of its lone lookups."""
        return Record([self])

    def set_requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad = requires_grad
        self._refresh()

    def keep_former_rows(self, copy: WholeTensor) -> None:
        """For an alias, which from now on stands for the copy."""
        limits, dtype = self.limits, self.lookup_dtype
        vars(self).clear()
        Trainable.__init__(self, copy, limits)
        self.lookup_dtype, self.is_former = dtype, True

    def set_lookup_dtype(self, dtype: torch.dtype | None) -> None:
        self.lookup_dtype = None if dtype == self.table.row.dtype else dtype
        self._refresh()

    def check_readable_whole(self, operation: str) -> None:
        if (error := self.why_not_whole(operation)) is not None:
            raise error

    def why_not_whole(self, operation: str) -> Exception | None:
        """Why no rank may have a copy of all rows, if that is so."""
        table = self.table
        if table.keyed:
            return InvalidTypeError(
                f"{operation} needs all rows in order, which a keyed table lacks; look up keys, "
                "or use local() with local_keys()"
            )
        if (size := table.count * table.row.size) > self.limits.read:
            return InvalidValueError(
                f"{operation} would put all {size:,} bytes of a table on each rank; index the "
                "rows that you need, initialize it with reset_parameters(init=...), or raise "
                f"weight.read_limit from {self.limits.read:,}"
            )
        return None

    # Its records and owners.

    def records(self) -> list[Record]:
        return [record for reference in self._records if (record := reference()) is not None]

    def join(self, record: Record) -> None:
        self._records = list(map(weakref.ref, [*self.records(), record]))
        self._enlist()
        if self._gradient is not None or self.waits:
            self._touch()

    def set_owner(self, claim: Claim, owns: bool) -> None:
        (self.owners.add if owns else self.owners.discard)(claim)
        self._refresh()
        for owner in self.owners:
            (owner.shared.add if len(self.owners) > 1 else owner.shared.discard)(self)
        if self._gradient is not None or self.waits:
            self._touch()

    def add_sparse_optimizer(self, optimizer: object) -> None:
        own = weakref.ref(self)

        def gone(_: object) -> None:
            if trained := own():
                trained._refresh()  # noqa: SLF001

        alive = [reference for reference in self._sparse_optimizers if reference()]
        self._sparse_optimizers = [*alive, weakref.ref(optimizer, gone)]
        self._refresh()

    def is_stepped(self) -> bool:
        """Whether a keyed table's admission counts steps, and not lookups."""
        return bool(self.owners) or any(reference() for reference in self._sparse_optimizers)

    def note_use(self, by: int | None) -> None:
        self.used_by = by
        self._touch()

    # Its gradient.

    def has_gradient(self) -> bool:
        """On this rank."""
        if self._gradient is not None and self._gradient.exists:
            return True
        return any(self._is_in(record) for record in self.records() if record.calls)

    def gradient(self) -> TableGradient:
        """All of it."""
        self.collect()
        return self.own_gradient()

    def own_gradient(self) -> TableGradient:
        """The object that has all of it after `collect`."""
        if self._gradient is None:
            self._gradient = TableGradient(self.table, True)
            self._enlist()
        self._gradient.averaged = not any(c.members[self] in c.summed for c in self.owners)
        self._touch()
        return self._gradient

    def is_current(self, gradient: TableGradient) -> bool:
        return gradient is self._gradient

    def collect(self) -> None:
        for record in self.records():
            record.split()

    def add_parts(self, calls: list[CallGradient]) -> None:
        gradient = self.own_gradient()
        gradient.extend(calls)
        if gradient.summed_bytes > self.limits.update and not self.owners:
            raise InvalidValueError(
                f"a table's gradients have piled up to {gradient.summed_bytes:,} bytes; step and "
                "zero an optimizer that holds it, freeze it with requires_grad_(False), or raise "
                "weight.update_limit"
            )

    def assign(self, gradient: TableGradient | None) -> None:
        """As `weight.grad = ...` does. Views of the old gradient keep its value."""
        if self.waits and (gradient is None or not gradient.calls):
            self._cleared = True
            return
        if gradient is not self._gradient or gradient is None:
            self.collect()
        self._gradient, self._cleared = gradient, False
        if gradient is not None:
            self._enlist()
            self._touch()

    def zero(self) -> None:
        if self.waits:
            self._cleared = True
        else:
            self.gradient().zero()

    def wait_for_owner(self) -> None:
        """A torch optimizer that lists it is stepping."""
        if self.has_gradient():
            self.waits = True
            self._touch()

    def reopen(self) -> None:
        """A `backward` is about to add to it."""
        self.used_by = None
        cleared, self.waits, self._cleared = self._cleared, False, False
        if cleared:
            self.assign(None)
        elif self._gradient is not None:
            self._gradient.reopen()

    def calls_for_owner(self, unscale: Factor | None) -> list[CallGradient]:
        gradient = self._gradient
        if gradient is None or not gradient.calls:
            return []
        if unscale is None and gradient.overflowed is not None and gradient.overflowed:
            return []  # the owner steps without the scaler that found this
        return gradient.scaled(unscale)

    def start_anew(self, used: bool = False) -> None:
        """A GradScaler may yet ask, for another optimizer, whether the `used` one overflowed."""
        old, self._gradient = self._gradient, None
        self.waits = self._cleared = False
        if used and old is not None and old.overflowed is not None:
            self.own_gradient().used_overflow = old.overflowed

    def forget(self) -> None:
        """The ranks were out of step, so the next step must not apply the failed run's."""
        for record in self.records():
            record.calls = []
        self.start_anew()

    def _is_in(self, record: Record) -> bool:
        place = record.members().index(self)
        return any(call.trace.trained[place] for call in record.calls)

    def _refresh(self) -> None:
        for record in self.records():
            record.refresh()

    def _touch(self) -> None:
        for record in self.records():
            record.touched[weakref.ref(self)] = None
        for claim in self.owners:
            claim.touched[self] = None

    def _enlist(self) -> None:
        if self not in self.table.cut_checks:
            self.table.job.gradients.add(self)
            self.table.cut_checks[self] = functools.partial(_check_cut, weakref.ref(self))


def _check_cut(reference: "weakref.ref[Trainable]", rows: int) -> None:
    trained = reference()
    calls = trained.gradient().calls if trained and trained.has_gradient() else ()
    if any((call.trace.ids >= rows).any() for call in calls):
        raise InvalidValueError("rows to be cut await their step; call step() or zero_grad() first")
