"""An embedding's row gradients between `backward` and `step`.

DDP, GradScaler, `zero_grad` and clipping act only on Parameters, so two small ones stand for the
rows: the module's *anchor*, and the *handle* that our optimizers list. One would not do, since a
dense optimizer over `model.parameters()` holds the anchor too. The `.grad` of each is a `StandIn`,
which passes on what is done to it. Assignments to `.grad` are noticed at the next use.
"""

import weakref
from collections.abc import Iterable

import torch

from wholestore import _torch
from wholestore.embedding.advice import Advice, Adviser
from wholestore.embedding.sparse_gradient import Factor, Lookup, SparseGradient
from wholestore.embedding.stand_in import StandIn

# By the anchor's id. A plain dict, since each dense step looks for all its parameters here.
_by_anchor: dict[int, "weakref.ref[RowGradients]"] = {}


class RowGradients:
    def __init__(self, anchor: torch.nn.Parameter, ranks: int) -> None:
        self.anchor = anchor
        self.handle = torch.nn.Parameter(anchor.new_zeros(1))
        self.owners: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.adviser = Adviser()
        self.under_ddp = self.under_fsdp = False
        self._blank = torch.zeros_like(anchor)
        self._lent: tuple[torch.Tensor, int] | None = None  # a gradient, and the blank's version
        self._ranks = ranks
        self._gradient = SparseGradient(self.adviser, ranks)
        self._left: torch.Tensor | None = None  # in `anchor.grad`
        self._is_shown = False  # whether that stands for `_gradient`
        self._with_ddp = False  # from the start of a `backward` until DDP has averaged the anchor
        self._used_by: int | None = None
        # Never None, since a GradScaler needs a gradient to check on a rank without lookups too.
        # The reference is weak because the collector does not see through `.grad`.
        current, last = weakref.WeakMethod(self.current), self._gradient.copy().copy
        self._handles_own = StandIn(self.handle, lambda: (current() or last)(), "handle")
        self.handle.grad = self._handles_own
        key = id(anchor)
        _by_anchor[key] = weakref.ref(self, lambda _: _by_anchor.pop(key))

    def current(self) -> SparseGradient:
        if self._lent is not None:  # as when the dense optimizer's step failed
            touched = _torch.version_of(self._blank) != self._lent[1]
            cleared = touched or self.anchor.grad is None
            self.take_back()
            if cleared:
                self.anchor.grad = None
        if self._with_ddp:
            if _torch.backward_pass() < 0:
                self._after_failure()
        elif self.anchor.grad is not self._left:
            self._follow_anchor(self.anchor.grad)
        if self.handle.grad is not self._handles_own:
            self._follow_handle(self.handle.grad)
        return self._gradient

    def record(self, lookup: Lookup) -> torch.Tensor | None:
        """Takes a lookup's gradient during `backward`, and returns the anchor's."""
        if self.under_ddp:
            self.give_to_ddp()
        else:
            self._reopen()
            if not self._is_shown:
                self.show()
        self._used_by = None
        if not self.owners:
            self._gradient.lookups.clear()
            self.adviser.warn(Advice.NO_OPTIMIZER)
        elif self.handle.requires_grad:
            self._gradient.lookups.append(lookup)
        if _torch.has_gradient_hooks(self.anchor):
            self.adviser.warn(Advice.WRITTEN)
        elif not self.under_ddp:
            return None
        if self.under_ddp and self._ranks > 1:  # so that all ranks learn of an overflow on one
            return lookup.overflow().to(self._blank).expand_as(self._blank)
        return torch.zeros_like(self._blank)

    def for_step(self, optimizer: object, unscale: Factor | None) -> list[Lookup]:
        """`unscale` is given if a GradScaler leaves that to the step."""
        gradient = self.current()
        if not gradient.lookups:
            if self._used_by not in (None, id(optimizer)):
                self.adviser.warn(Advice.USED_UP)
        elif gradient.scaler_saw == "anchor":
            self.adviser.warn(Advice.NO_SCALER)
        elif gradient.cleared and not gradient.cleared_by_dense:
            self.adviser.warn(Advice.CLEARED)
        return gradient.scaled(unscale)

    def use_up(self, optimizer: object) -> None:
        """The anchor keeps its stand-in, where a dense optimizer may yet find an overflow."""
        if self._gradient.lookups:
            self._used_by = id(optimizer)
        self._gradient.lookups = []
        self._start_anew()

    def forget(self) -> None:
        self._start_anew()
        self._left = self.anchor.grad = self._used_by = self._lent = None
        self._with_ddp = False
        if self.handle.grad is not self._handles_own:
            self.handle.grad = self._handles_own

    def show(self) -> None:
        gradient = self._gradient
        self._left = self.anchor.grad = StandIn(self.anchor, lambda: gradient, "anchor")
        self._is_shown = True

    def lend(self, for_step: bool = True) -> None:
        """Gives the anchor plain zeros, as for the step of a dense optimizer that holds it."""
        gradient = self.current()
        if self._left is not None:
            gradient.stepped |= self._is_shown and for_step
            self._lent = self._left, _torch.version_of(self._blank)
            # One operation cannot take FSDP's tensors beside a plain one.
            self._left = self.anchor.grad = None if self.under_fsdp else self._blank

    def take_back(self) -> None:
        if self._lent is not None:
            self._left = self.anchor.grad = self._lent[0]
            self._lent = None

    def move_anchor(self, like: torch.Tensor) -> None:
        """To another device or dtype."""
        self.current()
        self._left = self.anchor.grad = None
        self._blank = like.new_zeros(self.anchor.shape)
        self.anchor.data = self._blank.clone()
        if self._is_shown:
            self.show()

    def give_to_ddp(self) -> None:
        """DDP needs a plain gradient, until the end of the running `backward`."""
        if self._with_ddp:
            return
        self._reopen()
        earlier = self._gradient.averaged
        self.anchor.grad = (
            torch.zeros_like(self._blank) if earlier is None else earlier.to(self._blank, copy=True)
        )
        self._with_ddp = True
        # DDP finishes in a callback of its own, which with `static_graph` another one queues.
        _torch.after_backward(self._take_from_ddp, turn=2)

    def _take_from_ddp(self) -> None:
        self._with_ddp = False
        if self.anchor.grad is not None:
            self._gradient.take_average(self.anchor.grad)
        self.show()

    def _after_failure(self) -> None:
        if self.anchor.grad is not None:
            self.adviser.warn(Advice.FAILED)
        self.forget()

    def _reopen(self) -> None:
        gradient = self.current()
        if gradient.cleared and not (gradient.lookups and gradient.cleared_by_dense):
            self._start_anew()
            if gradient.lookups:
                self.adviser.warn(Advice.NOT_STEPPED)
        elif gradient.stepped or gradient.scalings or gradient.is_scaled:
            if gradient.cleared:
                self.adviser.warn(Advice.PILING_UP)
            gradient.reopen()

    def _start_anew(self) -> None:
        self._gradient, self._is_shown = SparseGradient(self.adviser, self._ranks), False

    def _follow_anchor(self, assigned: torch.Tensor | None) -> None:
        if self._adopt(assigned):
            return
        self._left = assigned
        if self._gradient.lookups and assigned is not None and not _is_zero(assigned):
            self.show()
            self.adviser.warn(Advice.WRITTEN)
        elif self._gradient.stepped:
            self._gradient.cleared, self._is_shown = True, False
        else:
            self._start_anew()
            self._used_by = None

    def _follow_handle(self, assigned: torch.Tensor | None) -> None:
        self.handle.grad = self._handles_own
        if assigned is None or _is_zero(assigned):
            self.forget()
        elif not self._adopt(assigned):
            self.adviser.warn(Advice.WRITTEN)

    def _adopt(self, assigned: torch.Tensor | None) -> bool:
        if (
            not isinstance(assigned, StandIn)
            or assigned.find_gradient().adviser is not self.adviser
        ):
            return False
        self._gradient = assigned.find_gradient()
        self.show()
        return True


def gradients_among(parameters: Iterable[object]) -> list[RowGradients]:
    """Of those that are anchors."""
    found = [_by_anchor.get(key) for key in map(id, parameters) if key in _by_anchor]
    return [gradients for reference in found if reference and (gradients := reference())]


def _is_zero(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, StandIn) and not tensor.any()
