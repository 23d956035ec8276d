"""Reading just the steps of a table's history that a copy of it has yet to take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.errors import OutOfMemoryError
from wholestore.exchange.keys import numbered
from wholestore.memory.rows import Rows
from wholestore.persist.stored.array import HistoryStep, SavedArray
from wholestore.persist.stored.ids import INT64, NO_VALUES, ids_of
from wholestore.table.ids.keys import keys_of
from wholestore.table.origins import Origin
from wholestore.table.table import RowBlock, Table

Targets = Mapping[SavedArray, Table]  # the table that each array is loaded into


class Delta(NamedTuple):
    """This rank's, on its device. An id is written once or removed, and never both."""

    written: list[RowBlock]  # as the table stores them
    removed: torch.Tensor
    used: list[RowBlock]  # keys with their usage, of which the later counts


class Standing(NamedTuple):
    """How a load's tables stand to the checkpoint."""

    fixed: list[SavedArray]  # frozen, and with no claim to other rows than they have
    steps: dict[SavedArray, list[HistoryStep]]  # that each lacks which holds an earlier save


def raise_frozen_capacities(tables: Targets) -> None:
    """Of the copies that the folder has outgrown, since those refuse `resize`."""
    for array, table in tables.items():
        is_outgrown = table.frozen and array.count > (table.stand_in().ids.capacity or array.count)
        if is_outgrown and table.origins.follows(array.folder, array.marks):
            keys_of(table.stand_in()).raise_capacity(array.ids.capacity or array.count)


def standing_of(job: Job, tables: Targets) -> Standing:
    """Collective."""
    outcomes = {}
    with job.vote("load") as vote:
        for array, table in tables.items():
            held = table.origins.marks(table.stamp) if _takes_all(array, table) else ()
            start = max(
                (place for place, mark in enumerate(array.marks) if mark in held), default=-1
            )
            can_change = not table.frozen or (
                table.workers is not None
                and table.origins.follows(array.folder, array.marks)
                and not table.workers.are_reading()
            )
            outcomes[array] = vote.greatest(not can_change, start, -start)
    fixed, steps = [], {}
    for array, outcome in outcomes.items():
        is_fixed, latest, negative_earliest = outcome.value
        agreed, lacking = 0 <= latest == -negative_earliest, array.history[latest:]
        if is_fixed and not (agreed and not lacking):
            fixed.append(array)
        elif agreed and all("values" in piece for step in lacking for piece in step["written"]):
            steps[array] = lacking
    return Standing(fixed, steps)


def note_origin(array: SavedArray, table: Table) -> None:
    """Of a table that has just been found or made to hold the array."""
    stamp = table.stamp if _takes_all(array, table) else None
    table.origins.add(array.folder, Origin(array.mark, stamp, True))


def _takes_all(array: SavedArray, table: Table) -> bool:
    """Whether a load leaves out no row, and rounds only by quantizing."""
    return not table.codec.casts(array.dtype) and table.stand_in().ids.takes_all(array.count)


def read_deltas(
    tables: Targets, steps: Mapping[SavedArray, list[HistoryStep]]
) -> dict[SavedArray, Delta | None]:
    """Collective. It changes nothing. None is for a table that holds the save already.

    One that is left out has to be loaded in full.
    """
    held: dict[SavedArray, Delta | None] = {a: None for a in tables if steps.get(a) == []}
    deltas, followed = {}, set()  # an optimizer's state can follow only where its table's keys do
    try:
        for array in sorted(filter(steps.get, tables), key=lambda a: tables[a].is_companion):
            table = tables[array]
            if not (table.keyed and table.is_companion) or table.ids in followed:
                deltas[array] = _read_delta(array, table, steps[array])
                followed.add(table.ids)
    except OutOfMemoryError:
        return held  # since a full load takes the rows a few at a time
    return held | deltas


def _read_delta(array: SavedArray, table: Table, steps: Sequence[HistoryStep]) -> Delta:
    has_usage = table.stand_in().ids.capacity is not None and not table.is_companion
    events, used, own = list[tuple[bool, RowBlock]](), list[RowBlock](), array.ids.own_pieces
    for step in steps:
        events += ((True, block) for block in own(table, step["written"], array.codec.stored))
        # Also for an optimizer's state, whose earlier rows go with their keys.
        events += ((False, block) for block in own(table, step["removed"], NO_VALUES))
        if has_usage:
            used += own(table, step["used"], INT64)
    with table.job.vote("load"):
        if len(steps) > 1:
            _keep_last(table.runtime, events)
        written, removed = list[RowBlock](), [table.runtime.empty((0,), torch.int64)]
        while events:  # so that each is freed once it is encoded
            is_written, block = events.pop()
            if is_written:
                written += array.recoded(table, block)
            else:
                removed.append(ids_of(block))
        return Delta(written, torch.cat(removed), used)


def _keep_last(runtime: Runtime, events: list[tuple[bool, RowBlock]]) -> None:
    """Of each id."""
    if not events:
        return
    backwards = torch.cat([ids_of(block) for _, block in events]).flip(0)
    is_last = numbered(runtime, backwards) == torch.arange(len(backwards), device=runtime.device)
    for place, kept in enumerate(is_last.flip(0).split([len(block.ids) for _, block in events])):
        is_written, block = events[place]
        if len(places := kept.nonzero()[:, 0]) < len(kept):
            rows = Rows.of(runtime, block.rows).take(places) if is_written else block.rows
            events[place] = is_written, RowBlock(ids_of(block)[places], rows)
