"""Rows that stay in their files."""

from typing import NoReturn

import torch

from wholestore.bindings.rows import raise_bad_id
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import host_empty, typed
from wholestore.errors import InvalidValueError
from wholestore.exchange.meter import Meter
from wholestore.memory.partition import Partition
from wholestore.memory.placement import ON_DISK
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import ABSENT, ABSENT_ID, NEGATIVE, Rows
from wholestore.table.shards.file_rows import RowsOnDisk
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.source import CallPlan, ReadOnly


class FileShards(Shards):
    """Every rank has every file open, and so reads any row without the others."""

    why_read_only, in_memory = "lies on disk", False

    def __init__(self, job: Job, slots: Partition, row: RowFormat, files: RowsOnDisk) -> None:
        super().__init__(job, ON_DISK, slots, row)
        self._files, self.source = files, DiskSource(job.runtime, files, row, self.meter)

    def reach(self, slots: torch.Tensor) -> tuple[Rows, torch.Tensor]:
        runtime = self.job.runtime
        distinct, places = slots.cpu().unique(return_inverse=True)
        return Rows.of(runtime, runtime.upload(self.on_host(distinct))), runtime.upload(places)

    def on_host(self, slots: torch.Tensor) -> torch.Tensor:
        rows = host_empty((len(slots), *self.row.shape), self.row.dtype)
        self._files.read(slots, rows)
        return rows

    def for_worker(self) -> NoReturn:
        raise self._no_workers("only its rank reads the files")


class DiskSource(ReadOnly):
    """The host reads each distinct row once, and the device puts the rows in their places."""

    def __init__(self, runtime: Runtime, files: RowsOnDisk, row: RowFormat, meter: Meter) -> None:
        self._runtime, self._files, self._row, self._meter = runtime, files, row, meter

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        runtime = self._runtime
        if runtime.capturing():
            raise InvalidValueError("a CUDA graph cannot read from a disk; gather before it")
        ids = ids.cpu().long()
        distinct, places = ids.unique(return_inverse=True)
        skipped = int((distinct < 0).sum())
        self._check(distinct[:skipped].tolist() + distinct[skipped:][-1:].tolist(), skips)
        rows = self._landing(len(distinct) - skipped)
        self._files.read(distinct[skipped:], rows)
        self._meter.count_own(len(rows))
        places = runtime.upload(torch.where(ids < 0, ids, places - skipped))
        Rows.of(runtime, rows.to(runtime.device, non_blocking=True)).gather(places, out, skips)

    def _check(self, ids: list[int], skips: int) -> None:
        for id in ids:
            excused = id < 0 and (skips & NEGATIVE or (skips & ABSENT and id == ABSENT_ID))
            if not excused and not 0 <= id < self._files.rows:
                raise_bad_id(id, self._files.rows)

    def _landing(self, count: int) -> torch.Tensor:
        shape = count, *self._row.shape
        if isinstance(self._runtime, CudaRuntime):
            return typed(self._runtime.staging(count * self._row.size), shape, self._row.dtype)
        return host_empty(shape, self._row.dtype)
