"""A table's rows in files that are never written: as they are stored, or FP8 with scales apart."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch

from wholestore.device.host import CPU, copy_into, host_empty
from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidValueError
from wholestore.memory.row_format import RowFormat, check_dtype
from wholestore.table.codecs import Codec, Plain, codec_or_plain
from wholestore.table.shards.disk_files import Checksums, DiskFiles, Extent


class Scales(NamedTuple):
    """Of e4m3 rows, one for each equal block of columns. It has `shared` or `extents`."""

    row: RowFormat  # the scales of one row
    shared: Sequence[Sequence[float]] = ()  # for each extent of codes, those of all its rows
    extents: Sequence[Extent] = ()  # with a row for each row of codes


class RowsOnDisk(Protocol):
    """What a read-only table on disk needs."""

    codec: Codec
    rows: int

    def read(self, ids: torch.Tensor, out: torch.Tensor, /) -> None: ...


class FileRows:
    """The extents' rows, one extent after another. Any thread may read.

    With `scales`, the extents hold only codes, and a read puts each scale behind its codes. That
    is how our own FP8 rows lie, so that kernels, caches and checkpoints know no other form.
    """

    def __init__(
        self,
        codec: Codec,
        extents: Sequence[Extent],
        replaced: Sequence[torch.Tensor] = (),
        scales: Scales | None = None,
    ) -> None:
        """`replaced` is as for `DiskFiles`."""
        self.codec, self._extents, self._scales = codec, extents, scales
        size = codec.stored.size if scales is None else math.prod(codec.decoded.shape)
        self._files = DiskFiles(extents, size, replaced)
        self.rows = self._files.rows
        self._ends = torch.tensor([*itertools.accumulate(e.rows for e in extents)], device=CPU)
        if scales is not None:
            self._shared = torch.tensor(scales.shared, dtype=torch.float32, device=CPU)
            self._scale_files = DiskFiles(scales.extents, scales.row.size)

    @classmethod
    def plain(cls, row: RowFormat, extents: Sequence[Extent]) -> Self:
        return cls(Plain(row), extents)

    @property
    def paths(self) -> list[Path]:
        extents = [*self._extents, *(self._scales.extents if self._scales else ())]
        return list(dict.fromkeys(extent.path for extent in extents))

    @property
    def descriptors(self) -> dict[Path, int]:
        """Of the open files, which outlast their names. They close when this is dropped."""
        return self._files.descriptors | (self._scale_files.descriptors if self._scales else {})

    def read(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        """The stored rows of ascending, distinct int64 ids in range. Both are on the host."""
        if self._scales is None:
            self._files.read(ids, out)
            return
        (blocks,), width = self._scales.row.shape, math.prod(self.codec.decoded.shape)
        codes = host_empty((len(ids), blocks, width // blocks), torch.uint8)
        self._files.read(ids, codes)
        scales = self._read_scales(self._scales, ids)
        joined = out.view(len(ids), blocks, self.codec.stored.size // blocks)
        torch.cat([codes, scales.view(len(ids), blocks, 1).view(torch.uint8)], 2, out=joined)
        # The kernels would decode e4m3's NaN as a number.
        is_nan = codes.bitwise_or_(0x80).flatten(1).amax(1) == 0xFF
        for row in ids[is_nan | ~scales.isfinite().all(1)][:1].tolist():
            path = self._extents[int((self._ends <= row).sum())].path
            raise InvalidValueError(f"{path}: row {row} or its scale holds NaN or an infinity")

    def read_numbers(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        """`read`, decoded and cast to the dtype of `out`."""
        row = self.codec.stored
        if out.dtype == row.dtype == self.codec.decoded.dtype:
            return self.read(ids, out)
        self.read(ids, stored := host_empty((len(ids), *row.shape), row.dtype))
        copy_into(out, self.codec.numbers(cpu_runtime(), stored))

    def _read_scales(self, scales: Scales, ids: torch.Tensor) -> torch.Tensor:
        if scales.shared:
            return self._shared[torch.searchsorted(self._ends, ids, right=True)]
        stored = host_empty((len(ids), *scales.row.shape), scales.row.dtype)
        self._scale_files.read(ids, stored)
        return stored.float()

    def describe(self, name_of: Callable[[Path], str]) -> dict[str, Any]:
        """As JSON, for rows of which none is replaced. Only "files" holds names of files."""
        numbers = {path: number for number, path in enumerate(self.paths)}

        def listed(row: RowFormat, extents: Sequence[Extent]) -> dict[str, Any]:
            return {
                "dtype": str(row.dtype).removeprefix("torch."),
                "row_shape": list(row.shape),
                "extents": [
                    [numbers[path], offset, rows, checksums and list(checksums)]
                    for path, offset, rows, checksums in extents
                ],
            }

        described = listed(self.codec.decoded, self._extents)
        described |= {"codec": self.codec.name, "files": [name_of(path) for path in numbers]}
        if (scales := self._scales) is not None:
            shared = [list(each) for each in scales.shared]
            described["scales"] = {**listed(scales.row, scales.extents), "shared": shared}
        return described

    @classmethod
    def from_description(cls, described: dict[str, Any], folder: Path) -> Self:
        def located(entry: dict[str, Any]) -> tuple[RowFormat, list[Extent]]:
            dtype = check_dtype(vars(torch).get(entry["dtype"]))
            return RowFormat(dtype, tuple(entry["row_shape"])), [
                Extent(folder / described["files"][file], offset, rows, sums and Checksums(*sums))
                for file, offset, rows, sums in entry["extents"]
            ]

        (row, extents), scales = located(described), None
        if (entry := described.get("scales")) is not None:
            scale_row, scale_extents = located(entry)
            scales = Scales(scale_row, entry["shared"], scale_extents)
        return cls(codec_or_plain(described["codec"], row), extents, (), scales)
