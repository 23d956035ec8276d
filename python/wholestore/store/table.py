"""A table's layout and lifetime."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from wholestore.comm.job import Job
from wholestore.comm.topology import Peer
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import export, typed
from wholestore.errors import ClosedError, InvalidTypeError, InvalidValueError
from wholestore.memory.additions import LockPath, TableLock
from wholestore.memory.partition import Partition
from wholestore.memory.placement import ON_DISK, Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.storage import Block, Segments, Storage, allocate, map_in_worker
from wholestore.store.codec import Codec
from wholestore.store.contents import Caching, Contents
from wholestore.store.disk import DiskSource
from wholestore.store.disk_files import DiskFiles
from wholestore.store.views import Views

_log = logging.getLogger("wholestore")


class Table:
    keyed = False  # whether its ids are keys, and not the numbers of its rows

    def __init__(
        self,
        job: Job,
        operation: str,
        placement: Placement,
        partition: Partition,
        row: RowFormat,
        storage: Storage | None = None,
    ) -> None:
        """Collective. Other ranks may use the table after a barrier."""
        self.job, self.runtime = job, job.runtime
        self.placement, self.partition, self.row = placement, partition, row
        self.row_range = partition.range_of(job.rank)
        # Whether gather and scatter go through the other ranks.
        self.exchanges = not placement.mapped and job.size > 1
        self.views, self.writes = Views(), 0
        self.codec: Codec | None = None
        self.stored_row = row  # which differs from `row` once there is a codec
        self._parents: Contents | None = None
        storage = storage or allocate(job, operation, placement, partition, row.size)
        self.frozen = storage.read_only
        self.number, self.name = job.tables_made, f"table {job.tables_made}"
        job.tables_made += 1
        self._contents: Contents | None = self._over(storage)
        job.tables.add(self)
        _log.debug("%s: %d rows of %s, %s", self.name, partition.rows, row, placement)

    @property
    def closed(self) -> bool:
        return self._contents is None and self._parents is None

    @property
    def special_form(self) -> str | None:
        """Why its memory does not hold its rows as plain numbers, if it does not."""
        if self.placement == ON_DISK:
            return "lies on disk"
        return None if self.codec is None else "is quantized"

    def contents(self) -> Contents:
        """Raises if the table is closed."""
        return self._contents or self._reopen()

    @property
    def version(self) -> int:
        """Changes with this rank's writes and barriers, and so on all ranks if it exchanges."""
        return 0 if self.frozen else 1 + self.writes + self.job.users_barriers

    def writable(self) -> Contents:
        """Every write begins here."""
        contents = self.contents()
        self.writes += 1
        if self.frozen:
            cause = "is attached" if contents.storage.read_only else "was frozen"
            cause = self.special_form or cause
            raise InvalidValueError(f"the table {cause}, and so is read-only; write to a copy")
        return contents

    def set_caching(self, caching: Caching) -> None:
        self._contents = self.contents().with_caching(self.name, not self.exchanges, caching)

    def decode_with(self, codec: Codec) -> None:
        """From now on the table's bytes read as the numbers that they stand for. It is frozen."""
        self._contents = self.contents().with_codec(self.name, not self.exchanges, codec)
        self.codec, self.row, self.frozen = codec, codec.decoded, True

    def read_from(self, files: DiskFiles) -> None:
        """For a table on disk. It is frozen."""
        contents = self.contents()
        disk = DiskSource(self.runtime, files, self.row, contents.meter)
        self._contents = replace(contents, disk=disk).with_caching(self.name, True, Caching())
        self.frozen = True

    def own_parts(self, step: int) -> Iterator[torch.Tensor]:
        """Copies of this rank's rows on its device, `step` at a time, in whatever form they lie."""
        contents, count = self.contents(), self.partition.counts[self.job.rank]
        for first in range(0, count, step):
            rows = torch.arange(first, min(first + step, count), device=self.runtime.device)
            yield contents.take_own(rows, self.row.dtype)

    def own_rows(self, on_device: bool = False) -> torch.Tensor:
        """This rank's rows, without a copy. Those of an attached table must only be read.

        With `on_device`, host rows come as a tensor of the rank's GPU, where that can be done.
        """
        first, end = self.row_range
        return self._expose(self.contents().storage.own, end - first, on_device)

    def stored_rows(self) -> torch.Tensor:
        """`own_rows` for reading only, of which a quantized table gives the bytes."""
        if self.codec is None:
            return self.own_rows()
        self.await_writes_to_host()
        shape = self.partition.counts[self.job.rank], self.stored_row.size
        return self.contents().storage.own.raw[: shape[0] * shape[1]].view(shape)

    def all_rows(self, on_device: bool = False) -> torch.Tensor:
        if self.placement.memory_type != "continuous":
            raise InvalidValueError(
                f"a {self.placement.memory_type} table does not lie in one address range; create "
                "it with memory_type='continuous', or use local() or gather()"
            )
        return self._expose(self.contents().storage.blocks[0], self.partition.rows, on_device)

    def rows_of(self, rank: int, on_device: bool = False) -> torch.Tensor:
        """Of a continuous or chunked table."""
        first, end = self.partition.range_of(rank)
        if self.placement.memory_type == "continuous":
            return self.all_rows(on_device)[first:end]
        return self._expose(self.contents().storage.blocks[rank], end - first, on_device)

    def await_writes_to_host(self) -> None:
        """No stream puts the host's use of a view behind a GPU's writes."""
        if self.placement.location == "cpu" and not self.runtime.capturing():
            self.runtime.synchronize()

    def end_step(self) -> None:
        """An optimizer has used up the gradients of the lookups so far."""

    def close(self) -> None:
        self._contents = self._parents = None

    def leave_to_parent(self) -> None:
        """In a forked process, which must not call CUDA, not even to free something."""
        _kept_for_ever.append(self._contents)
        if isinstance(self.runtime, CudaRuntime):
            self._parents, self._contents = self._contents, None
            self.job = Job.for_worker(self.job.rank, self.job.peers)
            self.runtime = self.job.runtime

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker that is being spawned."""
        job, segments = self.job, self._segments(self.contents())
        layout, lock = (
            (self.placement, self.partition, self.stored_row),
            self.contents().storage.lock,
        )
        shared = segments, lock and lock.for_worker()
        return _in_worker, (job.rank, job.peers, *layout, *shared, self.frozen, self.codec)

    def _expose(self, block: Block, rows: int, on_device: bool) -> torch.Tensor:
        if self.special_form:
            raise InvalidValueError(
                f"the table {self.special_form}, and so has no rows of numbers to view; "
                "read it with gather(), or make a plain copy with clone()"
            )
        # A storage of its own, so that nothing done to the tensor reaches the table's.
        raw = block.part(0, len(block.raw)).raw
        # A GPU sees registered host memory at the host's own address, on all but old systems.
        if on_device and block.memory is not None and block.address == raw.data_ptr():
            raw = export(block.memory, block.offset, len(raw), self.runtime.device)
        elif on_device and len(raw) == 0:
            raw = raw.to(self.runtime.device)
        if raw.is_cpu:
            self.await_writes_to_host()
        self.views.add(raw)
        return typed(raw, (rows, *self.row.shape), self.row.dtype)

    def _over(self, storage: Storage) -> Contents:
        layout = self.placement, self.partition, self.stored_row
        contents = Contents.over(self.job, self.name, *layout, storage)
        return contents.with_codec(self.name, not self.exchanges, self.codec)

    def _reopen(self) -> Contents:
        if self._parents is None:
            cause = "its communicator was finalized" if self.job.channel.closed else "it was closed"
            raise ClosedError(f"the table cannot be used, because {cause}; create it again")
        layout = self.placement, self.partition, self.stored_row.size
        shared = self._segments(self._parents), self._parents.storage.lock
        self._contents = self._over(map_in_worker(self.job, *layout, *shared))
        return self._contents

    def _segments(self, contents: Contents) -> Segments:
        if contents.storage.segments is None:
            cause = "its rows lie on a GPU" if self.placement.mapped else "reading it is collective"
            cause = "only its rank reads the files" if self.placement == ON_DISK else cause
            raise InvalidTypeError(
                f"a worker process cannot use a {self.placement.memory_type} table on "
                f"{self.placement.location}, since {cause}; make it chunked or continuous on cpu, "
                "or use no workers"
            )
        return contents.storage.segments


_kept_for_ever: list[Contents | None] = []


def _in_worker(
    rank: int,
    peers: Sequence[Peer],
    placement: Placement,
    partition: Partition,
    row: RowFormat,
    segments: Segments,
    lock: LockPath | None,
    frozen: bool,
    codec: Codec | None,
) -> Table:
    job = Job.for_worker(rank, peers)
    storage = map_in_worker(
        job, placement, partition, row.size, segments, lock and TableLock.open(lock)
    )
    table = Table(job, "worker", placement, partition, row, storage)
    table.frozen = frozen
    if codec is not None:
        table.decode_with(codec)
    return table
