"""Single native steps: choosing edges, numbering nodes, and finding the edges within sets."""

from typing import Any, NamedTuple

import torch

from wholestore.bindings import sampling as native
from wholestore.bindings.rows import TableView
from wholestore.checks import MAX_IDS
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import InvalidValueError
from wholestore.sampling.engine_types import RandomState, Sets

MOST_UNCOUNTED = 2**22  # picks that get room without being counted first
_THREADS_PER_CENTRE = 32  # on a GPU, so that a hub does not hold up the rest


class Choice(NamedTuple):
    fanout: int
    replace: bool
    state: RandomState


EVERY_EDGE = Choice(-1, False, RandomState(0, 0))


class Picks(NamedTuple):
    offsets: torch.Tensor  # node i has the picks from offsets[i] to offsets[i + 1]
    places: torch.Tensor  # in the graph's edge tables
    centres: torch.Tensor  # positions among the nodes


def draw(
    runtime: Runtime, frontier: native.Frontier, fanout: int, width: int, bare: bool = False
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """The items' offsets, a row of `width` for each pick, and its node's position as int32.

    No item has more picks than `fanout`, unless that is -1. A `bare` draw gives no positions, and
    the other two may be longer than what they hold.
    """
    count = len(frontier)
    offsets, fits = runtime.empty((count + 3,), torch.int64), 0 <= count * fanout <= MOST_UNCOUNTED
    room = count * fanout if fits else 0
    while True:
        rows = runtime.empty((room, width), torch.int64)
        items = None if bare else runtime.empty((room,), torch.int32)
        native.draw(runtime.backend, frontier, rows, offsets, items)
        if bare and fits:
            return offsets, rows, None
        if (picks := int(offsets[count])) <= room:
            return offsets[: count + 1], rows[:picks], None if items is None else items[:picks]
        room = check_batch_size(picks)


def pick_in(
    runtime: Runtime,
    keys: torch.Tensor,
    ranges: torch.Tensor,
    choice: Choice = EVERY_EDGE,
    weights: TableView | None = None,
) -> Picks:
    """Chooses among the places of each range, with the random numbers of its key."""
    frontier = native.Frontier(native.Relation(weights=weights)).over(keys).within(ranges)
    frontier.choosing(0, choice.fanout, choice.state, choice.replace, weights is not None)
    offsets, places, centres = draw(runtime, frontier, choice.fanout, 1)
    return Picks(offsets, places[:, 0], centres.long())


def append_new(
    runtime: Runtime, known: torch.Tensor, ids: torch.Tensor, bound: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`known` and then the other ids in order of first appearance, and each id's place in that."""
    grown = runtime.empty((check_batch_size(len(known) + len(ids)) + 1,), torch.int64)
    positions, total = runtime.empty(ids.shape, torch.int64), runtime.empty((), torch.int64)
    native.relabel(runtime.backend, known.contiguous(), ids, bound, grown, positions, total)
    return grown[: int(total)], positions


def edges_within(
    runtime: Runtime,
    members: Sets,
    centre_sets: torch.Tensor,
    set_count: int,
    ranges: torch.Tensor,
    sources: TableView,
) -> torch.Tensor:
    """Three rows: places, members and centres. The members are sorted by set, and then by id."""
    starts = torch.searchsorted(members.sets, torch.arange(set_count + 1, device=runtime.device))
    parts = _THREADS_PER_CENTRE if isinstance(runtime, CudaRuntime) else 1
    offsets = runtime.empty((len(centre_sets) * parts + 1,), torch.int64)
    arguments = runtime.backend, *members, starts, centre_sets, ranges, sources, offsets
    native.induce(*arguments)
    found = runtime.empty((3, check_batch_size(int(offsets[-1]))), torch.int64)
    native.induce(*arguments, found)
    return found


def ranges_of(offsets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.stack([offsets[rows], offsets[rows + 1]], 1)


def check_batch_size(count: int) -> int:
    if count > MAX_IDS:
        raise InvalidValueError(
            f"a batch holds at most {MAX_IDS} nodes or edges of one type, not {count}; use fewer "
            "seeds or smaller fanouts"
        )
    return count
