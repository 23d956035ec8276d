"""What a WholeTensor knows and owns."""

from dataclasses import dataclass

import torch

from wholestore.bindings.rows import PartitionView, TableView
from wholestore.comm.job import Job
from wholestore.errors import ClosedError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.storage import Storage, allocate
from wholestore.tensor.dtypes import RowFormat, element_of
from wholestore.tensor.rows import Rows


@dataclass(frozen=True)
class Access:
    """A table's memory. A call holds this, so `close()` on another thread frees nothing in use."""

    storage: Storage
    partition: PartitionView
    shard: Rows  # this rank's rows, numbered from 0
    whole: Rows | None  # all rows, where this rank can reach them

    def aliases(self, tensor: torch.Tensor) -> bool:
        return any(block.overlaps(tensor) for block in self.storage.blocks)


class Table:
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
        self.job, self.placement, self.partition, self.row = job, placement, partition, row
        self.row_range = partition.range_of(job.rank)
        self.inbox_bytes = 0  # what an exchange sets aside before it knows what it will receive
        storage = storage or allocate(job, operation, placement, partition, row.size)
        self._access: Access | None = self._describe(storage)
        self.number = job.tables_made
        job.tables_made += 1
        job.tables.add(self)

    @property
    def closed(self) -> bool:
        return self._access is None

    def access(self) -> Access:
        access = self._access
        if access is None:
            cause = "its communicator was finalized" if self.job.channel.closed else "it was closed"
            raise ClosedError(f"the table cannot be used, because {cause}; create it again")
        return access

    def close(self) -> None:
        self._access = None

    def _describe(self, storage: Storage) -> Access:
        runtime, row, rows = self.job.runtime, self.row, self.partition.rows
        partition = PartitionView(storage.starts, self.partition.even_share)
        first, end = self.row_range
        shard = Rows.at(runtime, row, end - first, storage.own.address, storage)
        whole = None
        if storage.origins is not None:
            element = element_of(row.dtype)
            view = TableView(rows, row.size, element, storage, 0, storage.origins, partition)
            whole = Rows(runtime, row, view)
        elif self.placement.mapped or self.job.size == 1:
            whole = Rows.at(runtime, row, rows, storage.blocks[0].address, storage)
        return Access(storage, partition, shard, whole)
