"""A checkpoint's manifest, and the checks of the files that it lists."""

import json
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import torch

from wholestore.errors import FileError, InvalidValueError
from wholestore.filesystem import exists_now
from wholestore.formats.source import naming
from wholestore.memory.row_format import RowFormat
from wholestore.persist.stored.history import tensors_in
from wholestore.persist.stored.locks import reader_lock
from wholestore.persist.stored.logs import SavedLog, files_of_log, is_intact
from wholestore.persist.stored.well_formed import check_arrays, check_objects
from wholestore.table.codecs import Codec, Plain, codec_for

NAME = "manifest.json"
FORMAT = "wholestore"
VERSION = 3  # the one that is written; all earlier ones are read

_READ_STEP = 4 * 2**20


@dataclass
class Manifest:
    folder: Path
    objects: dict[str, Any]  # name -> {"kind", "value"}, and "other_ranks"
    arrays: dict[str, Any]  # name -> {"dtype", "shape", "parts"}, and "changes", "codec", "keyed"
    files: dict[str, Any]  # relative path -> {"bytes", "crc32"}, and "header_crc32", "checksums"
    headers: dict[str, Any] = field(default_factory=dict)  # of the files that have been read
    logs: dict[str, SavedLog] = field(default_factory=dict)  # of the arrays that have been read
    _locks: list[FileIO] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Saves leave its files alone until its `with` block ends, or it is dropped."""
        path = folder / NAME
        if not exists_now(path):
            raise FileError(
                f"there is no checkpoint at {folder}, since {path} does not exist. All ranks must "
                "see one file system"
            )
        with naming(path):
            text = path.read_bytes()
        while True:
            manifest = cls.parse(folder, text)
            cls._hold_files(manifest)
            # A save removes files only after it has replaced their manifest.
            with naming(path):
                earlier, text = text, path.read_bytes()
            if text == earlier:
                return manifest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for lock in self._locks:
            lock.close()

    def _hold_files(self) -> None:
        """By a lock on each folder's first. What is wrong with that file is for `verify` to say."""
        for file in {data_folder(file): file for file in sorted(self.files, reverse=True)}.values():
            with suppress(OSError):
                if lock := reader_lock(self.folder / file):
                    self._locks.append(lock)
                    weakref.finalize(self, lock.close)

    def is_in_its_folder(self) -> bool:
        data = set(map(data_folder, self.files))
        return all(exists_now(self.folder / name) for name in (NAME, *data))

    @classmethod
    def parse(cls, folder: Path, text: bytes) -> Self:
        with naming(folder / NAME):
            document = json.loads(text)
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise InvalidValueError("it is not the manifest of a wholestore checkpoint")
            if document["version"] > VERSION:
                raise InvalidValueError(
                    f"it has format version {document['version']}, and this release reads up to "
                    f"{VERSION}; upgrade wholestore"
                )
            manifest = cls(folder, document["objects"], document["arrays"], document["files"])
            if document["version"] < 1 or document["crc32"] != manifest.checksum():
                raise InvalidValueError("it is damaged: its checksum does not match")
            for name in map(PurePosixPath, manifest.files):
                if name.is_absolute() or ".." in name.parts:
                    raise InvalidValueError(f"it lists {name}, which lies outside the checkpoint")
            check_arrays(manifest.arrays, manifest.files)
            for array, entry in manifest.arrays.items():
                if "codec" in entry:  # any other dtype is refused only if it is read
                    manifest.codec(array)
            manifest.files_of(manifest.arrays)
            check_objects(manifest.objects, lambda array: manifest.arrays[array]["shape"])
        return manifest

    def text(self) -> str:
        header = {"format": FORMAT, "version": VERSION, "crc32": self.checksum()}
        return json.dumps({**header, **self.contents()}, indent=1, allow_nan=False) + "\n"

    def checksum(self) -> int:
        return zlib.crc32(
            json.dumps(self.contents(), separators=(",", ":"), sort_keys=True).encode()
        )

    def layout(self, array: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """Of its numbers, as `read_array` gives them."""
        row = self.codec(array).decoded
        return row.dtype, (*self.arrays[array]["shape"][:1], *row.shape)

    def codec(self, array: str) -> Codec:
        if "codec" not in self.arrays[array]:
            return Plain(self.stored_row(array))
        saved = self.arrays[array]["codec"]
        codec = codec_for(saved["name"], RowFormat(torch.float32, tuple(saved["row_shape"])))
        if codec.stored != self.stored_row(array):
            raise InvalidValueError(f"the rows of {array} are not of the size of {codec.name}")
        return codec

    def stored_row(self, array: str) -> RowFormat:
        name = self.arrays[array]["dtype"]
        dtype = vars(torch).get(name)
        if not isinstance(dtype, torch.dtype):
            raise InvalidValueError(f"{array} has the dtype {name}, which this torch lacks")
        return RowFormat(dtype, tuple(self.arrays[array]["shape"][1:]))

    def is_keyed(self, array: str) -> bool:
        return "keyed" in self.arrays[array]

    def waiting(self, array: str) -> list[str]:
        """The arrays of the keys that await admission to a table, if there are any."""
        return list(
            self.arrays[array].get("keyed", {}).get("waiting", {}).get("arrays", {}).values()
        )

    def files_of(self, arrays: Iterable[str], with_history: bool = False) -> list[str]:
        pieces = self.pieces_of(arrays := list(arrays), with_history)
        return sorted({piece["file"] for piece in pieces} | self.files_of_logs(arrays))

    def files_of_logs(self, arrays: Iterable[str]) -> set[str]:
        logs = [log for array in arrays if (log := self.arrays[array].get("log"))]
        return {file for log in logs for file in files_of_log(log)}

    def pieces_of(self, arrays: Iterable[str], with_history: bool = False) -> list[Any]:
        """The parts and the changes, with those of a keyed table's keys."""
        entries = [self.arrays[array] for array in arrays]
        lists = [e.get("keyed", {}).get(which) for e in entries for which in ("held", "waiting")]
        entries += [self.arrays[name] for keys in lists if keys for name in keys["arrays"].values()]
        pieces = [p for e in entries for p in (*e["parts"], *e.get("changes", ()))]
        return pieces + [tensor for e in entries if with_history for tensor in tensors_in(e)]

    def check_size(self, file: str) -> None:
        """And of a hard link to a user's file, that nobody has written to it since."""
        with naming(path := self.folder / file):
            status, entry = path.stat(), self.files[file]
            inode, modified = entry.get("original", (None, None))
            if status.st_ino == inode and status.st_mtime_ns != modified:
                raise InvalidValueError(
                    "it is a hard link to a file of from_files, which was overwritten after the "
                    "save; replace it with a copy of the old file. If only its time has changed, "
                    f"as by touch, set that back to @{modified // 10**9}.{modified % 10**9:09d} "
                    "with touch -d"
                )
            if status.st_size != entry["bytes"]:
                raise InvalidValueError(
                    f"it is damaged: it has {status.st_size} bytes, but {entry['bytes']} were saved"
                )

    def verify(self, file: str) -> None:
        self.check_size(file)
        with naming(path := self.folder / file):
            entry = self.files[file]
            if not (
                _crc32_of(path) == entry["crc32"] if "crc32" in entry else is_intact(path, entry)
            ):
                raise InvalidValueError("it is damaged: its checksum does not match")

    def contents(self) -> dict[str, Any]:
        return {"objects": self.objects, "arrays": self.arrays, "files": self.files}


def data_folder(file: str) -> str:
    return file.partition("/")[0]


def _crc32_of(path: Path) -> int:
    checksum, buffer = 0, np.empty(_READ_STEP, np.uint8).data
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum
