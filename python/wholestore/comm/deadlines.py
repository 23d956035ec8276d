"""Waits for other ranks. Each has a deadline, sees Ctrl-C, and names who made it fail."""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

from wholestore.comm.roll_call import RollCall, State, ranks_text
from wholestore.errors import ClosedError, CommunicationError, DeadlineError

_SLICE_SECONDS = 0.05
_RESTART = "call finalize() and then init() on every rank"

_log = logging.getLogger("wholestore")


class Waits:
    """Once one has failed, or this rank has given up, the ranks are out of step for good."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self.timeout = rank, timeout
        self.closed = False
        self.failure: str | None = None
        self.waited_ns = 0
        self.roll: RollCall | None = None

    def check(self, operation: str) -> None:
        if self.closed:
            raise ClosedError(f"{operation}: the communicator was finalized; call init() again")
        if self.failure is not None:
            raise CommunicationError(f"{operation}: earlier, {self.failure}; {_RESTART}")

    def until(
        self, operation: str, finished: Callable[[float], bool], timeout: float | None = None
    ) -> None:
        """`finished(seconds)` waits at most so long, or raises ConnectionError for a lost rank."""
        began, timeout = time.perf_counter_ns(), timeout or self.timeout
        try:
            while not finished(_SLICE_SECONDS):
                self.check(operation)
                if time.perf_counter_ns() - began > 1e9 * timeout:
                    self._fail(operation, f"waited {timeout:g} s")
                if self.roll is not None and self.roll.called and not finished(0):
                    self._fail(operation, "waited past another rank's deadline")
        except ConnectionError:
            self._fail(operation, None)
        self.waited_ns += time.perf_counter_ns() - began

    def poll(self, operation: str, ready: Callable[[], bool]) -> None:
        """`until`, for what cannot be waited for."""
        began = time.monotonic()

        def finished(seconds: float) -> bool:
            if ready():
                return True
            time.sleep(min(seconds, 0.0002 + (time.monotonic() - began) / 10))
            return False

        self.until(operation, finished)

    def give_up(self, reason: str) -> None:
        """Ends the other ranks' waits for this one, now or when they begin."""
        self.failure = self.failure or reason
        if self.roll is not None:
            self.roll.answer(State.gave_up)

    def _fail(self, operation: str, waited: str | None) -> NoReturn:
        gave_up, gone, silent = self.roll.take() if self.roll else ([], [], [])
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
        _log.info("rank %d: %s", self._rank, self.failure)
        raise kind(f"{self.failure}.{advice} To go on, {_RESTART}") from None
