"""Objects that differ between the ranks, of which a checkpoint keeps each rank's."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch

from wholestore.comm.job import Job
from wholestore.device.host import as_bytes
from wholestore.errors import WholeStoreError
from wholestore.persist.objects.kinds import kind_of
from wholestore.persist.stored.values import Array, arrays_in, renamed
from wholestore.persist.writing.own_rows import Shard
from wholestore.table.front.create import rows_per_chunk


class LeftOutError(WholeStoreError, KeyError):
    """A value was saved for each rank, and this job has another number of ranks."""

    __str__ = Exception.__str__  # KeyError's would put it in quotes


class Loaded(dict[str, Any]):
    """Values by name, which says why one was left out."""

    reasons: dict[str, str]

    def __missing__(self, name: str) -> NoReturn:
        raise LeftOutError(self.reasons[name]) if name in self.reasons else KeyError(name)


def explaining_gaps(values: dict[str, Any], reasons: dict[str, str]) -> dict[str, Any]:
    if not reasons:
        return values
    loaded = Loaded(values)
    loaded.reasons = reasons
    return loaded


def left_out(entries: Mapping[str, Any], names: Iterable[str], ranks: int) -> dict[str, str]:
    """Those of the names that this many ranks cannot have, each with the reason."""
    counts = {name: len(copies(entries[name])) for name in names}
    return {
        name: f"{name!r} differed between the {count} ranks that saved it, so a job of {ranks} "
        f"cannot load it; use {count} ranks, or load(..., by_rank=False) for rank 0's"
        for name, count in counts.items()
        if count not in (1, ranks)
    }


def copies(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """An object's entries by rank, or its only one."""
    return [entry, *entry.get("other_ranks", ())]


def rank_zeros(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry | {"other_ranks": []} for name, entry in entries.items()}


def copy_for(entry: dict[str, Any], job: Job) -> dict[str, Any]:
    """On another number of ranks it is rank 0's, whose tables are everyone's."""
    by_rank = copies(entry)
    return by_rank[job.rank if len(by_rank) == job.size else 0]


def names_as_encoded(entry: dict[str, Any], job: Job) -> dict[str, str]:
    """For the arrays of this rank's copy, the names from before `keep_each_ranks` changed them."""
    own = copy_for(entry, job)
    return {
        array: array if own is entry or tag == "table" else array.rpartition("@")[0]
        for tag, array in arrays_in(own["value"])
    }


def keep_each_ranks(
    job: Job, things: Mapping[str, Any], entries: dict[str, Any], arrays: Mapping[str, Array]
) -> dict[str, Shard]:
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
        shards = {stored: Shard.of(arrays[array]) for array, stored in names.items()}
    for name, (_, *other_ranks) in zip(differing, zip(*everyones.value, strict=True), strict=True):
        entries[name]["other_ranks"] = other_ranks
    return shards


def _digest(entry: dict[str, Any], arrays: Mapping[str, Array]) -> str:
    """Without the tensors of modules, whose buffers differ even under DDP."""
    digest = hashlib.sha256(json.dumps(entry).encode())
    for _, name in arrays_in(entry["value"], in_modules=False):
        if isinstance(array := arrays[name], torch.Tensor):
            shard = Shard.of(array)
            digest.update(json.dumps(shard.layout).encode())
            step = rows_per_chunk(shard.row_bytes)
            for start in range(0, shard.count if shard.row_bytes else 0, step):
                digest.update(as_bytes(shard.span(start, start + step)).numpy().data)
    return digest.hexdigest()
