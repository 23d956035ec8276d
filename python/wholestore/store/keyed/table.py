"""A table whose partition follows its keys: a rank's rows are its slots, in their order."""

import functools
import math
from typing import NoReturn

import torch

from wholestore.bindings.constants import TALLY_SHAPE
from wholestore.bindings.rows import fill_normal
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidTypeError
from wholestore.exchange.meter import Meter
from wholestore.memory.additions import Additions
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import BYTES, RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.memory.storage import Storage
from wholestore.store.contents import Caching, Contents
from wholestore.store.keyed.key_set import KeySet
from wholestore.store.keyed.slots import Column, Initial, zeros
from wholestore.store.keyed.source import KeyedSource, TrainingSource
from wholestore.store.source import RowSource
from wholestore.store.table import Table

_NO_WORKERS = "a worker process cannot use a keyed table, whose rows move; use no workers"


class KeyedTable(Table):
    """A column of a `KeySet`. Make it with `over`."""

    keyed = True

    def __init__(self, key_set: KeySet, column: Column, location: str) -> None:
        job, self._in_worker = key_set.job, False
        self._counters = job.runtime.empty(TALLY_SHAPE, torch.int64).zero_()
        self._meter = Meter(job, column.row.size, self._counters)
        self._source = KeyedSource(f"table {job.tables_made}", key_set, column, self._meter)
        placement = Placement("distributed", location)
        super().__init__(job, "", placement, key_set.partition, column.row, self._storage())
        key_set.tables.add(self)

    @classmethod
    def over(
        cls, operation: str, key_set: KeySet, location: str, row: RowFormat, initial: Initial
    ) -> "KeyedTable":
        """Collective."""
        with key_set.job.vote(operation):
            column = key_set.slots.column(location, row, initial)
        return cls(key_set, column, location)

    def beside(self, operation: str, row: RowFormat, value: float) -> "KeyedTable":
        """Collective. A table with the same keys, in which a new key's row is full of `value`."""
        initial: Initial = (lambda rows, _: rows.fill_(value)) if value else zeros
        return self.over(operation, self.key_set, self.placement.location, row, initial)

    @property
    def source(self) -> KeyedSource:
        self.contents()  # which raises if it is closed
        return self._source

    @property
    def key_set(self) -> KeySet:
        return self.source.key_set

    def source_for_training(self, until_step: bool) -> RowSource:
        return self.source if self.frozen else TrainingSource(self.source, until_step)

    def end_step(self) -> None:
        self.key_set.step_began = None

    def follow_keys(self) -> None:
        if not self.closed:
            self.partition = self._source.key_set.partition
            self.row_range = self.partition.range_of(self.job.rank)
            self._contents = self._over(self._storage())

    def close(self) -> None:
        super().close()
        vars(self).pop("_source", None)

    def leave_to_parent(self) -> None:
        super().leave_to_parent()
        self._contents, self._in_worker = None, True

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(_NO_WORKERS)

    def _reopen(self) -> Contents:
        if self._in_worker:
            raise InvalidTypeError(_NO_WORKERS)
        return super()._reopen()

    def _storage(self) -> Storage:
        source = self._source
        own = source.column.block(source.key_set.slots.count)
        return Storage(own, [own], source.exchange.owners.starts, None, self._counters)

    def _over(self, storage: Storage) -> Contents:
        source, (first, end) = self._source, self.row_range
        shard = Rows.at(self.runtime, self.row, end - first, storage.own.address, storage)
        shard.view.on_host = self.placement.location == "cpu"
        shard.view.row_ids = source.key_set.slots.keys
        exchange = source.exchange
        return Contents(
            storage,
            shard,
            shard,
            exchange,
            self._meter,
            source,
            source,
            Caching(),
            Additions(self.job, self.placement, None),
        )


def normal_rows(key_set: KeySet, row: RowFormat) -> Initial:
    """Those that `create_embedding` gives for the same seed and ids."""
    if not (row.dtype.is_floating_point or row.dtype.is_complex) or row.size == 0:
        return zeros
    deviation = (math.prod(row.shape) * (2 if row.dtype.is_complex else 1)) ** -0.5
    return functools.partial(_fill_normal, key_set, key_set.job.runtime, deviation)


def _fill_normal(
    key_set: KeySet, runtime: Runtime, deviation: float, rows: torch.Tensor, keys: torch.Tensor
) -> None:
    floats = runtime.empty(rows.shape, torch.float32) if element_of(rows.dtype) == BYTES else rows
    view = Rows.of(runtime, floats).view
    view.row_ids = keys
    fill_normal(runtime.backend, view, key_set.seed, 0, deviation)
    if floats is not rows:
        rows.copy_(floats)
