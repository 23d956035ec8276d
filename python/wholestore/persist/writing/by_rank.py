"""Objects that differ between the ranks, of which a checkpoint keeps each rank's."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from wholestore.comm.job import Job
from wholestore.device.host import as_bytes
from wholestore.persist.objects.kinds import kind_of
from wholestore.persist.stored.values import Array, arrays_in, renamed
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.table.front.create import rows_per_chunk


def keep_each_ranks(
    job: Job, things: Mapping[str, Any], entries: dict[str, Any], arrays: Mapping[str, Array]
) -> dict[str, OwnRows]:
    """Collective. Adds the other ranks' copies to the entries of the objects that differ.

    Returns the arrays of this rank's copies, unless it is rank 0, whose arrays are saved anyway.
    """
    if job.size == 1:
        return {}
    with job.vote("save") as vote:
        candidates = [name for name, thing in things.items() if kind_of(thing).by_rank(thing)]
        digests = vote.share({name: _digest(entries[name], arrays) for name in candidates})
    first, *others = digests.value
    differing = [name for name in first if any(its.get(name) != first[name] for its in others)]
    if not differing:
        return {}
    with job.vote("save") as vote:
        taken = vote.share([name for name in arrays if "@" in name and job.rank == 0])
    names: dict[str, str] = {}
    with job.vote("save") as vote:
        for tag, array in arrays_in([entries[name]["value"] for name in differing]):
            if tag != "table" and job.rank > 0:
                names[array] = f"{array}@{job.rank}"
                while names[array] in taken.value[0]:
                    names[array] += "~"
        own = [entries[n] | {"value": renamed(entries[n]["value"], names)} for n in differing]
        everyones = vote.share(own)
        own_rows = {stored: OwnRows.of(arrays[array]) for array, stored in names.items()}
    for name, (_, *other_ranks) in zip(differing, zip(*everyones.value, strict=True), strict=True):
        entries[name]["other_ranks"] = other_ranks
    return own_rows


def _digest(entry: dict[str, Any], arrays: Mapping[str, Array]) -> str:
    """Without the tensors of modules, whose buffers differ even under DDP."""
    digest = hashlib.sha256(json.dumps(entry).encode())
    for _, name in arrays_in(entry["value"], in_modules=False):
        if isinstance(array := arrays[name], torch.Tensor):
            rows = OwnRows.of(array)
            digest.update(json.dumps(rows.layout).encode())
            step = rows_per_chunk(rows.row_bytes)
            for start in range(0, rows.count if rows.row_bytes else 0, step):
                digest.update(as_bytes(rows.span(start, start + step)).numpy().data)
    return digest.hexdigest()
