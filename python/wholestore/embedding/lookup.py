"""A lookup in one weight, whether a module, `F.embedding` or an index asks for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from wholestore.checks import one_of
from wholestore.embedding.bags import Bags, check_bags
from wholestore.embedding.following import followed
from wholestore.embedding.keyed import Training, gradient_with, ids_for, padding_for
from wholestore.embedding.pooling import Use, check_poolable, lone_set
from wholestore.embedding.renorm import check_max_norm, renormed
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.store.call_gradient import CallGradient, Trace
from wholestore.store.keyed.holds import Hold
from wholestore.store.table import Table
from wholestore.tensor.arguments import ArrayLike, as_ids
from wholestore.tracing import traced


class _PendingRows:
    __slots__ = ("by_frequency", "hold", "trace")

    def __init__(self, trace: Trace, hold: Hold | None, by_frequency: bool) -> None:
        self.trace, self.hold, self.by_frequency = trace, hold, by_frequency

    def gradient(self, of_results: torch.Tensor) -> CallGradient:
        if self.by_frequency:
            _, places, counts = self.trace.ids.unique(return_inverse=True, return_counts=True)
            of_results = of_results.reshape(len(places), self.trace.unit) / counts[places, None]
        return gradient_with(self.trace, of_results, self.hold)

    def gradient_of_weights(self, of_results: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


@followed("rows")
def look_up(
    use: Use, ids: ArrayLike, dtype: torch.dtype | None = None, by_frequency: bool = False
) -> torch.Tensor:
    """A row for each id, with a gradient if the weight takes one. Collective if the table is."""
    trained, padding, max_norm, _, inserts = use
    if not (trained.requires_grad and torch.is_grad_enabled()):
        return gather(use, ids, dtype)
    table, hold = trained.table, None
    if table.keyed:  # which itself leaves the padding key out of a step
        training = Training.of(table, bool(trained.owners), inserts, padding)
        padding = None
        kept = _copy_of(table, ids, training.refuse)
        rows, hold = training.gather(kept, dtype or trained.lookup_dtype)
        training.note_zeros(kept, hold)
        if max_norm is not None:
            rows = gather(use, kept, dtype)
    else:
        kept = _copy_of(table, ids, lambda _: gather(use, ids))
        rows = gather(use, kept, dtype)
    kept = kept if kept.dim() == 1 else kept.view(-1)
    if padding is not None and padding <= torch.iinfo(kept.dtype).max:
        kept.masked_fill_(kept == padding, -1)
    trace = Trace.of_rows(table, kept, padding is not None)
    return trained.record.track(rows, _PendingRows(trace, hold, by_frequency))


@followed("gather")
def gather(use: Use, ids: ArrayLike, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The same rows with no gradient."""
    trained, _, max_norm, norm_type, _ = use
    if max_norm is None:
        return trained.front.gather(ids, dtype=dtype or trained.lookup_dtype)
    with trained.table.job.section("max_norm"):
        rows = renormed(trained.front, ids, max_norm, norm_type)
    return rows.to(dtype or trained.lookup_dtype or rows.dtype)


@traced("pooled_lookup")
def pool(use: Use, mode: str, include_last_offset: bool, *inputs: ArrayLike) -> torch.Tensor:
    """A row for each bag of the input, the offsets and the weights. Collective if the table is."""
    if getattr(inputs[0], "is_nested", False):
        include_last_offset, inputs = True, _unnested(*inputs)
    table = use.trained.table

    def check() -> list[Bags]:
        ids = ids_for(table, inputs[0])
        return [check_bags(table.runtime, mode, include_last_offset, ids, *inputs[1:])]

    (rows,) = lone_set(use, mode).look_up("EmbeddingBag", check)
    table.runtime.hand_back(*inputs)
    return rows


class _Options(NamedTuple):
    """Those that torch's two functions share."""

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    def use(self, trained: Any) -> Use:
        check_max_norm(self.max_norm, self.norm_type, trained.table.row.dtype)
        padding = padding_for(trained.table, self.padding_idx)
        return Use(trained, padding, self.max_norm, self.norm_type, inserts=True)


def as_embedding(trained: Any, ids: torch.Tensor, **options: Any) -> torch.Tensor:
    """`F.embedding`."""
    given = _Options(**options)
    return look_up(given.use(trained), ids, None, given.scale_grad_by_freq)


def as_embedding_bag(
    trained: Any,
    ids: torch.Tensor,
    *,
    offsets: torch.Tensor | None,
    mode: str,
    per_sample_weights: torch.Tensor | None,
    include_last_offset: bool,
    **options: Any,
) -> torch.Tensor:
    """`F.embedding_bag`."""
    given = _Options(**options)
    check_bag_options(trained.table, mode, given.scale_grad_by_freq)
    return pool(given.use(trained), mode, include_last_offset, ids, offsets, per_sample_weights)


def check_bag_options(table: Table, mode: str, scale_grad_by_freq: bool) -> None:
    check_poolable("weight", table.row.dtype)
    one_of("mode", mode, ("sum", "mean", "max"))
    if scale_grad_by_freq:
        raise InvalidValueError("bags of a table have no scale_grad_by_freq; leave it out")


def _unnested(bags: Any, offsets: ArrayLike = None, weights: Any = None) -> tuple[ArrayLike, ...]:
    if bags.layout is not torch.jagged or bags.dim() != 2 or bags.lengths() is not None:
        raise InvalidTypeError("nested bags must be jagged and contiguous, in two dimensions")
    if weights is not None and not getattr(weights, "is_nested", False):
        raise InvalidTypeError("the per_sample_weights of nested bags must be nested too")
    return bags.values(), bags.offsets(), None if weights is None else weights.values()


def _copy_of(table: Table, ids: ArrayLike, refuse: Callable[[Exception], object]) -> torch.Tensor:
    """The caller may change its ids as soon as the lookup returns."""
    try:
        kept = as_ids(ids_for(table, ids), table.runtime).clone()
    except Exception as error:
        refuse(error)  # which says what is wrong, on all ranks if the lookup is collective
        raise
    table.runtime.hand_back(ids)
    return kept
