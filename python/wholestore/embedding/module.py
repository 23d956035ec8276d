"""The embedding module."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from wholestore._torch import own_parameter
from wholestore.checks import whole_number
from wholestore.comm.communicator import Communicator, live_communicator
from wholestore.embedding.advice import Advice
from wholestore.embedding.backward import Tracked
from wholestore.embedding.gradients import RowGradients
from wholestore.embedding.initial import Init, reset_rows
from wholestore.embedding.keyed import Training, ids_for, padding_key
from wholestore.embedding.renorm import check_max_norm, renormed
from wholestore.embedding.watching import watch_torch
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.tensor.arguments import ArrayLike, as_ids
from wholestore.tensor.create import from_tensor
from wholestore.tensor.shard_tensor import ShardTensor, load_rows
from wholestore.tensor.whole_tensor import WholeTensor, table_of
from wholestore.tracing import Arguments, Result

TRAINABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# For finding an embedding from `model.parameters()`. An embedding keeps their ids in use.
_by_parameter: "weakref.WeakValueDictionary[int, Embedding]" = weakref.WeakValueDictionary()


class Embedding(torch.nn.Module):
    """`nn.Embedding` over a table, whose rows an optimizer from `wholestore.optim` trains.

    The module's one Parameter, `anchor`, only stands for the rows before DDP and torch's other
    tools, and its value means nothing.

    Args:
        weight: The table, which is used as it is and never copied.
        padding_idx: A row that gets no gradient.
        max_norm: Rows that are looked up are scaled down to this norm, in the table.
            Every lookup then writes, and so is collective.
        norm_type: The p of that norm.

    Raises:
        InvalidValueError: `padding_idx` is no row, or `max_norm` is not positive.

    Example:
        >>> embedding = ws.Embedding(ws.from_tensor(comm, torch.eye(3)))
        >>> embedding([2]).tolist()
        [[0.0, 0.0, 1.0]]
    """

    scale_grad_by_freq = sparse = False

    def __init__(
        self,
        weight: WholeTensor,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__()
        with Explaining("Embedding"):
            self._table = table_of(weight, "weight")
            if self._table.keyed:
                self.padding_idx = padding_key(self._table, padding_idx)
            else:
                self.padding_idx = padding_row(padding_idx, len(weight))
            check_max_norm(max_norm, norm_type, weight.dtype)
        self._weight, self.max_norm, self.norm_type = weight, max_norm, norm_type
        self.lookup_dtype: torch.dtype | None = None  # once the model has been cast
        zero = torch.zeros(2, dtype=torch.float32, device=self._table.runtime.device)
        anchor = torch.nn.Parameter(zero, requires_grad=weight.dtype in TRAINABLE_DTYPES)
        self.register_parameter("anchor", anchor)
        self.gradients = RowGradients(anchor, self._table.job.size)
        self._table.job.gradients.add(self.gradients)
        self._table.cut_checks[self.gradients] = functools.partial(_check_cut, weakref.ref(self))
        _by_parameter[id(anchor)] = _by_parameter[id(self.gradients.handle)] = self
        watch_torch()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: ArrayLike,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        comm: Communicator | None = None,
        **table_options: Any,
    ) -> Self:
        """An embedding with the given rows. Collective, unless they are a table.

        Args:
            embeddings: A WholeTensor, which is used as it is, or rows for `from_tensor`.
            freeze: Keeps the rows from training.
            padding_idx: A row that gets no gradient.
            max_norm: Rows that are looked up are scaled down to this norm, in the table.
            norm_type: The p of that norm.
            comm: The ranks that hold a new table; by default those of `init`.
            **table_options: Those of `from_tensor`.

        Raises:
            InvalidTypeError: There are `table_options` for a table that exists.
        """
        if not isinstance(embeddings, WholeTensor):
            comm = live_communicator("from_pretrained") if comm is None else comm
            embeddings = from_tensor(comm, embeddings, **table_options)
        elif table_options:
            raise InvalidTypeError(f"from_pretrained: a table keeps its own {list(table_options)}")
        made = cls(embeddings, padding_idx=padding_idx, max_norm=max_norm, norm_type=norm_type)
        return made.requires_grad_(False) if freeze else made

    @property
    def weight(self) -> WholeTensor:
        """The table."""
        return self._weight

    @property
    def num_embeddings(self) -> int:
        """The number of rows."""
        return len(self._weight)

    @property
    def embedding_dim(self) -> int:
        """The number of elements in a row."""
        return self._weight.shape[1:].numel()

    def reset_parameters(self, *, init: Init | None = None) -> None:
        """Collective. New rows from the standard normal law, and zero padding.

        The rows depend on one draw from rank 0's torch generator, and not on the number of ranks.
        A keyed table takes that draw as its seed, and gives each key the row of a new one.

        Args:
            init: Another law, such as `nn.init.uniform_`. It gets a block of rows at a time.
        """
        with self._table.job.section("reset_parameters"):
            reset_rows(self._weight, init, self.padding_idx)

    def forward(self, ids: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of `ids`, whose gradient `backward` keeps for the optimizer.

        Collective if the table is.

        Args:
            ids: As for `WholeTensor.gather`.
            dtype: What to cast the rows to.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
        """
        return outside_graphs(self._look_up)(ids, dtype)

    def gather(self, ids: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of `ids`, with no gradient. Collective if the table is.

        Args:
            ids: As for `WholeTensor.gather`.
            dtype: What to cast the rows to.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
        """
        if self.max_norm is None:
            return self._weight.gather(ids, dtype=dtype or self.lookup_dtype)
        with self._table.job.section("max_norm"):
            rows = renormed(self._weight, ids, self.max_norm, self.norm_type)
        return rows.to(dtype or self.lookup_dtype or rows.dtype)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        limit = "" if self.max_norm is None else f", max_norm={self.max_norm}"
        return f"{self.weight}{padding}{limit}"

    def __getstate__(self) -> NoReturn:
        raise InvalidTypeError(
            "an Embedding belongs to its job and cannot be pickled or copied; save it with "
            "ws.save, and copy its rows with weight.clone()"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "anchor":
            super().__setattr__(name, value)
            return
        # fully_shard swaps in parameters of its own, and reads them back. The model keeps ours.
        self.__dict__["anchor"], self.gradients.under_fsdp = value, True
        if value.dtype != self.gradients.anchor.dtype:  # by its mixed precision
            self.lookup_dtype = value.dtype

    def _look_up(self, ids: ArrayLike, dtype: torch.dtype | None) -> torch.Tensor:
        if not takes_gradient(self):
            return self.gather(ids, dtype=dtype)
        anchor = self.gradients.anchor
        hold, padding = None, self.padding_idx
        if self._table.keyed:  # which itself leaves the padding key out of a step
            training = Training.of(self._table, self.gradients, self.training, padding)
            padding = None
            kept = self._copy_of(ids, training.refuse)
            rows, hold = training.gather(kept, dtype or self.lookup_dtype)
            training.note_zeros(kept, hold)
            if self.max_norm is not None:
                rows = self.gather(kept, dtype=dtype)
        else:
            kept = self._copy_of(ids, lambda _: self.gather(ids))
            rows = self.gather(kept, dtype=dtype)
        kept, padded = kept if kept.dim() == 1 else kept.view(-1), padding is not None
        if padding is not None and padding <= torch.iinfo(kept.dtype).max:
            kept.masked_fill_(kept == padding, -1)
        tracked: torch.Tensor = Tracked.apply(anchor, (self.gradients, kept, padded, hold, rows))  # type: ignore[no-untyped-call]
        return tracked

    def _copy_of(self, ids: ArrayLike, refuse: Callable[[Exception], object]) -> torch.Tensor:
        """The caller may change its ids as soon as the lookup returns."""
        runtime = self._table.runtime
        try:
            kept = as_ids(ids_for(self._table, ids), runtime).clone()
        except Exception as error:
            refuse(error)  # which says what is wrong, on all ranks if the lookup is collective
            raise
        runtime.hand_back(ids)
        return kept

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The rows stay as they are. The anchor and the lookups' dtype follow the model."""
        anchor = self.gradients.anchor
        like = fn(anchor.new_empty(0))
        if like.is_meta:
            return self
        if (like.device, like.dtype) != (anchor.device, anchor.dtype):
            self.gradients.move_anchor(like)
        if self._weight.dtype.is_floating_point:
            self.lookup_dtype = fn(
                anchor.new_empty(0, dtype=self.lookup_dtype or self._weight.dtype)
            ).dtype
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[f"{prefix}weight"] = ShardTensor(self.weight)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name = f"{prefix}weight"
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key != name]
        if name in state_dict:
            load_rows(self.weight, state_dict[name], name)
        else:
            missing_keys.append(name)


def _check_cut(module: "weakref.ref[Embedding]", rows: int) -> None:
    if (embedding := module()) is None:
        return
    if embedding.padding_idx is not None and embedding.padding_idx >= rows:
        raise InvalidValueError(f"{rows} rows would not hold padding_idx={embedding.padding_idx}")
    if any((lookup.ids >= rows).any() for lookup in embedding.gradients.current().lookups):
        raise InvalidValueError("rows to be cut await their step; call step() or zero_grad() first")


def outside_graphs(look_up: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """torch.compile runs a lookup as it is, between the graphs that it makes."""
    if not torch.compiler.is_compiling():
        return look_up
    return functools.partial(_call_uncompiled, look_up)


def _call_uncompiled(look_up: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    result: Result = torch.compiler.disable(_unless_exporting)(look_up, *arguments, **options)
    return result


def _unless_exporting(look_up: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    if torch.compiler.is_exporting():  # which in compiled code is always true on torch 2.11
        raise InvalidTypeError(
            "torch.export cannot record a lookup; load ws.full_state_dict(model) into a model "
            "with nn.Embedding, and export that"
        )
    return look_up(*arguments, **options)


def takes_gradient(embedding: Embedding) -> bool:
    """Whether the lookup that is beginning does."""
    anchor = embedding.gradients.anchor
    if not (torch.is_grad_enabled() and anchor.requires_grad):
        return False
    if own_parameter(embedding, "anchor") is not anchor:
        embedding.gradients.adviser.warn(Advice.REPLACED)
    return True


def embedding_of(parameter: object) -> Embedding | None:
    """The embedding that this is, or whose anchor or handle it is."""
    return parameter if isinstance(parameter, Embedding) else _by_parameter.get(id(parameter))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """A negative index counts from the end, as in torch.nn.Embedding."""
    if padding_idx is None:
        return None
    return whole_number("padding_idx", padding_idx, -rows, rows - 1) % rows
