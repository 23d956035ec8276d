"""Finding the rows that differ from a folder's checkpoint, by a hash of each.

Nothing tracks writes, so those through views and by users' kernels are found like any other.
"""

import os
import secrets
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from wholestore.bindings.row_hashes import hash_rows
from wholestore.comm.channel import Channel
from wholestore.comm.vote import Outcome, Vote
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError
from wholestore.persist.compaction import Reuse, worth_reusing
from wholestore.persist.manifest import Manifest
from wholestore.persist.parts import read_stored, written_by
from wholestore.persist.shards import Shard
from wholestore.tensor.create import rows_per_chunk

_SEED = secrets.randbits(64)  # so that no pair of rows is mistaken in every run
_FOLDERS_REMEMBERED = 2  # such as "latest" and "best"


class Hashed(NamedTuple):
    entry: dict[str, Any]  # of the manifest. Its files have random names, so it says what they hold
    first: int
    hashes: torch.Tensor


@dataclass
class Fingerprints:
    """What a rank knows of a folder's checkpoint. What it lacks, it reads from the files."""

    arrays: dict[str, Hashed] = field(default_factory=dict)
    whole_files: dict[str, tuple[int, int]] = field(default_factory=dict)  # size and time of change


class Difference(NamedTuple):
    reuse: Reuse
    changed: torch.Tensor  # ids among the rows that are reused, counted from the shard's first


class Increment:
    """One rank's part in one incremental save."""

    def __init__(self, channel: Channel, remembered: dict[str, Fingerprints], folder: str) -> None:
        self._channel, self._remembered, self._folder = channel, remembered, folder
        self._known = remembered.get(folder, Fingerprints())
        self._hashes: dict[str, torch.Tensor] = {}
        self._whole_files: dict[str, tuple[int, int]] = {}

    def compare(self, old: Manifest | None, shards: dict[str, Shard]) -> dict[str, Difference]:
        """Collective. For the arrays that are not to be written whole."""
        found: dict[str, Difference] | None = None
        with Vote(self._channel, "save") as vote:
            self._hashes = {name: _hashes(s, s.count, s.span) for name, s in shards.items()}
            if old is not None:
                found = self._differences(old, shards)
            everyones: Outcome[Any] = vote.share(
                None if found is None else {name: its.reuse for name, its in found.items()}
            )
        if old is None or found is None or None in everyones.value:
            return {}
        with Vote(self._channel, "save") as vote:  # only rank 0 knows of all arrays
            reuses = {n: [Reuse(*its[n]) for its in everyones.value if n in its] for n in found}
            rank, size = self._channel.rank, self._channel.size
            chosen = vote.share([] if rank else worth_reusing(old, shards, reuses, size))
        return {name: found[name] for name in chosen.value[0] if name in found}

    def remember(self, new: Manifest, shards: dict[str, Shard], written: Iterable[str]) -> None:
        """Once all ranks have written their files."""
        arrays = {
            name: Hashed(new.arrays[name], shards[name].first, hashes)
            for name, hashes in self._hashes.items()
        }
        stamps = self._whole_files | {file: _stamp(new, file) for file in self._own(written)}
        self._remembered.pop(self._folder, None)
        self._remembered[self._folder] = Fingerprints(arrays, stamps)
        for folder in list(self._remembered)[:-_FOLDERS_REMEMBERED]:
            del self._remembered[folder]

    def _differences(self, old: Manifest, shards: dict[str, Shard]) -> dict[str, Difference] | None:
        """None if the old checkpoint is nothing to build on: damaged, or of an older format."""
        if not all("checksums" in entry for entry in old.files.values()):
            return None
        alike = [name for name, shard in shards.items() if _is_alike(old.arrays.get(name), shard)]
        try:
            for file in self._own(old.files):
                if (stamp := _stamp(old, file)) != self._known.whole_files.get(file):
                    old.verify(file)
                self._whole_files[file] = stamp
            return {name: self._difference(old, name, shards[name]) for name in alike}
        except (OSError, InvalidValueError):
            return None

    def _difference(self, old: Manifest, name: str, shard: Shard) -> Difference:
        entry, first, count = old.arrays[name], shard.first, shard.count
        if entry["shape"] != shard.layout["shape"] or "keyed" in entry:
            # A rank's rows move along when those of a lower rank grow in number.
            first, end = written_by(entry, self._channel.rank)
            count = min(count, end - first)

        def read(start: int, stop: int) -> torch.Tensor:
            rows = host_empty((min(stop, count) - start, *shard.rows.shape[1:]), shard.rows.dtype)
            read_stored(old, name, first + start, rows)
            return rows

        known = self._known.arrays.get(name)
        if known is not None and known[:2] == (entry, first) and len(known.hashes) >= count:
            before = known.hashes[:count]
        else:
            before = _hashes(shard, count, read)
        differs = before.numpy() != self._hashes[name][:count].numpy()
        changed = torch.from_numpy(differs.nonzero()[0])
        parts, changes = (
            _moved(entry.get(key, ()), first, first + count, shard.first - first)
            for key in ("parts", "changes")
        )
        return Difference(Reuse(parts, changes, count, len(changed)), changed)

    def _own(self, files: Iterable[str]) -> list[str]:
        """Those that this rank checks, at every save alike."""
        rank, size = self._channel.rank, self._channel.size
        return [file for file in files if zlib.crc32(file.encode()) % size == rank]


def _is_alike(entry: dict[str, Any] | None, shard: Shard) -> bool:
    """Whether both have rows of one kind, however many."""

    def form(layout: dict[str, Any]) -> object:
        return layout["dtype"], layout["shape"][1:], layout.get("codec")

    return entry is not None and bool(entry["parts"]) and form(entry) == form(shard.layout)


def _hashes(shard: Shard, count: int, span: Callable[[int, int], torch.Tensor]) -> torch.Tensor:
    if shard.row_bytes == 0:
        return torch.empty(0, dtype=torch.int64, device=CPU)
    hashes, step = host_empty((count,), torch.int64), rows_per_chunk(shard.row_bytes)
    for start in range(0, count, step):
        hash_rows(span(start, start + step), _SEED, hashes[start:])
    return hashes


def _moved(pieces: Iterable[dict[str, Any]], first: int, end: int, shift: int) -> list[Any]:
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


def _stamp(manifest: Manifest, file: str) -> tuple[int, int]:
    status = os.stat(manifest.folder / file)
    return status.st_size, status.st_ctime_ns
