"""What `unshard` puts in the place of tables and their modules. It needs only torch.

`torch.export` records all of it with a dynamic batch size, so no branch depends on the ids.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F


class StoredRows(torch.nn.Module):
    """Rows that a Parameter cannot stand for, since they have keys or are quantized.

    It takes a weight's place, and so `F.embedding`, `F.embedding_bag` and indexing look it up.
    """

    rows: torch.Tensor
    keys: torch.Tensor | None
    like: torch.Tensor

    def __init__(
        self,
        rows: torch.Tensor,
        keys: torch.Tensor | None,
        format: str | None,
        row_shape: tuple[int, ...],
        dtype: torch.dtype,
        is_weight: bool,
    ) -> None:
        """`keys` ascend, and end in one more, the greatest int64, whose row is zeros."""
        super().__init__()
        self.format, self.row_shape = format, row_shape
        self.wraps = is_weight and keys is None  # a negative index, as a tensor does
        self.register_buffer("rows", rows)
        self.register_buffer("keys", keys)
        self.register_buffer("like", rows.new_zeros((), dtype=dtype), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows) - (self.keys is not None), *self.row_shape])

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return 1 + len(self.row_shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def places(self, ids: torch.Tensor) -> torch.Tensor:
        """Of the ids' rows."""
        ids = _signed(ids)
        if self.keys is None:
            return _without_wrapping(ids, len(self.rows))
        found = torch.searchsorted(self.keys, ids.contiguous())
        return torch.where(self.keys[found] == ids, found, len(self.keys) - 1)

    def forward(self, ids: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        rows = self.rows.index_select(0, self.places(ids.reshape(-1)))
        if self.format is not None:
            rows = _decoded(rows, self.format, math.prod(self.row_shape))
        return rows.reshape((*ids.shape, *self.row_shape)).to(dtype or self.dtype)

    def gather(
        self, ids: torch.Tensor, *, dtype: torch.dtype | None = None, skip_negative: bool = False
    ) -> torch.Tensor:
        if not skip_negative:
            return self.forward(ids, dtype)
        if self.keys is not None:
            raise TypeError("skip_negative has no meaning for keys, since -1 is a key")
        skipped = (ids < 0).view((*ids.shape, *[1] * len(self.row_shape)))
        return self.forward(ids.clamp(min=0), dtype).masked_fill(skipped, 0)

    def contains(self, keys: torch.Tensor) -> torch.Tensor:
        if self.keys is None:
            raise TypeError(f"{self} has no keys")
        return self.places(keys) < len(self)

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        if not isinstance(ids, torch.Tensor) or ids.dtype == torch.bool:
            raise TypeError(f"{self} can only be indexed by a tensor of ids")
        if self.wraps:
            ids = torch.where(ids < 0, ids + len(self.rows), ids)
        return self.forward(ids)

    def extra_repr(self) -> str:
        notes = [str(list(self.shape)), self.format, "by key" * (self.keys is not None)]
        return ", ".join(filter(None, notes))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = {F.embedding: _look_up, F.embedding_bag: _pool}.get(func)
        return NotImplemented if handler is None else handler(*args, **(kwargs or {}))


class PlainEmbedding(torch.nn.Embedding):
    """With the calls that ours has beyond torch's."""

    def forward(self, input: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        return PlainEmbedding.gather(self, input, dtype=dtype)

    def gather(self, ids: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        rows = _look_up(ids, self.weight, max_norm=self.max_norm, norm_type=self.norm_type)
        return rows.to(dtype or rows.dtype)


class PlainEmbeddingBag(torch.nn.EmbeddingBag):
    gather = PlainEmbedding.gather

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return _pool_as(self, input, offsets, per_sample_weights, self.include_last_offset)


class PlainCollection(torch.nn.Module):
    by_feature: dict[str, PlainEmbedding | PlainEmbeddingBag]

    def __getitem__(self, feature: str) -> torch.nn.Module:
        return self.by_feature[feature]

    def keys(self) -> list[str]:
        return list(self.by_feature)

    def forward(
        self,
        features: Mapping[str, Any] | torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor] | torch.Tensor:
        if isinstance(features, Mapping):
            if offsets is not None or per_sample_weights is not None:
                raise TypeError("it takes a dict of features by itself, or packed ids with offsets")
            return {
                name: self[name](*inputs if isinstance(inputs, tuple) else (inputs,))
                for name, inputs in features.items()
            }
        if offsets is None:
            raise TypeError("packed ids need offsets, with one for each bag and then their number")
        count, pooled = len(self.by_feature), []
        starts = offsets[:-1].view(count, -1)
        bounds = offsets[torch.arange(count + 1, device=offsets.device) * starts.shape[1]]
        ends = bounds.tolist()
        for place, module in enumerate(self.by_feature.values()):
            span = slice(ends[place], ends[place + 1])
            weights = None if per_sample_weights is None else per_sample_weights[span]
            own = starts[place] - bounds[place]
            pooled.append(_pool_as(module, features[span], own, weights, False).flatten(1))
        if len(dtypes := {rows.dtype for rows in pooled}) > 1:
            wide = torch.float64 if torch.float64 in dtypes else torch.float32
            pooled = [rows.to(wide) for rows in pooled]
        return torch.cat(pooled, 1)


def _signed(ids: torch.Tensor) -> torch.Tensor:
    if ids.is_floating_point():
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def _without_wrapping(ids: torch.Tensor, count: int) -> torch.Tensor:
    """Compiled code would count a negative id from the end. One past the end raises there too."""
    return torch.where(ids < 0, count, ids)


def _look_up(
    input: torch.Tensor,
    weight: Any,
    *,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    **for_training: Any,
) -> torch.Tensor:
    """`F.embedding` for rows of any shape. `max_norm` scales the result, and writes nothing."""
    if isinstance(weight, StoredRows):
        rows = weight.gather(input)
    else:
        places = _without_wrapping(_signed(input).reshape(-1), len(weight))
        rows = weight.index_select(0, places).view((*input.shape, *weight.shape[1:]))
    if max_norm is None:
        return rows
    flat = rows.reshape(-1, math.prod(weight.shape[1:]))
    norms = torch.linalg.vector_norm(flat, norm_type, dim=1, keepdim=True)
    return torch.where(norms > max_norm, flat * (max_norm / (norms + 1e-7)), flat).view_as(rows)


def _pool_as(
    module: Any, input: torch.Tensor, offsets: Any, weights: Any, include_last_offset: bool
) -> torch.Tensor:
    return _pool(
        input,
        module.weight,
        offsets=offsets,
        max_norm=module.max_norm,
        norm_type=module.norm_type,
        mode=getattr(module, "mode", "none"),
        per_sample_weights=weights,
        include_last_offset=include_last_offset,
        padding_idx=module.padding_idx,
    )


def _pool(
    input: torch.Tensor,
    weight: Any,
    *,
    offsets: torch.Tensor | None,
    max_norm: float | None,
    norm_type: float,
    mode: str,
    per_sample_weights: torch.Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **for_training: Any,
) -> torch.Tensor:
    """`F.embedding_bag` for rows of any shape, and for `StoredRows`."""
    if per_sample_weights is not None and mode != "sum":
        raise ValueError(f"per_sample_weights need mode='sum', not {mode!r}")
    mode = "sum" if mode == "none" else mode  # as a packed lookup pools an Embedding
    ids, stored = _signed(input), isinstance(weight, StoredRows)
    if ids.dim() == 2:
        starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
    elif offsets is None:
        raise ValueError("an input of one dimension needs offsets, where each bag begins")
    else:
        starts = (offsets[:-1] if include_last_offset else offsets).long()
    ids, width = ids.reshape(-1), math.prod(weight.shape[1:])
    factors = None if per_sample_weights is None else per_sample_weights.reshape(-1)
    if padding_idx is not None:
        keyed = stored and weight.keys is not None
        padding_idx = (padding_idx + 2**63) % 2**64 - 2**63 if keyed else padding_idx % len(weight)
    if max_norm is None and not (stored and (weight.format or padding_idx is not None)):
        places, rows = (weight.places(ids), weight.rows) if stored else (ids, weight)
        pooled = F.embedding_bag(
            places,
            rows.view(-1, width),
            starts,
            mode=mode,
            per_sample_weights=None if factors is None else factors.to(rows.dtype),
            padding_idx=padding_idx,
        )
    else:
        rows = _look_up(ids, weight, max_norm=max_norm, norm_type=norm_type).view(-1, width)
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if factors is not None:
            rows = rows * factors.to(rows.dtype)[:, None]
        positions = torch.arange(ids.shape[0], device=ids.device)
        bags = torch.searchsorted(starts.contiguous(), positions, right=True)  # 0 is for padding
        if padding_idx is not None:
            bags = torch.where(ids == padding_idx, 0, bags)
        pooled = _reduced(rows, bags, starts.shape[0] + 1, mode)[1:]
    return pooled.view((starts.shape[0], *weight.shape[1:])).to(weight.dtype)


def _reduced(rows: torch.Tensor, bags: torch.Tensor, count: int, mode: str) -> torch.Tensor:
    """`F.embedding_bag` would fix the number of these rows, and so the batch size, in an export."""
    zeros = rows.new_zeros(count, rows.shape[1])
    if mode == "max":
        return zeros.scatter_reduce(
            0, bags[:, None].expand_as(rows), rows, "amax", include_self=False
        )
    sums = zeros.index_add(0, bags, rows)
    if mode == "sum":
        return sums
    sizes = bags.new_zeros(count).index_add(0, bags, torch.ones_like(bags))
    return sums / sizes.clamp(min=1)[:, None]


def _decoded(stored: torch.Tensor, format: str, width: int) -> torch.Tensor:
    """The numbers of quantized rows, as the manual's page on the checkpoint format gives them."""
    if format == "int8":
        return stored[:, :-8] * _float(stored[:, -8:-4]) + _float(stored[:, -4:])
    if format == "int4":
        codes = torch.stack([stored[:, :-4] & 15, stored[:, :-4] >> 4], 2).flatten(1)[:, :width]
        return codes * _float(stored[:, -4:-2]) + _float(stored[:, -2:])
    block = int(format.partition("/")[2] or width)
    blocks: torch.Tensor = stored.unflatten(1, (width // block, block + 4))
    return blocks[..., :-4].view(torch.float8_e4m3fn).float() * _float(blocks[..., -4:])


def _float(raw: torch.Tensor) -> torch.Tensor:
    """Of its last two or four bytes. Shifts fuse into one kernel, where a wider view would not."""
    short = raw.shape[-1] == 2
    bits: torch.Tensor
    bits, *higher = raw.to(torch.int16 if short else torch.int32).split(1, -1)
    for place, byte in enumerate(higher, 1):
        bits = bits | byte << 8 * place
    return bits.view(torch.float16 if short else torch.float32).float()
