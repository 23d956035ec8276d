"""What one rank writes of an array that it has compared with the last save."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.persist.stored.array import EVENTS, HistoryStep, SavedArray
from wholestore.persist.writing.compaction import Reuse
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.persist.writing.part_writer import PartWriter
from wholestore.persist.writing.row_hashes import (
    HASH_BYTES,
    NONE,
    HashChanges,
    Int64s,
    hashes_on_host,
)


@dataclass
class ArrayDiff:
    """Places count from the rank's first row, and ascend."""

    old: SavedArray
    first: int  # where the rank's rows began in `old`
    hashes: HashChanges
    written: Int64s  # places among those that were kept
    moved: Int64s = field(default_factory=NONE.copy)  # those to which a key has taken its row
    keys: Int64s | None = None  # of all places
    removed: Int64s = field(default_factory=NONE.copy)
    used: tuple[Int64s, Int64s] = NONE, NONE  # keys, and their new usage
    has_step: bool = False  # whether it is to be added to the table's history
    reused: bool = False  # or else the array is written whole

    def go_by(self, keys: HashChanges, uses: HashChanges | None) -> None:
        """For a keyed table, whose rows move."""
        rows, arrived = self.hashes, np.concatenate([keys.places, keys.appended])
        left = keys.before(keys.places)
        _, here, there = np.intersect1d(keys.now[keys.places], left, True, return_indices=True)
        here = keys.places[here]
        self.moved = np.sort(here[rows.now[here] == rows.before(keys.places)[there]])
        self.written = np.setdiff1d(_union(rows.places, keys.places), self.moved, True)
        self.keys, self.removed = keys.now, np.setdiff1d(left, keys.now[arrived], True)
        if uses is not None:
            places = _union(uses.places, arrived)
            self.used = keys.now[places], uses.now[places]

    @property
    def fresh(self) -> int:
        """How many of the rank's rows the old files lack."""
        return len(self.written) + len(self.moved) + len(self.hashes.now) - self.hashes.kept

    def reuse(self, own: OwnRows) -> Reuse:
        entry, first, kept = self.old.entry, self.first, self.hashes.kept
        parts, changes = (
            _shifted(entry.get(key, ()), first, first + kept, own.first - first)
            for key in ("parts", "changes")
        )
        return Reuse(parts, changes, kept, len(self.written) + len(self.moved))

    def write(self, writer: PartWriter, own: OwnRows, rank: int) -> HistoryStep:
        """Returns this rank's part of the step."""
        name, step = self.old.name, {event: list[Any]() for event in EVENTS}

        def note(event: str, ids: Int64s, values: Any = None) -> None:
            stored = writer.add_tensor(f"{name}.{event}", torch.from_numpy(ids))
            piece = {"count": len(ids), "rank": rank, "ids": stored}
            step[event].append(piece | ({"values": values} if values else {}))

        if self.reused:
            reuse = self.reuse(own)
            writer.reuse(name, reuse.parts, reuse.changes)
            writer.add(name, own, reuse.rows)
            writer.add_changes(name, own, torch.from_numpy(self.written))
            new = writer.changes[name][len(reuse.changes) :]
            new += writer.parts[name][len(reuse.parts) :]
            writer.add_changes(name, own, torch.from_numpy(self.moved))
        else:
            writer.add(name, own)
            new = []
        if not self.has_step:
            return step
        places = np.concatenate([self.written, self.hashes.appended])
        counts = [piece.get("count", piece["rows"][1] - piece["rows"][0]) for piece in new]
        rows = [{"file": piece["file"], "key": piece["key"]} for piece in new]
        if self.keys is None:  # a change's own ids serve
            ids = places + own.first
            for piece, count, values in zip(new, counts, rows, strict=True):
                listed = {"count": count, "ids": values | {"key": piece["ids"]}, "values": values}
                step["written"].append(listed | {k: piece[k] for k in ("origin", "rows")})
        else:
            ids = self.keys[places]
            by_piece = np.split(ids, np.cumsum(counts, dtype=int))[:-1]
            for some, values in zip(by_piece, rows, strict=True):
                note("written", some, values)
        for some in writer.split(ids[sum(counts) :]):  # whose rows lie among all the others
            note("written", some)
        for keys in writer.split(self.removed):
            note("removed", keys)
        for keys, uses in zip(*map(writer.split, self.used), strict=True):
            note("used", keys, writer.add_tensor(f"{name}.uses", torch.from_numpy(uses)))
        return step

    def bytes_to_capture(self, own: OwnRows) -> int:
        if own.fetch is not None or own.row_bytes == HASH_BYTES:
            return 0
        return (own.count if self._is_mostly_new else self.fresh) * own.row_bytes

    def captured(self, own: OwnRows) -> OwnRows:
        """For a background save. Rows that have not changed come from the old files, if at all."""
        if own.fetch is None and own.row_bytes == HASH_BYTES and own.count:
            rows = torch.from_numpy(self.hashes.now).view(own.tensor.dtype)
            return replace(own, tensor=rows.view(own.tensor.shape))
        if own.fetch is not None or self._is_mostly_new:
            return own.captured()
        groups = map(torch.from_numpy, (self.written, self.moved, self.hashes.appended))
        copies = [(places, own.take(places)) for places in groups if len(places)]
        none = host_empty((0, *own.tensor.shape[1:]), own.tensor.dtype)
        return replace(own, tensor=none, fetch=lambda places: self._fetch(copies, none, places))

    @property
    def _is_mostly_new(self) -> bool:
        return not self.reused and 2 * self.fresh > len(self.hashes.now)

    def _fetch(
        self,
        copies: list[tuple[torch.Tensor, torch.Tensor]],
        like: torch.Tensor,
        wanted: torch.Tensor,
    ) -> torch.Tensor:
        """`wanted` is a run of one of the copies, or of all the rank's rows."""
        start, stop = int(wanted[0]), int(wanted[-1]) + 1
        runs = [
            (places, rows, places.numpy().searchsorted([start, stop])) for places, rows in copies
        ]
        for places, rows, (low, high) in runs:
            if places[low:high].equal(wanted):
                return rows[low:high]
        whole = host_empty((stop - start, *like.shape[1:]), like.dtype)
        kept = whole[: max(0, self.hashes.kept - start)]
        self.old.read_stored(self.first + start, kept)
        raw = as_bytes(whole).view(len(whole), -1)
        for places, rows, (low, high) in runs:
            raw[places[low:high] - start] = as_bytes(rows).view(len(rows), -1)[low:high]
        found = hashes_on_host(len(raw), raw.shape[1], lambda low, high: raw[low:high])
        if not np.array_equal(np.concatenate(list(found)), self.hashes.now[start:stop]):
            raise InvalidValueError(
                f"the files of {self.old} in {self.old.folder} are damaged; save again, which "
                "writes all rows anew"
            )
        return whole


def _union(first: Int64s, second: Int64s) -> Int64s:
    return np.sort(np.concatenate([first, np.setdiff1d(second, first, True)]), kind="stable")


def _shifted(pieces: list[dict[str, Any]], first: int, end: int, shift: int) -> list[Any]:
    """What parts or changes hold of the rows from `first` to `end`, `shift` rows further on."""
    moved = []
    for piece in pieces:
        start, stop = piece["rows"]
        low, high = max(start, first), min(stop, end)
        if low < high:
            moved.append(piece | {"rows": [low + shift, high + shift]})
            if "origin" in piece or (low, high) != (start, stop):
                moved[-1]["origin"] = piece.get("origin", start) + shift
    return moved
