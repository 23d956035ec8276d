"""Turning what users pass to a pooled lookup into contiguous tensors on the rank's device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.pooling import FeatureParts, plain_batch
from wholestore.checks import MAX_IDS
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.table.front.arguments import ArrayLike, as_ids, as_tensor


class Bags(NamedTuple):
    """The core checks the ids and the offsets, so that a GPU need not be waited for."""

    ids: torch.Tensor  # in one dimension
    shape: tuple[int, ...]  # of the result, without that of a row
    size: int = 0  # of every bag, where there are no offsets
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None  # as the user's, who may want their gradient


class PackedBags(NamedTuple):
    """`batch` bags of each feature of a set, one feature after another."""

    ids: torch.Tensor
    offsets: torch.Tensor  # of each bag, and then the end
    batch: int
    weights: torch.Tensor | None = None


Given = PackedBags | FeatureParts | Sequence[Bags]  # the ids of a set's lookup


def single_ids(ids: ArrayLike, runtime: Runtime) -> Bags:
    ready = as_ids(ids, runtime)
    return Bags(ready.view(-1), tuple(ready.shape), size=1)


def check_bags(
    runtime: Runtime,
    mode: str,
    include_last_offset: bool,
    input: ArrayLike,
    offsets: ArrayLike = None,
    per_sample_weights: ArrayLike = None,
) -> Bags:
    ids = as_ids(input, runtime, "input")
    weights = None if per_sample_weights is None else _weights(per_sample_weights, ids, mode)
    if ids.dim() == 2:
        if offsets is not None:
            raise InvalidValueError(
                "an input of two dimensions has a bag in each row, and no offsets"
            )
        if len(ids) > MAX_IDS:
            raise InvalidValueError(f"a call takes at most {MAX_IDS} bags, not {len(ids)}")
        return Bags(ids.view(-1), (len(ids),), ids.shape[1], None, weights)
    if ids.dim() != 1:
        raise InvalidValueError(f"input must have one or two dimensions, not {ids.dim()}")
    if offsets is None:
        raise InvalidValueError("an input of one dimension needs offsets, where each bag begins")
    offsets = as_ids(offsets, runtime, "offsets")
    if offsets.dim() != 1:
        raise InvalidValueError(f"offsets must have one dimension, not {offsets.dim()}")
    count = len(offsets) - include_last_offset
    if count < 0 or (count == 0 and len(ids)):
        raise InvalidValueError(f"{len(offsets)} offsets are too few for {len(ids)} ids")
    return Bags(ids, (count,), 0, offsets, weights)


def feature_parts(
    runtime: Runtime,
    inputs: list[object],
    has_last_offsets: Iterable[bool | None],
    check: Callable[[int], Bags],
) -> FeatureParts:
    """Runs Python only for inputs other than plain tensors of ids and offsets on the device."""
    return FeatureParts(inputs, has_last_offsets, check, torch.Tensor, _ordinal(runtime.device))


@functools.cache
def _ordinal(device: torch.device) -> int:
    return -1 if device.type == "cpu" else device.index


def check_packed(
    runtime: Runtime, modes: Sequence[str], ids: ArrayLike, offsets: ArrayLike, weights: ArrayLike
) -> PackedBags:
    """For a feature of each mode."""
    batch = plain_batch(ids, offsets, len(modes), MAX_IDS, torch.Tensor, _ordinal(runtime.device))
    if not batch:
        ids, offsets, batch = _made_plain(runtime, len(modes), ids, offsets)
    if weights is not None:
        weights = _weights(weights, ids, min(modes))  # of which "sum" is the last
    return PackedBags(ids, offsets, batch, weights)


def _made_plain(
    runtime: Runtime, features: int, ids: ArrayLike, offsets: ArrayLike
) -> tuple[torch.Tensor, torch.Tensor, int]:
    ids, offsets = as_ids(ids, runtime), as_ids(offsets, runtime, "offsets")
    if ids.dim() != 1 or offsets.dim() != 1:
        raise InvalidValueError(
            f"packed ids and offsets must have one dimension, not {ids.dim()} and {offsets.dim()}"
        )
    batch, rest = divmod(offsets.numel() - 1, features)
    if rest or batch < 0 or (batch == 0 and ids.numel()):
        raise InvalidValueError(
            f"{features} features with B bags each take {features} x B + 1 offsets, which "
            f"{len(offsets)} offsets for {len(ids)} ids are not"
        )
    return ids, offsets, batch


def _weights(given: ArrayLike, ids: torch.Tensor, mode: str) -> torch.Tensor:
    if mode != "sum":
        raise InvalidValueError(f"per_sample_weights need mode='sum', not {mode!r}")
    plain = as_tensor("per_sample_weights", given, torch.float32)
    if not plain.is_floating_point():
        raise InvalidTypeError(f"per_sample_weights must be floats, not {plain.dtype}")
    if plain.shape != ids.shape:
        raise InvalidValueError(
            f"per_sample_weights must have the input's shape {tuple(ids.shape)}, "
            f"not {tuple(plain.shape)}"
        )
    return given if isinstance(given, torch.Tensor) else plain
