"""Turning a scheduler's signal into a request that all ranks see at the same step."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any, Self

from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import ClosedError, Explaining, InvalidTypeError, InvalidValueError

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class StopRequest:
    """Catches the signal by which Slurm or Kubernetes ends a job, so that the job can save first.

    From now until `close()` or the end of its `with` block, the signals only make `received()`
    true. Make it on the main thread, since Python handles signals only there.

    Args:
        comm: The ranks that stop together.
        signals: Those that ask for a stop.

    Raises:
        InvalidValueError: A signal cannot be caught, or this is not the main thread.

    Example:
        >>> with ws.StopRequest(comm) as stop:
        ...     for step in range(100):
        ...         if stop.received():
        ...             break
    """

    def __init__(self, comm: Communicator, *, signals: Iterable[int] = (signal.SIGTERM,)) -> None:
        self._job = job_of(comm, "StopRequest")
        with Explaining("StopRequest"):
            self._signals = _checked(signals)
            _require_main_thread()
        self._signalled = False
        _open.append(self)
        for number in self._signals - _handlers_before.keys():
            _handlers_before[number] = signal.signal(number, _note)
            signal.siginterrupt(number, False)  # native code may take EINTR for a failure

    def received(self) -> bool:
        """Whether any rank has been signalled. All ranks get the same answer, and a yes is final.

        Collective. It takes one small message from each rank, and does not wait for a GPU.

        Raises:
            ClosedError: The request was closed.
        """
        operation = "StopRequest.received"
        with self._job.section(operation), self._job.vote(operation) as vote:
            if self not in _open:
                raise ClosedError("the request was closed, and sees no signals; make another")
            anyone = vote.greatest(self._signalled)
        return bool(anyone.value[0])

    def close(self) -> None:
        """Gives the signals back to their earlier handlers. It may be called again."""
        if self in _open:
            with Explaining("StopRequest.close"):
                _require_main_thread()
            _open.remove(self)
            _restore_unused_signals()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


# Requests share one handler, so that each sees its signals and they may close in any order.
_open: list[StopRequest] = []
_handlers_before: dict[int, Any] = {}


def _note(number: int, frame: object) -> None:
    for request in _open:
        request._signalled |= number in request._signals  # noqa: SLF001


def _restore_unused_signals() -> None:
    used = {number for request in _open for number in request._signals}  # noqa: SLF001
    for number in _handlers_before.keys() - used:
        before = _handlers_before.pop(number)
        if signal.getsignal(number) is _note:  # and not a later handler of the user's
            signal.signal(number, signal.SIG_DFL if before is None else before)


def _checked(signals: Iterable[int]) -> set[int]:
    if not isinstance(signals, Iterable):
        raise InvalidTypeError(f"signals must be a tuple like (signal.SIGTERM,), not {signals!r}")
    numbers = set(signals)
    if not numbers or not numbers <= _CATCHABLE:
        raise InvalidValueError(f"signals must be some that a process can catch, not {signals!r}")
    return numbers


def _require_main_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise InvalidValueError("only the main thread can handle signals; make this call there")


def _close_in_child() -> None:
    """A forked worker is no rank, and `terminate()` must still end it."""
    _open.clear()
    _restore_unused_signals()


os.register_at_fork(after_in_child=_close_in_child)
