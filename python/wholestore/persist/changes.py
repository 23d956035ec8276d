"""Telling what a chain of incremental saves has changed in a table, as for an index of its rows."""

from dataclasses import dataclass

import numpy as np
import torch

from wholestore.comm.saver import raise_failed_save
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.formats.open import PathLike, as_path
from wholestore.persist.stored.array import HistoryStep, SavedArray
from wholestore.persist.stored.data_files import DataFiles
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import arrays_in
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import Table


@dataclass(frozen=True)
class Changes:
    """What `changes` returns. The ids are int64, on the host and ascending.

    Attributes:
        written: The ids that have a new row, or None if all must be read again.
        removed: The keys that have lost their row, or None likewise. A key that came and went
            since the mark is among them.
        mark: Text that names the save, to pass as `since` the next time. Any process can use it.
    """

    written: torch.Tensor | None
    removed: torch.Tensor | None
    mark: str


def changes(
    path: PathLike, name: str, *, since: str | None = None, until: WholeTensor | None = None
) -> Changes:
    """The ids of a saved table that were written and removed since a mark.

    It reads no rows, and needs no communicator. All must be read again without a mark, after a
    plain save, and if the chain no longer reaches back to the mark.

    Args:
        path: The checkpoint's folder.
        name: That of a table or an embedding, or a dotted one such as "model.items.weight".
        since: The `mark` of an earlier result.
        until: A table that was loaded from the folder. The result then ends at the save that this
            table got, although a newer one may have come.

    Raises:
        FileError: There is no checkpoint, or a file cannot be read.
        InvalidValueError: A file is damaged, the name is not that of a table, or `until` was not
            loaded from that table of the folder.

    Example:
        >>> table = ws.from_tensor(comm, torch.zeros(1000, 64))
        >>> ws.save("chain", {"table": table})
        >>> mark = ws.changes("chain", "table").mark
        >>> table[[7]] = 1.0
        >>> ws.save("chain", {"table": table}, incremental=True)
        >>> ws.changes("chain", "table", since=mark).written.tolist()
        [7]
    """
    with Explaining("changes"):
        if not isinstance(since, str | None):
            raise InvalidTypeError(f"since takes an earlier mark, not a {type(since).__name__}")
        raise_failed_save(folder := as_path(path))
        with Manifest.read(folder) as manifest:
            array = manifest.array(_table_named(manifest, name))
            mark = array.mark
            if until is not None:
                array, mark = _held_by(table_of(until, "until"), manifest, array)
            steps = [] if since == mark else _between(array, since, mark)
            if steps is None:
                return Changes(None, None, mark)
            return Changes(*_sum_of(manifest.data, steps), mark)


def _table_named(manifest: Manifest, name: str) -> str:
    by_object = {
        its: [array for tag, array in arrays_in(entry["value"]) if tag == "table"]
        for its, entry in manifest.objects.items()
    }
    tables = [array for arrays in by_object.values() for array in arrays]
    within = [array for array in tables if array.startswith(f"{name}.")]
    found = by_object.get(name, [name] if name in tables else within)
    if len(found) != 1:
        raise InvalidValueError(
            f"{name!r} is not the name of one table in {manifest.folder}; those are {tables}"
        )
    return found[0]


def _held_by(table: Table, manifest: Manifest, array: SavedArray) -> tuple[SavedArray, str]:
    """The array that it was loaded from, which may be another name of that one, and its mark."""
    if (mark := table.origins.last_mark(manifest.folder)) is None:
        raise InvalidValueError(f"the table given as until was not loaded from {manifest.folder}")
    candidates = map(manifest.array, (array.name, *manifest.arrays))
    held = next((each for each in candidates if mark in each.marks), array)
    if held.first_name != array.first_name:
        raise InvalidValueError(f"the table given as until was loaded from {held}, not {array}")
    return held, mark


def _between(array: SavedArray, since: str | None, until: str) -> list[HistoryStep] | None:
    places = {mark: place for place, mark in enumerate(array.marks)}
    if since not in places or places.get(until, -1) < places[since]:
        return None
    return array.history[places[since] : places[until]]


def _sum_of(files: DataFiles, steps: list[HistoryStep]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids whose last event was a write, and the others."""
    ids, is_written = [np.empty(0, np.int64)], [np.empty(0, np.bool)]
    for step in reversed(steps):
        for event in "written", "removed":
            for piece in step[event]:
                found = files.numbers(piece["ids"], piece["count"], range(piece["count"]))
                ids.append(found.numpy() + piece.get("origin", 0))
                is_written.append(np.full(len(found), event == "written"))
    distinct, latest = np.unique(np.concatenate(ids), return_index=True)
    written = np.concatenate(is_written)[latest]
    return torch.from_numpy(distinct[written]), torch.from_numpy(distinct[~written])
