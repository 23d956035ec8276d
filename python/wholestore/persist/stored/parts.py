"""Arrays as runs of rows, and changes to those, in safetensors files."""

import functools
import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from wholestore.device.host import CPU, host_empty
from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidValueError
from wholestore.formats.source import ByteSource, naming, read_whole
from wholestore.memory.rows import Rows
from wholestore.persist.stored.data_files import (
    PORTABLE_DTYPES,
    RESERVED_KEYS,
    portable,
    write_data_file,
)
from wholestore.persist.stored.logs import SavedLog
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.writing.own_rows import Shard, with_rows
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.shards.disk_files import Checksums, DiskFiles, Extent

FILE_BYTES = 96 * 2**20  # at most, unless one row is larger; it bounds the memory that a save takes

_MOST_TENSORS, _LONGEST_KEY = 10_000, 200  # in a file, since safetensors limits its header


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

    def add(self, array: str, shard: Shard, start: int = 0) -> None:
        """The shard's rows from `start` on."""
        step = rows_per_chunk(shard.row_bytes, FILE_BYTES)
        for low in range(start, shard.count if shard.row_bytes else 0, step):
            high = min(low + step, shard.count)
            file = self._file_with_room((high - low) * shard.row_bytes)
            key = self._put(array, shard.span(low, high))
            rows = [shard.first + low, shard.first + high]
            self.parts[array].append({"file": file, "key": key, "rows": rows})

    def add_changes(self, array: str, shard: Shard, ids: torch.Tensor) -> None:
        """For ascending ids, which count from the shard's first row."""
        id_dtype = torch.int32 if shard.count < 2**31 else torch.int64
        size = shard.row_bytes + id_dtype.itemsize
        for some in ids.split(rows_per_chunk(size, FILE_BYTES)) if len(ids) else ():
            stored_ids = some.to(id_dtype)
            change = {
                "file": self._file_with_room(len(some) * size),
                "key": self._put(array, shard.take(some)),
                "ids": self._put(f"{array}.ids", stored_ids),
                "ids_crc32": zlib.crc32(stored_ids.numpy().data),
                "count": len(some),
                "origin": shard.first,
                "rows": [shard.first + int(some[0]), shard.first + int(some[-1]) + 1],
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
        while key in self._waiting or key in RESERVED_KEYS:
            key += f"~{len(self._waiting)}"
        self._waiting[key] = portable(tensor)
        return key


def written_by(entry: dict[str, Any], rank: int) -> tuple[int, int]:
    """The first of the rows that were a rank's when the array was saved, and their end."""
    spans = [part["rows"] for part in entry["parts"] if f"/rank{rank}-" in part["file"]]
    return (spans[0][0], spans[-1][1]) if spans else (0, 0)


def read_array(manifest: Manifest, array: str, first: int, target: torch.Tensor) -> None:
    """Fills a contiguous tensor of the array's dtype with its rows from `first` on."""
    if (codec := manifest.codec(array)).name is None:
        return read_stored(manifest, array, first, target)
    step = rows_per_chunk(codec.decoded.size)
    for done in range(0, len(target), step):
        piece = target[done : done + step]
        stored = host_empty((len(piece), codec.stored.size), torch.uint8)
        read_stored(manifest, array, first + done, stored)
        piece.copy_(codec.numbers(cpu_runtime(), stored))


def read_stored(manifest: Manifest, array: str, first: int, target: torch.Tensor) -> None:
    """`read_array`, but quantized rows stay the bytes that they are."""
    stored, entry = portable(with_rows(target)), manifest.arrays[array]
    if "log" in entry:
        return log_of(manifest, array).read_span(first, target)
    for piece in (*entry["parts"], *entry.get("changes", ())):
        start, end = piece["rows"]
        low, high = max(start, first), min(end, first + len(stored))
        if low < high:
            with naming(manifest.folder / piece["file"]):
                source, rows = (
                    _source_of(manifest, piece, stored),
                    stored[low - first : high - first],
                )
                if "ids" in piece:
                    _apply(source, *_changed_ids(manifest, piece, low, high), rows)
                else:
                    source.read(low - piece.get("origin", start), rows, lambda _: None)


def log_of(manifest: Manifest, array: str) -> SavedLog:
    """Of an array that was saved from a `Disk`."""
    if array not in manifest.logs:
        entry, keys = manifest.arrays[array], None
        if "keyed" in entry:
            extents, replaced = extents_of(manifest, entry["keyed"]["held"]["arrays"]["keys"])
            keys = functools.partial(DiskFiles, extents, 8, replaced)
        codec = manifest.codec(array)
        manifest.logs[array] = SavedLog(manifest.folder, manifest.files, entry, codec, keys)
    return manifest.logs[array]


def extents_of(manifest: Manifest, array: str) -> tuple[list[Extent], list[torch.Tensor]]:
    """Where a table's parts lie, in their order, and then its changes, with the ids of each."""
    row, entry, extents, ids = manifest.stored_row(array), manifest.arrays[array], [], []
    like = portable(torch.empty((0, *row.shape), dtype=row.dtype, device=CPU))
    for piece in (*sorted(entry["parts"], key=lambda p: p["rows"]), *entry.get("changes", ())):
        start, end = piece["rows"]
        with naming(manifest.folder / piece["file"]):
            source = _source_of(manifest, piece, like)
            skipped, count = start - piece.get("origin", start), end - start
            if "ids" in piece:
                skipped, changed = _changed_ids(manifest, piece, start, end)
                count = len(changed)
                ids.append(changed + start)
        stored = manifest.files[piece["file"]].get("checksums")
        checksums = None if stored is None else Checksums(stored["offset"], stored["crc32"])
        extents.append(Extent(source.path, source.offset + skipped * row.size, count, checksums))
    return extents, ids


def _changed_ids(
    manifest: Manifest, change: dict[str, Any], low: int, high: int
) -> tuple[int, torch.Tensor]:
    """How many of a change's rows come before `low`, and the ids up to `high`, counted from it."""
    data, header = header_of(manifest, change["file"])
    found = header[change["ids"]]
    dtype, offset = {"I32": np.int32, "I64": np.int64}[found["dtype"]], found["data_offsets"][0]
    ids = np.fromfile(
        manifest.folder / change["file"], dtype, change["count"], offset=data + offset
    )
    _check(ids.data, change.get("ids_crc32"))
    places = ids.astype(np.int64) + (change["origin"] - low)
    if len(places) != change["count"] or (places[1:] <= places[:-1]).any():
        raise InvalidValueError(f"its {change['ids']} is not what the manifest describes")
    begin, stop = places.searchsorted([0, high - low]).tolist()
    return begin, torch.from_numpy(places[begin:stop])


def _apply(source: ByteSource, skipped: int, ids: torch.Tensor, target: torch.Tensor) -> None:
    rows = read_whole(source, skipped, skipped + len(ids))
    if target.is_cpu:
        Rows.of(cpu_runtime(), target).scatter(ids, rows, assume_unique=True)
    else:
        target.index_copy_(0, ids.to(target.device), rows.to(target.device))


def _source_of(manifest: Manifest, piece: dict[str, Any], like: torch.Tensor) -> ByteSource:
    """`like` has the dtype and the row shape in which the part or the change is stored."""
    data, header = header_of(manifest, piece["file"])
    found, (start, end) = header[piece["key"]], piece["rows"]
    rows = piece.get("count", end - start)
    if "origin" in piece and "ids" not in piece:  # not all of the tensor's rows are used
        rows = max(end - piece["origin"], found["shape"][0])
    shape = rows, *like.shape[1:]
    if (found["dtype"], *found["shape"]) != (PORTABLE_DTYPES[like.dtype], *shape):
        raise InvalidValueError(f"its {piece['key']} is not what the manifest describes")
    offset = data + found["data_offsets"][0]
    return ByteSource(manifest.folder / piece["file"], like.dtype, shape, offset)


def header_of(manifest: Manifest, file: str) -> Any:
    """Where the data starts, and the tensors by key. It is read once, as there may be thousands."""
    if file not in manifest.headers:
        with safe_open(path := manifest.folder / file, "pt"), path.open("rb") as raw:  # a check
            length = raw.read(8)
            text = raw.read(int.from_bytes(length, "little"))
            _check(length + text, manifest.files[file].get("header_crc32"))
            manifest.headers[file] = raw.tell(), json.loads(text)
    return manifest.headers[file]


def _check(data: bytes | memoryview, crc32: int | None) -> None:
    """For what a table on disk reads as it opens. Format versions 1 and 2 have no such checksum."""
    if crc32 is not None and zlib.crc32(data) != crc32:
        raise InvalidValueError("it is damaged: a checksum does not match")
