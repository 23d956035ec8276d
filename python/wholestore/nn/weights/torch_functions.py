"""Tensors whose values lie elsewhere: a table's weight, its gradient, and views of either.

Each of torch's functions arrives by name. What a subclass has no better way for is done on a plain
copy of the rows, which is written back if the function has changed it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from wholestore import _torch
from wholestore.errors import InvalidTypeError
from wholestore.nn.weights import function_names as names
from wholestore.table.front.operators import InPlace

Derive = Callable[[torch.Tensor], torch.Tensor]

UNHANDLED: Any = object()


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        """The tensor that it is about. `nn.init` passes that by name."""
        return self.args[0] if self.args else self.kwargs.get("tensor", self.kwargs.get("input"))

    def argument(self, place: int, *keywords: str, default: Any = None) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[word] for word in keywords if word in self.kwargs), default)

    def tensors(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        _replaced((*self.args, *self.kwargs.values()), found.append)
        return found

    def run(self, replace: Callable[[torch.Tensor], object]) -> Any:
        """With something else in place of each tensor."""
        kwargs = {name: _replaced(value, replace) for name, value in self.kwargs.items()}
        return self.function(*_replaced(self.args, replace), **kwargs)

    def run_natively(self) -> Any:
        """On the wrappers themselves, which have a dtype and a device but no values."""
        return _torch.without_torch_function(self.function, self.args, self.kwargs)


class Excerpt:
    """A plain copy of some rows, which follows their source and writes back to it."""

    def __init__(
        self,
        read: Callable[[], torch.Tensor],
        write: Callable[[torch.Tensor], None],
        version: Callable[[], object],
    ) -> None:
        self._read, self.write, self._version = read, write, version
        self._tracked = torch.is_grad_enabled()
        self.latest: torch.Tensor | None = None
        self._read_at: object = None

    def rows(self) -> torch.Tensor:
        if self.latest is None or self._read_at != self._version():
            with torch.inference_mode(False):  # whose tensors count no changes
                self.latest = _torch.with_grad_mode(self._tracked, self._read)
            self._read_at = self._version()
        return self.latest

    def forget(self) -> None:
        self.latest = None


class VirtualTensor(InPlace):
    what = "a tensor"  # for messages
    way_out = ""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def handle_call(self, call: TorchCall) -> Any:
        """The result of a call that has it among the arguments, or else `UNHANDLED`."""
        return UNHANDLED

    def excerpt(self, operation: str) -> tuple[Excerpt, Derive]:
        """Rows, and what makes this tensor's values of them."""
        raise NotImplementedError

    def live_shape(self) -> torch.Size:
        raise NotImplementedError

    def takes(self, call: TorchCall) -> bool:
        """Whether the call may be made on a copy."""
        name = call.name
        if name in names.ELEMENTWISE_WRITES or name in names.RANDOM_WRITES:
            return True
        return name in names.READS or name in names.OTHER_WRITES or name == "__setitem__"

    def plain(self, operation: str) -> torch.Tensor:
        """A copy of its values."""
        excerpt, derive = self.excerpt(operation)
        return derive(excerpt.rows())

    def blank(self) -> torch.Tensor:
        """Has its shape, dtype and device, and one element of memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.live_shape())

    def refusal(self, operation: str) -> InvalidTypeError:
        return InvalidTypeError(f"{operation} cannot take {self.what}; {self.way_out}")

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = names.name_of(func)
        if name in names.METADATA:
            return _torch.without_torch_function(func, args, kwargs or {})
        return route(TorchCall(func, name, args, kwargs or {}))

    def __format__(self, specification: str) -> str:
        return repr(self)


class WrapperTensor(VirtualTensor):
    """Has no memory at all."""

    def alias(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only what torch calls from C++ gets here."""
        name, leaves = _torch.operator_name(func), _torch.tree_leaves((args, kwargs))
        own = next(leaf for leaf in leaves if isinstance(leaf, WrapperTensor))
        if name in ("detach", "alias") or (name == "view" and own.shape == tuple(args[1])):
            return own.alias()
        raise own.refusal(str(func))


class _Remembering:
    """Gives the same tensor for the same rows, so that hooks on it and gradients by it work."""

    def __init__(self, derive: Derive, rows: torch.Tensor | None, values: torch.Tensor) -> None:
        self._derive, self._rows, self._values = derive, rows, values

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if rows is not self._rows:
            self._rows, self._values = rows, self._derive(rows)
        return self._values


class LiveView(VirtualTensor):
    """What torch would give as a view of the rows. It shows their changes, and writes to them."""

    what, way_out = "a view of a table", "clone() it"
    source: tuple[Excerpt, Derive]

    @classmethod
    def of(cls, values: torch.Tensor, excerpt: Excerpt, derive: Derive) -> "LiveView":
        view = values.as_subclass(cls)
        view.source = excerpt, _Remembering(derive, excerpt.latest, values)
        return view

    def excerpt(self, operation: str) -> tuple[Excerpt, Derive]:
        return self.source

    def live_shape(self) -> torch.Size:
        shape: torch.Size = _torch.without_torch_function(torch.Tensor.size, (self,), {})
        return shape

    def takes(self, call: TorchCall) -> bool:
        """It has memory, so any function can run, and a write to that memory shows."""
        return call.name not in _LEAVES_VIEW

    def handle_call(self, call: TorchCall) -> Any:
        if call.name == "data":  # whose changes would not be counted
            return self.detach()
        if call.name in ("requires_grad_", "requires_grad="):
            if call.argument(1, "requires_grad", default=True) == self.requires_grad:
                return self if call.name == "requires_grad_" else None
            raise self.refusal("a change of requires_grad")
        return UNHANDLED

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain("repr"))

    def __format__(self, specification: str) -> str:
        return format(self.plain("format"), specification)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.plain("deepcopy").detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain("pickle").detach().clone().__reduce_ex__(protocol)


# They would change the copy's shape or memory, and not its values.
_LEAVES_VIEW = {
    *("data=", "grad=", "set_", "resize_", "resize_as_", "as_strided_", "detach_", "t_"),
    *("transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "share_memory_"),
    *("as_strided", "__dlpack__"),
}


def route(call: TorchCall) -> Any:
    first, name = call.first, call.name
    if isinstance(first, VirtualTensor):
        if name in names.OF_SHAPE:
            return call.run(_blank)
        if (result := first.handle_call(call)) is not UNHANDLED:
            return result
    virtuals = [tensor for tensor in call.tensors() if isinstance(tensor, VirtualTensor)]
    if not virtuals:  # such as in a slice's bounds
        return call.run_natively()
    for kind in dict.fromkeys(type(virtual) for virtual in virtuals if virtual is not first):
        other = next(v for v in virtuals if type(v) is kind and v is not first)
        if (result := other.handle_call(call)) is not UNHANDLED:
            return result
    if name.startswith("_foreach_"):
        return one_by_one(call)
    if name in names.OF_SHAPE or (
        name in names.LIKE_SECOND and not isinstance(first, VirtualTensor)
    ):
        return call.run(_blank)
    out = call.kwargs.get("out")
    for virtual in virtuals:
        if virtual is not out and not virtual.takes(call):
            raise virtual.refusal(name or repr(call.function))
    return on_copies(call, virtuals)


def on_copies(call: TorchCall, virtuals: list[VirtualTensor]) -> Any:
    """Runs the call on plain rows, writes back those that it changed, and returns views as such."""
    sources = {id(virtual): virtual.excerpt(call.name) for virtual in virtuals}
    copies = {excerpt: excerpt.rows() for excerpt, _ in sources.values()}
    before = {excerpt: (_torch.version_of(rows), rows.grad_fn) for excerpt, rows in copies.items()}
    values = {key: derive(copies[excerpt]) for key, (excerpt, derive) in sources.items()}
    try:
        result = call.run(lambda tensor: values.get(id(tensor), tensor))
    finally:
        changed = [e for e, rows in copies.items() if _torch.version_of(rows) != before[e][0]]
        for excerpt in changed:
            excerpt.forget()
    for excerpt in changed:
        if copies[excerpt].grad_fn is not before[excerpt][1]:
            raise InvalidTypeError(
                f"{call.name} changes a table in place while gradients are recorded; call it "
                "under torch.no_grad(), or on a clone() of the rows"
            )
        excerpt.write(copies[excerpt].detach())
    if call.name in ("numpy", "__array__"):  # a write to it would not reach the rows
        result.flags.writeable = False
    if changed:
        return next((v for v in virtuals if values[id(v)] is result), result)
    for virtual in virtuals:
        excerpt, derive = sources[id(virtual)]
        again = functools.partial(_again, call, virtual, derive, torch.is_grad_enabled())
        result = _as_views(result, copies[excerpt], excerpt, again)
    return result


def one_by_one(call: TorchCall) -> Any:
    """A `_foreach_` function, whose plain tensors still go together."""
    lists = [isinstance(argument, list | tuple) for argument in call.args]
    rows = list(zip(*(a for a, is_list in zip(call.args, lists, strict=True) if is_list)))  # noqa: B905

    def at(places: list[int]) -> list[Any]:
        pairs = zip(call.args, lists, strict=True)
        return [[a[place] for place in places] if is_list else a for a, is_list in pairs]

    def on_one(*args: Any, **kwargs: Any) -> Any:
        pairs = zip(args, lists, strict=True)
        results = call.function(*([a] if is_list else a for a, is_list in pairs), **kwargs)
        return results and results[0]

    results, plain = {}, []
    for place, row in enumerate(rows):
        if any(isinstance(item, VirtualTensor) for item in row):
            pairs = zip(at([place]), lists, strict=True)
            args = tuple(a[0] if is_list else a for a, is_list in pairs)
            results[place] = route(
                TorchCall(on_one, call.name[len("_foreach_") :], args, call.kwargs)
            )
        else:
            plain.append(place)
    if plain:
        args = tuple(plain_copy(a, call.name) for a in at(plain))
        results.update(zip(plain, call.function(*args, **call.kwargs) or (), strict=False))
    return call.args[0] if call.name.endswith("_") else tuple(map(results.get, range(len(rows))))


def plain_copy(value: Any, operation: str) -> Any:
    return value.plain(operation) if isinstance(value, VirtualTensor) else value


def _replaced(value: Any, replace: Callable[[torch.Tensor], object]) -> Any:
    """torch's tree functions leave cycles, which would keep the rows until a collection."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, replace) for item in value)
    return value


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.blank() if isinstance(tensor, VirtualTensor) else tensor


def _again(
    call: TorchCall, viewed: VirtualTensor, derive: Derive, tracked: bool, rows: torch.Tensor
) -> Any:
    values = derive(rows)
    return _torch.with_grad_mode(tracked, call.run, lambda t: values if t is viewed else _blank(t))


def _as_views(result: Any, rows: torch.Tensor, excerpt: Excerpt, derive: Callable[..., Any]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(
            _as_views(item, rows, excerpt, functools.partial(_item_of, derive, place))
            for place, item in enumerate(result)
        )
    if type(result) is torch.Tensor and _torch.shares_storage(result, rows):
        return LiveView.of(result, excerpt, derive)
    return result


def _item_of(derive: Callable[..., Any], place: int, rows: torch.Tensor) -> Any:
    return derive(rows)[place]
