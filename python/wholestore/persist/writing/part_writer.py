"""Writing one rank's safetensors files, each of which ends with the checksums of its blocks."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wholestore.bindings.disk import CHECKED_BLOCK, checksum_blocks
from wholestore.device.host import as_bytes
from wholestore.filesystem import copy_permissions, make_durable
from wholestore.formats.source import naming
from wholestore.persist.stored.data_files import PORTABLE_DTYPES, portable
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.table.front.create import rows_per_chunk

FILE_BYTES = 96 * 2**20  # at most, unless one row is larger; it bounds the memory that a save takes

_MOST_TENSORS, _LONGEST_KEY = 10_000, 200  # in a file, since safetensors limits its header
_CHUNK_BYTES = 256 * CHECKED_BLOCK
_CHECKSUMS = "__checksums__"
_RESERVED_KEYS = (_CHECKSUMS, "__metadata__")


class PartWriter:
    """Writes one rank's rows, and packs small arrays into shared files."""

    def __init__(self, folder: Path, prefix: str, like: str) -> None:
        """The files get the permissions of the file `like`, if the folder has it."""
        self.folder, self._prefix, self._like = folder, prefix, folder / like
        self.files: dict[str, Any] = {}
        self.parts: defaultdict[str, list[Any]] = defaultdict(list)
        self.changes: defaultdict[str, list[Any]] = defaultdict(list)
        self._waiting: dict[str, torch.Tensor] = {}
        self._waiting_bytes = 0

    def reuse(self, array: str, parts: list[Any], changes: list[Any]) -> None:
        """Those of an earlier save."""
        self.parts[array] += parts
        self.changes[array] += changes

    def add(self, array: str, own: OwnRows, start: int = 0) -> None:
        """Its rows from `start` on."""
        step = rows_per_chunk(own.row_bytes, FILE_BYTES)
        for low in range(start, own.count if own.row_bytes else 0, step):
            high = min(low + step, own.count)
            file = self._file_with_room((high - low) * own.row_bytes)
            key = self._put(array, own.span(low, high))
            rows = [own.first + low, own.first + high]
            self.parts[array].append({"file": file, "key": key, "rows": rows})

    def add_changes(self, array: str, own: OwnRows, ids: torch.Tensor) -> None:
        """For ascending ids, which count from its first row."""
        id_dtype = torch.int32 if own.count < 2**31 else torch.int64
        size = own.row_bytes + id_dtype.itemsize
        for some in ids.split(rows_per_chunk(size, FILE_BYTES)) if len(ids) else ():
            stored_ids = some.to(id_dtype)
            change = {
                "file": self._file_with_room(len(some) * size),
                "key": self._put(array, own.take(some)),
                "ids": self._put(f"{array}.ids", stored_ids),
                "ids_crc32": zlib.crc32(stored_ids.numpy().data),
                "count": len(some),
                "origin": own.first,
                "rows": [own.first + int(some[0]), own.first + int(some[-1]) + 1],
            }
            self.changes[array].append(change)

    def add_tensor(self, name: str, tensor: torch.Tensor) -> dict[str, str]:
        """One that is no array's part, and that fits a file. Returns where it lies."""
        return {"file": self._file_with_room(tensor.nbytes), "key": self._put(name, tensor)}

    @staticmethod
    def split(numbers: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """Into runs that fit a file."""
        step = rows_per_chunk(numbers.itemsize, FILE_BYTES)
        return [numbers[start : start + step] for start in range(0, len(numbers), step)]

    def flush(self) -> None:
        if not self._waiting:
            return
        with naming(path := self.folder / self._file()):
            self.files[self._file()] = write_data_file(path, self._waiting, self._like)
        self._waiting, self._waiting_bytes = {}, 0

    def _file(self) -> str:
        return f"{self._prefix}-{len(self.files):05d}.safetensors"

    def _file_with_room(self, size: int) -> str:
        if self._waiting_bytes + size > FILE_BYTES or len(self._waiting) >= _MOST_TENSORS:
            self.flush()
        self._waiting_bytes += size
        return self._file()

    def _put(self, key: str, tensor: torch.Tensor) -> str:
        key = key[:_LONGEST_KEY]
        while key in self._waiting or key in _RESERVED_KEYS:
            key += f"~{len(self._waiting)}"
        self._waiting[key] = portable(tensor)
        return key


def write_data_file(path: Path, tensors: Mapping[str, torch.Tensor], like: Path) -> dict[str, Any]:
    """Writes portable, contiguous host tensors. Returns the file's entry in the manifest.

    The file gets the permissions of `like`, if that exists. safetensors' own writer could not put
    the checksums last.
    """
    widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so aligned
    header, checksums, crc32 = _header(widest_first), bytearray(), 0
    pieces = [np.frombuffer(header, np.uint8)]
    pieces += [as_bytes(tensor).numpy() for tensor in widest_first.values()]
    with path.open("xb") as file:
        copy_permissions(like, path)
        for chunk in _copied_chunks(pieces):
            file.write(chunk)
            checksums += checksum_blocks(chunk)
            crc32 = zlib.crc32(chunk, crc32)
        checked = file.tell()
        file.write(checksums)
    make_durable(path)
    return {
        "bytes": checked + len(checksums),
        "crc32": zlib.crc32(checksums, crc32),
        "header_crc32": zlib.crc32(header),
        "checksums": {"offset": checked, "crc32": zlib.crc32(checksums)},
    }


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """That of a large file is padded to whole blocks, so that fewer rows straddle two."""
    entries: dict[str, object] = {}
    end = 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        dtype = PORTABLE_DTYPES[tensor.dtype]
        entries[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    longest = len(json.dumps(entries)) + 128  # with the length before it, and the last entry
    length = longest + -longest % (CHECKED_BLOCK if end >= _CHUNK_BYTES else 8)
    size = 4 * -(-(length + end) // CHECKED_BLOCK)
    entries[_CHECKSUMS] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
    text = json.dumps(entries).encode().ljust(length - 8)
    return len(text).to_bytes(8, "little") + text


def _copied_chunks(pieces: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """Copies, so that the checksums fit the file even if a row is written through a view."""
    chunk, filled = np.empty(_CHUNK_BYTES, np.uint8), 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), len(chunk) - filled)
            chunk[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], filled + count
            if filled == len(chunk):
                yield chunk.data
                filled = 0
    yield chunk[:filled].data
