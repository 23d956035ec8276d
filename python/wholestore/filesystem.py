"""Replacing and checking files safely, also on the file systems of clusters."""

import errno
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

_ACL = "system.posix_acl_access"
_WRITE_FAILED = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOENT, errno.ESTALE)
_READ_BYTES = 4 * 2**20


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place of `path` if the block succeeds.

    As with a write in place, `path` keeps its permissions, and a symbolic link is followed.
    """
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".wholestore-{secrets.token_hex(8)}{path.suffix}")
    draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    try:
        yield draft
        replace_file(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    make_durable(path.parent)


def replace_file(draft: Path, path: Path) -> None:
    """Syncs the draft and renames it, with the permissions of the file that it replaces."""
    copy_permissions(path, draft)
    make_durable(draft)
    os.replace(draft, path)


def copy_permissions(old: Path, new: Path) -> None:
    """The mode, the access list and, where the system allows, the owner and the group.

    Nothing changes if there is no `old`.
    """
    try:
        wanted = old.stat()
    except FileNotFoundError:
        return
    mode = stat.S_IMODE(wanted.st_mode)
    for owner in (wanted.st_uid, -1):
        with suppress(OSError):
            os.chown(new, owner, wanted.st_gid)
            break
    with suppress(OSError):
        os.removexattr(new, _ACL)  # one that it got from its folder
    with suppress(OSError):
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    found = new.stat()
    if found.st_gid != wanted.st_gid:  # another group gets no more than everybody had
        mode &= ~0o070 | (mode & 0o007) << 3
    if stat.S_IMODE(found.st_mode) != mode:  # a file system without modes refuses any chmod
        new.chmod(mode)


def make_durable(path: Path) -> None:
    """For a file's contents, or a folder's entries where the file system can sync those."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _WRITE_FAILED or not path.is_dir():
            raise


def exists_now(path: Path) -> bool:
    """An NFS client remembers that a name was missing, until it opens that name's folder."""
    if not path.exists():
        for parent in reversed(path.absolute().parents):
            with suppress(OSError):
                os.scandir(parent).close()
    return path.exists()


def crc32_of(path: Path, start: int, size: int) -> int:
    """Of so many bytes, or of fewer if the file ends."""
    checksum, buffer = 0, np.empty(min(size, _READ_BYTES), np.uint8).data
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[:size]):
            checksum, size = zlib.crc32(buffer[:count], checksum), size - count
    return checksum
