"""The `.grad` of a table.

Zeroing and scaling need no other rank. Norms, clamping and checks of finiteness are collective, and
work at the rows' owners. Any other listed function gets the dense gradient, up to the read limit.
"""

from typing import Any

import torch
import torch.distributed as dist

from wholestore import _torch
from wholestore.errors import InvalidValueError
from wholestore.nn.weights import function_names as names
from wholestore.nn.weights.record import whole_records
from wholestore.nn.weights.table_gradient import TableGradient, at_owners, norms_of, overflows
from wholestore.nn.weights.torch_functions import (
    UNHANDLED,
    Derive,
    Excerpt,
    TorchCall,
    WrapperTensor,
    plain_copy,
)
from wholestore.nn.weights.trainable import Trainable
from wholestore.table.call_gradient import Factor, refuse_captured_tools
from wholestore.table.front.dtensors import whole
from wholestore.table.front.operators import Arithmetic

_PRODUCTS = ("mul", "rmul", "multiply")
_QUOTIENTS = ("div", "truediv", "divide", "true_divide")
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "nan_to_num")
_CHECKS = ("isfinite", "isnan", "isinf")


class GradientView(Arithmetic, WrapperTensor):
    what = "the gradient of a table"
    way_out = "use a clone of the rows that to_dense() gives, or a hook on the lookup's result"
    trained: Trainable
    shown: TableGradient

    @staticmethod
    def __new__(
        cls, trained: Trainable, gradient: TableGradient, dtype: torch.dtype
    ) -> "GradientView":
        view = _torch.wrapper_tensor(cls, trained.front.shape, dtype, trained.front.device)
        view.trained, view.shown = trained, gradient
        return view

    def gradient(self) -> TableGradient:
        """With all that `backward` has added since, if this is still the Parameter's."""
        return self.trained.gradient() if self._is_current() else self.shown

    def alias(self) -> "GradientView":
        return GradientView(self.trained, self.shown, self.dtype)

    def live_shape(self) -> torch.Size:
        return self.trained.front.shape

    def excerpt(self, operation: str) -> tuple[Excerpt, Derive]:
        self.trained.check_readable_whole(operation)
        exists = True

        def read() -> torch.Tensor:
            nonlocal exists
            rows = self.gradient().dense(f"{operation} of a table's gradient")
            exists = rows is not None
            return self.blank().contiguous() if rows is None else rows.to(self.dtype)

        def write(rows: torch.Tensor) -> None:
            if exists:  # or else torch would have had no gradient to change
                self.gradient().set_dense(rows)

        # No rank can tell by itself that another's part has changed, so each use reads anew.
        return Excerpt(read, write, object), lambda rows: rows

    def handle_call(self, call: TorchCall) -> Any:
        if call.name == _torch.UNSCALE:
            return _unscale(call)
        if call.name == "_foreach_norm" and (order := _order_of(call)) is not None:
            return _norms_among(call, order)
        if call.first is not self or call.kwargs.get("out") is not None:
            return UNHANDLED
        name, in_place = names.without_marks(call.name)
        if name in ("detach", "data", "coalesce"):
            return self if in_place else self.alias()
        if name in ("requires_grad", "requires_grad=") and not call.argument(1, default=True):
            return self
        if name == "grad":
            return None
        if name in ("norm", "linalg_vector_norm") and (order := _order_of(call)) is not None:
            return _norms([self], order)[0].to(call.kwargs.get("dtype") or self.dtype)
        if name in _CHECKS:
            return _Check(self, call)
        if name == "all_reduce":
            return self._all_reduce(call)
        if name in names.CASTS:
            return self._cast(call)
        if name in names.LIKE:
            return self._like(call)
        if name == "share_memory":
            return self
        if name == "to_dense":
            return self.plain(name)
        if name in ("copy", "data=") and (in_place or name == "data="):
            return self._copy(call)
        return self._change(call, name, in_place)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"gradient of {self.trained.front}"

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain("pickle").__reduce_ex__(protocol)

    def _is_current(self) -> bool:
        return self.trained.is_current(self.shown)

    def _copied(self, dtype: torch.dtype | None = None) -> "GradientView":
        return GradientView(self.trained, self.gradient().copy(), dtype or self.dtype)

    def _change(self, call: TorchCall, name: str, in_place: bool) -> Any:
        """What keeps the rows that were not looked up at zero."""
        operands = [*call.args[1:], *call.kwargs.values()]
        if name == "zero" or (name == "fill" and _is_python_zero(call.argument(1, "value"))):
            (self.trained if self._is_current() else self.shown).zero()
            return self
        other = operands[0] if len(operands) == 1 else None
        adds = name == "add" and isinstance(other, GradientView)
        adds = adds and other.trained.table is self.trained.table  # type: ignore[union-attr]
        scales = name in (*_PRODUCTS, *_QUOTIENTS) and other is not None and _is_number(other)
        clamps = name in _CLAMPS and all(map(_is_number, operands)) and self._keeps_zero(call)
        if not (adds or scales or clamps or name in ("neg", "clone")):
            return UNHANDLED
        result = self if in_place else self._copied()
        gradient = result.gradient()
        if adds:
            added = other.gradient().scaled()  # type: ignore[union-attr]
            gradient.extend([call.times(1 / gradient.unscale) for call in added])
        elif clamps:
            gradient.change_elements(
                f"{name} of a table's gradient",
                lambda rows: rows.copy_(call.run(lambda t: rows if t is self else t)),
            )
        elif name != "clone":
            factor = as_factor(-1 if name == "neg" else other)
            gradient.scale(_inverse(factor) if name in _QUOTIENTS else factor)
        return result

    def _keeps_zero(self, call: TorchCall) -> bool:
        refuse_captured_tools(self.trained.table)
        zero = torch.zeros(1, dtype=self.dtype, device=self.device)
        return not call.run(lambda tensor: zero if tensor is self else tensor).any()

    def _copy(self, call: TorchCall) -> Any:
        source = call.args[1]
        if isinstance(source, GradientView) and source.trained.table is self.trained.table:
            self.gradient().assign(source.gradient())
        else:
            self.gradient().set_dense(dense_for(self.trained, source, broadcasts=True))
        return self if call.name == "copy_" else None

    def _cast(self, call: TorchCall) -> Any:
        like = call.run(lambda t: t.new_empty(0))
        if not isinstance(like, torch.Tensor):  # the name of its type
            return like
        if _torch.is_converting_module():
            same = like.dtype == self.dtype
            return self if same else GradientView(self.trained, self.shown, like.dtype)
        if like.device != self.device or not like.is_floating_point():
            return self.plain(call.name).to(like)
        same = like.dtype == self.dtype and not call.kwargs.get("copy")
        return self if same else self._copied(like.dtype)

    def _like(self, call: TorchCall) -> Any:
        if _torch.is_converting_module():
            return self
        if call.name == "zeros_like" and not call.kwargs:
            return self._copied().zero_()
        self.trained.check_readable_whole(call.name)
        return call.run(lambda tensor: self.blank() if tensor is self else tensor)

    def _all_reduce(self, call: TorchCall) -> Any:
        """It already stands for the mean over the ranks, on each of them."""
        job, gradient = self.trained.table.job, self.gradient()
        operation = call.argument(1, "op", default=dist.ReduceOp.SUM)
        same_ranks = dist.get_world_size(call.argument(2, "group")) == job.size
        if not (same_ranks and gradient.averaged) or operation not in _MEAN_OR_SUM:
            raise self.refusal("an all_reduce other than the sum or mean over the table's ranks")
        if operation == dist.ReduceOp.SUM:
            gradient.scale(float(job.size))
        # The caller may wait for the handle that this returns.
        return call.run(lambda tensor: torch.zeros(1, device=self.device))


_MEAN_OR_SUM = dist.ReduceOp.SUM, dist.ReduceOp.AVG


class _Check(WrapperTensor):
    """What `isfinite`, `isnan` or `isinf` gives. Its `any` and `all` need no dense gradient."""

    what, way_out = "a check of a table's gradient", "call any() or all() on it"
    checked: GradientView
    check: TorchCall

    @staticmethod
    def __new__(cls, checked: GradientView, call: TorchCall) -> "_Check":
        made = _torch.wrapper_tensor(cls, checked.live_shape(), torch.bool, checked.device)
        made.checked, made.check = checked.clone(), call  # type: ignore[assignment]
        return made

    def alias(self) -> "_Check":
        return _Check(self.checked, self.check)

    def live_shape(self) -> torch.Size:
        return self.checked.live_shape()

    def excerpt(self, operation: str) -> tuple[Excerpt, Derive]:
        excerpt = Excerpt(lambda: self._of(self.checked.plain(operation)), self._refuse, int)
        return excerpt, lambda rows: rows

    def handle_call(self, call: TorchCall) -> Any:
        asked = self.check.name, call.name
        if len(call.args) != 1 or call.kwargs or call.first is not self:
            return UNHANDLED
        if asked not in (("isfinite", "all"), ("isnan", "any"), ("isinf", "any")):
            return UNHANDLED
        gradient, operation = self.checked.gradient(), f"{asked[0]} of a table's gradient"
        overflowed = overflows(operation, [gradient])
        if call.name == "all":
            return ~overflowed
        if overflowed:
            job, (found,) = gradient.table.job, at_owners(operation, [gradient])
            with job.section(operation), job.vote(operation) as vote:
                anywhere = vote.greatest(found is not None and bool(self._of(found[1]).any()))
            overflowed.fill_(bool(anywhere.value[0]))
        return overflowed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.check.name} of the {self.checked}"

    def _of(self, rows: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.check.function(rows)
        return result

    def _refuse(self, rows: torch.Tensor) -> None:
        raise self.refusal("a change in place")


def as_factor(number: Any) -> Factor:
    number = whole(number)  # as from torch's clipping under FSDP
    if isinstance(number, torch.Tensor) and not number.is_cpu:
        return number.detach().to(torch.float32, copy=True).reshape(())
    return float(number)


def dense_for(trained: Trainable, value: torch.Tensor, broadcasts: bool = False) -> torch.Tensor:
    """A plain tensor that is to be a table's gradient."""
    rows: torch.Tensor = plain_copy(value, "an assignment to .grad")
    shape = trained.front.shape
    rows = rows.expand(shape) if broadcasts else rows
    if rows.shape != shape:
        raise InvalidValueError(f"a gradient of {tuple(shape)} cannot be {tuple(rows.shape)}")
    rows = rows if rows.layout is torch.strided else rows.to_dense()
    if trained.table.keyed and rows.any():
        trained.check_readable_whole("a dense gradient")
    return rows


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not isinstance(value, WrapperTensor)
    return value is None or isinstance(value, int | float)


def _is_python_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


def _inverse(factor: Factor) -> Factor:
    return torch.inf if isinstance(factor, float) and factor == 0 else 1 / factor


def _order_of(call: TorchCall) -> float | None:
    """Of a norm over all elements, to which zeros add nothing."""
    order = call.argument(1, "ord", "p", default=2)
    order = 2 if order in (None, "fro") else order
    whole = call.argument(2, "dim") is None and not call.argument(3, "keepdim")
    return float(order) if whole and isinstance(order, int | float) and order > 0 else None


def _norms(views: list[GradientView], order: float) -> list[torch.Tensor]:
    operation = f"the norm of order {order} of a table's gradient"
    norms = norms_of(operation, [view.gradient() for view in views], order)
    return [norm.to(view.device, view.dtype) for norm, view in zip(norms, views, strict=True)]


def _norms_among(call: TorchCall, order: float) -> tuple[torch.Tensor, ...]:
    """All tables' in one exchange."""
    tensors = call.args[0]
    plain = [tensor for tensor in tensors if not isinstance(tensor, GradientView)]
    of_plain = iter(call.function(plain, *call.args[1:], **call.kwargs) if plain else ())
    of_views = iter(_norms([t for t in tensors if isinstance(t, GradientView)], order))
    return tuple(next(of_views if isinstance(t, GradientView) else of_plain) for t in tensors)


def _unscale(call: TorchCall) -> None:
    """A GradScaler's call, which finds an overflow of one rank on all."""
    tensors, found, inverse = call.args
    views = [tensor for tensor in tensors if isinstance(tensor, GradientView)]
    if plain := [tensor for tensor in tensors if not isinstance(tensor, GradientView)]:
        call.function(plain, found, inverse)
    gradients, factor = [view.shown for view in views], as_factor(inverse)
    current = {view.trained: view.shown for view in views if view.trained.is_current(view.shown)}
    records = whole_records(current)
    for record in records:
        record.scaled_by = next(current[m] for m in record.members() if m in current)
        for each in record.calls:
            found.masked_fill_(each.overflow().isnan(), 1)
    for gradient in gradients:
        if gradient.used_overflow is not None:
            found.masked_fill_(gradient.used_overflow, 1)
    overflowed = overflows("a GradScaler's check of the tables' gradients", gradients, found)
    found.masked_fill_(overflowed, 1)
    for view, gradient in zip(views, gradients, strict=True):
        if view.trained.owners:
            gradient.note_unscale(factor)
            gradient.overflowed, gradient.used_overflow = overflowed, None
        else:
            gradient.scale(factor)
