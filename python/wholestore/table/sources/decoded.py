"""Quantized rows, which stay small through caches and exchanges and are decoded last."""

import torch

from wholestore.device.cpu import Runtime
from wholestore.memory.rows import Rows
from wholestore.table.codecs import Codec, places_of
from wholestore.table.sources.mapped import MappedSource
from wholestore.table.sources.source import CallPlan, ReadOnly, RowSource, afterwards


def decoding(runtime: Runtime, source: RowSource, codec: Codec) -> RowSource:
    """A source of numbers, over one of stored rows."""
    if codec.name is None:
        return source
    if isinstance(source, MappedSource):
        return MappedDecodedSource(source.rows, codec)
    return DecodedSource(runtime, source, codec)


class DecodedSource(ReadOnly):
    """Decodes what any source of the stored bytes gives."""

    def __init__(self, runtime: Runtime, source: RowSource, codec: Codec) -> None:
        self._runtime, self._source, self._codec = runtime, source, codec

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        codec, count = self._codec, ids.numel()
        stored = self._runtime.empty((*ids.shape, *codec.stored.shape), torch.uint8)
        rows = Rows.at(self._runtime, codec.stored, count, stored.data_ptr(), stored)
        places = places_of(ids, skips)
        self._source.read(ids, stored, skips, plan)
        afterwards(plan, lambda: codec.decode(rows, places, out, skips))


class MappedDecodedSource(ReadOnly):
    """Decodes as it reads, with no copy of the bytes in between."""

    def __init__(self, rows: Rows, codec: Codec) -> None:
        self._rows, self._codec = rows, codec

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        self._codec.decode(self._rows, ids, out, skips)
