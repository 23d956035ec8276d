"""The files that a manifest lists, and the checks of what is read from them."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open

from wholestore.bindings.disk import CHECKED_BLOCK, checksum_blocks
from wholestore.bindings.pager import are_intact, read_run_ids
from wholestore.checks import whole_number
from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.filesystem import crc32_of
from wholestore.formats.source import ByteSource, naming
from wholestore.memory.row_format import RowFormat
from wholestore.persist.stored import originals
from wholestore.persist.stored.well_formed import require

# Those that every release of safetensors has. Others are stored as bytes, in one more dimension.
PORTABLE_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}

DAMAGED = "it is damaged: a checksum does not match"
READ_BYTES = 8 * 2**20

_CHUNK_BYTES = 64 * CHECKED_BLOCK  # which is still in the processor's cache when it is checked
_CHECKSUM_BYTES = 4


def portable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in PORTABLE_DTYPES:
        return tensor
    return as_bytes(tensor).view(*tensor.shape, tensor.itemsize)


def with_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() else tensor[None]


def data_folder(file: str) -> str:
    return file.partition("/")[0]


def require_match(matches: bool) -> None:
    if not matches:
        raise InvalidValueError(DAMAGED)


def check_crc32(data: bytes | bytearray | memoryview, crc32: int | None) -> None:
    """Format versions 1 and 2 have one only for each whole file."""
    require_match(crc32 is None or zlib.crc32(data) == crc32)


class DataFiles:
    """A `tensor` is a `file` and a `key`. Reading one checks just the blocks that hold it."""

    def __init__(self, folder: Path, entries: Mapping[str, Any]) -> None:
        self.folder, self.entries = folder, entries
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}
        self._checksums: dict[str, bytearray] = {}

    def check_entries(self) -> None:
        for file, entry in self.entries.items():
            if (path := PurePosixPath(file)).is_absolute() or ".." in path.parts:
                raise InvalidValueError(f"it lists {path}, which lies outside the checkpoint")
            size = whole_number("a file's size", entry["bytes"])
            original = entry.get("original", [0, 0])
            is_pair = list(map(type, original)) == [int, int]
            require(is_pair, f"the original of {file} is {original}")
            if "checksums" in entry:
                place = entry["checksums"]["offset"]
                whole_number(f"the place of {file}'s checksums", place, 1, size)

    def size(self, file: str) -> int:
        size: int = self.entries[file]["bytes"]
        return size

    def check_size(self, file: str) -> None:
        with naming(path := self.folder / file):
            if (found := path.stat().st_size) != self.size(file):
                raise InvalidValueError(
                    f"it is damaged: it has {found} bytes, but {self.size(file)} were saved"
                )

    def verify(self, file: str) -> None:
        """Reads all of it."""
        self.check_size(file)
        with naming(path := self.folder / file):
            if "original" in (entry := self.entries[file]):
                originals.verify(path, entry)
            elif "records" in entry:
                _verify_run(path, entry["records"], entry["record_bytes"])
            else:
                require_match(crc32_of(path, 0, entry["bytes"]) == entry["crc32"])

    def locate(self, file: str, key: str) -> tuple[int, dict[str, Any]]:
        """Where a tensor begins in the file, and its entry in the safetensors header."""
        if file not in self._headers:  # which is read once, as it may list thousands
            path = self.folder / file
            with safe_open(path, "pt"), path.open("rb", buffering=0) as raw:  # the first is a check
                length = raw.read(8)
                text = raw.read(int.from_bytes(length, "little"))
                check_crc32(length + text, self.entries[file].get("header_crc32"))
                self._headers[file] = raw.tell(), json.loads(text)
        data, header = self._headers[file]
        return data + header[key]["data_offsets"][0], header[key]

    def verify_tensor(self, file: str, key: str) -> None:
        with naming(self.folder / file):
            start, found = self.locate(file, key)
            first, end = found["data_offsets"]
            for _ in self._chunks(file, start, start + end - first):
                pass

    def numbers(self, tensor: Mapping[str, Any], count: int, span: range) -> torch.Tensor:
        """Some of `count` int32 or int64, as the latter."""
        with naming(self.folder / tensor["file"]):
            _, found = self.locate(tensor["file"], tensor["key"])
        dtype = torch.int32 if found["dtype"] == PORTABLE_DTYPES[torch.int32] else torch.int64
        return self.rows(tensor, RowFormat(dtype, ()), count, span).long()

    def rows(
        self, tensor: Mapping[str, Any], row: RowFormat, count: int, span: range
    ) -> torch.Tensor:
        """Some of the `count` that it has."""
        rows = host_empty((len(span), *row.shape), row.dtype)
        stored, target, filled = portable(rows), as_bytes(rows).numpy().data, 0
        with naming(self.folder / tensor["file"]):
            start = self.source(tensor, count, stored).offset + span.start * row.size
            for chunk in self._chunks(tensor["file"], start, start + len(target)):
                target[filled : (filled := filled + len(chunk))] = chunk
        return rows

    def source(self, tensor: Mapping[str, Any], count: int, like: torch.Tensor) -> ByteSource:
        """For unchecked reads of a tensor that must have `count` rows like those portable ones."""
        (offset, found), shape = self.locate(tensor["file"], tensor["key"]), like.shape[1:]
        if (found["dtype"], *found["shape"]) != (PORTABLE_DTYPES[like.dtype], count, *shape):
            raise InvalidValueError(f"its {tensor['key']} is not what the manifest describes")
        return ByteSource(self.folder / tensor["file"], like.dtype, (count, *shape), offset)

    def _chunks(self, file: str, start: int, end: int) -> Iterator[memoryview]:
        """Those bytes, in a buffer that is used again."""
        entry, buffer = self.entries[file], bytearray(_CHUNK_BYTES)
        checked = entry["checksums"]["offset"]
        last = min(math.ceil(end / CHECKED_BLOCK) * CHECKED_BLOCK, checked)
        require_match(end <= last)
        with ByteSource(self.folder / file, torch.uint8, ()).opened() as read_at:
            if file not in self._checksums:
                self.check_size(file)
                read_at(checked, memoryview(checksums := bytearray(entry["bytes"] - checked)))
                require_match(zlib.crc32(checksums) == entry["checksums"]["crc32"])
                self._checksums[file] = checksums
            for first in range(start - start % CHECKED_BLOCK, last, _CHUNK_BYTES):
                read_at(first, chunk := memoryview(buffer)[: last - first])
                found, at = checksum_blocks(chunk), first // CHECKED_BLOCK * _CHECKSUM_BYTES
                require_match(found == self._checksums[file][at : at + len(found)])
                yield chunk[max(0, start - first) : end - first]


def _verify_run(path: Path, count: int, size: int) -> None:
    """Each of its records has a checksum."""
    with path.open("rb", buffering=0) as file:
        for ids in torch.from_numpy(read_run_ids(path, count, size)).split(READ_BYTES // size + 1):
            records = host_empty((len(ids), size), torch.uint8)
            read = file.readinto(records.numpy().data)
            require_match(read == records.nbytes and are_intact(records, ids))
