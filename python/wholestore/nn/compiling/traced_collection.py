"""What torch.compile traces in place of a collection. It too is imported late."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from wholestore.nn.compiling import operators
from wholestore.nn.compiling.handles import CollectionStandIn, FeatureFacts
from wholestore.nn.compiling.operators import TracedResult
from wholestore.nn.compiling.traced_weight import bags_shape, with_gaps
from wholestore.nn.lookups.set_lookup import common_dtype

Inputs = tuple[torch.Tensor | None, ...]


def by_name(
    tables: CollectionStandIn, names: Sequence[str], places: Sequence[int], inputs: Sequence[Any]
) -> tuple[torch.Tensor, ...]:
    features, results = tables.features(), []
    given = [each if isinstance(each, tuple) else (each,) for each in inputs]
    for place, its in zip(places, given, strict=True):
        last_offset = features.last_offsets[place]
        shape = its[0].shape if last_offset is None else bags_shape(last_offset, *its)
        tracked = features.trains[place] or _any_tracked(its)
        row = features.rows[place].shape
        results.append(TracedResult((*shape, *row), _dtype(features, place), tracked))
    forms = [[tensor is not None for tensor in its] for its in given]
    bare = [not isinstance(each, tuple) for each in inputs]
    flat = [tensor for its in given for tensor in its]
    return _trace(tables, places, "by_name", (names, forms, bare), flat, results)


def packed(tables: CollectionStandIn, *inputs: Any) -> torch.Tensor:
    features, (_, offsets, _) = tables.features(), inputs
    places = range(len(features.rows))
    shape = (offsets.numel() - 1) // len(places), sum(math.prod(r.shape) for r in features.rows)
    tracked = any(features.trains) or _any_tracked(inputs)
    result = TracedResult(shape, common_dtype(_dtype(features, place) for place in places), tracked)
    form = [tensor is not None for tensor in inputs]
    return _trace(tables, places, "packed", form, inputs, [result])[0]


torch.compiler.allow_in_graph([by_name, packed])


def _dtype(features: FeatureFacts, place: int) -> torch.dtype:
    dtype: torch.dtype = features.lookup_dtypes[place] or features.rows[place].dtype
    return dtype


def _any_tracked(inputs: Inputs) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in inputs)


def _trace(
    tables: CollectionStandIn,
    places: Sequence[int],
    kind: str,
    settings: object,
    inputs: Sequence[torch.Tensor | None],
    results: list[TracedResult],
) -> tuple[torch.Tensor, ...]:
    features, tensors = tables.features(), [tensor for tensor in inputs if tensor is not None]
    leaf = tables if any(features.trains[place] for place in places) else tables.detach()
    handle, device = tables.handle, features.device
    return operators.look_up(leaf, handle, kind, settings, tensors, results, device)


def _run_by_name(collection: Any, settings: Any, tensors: list[torch.Tensor]) -> Any:
    remaining, features = iter(tensors), {}
    for name, form, bare in zip(*settings, strict=True):
        inputs = with_gaps(form, remaining)
        features[name] = inputs[0] if bare else inputs
    return collection.stand_in, list(collection.forward(features).values())


def _run_packed(collection: Any, form: list[bool], tensors: list[torch.Tensor]) -> Any:
    return collection.stand_in, [collection.forward(*with_gaps(form, iter(tensors)))]


operators.eager_calls.update(by_name=_run_by_name, packed=_run_packed)
