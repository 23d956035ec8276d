"""The .npy and .npz formats. Only headers go through NumPy, which would read whole arrays."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.source import ByteSource, ReadAt, choose_key, naming
from wholestore.formats.zip_members import StoredMember

_INFLATE_STEP = 4 * 2**20


@dataclass
class CompressedSource(ByteSource):
    member: str = ""
    verified: set[str] = field(default_factory=set)  # shared with its copies

    sequential = True

    @contextmanager
    def opened(self) -> Iterator[ReadAt]:
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:

            def read_at(offset: int, buffer: memoryview) -> None:
                stream.seek(self.offset + offset)
                for done in range(0, len(buffer), _INFLATE_STEP):
                    part = buffer[done : done + _INFLATE_STEP]
                    if stream.readinto(part) != len(part):  # type: ignore[attr-defined]
                        raise InvalidValueError(f"{self.member} is cut short")

            yield read_at
            # zipfile compares the checksum only at the end.
            while self.member not in self.verified and stream.read(_INFLATE_STEP):
                pass
            self.verified.add(self.member)


def open_npy(path: Path) -> ByteSource:
    with path.open("rb") as file:
        source = _describe(path, file)
    size = path.stat().st_size
    source.check_size(size)
    if extra := size - source.offset - source.shape[0] * source.row_bytes:
        raise InvalidValueError(
            f"{extra} bytes follow the array of shape {list(source.shape)}; if several arrays were "
            "saved into it, give each a file of its own"
        )
    return source


def npz_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, key: str | None) -> ByteSource:
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{choose_key(npz_keys(path), key)}.npy")
        with (
            naming(f"the array {member.filename.removesuffix('.npy')}"),
            archive.open(member) as stream,
        ):
            source = _describe(path, stream)
    source.check_size(member.file_size)
    if member.compress_type != zipfile.ZIP_STORED:
        return CompressedSource(**vars(source), member=member.filename)
    stored = StoredMember.of(path, member)
    if source.offset + source.shape[0] * source.row_bytes < stored.size:
        stored.verify()  # a damaged shape may have no rows, and so lead to no read
    return replace(source, offset=stored.offset + source.offset, members=[stored])


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    if dtype.kind not in "biufc" or dtype.char in "gG":
        kind = "Python objects, which are never unpickled" if dtype.hasobject else f"dtype {dtype}"
        raise InvalidTypeError(f"it holds {kind}; save plain numbers instead")
    return torch.from_numpy(np.empty(0, f"{dtype.kind}{dtype.itemsize}")).dtype


def _describe(path: Path, stream: IO[bytes]) -> ByteSource:
    # Version 3 differs from 2 only in the names of structured dtypes, which are refused.
    major, _ = np.lib.format.read_magic(stream)
    read_header = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, fortran_order, dtype = read_header(stream)
    element = torch_dtype(dtype)
    if not shape or min(shape) < 0:
        raise InvalidValueError(f"it holds an array of shape {shape}, which has no rows")
    return ByteSource(path, element, shape, stream.tell(), fortran_order, not dtype.isnative)
