"""Rows that the rank's processor reaches by itself."""

import functools

import torch

from wholestore.memory.additions import Additions
from wholestore.memory.rows import Rows
from wholestore.table.sources.source import Plan, Write


class MappedSource:
    """With a plan, a write only allocates what it needs, and takes place as the plan starts."""

    def __init__(self, rows: Rows, additions: Additions) -> None:
        self.rows, self._additions = rows, additions

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        self.rows.gather(ids, out, skips)

    def write(self, write: Write, plan: Plan | None) -> None:
        ids, values, adds, assume_unique = write
        if lock := self._additions.workers_lock:
            lock.note_workers_write()
        if plan is not None:
            prepared = self.rows.prepare_write(ids, values, adds)
            in_turn = functools.partial(self._additions.in_turn, prepared)
            plan.writes.append(in_turn if adds else prepared)
        elif adds:
            self._additions.in_turn(lambda: self.rows.add(ids, values))
        elif lock:
            lock.run(lambda: self.rows.scatter(ids, values, assume_unique))
        else:
            self.rows.scatter(ids, values, assume_unique)
