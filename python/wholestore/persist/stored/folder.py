"""A checkpoint's folder, as rank 0 changes it. A save is in force once its manifest is renamed.

Each save makes the draft of its manifest first. Whoever removes other saves' files removes their
drafts before it reads the manifest. So even without locks, no save comes into force without its
files.
"""

import json
import os
import re
import secrets
import shutil
import stat
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from wholestore.errors import FileError
from wholestore.filesystem import copy_permissions, exists_now, make_durable
from wholestore.formats.source import naming
from wholestore.persist.stored.locks import sole_saver, try_lock
from wholestore.persist.stored.manifest import FORMAT, NAME, Manifest

_DATA_FOLDER = re.compile(r"wholestore-[0-9a-f]{16}")


class Begun(NamedTuple):
    data: str  # the new data folder
    old: Manifest | None  # the checkpoint that is there, if it can be read
    like: str  # the file whose permissions the new ones get, if it exists


def begin(folder: Path, locks: ExitStack, patience: float) -> Begun:
    with naming(folder):
        if exists_now(folder / NAME) and not _is_ours(folder / NAME):
            raise FileError(f"it holds another program's {NAME}; choose another folder")
        if folder.exists() and not folder.is_dir():
            raise FileError("it is a file, and a checkpoint is a folder")
        data = folder / f"wholestore-{secrets.token_hex(8)}"
        created = [parent for parent in data.absolute().parents if not parent.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        locks.enter_context(sole_saver(folder, patience))
        data.mkdir()
        try:
            (data / NAME).touch()
            make_durable(folder)  # a save that was killed may have renamed the manifest and no more
            old = _remove_unlisted(folder, data.name)  # or killed saves might keep the disk full
            like = next(iter(old.files if old else ()), NAME)
            if like != NAME and (folder / like).exists():
                copy_permissions((folder / like).parent, data)
                if (mode := data.stat().st_mode) & stat.S_IRWXU != stat.S_IRWXU:
                    data.chmod(mode | stat.S_IRWXU)
            for new in created:
                make_durable(new.parent)
        except OSError:
            abandon(folder, data.name)
            raise
    return Begun(data.name, old, like)


def abandon(folder: Path, data: str) -> None:
    shutil.rmtree(folder / data, ignore_errors=True)


def commit(manifest: Manifest, data: str) -> None:
    folder, text = manifest.folder, manifest.text().encode()
    draft = folder / data / NAME
    try:
        Manifest.parse(folder, text)  # what cannot be read must not replace what can
        with naming(folder / NAME):
            _put_in_force(draft, text, folder / NAME)
    except Exception:
        if draft.exists():  # and so it is certain not to be in force
            abandon(folder, data)
        raise
    with naming(folder):
        make_durable(folder)
    with suppress(OSError):
        _remove_unlisted(folder, data)


def _put_in_force(draft: Path, text: bytes, path: Path) -> None:
    try:
        with draft.open("r+b") as file:
            copy_permissions(path, draft)
            file.write(text)
        make_durable(draft)
        os.replace(draft, path)
    except FileNotFoundError:
        raise FileError("another job is saving there too; give each its own folder") from None


def _is_ours(manifest: Path) -> bool:
    try:
        return bool(json.loads(manifest.read_bytes())["format"] == FORMAT)
    except (ValueError, LookupError, TypeError):  # a damaged one may be replaced
        return any(_DATA_FOLDER.fullmatch(entry.name) for entry in manifest.parent.iterdir())


def _remove_unlisted(folder: Path, spared: str) -> Manifest | None:
    """Removes the files that the folder's manifest does not list, and returns that."""
    found: dict[Path, list[Path]] = {}
    for data in folder.iterdir():
        if _DATA_FOLDER.fullmatch(data.name) and data.name != spared:
            with suppress(OSError):
                files = [file for file in data.iterdir() if file.name != NAME]
                with suppress(FileNotFoundError):
                    os.unlink(data / NAME)
                found[data] = files
    manifest = None
    if exists_now(folder / NAME):
        try:
            with Manifest.read(folder) as manifest:
                pass
        except (ValueError, OSError):
            return None  # its data may still be of use to someone
    listed = manifest.files if manifest else ()
    for data, files in found.items():
        unlisted = [file for file in files if f"{data.name}/{file.name}" not in listed]
        if unlisted and any(map(_is_being_read, files)):
            continue  # a later save removes them
        with suppress(OSError):
            for file in unlisted:
                file.unlink()
            data.rmdir()  # if that has emptied it
    return manifest


def _is_being_read(file: Path) -> bool:
    """A reader that comes later sees that the manifest has changed."""
    with suppress(OSError):
        # NFS gives an exclusive lock only on a file that is open for writing.
        if (lock := try_lock(file, "r+" if os.access(file, os.W_OK) else "r")) is None:
            return True
        lock.close()
    return False
