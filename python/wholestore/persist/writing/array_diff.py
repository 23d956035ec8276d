"""What one rank writes of an array that it has compared with the last save."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.persist.stored.history import KINDS, Step
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import PartWriter, read_stored
from wholestore.persist.writing.compaction import Reuse
from wholestore.persist.writing.own_rows import Shard
from wholestore.persist.writing.row_hashes import HASH_BYTES, NONE, Numbers, Update, hashes_on_host


@dataclass
class Difference:
    """Places count from the shard's first row, and ascend."""

    old: Manifest
    name: str
    first: int  # where the shard's rows began in `old`
    update: Update
    written: Numbers  # places among those that were kept
    moved: Numbers = field(default_factory=NONE.copy)  # those to which a key has taken its row
    keys: Numbers | None = None  # of all places
    removed: Numbers = field(default_factory=NONE.copy)
    used: tuple[Numbers, Numbers] = NONE, NONE  # keys, and their new usage
    has_step: bool = False  # whether it is to be added to the table's history
    reused: bool = False  # or else the array is written whole

    def go_by(self, keys: Update, uses: Update | None) -> None:
        """For a keyed table, whose rows move."""
        rows, arrived = self.update, np.concatenate([keys.places, keys.appended])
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
        """How many of the shard's rows the old files lack."""
        return len(self.written) + len(self.moved) + len(self.update.now) - self.update.kept

    def reuse(self, shard: Shard) -> Reuse:
        entry, first, kept = self.old.arrays[self.name], self.first, self.update.kept
        parts, changes = (
            _shifted(entry.get(key, ()), first, first + kept, shard.first - first)
            for key in ("parts", "changes")
        )
        return Reuse(parts, changes, kept, len(self.written) + len(self.moved))

    def write(self, writer: PartWriter, shard: Shard, rank: int) -> Step:
        """Returns this rank's part of the step."""
        name, step = self.name, {kind: list[Any]() for kind in KINDS}

        def note(kind: str, ids: Numbers, values: Any = None) -> None:
            stored = writer.add_tensor(f"{name}.{kind}", torch.from_numpy(ids))
            piece = {"count": len(ids), "rank": rank, "ids": stored}
            step[kind].append(piece | ({"values": values} if values else {}))

        if self.reused:
            reuse = self.reuse(shard)
            writer.reuse(name, reuse.parts, reuse.changes)
            writer.add(name, shard, reuse.rows)
            writer.add_changes(name, shard, torch.from_numpy(self.written))
            new = writer.changes[name][len(reuse.changes) :]
            new += writer.parts[name][len(reuse.parts) :]
            writer.add_changes(name, shard, torch.from_numpy(self.moved))
        else:
            writer.add(name, shard)
            new = []
        if not self.has_step:
            return step
        places, start = np.concatenate([self.written, self.update.appended]), 0
        for piece in new:
            count = piece.get("count", piece["rows"][1] - piece["rows"][0])
            rows = {"file": piece["file"], "key": piece["key"]}
            if self.keys is not None:
                note("written", self.keys[places[start : start + count]], rows)
            else:
                ids, place = rows | {"key": piece["ids"]}, {k: piece[k] for k in ("origin", "rows")}
                step["written"].append({"count": count, "ids": ids, "values": rows} | place)
            start += count
        for some in writer.split(places[start:]):  # whose rows lie among all the others
            note("written", some + shard.first if self.keys is None else self.keys[some])
        for keys in writer.split(self.removed):
            note("removed", keys)
        for keys, uses in zip(*map(writer.split, self.used), strict=True):
            note("used", keys, writer.add_tensor(f"{name}.uses", torch.from_numpy(uses)))
        return step

    def bytes_to_capture(self, shard: Shard) -> int:
        if shard.fetch is not None or shard.row_bytes == HASH_BYTES:
            return 0
        return (shard.count if self._is_mostly_new else self.fresh) * shard.row_bytes

    def captured(self, shard: Shard) -> Shard:
        """For a background save. Rows that have not changed come from the old files, if at all."""
        if shard.fetch is None and shard.row_bytes == HASH_BYTES and shard.count:
            rows = torch.from_numpy(self.update.now).view(shard.rows.dtype)
            return replace(shard, rows=rows.view(shard.rows.shape))
        if shard.fetch is not None or self._is_mostly_new:
            return shard.captured()
        groups = map(torch.from_numpy, (self.written, self.moved, self.update.appended))
        copies = [(places, shard.take(places)) for places in groups if len(places)]
        none = host_empty((0, *shard.rows.shape[1:]), shard.rows.dtype)
        return replace(shard, rows=none, fetch=lambda places: self._fetch(copies, none, places))

    @property
    def _is_mostly_new(self) -> bool:
        return not self.reused and 2 * self.fresh > len(self.update.now)

    def _fetch(
        self,
        copies: list[tuple[torch.Tensor, torch.Tensor]],
        like: torch.Tensor,
        wanted: torch.Tensor,
    ) -> torch.Tensor:
        """`wanted` is a run of one of the copies, or of the shard."""
        start, stop = int(wanted[0]), int(wanted[-1]) + 1
        runs = [
            (places, rows, places.numpy().searchsorted([start, stop])) for places, rows in copies
        ]
        for places, rows, (low, high) in runs:
            if places[low:high].equal(wanted):
                return rows[low:high]
        whole = host_empty((stop - start, *like.shape[1:]), like.dtype)
        kept = whole[: max(0, self.update.kept - start)]
        read_stored(self.old, self.name, self.first + start, kept)
        raw = as_bytes(whole).view(len(whole), -1)
        for places, rows, (low, high) in runs:
            raw[places[low:high] - start] = as_bytes(rows).view(len(rows), -1)[low:high]
        hashes = hashes_on_host(len(raw), raw.shape[1], lambda low, high: raw[low:high])
        if not np.array_equal(np.concatenate(list(hashes)), self.update.now[start:stop]):
            raise InvalidValueError(
                f"the files of {self.name} in {self.old.folder} are damaged; save again, which "
                "writes all rows anew"
            )
        return whole


def _union(first: Numbers, second: Numbers) -> Numbers:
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
