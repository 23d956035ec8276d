"""A table as a Parameter: a tensor with the table's shape and no memory."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F

from wholestore import _torch
from wholestore.checks import whole_number
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.compiling.handles import handle_for, refuse_export, stand_ins_for
from wholestore.nn.lookups import lookup
from wholestore.nn.weights import function_names as names
from wholestore.nn.weights import indexing
from wholestore.nn.weights.gradient_view import GradientView, dense_for
from wholestore.nn.weights.table_gradient import TableGradient
from wholestore.nn.weights.torch_functions import (
    UNHANDLED,
    Derive,
    Excerpt,
    TorchCall,
    VirtualTensor,
    WrapperTensor,
    plain_copy,
)
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES, Limits, Trainable
from wholestore.nn.weights.writes import follow_keys, write_elements, write_random
from wholestore.table.front.keyed_tensor import KeyedTensor
from wholestore.table.front.operators import Arithmetic
from wholestore.table.front.shard_tensor import ShardTensor, load_rows
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.table import Table

_CLONE_HAS_NO_GRADIENT = (
    "weight.clone() is a new table, through which no gradient reaches the weight; write "
    "weight[:].clone() for a tensor that passes it on, or detach() the copy"
)


# Those that `.data` and `detach()` have given out, and that are still in use.
_aliases: "weakref.WeakSet[Trainable]" = weakref.WeakSet()


class WeightFacts(NamedTuple):
    """What a compiled graph takes for granted of a weight, besides its shape."""

    dtype: torch.dtype
    device: torch.device
    of_lookups: torch.dtype
    keyed: bool


def _tables_or_torchs(name: str, is_torchs: Callable[..., bool]) -> Any:
    """A method that tables and tensors both have, with arguments that tell them apart."""

    def method(self: "Weight", *args: Any, **kwargs: Any) -> Any:
        if is_torchs(args, kwargs):
            return getattr(torch.Tensor, name)(self, *args, **kwargs)
        return getattr(self.table, name)(*args, **kwargs)

    return method


def _has_dim(args: Any, kwargs: Any) -> bool:
    return len(args) > 2 or "index" in kwargs


class Weight(WrapperTensor):
    """A Parameter, or a detached alias of one. It is also its table, with all the table's calls."""

    what = "a table, which no rank holds whole"
    way_out = "look up the rows that you need, or pass weight[:] to read all of them"
    trained: Trainable

    @staticmethod
    def __new__(cls, table: WholeTensor, dtype: torch.dtype, limits: Limits) -> "Weight":
        kind = KeyedWeight if isinstance(table, KeyedTensor) else Weight
        with torch.inference_mode(False):  # or it could not share a version counter
            weight = _torch.wrapper_tensor(kind, table.shape, dtype, table.device)
        weight.trained = Trainable(table, limits)
        weight.trained.set_lookup_dtype(dtype)
        return weight

    @staticmethod
    def over(
        table: WholeTensor, requires_grad: bool | None = None, dtype: torch.dtype | None = None
    ) -> "Weight":
        """A new Parameter, whose lookups give `dtype`. By default it trains if the table can."""
        limits = replace(table.trained.limits) if isinstance(table, Weight) else Limits()
        table = table.table if isinstance(table, Weight) else table
        trains = table.dtype in TRAINABLE_DTYPES if requires_grad is None else requires_grad
        return torch.nn.Parameter(Weight(table, dtype or table.dtype, limits), trains)  # type: ignore[return-value]

    # As a table.

    @property
    def table(self) -> WholeTensor:
        return self.trained.front

    @property
    def _table(self) -> Table:
        return self.trained.table

    @property
    def read_limit(self) -> int:
        """The most bytes of a table that a torch function may read whole, on each rank."""
        return self.trained.limits.read

    @read_limit.setter
    def read_limit(self, size: int) -> None:
        self.trained.limits.read = whole_number("read_limit", size)

    @property
    def update_limit(self) -> int:
        """The most bytes of a rank's shard all of whose rows a torch optimizer may update."""
        return self.trained.limits.update

    @update_limit.setter
    def update_limit(self, size: int) -> None:
        self.trained.limits.update = whole_number("update_limit", size)

    gather = _tables_or_torchs("gather", lambda args, kwargs: len(args) > 1 or "index" in kwargs)
    scatter = _tables_or_torchs("scatter", _has_dim)
    scatter_add = _tables_or_torchs("scatter_add", _has_dim)
    view = _tables_or_torchs("view", lambda args, kwargs: bool(args or kwargs))
    topk = _tables_or_torchs(
        "topk", lambda args, kwargs: isinstance(args[0], int) if args else "queries" not in kwargs
    )

    def clone(self, **options: Any) -> torch.Tensor:
        """A Parameter's is collective, and is a table. That of an alias is a plain tensor."""
        if options or not _is_parameter(self):
            return torch.clone(self, **options)
        copy = Weight(self.table.clone(), self.dtype, replace(self.trained.limits))
        if self.requires_grad and torch.is_grad_enabled():
            copy.trained.refusal = _CLONE_HAS_NO_GRADIENT
            copy.trained.set_requires_grad(True)
        return copy

    def resize(self, rows: Any) -> None:
        self.table.resize(rows)
        self._refit(self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "trained" or not hasattr(type(self.table), name):
            raise AttributeError(f"a table's weight has no attribute {name!r}")
        return getattr(self.table, name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing {self.table}" if _is_parameter(self) else repr(self.table)

    # As a tensor.

    def alias(self) -> "Weight":
        alias = Weight(self.table, self.dtype, self.trained.limits)
        alias.trained.is_former = self.trained.is_former
        _aliases.add(alias.trained)
        return alias

    def live_shape(self) -> torch.Size:
        return self.table.shape

    def excerpt(self, operation: str) -> tuple[Excerpt, Derive]:
        self.trained.check_readable_whole(operation)
        return indexing.excerpt_of(self.trained, slice(None)), lambda rows: rows

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and isinstance(args[1], Weight):
            return lookup.as_embedding(args[1].trained, args[0], kwargs)
        if func is F.embedding_bag and isinstance(args[1], Weight):
            return lookup.as_embedding_bag(args[1].trained, args[0], kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def handle_call(self, call: TorchCall) -> Any:
        if call.function in (torch.autograd.grad, torch.autograd.backward):
            return _differentiate(call)
        if call.first is not self or call.kwargs.get("out") is not None:
            return UNHANDLED
        name = call.name
        if (handler := self._handlers.get(name)) is not None:
            return handler(self, call)
        if name in names.CASTS:
            return self._cast(call)
        if name in names.LIKE:
            return self._like(call)
        if name in names.ELEMENTWISE_WRITES or name in names.RANDOM_WRITES:
            return self._write(call)
        return UNHANDLED

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A Parameter's is collective, and is a Parameter. A frozen table needs no copy."""
        if not _is_parameter(self):
            return self.plain("deepcopy")
        table = self.table if self.table.frozen else self.table.clone()
        copy = Weight(table, self.dtype, replace(self.trained.limits))
        copy = cast(Weight, torch.nn.Parameter(copy, self.requires_grad))
        copy.trained.was_torchs = self.trained.was_torchs
        return memo.setdefault(id(self), copy)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:  # as for a DataLoader's worker, which cannot train
            return Weight.over, (self.table, False, self.dtype)
        if _is_parameter(self):
            raise InvalidTypeError(
                "a table belongs to its job and cannot be pickled; save the model with ws.save, "
                "or save its state_dict()"
            )
        return ShardTensor(self.table).__reduce_ex__(protocol)

    def __setattr__(self, name: str, value: Any) -> None:
        # Module.to swaps in a cast alias, and the Parameter must keep its gradient and owners.
        if name == "__dict__" and _is_parameter(self):
            other = value.get("trained")
            if other is not None and other.table is self.trained.table:
                if other.lookup_dtype != (None if self.dtype == self.table.dtype else self.dtype):
                    self.trained.set_lookup_dtype(other.lookup_dtype)
                return
        if name == "_is_param" and isinstance(self.trained, Trainable):  # an alias no longer
            _aliases.discard(self.trained)
        super().__setattr__(name, value)

    # For torch.compile, whose graphs are given the handle alone.

    @functools.cached_property
    def handle(self) -> torch.Tensor:
        return handle_for(self)

    @_torch.HiddenFromConversion
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        refuse_export()
        return ["handle"], self.for_graphs()

    def for_graphs(self) -> WeightFacts:
        table = self.trained.table
        of_lookups = self.trained.lookup_dtype or table.row.dtype
        return WeightFacts(self.dtype, table.runtime.device, of_lookups, table.keyed)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, stride: object) -> "Weight":
        from wholestore.nn.compiling.traced_weight import unflattened  # which imports the compiler

        return unflattened(inner["handle"], shape, context)

    def _stable_hash_for_caching(self) -> str:
        """For the compiler's caches."""
        return f"{self.shape}, {self.requires_grad}, {self.for_graphs()}"

    # What arrives by name.

    def _refit(self, dtype: torch.dtype) -> None:
        """Gives the wrapper the table's shape, by which autograd checks dense gradients."""
        if dtype != self.dtype:
            self.trained.set_lookup_dtype(dtype)
        _torch.set_data(self, Weight(self.table, dtype, self.trained.limits))

    def _get_gradient(self, call: TorchCall) -> torch.Tensor | None:
        trained = self.trained
        # Every rank must join a norm or a check, and a GradScaler needs something to check.
        always = self.requires_grad and (trained.table.job.size > 1 or bool(trained.owners))
        if (always or trained.has_gradient()) and not _torch.is_making_fake():
            return GradientView(trained, trained.own_gradient(), self.dtype)
        return None

    def _set_gradient(self, call: TorchCall) -> None:
        value, trained = call.argument(1), self.trained
        if value is None:
            trained.assign(None)
        elif isinstance(value, GradientView) and value.trained is trained:
            trained.assign(value.gradient())
        else:
            gradient = TableGradient(trained.table, trained.own_gradient().averaged)
            gradient.set_dense(dense_for(trained, value))
            trained.assign(gradient)

    def _set_requires_grad(self, call: TorchCall) -> Any:
        result = call.run_natively()
        self.trained.set_requires_grad(self.requires_grad)
        if self.requires_grad:
            _torch.once_after_accumulation(self, _take_dense_gradient)
        return result

    def _set_data(self, call: TorchCall) -> None:
        value = call.args[1]
        is_own = isinstance(value, Weight) and value.trained.table is self.trained.table
        if isinstance(value, Weight) and not (is_own or value.trained.is_former):
            raise InvalidTypeError(
                "two tables cannot share their rows through .data; assign the Parameter itself "
                "to tie them, or use copy_()"
            )
        if not is_own:
            value = plain_copy(value, "an assignment to .data")
            if value.dim() == 0 or value.shape[1:] != self.shape[1:] or self.trained.table.keyed:
                raise InvalidValueError(
                    f".data of {self.table} cannot become a tensor of {tuple(value.shape)}; make "
                    "a new table"
                )
            self._leave_aliases()
            if len(value) != len(self):
                self.table.resize(len(value))
            self.detach().copy_(value.detach())
        self._refit(value.dtype)

    def _leave_aliases(self) -> None:
        """Collective. As in torch, `backup = p.data; p.data = rows` leaves the backup as it was."""
        table, operation = self.trained.table, "an assignment to .data"
        aliases = [a for a in _aliases if a.table is table and a is not self.trained]
        with table.job.section(operation):
            with table.job.vote(operation) as vote:
                vote.signature, anywhere = table.name, vote.greatest(bool(aliases))
            if anywhere.value[0]:
                copy = self.table.clone()
                for alias in aliases:
                    alias.keep_former_rows(copy)

    def _share(self, call: TorchCall) -> Any:
        """A broadcast or an all-reduce by hand, of rows that all ranks have in common."""
        size, adds = self.trained.table.job.size, call.name == "all_reduce"
        operation = call.argument(1, "op", default=dist.ReduceOp.SUM) if adds else None
        if dist.get_world_size(call.argument(2, "group")) != size or (
            adds and operation not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
        ):
            raise InvalidTypeError(
                f"{call.name} takes a table only for a copy, sum or mean over all of its ranks; "
                "they share its rows, so leave it out"
            )
        if adds and operation == dist.ReduceOp.SUM:
            self.detach().mul_(size)
        # The caller may wait for the handle that this returns.
        return call.run(lambda tensor: torch.zeros(1, device=self.device))

    def _set_item(self, call: TorchCall) -> Any:
        """One that torch would have allowed has torch's meaning, in a script that is torch's."""
        allowed = not (self.requires_grad and torch.is_grad_enabled())
        scatters = _is_parameter(self) and not (self.trained.was_torchs and allowed)
        return indexing.set_item(self.trained, call, scatters)

    def _cast(self, call: TorchCall) -> Any:
        like = call.run(lambda tensor: tensor.new_empty(0))
        if not isinstance(like, torch.Tensor):  # the name of its type
            return like
        if like.dtype == self.dtype and like.device == self.device and not call.kwargs.get("copy"):
            return self
        if _torch.is_converting_module():  # the rows stay, and lookups follow the dtype
            return Weight(self.table, like.dtype, self.trained.limits)
        return self.plain(call.name).to(like)

    def _like(self, call: TorchCall) -> Any:
        if _torch.is_converting_module():
            return self
        constant = call.name in ("zeros_like", "ones_like", "full_like")
        if constant and (_torch.is_called_by_optimizer() or self.trained.why_not_whole(call.name)):
            one = call.run(lambda tensor: tensor.new_empty(()) if tensor is self else tensor)
            return one.expand(self.shape)
        self.trained.check_readable_whole(call.name)
        return call.run(lambda tensor: self.blank() if tensor is self else tensor)

    def _write(self, call: TorchCall) -> Any:
        sources = [tensor for tensor in call.tensors() if tensor is not self]
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (self, *sources))
        if tracked and getattr(call.function, "__module__", None) != "torch.nn.init":
            raise InvalidTypeError(
                f"{call.name} changes a table in place while gradients are recorded; call it "
                "under torch.no_grad()"
            )
        if call.name == "copy_" and call.args[1] is self:
            return self
        if call.name == "copy_" and isinstance(call.args[1], ShardTensor):
            load_rows(self.table, call.args[1], "the source of copy_")
        elif call.name in names.ELEMENTWISE_WRITES:
            self._write_elements(call)
        elif not (self.trained.why_not_whole(call.name) or self.trained.table.shards.paged):
            return UNHANDLED  # and so it gets the very numbers that a tensor would
        else:
            write_random(self.trained, call)
        return self

    def _write_elements(self, call: TorchCall) -> None:
        write_elements(self.trained, call)

    def _refuse_hook(self, call: TorchCall) -> None:
        raise InvalidTypeError(
            f"{call.name}: a table's gradient is complete only in the optimizer's step; register "
            "the hook on the lookup's result, or change .grad after backward()"
        )

    _handlers: ClassVar[dict[str, Callable[[Any, TorchCall], Any]]] = {
        "detach": lambda weight, _: weight.alias(),
        "data": lambda weight, _: weight.alias(),
        "data=": _set_data,
        "grad": _get_gradient,
        "grad=": _set_gradient,
        "requires_grad_": _set_requires_grad,
        "requires_grad=": _set_requires_grad,
        "register_hook": _refuse_hook,
        "register_post_accumulate_grad_hook": _refuse_hook,
        "share_memory_": lambda weight, _: weight,
        "retain_grad": lambda *_: None,
        "stride": lambda _, call: call.run_natively(),
        "__getitem__": lambda weight, call: indexing.get_item(weight.trained, call),
        "__setitem__": _set_item,
        "broadcast": _share,
        "all_reduce": _share,
        "index_select": lambda weight, call: indexing.index_select(weight.trained, call),
    }


class KeyedWeight(Arithmetic, Weight):
    """A class of its own, since `isinstance`, `in` and the compiler's guards all go by the type."""

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = names.name_of(func)
        if name in names.OF_SHAPE and _torch.is_inside_compiler():
            # Its guards check the wrapper's own shape, which stays as keys come and go.
            return _torch.without_torch_function(func, args, kwargs or {})
        # Admission must know of a SparseAdam before its first step, and no hook tells of one.
        if name == "is_leaf":
            optimizer = _torch.optimizer_adding_group()
            if isinstance(optimizer, torch.optim.SparseAdam):
                args[0].trained.add_sparse_optimizer(optimizer)
        return super().__torch_function__(func, types, args, kwargs)

    def __contains__(self, key: object) -> bool:
        return key in self.table  # type: ignore[operator]

    def _write_elements(self, call: TorchCall) -> None:
        source = call.argument(1, "src", "end")
        if call.name in ("copy_", "lerp_") and isinstance(source, KeyedTensor):
            follow_keys(self.table, source, call)
        else:
            super()._write_elements(call)

    def _set_keys(self, call: TorchCall) -> None:
        self.table[call.args[1]] = plain_copy(call.args[2], "an assignment to rows")

    _handlers: ClassVar[dict[str, Callable[[Any, TorchCall], Any]]] = {
        **Weight._handlers,  # noqa: SLF001
        "__getitem__": lambda weight, call: indexing.get_keys(weight.trained, call),
        "__setitem__": _set_keys,
    }


WholeTensor.register(Weight)
KeyedTensor.register(KeyedWeight)


def _refuse_optimizer_in_backward(weight: Weight, optimizers: object) -> None:
    raise InvalidTypeError(
        "an optimizer cannot be applied to a table in backward, since its gradient is complete "
        "only when the ranks' parts meet; give it to one from ws.optim, and call step()"
    )


setattr(Weight, _torch.IN_BACKWARD_OPTIMIZERS, property(fset=_refuse_optimizer_in_backward))


def weights_in(source: torch.nn.Module | Iterable[object]) -> list[Weight]:
    """The Parameters that are tables, of a model or among some."""
    parameters = source.parameters() if isinstance(source, torch.nn.Module) else source
    return [parameter for parameter in parameters if isinstance(parameter, Weight)]


def _is_parameter(weight: VirtualTensor) -> bool:
    return isinstance(weight, torch.nn.Parameter)


@_torch.never_compiled
def _take_dense_gradient(weight: Weight) -> None:
    """That of an autograd.Function that was given the weight itself."""
    given, trained = _torch.take_native_gradient(weight), weight.trained
    if given is None:
        return
    if isinstance(given, GradientView):
        gradient = given.gradient()
    else:
        gradient = TableGradient(trained.table, True)
        gradient.set_dense(dense_for(trained, given))
    for call in gradient.scaled():
        trained.record.add(call)


def _differentiate(call: TorchCall) -> Any:
    """A table is not in the graph. The tokens of its records are."""
    if call.function is torch.autograd.grad:
        raise InvalidTypeError(
            "torch.autograd.grad gives no gradient of a table, since the ranks share it; call "
            "backward() and read weight.grad, or differentiate by the lookup's result"
        )
    inputs = list(call.kwargs.get("inputs") or ())
    if not (weights := weights_in(inputs)):
        return UNHANDLED
    wanted = {weight.trained for weight in weights}
    records = dict.fromkeys(record for trained in wanted for record in trained.records())
    if any(m and m.requires_grad and m not in wanted for r in records for m in r.members()):
        raise InvalidValueError(
            "backward(inputs=...) names only some tables of a collection; name all that train, "
            "or freeze the others"
        )
    inputs += *map(operator.attrgetter("token"), records), *stand_ins_for(wanted)
    return call._replace(kwargs={**call.kwargs, "inputs": inputs}).run_natively()
