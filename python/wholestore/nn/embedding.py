"""The embedding module, and what it shares with the one for bags."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from wholestore._torch import never_compiled, own_parameter
from wholestore.comm.communicator import Communicator, live_communicator
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.nn.compiling.handles import refuse_export
from wholestore.nn.initial_rows import Init, reset_rows
from wholestore.nn.lookups.lookup import gather, look_up
from wholestore.nn.lookups.max_norm import check_max_norm
from wholestore.nn.lookups.table_set import WeightUse
from wholestore.nn.torch_hooks import watch_torch
from wholestore.nn.weights.weight import Weight
from wholestore.table.front.arguments import ArrayLike
from wholestore.table.front.create import create_tensor, from_tensor
from wholestore.table.front.keyed_tensor import given_ids
from wholestore.table.front.prefetch import prefetch_rows
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.tracing import Arguments, Result


class TableModule(torch.nn.Module):
    """A module whose `weight` is a table."""

    weight: Any  # a Weight, unless a tool has put a plain tensor in its place
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    _was_torchs = False  # until `shard_embeddings`

    def _set_up(self, weight: Weight, padding_idx: int | None, **settings: Any) -> None:
        torch.nn.Module.__init__(self)
        watch_torch()
        with Explaining(type(self).__name__):
            table = weight.trained.table
            self.padding_idx = None if padding_idx is None else table.ids.pad(padding_idx)
            check_max_norm(settings["max_norm"], settings["norm_type"], weight.table.dtype)
        vars(self).update(settings)
        self.weight = weight
        guard_padding(self)

    @property
    def table(self) -> WholeTensor:
        """The weight as a plain table, which takes no gradient."""
        table: WholeTensor = self.weight.table
        return table

    @property
    def num_embeddings(self) -> int:
        """The number of rows."""
        return len(self.weight)

    @num_embeddings.setter
    def num_embeddings(self, rows: int) -> None:
        """Code that resizes the weight sets it too. It follows the weight anyway."""

    @property
    def embedding_dim(self) -> int:
        """The number of elements in a row."""
        weight = self.weight  # whose `shape` would end a compiled graph if it is keyed
        return math.prod([weight.size(dim) for dim in range(1, weight.dim())])

    @embedding_dim.setter
    def embedding_dim(self, width: int) -> None:
        """It follows the weight."""

    def reset_parameters(self, *, init: Init | None = None) -> None:
        """Collective. New rows from the standard normal law, and zero padding.

        The rows depend on one draw from rank 0's torch generator, and not on the number of ranks.
        A keyed table takes that draw as its seed, and gives each key the row of a new one. A module
        from `shard_embeddings` goes on drawing the numbers that it drew in torch.

        Args:
            init: Another law, such as `nn.init.uniform_`. It gets a block of rows at a time.
        """
        if init is None and self._was_torchs:
            torch.nn.Embedding.reset_parameters(self)  # type: ignore[arg-type]
            return
        with table_of(self.weight, "weight").job.section("reset_parameters"):
            reset_rows(self.table, init, self.padding_idx)

    def gather(self, ids: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of `ids`, with no gradient. Collective if the table is.

        Args:
            ids: As for `WholeTensor.gather`.
            dtype: What to cast the rows to.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
        """
        return gather(use_of(self), ids, dtype)

    def prefetch(self, ids: ArrayLike) -> None:
        """Starts reading rows from a `Disk` for a later lookup. It changes no result.

        Collective for a table on a `Disk`. For any other it does nothing.

        Args:
            ids: Those of the lookup, in any shape and without a bag's offsets.
        """
        tables = [table_of(self.weight, "weight")]
        outside_graphs(prefetch_rows)(tables, lambda _: given_ids(self.table, ids))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        limit = "" if self.max_norm is None else f", max_norm={self.max_norm}"
        return f"{getattr(self.weight, 'table', tuple(self.weight.shape))}{padding}{limit}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if has_table(self):
            guard_padding(self)


class Embedding(TableModule, torch.nn.Embedding):
    """`nn.Embedding` whose weight is a table. With torch's two sizes, making it is collective.

    Args:
        num_embeddings: The number of rows of a new table. Or a table, which is never copied, or
            another module's weight, to which this one is then tied.
        embedding_dim: The width of a new table.
        padding_idx: A row that gets no gradient.
        max_norm: Rows that are looked up are scaled down to this norm, in the table.
            Every lookup then writes, and so is collective.
        norm_type: The p of that norm.
        scale_grad_by_freq, sparse, _weight, _freeze, device, dtype: As in torch. The optimizer
            decides whether an update is sparse, and rows always come on the rank's device.
        comm: The ranks that hold a new table; by default those of `init`.
        **table_options: Those of `from_tensor`, for a new table.

    Raises:
        InvalidValueError: `padding_idx` is no row, or `max_norm` is not positive.

    Example:
        >>> embedding = ws.Embedding(ws.from_tensor(comm, torch.eye(3)))
        >>> embedding([2]).tolist()
        [[0.0, 0.0, 1.0]]
    """

    def __init__(
        self,
        num_embeddings: int | WholeTensor,
        embedding_dim: int | None = None,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: ArrayLike = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        comm: Communicator | None = None,
        **table_options: Any,
    ) -> None:
        sizes = num_embeddings, embedding_dim
        self._set_up(
            weight_for("Embedding", sizes, _weight, padding_idx, dtype, comm, table_options),
            padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=bool(scale_grad_by_freq),
            sparse=bool(sparse),
        )
        if _freeze:
            self.requires_grad_(False)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: ArrayLike,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        comm: Communicator | None = None,
        **table_options: Any,
    ) -> Self:
        """An embedding with the given rows. Collective, unless they are a table.

        Args:
            embeddings: A WholeTensor, which is used as it is, or rows for `from_tensor`.
            freeze: Keeps the rows from training.
            padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse: As for `Embedding`.
            comm: The ranks that hold a new table; by default those of `init`.
            **table_options: Those of `from_tensor`.

        Raises:
            InvalidTypeError: There are `table_options` for a table that exists.
        """
        table = table_with("from_pretrained", embeddings, comm, table_options)
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(table, None, *settings, _freeze=freeze)

    def forward(self, input: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of some ids, whose gradient `backward` keeps for the optimizer.

        Collective if the table is.

        Args:
            input: The ids, as for `WholeTensor.gather`.
            dtype: What to cast the rows to.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
        """
        if torch.compiler.is_compiling() and joins_graph(self, input):
            from wholestore.nn.compiling import traced_weight

            return traced_weight.rows(
                self.weight, input, settings_of(self), self.scale_grad_by_freq, dtype
            )
        return outside_graphs(self._look_up)(input, dtype)

    def _look_up(self, ids: ArrayLike, dtype: torch.dtype | None) -> torch.Tensor:
        if not has_table(self):
            rows = torch.nn.Embedding.forward(self, ids)
            return rows.to(dtype or rows.dtype)
        return look_up(use_of(self), ids, dtype, self.scale_grad_by_freq)


def has_table(module: TableModule) -> bool:
    """`functional_call` and parametrizations put plain tensors in its place."""
    return isinstance(own_parameter(module, "weight"), Weight)


def joins_graph(module: TableModule, first: object, *optional: object) -> bool:
    """Whether torch.compile's graph can hold a lookup with these inputs."""
    inputs = first, *(each for each in optional if each is not None)
    return has_table(module) and all(map(is_dense_tensor, inputs))


def is_dense_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def settings_of(module: TableModule) -> tuple[int | None, float | None, float, bool]:
    """As a `WeightUse` has them."""
    norm_type = 2.0 if module.max_norm is None else module.norm_type  # a float is traced twice
    return module.padding_idx, module.max_norm, norm_type, module.training


def use_of(module: TableModule) -> WeightUse:
    weight = own_parameter(module, "weight")
    if not isinstance(weight, Weight):
        raise InvalidTypeError(
            f"this {type(module).__name__}'s weight has been replaced by one that is no table; "
            "call the module by itself, or give it a table's weight"
        )
    return WeightUse(weight.trained, *settings_of(module))


def weight_for(
    operation: str,
    sizes: tuple[Any, int | None],
    rows: ArrayLike,
    padding_idx: int | None,
    dtype: torch.dtype | None,
    comm: Communicator | None,
    table_options: dict[str, Any],
) -> Weight:
    """From a table in place of the first size, or else from torch's arguments."""
    first, width = sizes
    if width is None:
        with Explaining(operation):
            table_of(first, "without embedding_dim, the first argument")
        if isinstance(first, torch.nn.Parameter) and not table_options:
            return first  # type: ignore[return-value]
        return Weight.over(table_with(operation, first, comm, table_options), dtype=dtype)
    if rows is not None:
        if tuple(rows.shape) != sizes:
            raise InvalidValueError(f"{operation}: _weight must have the shape {sizes}")
        return Weight.over(table_with(operation, rows, comm, table_options))
    comm = live_communicator(operation) if comm is None else comm
    options = {"memory_type": "auto", "memory_location": "cpu", **table_options}
    dtype = dtype or torch.get_default_dtype()
    weight = Weight.over(create_tensor(comm, dtype=dtype, sizes=[first, width], **options))
    torch.nn.init.normal_(weight)
    if padding_idx is not None:
        with Explaining(operation):
            padding = weight.trained.table.ids.pad(padding_idx)
        weight.detach()[padding] = 0
    return weight


def table_with(
    operation: str, rows: ArrayLike, comm: Communicator | None, table_options: dict[str, Any]
) -> WholeTensor:
    if not isinstance(rows, WholeTensor):
        comm = live_communicator(operation) if comm is None else comm
        return from_tensor(comm, rows, **table_options)
    if table_options:
        raise InvalidTypeError(f"{operation}: a table keeps its own {list(table_options)}")
    return rows.table if isinstance(rows, Weight) else rows


def guard_padding(module: TableModule) -> None:
    """From now on, the table is not cut to fewer rows than hold `padding_idx`."""
    check = functools.partial(_check_cut, weakref.ref(module))
    table_of(module.weight, "weight").cut_checks[module] = check


def _check_cut(module: "weakref.ref[TableModule]", rows: int) -> None:
    padding = getattr(module(), "padding_idx", None)
    if padding is not None and padding >= rows:
        raise InvalidValueError(f"{rows} rows would not hold padding_idx={padding}")


def outside_graphs(look_up: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """torch.compile runs a lookup of lists or arrays as it is, between the graphs that it makes."""
    if not torch.compiler.is_compiling():
        return look_up
    return functools.partial(_call_uncompiled, look_up)


@never_compiled
def _call_uncompiled(look_up: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    refuse_export()
    return look_up(*arguments, **options)
