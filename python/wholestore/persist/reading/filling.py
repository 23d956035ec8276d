"""Changing tables to a checkpoint's rows, so that another thread's lookup sees all or nothing."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch

from wholestore.bindings.gate import Gate
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import as_bytes
from wholestore.errors import InvalidValueError
from wholestore.persist.reading.refresh import Delta, Targets
from wholestore.persist.reading.restoring_keys import KeyRestorer
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.ids import OwnIds
from wholestore.table.codecs import Plain
from wholestore.table.table import Table, pausing_workers


class Filling:
    """Making it is collective, changes nothing, and raises if the saved keys do not fit.

    A table takes its delta if it has one, and otherwise all of its array, a block at a time.
    """

    def __init__(
        self,
        job: Job,
        operation: str,
        tables: Targets,
        deltas: Mapping[SavedArray, Delta | None],
        strict: bool = True,
    ) -> None:
        self._job, self._operation = job, operation
        self._deltas = {array: delta for array, delta in deltas.items() if delta is not None}
        changing = [array for array in tables if array not in deltas or array in self._deltas]
        # A table decides the keys, and its optimizer's state follows.
        self._tables = {
            a: tables[a] for a in sorted(changing, key=lambda a: tables[a].is_companion)
        }
        stand_ins = {array: table.stand_in() for array, table in self._tables.items()}
        self._own = {a: a.ids.claim(operation, t) for a, t in stand_ins.items() if a not in deltas}
        self._keys = KeyRestorer(operation, stand_ins, self._own, strict)
        with job.vote(operation):
            for array, own in self._own.items():
                _check_numbers(array, stand_ins[array], own)
            self._keys.plan(self._deltas)

    def run(self) -> None:
        """Collective. If it is cut short, the tables refuse use until they are loaded again."""
        job, operation, tables = self._job, self._operation, self._tables.values()
        if not tables:
            return job.barrier(operation)
        with pausing_workers(job, operation, tables), ExitStack() as closed:
            with job.vote(operation):  # after which no rank reads any rank's rows
                gate = Gate(*(table.gate for table in tables))
                closed.enter_context(gate.closed(operation, job.channel.timeout / 2))
                for table in tables:
                    if table.frozen and table.workers:
                        table.workers.shut_out()
                job.runtime.before_write()
                if isinstance(job.runtime, CudaRuntime):
                    job.runtime.backend.synchronize()  # lookups on other threads' streams
            self._keys.reserve()
            stand_ins = {array: table.begin_load() for array, table in self._tables.items()}
            self._keys.apply()
            with job.publishing(operation):
                for array, table in stand_ins.items():
                    if array in self._own:
                        _fill(array, table, self._own[array].held_by(table))
                    else:
                        for block in self._deltas[array].written:
                            table.put(block)
            for table in dict.fromkeys(tables):
                table.end_load()
        self._keys.restore_usage()


def _fill(array: SavedArray, table: Table, own: OwnIds) -> None:
    if own.covers(table):
        table.shards.discard()
    array.fill(table, own)


def holds_saved_rows(array: SavedArray, table: Table) -> bool:
    """This rank's, of a table that cannot be filled."""
    if table.count != array.count:
        return False
    for ids, rows in array.blocks(table, array.ids.own(table)):
        if isinstance(ids, range):
            ids = torch.arange(ids.start, ids.stop, device=table.runtime.device)
        slots = table.ids.slots_of(ids)
        if (slots < 0).any() or not as_bytes(table.take(slots)).cpu().equal(as_bytes(rows).cpu()):
            return False
    return True


def _check_numbers(array: SavedArray, table: Table, own: OwnIds) -> None:
    """Raises for those that the table's dtype or codec cannot hold."""
    saved, dtype = array.codec, table.row.dtype
    if table.codec in (saved, Plain(saved.decoded)) or not dtype.is_floating_point:
        return
    for _, rows in array.blocks(table, own):  # which raises as it quantizes
        sizes = rows[: len(rows) * rows.is_floating_point()].double().abs_()
        if ((sizes > torch.finfo(dtype).max) & sizes.isfinite()).any():
            raise InvalidValueError(f"{array} has numbers that {dtype} cannot hold")
