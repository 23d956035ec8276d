"""An embedding's row gradients between `backward` and `step`, kept in line with torch's tools.

DDP, GradScaler, `zero_grad` and torch's clipping act only on Parameters, so two small ones stand
in for the rows:

- The module's *anchor* leaves every `backward` with one fixed, tiny gradient, or NaN if the rows'
  overflowed. If that is then dropped or scaled, so are the rows'. It has two elements, which tell a
  scaling from other changes, such as added noise.
- The *handle* is the one that our optimizers list. Its gradient is 1, or NaN, and a GradScaler
  turns it into the inverse of the scale. The anchor cannot serve for that too: a dense optimizer
  over `model.parameters()` holds it, so it would be unscaled twice.
"""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from wholestore.errors import InvalidValueError

# Small beside the norm that torch's clipping finds, but not too small for DDP's float16 hook.
ANCHOR_GRADIENT = (2.0**-14, -(2.0**-13))


@dataclass
class Lookup:
    """The gradient of one lookup."""

    ids: torch.Tensor  # negative for the padding row
    rows: torch.Tensor
    version: int  # of `rows`, which is not copied
    from_anchor: float = 1.0  # what the anchor's gradient has been multiplied by since
    clipped: float = 1.0  # by our own clipping
    follows_anchor: bool = True

    def factor(self, unscale: float) -> float:
        """What to multiply the rows by, given the inverse of a GradScaler's scale."""
        # A dense optimizer may have unscaled the anchor already. Its factor is then nearer to
        # `unscale` than to 1.
        seen = (abs(self.from_anchor) <= unscale**0.5) == (unscale <= 1)
        return self.clipped * self.from_anchor * (1 if seen else unscale)


class RowGradients:
    def __init__(self, anchor: torch.nn.Parameter) -> None:
        self.anchor = anchor
        self.handle = torch.nn.Parameter(anchor.new_zeros(1))
        self._pattern = anchor.new_tensor(ANCHOR_GRADIENT)
        self._watched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.owners: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # Looking for an overflow reads every gradient row, so it stops if no GradScaler is in use.
        self.watches_overflow = True
        self._lookups: list[Lookup] = []
        self._backward_pass: int | None = None
        self._anchor_after_backward: torch.Tensor | None = None
        self._reset_handle()

    def add_owner(self, optimizer: torch.optim.Optimizer) -> None:
        self.owners.add(optimizer)
        _owned.add(self)
        _watch_dense_optimizers()

    def record(self, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Takes a lookup's gradient during `backward`, and returns the anchor's."""
        gradient = torch.zeros_like(self.anchor)
        if not self.owners:
            self._lookups.clear()
            return gradient
        self._begin_backward()
        self._lookups.append(Lookup(ids, rows, rows._version))
        if self.watches_overflow:
            gradient += 0 * rows.sum(dtype=torch.float32).to(gradient.device)
        return gradient

    def watch_ddp(self) -> None:
        """With `find_unused_parameters`, DDP also averages the anchor in a `backward` without any
        lookup on this rank, which must not pass for a scaling."""
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or not ddp.find_unused_parameters or ddp in self._watched:
            return

        def watch_outputs(module: object, inputs: object, outputs: object) -> None:
            for output in tree_leaves(outputs) if self._lookups else ():
                if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                    output.register_hook(lambda _: self._begin_backward())

        self._watched.add(ddp)
        ddp.register_forward_hook(watch_outputs)

    def lookups(self) -> list[Lookup]:
        self._follow_anchor()
        if any(lookup.rows._version != lookup.version for lookup in self._lookups):
            raise InvalidValueError(
                "a tensor that was passed to backward() has been changed in place, and the "
                "embedding's rows still need it; pass a clone, or change it after step()"
            )
        return self._lookups

    def unscale(self) -> float:
        """1, or what `GradScaler.unscale_` has multiplied by. NaN after an overflow."""
        return 1.0 if self.handle.grad is None else float(self.handle.grad)

    def forget(self) -> None:
        """Leaves the anchor's gradient, where a dense optimizer may yet look for an overflow."""
        self._lookups = []
        self._backward_pass = self._anchor_after_backward = None
        self._reset_handle()

    def leave_anchor(self) -> None:
        """A dense optimizer is using the anchor's gradient, and will then clear it as its own."""
        self._follow_anchor()
        self._anchor_after_backward = None
        for lookup in self._lookups:
            lookup.follows_anchor = False

    def _reset_handle(self) -> None:
        # Never None, since a GradScaler needs a gradient to check on a rank without lookups too.
        self.handle.grad = torch.ones_like(self.handle)

    def _begin_backward(self) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass == self._backward_pass:
            return
        self._follow_anchor()
        self._backward_pass, self._anchor_after_backward = backward_pass, None
        self.anchor.data.zero_()  # so that weight decay adds nothing to its gradient
        if not self._lookups:
            self.anchor.grad = None
        earlier, accumulated = len(self._lookups), False

        def after_accumulation(_: torch.Tensor) -> None:
            nonlocal accumulated
            accumulated = True
            self._fix_anchor_gradient()  # before DDP takes it

        def finish() -> None:
            hook.remove()
            if not accumulated:  # as under torch.autograd.grad
                del self._lookups[earlier:]
            self._end_backward(earlier)

        hook = self.anchor.register_post_accumulate_grad_hook(after_accumulation)
        # DDP averages the anchor in a callback of its own, which is queued later than the first.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(finish))

    def _fix_anchor_gradient(self) -> torch.Tensor | None:
        if self.anchor.grad is None:
            return None
        return self.anchor.grad.detach().mul_(0).add_(self._pattern.to(self.anchor.device))

    def _end_backward(self, earlier: int) -> None:
        gradient = self._fix_anchor_gradient()
        if gradient is None:
            return
        self._anchor_after_backward = gradient.clone()
        self.handle.grad = (1 + 0 * gradient[:1]).to(self.handle.device)
        for lookup in self._lookups[earlier:]:
            if _shares_memory(lookup.rows):
                lookup.rows = lookup.rows.clone()
                lookup.version = lookup.rows._version

    def _follow_anchor(self) -> None:
        before, now = self._anchor_after_backward, self.anchor.grad
        if before is None:
            return
        factor = 0.0
        if now is not None:
            factor = _scaling(*torch.stack([before.to(now.device), now.detach()]).tolist())
            self._anchor_after_backward = now.detach().clone()
        if factor == 0:
            self._lookups = [lookup for lookup in self._lookups if not lookup.follows_anchor]
            self._anchor_after_backward = None
            self._reset_handle()
        else:
            for lookup in self._lookups:
                lookup.from_anchor *= factor if lookup.follows_anchor else 1


def _scaling(old: list[float], new: list[float]) -> float:
    """The factor between two gradients, or 1 if there is none."""
    if not any(new):
        return 0.0
    first, second = (
        after / before if before else math.nan for before, after in zip(old, new, strict=True)
    )
    return first if math.isfinite(first) and math.isclose(first, second, rel_tol=1e-6) else 1.0


def _shares_memory(tensor: torch.Tensor) -> bool:
    """Autograd may have made another view of it some parameter's `.grad`, which will change."""
    storage = tensor.untyped_storage()
    own_references = 2 + (tensor._base is not None)  # the tensor, `storage`, and its base
    return torch._C._storage_Use_Count(storage._cdata) > own_references


_owned: weakref.WeakSet[RowGradients] = weakref.WeakSet()


@functools.cache
def _watch_dense_optimizers() -> None:
    """Tells a dense optimizer's `zero_grad` after its step from one that is meant for the rows."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    waiting = {id(rows.anchor): rows for rows in _owned if rows._lookups}
    for group in optimizer.param_groups if waiting else ():
        for parameter in group["params"]:
            if id(parameter) in waiting:
                waiting[id(parameter)].leave_anchor()
