"""One array in one file, of which any rows can be read."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from wholestore.device.host import as_bytes, copy_into, host_empty
from wholestore.errors import FileError, InvalidValueError, WholeStoreError
from wholestore.formats.zip_members import StoredMember
from wholestore.table.front.create import CHUNK_BYTES, rows_per_chunk

# Told of each piece read, by its number of elements.
Progress = Callable[[int], object]


@dataclass
class Source:
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Those of a zip file that hold it. A read verifies them, unless that has been done.
    members: Sequence[StoredMember] = field(default=(), kw_only=True)
    name: str = field(default="", kw_only=True)  # in a file that may hold other arrays

    @property
    def title(self) -> str:
        return f"{self.name} in {self.path}" if self.name else str(self.path)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def describe_rows(self) -> str:
        """The same text for all parts of one table."""
        return f"rows of shape {list(self.shape[1:])} and {self.dtype}"

    def read(self, first: int, target: torch.Tensor, progress: Progress) -> None:
        """Fills `target`, of any dtype and device, with the rows from `first` on."""
        raise NotImplementedError

    def verify(self) -> None:
        for member in self.members:
            member.verify()

    def pieces(self, first: int, target: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """`target` in parts that are small enough to stage, each with its first row."""
        step = rows_per_chunk(self.row_bytes, CHUNK_BYTES)
        for done in range(0, len(target) if target.numel() else 0, step):
            yield first + done, target[done : done + step]


# Fills a buffer with the array's bytes from an offset on.
ReadAt = Callable[[int, memoryview], None]


@dataclass
class ByteSource(Source):
    """Elements that lie one after another, from `offset` on."""

    offset: int = 0
    fortran_order: bool = False
    swapped: bool = False  # of the other byte order

    sequential = False  # whether going backwards is slow

    @property
    def readable_in_place(self) -> bool:
        """Whether the file holds one row after another, as memory would."""
        transposed = self.fortran_order and math.prod(self.shape[1:]) > 1
        return not (self.sequential or self.swapped or transposed)

    def check_size(self, available: int) -> None:
        needed = self.offset + self.shape[0] * self.row_bytes
        if available < needed:
            raise InvalidValueError(
                f"it is cut short: {list(self.shape)} of {self.dtype} needs {needed} bytes, "
                f"but there are {available}"
            )

    @contextmanager
    def opened(self) -> Iterator[ReadAt]:
        with self.path.open("rb", buffering=0) as file:

            def read_at(offset: int, buffer: memoryview) -> None:
                while buffer:
                    count = os.preadv(file.fileno(), [buffer], self.offset + offset)
                    if count == 0:
                        raise InvalidValueError("it is cut short, or was changed during the read")
                    offset, buffer = offset + count, buffer[count:]

            yield read_at

    def read(self, first: int, target: torch.Tensor, progress: Progress) -> None:
        self.verify()
        with self.opened() as read_at:
            if self.fortran_order and target.dim() > 1:
                return self._read_columns(read_at, first, target, progress)
            for row, piece in self.pieces(first, target):
                direct = piece.is_cpu and piece.dtype == self.dtype
                landing = piece if direct else host_empty(piece.shape, self.dtype)
                self._fill(read_at, row * self.row_bytes, landing)
                if not direct:
                    copy_into(piece, landing)
                progress(piece.numel())

    def _read_columns(
        self, read_at: ReadAt, first: int, target: torch.Tensor, progress: Progress
    ) -> None:
        rows, row_shape, size = self.shape[0], self.shape[1:], self.dtype.itemsize
        columns = math.prod(row_shape)
        if self.sequential:
            step = CHUNK_BYTES // size
            for column in range(columns):
                index = torch.unravel_index(torch.tensor(column), row_shape[::-1])[::-1]
                strided = target.movedim(0, -1)[tuple(map(int, index))]
                for done in range(0, len(target), step):
                    landing = host_empty(strided[done : done + step].shape, self.dtype)
                    self._fill(read_at, (column * rows + first + done) * size, landing)
                    strided[done : done + step].copy_(landing)
                    progress(len(landing))
            return
        for row, piece in self.pieces(first, target):
            landing = host_empty((columns, len(piece)), self.dtype)
            for column in range(columns):
                self._fill(read_at, (column * rows + row) * size, landing[column])
            piece.copy_(landing.view(piece.shape[::-1]).permute(*reversed(range(piece.dim()))))
            progress(piece.numel())

    def _fill(self, read_at: ReadAt, offset: int, landing: torch.Tensor) -> None:
        raw = as_bytes(landing).numpy()
        read_at(offset, raw.data)
        if self.swapped:
            raw.view(f"u{self.dtype.to_real().itemsize}").byteswap(inplace=True)


def read_whole(source: Source, first: int = 0, end: int | None = None) -> torch.Tensor:
    """Rows as they are stored, on the host."""
    count = (source.shape[0] if end is None else end) - first
    rows = host_empty((count, *source.shape[1:]), source.dtype)
    source.read(first, rows, lambda _: None)
    return rows


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Puts the file's name into any error, since libraries often leave it out."""
    try:
        yield
    except WholeStoreError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise FileError(f"{path}: {os.strerror(error.errno)}") from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidValueError(f"{path}: it is damaged or cut short: {cause}") from error


def naming_part(path: Path, paths: Sequence[Path]) -> AbstractContextManager[None]:
    """The same for one of several parts, inside a block that names them all."""
    return naming(path.name) if len(paths) > 1 else nullcontext()


def choose_key(keys: list[Any], key: str | None) -> Any:
    """The array to read from a file that names its arrays."""
    listed = ", ".join(map(repr, keys[:20])) + (", ..." if len(keys) > 20 else "")
    if key is None and len(keys) != 1:
        raise InvalidValueError(f"it holds {listed or 'no array'}; choose one with key=")
    if key is not None and key not in keys:
        raise InvalidValueError(f"it has no array named {key}; it holds {listed or 'none'}")
    return keys[0] if key is None else key
