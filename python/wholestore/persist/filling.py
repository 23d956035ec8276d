"""Filling tables with a checkpoint's rows, a block at a time."""

import itertools
from collections.abc import Iterator, Mapping

import torch

from wholestore.comm.job import Job
from wholestore.device.host import as_bytes, host_empty
from wholestore.errors import InvalidValueError
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.persist.keyed import (
    SavedKeys,
    add_state_keys,
    count_lacking,
    own_saved_keys,
    restore_keys,
)
from wholestore.persist.manifest import Manifest
from wholestore.persist.parts import read_array, read_stored
from wholestore.store.table import RowBlock, Table
from wholestore.tensor.create import rows_per_chunk
from wholestore.tensor.keyed import keys_of


class Filling:
    """Making it is collective, changes nothing, and raises if the saved keys do not fit."""

    def __init__(
        self,
        job: Job,
        operation: str,
        manifest: Manifest,
        tables: Mapping[str, Table],
        strict: bool = True,
    ) -> None:
        self._job, self._operation, self._manifest = job, operation, manifest
        # A table decides the keys, and its optimizer's state follows.
        self._tables = dict(sorted(tables.items(), key=lambda pair: pair[1].is_companion))
        self._keys: dict[str, SavedKeys] = {}
        self._adding: set[str] = set()  # states that bring their keys into the table
        keyed = {array: table.stand_in() for array, table in self._tables.items() if table.keyed}
        decided = {table.ids for table in keyed.values() if not table.is_companion}
        for array, table in keyed.items():
            self._keys[array] = own_saved_keys(operation, manifest, array, table)
            # A warm start may have left the table out, and then must not change it.
            if table.ids not in decided and strict and not keys_of(table).frozen:
                self._adding.add(array)
                needed = table.count + count_lacking(operation, table, self._keys[array])
                if needed > (keys_of(table).rules.capacity or needed):
                    raise InvalidValueError(
                        f"{operation}: the keys of {array} and those of its table are more than "
                        "the capacity; load the table and its optimizer in one call"
                    )
        for array, table in tables.items():
            if manifest.layout(array)[0] != table.row.dtype and table.row.dtype.is_floating_point:
                with job.vote(operation):
                    _check_range(manifest, array, table, self._keys.get(array))

    def run(self) -> None:
        """Collective. If it is cut short, the tables refuse use until they are loaded again."""
        operation, manifest = self._operation, self._manifest
        stand_ins = {array: table.begin_load() for array, table in self._tables.items()}
        for array, saved in self._keys.items():
            if stand_ins[array].is_companion:
                add_state_keys(operation, stand_ins[array], saved, array in self._adding)
            else:
                restore_keys(operation, manifest, array, stand_ins[array], saved)
        with self._job.publishing(operation):
            for array, table in stand_ins.items():
                _fill(manifest, array, table, self._keys.get(array))
        for table in dict.fromkeys(self._tables.values()):
            table.end_load()


def holds_saved_rows(manifest: Manifest, array: str, table: Table) -> bool:
    """This rank's, of a table that cannot be filled."""
    saved = manifest.codec(array)
    if table.codec.name != (saved and saved.name) or table.count != manifest.layout(array)[1][0]:
        return False
    keys = None
    if table.keyed:
        keys = SavedKeys.read(table.job, manifest, manifest.arrays[array]["keyed"]["held"])
    for ids, rows in _saved_blocks(manifest, array, table, keys):
        if isinstance(ids, range):
            ids = torch.arange(ids.start, ids.stop, device=table.runtime.device)
        slots = table.ids.slots_of(ids)
        if (slots < 0).any() or not as_bytes(table.take(slots)).cpu().equal(as_bytes(rows).cpu()):
            return False
    return True


def _check_range(manifest: Manifest, array: str, table: Table, keys: SavedKeys | None) -> None:
    largest = torch.finfo(table.row.dtype).max
    for _, rows in _saved_blocks(manifest, array, table, keys):
        sizes = rows.double().abs_()
        if ((sizes > largest) & sizes.isfinite()).any():
            raise InvalidValueError(f"{array} has numbers that {table.row.dtype} cannot hold")


def _fill(manifest: Manifest, array: str, table: Table, keys: SavedKeys | None) -> None:
    (first, end), (dtype, shape) = table.row_range, manifest.layout(array)
    if keys is None and dtype == table.row.dtype:  # straight into the table's memory
        table.await_writes_to_host()
        own = table.shards.own_tensor(max(0, min(end, shape[0]) - first))
        return (read_stored if table.codec.name else read_array)(manifest, array, first, own)
    if keys is not None:
        keys = keys.among(table.ids.slots_of(keys.keys) >= 0)
    for block in _saved_blocks(manifest, array, table, keys):
        table.put(block)


def _saved_blocks(
    manifest: Manifest, array: str, table: Table, keys: SavedKeys | None
) -> Iterator[RowBlock]:
    """This rank's. Quantized rows stay so for a quantized table."""
    dtype, (count, *shape) = manifest.layout(array)
    row = manifest.stored_row(array) if table.codec.name else RowFormat(dtype, tuple(shape))
    step, runtime = rows_per_chunk(64 + row.size), table.runtime

    def read(span: range) -> torch.Tensor:
        rows = host_empty((len(span), *row.shape), row.dtype)
        (read_stored if table.codec.name else read_array)(manifest, array, span.start, rows)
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
