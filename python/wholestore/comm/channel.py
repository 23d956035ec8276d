"""The private gloo group of a communicator, with waits that end."""

import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wholestore.errors import ClosedError, CommunicationError, DeadlineError

_SLICE = timedelta(milliseconds=100)  # Ctrl-C is seen only between waits
_RESTART = "call finalize() and then init() on every rank"


class Channel:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.closed = False
        self.waited_ns = 0
        self.failure: str | None = None
        self._process = os.getpid()
        self._unfinished: list[dist.Work] = []
        self._group: Any = None
        if size > 1:
            self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))

    def check(self, operation: str) -> None:
        if self.closed:
            raise ClosedError(f"{operation}: the communicator was finalized; call init() again")
        if self.failure is not None:
            raise CommunicationError(f"{operation}: earlier, {self.failure}; {_RESTART}")
        if self._process != os.getpid():
            raise CommunicationError(
                f"{operation}: a forked process is not a rank and cannot make collective calls; "
                "make them in the process that called init()"
            )

    def start(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        received_sizes: Sequence[int] = (),
        sent_sizes: Sequence[int] = (),
        timeout: float | None = None,
    ) -> dist.Work | None:
        """Starts an all-to-all of host tensors. Without sizes, the parts are equal."""
        if self._group is None:
            received.copy_(sent)
            return None
        # gloo's own deadline comes just after ours, and frees its thread.
        limit = timedelta(seconds=(timeout or self.timeout) + 1)
        work: dist.Work = self._group.alltoall_base(
            received, sent, received_sizes, sent_sizes, limit
        )
        self._unfinished = [*(old for old in self._unfinished if not old.is_completed()), work]
        return work

    def wait(self, operation: str, work: dist.Work | None, timeout: float | None = None) -> None:
        if work is None:
            return
        timeout = timeout or self.timeout
        deadline, began = time.monotonic() + timeout, time.perf_counter_ns()
        with self.committed(operation):
            while not self._wait_briefly(operation, work):
                if self.closed:
                    self.check(operation)
                if time.monotonic() > deadline:
                    self.failure = f"{operation} waited {timeout:g} s for the other ranks"
                    raise DeadlineError(
                        f"{self.failure}; one is stuck or is not making this call. If it is only "
                        f"slow, raise `timeout`. To go on, {_RESTART}"
                    )
        self.waited_ns += time.perf_counter_ns() - began
        if work in self._unfinished:
            self._unfinished.remove(work)

    @contextmanager
    def committed(self, operation: str) -> Iterator[None]:
        """Around steps that the other ranks count on. After a failure they are out of step."""
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or f"{operation} was cut short by {error!r}"
            raise

    def close(self) -> None:
        self.closed = True
        group, self._group = self._group, None
        unfinished, self._unfinished = self._unfinished, []
        if self._process != os.getpid() or not all(work.is_completed() for work in unfinished):
            # Destroying the group would wait for its threads, now or when the process exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))

    def _wait_briefly(self, operation: str, work: dist.Work) -> bool:
        try:
            return work.wait(_SLICE)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()  # it may have finished just after the slice ended
        except RuntimeError as error:
            self.failure = f"{operation} lost the connection to another rank"
            raise CommunicationError(
                f"{self.failure}, which has exited, finalized or given up; {_RESTART}"
            ) from error
