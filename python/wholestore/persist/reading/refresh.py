"""Reading just the steps of a table's history that a copy of it has yet to take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wholestore.comm.job import Job
from wholestore.comm.transport import Payload
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError, OutOfMemoryError
from wholestore.exchange.keys import numbered, owners_of
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.persist.reading.saved_rows import as_stored
from wholestore.persist.stored.checked import CheckedFiles
from wholestore.persist.stored.history import Step, mark_of, marks_of
from wholestore.persist.stored.manifest import Manifest
from wholestore.table.front.keyed_tensor import keys_of
from wholestore.table.origins import Origin
from wholestore.table.table import RowBlock, Table

_NUMBER, _NOTHING = RowFormat(torch.int64, ()), RowFormat(torch.uint8, (0,))


class Delta(NamedTuple):
    """This rank's, on its device. An id is written once or removed, and never both."""

    written: list[RowBlock]  # as the table stores them
    removed: torch.Tensor
    used: list[RowBlock]  # keys with their usage, of which the later counts


class Standing(NamedTuple):
    """How a load's tables stand to the checkpoint."""

    fixed: list[str]  # frozen, and with no claim to other rows than they have
    steps: dict[str, list[Step]]  # that each of those lacks which hold an earlier save


def raise_frozen_capacities(manifest: Manifest, tables: Mapping[str, Table]) -> None:
    """Of the copies that the folder has outgrown, since those refuse `resize`."""
    for array, table in tables.items():
        count = manifest.layout(array)[1][0]
        is_outgrown = table.frozen and count > (table.stand_in().ids.capacity or count)
        if is_outgrown and table.origins.follows(manifest.folder, marks_of(manifest.arrays, array)):
            capacity = manifest.arrays[array]["keyed"]["capacity"] or count
            keys_of(table.stand_in()).raise_capacity(capacity)


def standing_of(job: Job, manifest: Manifest, tables: Mapping[str, Table]) -> Standing:
    """Collective."""
    outcomes = {}
    with job.vote("load") as vote:
        for array, table in tables.items():
            its = marks_of(manifest.arrays, array)
            held = table.origins.marks(table.stamp) if takes_all(manifest, array, table) else ()
            start = max((place for place, mark in enumerate(its) if mark in held), default=-1)
            can_change = not table.frozen or (
                table.workers is not None
                and table.origins.follows(manifest.folder, its)
                and not table.workers.are_reading()
            )
            outcomes[array] = vote.greatest(not can_change, start, -start)
    fixed, steps = [], {}
    for array, outcome in outcomes.items():
        is_fixed, start, negative_start = outcome.value
        lacking = (history := manifest.arrays[array].get("history", []))[start:]
        has_rows = all("values" in piece for step in lacking for piece in step["written"])
        if is_fixed and not (start == -negative_start == len(history)):
            fixed.append(array)
        elif 0 <= start == -negative_start and has_rows:
            steps[array] = lacking
    return Standing(fixed, steps)


def note_origin(manifest: Manifest, array: str, table: Table) -> None:
    """Of a table that has just been found or made to hold the array."""
    stamp = table.stamp if takes_all(manifest, array, table) else None
    table.origins.add(manifest.folder, Origin(mark_of(manifest.arrays, array), stamp, True))


def takes_all(manifest: Manifest, array: str, table: Table) -> bool:
    """Whether a load leaves out no row, and rounds only by quantizing."""
    dtype, (count, *_) = manifest.layout(array)
    return not table.codec.casts(dtype) and table.stand_in().ids.takes_all(count)


def read_deltas(
    manifest: Manifest, tables: Mapping[str, Table], steps: Mapping[str, list[Step]]
) -> dict[str, Delta | None]:
    """Collective. It changes nothing. None is for a table that holds the save already.

    One that is left out has to be loaded in full.
    """
    files, deltas = CheckedFiles(manifest), dict[str, Delta | None]()
    held: dict[str, Delta | None] = {array: None for array in tables if steps.get(array) == []}
    followed = set()  # an optimizer's state can follow only where its table's keys do
    try:
        for array in sorted(
            filter(steps.get, tables), key=lambda array: tables[array].is_companion
        ):
            table = tables[array]
            if not (table.keyed and table.is_companion) or table.ids in followed:
                deltas[array] = _DeltaReader(files, manifest, array, table).read(steps[array])
                followed.add(table.ids)
    except OutOfMemoryError:
        return held  # since a full load takes the rows a few at a time
    return held | deltas


class _DeltaReader:
    def __init__(self, files: CheckedFiles, manifest: Manifest, array: str, table: Table) -> None:
        self._files, self._manifest, self._array, self._table = files, manifest, array, table
        self._job, self._runtime = table.job, table.runtime

    def read(self, steps: Sequence[Step]) -> Delta:
        table, row = self._table, self._manifest.stored_row(self._array)
        has_usage = table.stand_in().ids.capacity is not None and not table.is_companion
        events, used = list[tuple[bool, RowBlock]](), list[RowBlock]()
        for step in steps:
            events += ((True, block) for block in self._blocks(step["written"], row))
            # Also for an optimizer's state, whose earlier rows go with their keys.
            events += ((False, block) for block in self._blocks(step["removed"], _NOTHING))
            if has_usage:
                used += self._blocks(step["used"], _NUMBER)
        with self._job.vote("load"):
            if len(steps) > 1:
                _keep_last(self._runtime, events)
            written, removed = list[RowBlock](), [self._runtime.empty((0,), torch.int64)]
            while events:  # so that each is freed once it is encoded
                is_written, block = events.pop()
                if is_written:
                    written += as_stored(self._manifest, self._array, table, block)
                else:
                    removed.append(ids_of(block))
            return Delta(written, torch.cat(removed), used)

    def _blocks(self, pieces: Sequence[Any], row: RowFormat) -> list[RowBlock]:
        """Collective. Those of this rank's ids."""
        job, entry = self._job, self._manifest.arrays[self._array]
        if not pieces:
            return []
        savers = len(entry["keyed"]["held"]["counts"]) if self._table.keyed else 0
        with job.vote("load"):
            found = self._share_of(pieces, row, savers) if savers else self._within(pieces, row)
            blocks = [RowBlock(*map(self._runtime.upload, each)) for each in found]
        return [_to_owners(job, blocks, row)] if savers % job.size else blocks

    def _within(
        self, pieces: Sequence[Any], row: RowFormat
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The numbered rows in this rank's range."""
        first, end = self._table.row_range
        for piece in pieces:
            if piece["rows"][0] < end and first < piece["rows"][1]:
                count = piece["count"]
                ids = self._files.numbers(piece["ids"], count, range(count)).add_(piece["origin"])
                if (ids[1:] <= ids[:-1]).any():
                    raise InvalidValueError(f"the changes of {self._array} are out of order")
                span = range(*ids.numpy().searchsorted([first, end]).tolist())
                rows = self._files.rows(piece["values"], row, count, span)
                yield ids[span.start : span.stop], rows

    def _share_of(
        self, pieces: Sequence[Any], row: RowFormat, savers: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Ranks whose range of the hash overlaps a saving rank's divide its pieces among them."""
        rank, size = self._job.rank, self._job.size
        for piece in pieces:
            count, bounds = (
                piece["count"],
                (r * savers - piece["rank"] * size for r in (rank, rank + 1)),
            )
            if span := range(*(count * min(max(bound, 0), size) // size for bound in bounds)):
                keys = self._files.numbers(piece["ids"], count, span)
                if row is _NOTHING:
                    yield keys, keys.new_empty((len(keys), 0), dtype=row.dtype)
                else:
                    yield keys, self._files.rows(piece["values"], row, count, span)


def _to_owners(job: Job, blocks: list[RowBlock], row: RowFormat) -> RowBlock:
    """Collective."""
    runtime = job.runtime

    def room(count: int) -> list[torch.Tensor]:
        return [runtime.empty((count, *each.shape), each.dtype) for each in (_NUMBER, row)]

    with job.vote("load") as vote:
        keys = torch.cat([room(0)[0], *map(ids_of, blocks)])
        owners, order = owners_of(job, keys).sort()
        sent, places, start = room(len(keys)), order.argsort(), 0
        sent[0].copy_(keys[order])
        for _, rows in blocks if row.size else ():
            Rows.of(runtime, sent[1]).scatter(
                places[start : (start := start + len(rows))], rows, True
            )
        counts = owners.bincount(minlength=job.size).tolist()
        arrivals = vote.send_counts(counts)
    blocks.clear()
    with job.vote("load"):
        received = room(sum(arrivals.value))
    payloads = [
        Payload(out, counts, into, arrivals.value, each.size)
        for out, into, each in zip(sent, received, (_NUMBER, row), strict=True)
        if each.size
    ]
    with job.channel.committed("load"):
        job.transport.start("load", payloads)()
    return RowBlock(*received)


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


def ids_of(block: RowBlock) -> torch.Tensor:
    assert isinstance(block.ids, torch.Tensor)
    return block.ids
