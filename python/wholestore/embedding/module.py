"""The embedding module."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from wholestore.checks import whole_number
from wholestore.embedding.gradients import RowGradients
from wholestore.errors import Explaining, InvalidTypeError
from wholestore.tensor.arguments import ArrayLike, as_ids
from wholestore.tensor.shard_tensor import ShardTensor, load_rows
from wholestore.tensor.whole_tensor import WholeTensor, table_of

TRAINABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# For finding an embedding from `model.parameters()`. An embedding keeps its anchor's id in use.
_by_anchor: "weakref.WeakValueDictionary[int, Embedding]" = weakref.WeakValueDictionary()


class Embedding(torch.nn.Module):
    """Looks rows up in `weight`, a WholeTensor, which is used as it is and never copied.

    An optimizer from `wholestore.optim` trains the rows. The module's one Parameter, `anchor`, only
    stands for them before DDP and torch's other tools, and its value means nothing.
    """

    def __init__(self, weight: WholeTensor, *, padding_idx: int | None = None) -> None:
        super().__init__()
        with Explaining("Embedding"):
            self._job = table_of(weight, "weight").job
            self.padding_idx = padding_row(padding_idx, len(weight))
        self._weight = weight
        zero = torch.zeros(2, dtype=torch.float32, device=self._job.runtime.device)
        self.anchor = torch.nn.Parameter(zero, requires_grad=weight.dtype in TRAINABLE_DTYPES)
        self._gradients = RowGradients(self.anchor)
        self._job.gradients.add(self._gradients)
        _by_anchor[id(self.anchor)] = self

    @property
    def weight(self) -> WholeTensor:
        return self._weight

    def forward(self, ids: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of `ids`, whose gradient `backward` keeps for the optimizer."""
        if torch.compiler.is_compiling():
            rows: torch.Tensor = torch.compiler.disable(self._look_up)(ids, dtype)
            return rows
        return self._look_up(ids, dtype)

    def gather(self, ids: ArrayLike, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of `ids`, with no gradient."""
        return self.weight.gather(ids, dtype=dtype)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.weight}{padding}"

    def __getstate__(self) -> NoReturn:
        raise InvalidTypeError(
            "an Embedding belongs to its job and cannot be pickled or copied; save it with ws.save"
        )

    def _look_up(self, ids: ArrayLike, dtype: torch.dtype | None) -> torch.Tensor:
        if not (torch.is_grad_enabled() and self.anchor.requires_grad):
            return self.gather(ids, dtype=dtype)
        self._gradients.watch_ddp()
        rows: torch.Tensor = _Lookup.apply(self.anchor, self, ids, dtype)  # type: ignore[no-untyped-call]
        return rows

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The rows stay as they are. The anchor follows the model's device, but stays float32."""
        device = fn(torch.zeros_like(self.anchor)).device
        if device != self.anchor.device and device.type != "meta":
            self.anchor.data, self.anchor.grad = torch.zeros_like(self.anchor, device=device), None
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


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        embedding: Embedding,
        ids: ArrayLike,
        dtype: torch.dtype | None,
    ) -> torch.Tensor:
        rows = embedding.gather(ids, dtype=dtype)
        kept = as_ids(ids, embedding._job.runtime).flatten().clone()
        if (
            embedding.padding_idx is not None
            and embedding.padding_idx <= torch.iinfo(kept.dtype).max
        ):
            kept.masked_fill_(kept == embedding.padding_idx, -1)
        ctx.gradients, ctx.ids = embedding._gradients, kept
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.gradients.record(ctx.ids, rows), None, None, None


def embedding_of(parameter: object) -> Embedding | None:
    """The embedding that this is, or whose anchor it is."""
    return parameter if isinstance(parameter, Embedding) else _by_anchor.get(id(parameter))


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """A negative index counts from the end, as in torch.nn.Embedding."""
    if padding_idx is None:
        return None
    return whole_number("padding_idx", padding_idx, -rows, rows - 1) % rows
