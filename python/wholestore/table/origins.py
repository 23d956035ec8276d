"""The saves that a table has held, so that a load can read only what has changed since."""

import os
from dataclasses import dataclass, replace

_MOST_FOLDERS = 4


@dataclass
class Origin:
    mark: str | None  # of the saved array, once that is known
    stamp: object  # the table's while it held those rows, or None if writes would not show in it
    is_copy: bool  # unless the table is the one that was saved


class Origins:
    """The last for each of a few folders."""

    def __init__(self) -> None:
        self._by_folder: dict[str, Origin] = {}

    def add(self, folder: os.PathLike[str], origin: Origin) -> Origin:
        self._by_folder.pop(path := os.path.abspath(folder), None)
        self._by_folder = dict([*self._by_folder.items(), (path, origin)][-_MOST_FOLDERS:])
        return origin

    def marks(self, stamp: object) -> set[str | None]:
        """Of the saves that a copy with this stamp still holds."""
        origins = self._by_folder.values() if stamp is not None else ()
        return {each.mark for each in origins if each.is_copy and each.stamp == stamp}

    def last_mark(self, folder: os.PathLike[str]) -> str | None:
        return next((origin.mark for origin in reversed(self._of(folder))), None)

    def follows(self, folder: os.PathLike[str], marks: list[str]) -> bool:
        """Whether its rows came from that folder, or from the same chain in another."""
        return bool(self._of(folder)) or any(o.mark in marks for o in self._by_folder.values())

    def of_copy(self, stamp: object, copys_stamp: object) -> "Origins":
        copied = Origins()
        for path, origin in self._by_folder.items():
            holds = stamp is not None and origin.stamp == stamp
            copied._by_folder[path] = replace(
                origin, stamp=copys_stamp if holds else None, is_copy=True
            )
        return copied

    def _of(self, folder: os.PathLike[str]) -> list[Origin]:
        real = os.path.realpath(folder)
        return [each for path, each in self._by_folder.items() if os.path.realpath(path) == real]
