"""Objects that differ between the ranks, of which each rank gets its own copy back."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from wholestore.comm.job import Job
from wholestore.errors import WholeStoreError
from wholestore.persist.stored.manifest import copies
from wholestore.persist.stored.values import arrays_in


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
