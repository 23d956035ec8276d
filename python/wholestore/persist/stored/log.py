"""An array that was saved from a `Disk`: a base, and runs of records with the written rows."""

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
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.data_files import DAMAGED, READ_BYTES, require_match
from wholestore.persist.stored.ids import OwnIds
from wholestore.persist.stored.well_formed import checked_size, require
from wholestore.table.codecs import Codec
from wholestore.table.shards.disk_files import DiskFiles, Extent
from wholestore.table.shards.file_rows import FileRows, RowsOnDisk
from wholestore.table.shards.paged.base import Base
from wholestore.table.table import RowBlock, Table


class _Run(NamedTuple):
    path: Path
    records: int
    record_bytes: int
    offset: int  # of the array's row in a record
    live: Mapping[str, Any]


class _RunIndex(NamedTuple):
    """Of the runs whose records are alike."""

    runs: list[_Run]
    files: DiskFiles
    ids: torch.Tensor  # ascending
    records: torch.Tensor  # of those, counted through all the runs


class _OpenLog:
    """As `RowsOnDisk`."""

    def __init__(self, array: "ArrayInLog") -> None:
        self.codec: Codec = array.codec
        self.rows, self.read = array.count, array.read_places


class ArrayInLog(SavedArray):
    def files(self) -> set[str]:
        log = self.entry["log"]
        of_runs = {piece["file"] for run in log["runs"] for piece in (run, run["live"])}
        return of_runs | set(log["base"].get("files", {}).get("files", ()))

    def check_rows(self, size: int) -> None:
        entry, files = self.entry, self.data.entries
        row_bytes = checked_size(self.name, entry["dtype"], entry["shape"][1:])
        base, fits = entry["log"]["base"], not entry["parts"] and not entry.get("changes")
        fits &= all(isinstance(base.get(name, 1), int | float) for name in ("value", "deviation"))
        seed_bits(base.get("seed", 0))
        end = self.count if base["end"] is None else whole_number("a base's end", base["end"])
        if (rows := base.get("files")) is not None:
            fits &= rows["row_shape"] == entry["shape"][1:] and not self.ids.keyed
            for part in filter(lambda part: part["extents"], (rows, rows.get("scales", rows))):
                counts = [whole_number("a count of rows", n) for _, _, n, _ in part["extents"]]
                fits &= sum(counts) >= min(end, self.count)
        for run in entry["log"]["runs"]:
            file, live = files[run["file"]], run["live"]
            records = whole_number("a count of records", file["records"], 1)
            record = whole_number("a record's size", file["record_bytes"])
            offset = whole_number("a row's offset", run["offset"])
            first = whole_number("an offset of live bits", live["offset"])
            fits &= file["bytes"] == records * (record + 8) + CHECKSUM_BYTES
            fits &= offset + row_bytes + CHECKSUM_BYTES <= record
            fits &= first + -(-records // 8) <= files[live["file"]]["bytes"]
        require(fits and self.files() <= files.keys(), f"{self} does not fit its files")

    def read_stored(self, first: int, target: torch.Tensor) -> None:
        for start in range(0, len(target), self._step):
            part = target[start : start + self._step]
            places = torch.arange(len(part), device=CPU) + (first + start)
            self.read_places(places, rows := host_empty(part.shape, part.dtype))
            copy_into(part, rows)

    def fill(self, table: Table, own: OwnIds) -> None:
        """With the base, which the shards take over if they can, and then the written rows."""
        shards = table.shards
        if not (
            self.codec.stored == shards.row and own.covers(table) and shards.take_over(self._base)
        ):
            self.put(table, self._unwritten(own.ids))
        self.put(table, self._written(table, own))

    def open(self) -> RowsOnDisk:
        """It keeps 16 bytes for each written row."""
        _ = self._base, self._indexes, self._ids_at  # which open the files
        return _OpenLog(self)

    def read_places(self, places: torch.Tensor, out: torch.Tensor) -> None:
        """As `FileRows.read`."""
        if out.numel() == 0:
            return
        ids, row = self._ids_at(places), self.codec.stored
        raw = as_bytes(out).view(len(ids), -1)
        is_written = torch.zeros(len(places), dtype=torch.bool, device=CPU)
        for runs, files, known, records in self._indexes:
            found = torch.searchsorted(known, ids).clamp_(max=len(known) - 1)
            (here,) = (known[found] == ids).nonzero(as_tuple=True)
            wanted, order = records[found[here]].sort()
            step = READ_BYTES // runs[0].record_bytes + 1
            for some, its in zip(here[order].split(step), wanted.split(step), strict=True):
                rows = self._rows_in(runs, files, ids[some], its)
                raw[some] = as_bytes(rows).view(len(some), row.size)
            is_written[here] = True
        (rest,) = (~is_written).nonzero(as_tuple=True)
        self._base.read(ids[rest], rows := host_empty((len(rest), *row.shape), out.dtype))
        raw[rest] = as_bytes(rows).view(len(rest), row.size)

    def _unwritten(self, ids: range | torch.Tensor) -> Iterator[RowBlock]:
        """The base's rows, whether or not they were written later."""
        row = self.codec.stored
        for start in range(0, len(ids), self._step):
            some = ids[start : start + self._step]
            given = (
                torch.arange(some.start, some.stop, device=CPU)
                if isinstance(some, range)
                else some.cpu()
            )
            self._base.read(given, rows := host_empty((len(some), *row.shape), row.dtype))
            yield RowBlock(some, rows)

    def _written(self, table: Table, own: OwnIds) -> Iterator[RowBlock]:
        for run in self._runs:
            ids, records = self._live_records(run)
            chosen, step = own.includes(table, ids), READ_BYTES // run.record_bytes + 1
            if not chosen.any():
                continue
            files = DiskFiles([Extent(run.path, 0, run.records)], run.record_bytes)
            for some, places in zip(
                ids[chosen].split(step), records[chosen].split(step), strict=True
            ):
                rows = self._rows_in([run], files, some, places)
                yield RowBlock(table.runtime.upload(some), rows)

    @property
    def _step(self) -> int:
        return READ_BYTES // (self.codec.stored.size + 8) + 1

    @functools.cached_property
    def _base(self) -> Base:
        base = self.entry["log"]["base"]
        files = FileRows.from_description(base["files"], self.folder) if "files" in base else None
        return Base(base["value"], base.get("seed"), base.get("deviation", 1.0), files, base["end"])

    @functools.cached_property
    def _runs(self) -> list[_Run]:
        runs = []
        for run in self.entry["log"]["runs"]:
            file = self.data.entries[run["file"]]
            sizes = file["records"], file["record_bytes"], run["offset"]
            runs.append(_Run(self.folder / run["file"], *sizes, run["live"]))
        return runs

    @functools.cached_property
    def _bits(self) -> dict[str, bytes]:
        """The files of live bits that have been read."""
        return {}

    @functools.cached_property
    def _ids_at(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.ids.open()

    @functools.cached_property
    def _indexes(self) -> list[_RunIndex]:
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
            indexes.append(_RunIndex(runs, files, known, torch.cat(records)[order]))
        return [index for index in indexes if len(index.ids)]

    def _live_records(self, run: _Run) -> tuple[torch.Tensor, torch.Tensor]:
        """Their ids, and their numbers in the run."""
        if (file := run.live["file"]) not in self._bits:
            with naming(self.folder / file):
                bits = (self.folder / file).read_bytes()
                require_match(zlib.crc32(bits) == self.data.entries[file]["crc32"])
            self._bits[file] = bits
        own = np.frombuffer(self._bits[file], np.uint8, -(-run.records // 8), run.live["offset"])
        (records,) = np.unpackbits(own, count=run.records, bitorder="little").nonzero()
        ids = read_run_ids(run.path, run.records, run.record_bytes)[records]
        return torch.from_numpy(ids), torch.from_numpy(records)

    def _rows_in(
        self, runs: list[_Run], files: DiskFiles, ids: torch.Tensor, records: torch.Tensor
    ) -> torch.Tensor:
        row, (_, _, record_bytes, offset, _) = self.codec.stored, runs[0]
        files.read(records, whole := host_empty((len(ids), record_bytes), torch.uint8))
        if not are_intact(whole, ids):
            bad = next(i for i in range(len(ids)) if not are_intact(whole[i:], ids[i : i + 1]))
            ends = np.cumsum([run.records for run in runs])
            raise InvalidValueError(f"{runs[(ends <= int(records[bad])).sum()].path}: {DAMAGED}")
        raw = host_empty((len(ids), row.size), torch.uint8)
        raw.copy_(whole[:, offset : offset + row.size])
        return typed(raw, (len(ids), *row.shape), row.dtype)
