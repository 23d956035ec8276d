"""Which seeds each rank takes at each step of an epoch, and whether all are in the same epoch."""

from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from wholestore.bindings.graph import permute
from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.errors import MismatchError


@dataclass(frozen=True)
class Schedule:
    """Global batches depend on the seed and the epoch, and not on the number of ranks."""

    count: int
    global_batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    def starts(self, position: int = 0) -> range:
        """Where each global batch starts in an epoch's order, when `position` seeds are done."""
        end = self.count - (self.global_batch_size - 1) * self.drop_last
        return range(position, end, self.global_batch_size)

    def whole(self, start: int) -> range:
        return range(start, min(start + self.global_batch_size, self.count))

    def share(self, start: int, rank: int, ranks: int) -> range:
        """One rank's part of a global batch. Shares differ by at most one seed."""
        least, extra = divmod(len(self.whole(start)), ranks)
        first = start + rank * least + min(rank, extra)
        return range(first, first + least + (rank < extra))

    def inputs(self, epoch: int, places: range) -> torch.Tensor:
        """The positions in the input of the seeds at these places of the epoch's order."""
        positions = torch.arange(places.start, places.stop, device=CPU)
        if self.shuffle:
            permute(self.count, self.seed, epoch, places.start, positions)
        return positions


class EpochCheck:
    """Notices that the ranks shuffle different epochs, and so miss some seeds and repeat others.

    It compares through the job's store, since a one-sided loader must wait for no other rank.
    Only an iteration that goes on past its first batch counts. A look at one batch does not.
    """

    def __init__(self, job: Job, name: str, shuffles: bool) -> None:
        self._job, self._name, self._needed = job, name, shuffles and job.size > 1
        self._reconnection, self._restarts, self._iterations = job.last_reconnection, 0, 0

    def restart(self) -> None:
        """The caller has chosen the epoch."""
        self._follow_job()
        self._restarts, self._iterations = self._restarts + 1, 0

    def after_failure(self, epoch: int) -> int:
        """The epoch to begin. A failed run of a cluster may have begun one on some ranks only."""
        return self._first("resumed", epoch)[1] if self._follow_job() else epoch

    def compare(self, operation: str, epoch: int) -> None:
        self._iterations += 1
        rank, its_epoch = self._first(f"{self._restarts}/{self._iterations}", epoch)
        if its_epoch != epoch:
            raise MismatchError(
                f"{operation}: rank {self._job.rank} is in epoch {epoch} and rank {rank} in epoch "
                f"{its_epoch}, so seeds would be missed. Each iter(loader) starts the next epoch: "
                "call it on every rank, or set loader.epoch on every rank afterwards"
            )

    def _follow_job(self) -> bool:
        """Whether the ranks have connected anew since the last call."""
        if self._reconnection == self._job.last_reconnection:
            return False
        self._reconnection, self._restarts, self._iterations = self._job.last_reconnection, 0, 0
        return True

    def _first(self, occasion: str, epoch: int) -> tuple[int, int]:
        """The first rank to get there, and its epoch."""
        key, rank = f"epochs/{self._name}/{self._reconnection}/{occasion}", self._job.rank
        if self._needed:
            with suppress(dist.DistError):  # the rank that holds the store has finished
                first = self._job.store.compare_set(key, "", f"{rank} {epoch}")
                rank, epoch = map(int, first.split())
        return rank, epoch
