"""When an incremental save writes rows anew, so that a load takes at most twice a full save's time.

Time is counted in the bytes that a load checks and reads meanwhile. benchmarks/persist/saves.py
measures the slowest load that these numbers allow.
"""

import math
from typing import Any, NamedTuple

from wholestore.persist.stored.data_files import data_folder
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.writing.own_rows import OwnRows

_SLACK = 0.8  # the most that a load may take beyond a full save's, as a share of that
_RANK_COST = 2**21  # of a load, however small
_FILE_COST = 3 * 2**18  # of locking, checking and opening one
_PIECE_COST = 2**18  # of starting to read a part or a change
_ROW_COST = 48  # of a changed row's id, and of finding its place
_MOST_FOLDERS = 64  # a reader keeps a file of each open


class Reuse(NamedTuple):
    """What one rank can keep of an array's last save."""

    parts: list[Any]
    changes: list[Any]
    rows: int  # that these hold, from the rank's first on
    changed: int  # of those rows, since that save


def worth_reusing(
    old: Manifest, own: dict[str, OwnRows], reuses: dict[str, list[Reuse]], ranks: int
) -> list[str]:
    """The arrays to save as their changes, or none if all are to be written anew."""
    sizes = {name: math.prod(its.layout["shape"][:1]) * its.row_bytes for name, its in own.items()}
    chosen, files, extra = [], set(), 0
    for name, by_rank in reuses.items():
        row_bytes = own[name].row_bytes
        kept = [piece for reuse in by_rank for piece in reuse.parts + reuse.changes]
        fresh = sum(reuse.changed for reuse in by_rank)
        changed = fresh + sum(piece.get("count", 0) for piece in kept)
        if not kept or changed * (2 * row_bytes + _ROW_COST) > _SLACK * sizes[name]:
            continue
        chosen.append(name)
        files |= {piece["file"] for piece in kept}
        # Each rank has one more piece than it keeps, where a full save would give it one.
        extra += len(kept) * _PIECE_COST + fresh * row_bytes + changed * (row_bytes + _ROW_COST)
        extra -= sum(reuse.rows for reuse in by_rank) * row_bytes
    # Whole files, also with what no array uses any more. The new ones stand for a full save's.
    extra += sum(old.files[file]["bytes"] + _FILE_COST for file in files)
    whole = ranks * _RANK_COST + sum(sizes.values()) + _PIECE_COST * len(sizes)
    too_long = len(set(map(data_folder, files))) >= _MOST_FOLDERS
    return [] if too_long or extra > _SLACK * whole else chosen
