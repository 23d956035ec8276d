"""Taking turns to write rows that several processes map."""

import functools
from collections.abc import Callable, Iterable

from wholestore.bindings.rows import Turns
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import InvalidValueError
from wholestore.memory.placement import Placement
from wholestore.memory.table_lock import TableLock

_BYTES_OF_PART = 4 << 20  # which take longer to cross a bus than their launches and a wait do


class WriteLocks:
    """One table's. `lock` is None where no other process reaches its rows."""

    def __init__(self, job: Job, placement: Placement, lock: TableLock | None) -> None:
        self._runtime, self._ranks, self._channel = job.runtime, job.size, job.channel
        self.table_lock, self.on_gpu = lock, isinstance(job.runtime, CudaRuntime)
        self._rank, self._gpus = job.rank, len({peer.gpu for peer in job.peers} - {None})
        self.has_company = job.size > 1 or job.channel.in_worker
        self.on_host = placement.location == "cpu"
        self._stream: object = None

    @property
    def adds_one_sidedly(self) -> bool:
        """Among several GPUs, one would have to be waited for with all others standing by."""
        return self._gpus <= 1 or self._channel.in_worker

    def turns(self, first_id: int) -> Turns | None:
        """For the CPU's writes to rows whose ids begin there."""
        lock = None if self.on_gpu else self.table_lock
        return None if lock is None else lock.turns(first_id, self._ranks)

    @property
    def workers_lock(self) -> TableLock | None:
        """In a worker, which holds it for any write, since no rank can see that write coming."""
        return self.table_lock if self._channel.in_worker else None

    @property
    def may_have_workers(self) -> bool:
        return self.on_host and self.table_lock is not None and self.table_lock.may_have_workers

    def add_on_gpu(self, add: Callable[[], None]) -> None:
        """A kernel can claim no rows. So the host claims all, and waits for it."""
        takes_turns = self.adds_one_sidedly and (self.has_company or self.may_have_workers)
        runtime, lock = self._runtime, self.table_lock if takes_turns else None
        if runtime.capturing():
            if lock is not None and self.has_company:
                raise InvalidValueError(
                    "a CUDA graph cannot hold the lock under which ranks take turns to add; call "
                    "it outside the graph"
                )
            if self.on_host and self.table_lock is not None:
                self.table_lock.leave_to_graph()
            return add()
        self._stream = runtime.order_after(self._stream)  # which may be another thread's
        return add() if lock is None else self._claimed(lock, add)

    def scatter_on_gpu(self, scatter: Callable[[int, int], None], size: int) -> None:
        """Of `size` bytes, beside other processes. Ranks begin at different parts of the rows.

        A CUDA graph runs without the host, and so claims nothing.
        """
        if (lock := self.table_lock) is None or size == 0 or self._runtime.capturing():
            return scatter(0, 1)
        # The stream may hold a collective, whose other ranks must not wait for our claim.
        self._runtime.synchronize()
        parts = max(1, min(self._gpus, size // _BYTES_OF_PART))
        for turn in range(parts):
            part = (self._rank + turn) % parts
            self._claimed(lock, functools.partial(scatter, part, parts), part, parts)

    def write_through_views(self, write: Callable[[], None]) -> None:
        """In turn with all other writes. The caller has waited for the stream."""
        if (lock := self.table_lock) is None:
            return write()
        claimed = functools.partial(self._claimed, lock, write)
        return lock.write_in_worker(claimed) if self.workers_lock else claimed()

    def _claimed(
        self, lock: TableLock, write: Callable[[], None], part: int = 0, parts: int = 1
    ) -> None:
        def write_and_wait() -> None:
            try:
                write()
            finally:
                self._runtime.synchronize()

        lock.turns(0, self._ranks).with_rows(write_and_wait, part, parts)


class WorkersPause:
    """A block in which no worker writes to these tables, so that their owners need claim no rows.

    Enter it after a call's first vote, since a rank that is not yet in the call may be waiting for
    a worker. Another vote must follow inside the block. That tells all ranks if this one gave up
    waiting, and until then no worker can slip in between two ranks' writes.
    """

    def __init__(self, job: Job, operation: str, tables: Iterable[WriteLocks]) -> None:
        self._job, self._operation, self._has_begun = job, operation, False
        locks = {each.table_lock for each in tables if each.on_host and each.table_lock}
        self._locks = sorted(locks, key=lambda lock: lock.place.start)  # the oldest first
        self._places: list[range] = []  # joined, so that many tables take one system call
        for place in (lock.place for lock in self._locks):
            joins = self._places and self._places[-1].stop == place.start
            self._places.append(range((self._places.pop() if joins else place).start, place.stop))

    def __enter__(self) -> None:
        if not self._locks:
            return
        job, oldest = self._job, self._locks[0]
        try:
            if job.runtime.capturing():
                for lock in self._locks:
                    lock.leave_to_graph()
            elif job.size > 1 or oldest.may_have_workers:  # it cannot tell of other ranks' workers
                self._has_begun = True
                oldest.file.share(self, self._places, oldest.timeout)
        except BaseException:
            self.__exit__()
            with job.vote(self._operation):
                raise

    def __exit__(self, *_: object) -> None:
        """The caller has waited for its GPU's writes."""
        if self._has_begun:
            self._locks[0].file.unshare(self)
            self._has_begun = False
