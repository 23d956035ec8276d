"""The smallest kind of shards: a dict of rows by id. It keeps CONTRIBUTING.md's recipe true."""

import functools
import weakref
from contextlib import contextmanager

import torch

from wholestore.memory.placement import Place, Placement
from wholestore.memory.rows import Rows
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.source import Write


class InDicts(Place):
    name = "dicts"

    def _allocator(self):
        return self

    def allocate(self, job, operation, ids, row):
        return DictShards(job, self, ids, row, None, weakref.WeakSet())

    def beside(self, shards, operation, ids, row, value):
        return DictShards(shards.job, self, ids, row, value, shards.with_state)


class DictShards(Shards):
    in_memory, paged = False, True

    def __init__(self, job, place, ids, row, value, with_state):
        placement = Placement("distributed", place.name, place=place)
        super().__init__(job, placement, ids.slot_ranges, row)
        self.ids, self.value, self.rows, self.source = ids, value, {}, self
        self.with_state = with_state
        with_state.add(self)
        ids.add_follower(self)

    def own_source(self):
        return self

    def read(self, ids, out, skips, plan):
        with self.resident(ids) as places:
            self.own.gather(places, out, skips)

    def write(self, write, plan):
        if plan is not None:
            return plan.writes.append(functools.partial(self.write, write, None))
        with self.resident(write.ids) as places:
            self.own.prepare_write(places, write.values, write.adds)()

    def reach(self, slots):
        rows = self.job.runtime.empty((slots.numel(), *self.row.shape), self.row.dtype)
        self.read(slots - self.first, rows, 0, None)
        places = torch.arange(len(rows), device=rows.device).view(slots.shape)
        return Rows.of(self.job.runtime, rows), places

    def store(self, slots, rows):
        upload = self.job.runtime.upload
        self.write(Write(upload(torch.as_tensor(slots, dtype=torch.int64)), upload(rows)), None)

    @contextmanager
    def resident(self, slots):
        distinct, buffers = slots[slots >= 0].long().unique(), {}
        ids = self.ids.listing().ids_at(distinct)
        for shards in self.with_state:
            buffers[shards] = self.job.runtime.upload(shards.rows_of(ids.cpu()))
            shards.own.view = Rows.of(self.job.runtime, buffers[shards]).view
            shards.own.view.row_ids = ids
        yield torch.where(slots < 0, slots, torch.searchsorted(distinct, slots.long()))
        for shards, rows in buffers.items():
            shards.rows.update(zip(ids.tolist(), rows.cpu(), strict=True))

    def rows_of(self, ids):
        rows = torch.empty(len(ids), *self.row.shape, dtype=self.row.dtype)
        base = self.ids.initial_rows(self.row) if self.value is None else Base(self.value)
        base.read(ids, rows)
        for place, id in enumerate(ids.tolist()):
            rows[place] = self.rows.get(id, rows[place])
        return rows

    def follow(self, change):
        for key in change.dropped.tolist():
            self.rows.pop(key, None)
        if change.blank is self:
            zeros = torch.zeros(self.row.shape, dtype=self.row.dtype)
            self.rows |= dict.fromkeys(change.added.tolist(), zeros)

    def renew(self):
        self.rows.clear()
