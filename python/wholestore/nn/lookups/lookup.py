"""A lookup in one weight, whether a module, `F.embedding` or an index asks for it."""

from typing import Any

import torch

from wholestore.checks import one_of
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.memory.row_format import check_cast, check_dtype
from wholestore.nn.join.announced import announced
from wholestore.nn.lookups.bag_arguments import Bags, check_bags, single_ids
from wholestore.nn.lookups.max_norm import check_max_norm, renormed
from wholestore.nn.lookups.set_lookup import SetLookup
from wholestore.nn.lookups.table_set import TableSet, WeightUse, check_poolable
from wholestore.nn.weights.record import TrackedLookup, refuse_transforms
from wholestore.nn.weights.trainable import Trainable
from wholestore.table.call_gradient import CallGradient, Trace
from wholestore.table.front.arguments import ArrayLike, as_ids, signed_keys
from wholestore.table.front.keyed_tensor import given_ids
from wholestore.table.table import Table
from wholestore.tracing import traced


class _TrackedGather:
    __slots__ = ("hold", "of_trace")

    def __init__(self, *of_trace: Any) -> None:
        self.of_trace, self.hold = of_trace, None

    def gradient(self, of_results: torch.Tensor) -> CallGradient:
        return CallGradient.of(Trace.of_rows(*self.of_trace), of_results)

    def gradient_of_weights(self, of_results: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


def _by_frequency(ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    _, places, counts = ids.unique(return_inverse=True, return_counts=True)
    by_id = gradient.reshape(len(ids), gradient.numel() // max(1, len(ids)))
    return torch.div(by_id, counts[places, None]).view_as(gradient)


@announced("rows")
def look_up(
    use: WeightUse, ids: ArrayLike, dtype: torch.dtype | None = None, by_frequency: bool = False
) -> torch.Tensor:
    """A row for each id, with a gradient if the weight takes one. Collective if the table is."""
    trained, table = use.trained, use.trained.table
    if not (trained.requires_grad and torch.is_grad_enabled()):
        return gather(use, ids, dtype)
    refuse_transforms()
    lookup: TrackedLookup
    if table.keyed:
        rows, lookup = _look_up_keys(use, ids, dtype)
        kept = lookup.labels()[0]
    else:
        kept = _copy_of(use, ids)
        rows, padding = gather(use, kept, dtype), use.padding
        kept = kept if kept.dim() == 1 else kept.view(-1)
        if padding is not None and padding <= torch.iinfo(kept.dtype).max:
            kept.masked_fill_(kept == padding, -1)
        lookup = _TrackedGather(table, kept, padding is not None)
    rows = trained.record.track(rows, lookup)
    if by_frequency:
        rows.grad_fn.register_prehook(lambda given: (_by_frequency(kept, given[0]),))  # type: ignore[union-attr]
    return rows


def _look_up_keys(
    use: WeightUse, ids: ArrayLike, dtype: torch.dtype | None
) -> tuple[torch.Tensor, SetLookup]:
    table = use.trained.table

    def check() -> list[Bags]:
        if dtype is not None:
            check_cast(table.row.dtype, check_dtype(dtype))
        return [single_ids(signed_keys(ids), table.runtime)]

    if reads_alone := table.frozen and use.max_norm is not None:  # and shrinks only what it gives
        use, shrinking = use._replace(max_norm=None), use
    (rows,), lookup = TableSet.of_one(use, "none").forward("gather", check, True)
    table.runtime.hand_back(ids)
    if reads_alone:
        return gather(shrinking, ids, dtype), lookup
    return rows if dtype is None else rows.to(dtype), lookup


@announced("gather")
def gather(use: WeightUse, ids: ArrayLike, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The same rows with no gradient."""
    trained, _, max_norm, norm_type, _ = use
    if max_norm is None:
        return trained.front.gather(ids, dtype=dtype or trained.lookup_dtype)
    with trained.table.job.section("max_norm"):
        rows = renormed(trained.front, ids, max_norm, norm_type)
    return rows.to(dtype or trained.lookup_dtype or rows.dtype)


@traced("pooled_lookup")
def pool(use: WeightUse, mode: str, include_last_offset: bool, *inputs: ArrayLike) -> torch.Tensor:
    """A row for each bag of the input, the offsets and the weights. Collective if the table is."""
    if getattr(inputs[0], "is_nested", False):
        include_last_offset, inputs = True, _unnested(*inputs)
    table = use.trained.table

    def check() -> list[Bags]:
        ids = given_ids(use.trained.front, inputs[0])
        return [check_bags(table.runtime, mode, include_last_offset, ids, *inputs[1:])]

    (rows,) = TableSet.of_one(use, mode).look_up("EmbeddingBag", check)
    table.runtime.hand_back(*inputs)
    return rows


def as_embedding(trained: Trainable, ids: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """`F.embedding`, with the keywords that it passes on."""
    return look_up(_use_for(trained, options), ids, None, options["scale_grad_by_freq"])


def as_embedding_bag(
    trained: Trainable, ids: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    """`F.embedding_bag`, with the keywords that it passes on."""
    mode, inputs = options["mode"], (ids, options["offsets"], options["per_sample_weights"])
    check_bag_options(trained.table, mode, options["scale_grad_by_freq"])
    return pool(_use_for(trained, options), mode, options["include_last_offset"], *inputs)


def _use_for(trained: Trainable, options: dict[str, Any]) -> WeightUse:
    padding, max_norm, norm_type = options["padding_idx"], options["max_norm"], options["norm_type"]
    if max_norm is not None:
        check_max_norm(max_norm, norm_type, trained.table.row.dtype)
    if padding is not None:
        padding = trained.table.ids.pad(padding)
    return WeightUse(trained, padding, max_norm, norm_type, True)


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


def _copy_of(use: WeightUse, ids: ArrayLike) -> torch.Tensor:
    """The caller may change its ids as soon as the lookup returns."""
    runtime = use.trained.table.runtime
    try:
        kept = as_ids(ids, runtime).clone()
    except Exception:
        gather(use, ids)  # which says what is wrong, on all ranks if the lookup is collective
        raise
    runtime.hand_back(ids)
    return kept
