"""Comparing a save's arrays with the folder's checkpoint, and choosing what to write of each."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome
from wholestore.errors import InvalidValueError
from wholestore.persist.stored.array import EVENTS, HistoryStep, SavedArray
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.writing.array_diff import ArrayDiff
from wholestore.persist.writing.compaction import Reuse, worth_reusing
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.persist.writing.row_hashes import RowHashes, hashes_of, hashes_on_host
from wholestore.table.table import Table

_MOST_STEPS = 64  # of a table's history
_FOLDERS_REMEMBERED = 2  # such as "latest" and "best"
_BYTES_FOR_AN_ID = 64  # that a table which is written whole must have, to list what has changed


class Hashed(NamedTuple):
    entry: dict[str, Any]  # of the manifest. Its files have random names, so it says what they hold
    first: int
    hashes: RowHashes


@dataclass
class Fingerprints:
    """What a rank knows of a folder's checkpoint. What it lacks, it reads from the files."""

    arrays: dict[str, Hashed] = field(default_factory=dict)
    whole_files: dict[str, tuple[int, int]] = field(default_factory=dict)  # size and time of change


class Increment:
    """One rank's part in one incremental save. Making it is collective, and compares."""

    def __init__(
        self,
        job: Job,
        folder: str,
        old: Manifest | None,
        own: dict[str, OwnRows],
        tables: Mapping[str, Table],
    ) -> None:
        self._job, self._folder, self.old = job, folder, old
        # They change in place, and so are known again only once this save is written.
        self._known: Fingerprints = job.saver.fingerprints.pop(folder, Fingerprints())
        self._hashes: dict[str, RowHashes] = {}
        self._whole_files: dict[str, tuple[int, int]] = {}
        self.diffs: dict[str, ArrayDiff] = {}
        with job.vote("save") as vote:
            found = self._compare(own, tables)
            everyones: Outcome[Any] = vote.share(
                found and {n: (d.reuse(own[n]), d.fresh, d.has_step) for n, d in found.items()}
            )
        if old is None or found is None or None in everyones.value:
            return
        with job.vote("save") as vote:  # only rank 0 knows of all arrays
            by_rank = {n: [its[n] for its in everyones.value if n in its] for n in found}
            reuses = {name: [Reuse(*its[0]) for its in ranks] for name, ranks in by_rank.items()}
            chosen = vote.share([] if job.rank else worth_reusing(old, own, reuses, job.size))
        for name, diff in found.items():
            _, fresh, has_step = zip(*by_rank[name], strict=True)
            diff.reused = name in chosen.value[0]
            size = sum(own[name].layout["shape"][:1]) * own[name].row_bytes
            is_worth_it = diff.reused or sum(fresh) * _BYTES_FOR_AN_ID <= size
            diff.has_step = all(has_step) and is_worth_it
        self.diffs = found

    def add_history(self, new: Manifest, steps: Sequence[Mapping[str, HistoryStep]]) -> None:
        """From each rank's part of each table's step."""
        for name, diff in self.diffs.items():
            if not diff.has_step:
                continue
            history = list(diff.old.history) if diff.reused else []
            if (since := diff.old.mark) != new.array(name).mark:
                lists = {k: [piece for its in steps for piece in its[name][k]] for k in EVENTS}
                history.append({"since": since, **lists})
            if history:
                new.arrays[name]["history"] = history[-_MOST_STEPS:]

    def remember(self, new: Manifest, own: dict[str, OwnRows], written: Iterable[str]) -> None:
        """Once all ranks have written their files."""
        arrays = {
            name: Hashed(new.arrays[name], own[name].first, hashes)
            for name, hashes in self._hashes.items()
        }
        stamps = self._whole_files | {file: _stamp(new, file) for file in self._to_check(written)}
        remembered = self._job.saver.fingerprints
        remembered[self._folder] = Fingerprints(arrays, stamps)
        for folder in list(remembered)[:-_FOLDERS_REMEMBERED]:
            del remembered[folder]

    def _compare(
        self, own: dict[str, OwnRows], tables: Mapping[str, Table]
    ) -> dict[str, ArrayDiff] | None:
        """None if there is nothing to build on."""
        old, recalled = self.old, self._recall(own)
        found = {}
        for name, rows in own.items():
            if rows.row_bytes == 0:
                continue
            earlier = (recalled or {}).get(name)
            hashes = self._hashes[name] = earlier.hashes if earlier else RowHashes()
            changes = hashes.update(rows.count, hashes_of(rows, self._job.runtime))
            if old and earlier:
                found[name] = ArrayDiff(old.array(name), earlier.first, changes, changes.places)
        for name in found.keys() & tables.keys():
            _plan_step(found[name], own[name].layout, found, tables[name].is_companion)
        return None if recalled is None else found

    def _recall(self, own: dict[str, OwnRows]) -> dict[str, Hashed] | None:
        """None if the old checkpoint is absent, damaged, or of an older format."""
        if (old := self.old) is None:
            return None
        with_parts = [name for name, entry in old.arrays.items() if entry["parts"]]
        files = old.files_of(with_parts, with_history=True)
        if not all("checksums" in old.files[file] for file in files):
            return None
        alike = [name for name, rows in own.items() if _is_alike(old.arrays.get(name), rows)]
        try:
            for file in self._to_check(files):
                if (stamp := _stamp(old, file)) != self._known.whole_files.get(file):
                    old.data.verify(file)
                self._whole_files[file] = stamp
            return {name: self._hashed(old.array(name), own[name]) for name in alike}
        except (OSError, InvalidValueError):
            return None
        finally:
            self._known = Fingerprints()

    def _hashed(self, old: SavedArray, rows: OwnRows) -> Hashed:
        """The old rows that this rank compares its own with."""
        entry, first, end = old.entry, rows.first, rows.first + rows.count
        if entry["shape"] != rows.layout["shape"] or rows.by_key:
            # A rank's rows move along when those of a lower rank grow in number.
            first, end = _written_by(entry, self._job.rank)
        known = self._known.arrays.get(old.name)
        if known is not None and (*known[:2], known.hashes.count) == (entry, first, end - first):
            return known

        def read(start: int, stop: int) -> torch.Tensor:
            return old.stored_span(range(first + start, first + stop))

        hashes, count = RowHashes(), end - first
        hashes.update(count, hashes_on_host(count, rows.row_bytes, read))
        return Hashed(entry, first, hashes)

    def _to_check(self, files: Iterable[str]) -> list[str]:
        """Those that this rank checks, at every save alike."""
        rank, size = self._job.rank, self._job.size
        return [file for file in files if zlib.crc32(file.encode()) % size == rank]


def _is_alike(entry: dict[str, Any] | None, rows: OwnRows) -> bool:
    """Whether both have rows of one kind, however many."""

    def form(layout: dict[str, Any]) -> object:
        return layout["dtype"], layout["shape"][1:], layout.get("codec")

    return entry is not None and bool(entry["parts"]) and form(entry) == form(rows.layout)


def _plan_step(
    diff: ArrayDiff, layout: dict[str, Any], found: Mapping[str, ArrayDiff], is_companion: bool
) -> None:
    """A table's history gets a step if its changes can be told by id."""
    before = diff.old.ids.numbering
    if "keyed" not in layout:
        diff.has_step = before == layout["shape"][0]
        return
    arrays, counts = (layout["keyed"]["held"][field] for field in ("arrays", "counts"))
    if before == (arrays, len(counts)) and all(name in found for name in arrays.values()):
        uses = None if is_companion else found.get(arrays.get("uses"))
        diff.go_by(found[arrays["keys"]].hashes, uses.hashes if uses else None)
        diff.has_step = True


def _written_by(entry: dict[str, Any], rank: int) -> tuple[int, int]:
    """The first of the rows that were a rank's when the array was saved, and their end."""
    spans = [part["rows"] for part in entry["parts"] if f"/rank{rank}-" in part["file"]]
    return (spans[0][0], spans[-1][1]) if spans else (0, 0)


def _stamp(manifest: Manifest, file: str) -> tuple[int, int]:
    status = os.stat(manifest.folder / file)
    return status.st_size, status.st_ctime_ns
