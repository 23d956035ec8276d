"""Changing tables to a checkpoint's rows, so that another thread's lookup sees all or nothing."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from wholestore.bindings.gate import Gate
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import InvalidValueError
from wholestore.persist.reading.refresh import Delta
from wholestore.persist.reading.restoring_keys import KeyDeltas
from wholestore.persist.reading.saved_rows import (
    SavedIds,
    SavedRange,
    as_stored,
    check_numbers,
    saved_blocks,
)
from wholestore.persist.stored.keyed import (
    SavedKeys,
    add_state_keys,
    count_lacking,
    own_saved_keys,
    restore_keys,
)
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import log_of, read_stored
from wholestore.table.front.keyed_tensor import keys_of
from wholestore.table.table import RowBlock, Table


class Filling:
    """Making it is collective, changes nothing, and raises if the saved keys do not fit.

    A table takes its delta if it has one, and otherwise all of its array, a block at a time.
    """

    def __init__(
        self,
        job: Job,
        operation: str,
        manifest: Manifest,
        tables: Mapping[str, Table],
        deltas: Mapping[str, Delta | None],
        strict: bool = True,
    ) -> None:
        self._job, self._operation, self._manifest = job, operation, manifest
        self._deltas = {array: delta for array, delta in deltas.items() if delta is not None}
        tables = {a: table for a, table in tables.items() if a not in deltas or a in self._deltas}
        # A table decides the keys, and its optimizer's state follows.
        self._tables = dict(sorted(tables.items(), key=lambda pair: pair[1].is_companion))
        self._keys: dict[str, SavedKeys] = {}
        self._adding: set[str] = set()  # states that bring their keys into the table
        keyed = {array: table.stand_in() for array, table in self._tables.items() if table.keyed}
        deciding = {array: table for array, table in keyed.items() if not table.is_companion}
        decided = {table.ids for table in deciding.values()}
        for array, table in keyed.items():
            if array in deltas:
                continue
            self._keys[array] = own_saved_keys(operation, manifest, array, table)
            # A warm start may have left the table out, and then must not change it.
            if table.ids not in decided and strict and not keys_of(table).frozen:
                self._adding.add(array)
                needed = table.count + count_lacking(operation, table, self._keys[array])
                if not table.ids.takes_all(needed):
                    raise InvalidValueError(
                        f"{operation}: the keys of {array} and those of its table are more than "
                        "the capacity; load the table and its optimizer in one call"
                    )
        with job.vote(operation):
            for array in (array for array in tables if array not in deltas):
                table = tables[array].stand_in()
                check_numbers(manifest, array, table, self._saved_ids(array, table))
            following = [
                (a, table, self._deltas[a]) for a, table in deciding.items() if a in deltas
            ]
            self._key_deltas = KeyDeltas(operation, manifest, following)

    def run(self) -> None:
        """Collective. If it is cut short, the tables refuse use until they are loaded again."""
        job, operation, tables = self._job, self._operation, self._tables.values()
        if not tables:
            return job.barrier(operation)
        with ExitStack() as closed:
            with job.vote(operation):  # after which no rank reads any rank's rows
                gate = Gate(*(table.gate for table in tables))
                closed.enter_context(gate.closed(operation, job.channel.timeout / 2))
                for workers in (table.workers for table in tables if table.workers):
                    workers.shut_out()
                job.runtime.before_write()
                if isinstance(job.runtime, CudaRuntime):
                    job.runtime.backend.synchronize()  # lookups on other threads' streams
            self._key_deltas.reserve()
            self._fill({array: table.begin_load() for array, table in self._tables.items()})
            for table in dict.fromkeys(tables):
                table.end_load()
        self._key_deltas.restore_usage()

    def _saved_ids(self, array: str, table: Table) -> SavedIds:
        return self._keys[array] if table.keyed else SavedRange.of(self._manifest, array, table)

    def _fill(self, stand_ins: Mapping[str, Table]) -> None:
        operation, manifest = self._operation, self._manifest
        self._key_deltas.apply()
        for array, saved in self._keys.items():
            if stand_ins[array].is_companion:
                add_state_keys(operation, stand_ins[array], saved, array in self._adding)
            else:
                restore_keys(operation, manifest, array, stand_ins[array], saved)
        with self._job.publishing(operation):
            for array, table in stand_ins.items():
                if array not in self._deltas:
                    _fill(manifest, array, table, self._saved_ids(array, table).held_by(table))
                    continue
                for block in self._deltas[array].written:
                    table.put(block)


def _fill(manifest: Manifest, array: str, table: Table, own: SavedIds) -> None:
    if own.covers(table):
        table.shards.discard()
    if "log" in manifest.arrays[array]:
        blocks = _blocks_of_log(manifest, array, table, own)
    elif manifest.codec(array) == table.codec and (place := own.place_in(table)) is not None:
        return read_stored(manifest, array, *place)
    else:
        blocks = saved_blocks(manifest, array, table, own)
    for block in blocks:
        table.put(block)


def _blocks_of_log(
    manifest: Manifest, array: str, table: Table, own: SavedIds
) -> Iterator[RowBlock]:
    """Of which the later counts. The shards take over the base, if they can."""
    log, shards = log_of(manifest, array), table.shards
    if not (log.codec.stored == shards.row and own.covers(table) and shards.take_over(log.base)):
        for block in log.unwritten(own.ids):
            yield from as_stored(manifest, array, table, block)
    for ids, rows in log.written(functools.partial(own.includes, table)):
        yield from as_stored(manifest, array, table, RowBlock(table.runtime.upload(ids), rows))
