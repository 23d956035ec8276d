"""A saved table's rows, in the form in which the table that takes them stores its own."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch

from wholestore.device.cpu import Runtime
from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.persist.stored.keyed import SavedKeys
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import read_stored
from wholestore.table.codecs import Plain
from wholestore.table.copies import encoded
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.table import RowBlock, Table


class SavedIds(Protocol):
    """Those of a saved table that are this rank's."""

    @property
    def ids(self) -> range | torch.Tensor: ...

    def covers(self, table: Table) -> bool:
        """Whether a load leaves none of the table's rows as it is."""

    def held_by(self, table: Table) -> "SavedIds":
        """Those that have a row there."""

    def includes(self, table: Table, ids: torch.Tensor) -> torch.Tensor:
        """For any of the saved ids, on the host, whether each is among those that it holds."""

    def place_in(self, table: Table) -> tuple[int, torch.Tensor] | None:
        """The first of their saved rows and the table's memory, if both have them in one run."""

    def blocks(
        self, runtime: Runtime, read: Callable[[range], torch.Tensor], step: int
    ) -> Iterator[RowBlock]:
        """Their rows, for which `read` gives at most `step` of the saved ones at a time."""


class SavedRange(NamedTuple):
    """As `SavedIds`."""

    ids: range
    total: int  # of all ranks

    @classmethod
    def of(cls, manifest: Manifest, array: str, table: Table) -> "SavedRange":
        total = manifest.layout(array)[1][0]
        return cls(range(total)[slice(*table.row_range)], total)

    def covers(self, table: Table) -> bool:
        return self.total >= table.count

    def held_by(self, table: Table) -> "SavedRange":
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


def as_stored(manifest: Manifest, array: str, table: Table, block: RowBlock) -> Iterator[RowBlock]:
    """From rows as they were saved. Only a cast is left to `Table.put`."""
    if (saved := manifest.codec(array)).name == table.codec.name:
        return iter([block])
    return encoded(table, [RowBlock(block.ids, saved.numbers(table.runtime, block.rows))])


def saved_blocks(manifest: Manifest, array: str, table: Table, own: SavedIds) -> Iterator[RowBlock]:
    row = manifest.stored_row(array)

    def read(span: range) -> torch.Tensor:
        rows = host_empty((len(span), *row.shape), row.dtype)
        read_stored(manifest, array, span.start, rows)
        return rows

    step = rows_per_chunk(64 + max(row.size, table.row.size))
    for block in own.blocks(table.runtime, read, step) if row.size else ():
        yield from as_stored(manifest, array, table, block)


def holds_saved_rows(manifest: Manifest, array: str, table: Table) -> bool:
    """This rank's, of a table that cannot be filled."""
    if table.count != manifest.layout(array)[1][0]:
        return False
    own: SavedIds = (
        SavedKeys.read(table.job, manifest, manifest.arrays[array]["keyed"]["held"])
        if table.keyed
        else SavedRange.of(manifest, array, table)
    )
    for ids, rows in saved_blocks(manifest, array, table, own):
        if isinstance(ids, range):
            ids = torch.arange(ids.start, ids.stop, device=table.runtime.device)
        slots = table.ids.slots_of(ids)
        if (slots < 0).any() or not as_bytes(table.take(slots)).cpu().equal(as_bytes(rows).cpu()):
            return False
    return True


def check_numbers(manifest: Manifest, array: str, table: Table, own: SavedIds) -> None:
    """Raises for those that the table's dtype or codec cannot hold."""
    saved, dtype = manifest.codec(array), table.row.dtype
    if table.codec in (saved, Plain(saved.decoded)) or not dtype.is_floating_point:
        return
    for _, rows in saved_blocks(manifest, array, table, own):  # which raises as it quantizes
        sizes = rows[: len(rows) * rows.is_floating_point()].double().abs_()
        if ((sizes > torch.finfo(dtype).max) & sizes.isfinite()).any():
            raise InvalidValueError(f"{array} has numbers that {dtype} cannot hold")
