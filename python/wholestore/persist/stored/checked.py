"""Reading some of a data file, and checking just the blocks that hold it."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from wholestore.bindings.disk import CHECKED_BLOCK, checksum_blocks
from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.formats.source import ByteSource, naming
from wholestore.memory.row_format import RowFormat
from wholestore.persist.stored.data_files import PORTABLE_DTYPES, portable
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import header_of

_CHUNK_BYTES = 64 * CHECKED_BLOCK  # which is still in the processor's cache when it is checked
_CHECKSUM_BYTES = 4


class CheckedFiles:
    """A `tensor` has a `file` with checksums of its blocks, and a `key`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._checksums = manifest, dict[str, bytearray]()

    def verify(self, tensor: Mapping[str, Any]) -> None:
        with naming(self._manifest.folder / tensor["file"]):
            data, header = header_of(self._manifest, tensor["file"])
            start, end = (data + offset for offset in header[tensor["key"]]["data_offsets"])
            for _ in self._chunks(tensor["file"], start, end):
                pass

    def numbers(self, tensor: Mapping[str, Any], count: int, span: range) -> torch.Tensor:
        """Some of `count` int32 or int64, as the latter."""
        with naming(self._manifest.folder / tensor["file"]):
            found = header_of(self._manifest, tensor["file"])[1][tensor["key"]]
        dtype = torch.int32 if found["dtype"] == PORTABLE_DTYPES[torch.int32] else torch.int64
        return self.rows(tensor, RowFormat(dtype, ()), count, span).long()

    def rows(
        self, tensor: Mapping[str, Any], row: RowFormat, count: int, span: range
    ) -> torch.Tensor:
        """Some of the `count` that it has."""
        rows = host_empty((len(span), *row.shape), row.dtype)
        stored, target, filled = portable(rows), as_bytes(rows).numpy().data, 0
        with naming(self._manifest.folder / tensor["file"]):
            data, header = header_of(self._manifest, tensor["file"])
            found, expected = header[tensor["key"]], PORTABLE_DTYPES[stored.dtype]
            if (found["dtype"], *found["shape"]) != (expected, count, *stored.shape[1:]):
                raise InvalidValueError(f"its {tensor['key']} is not what the manifest describes")
            start = data + found["data_offsets"][0] + span.start * row.size
            for chunk in self._chunks(tensor["file"], start, start + len(target)):
                target[filled : (filled := filled + len(chunk))] = chunk
        return rows

    def _chunks(self, file: str, start: int, end: int) -> Iterator[memoryview]:
        """Those bytes, in a buffer that is used again."""
        entry, buffer = self._manifest.files[file], bytearray(_CHUNK_BYTES)
        checked = entry["checksums"]["offset"]
        last = min(math.ceil(end / CHECKED_BLOCK) * CHECKED_BLOCK, checked)
        _require_match(end <= last)
        with ByteSource(self._manifest.folder / file, torch.uint8, ()).opened() as read_at:
            if file not in self._checksums:
                self._manifest.check_size(file)
                read_at(checked, memoryview(checksums := bytearray(entry["bytes"] - checked)))
                _require_match(zlib.crc32(checksums) == entry["checksums"]["crc32"])
                self._checksums[file] = checksums
            for first in range(start - start % CHECKED_BLOCK, last, _CHUNK_BYTES):
                read_at(first, chunk := memoryview(buffer)[: last - first])
                found, at = checksum_blocks(chunk), first // CHECKED_BLOCK * _CHECKSUM_BYTES
                _require_match(found == self._checksums[file][at : at + len(found)])
                yield chunk[max(0, start - first) : end - first]


def _require_match(matches: bool) -> None:
    if not matches:
        raise InvalidValueError("it is damaged: a checksum does not match")
