"""Rows by key. A key without a row reads as zeros."""

import weakref
from collections.abc import Callable, Sequence

import torch

from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Served
from wholestore.exchange.keys import KeyExchange, KeyOwners, KeyRoute
from wholestore.exchange.meter import Meter
from wholestore.exchange.write import WriteExchange
from wholestore.memory.row_format import RowFormat, is_fused, narrower
from wholestore.memory.rows import NEGATIVE
from wholestore.store.keyed.admission import Arrival, admit
from wholestore.store.keyed.key_set import KeySet
from wholestore.store.keyed.slots import Column
from wholestore.store.source import Plan, Write, afterwards


class KeyedSource:
    """A lone rank reads without a plan. Whatever may insert keys needs one."""

    def __init__(self, name: str, key_set: KeySet, column: Column, meter: Meter) -> None:
        self._name, self.key_set, self.column, self._meter = name, key_set, column, meter
        self._alone = key_set.job.size == 1
        weak = weakref.proxy(key_set)  # steps remember an exchange, and must not keep the keys
        self.exchange = KeyExchange(KeyOwners(key_set.job, meter), lambda k: weak.trained_slots(k))

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        if skips:
            raise InvalidValueError("a keyed table has no skip_negative, since -1 too is a key")
        self.plan_read(ids, out, plan)

    def plan_read(
        self, keys: torch.Tensor, out: torch.Tensor, plan: Plan | None
    ) -> Callable[[], Sequence[torch.Tensor]]:
        """Returns what gives this rank's keys of all ranks' calls, once they have arrived."""
        self._check_usable()
        if self._alone:
            slots = self.key_set.job.runtime.empty(keys.shape, torch.int64)
            afterwards(plan, lambda: self._read_own(keys, out, slots))
            self._meter.count_own(keys.numel())
            return lambda: [keys]
        assert plan is not None
        wire = self.column.row
        if is_fused(wire.dtype, out.dtype):
            wire = RowFormat(narrower(wire.dtype, out.dtype), wire.shape)
        plan.vote.signature += f"{self._name}, rows as {wire.dtype}; "
        served = Served(lambda own, rows: self._read_own(own, rows, own), self.column.rows, wire)
        fetch = self.exchange.fetch(served, keys, out, 0)
        plan.fetches.append(fetch)
        plan.last_steps.append(lambda: fetch.expand(out))
        return fetch.arrived

    def write(self, write: Write, plan: Plan | None) -> None:
        assert plan is not None
        self._check_usable()
        plan.vote.signature += self._name
        operation, slots = plan.vote.operation, self.key_set.slots

        def insert(*keys: torch.Tensor) -> None:
            admit(operation, [Arrival(self.key_set, lambda: keys, written=self.column)])

        def write_own(keys: torch.Tensor, values: torch.Tensor) -> None:
            with slots.lock():
                self.column.rows.prepare_write(slots.find(keys), values, write.adds)()

        def write_alone() -> None:
            insert(write.ids)
            with self.key_set.job.vote(operation):
                write_own(write.ids, write.values)
            self._meter.count_own(write.ids.numel())

        if self._alone:
            return plan.writes.append(write_alone)
        route = KeyRoute(self.exchange.owners, write.ids)
        exchange = WriteExchange(plan.vote, route, self.column.row, write.values, write.adds)

        def write_at_owners() -> None:
            parts = exchange.deliver(operation)
            insert(*(keys for keys, _ in parts))
            with self.key_set.job.vote(operation):
                for part in parts:
                    write_own(*part)

        plan.writes.append(write_at_owners)

    def _check_usable(self) -> None:
        self.key_set.slots.check_intact()
        if self.key_set.job.runtime.capturing():
            raise InvalidValueError("a CUDA graph cannot hold a keyed table, whose index moves")

    def _read_own(self, keys: torch.Tensor, out: torch.Tensor, slots: torch.Tensor) -> None:
        with self.key_set.slots.lock():
            self.column.rows.gather(self.key_set.slots.find(keys, slots), out, NEGATIVE)


class TrainingSource:
    """Inserts the keys that it reads. With `until_step` they stay until the optimizer's step."""

    def __init__(self, source: KeyedSource, until_step: bool) -> None:
        self._source, self._until_step = source, until_step

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        assert plan is not None
        plan.vote.signature += "inserting into "
        arrived = self._source.plan_read(ids, out, plan)
        plan.arrivals.append(Arrival(self._source.key_set, arrived, self._until_step))

    def write(self, write: Write, plan: Plan | None) -> None:
        self._source.write(write, plan)
