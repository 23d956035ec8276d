"""How stored bytes become numbers. codec.hpp reads the quantized rows that are written here."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch

from wholestore.bindings import constants
from wholestore.bindings import rows as native
from wholestore.checks import one_of
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.memory.row_format import RowFormat, check_cast
from wholestore.memory.rows import ABSENT, ABSENT_ID, NEGATIVE, Rows

_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


class Codec(Protocol):
    @property
    def why_read_only(self) -> str | None: ...

    @property
    def in_kernels(self) -> bool:
        """Whether the pooling kernels read the stored rows. Otherwise `decode` comes first."""

    @property
    def kind(self) -> constants.CodecKind | None:
        """How those kernels decode them, if they have to."""

    @property
    def name(self) -> str | None:
        """As in a checkpoint. Rows with one cannot be written or viewed as numbers."""

    @property
    def decoded(self) -> RowFormat: ...

    @property
    def stored(self) -> RowFormat: ...

    def encode(self, rows: torch.Tensor, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """The stored form, which is the same on every device. An error names its row's id."""

    def decode(self, stored: Rows, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        """`stored.gather`, of the numbers that the bytes stand for."""

    def numbers(self, runtime: Runtime, stored: torch.Tensor) -> torch.Tensor:
        """All of these rows, decoded on the runtime's device if there is anything to decode."""

    def casts(self, dtype: torch.dtype) -> bool:
        """Whether storing such numbers is a cast."""

    def description(self) -> dict[str, Any]:
        """What it adds to its table's entry in a manifest."""


@dataclass(frozen=True)
class Plain:
    stored: RowFormat
    name = why_read_only = kind = None
    in_kernels = True

    @property
    def decoded(self) -> RowFormat:
        return self.stored

    def encode(self, rows: torch.Tensor, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        return rows

    def decode(self, stored: Rows, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        stored.gather(ids, out, skips)

    def numbers(self, runtime: Runtime, stored: torch.Tensor) -> torch.Tensor:
        return stored

    def casts(self, dtype: torch.dtype) -> bool:
        return dtype != self.stored.dtype

    def description(self) -> dict[str, Any]:
        return {}


class Coded:
    """What all other codecs share. One adds `name`, `shape`, `stored`, `encode` and `decode`."""

    shape: tuple[int, ...]  # of a row
    why_read_only, in_kernels = "is quantized", False

    @cached_property
    def kind(self) -> constants.CodecKind | None:
        return None

    @cached_property
    def decoded(self) -> RowFormat:
        return RowFormat(torch.float32, self.shape)

    def numbers(self: Codec, runtime: Runtime, stored: torch.Tensor) -> torch.Tensor:
        out = runtime.empty((len(stored), *self.decoded.shape), self.decoded.dtype)
        places = torch.arange(len(stored), device=runtime.device)
        self.decode(Rows.of(runtime, runtime.upload(stored)), places, out)
        return out

    def casts(self, dtype: torch.dtype) -> bool:
        return False

    def description(self: Codec) -> dict[str, Any]:
        return {"codec": {"name": self.name, "row_shape": list(self.decoded.shape)}}


@dataclass(frozen=True)
class Quantized(Coded):
    """The row-wise formats, which the kernels decode."""

    name: str
    shape: tuple[int, ...]  # of a row, whose numbers share one scale
    in_kernels = True

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def kind(self) -> constants.CodecKind:
        return constants.CodecKind[self.name.upper()]

    @cached_property
    def stored(self) -> RowFormat:
        return RowFormat(torch.uint8, (native.coded_bytes(self.kind, self.width),))

    def encode(self, rows: torch.Tensor, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        numbers = rows.reshape(len(rows), self.width).float()
        codes, factors = _ENCODERS[self.name](numbers)
        for row in factors.isfinite().all(1).logical_not_().nonzero()[:1, 0].tolist():
            low, high = (bound.item() for bound in rows[row].double().aminmax())
            if not math.isfinite(low) or not math.isfinite(high):
                raise InvalidValueError(f"row {int(ids[row])} holds NaN or an infinity")
            raise InvalidValueError(
                f"row {int(ids[row])} runs from {low:g} to {high:g}, which {self.name} cannot "
                "hold; scale the numbers down"
            )
        return torch.cat([codes, factors.view(torch.uint8)], 1)

    def decode(self, stored: Rows, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        runtime = stored.runtime
        if skips & ABSENT:
            every_row = runtime.empty((ids.numel(), *self.shape), torch.float32)
            some_row = -1 if skips & NEGATIVE else 0
            self.decode(
                stored, ids.masked_fill(ids == ABSENT_ID, some_row), every_row, skips & NEGATIVE
            )
            return Rows.of(runtime, every_row).gather(places_of(ids, skips), out, ABSENT)
        numbers = out if out.dtype == torch.float32 else runtime.empty(out.shape, torch.float32)
        native.gather_decoded(
            runtime.backend,
            stored.view,
            self.kind,
            self.width,
            ids,
            numbers,
            bool(skips & NEGATIVE),
        )
        if numbers is not out:
            out.copy_(numbers)


@dataclass(frozen=True)
class BlockFp8(Coded):
    """A scale for each `block` numbers. A row is so many short `fp8` rows, one after another."""

    shape: tuple[int, ...]
    block: int

    @property
    def name(self) -> str:
        return f"fp8/{self.block}"

    @cached_property
    def blocks(self) -> int:
        return math.prod(self.shape) // self.block

    @cached_property
    def of_block(self) -> Quantized:
        return Quantized("fp8", (self.block,))

    @cached_property
    def stored(self) -> RowFormat:
        return RowFormat(torch.uint8, (self.blocks * self.of_block.stored.size,))

    def encode(self, rows: torch.Tensor, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        owners = torch.as_tensor(ids).repeat_interleave(self.blocks)
        stored = self.of_block.encode(rows.reshape(-1, self.block), owners)
        return stored.view(len(rows), self.stored.size)

    def decode(self, stored: Rows, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        runtime, count, short = stored.runtime, ids.numel(), self.of_block.stored
        coded = runtime.empty((count, self.stored.size), torch.uint8)
        stored.gather(ids, coded, skips)
        blocks = Rows.at(runtime, short, count * self.blocks, coded.data_ptr(), coded)
        places = torch.arange(count * self.blocks, device=ids.device).view(count, self.blocks)
        if skips & ABSENT:
            places.masked_fill_(ids.view(count, 1) == ABSENT_ID, ABSENT_ID)
        self.of_block.decode(blocks, places, out.view(*places.shape, self.block), skips & ABSENT)


def places_of(ids: torch.Tensor, skips: int) -> torch.Tensor:
    """Each id's position in the call, unless it is absent."""
    places = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    return places.masked_fill_(ids.flatten() == ABSENT_ID, ABSENT_ID) if skips & ABSENT else places


# Each gives the codes, and the factors that follow them. They divide by tensors and into tensors,
# since for a plain number torch may multiply by a reciprocal, which rounds differently.


def _encode_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = rows.aminmax(dim=1, keepdim=True)
    span, top = high - low, rows.new_full((), 255)
    codes = (rows - low).mul_(top / (span + 1e-8)).round_()
    return codes.to(torch.uint8), torch.cat([span / top, low], 1)


def _encode_int4(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = rows.aminmax(dim=1, keepdim=True)
    bias = low.half()
    scale = ((high - bias.float()) / rows.new_full((), 15)).half()
    scale.masked_fill_(scale == 0, 1)
    codes = (rows - bias.float()).mul_(scale.float().reciprocal_()).round_().clamp_(0, 15)
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, rows.shape[1] % 2))
    return codes[:, ::2] | codes[:, 1::2] << 4, torch.cat([scale, bias], 1)


def _encode_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = rows.abs().amax(1, keepdim=True) / rows.new_full((), _LARGEST_FP8)
    scale.masked_fill_(scale == 0, 1)
    codes = (rows / scale).clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scale


_ENCODERS = {"int8": _encode_int8, "int4": _encode_int4, "fp8": _encode_fp8}

# By the names that users give, what makes a codec for rows of a shape.
CODECS: dict[str, Callable[[tuple[int, ...]], Codec]] = {
    name: partial(Quantized, name) for name in _ENCODERS
}
FORMATS = tuple(CODECS)


def codec_or_plain(name: str | None, row: RowFormat) -> Codec:
    return Plain(row) if name is None else codec_for(name, row)


def codec_for(name: str, row: RowFormat) -> Codec:
    in_blocks = re.fullmatch("fp8/([1-9][0-9]{0,9})", name) if isinstance(name, str) else None
    if not in_blocks:
        one_of("the format", name, tuple(CODECS))
    if not row.dtype.is_floating_point:
        raise InvalidTypeError(f"only floating-point rows can be quantized, not {row.dtype}")
    check_cast(row.dtype, torch.float32)
    if row.size == 0:
        raise InvalidValueError(f"rows of shape {row.shape} hold nothing to quantize")
    if not in_blocks:
        return CODECS[name](row.shape)
    if (width := math.prod(row.shape)) % (block := int(in_blocks[1])):
        raise InvalidValueError(f"rows of {width} numbers cannot be cut into blocks of {block}")
    return fp8_in_blocks(row.shape, width // block)


def fp8_in_blocks(shape: tuple[int, ...], blocks: int) -> Codec:
    if (width := math.prod(shape)) == 0 or blocks == 0 or width % blocks:
        raise InvalidValueError(f"rows of {width} numbers cannot be cut into {blocks} equal blocks")
    return Quantized("fp8", shape) if blocks == 1 else BlockFp8(shape, width // blocks)
