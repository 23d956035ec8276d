"""The ids of a saved array's rows. They are the rows' numbers, unless they are `SavedKeys`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Place, Placement
from wholestore.memory.row_format import RowFormat
from wholestore.persist.stored.data_files import DataFiles
from wholestore.table.codecs import Codec
from wholestore.table.ids.ids import Ids
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.table import RowBlock, Table

INT64, NO_VALUES = RowFormat(torch.int64, ()), RowFormat(torch.uint8, (0,))


class OwnIds(Protocol):
    """Those of a saved table that are this rank's."""

    @property
    def ids(self) -> range | torch.Tensor: ...

    def covers(self, table: Table) -> bool:
        """Whether a load leaves none of the table's rows as it is."""

    def held_by(self, table: Table) -> "OwnIds":
        """Those that have a row there."""

    def includes(self, table: Table, ids: torch.Tensor) -> torch.Tensor:
        """For any of the saved ids, on the host, whether each is among those that it holds."""

    def place_in(self, table: Table) -> tuple[int, torch.Tensor] | None:
        """The first of their saved rows and the table's memory, if both have them in one run."""

    def blocks(
        self, runtime: Runtime, read: Callable[[range], torch.Tensor], step: int
    ) -> Iterator[RowBlock]:
        """Their rows, for which `read` gives at most `step` of the saved ones at a time."""


class OwnRange(NamedTuple):
    """As `OwnIds`."""

    ids: range
    total: int  # of all ranks

    def covers(self, table: Table) -> bool:
        return self.total >= table.count

    def held_by(self, table: Table) -> "OwnRange":
        return self

    def includes(self, table: Table, ids: torch.Tensor) -> torch.Tensor:
        return (self.ids.start <= ids) & (ids < self.ids.stop)

    def place_in(self, table: Table) -> tuple[int, torch.Tensor] | None:
        view = table.stored_view(table.ids.listing())
        return None if view is None else (self.ids.start, view[: len(self.ids)])

    def blocks(
        self, runtime: Runtime, read: Callable[[range], torch.Tensor], step: int
    ) -> Iterator[RowBlock]:
        for first in range(0, len(self.ids), step):
            yield RowBlock(span := self.ids[first : first + step], read(span))


class SavedIds:
    keyed, only_fills = False, "was saved as no keyed table, and fills no keyed table"
    capacity: int | None = None
    arrays: Sequence[str] = ()  # that hold them
    waiting_arrays: Sequence[str] = ()  # those of them for keys that await admission

    def __init__(self, name: str, entries: Mapping[str, Any], data: DataFiles) -> None:
        self.name, self._data = name, data
        self.count: int = [*entries[name]["shape"], 1][0]  # a 0-d array is stored as one row

    @property
    def numbering(self) -> object:
        """What two saves must share, for one step of history to lead from one to the other."""
        return self.count

    def marked(self) -> list[Any]:
        """The entries that go into the array's mark, beside its own."""
        return []

    def check(self, history: Sequence[Any]) -> None:
        """Raises unless they are well formed, and fit those pieces of the array's history."""

    def own(self, table: Table) -> OwnIds:
        return OwnRange(range(self.count)[slice(*table.row_range)], self.count)

    def claim(self, operation: str, table: Table) -> OwnIds:
        """Collective. Those of this rank's that a load into the table takes."""
        return self.own(table)

    def new_table(
        self,
        job: Job,
        codec: Codec,
        partition: Partition,
        placement: Placement,
        asked: tuple[str, str | Place],
    ) -> Table:
        """Collective. One to load them into. `asked` is the type and location of `placement`."""
        return Table.numbered(job, "open", placement, partition, codec)

    def fixed(self, job: Job, partition: Partition) -> Ids:
        """For a table whose rows stay in the files."""
        return RangeIds(job, partition)

    def open(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """What gives the ids of ascending places among the rows. It outlasts the files' names."""
        return lambda places: places

    def own_pieces(self, table: Table, pieces: Sequence[Any], row: RowFormat) -> list[RowBlock]:
        """Collective. This rank's ids among pieces of the history, with values of that format."""
        if not pieces:
            return []
        with table.job.vote("load"):
            found = (each for piece in pieces for each in self._share_of(table, piece, row))
            return [RowBlock(*map(table.runtime.upload, each)) for each in found]

    def _share_of(
        self, table: Table, piece: Mapping[str, Any], row: RowFormat
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        (first, end), count = table.row_range, piece["count"]
        if piece["rows"][0] < end and first < piece["rows"][1]:
            ids = self._data.numbers(piece["ids"], count, range(count)).add_(piece["origin"])
            if (ids[1:] <= ids[:-1]).any():
                raise InvalidValueError(f"the changes of {self.name} are out of order")
            span = range(*ids.numpy().searchsorted([first, end]).tolist())
            yield ids[span.start : span.stop], self._data.rows(piece["values"], row, count, span)


def ids_of(block: RowBlock) -> torch.Tensor:
    assert isinstance(block.ids, torch.Tensor)
    return block.ids
