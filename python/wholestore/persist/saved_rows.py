"""A saved table's rows, in the form in which the table that takes them stores its own."""

import itertools
from collections.abc import Iterator

import torch

from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.memory.rows import Rows
from wholestore.persist.keyed import SavedKeys
from wholestore.persist.manifest import Manifest
from wholestore.persist.parts import read_stored
from wholestore.store.copies import encoded
from wholestore.store.table import RowBlock, Table
from wholestore.tensor.create import rows_per_chunk


def has_same_codec(manifest: Manifest, array: str, table: Table) -> bool:
    saved = manifest.codec(array)
    return table.codec.name == (saved and saved.name)


def as_stored(manifest: Manifest, array: str, table: Table, block: RowBlock) -> Iterator[RowBlock]:
    """From rows as they were saved. Only a cast is left to `Table.put`."""
    if has_same_codec(manifest, array, table):
        return iter([block])
    if (saved := manifest.codec(array)) is not None:
        runtime, count = table.runtime, len(block.rows)
        numbers = runtime.empty((count, *saved.decoded.shape), saved.decoded.dtype)
        places = torch.arange(count, device=runtime.device)
        saved.decode(Rows.of(runtime, runtime.upload(block.rows)), places, numbers)
        block = RowBlock(block.ids, numbers)
    return encoded(table, [block])


def saved_blocks(
    manifest: Manifest, array: str, table: Table, keys: SavedKeys | None
) -> Iterator[RowBlock]:
    """This rank's."""
    for block in _as_saved(manifest, array, table, keys):
        yield from as_stored(manifest, array, table, block)


def holds_saved_rows(manifest: Manifest, array: str, table: Table) -> bool:
    """This rank's, of a table that cannot be filled."""
    if table.count != manifest.layout(array)[1][0]:
        return False
    keys = None
    if table.keyed:
        keys = SavedKeys.read(table.job, manifest, manifest.arrays[array]["keyed"]["held"])
    for ids, rows in saved_blocks(manifest, array, table, keys):
        if isinstance(ids, range):
            ids = torch.arange(ids.start, ids.stop, device=table.runtime.device)
        slots = table.ids.slots_of(ids)
        if (slots < 0).any() or not as_bytes(table.take(slots)).cpu().equal(as_bytes(rows).cpu()):
            return False
    return True


def check_numbers(manifest: Manifest, array: str, table: Table, keys: SavedKeys | None) -> None:
    """Raises for those that the table's dtype or codec cannot hold."""
    quantizes = table.codec.name is not None and not has_same_codec(manifest, array, table)
    dtype = table.row.dtype
    if not (quantizes or (dtype != manifest.layout(array)[0] and dtype.is_floating_point)):
        return
    for _, rows in saved_blocks(manifest, array, table, keys):  # which raises as it quantizes
        sizes = rows[: 0 if quantizes else None].double().abs_()
        if ((sizes > torch.finfo(dtype).max) & sizes.isfinite()).any():
            raise InvalidValueError(f"{array} has numbers that {dtype} cannot hold")


def _as_saved(
    manifest: Manifest, array: str, table: Table, keys: SavedKeys | None
) -> Iterator[RowBlock]:
    row, count = manifest.stored_row(array), manifest.layout(array)[1][0]
    step, runtime = rows_per_chunk(64 + max(row.size, table.row.size)), table.runtime

    def read(span: range) -> torch.Tensor:
        read_stored(
            manifest, array, span.start, rows := host_empty((len(span), *row.shape), row.dtype)
        )
        return rows

    if keys is None:
        own = range(count)[slice(*table.row_range)]
        for first in range(0, len(own) if row.size else 0, step):
            yield RowBlock(span := own[first : first + step], read(span))
        return
    firsts = torch.arange(0, count + step, step, device=runtime.device)
    bounds = torch.searchsorted(keys.places, firsts).tolist()
    for low, high in itertools.pairwise(bounds):
        if low < high and row.size:
            places = keys.places[low:high]
            rows = read(span := range(int(places[0]), int(places[-1]) + 1))
            chosen = Rows.of(runtime, runtime.upload(rows)).take(places - span.start)
            yield RowBlock(keys.keys[low:high], chosen)
