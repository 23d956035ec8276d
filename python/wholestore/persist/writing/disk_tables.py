"""Saving tables that lie on a `Disk`, by sharing their files with the checkpoint."""

import hashlib
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from wholestore.bindings.pager import CHECKSUM_BYTES
from wholestore.comm.channel import Channel
from wholestore.errors import FileError
from wholestore.filesystem import copy_permissions, make_durable
from wholestore.formats.source import naming
from wholestore.persist.stored import originals
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.table.shards.paged.base import Base, BaseFile
from wholestore.table.shards.paged.disk import PagedShards
from wholestore.table.shards.paged.pages import Pages, SealedRuns
from wholestore.table.table import Table

_BASE_NAME = re.compile(r"shared-[0-9a-f]{32}")


class Linked(NamedTuple):
    """One rank's share."""

    files: dict[str, Any]
    logs: dict[str, Any]
    checksums: dict[str, list[Any]]  # by table and file of its base, some spans' numbers and sums


class _Saved(NamedTuple):
    layout: dict[str, Any]
    sealed: SealedRuns
    tag: int
    base: Base


class LinkedTables:
    """Made inside a vote. It writes the changed rows to their log, and takes them out of `own`.

    Training may go on after that, and any thread may call `link`.
    """

    def __init__(self, tables: Mapping[str, Table], own: dict[str, OwnRows]) -> None:
        sealed: dict[Pages, SealedRuns] = {}
        self._saved: dict[str, _Saved] = {}
        for name, table in tables.items():
            if isinstance(paged := table.shards, PagedShards):
                pages, column = paged.pages, paged.column
                sealed[pages] = sealed.get(pages) or pages.seal()
                layout = own.pop(name).layout
                self._saved[name] = _Saved(layout, sealed[pages], column.tag, column.base)

    def release(self) -> None:
        """Cleaning may remove the files again."""
        for saved in self._saved.values():
            saved.sealed.release()
        self._saved = {}

    def link(self, checkpoint: Path, data: str, channel: Channel, like: str) -> Linked:
        """Puts this rank's files into the data folder."""
        if not self._saved:
            return Linked({}, {}, {})
        rank = channel.rank
        checksums = {name: _checksums(saved.base, channel) for name, saved in self._saved.items()}
        folder, bits = _DataFolder(checkpoint / data, checkpoint / like), bytearray()
        logs: dict[str, dict[str, Any]] = {}
        live_file, runs = f"{data}/rank{rank}.live", dict[str, dict[str, Any]]()
        for name, (_, sealed, tag, base) in self._saved.items():
            logs[name] = {"runs": [], "base": None if rank else _described(base, folder)}
            logs[name]["saved_in"] = data  # so that two saves differ, as their keys may
            for path, records, fields, live in sealed.runs:
                tags, sizes = zip(*fields, strict=True)
                if tag not in tags:
                    continue
                if path not in runs:
                    size = {"records": records, "record_bytes": sum(sizes) + CHECKSUM_BYTES}
                    file = folder.share(Path(path), f"shared-{Path(path).name}", size)
                    runs[path] = {"file": file, "live": {"file": live_file, "offset": len(bits)}}
                    bits += live
                logs[name]["runs"].append(runs[path] | {"offset": sum(sizes[: tags.index(tag)])})
        if bits:
            with naming(path_of_bits := checkpoint / live_file):
                with path_of_bits.open("xb") as file_of_bits:
                    copy_permissions(checkpoint / like, path_of_bits)
                    file_of_bits.write(bits)
                make_durable(path_of_bits)
            folder.files[live_file] = {"bytes": len(bits), "crc32": zlib.crc32(bits)}
        return Linked(folder.files, logs, checksums)

    def add_to(self, manifest: Manifest, by_rank: Sequence[Linked]) -> dict[str, Any]:
        """Adds the arrays, and returns all ranks' files."""
        files = {file: entry for its in by_rank for file, entry in its.files.items()}
        for name, saved in self._saved.items():
            runs = [run for its in by_rank for run in its.logs[name]["runs"]]
            log = by_rank[0].logs[name] | {"runs": runs}
            manifest.arrays[name] = saved.layout | {"parts": [], "log": log}
            for place, file in enumerate(log["base"].get("files", {}).get("files", ())):
                spans = sorted(pair for its in by_rank for pair in its.checksums[name][place])
                files[file]["span_crc32s"] = [checksum for _, checksum in spans]
        return files


class _DataFolder:
    def __init__(self, data: Path, like: Path) -> None:
        self._data, self._like, self.files = data, like, dict[str, Any]()
        self._earlier = [each for each in data.parent.glob("wholestore-*") if each != data]

    def share(
        self, source: Path, name: str, facts: dict[str, Any], shown: Path | None = None
    ) -> str:
        """The file's path in the checkpoint. Equal names mean equal files, also between saves."""
        with naming(shown or source):
            entry = {"bytes": source.stat().st_size, **facts}
        with naming(path := self._data / name):
            copies = [folder / name for folder in self._earlier if _is_sound(folder / name, entry)]
            if not path.exists() and not any(_link(each, path) for each in (source, *copies)):
                path = copies[0] if copies else self._copy(source, path)
                if "original" in entry and not copies:
                    originals.trust(path, path.stat())
            make_durable(path)
        self.files[file := f"{path.parent.name}/{name}"] = entry
        return file

    def _copy(self, source: Path, path: Path) -> Path:
        """A later save must not take half a copy for a whole one."""
        shutil.copyfile(source, draft := path.with_name(f"{path.name}.draft"))
        copy_permissions(self._like, draft)
        make_durable(draft)
        return draft.rename(path)


def _checksums(base: Base, channel: Channel) -> list[list[tuple[int, int]]]:
    """Without them, nothing could tell that a copy of the checkpoint has a changed file."""
    found = []
    for place, path in enumerate(base.files.paths if base.files else ()):
        file, turn = base.open_files[path], (channel.rank - place) % channel.size
        with naming(path):
            name, check = _name_of(path, file), partial(_check_unchanged, file)
            found.append(originals.own_checksums(name, _opened(file), turn, channel.size, check))
    return found


def _described(base: Base, folder: _DataFolder) -> dict[str, Any]:
    def share(path: Path) -> str:
        file = base.open_files[path]
        facts: dict[str, Any] = {"sample_crc32": file.sample}
        # The original may be written to later, and a linked file then changes with it.
        facts["original"] = [os.fstat(file.descriptor).st_ino, file.version[1]]
        shared = folder.share(_opened(file), _name_of(path, file), facts, path)
        with naming(path):
            _check_unchanged(file)  # also while it was copied
        return shared

    described: dict[str, Any] = {"value": base.value, "end": base.end}
    if base.seed is not None:
        described |= {"seed": base.seed, "deviation": base.deviation}
    return described | ({} if base.files is None else {"files": base.files.describe(share)})


def _name_of(path: Path, file: BaseFile) -> str:
    if _BASE_NAME.fullmatch(path.name):  # it comes from a checkpoint
        return path.name
    identity = repr((os.path.realpath(path), file.version, file.sample)).encode(errors="replace")
    return f"shared-{hashlib.blake2b(identity, digest_size=16).hexdigest()}"


def _opened(file: BaseFile) -> Path:
    """By its descriptor, since its name may be gone, or another file's by now."""
    return Path(f"/proc/self/fd/{file.descriptor}")


def _check_unchanged(file: BaseFile) -> None:
    if not file.is_unchanged():
        raise FileError("it was changed after its table was opened")


def _is_sound(path: Path, entry: Mapping[str, Any]) -> bool:
    """Whether an earlier save's file can stand for the one of that entry."""
    with suppress(OSError):
        fits: bool = path.stat().st_size == entry["bytes"]
        return fits and ("original" not in entry or originals.is_trusted(path, entry))
    return False


def _link(source: Path, path: Path) -> bool:
    folder = os.open(path.parent, os.O_RDONLY)
    try:  # only with a folder's descriptor does Python follow a symbolic link
        os.link(source, path.name, dst_dir_fd=folder, follow_symlinks=True)
    except OSError:  # each file system refuses with an errno of its own
        return False
    finally:
        os.close(folder)
    return True
