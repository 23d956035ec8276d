"""What torch.compile traces in place of a table. It imports the compiler, and so is imported late.

Lookups and reads become the operators of `operators.py`. Anything else raises NotImplementedError,
at which the compiler ends its graph and runs the call as it is.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from wholestore import _torch, _torch_patches
from wholestore.errors import InvalidTypeError, WholeStoreError
from wholestore.nn.compiling import operators
from wholestore.nn.compiling.handles import held_by
from wholestore.nn.compiling.operators import TracedResult
from wholestore.nn.lookups import lookup
from wholestore.nn.weights import function_names as names
from wholestore.nn.weights.torch_functions import TorchCall, plain_copy
from wholestore.nn.weights.weight import KeyedWeight, Weight, WeightFacts

Settings = Sequence[Any]  # the fields of a `WeightUse`, without the first

_VIEW_LEAVES_GRAPH = "a view of a table cannot leave a graph, where it is a copy; clone() it"
_KEYS_ARE_NO_CONSTANT = (
    "a keyed table's length changes between a graph's calls; read it outside, and use size(1) for "
    "its width"
)

# What was read where torch gives a view, with its version then.
_lent: list[tuple[torch.Tensor, int]] = []


def rows(
    weight: Weight,
    ids: torch.Tensor,
    settings: Settings,
    by_frequency: bool,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    name = dtype and str(dtype).removeprefix("torch.")
    return _trace(weight, "rows", (settings, by_frequency, name), [ids], ids.shape, dtype)


def bags(
    weight: Weight, settings: Settings, mode: str, include_last_offset: bool, *inputs: Any
) -> torch.Tensor:
    given = [each is not None for each in inputs]
    shape = bags_shape(include_last_offset, *inputs)
    tensors = [each for each in inputs if each is not None]
    return _trace(weight, "bags", (settings, mode, include_last_offset, given), tensors, shape)


torch.compiler.allow_in_graph([rows, bags])
_torch_patches.trace_sizes_of(KeyedWeight)


def bags_shape(include_last_offset: bool, ids: Any, offsets: Any = None, *_: object) -> Any:
    """Without that of a row. The lookup itself refuses inputs that make no bags."""
    return ids.shape[:1] if offsets is None else (offsets.numel() - int(include_last_offset),)


def with_gaps(given: Sequence[bool], tensors: Any) -> tuple[torch.Tensor | None, ...]:
    """Takes a tensor from an iterator for each input that was given."""
    return tuple(next(tensors) if is_given else None for is_given in given)


def unflattened(handle: torch.Tensor, shape: Any, facts: WeightFacts) -> Weight:
    """With a real handle it is an alias that a graph returns."""
    if type(handle) is torch.Tensor and not handle.is_meta:
        alias: Weight = held_by(handle).alias()
        return alias
    _check_lent()
    traced = _torch.wrapper_tensor(KeyedWeight if facts.keyed else Weight, shape, *facts[:2])
    vars(traced).update(
        handle=handle,
        trained=SimpleNamespace(front=_Absent()),
        for_graphs=lambda: facts,
        alias=functools.partial(unflattened, handle, shape, facts),
        __torch_function__=_traced_function,
    )
    return traced


class _Absent:
    """The table of a weight that is being traced."""

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name)


def _refuse(operation: str) -> NoReturn:
    raise NotImplementedError(f"{operation} of a table cannot be compiled; call it outside")


def _traced_function(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    call = TorchCall(function, names.name_of(function), args, kwargs or {})
    if call.name == "grad" and _torch.is_tracing_users_code():
        _refuse("the gradient")
    if isinstance(call.first, KeyedWeight):
        _refuse_without_order(call)
    if call.name not in names.METADATA:
        for trace in (_lookup, _read):
            if (result := trace(call)) is not None:
                return result
    try:
        return call.run_natively()
    except WholeStoreError:
        _refuse(call.name)


def _refuse_without_order(call: TorchCall) -> None:
    """What needs a keyed table's length, or the places of its rows."""
    name = call.name
    is_length = name == "size" and call.argument(1, "dim") in (None, 0, -call.first.dim())
    if is_length or name in ("numel", "nbytes"):
        _torch.break_graph_if_folding_size(_KEYS_ARE_NO_CONSTANT)
    if name in names.LIKE or (name == "nbytes" and _torch.is_tracing_users_code()):
        _refuse(name)
    if name == "__getitem__" and not _are_ids(call.args[1]):
        _refuse("indexing by anything but a tensor of keys")


def _are_ids(index: object) -> bool:
    return isinstance(index, torch.Tensor) and not index.dtype.is_floating_point


def _lookup(call: TorchCall) -> torch.Tensor | None:
    if call.function in (F.embedding, F.embedding_bag) and isinstance(call.args[1], Weight):
        (ids, weight), options = call.args, call.kwargs
        if ids.is_nested:
            _refuse("a nested lookup")
        if call.function is F.embedding:
            return _trace(weight, "embedding", options, [ids], ids.shape)
        optional = {name: options[name] for name in ("offsets", "per_sample_weights")}
        tensors = {name: tensor for name, tensor in optional.items() if tensor is not None}
        shape = bags_shape(options["include_last_offset"], ids, options["offsets"])
        settings = options | dict.fromkeys(optional), list(tensors)
        return _trace(weight, "embedding_bag", settings, [ids, *tensors.values()], shape)
    if not isinstance(call.first, Weight) or call.kwargs.get("out") is not None:
        return None
    if call.name == "index_select" and call.argument(1, "dim") in (0, -call.first.dim()):
        ids = call.argument(2, "index")
        return _trace(call.first, "index_select", None, [ids], (ids.numel(),))
    return _indexed(*call.args) if call.name == "__getitem__" else None


def _indexed(weight: Weight, index: Any) -> torch.Tensor | None:
    """None where it takes the whole table."""
    head, *rest = index if isinstance(index, tuple) and index else (index,)
    is_ids = _are_ids(head)
    if isinstance(head, list) or (is_ids and head.dtype is torch.bool):
        _refuse("indexing by a mask or a list")
    if is_ids and all(isinstance(item, slice) or item is Ellipsis for item in rest):
        found = _trace(weight, "index", None, [head], head.shape)
        return found[(*[slice(None)] * head.dim(), *rest)] if rest else found
    if is_ids:
        found = _trace(weight, "index", None, [head.reshape(-1)], (head.numel(),))
        return found[(torch.arange(head.numel(), device=found.device).view(head.shape), *rest)]
    count = weight.shape[0]
    if isinstance(head, slice):
        length = torch.empty((), device="meta").expand(count)[head].shape[0]
        start = head.start or 0
        start = torch.sym_max(start + count, 0) if start < 0 else start
        ids = start + (head.step or 1) * torch.arange(length, device=weight.device)
        return _lend(_trace(weight, "index", None, [ids], ids.shape))[(slice(None), *rest)]
    if isinstance(head, int | torch.SymInt) and not isinstance(head, bool):
        ids = torch.arange(1, device=weight.device).add(head)
        return _lend(_trace(weight, "index", None, [ids], (1,)))[(0, *rest)]
    return None


def _read(call: TorchCall) -> Any:
    name, first = call.name, call.first
    if name in ("detach", "data"):
        return first.alias()
    if name.startswith("new_") or name in names.LIKE or name == "result_type":
        return call.run(_blank)
    if name in names.LIKE_SECOND and not isinstance(first, Weight):
        return call.run(_blank)
    if name == "clone" and first.requires_grad:
        _refuse(name)  # which makes a table
    if name not in names.READS | names.CASTS or isinstance(call.kwargs.get("out"), Weight):
        return None

    def whole(tensor: Any) -> torch.Tensor:
        return _lend(_trace(tensor, "whole", name, [], tensor.shape[:1]))

    if name in names.CASTS and not call.kwargs.get("copy"):
        like = call.run(lambda tensor: _blank(tensor).new_empty(0))
        if getattr(like, "dtype", None) == first.dtype and like.device == first.device:
            return first
    return call.run(lambda tensor: whole(tensor) if isinstance(tensor, Weight) else tensor)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Weight):
        return tensor
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _trace(
    weight: Weight,
    kind: str,
    settings: object,
    inputs: list[torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    _, device, of_lookups, _ = weight.for_graphs()
    tracked = any(tensor.requires_grad for tensor in (weight, *inputs))
    result = TracedResult((*shape, *weight.shape[1:]), dtype or of_lookups, tracked)
    return operators.look_up(weight, weight.handle, kind, settings, inputs, [result], device)[0]


def _lend(copy: torch.Tensor) -> torch.Tensor:
    if _torch.is_tracing_users_code():
        _torch.run_eagerly_if_returned(copy, _VIEW_LEAVES_GRAPH, _lent.clear)
    _lent.append((copy, _torch.version_of(copy)))
    return copy


def _check_lent() -> None:
    """The compiler goes over the code several times, and so each pass can check the one before."""
    written = any(_torch.version_of(copy) != version for copy, version in _lent)
    _lent[:] = [] if written else _lent[-256:]
    if written:
        raise InvalidTypeError(
            "compiled code writes to a view of a table, which is a copy there; write outside it"
        )


def _eagerly(name: str) -> Callable[[Callable[..., torch.Tensor]], None]:
    def register(eager: Callable[..., torch.Tensor]) -> None:
        operators.eager_calls[name] = lambda weight, settings, inputs: (
            weight,
            [eager(weight, settings, *inputs)],
        )

    return register


@_eagerly("rows")
def _(weight: Weight, settings: Any, ids: torch.Tensor) -> torch.Tensor:
    use, by_frequency, dtype = settings
    dtype = dtype and getattr(torch, dtype)
    return lookup.look_up(lookup.WeightUse(weight.trained, *use), ids, dtype, by_frequency)


@_eagerly("bags")
def _(weight: Weight, settings: Any, *tensors: torch.Tensor) -> torch.Tensor:
    use, mode, include_last_offset, given = settings
    inputs = with_gaps(given, iter(tensors))
    return lookup.pool(lookup.WeightUse(weight.trained, *use), mode, include_last_offset, *inputs)


@_eagerly("embedding")
def _(weight: Weight, options: Any, ids: torch.Tensor) -> torch.Tensor:
    return F.embedding(ids, weight, **options)


@_eagerly("embedding_bag")
def _(weight: Weight, settings: Any, ids: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
    options, given = settings
    return F.embedding_bag(ids, weight, **options | dict(zip(given, tensors, strict=True)))


@_eagerly("index")
def _(weight: Weight, _: None, ids: torch.Tensor) -> torch.Tensor:
    found: torch.Tensor = plain_copy(weight[ids], "indexing")
    return found


@_eagerly("index_select")
def _(weight: Weight, _: None, ids: torch.Tensor) -> torch.Tensor:
    return weight.index_select(0, ids)


@_eagerly("whole")
def _(weight: Weight, operation: str) -> torch.Tensor:
    return weight.plain(operation)
