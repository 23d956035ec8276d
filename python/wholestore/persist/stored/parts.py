"""An array in safetensors files: parts with consecutive rows, and changes that replace some."""

from typing import Any

import numpy as np
import torch

from wholestore.checks import whole_number
from wholestore.device.host import CPU
from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidValueError
from wholestore.formats.source import ByteSource, naming, read_whole
from wholestore.memory.rows import Rows
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.data_files import check_crc32, portable, with_rows
from wholestore.persist.stored.ids import OwnIds
from wholestore.persist.stored.well_formed import require
from wholestore.table.shards.disk_files import Checksums, Extent
from wholestore.table.shards.file_rows import FileRows
from wholestore.table.table import Table


class ArrayInParts(SavedArray):
    """A piece is a part, or a change, which has `ids`."""

    @property
    def _pieces(self) -> list[Any]:
        """In the order in which they are applied."""
        return [*self.entry["parts"], *self.entry.get("changes", ())]

    def files(self) -> set[str]:
        return {piece["file"] for piece in self._pieces}

    def tensors(self) -> set[tuple[str, str]]:
        return {
            (p["file"], key) for p in self._pieces for key in (p["key"], p.get("ids", p["key"]))
        }

    def check_rows(self, size: int) -> None:
        """A row that lay in no part would be read as whatever the memory held."""
        parts, changes, rows = self.entry["parts"], self.entry.get("changes", []), self.count
        require(type(parts) is type(changes) is list, f"the parts of {self} are no list")
        for piece in self._pieces:
            start, end = (whole_number(f"a row of {self}", row, 0, rows) for row in piece["rows"])
            origin = whole_number(f"an origin of {self}", piece.get("origin", start), -(2**48))
            listed = piece["file"] in self.data.entries
            require(listed, f"{self} lies in a file that it does not list")
            require(origin <= start < end, f"a part of {self} has the rows {start} to {end}")
        for change in changes:
            whole_number(f"a count of {self}", change["count"], 1)
            require({"ids", "origin"} <= change.keys(), f"a change of {self} has no ids")
        require(not any("ids" in part for part in parts), f"a part of {self} has ids")
        spans = sorted(part["rows"] for part in parts)
        joined = [0, *(end for _, end in spans)] == [*(start for start, _ in spans), rows]
        require(joined or not (size or spans), f"the parts of {self} do not hold each row once")
        held = sum(map(self.data.size, {part["file"] for part in parts}))
        require(size <= held, f"{self} is larger than its files")

    def read_stored(self, first: int, target: torch.Tensor) -> None:
        stored = portable(with_rows(target))
        for piece in self._pieces:
            start, end = piece["rows"]
            low, high = max(start, first), min(end, first + len(stored))
            if low < high:
                with naming(self.folder / piece["file"]):
                    source, rows = self._source(piece, stored), stored[low - first : high - first]
                    if "ids" in piece:
                        _apply(source, *self._changed_ids(piece, low, high), rows)
                    else:
                        source.read(low - piece.get("origin", start), rows, lambda _: None)

    def fill(self, table: Table, own: OwnIds) -> None:
        """Straight into the table's memory, if the rows lie there as they do here."""
        if self.codec == table.codec and (place := own.place_in(table)) is not None:
            return self.read_stored(*place)
        for block in self.blocks(table, own):
            table.put(block)

    def open(self) -> FileRows:
        return FileRows(self.codec, *self.extents())

    def extents(self) -> tuple[list[Extent], list[torch.Tensor]]:
        """Where its parts lie, in their order, and then its changes, with the ids of each."""
        row, extents, ids = self.codec.stored, [], []
        like = portable(torch.empty((0, *row.shape), dtype=row.dtype, device=CPU))
        parts = sorted(self.entry["parts"], key=lambda part: part["rows"])
        for piece in (*parts, *self.entry.get("changes", ())):
            start, end = piece["rows"]
            with naming(self.folder / piece["file"]):
                source = self._source(piece, like)
                skipped, count = start - piece.get("origin", start), end - start
                if "ids" in piece:
                    skipped, changed = self._changed_ids(piece, start, end)
                    count = len(changed)
                    ids.append(changed + start)
            sums = self.data.entries[piece["file"]].get("checksums")
            checksums = None if sums is None else Checksums(sums["offset"], sums["crc32"])
            extents.append(
                Extent(source.path, source.offset + skipped * row.size, count, checksums)
            )
        return extents, ids

    def _source(self, piece: dict[str, Any], like: torch.Tensor) -> ByteSource:
        start, end = piece["rows"]
        rows = piece.get("count", end - start)
        if "origin" in piece and "ids" not in piece:  # not all of the tensor's rows are used
            _, found = self.data.locate(piece["file"], piece["key"])
            rows = max(end - piece["origin"], found["shape"][0])
        return self.data.source(piece, rows, like)

    def _changed_ids(self, change: dict[str, Any], low: int, high: int) -> tuple[int, torch.Tensor]:
        """How many of its rows come before `low`, and the ids up to `high`, counted from `low`."""
        offset, found = self.data.locate(change["file"], change["ids"])
        dtype = {"I32": np.int32, "I64": np.int64}[found["dtype"]]
        ids = np.fromfile(self.folder / change["file"], dtype, change["count"], offset=offset)
        check_crc32(ids.data, change.get("ids_crc32"))
        places = ids.astype(np.int64) + (change["origin"] - low)
        if len(places) != change["count"] or (places[1:] <= places[:-1]).any():
            raise InvalidValueError(f"its {change['ids']} is not what the manifest describes")
        begin, stop = places.searchsorted([0, high - low]).tolist()
        return begin, torch.from_numpy(places[begin:stop])


def _apply(source: ByteSource, skipped: int, ids: torch.Tensor, target: torch.Tensor) -> None:
    rows = read_whole(source, skipped, skipped + len(ids))
    if target.is_cpu:
        Rows.of(cpu_runtime(), target).scatter(ids, rows, assume_unique=True)
    else:
        target.index_copy_(0, ids.to(target.device), rows.to(target.device))
