"""A checkpoint's manifest."""

import functools
import json
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any, Self

from wholestore.errors import FileError, InvalidValueError
from wholestore.filesystem import exists_now
from wholestore.formats.source import naming
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.data_files import DataFiles, data_folder
from wholestore.persist.stored.ids import SavedIds
from wholestore.persist.stored.keys import SavedKeys
from wholestore.persist.stored.locks import reader_lock
from wholestore.persist.stored.log import ArrayInLog
from wholestore.persist.stored.parts import ArrayInParts
from wholestore.persist.stored.well_formed import check_objects, require

NAME = "manifest.json"
FORMAT = "wholestore"
VERSION = 3  # the one that is written; all earlier ones are read


@dataclass
class Manifest:
    """Its three dicts are as in the JSON. `array` and `data` are what is read through."""

    folder: Path
    objects: dict[str, Any]
    arrays: dict[str, Any]
    files: dict[str, Any]
    _saved: dict[str, SavedArray] = field(default_factory=dict)
    _locks: list[FileIO] = field(default_factory=list)

    def array(self, name: str) -> SavedArray:
        """This alone asks what kind of table an entry describes."""
        if name not in self._saved:
            entry = self.arrays[name]
            ids = (SavedKeys if "keyed" in entry else SavedIds)(name, self.arrays, self.data)
            stored = ArrayInLog if "log" in entry else ArrayInParts
            self._saved[name] = stored(name, entry, ids, self.data)
        return self._saved[name]

    @functools.cached_property
    def data(self) -> DataFiles:
        return DataFiles(self.folder, self.files)

    def with_their_ids(self, names: Iterable[str]) -> list[SavedArray]:
        """Those arrays, and the ones that hold their ids."""
        return [self.array(each) for name in names for each in (name, *self.array(name).ids.arrays)]

    def files_of(self, names: Iterable[str], with_history: bool = False) -> list[str]:
        arrays = self.with_their_ids(names)
        files = {file for array in arrays for file in array.files()}
        return sorted(files.union(*(array.history_files() for array in arrays if with_history)))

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
            manifest.data.check_entries()
            for name, entry in manifest.arrays.items():
                manifest.array(name).check()
                if (first := entry.get("same_as")) is not None:
                    its, fields = manifest.arrays[first], ("dtype", "shape", "codec")
                    alike = all(its.get(field) == entry.get(field) for field in fields)
                    require(alike, f"{name} is not the same as {first}")
            check_objects(manifest.objects, lambda array: manifest.arrays[array]["shape"])
        return manifest

    def text(self) -> str:
        header = {"format": FORMAT, "version": VERSION, "crc32": self.checksum()}
        return json.dumps({**header, **self.contents()}, indent=1, allow_nan=False) + "\n"

    def checksum(self) -> int:
        return zlib.crc32(
            json.dumps(self.contents(), separators=(",", ":"), sort_keys=True).encode()
        )

    def contents(self) -> dict[str, Any]:
        return {"objects": self.objects, "arrays": self.arrays, "files": self.files}


def copies(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """An object's entries by rank, or its only one."""
    return [entry, *entry.get("other_ranks", ())]
