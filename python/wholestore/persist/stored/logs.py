"""Reading an array that was saved from a `Disk`: a base, and runs with the written rows."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from wholestore.bindings.pager import CHECKSUM_BYTES, are_intact, read_run_ids
from wholestore.checks import seed_bits, whole_number
from wholestore.device.host import CPU, as_bytes, copy_into, host_empty, typed
from wholestore.errors import InvalidValueError
from wholestore.formats.source import naming
from wholestore.table.codecs import Codec
from wholestore.table.shards.disk_files import DiskFiles, Extent
from wholestore.table.shards.file_rows import FileRows
from wholestore.table.shards.paged.base import Base, sample_checksum
from wholestore.table.table import RowBlock

_READ_BYTES = 8 * 2**20
_DAMAGED = "it is damaged: a checksum does not match"


class _Run(NamedTuple):
    path: Path
    records: int
    record_bytes: int
    offset: int  # of the array's row in a record
    live: Mapping[str, Any]


class _Index(NamedTuple):
    """Of the runs whose records are alike."""

    runs: list[_Run]
    files: DiskFiles
    ids: torch.Tensor  # ascending
    records: torch.Tensor  # of those, counted through all the runs


class SavedLog:
    """`keys` has the id of each of the array's rows, unless that is its number."""

    def __init__(
        self,
        folder: Path,
        files: Mapping[str, Any],
        entry: Mapping[str, Any],
        codec: Codec,
        keys: Callable[[], DiskFiles] | None,
    ) -> None:
        self._folder, self._files, self._open_keys = folder, files, keys
        self._row, self.codec, self.rows = codec.stored, codec, entry["shape"][0]
        self.base, self._bits = _base_of(entry["log"]["base"], folder), dict[str, bytes]()
        self._runs = [
            _Run(
                folder / run["file"],
                its["records"],
                its["record_bytes"],
                run["offset"],
                run["live"],
            )
            for run in entry["log"]["runs"]
            for its in [files[run["file"]]]
        ]

    def written(
        self, wanted: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Ids and rows, on the host and in no order, of the ids that are `wanted`."""
        for run in self._runs:
            ids, records = self._live_records(run)
            chosen, step = wanted(ids), _READ_BYTES // run.record_bytes + 1
            if not chosen.any():
                continue
            files = DiskFiles([Extent(run.path, 0, run.records)], run.record_bytes)
            for some, places in zip(
                ids[chosen].split(step), records[chosen].split(step), strict=True
            ):
                yield some, self._rows_in([run], files, some, places)

    def open(self) -> "SavedLog":
        """It then outlasts the checkpoint's files, and keeps 16 bytes for each written row."""
        _ = self._indexes, self._keys
        return self

    def unwritten(self, ids: range | torch.Tensor) -> Iterator[RowBlock]:
        """The base's rows, on the host, whether or not they were written later."""
        row, step = self._row, _READ_BYTES // (self._row.size + 8) + 1
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            given = (
                torch.arange(some.start, some.stop, device=CPU)
                if isinstance(some, range)
                else some.cpu()
            )
            self.base.read(given, rows := host_empty((len(some), *row.shape), row.dtype))
            yield RowBlock(some, rows)

    def read_span(self, first: int, target: torch.Tensor) -> None:
        """The stored rows from `first` on, to any device."""
        for start in range(0, len(target), step := _READ_BYTES // (self._row.size + 8) + 1):
            part = target[start : start + step]
            places = torch.arange(len(part), device=CPU) + (first + start)
            self.read(places, rows := host_empty(part.shape, part.dtype))
            copy_into(part, rows)

    def read(self, places: torch.Tensor, out: torch.Tensor) -> None:
        """As `FileRows.read`."""
        ids, is_written = places, torch.zeros(len(places), dtype=torch.bool, device=CPU)
        if out.numel() == 0:
            return
        if self._keys is not None:
            self._keys.read(places, ids := torch.empty_like(places))
        raw = as_bytes(out).view(len(ids), -1)
        for runs, files, known, records in self._indexes:
            found = torch.searchsorted(known, ids).clamp_(max=len(known) - 1)
            (here,) = (known[found] == ids).nonzero(as_tuple=True)
            wanted, order = records[found[here]].sort()
            step = _READ_BYTES // runs[0].record_bytes + 1
            for some, its in zip(here[order].split(step), wanted.split(step), strict=True):
                rows = self._rows_in(runs, files, ids[some], its)
                raw[some] = as_bytes(rows).view(len(some), self._row.size)
            is_written[here] = True
        (rest,) = (~is_written).nonzero(as_tuple=True)
        self.base.read(ids[rest], rows := host_empty((len(rest), *self._row.shape), out.dtype))
        raw[rest] = as_bytes(rows).view(len(rest), self._row.size)

    @functools.cached_property
    def _keys(self) -> DiskFiles | None:
        return None if self._open_keys is None else self._open_keys()

    @functools.cached_property
    def _indexes(self) -> list[_Index]:
        alike: defaultdict[tuple[int, int], list[_Run]] = defaultdict(list)
        for run in self._runs:
            alike[run.record_bytes, run.offset].append(run)
        indexes = []
        for (record_bytes, _), runs in alike.items():
            ids, records, first = [], [], 0
            for run in runs:
                its_ids, its_records = self._live_records(run)
                ids.append(its_ids)
                records.append(its_records + first)
                first += run.records
            known, order = torch.cat(ids).sort()
            files = DiskFiles([Extent(run.path, 0, run.records) for run in runs], record_bytes)
            indexes.append(_Index(runs, files, known, torch.cat(records)[order]))
        return [index for index in indexes if len(index.ids)]

    def _live_records(self, run: _Run) -> tuple[torch.Tensor, torch.Tensor]:
        """Their ids, and their numbers in the run."""
        if (file := run.live["file"]) not in self._bits:
            with naming(self._folder / file):
                bits = (self._folder / file).read_bytes()
                if zlib.crc32(bits) != self._files[file]["crc32"]:
                    raise InvalidValueError(_DAMAGED)
            self._bits[file] = bits
        own = np.frombuffer(self._bits[file], np.uint8, -(-run.records // 8), run.live["offset"])
        (records,) = np.unpackbits(own, count=run.records, bitorder="little").nonzero()
        ids = read_run_ids(run.path, run.records, run.record_bytes)[records]
        return torch.from_numpy(ids), torch.from_numpy(records)

    def _rows_in(
        self, runs: list[_Run], files: DiskFiles, ids: torch.Tensor, records: torch.Tensor
    ) -> torch.Tensor:
        row, (_, _, record_bytes, offset, _) = self._row, runs[0]
        files.read(records, whole := host_empty((len(ids), record_bytes), torch.uint8))
        if not are_intact(whole, ids):
            bad = next(i for i in range(len(ids)) if not are_intact(whole[i:], ids[i : i + 1]))
            ends = np.cumsum([run.records for run in runs])
            raise InvalidValueError(f"{runs[(ends <= int(records[bad])).sum()].path}: {_DAMAGED}")
        raw = host_empty((len(ids), row.size), torch.uint8)
        raw.copy_(whole[:, offset : offset + row.size])
        return typed(raw, (len(ids), *row.shape), row.dtype)


def _base_of(described: Mapping[str, Any], folder: Path) -> Base:
    files = described.get("files")
    return Base(
        described["value"],
        described.get("seed"),
        described.get("deviation", 1.0),
        None if files is None else FileRows.from_description(files, folder),
        described["end"],
    )


def files_of_log(log: Mapping[str, Any]) -> set[str]:
    of_runs = {piece["file"] for run in log["runs"] for piece in (run, run["live"])}
    return of_runs | set(log["base"].get("files", {}).get("files", ()))


def is_intact(path: Path, entry: Mapping[str, Any]) -> bool:
    """For a file that a save has shared, and so has never read whole."""
    with path.open("rb", buffering=0) as file:
        if "records" not in entry:
            return bool(sample_checksum(file.fileno()) == entry["sample_crc32"])
        size = entry["record_bytes"]
        ids = torch.from_numpy(read_run_ids(path, entry["records"], size))
        for some in ids.split(_READ_BYTES // size + 1):
            records = host_empty((len(some), size), torch.uint8)
            read = file.readinto(records.numpy().data)
            if read != records.nbytes or not are_intact(records, some):
                return False
    return True


def fits_its_files(entry: Mapping[str, Any], row_bytes: int, files: Mapping[str, Any]) -> bool:
    """Whether an entry with a log is well formed. It may also raise."""
    base, fits = entry["log"]["base"], not entry["parts"]
    fits &= all(isinstance(base.get(number, 1), int | float) for number in ("value", "deviation"))
    seed_bits(base.get("seed", 0))
    end = entry["shape"][0] if base["end"] is None else whole_number("a base's end", base["end"])
    if (rows := base.get("files")) is not None:
        fits &= rows["row_shape"] == entry["shape"][1:] and "keyed" not in entry
        for part in filter(lambda part: part["extents"], (rows, rows.get("scales", rows))):
            counts = [whole_number("a count of rows", count) for _, _, count, _ in part["extents"]]
            fits &= sum(counts) >= min(end, entry["shape"][0])
    for run in entry["log"]["runs"]:
        file, live = files[run["file"]], run["live"]
        records = whole_number("a count of records", file["records"], 1)
        size = whole_number("a record's size", file["record_bytes"])
        fits &= file["bytes"] == records * (size + 8) + CHECKSUM_BYTES
        fits &= whole_number("a row's offset", run["offset"]) + row_bytes + CHECKSUM_BYTES <= size
        first = whole_number("an offset of live bits", live["offset"])
        fits &= first + -(-records // 8) <= files[live["file"]]["bytes"]
    return fits and files_of_log(entry["log"]) <= files.keys()
