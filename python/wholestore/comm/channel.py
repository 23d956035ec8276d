"""The private gloo group of a communicator, with waits that end."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from wholestore.comm.roll_call import GAVE_UP, RollCall, ranks_text
from wholestore.errors import ClosedError, CommunicationError, DeadlineError

_SLICE = timedelta(milliseconds=100)  # Ctrl-C is seen only between waits
_RESTART = "call finalize() and then init() on every rank"
_UNUSED_TAG = 2**20 + 7

_log = logging.getLogger("wholestore")


class Channel:
    """Until it is connected, the process is no rank and makes no collective calls."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.closed = False
        self.waited_ns = 0
        self.failure: str | None = None
        self._process: int | None = None
        self._unfinished: list[dist.Work] = []
        self._group: Any = None
        self._roll: RollCall | None = None

    def connect(self, store: dist.Store) -> None:
        """At first, or after `close`."""
        if self.size > 1:
            limit = timedelta(seconds=self.timeout)
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, limit)
            self._roll = RollCall(self._group, self.rank, self.size)
        self.closed, self.failure, self._process = False, None, os.getpid()

    @property
    def in_worker(self) -> bool:
        return self._process != os.getpid()

    def check(self, operation: str) -> None:
        if self.closed:
            raise ClosedError(f"{operation}: the communicator was finalized; call init() again")
        if self.failure is not None:
            raise CommunicationError(f"{operation}: earlier, {self.failure}; {_RESTART}")
        if self.in_worker:
            raise CommunicationError(
                f"{operation}: a worker process is not a rank and cannot make collective calls; "
                "make them in the process that called init(), and give workers mapped host tables"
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
        # gloo's own deadline closes its connections, so it comes after our roll call.
        limit = timedelta(seconds=(timeout or self.timeout) + 5)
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
                    self._fail(operation, f"waited {timeout:g} s")
                if self._roll is not None and self._roll.called:
                    self._fail(operation, "waited past another rank's deadline")
        self.waited_ns += time.perf_counter_ns() - began
        if work in self._unfinished:
            self._unfinished.remove(work)

    @contextmanager
    def committed(self, operation: str) -> Iterator[None]:
        """Around steps that the other ranks count on. After a failure they are out of step."""
        try:
            yield
        except BaseException as error:
            self.give_up(f"{operation} was cut short by {error!r}")
            raise

    def give_up(self, reason: str) -> None:
        """Ends the other ranks' waits for this one, now or when they begin."""
        self.failure = self.failure or reason
        if self._roll is not None and not self.in_worker:
            self._roll.answer(GAVE_UP)

    def close(self) -> None:
        self.closed = True
        if not all(work.is_completed() for work in self._unfinished):
            sever(self._group)
        self._unfinished, self._roll, self._group = [], None, None

    def _wait_briefly(self, operation: str, work: dist.Work) -> bool:
        try:
            return work.wait(_SLICE)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()  # it may have finished just after the slice ended
        except RuntimeError:
            self._fail(operation, None)

    def _fail(self, operation: str, waited: str | None) -> NoReturn:
        gave_up, gone, silent = self._roll.take() if self._roll else ([], [], [])
        kind, advice = CommunicationError, ""
        if gone:
            cause = f"lost the connection to {ranks_text(gone)}, which exited or finalized"
        elif gave_up:
            cause = f"lost the connection to {ranks_text(gave_up)}, which failed or was interrupted"
        elif waited is None:
            cause = "lost the connection to another rank, which exited, finalized or gave up"
        else:
            kind, advice = DeadlineError, " If it is only slow, raise `timeout`."
            cause = f"{waited} for a transfer between ranks that all answer"
            if silent:
                cause = f"{waited} for {ranks_text(silent)}: stuck, cut off or not making this call"
        self.failure = f"{operation} {cause}"
        _log.info("rank %d: %s", self.rank, self.failure)
        raise kind(f"{self.failure}.{advice} To go on, {_RESTART}")


def sever(group: Any) -> None:
    """Closes a gloo group's connections, which ends all waits on it. `abort()` does not."""
    for rank in range(group.size()):
        try:
            if rank != group.rank():
                # gloo answers a receive that times out by closing every connection.
                nothing = torch.empty(1, device="cpu")
                group.recv([nothing], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError:
            pass
