"""Comparing a save's arrays with the folder's checkpoint, and choosing what to write of each."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome
from wholestore.device.host import host_empty
from wholestore.errors import InvalidValueError
from wholestore.persist.stored.history import KINDS, MOST_STEPS, Step, mark_of
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import read_stored, written_by
from wholestore.persist.writing.array_diff import Difference
from wholestore.persist.writing.compaction import Reuse, worth_reusing
from wholestore.persist.writing.own_rows import Shard
from wholestore.persist.writing.row_hashes import Hashes, hashes_of, hashes_on_host
from wholestore.table.table import Table

_FOLDERS_REMEMBERED = 2  # such as "latest" and "best"
_BYTES_FOR_AN_ID = 64  # that a table which is written whole must have, to list what has changed


class Hashed(NamedTuple):
    entry: dict[str, Any]  # of the manifest. Its files have random names, so it says what they hold
    first: int
    hashes: Hashes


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
        shards: dict[str, Shard],
        tables: Mapping[str, Table],
    ) -> None:
        self._job, self._folder, self.old = job, folder, old
        # They change in place, and so are known again only once this save is written.
        self._known: Fingerprints = job.saver.fingerprints.pop(folder, Fingerprints())
        self._hashes: dict[str, Hashes] = {}
        self._whole_files: dict[str, tuple[int, int]] = {}
        self.differences: dict[str, Difference] = {}
        with job.vote("save") as vote:
            found = self._compare(shards, tables)
            everyones: Outcome[Any] = vote.share(
                found and {n: (d.reuse(shards[n]), d.fresh, d.has_step) for n, d in found.items()}
            )
        if old is None or found is None or None in everyones.value:
            return
        with job.vote("save") as vote:  # only rank 0 knows of all arrays
            by_rank = {n: [its[n] for its in everyones.value if n in its] for n in found}
            reuses = {name: [Reuse(*its[0]) for its in ranks] for name, ranks in by_rank.items()}
            chosen = vote.share([] if job.rank else worth_reusing(old, shards, reuses, job.size))
        for name, difference in found.items():
            _, fresh, has_step = zip(*by_rank[name], strict=True)
            difference.reused = name in chosen.value[0]
            size = sum(shards[name].layout["shape"][:1]) * shards[name].row_bytes
            is_worth_it = difference.reused or sum(fresh) * _BYTES_FOR_AN_ID <= size
            difference.has_step = all(has_step) and is_worth_it
        self.differences = found

    def add_history(self, new: Manifest, steps: Sequence[Mapping[str, Step]]) -> None:
        """From each rank's part of each table's step."""
        for name, difference in self.differences.items():
            if not difference.has_step:
                continue
            entry, before = new.arrays[name], difference.old.arrays[name]
            history = list(before.get("history", ())) if difference.reused else []
            if (since := mark_of(difference.old.arrays, name)) != mark_of(new.arrays, name):
                lists = {k: [piece for its in steps for piece in its[name][k]] for k in KINDS}
                history.append({"since": since, **lists})
            if history:
                entry["history"] = history[-MOST_STEPS:]

    def remember(self, new: Manifest, shards: dict[str, Shard], written: Iterable[str]) -> None:
        """Once all ranks have written their files."""
        arrays = {
            name: Hashed(new.arrays[name], shards[name].first, hashes)
            for name, hashes in self._hashes.items()
        }
        stamps = self._whole_files | {file: _stamp(new, file) for file in self._own(written)}
        remembered = self._job.saver.fingerprints
        remembered[self._folder] = Fingerprints(arrays, stamps)
        for folder in list(remembered)[:-_FOLDERS_REMEMBERED]:
            del remembered[folder]

    def _compare(
        self, shards: dict[str, Shard], tables: Mapping[str, Table]
    ) -> dict[str, Difference] | None:
        """None if there is nothing to build on."""
        old, recalled = self.old, self._recall(shards)
        found = {}
        for name, shard in shards.items():
            if shard.row_bytes == 0:
                continue
            earlier = (recalled or {}).get(name)
            hashes = self._hashes[name] = earlier.hashes if earlier else Hashes()
            update = hashes.update(shard.count, hashes_of(shard, self._job.runtime))
            if old and earlier:
                found[name] = Difference(old, name, earlier.first, update, update.places)
        for name in found.keys() & tables.keys():
            layout, entry = shards[name].layout, found[name].old.arrays[name]
            if "keyed" not in layout:
                found[name].has_step = "keyed" not in entry and entry["shape"] == layout["shape"]
            elif _has_same_owners(entry, layout, found):
                arrays = layout["keyed"]["held"]["arrays"]
                uses = None if tables[name].is_companion else found.get(arrays.get("uses"))
                found[name].go_by(found[arrays["keys"]].update, uses.update if uses else None)
                found[name].has_step = True
        return None if recalled is None else found

    def _recall(self, shards: dict[str, Shard]) -> dict[str, Hashed] | None:
        """None if the old checkpoint is absent, damaged, or of an older format."""
        if (old := self.old) is None:
            return None
        with_parts = [name for name, entry in old.arrays.items() if entry["parts"]]
        files = old.files_of(with_parts, with_history=True)
        if not all("checksums" in old.files[file] for file in files):
            return None
        alike = [name for name, shard in shards.items() if _is_alike(old.arrays.get(name), shard)]
        try:
            for file in self._own(files):
                if (stamp := _stamp(old, file)) != self._known.whole_files.get(file):
                    old.verify(file)
                self._whole_files[file] = stamp
            return {name: self._hashed(old, name, shards[name]) for name in alike}
        except (OSError, InvalidValueError):
            return None
        finally:
            self._known = Fingerprints()

    def _hashed(self, old: Manifest, name: str, shard: Shard) -> Hashed:
        """The old rows that this rank compares its own with."""
        entry, first, end = old.arrays[name], shard.first, shard.first + shard.count
        if entry["shape"] != shard.layout["shape"] or shard.by_key:
            # A rank's rows move along when those of a lower rank grow in number.
            first, end = written_by(entry, self._job.rank)
        known = self._known.arrays.get(name)
        if known is not None and (*known[:2], known.hashes.count) == (entry, first, end - first):
            return known

        def read(start: int, stop: int) -> torch.Tensor:
            rows = host_empty((stop - start, *shard.rows.shape[1:]), shard.rows.dtype)
            read_stored(old, name, first + start, rows)
            return rows

        (hashes := Hashes()).update(end - first, hashes_on_host(end - first, shard.row_bytes, read))
        return Hashed(entry, first, hashes)

    def _own(self, files: Iterable[str]) -> list[str]:
        """Those that this rank checks, at every save alike."""
        rank, size = self._job.rank, self._job.size
        return [file for file in files if zlib.crc32(file.encode()) % size == rank]


def _is_alike(entry: dict[str, Any] | None, shard: Shard) -> bool:
    """Whether both have rows of one kind, however many."""

    def form(layout: dict[str, Any]) -> object:
        return layout["dtype"], layout["shape"][1:], layout.get("codec")

    return entry is not None and bool(entry["parts"]) and form(entry) == form(shard.layout)


def _has_same_owners(
    entry: dict[str, Any], layout: dict[str, Any], found: Mapping[str, Difference]
) -> bool:
    """Whether as many ranks saved a keyed table, and its keys could be compared too."""
    if "keyed" not in entry:
        return False
    before, now = entry["keyed"]["held"], layout["keyed"]["held"]
    alike = before["arrays"] == now["arrays"] and len(before["counts"]) == len(now["counts"])
    return alike and all(name in found for name in now["arrays"].values())


def _stamp(manifest: Manifest, file: str) -> tuple[int, int]:
    status = os.stat(manifest.folder / file)
    return status.st_size, status.st_ctime_ns
