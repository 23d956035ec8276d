"""Rows that the rank's processor reaches by itself."""

import functools

import torch

from wholestore.memory.rows import Rows
from wholestore.memory.write_locks import WriteLocks
from wholestore.table.sources.source import CallPlan, Write


class MappedSource:
    """`first` is the table's slot of the first of the rows."""

    def __init__(self, rows: Rows, locks: WriteLocks, first: int = 0) -> None:
        self.rows, self._locks, self._turns = rows, locks, locks.turns(first)

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        self.rows.gather(ids, out, skips)

    def write(self, write: Write, plan: CallPlan | None) -> None:
        """With a plan, it only allocates what it needs, and takes place as the plan starts."""
        (ids, values, adds, assume_unique), locks = write, self._locks
        if lock := locks.workers_lock:
            return lock.write_in_worker(self.rows.prepare_write(ids, values, adds, self._turns))
        shared = locks.has_company or locks.may_have_workers
        turns = self._turns if shared else None
        if plan is not None:
            prepared = self.rows.prepare_write(ids, values, adds, turns)
            in_turn = functools.partial(locks.add_on_gpu, prepared)
            plan.writes.append(in_turn if adds and locks.on_gpu else prepared)
        elif shared and locks.on_gpu and not (adds or assume_unique):
            size = ids.numel() * self.rows.row.size
            locks.scatter_on_gpu(self.rows.prepare_write(ids, values, False), size)
        elif not adds:
            self.rows.scatter(ids, values, assume_unique, turns)
        elif locks.on_gpu:
            locks.add_on_gpu(functools.partial(self.rows.add, ids, values))
        else:
            self.rows.add(ids, values, turns)
