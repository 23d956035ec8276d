"""Open files that hold a table's rows, read past the page cache where the system allows."""

import errno
import itertools
import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from wholestore.bindings import disk as native
from wholestore.device.host import CPU, host_empty
from wholestore.device.select import cpu_runtime
from wholestore.errors import FileError, InvalidValueError
from wholestore.memory.rows import Rows

USES_IO_URING = native.has_io_uring()
_BLOCKS = (512, 4096)


class Checksums(NamedTuple):
    """The end of a file, with a checksum of each block that comes before it."""

    offset: int
    crc32: int  # of those checksums


class Extent(NamedTuple):
    """Rows that lie one after another in a file."""

    path: Path
    offset: int
    rows: int
    checksums: Checksums | None = None


class OpenFile:
    def __init__(self, path: Path, stored: Checksums | None) -> None:
        self.path, self._unread = path, stored
        blocks = -(-stored.offset // native.CHECKED_BLOCK) if stored else 0
        self.checksums = torch.empty(4 * blocks, dtype=torch.uint8, device=CPU)
        try:
            direct = _open_direct(path)
            self.descriptor, self.block = direct or (os.open(path, os.O_RDONLY), _BLOCKS[0])
        except OSError as error:
            advice = "; raise the limit with `ulimit -n`" * (error.errno == errno.EMFILE)
            raise FileError(f"{path}: {error.strerror}{advice}") from None
        weakref.finalize(self, os.close, self.descriptor)
        self._version = self._current_version()
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read_checksums(self) -> None:
        """Before its first rows, so that a table opens at once. Threads may both do it."""
        if (stored := self._unread) is None:
            return
        landing, row = torch.empty_like(self.checksums), torch.tensor([0], device=CPU)
        end = native.Files([(self.descriptor, self.block, stored.offset, 0, 1)], len(landing))
        _, failed, code = end.read(row, landing, False)
        self.check_unchanged()
        if failed >= 0 or zlib.crc32(landing.numpy().data) != stored.crc32:
            raise self.failure(code if failed >= 0 else errno.EBADMSG)
        self.checksums.copy_(landing)
        self._unread = None

    def failure(self, code: int) -> Exception:
        if code == errno.EBADMSG:
            return InvalidValueError(f"{self.path}: it is damaged: a checksum does not match")
        cause = f"a read failed: {os.strerror(code)}" if code else "it is cut short"
        return FileError(f"{self.path}: {cause}")

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise FileError(
                f"{self.path}: it was changed or cut short after its table was opened; open the "
                "table again"
            )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class DiskFiles:
    """The extents' rows, one extent after another.

    The last extents may hold newer rows, for the ids in `replaced`. Of those the last counts.
    """

    def __init__(
        self, extents: Sequence[Extent], row_bytes: int, replaced: Sequence[torch.Tensor] = ()
    ) -> None:
        checksums = {extent.path: extent.checksums for extent in extents}
        opened = {path: OpenFile(path, stored) for path, stored in checksums.items()}
        self.descriptors = {path: file.descriptor for path, file in opened.items()}
        self._files = [opened[extent.path] for extent in extents]
        starts = [0, *itertools.accumulate(extent.rows for extent in extents)]
        self.rows, self._starts = starts[-1 - len(replaced)], torch.tensor(starts, device=CPU)
        ids = torch.cat([torch.empty(0, dtype=torch.int64, device=CPU), *replaced])
        self._replaced, order = ids.sort(stable=True)
        self._newer = order + self.rows
        described = zip(self._files, extents, itertools.pairwise(starts), strict=True)
        self._native = native.Files(
            [
                (file.descriptor, file.block, extent.offset, *span)
                for file, extent, span in described
            ],
            row_bytes,
        )
        for index, (path, offset, rows, stored) in enumerate(extents):
            if stored is not None:
                if offset + rows * row_bytes > stored.offset:
                    raise InvalidValueError(f"{path}: its checksums do not cover its rows")
                self._native.check_with(index, opened[path].checksums, stored.offset)

    def read(self, ids: torch.Tensor, out: torch.Tensor) -> int:
        """For ascending, distinct int64 ids in range, on the host. Returns the number of reads."""
        if len(self._replaced) == 0:
            return self._read(ids, out)
        last = (torch.searchsorted(self._replaced, ids, right=True) - 1).clamp_(min=0)
        places, order = torch.where(self._replaced[last] == ids, self._newer[last], ids).sort()
        rows = host_empty(out.shape, out.dtype)
        reads = self._read(places, rows)
        Rows.of(cpu_runtime(), out).scatter(order, rows, assume_unique=True)
        return reads

    def _read(self, ids: torch.Tensor, out: torch.Tensor) -> int:
        touched = torch.searchsorted(ids, self._starts).diff().nonzero()[:, 0].tolist()
        for index in touched:
            self._files[index].read_checksums()
        reads, failed, code = self._native.read(ids, out, USES_IO_URING)
        for index in touched:
            self._files[index].check_unchanged()
        if failed >= 0:
            raise self._files[failed].failure(code)
        return reads


def direct_block(folder: Path) -> int:
    """What its file system aligns O_DIRECT to, or 0 without that. It tries a file of its own."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.pwrite(file.fileno(), bytes(_BLOCKS[-1]), 0)
        if direct := _open_direct(Path(file.name)):
            os.close(direct[0])
        return direct[1] if direct else 0


def _open_direct(path: Path) -> tuple[int, int] | None:
    """A descriptor with O_DIRECT and the smallest block that it reads, if the file system can."""
    for block in _BLOCKS:
        descriptor = -1
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            with mmap.mmap(-1, block) as page:
                os.preadv(descriptor, [page], 0)
            return descriptor, block
        except OSError as error:
            if descriptor >= 0:
                os.close(descriptor)
            if error.errno != errno.EINVAL:
                raise
    return None
