"""What a row is until it is written, which takes no disk."""

import functools
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch

from wholestore.bindings.rows import fill_normal
from wholestore.device.host import as_bytes, host_empty
from wholestore.device.select import cpu_runtime
from wholestore.memory.row_format import BYTES, element_of
from wholestore.memory.rows import Rows
from wholestore.table.shards.file_rows import FileRows

_SAMPLED_BLOCKS, _BLOCK_BYTES = 16, 4096


class BaseFile:
    """One that the base's `files` keep open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.version = self._current_version()

    @functools.cached_property
    def sample(self) -> int:
        with open(f"/proc/self/fd/{self.descriptor}", "rb") as file:  # without O_DIRECT
            return sample_checksum(file.fileno())

    def is_unchanged(self) -> bool:
        return self._current_version() == self.version

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def sample_checksum(descriptor: int) -> int:
    """Of blocks that are spread evenly from a file's first to its last."""
    last, checksum = max(0, os.fstat(descriptor).st_size - _BLOCK_BYTES), 0
    for block in range(_SAMPLED_BLOCKS):
        offset = last * block // (_SAMPLED_BLOCKS - 1)
        checksum = zlib.crc32(os.pread(descriptor, _BLOCK_BYTES, offset), checksum)
    return checksum


@dataclass(frozen=True)
class Base:
    """Normal rows if it has a `seed`, those of its `files` if it has any, and else `value`."""

    value: float = 0.0
    seed: int | None = None
    deviation: float = 1.0
    files: FileRows | None = None
    end: int | None = None  # rows from here on are full of `value` too, since the table has grown
    open_files: dict[Path, BaseFile] = field(init=False, default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for path, descriptor in self.files.descriptors.items() if self.files else ():
            self.open_files[path] = BaseFile(descriptor)

    @property
    def is_constant(self) -> bool:
        return self.seed is None and self.files is None

    def read(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        """For distinct int64 ids, ascending unless they are keys. On the host, on any thread."""
        count = len(ids) if self.end is None else int((ids < self.end).sum())
        count *= not self.is_constant
        if out.numel() == 0:
            return
        if count < len(ids):
            out[count:].fill_(self.value) if self.value else as_bytes(out[count:]).zero_()
        if count and self.files is not None:
            self.files.read_numbers(ids[:count], out[:count])
        elif count and self.seed is not None:
            narrow = element_of(out.dtype) == BYTES
            floats = host_empty(out[:count].shape, torch.float32) if narrow else out[:count]
            view = Rows.of(cpu_runtime(), floats).view
            view.row_ids = ids
            fill_normal(cpu_runtime().backend, view, self.seed, 0, self.deviation)
            if narrow:
                out[:count].copy_(floats)
