"""Turning a scheduler's signal into a request that all ranks see at the same step."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from wholestore._torch_patches import around_loader_workers_handlers
from wholestore.bindings.signals import leave_to_rank
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import ClosedError, Explaining, InvalidTypeError, InvalidValueError

# What schedulers send to end a job, and to warn it of that.
STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2

_log = logging.getLogger("wholestore")
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class StopRequest:
    """Catches the signal by which Slurm or Kubernetes ends a job, so that the job can save first.

    From now until `close()` or the end of its `with` block, the signals only make `received()`
    true. Make it on the main thread, since Python handles signals only there. A signal that
    `received()` has not reported by then is held for the next request. Processes that are forked
    meanwhile, such as a `DataLoader`'s workers, leave the signals to their rank.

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
        self._signalled = self._reported = False
        _open.append(self)
        if _held & self._signals:
            self._signalled = True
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
        if anyone.value[0]:
            self._signalled = self._reported = True
            _held.difference_update(self._signals)
        return self._reported

    def close(self) -> None:
        """Gives the signals back to their earlier handlers. It may be called again."""
        if self in _open:
            with Explaining("StopRequest.close"):
                _require_main_thread()
            _open.remove(self)
            _restore_unused_signals()
            for number in (_held & self._signals) - _handlers_before.keys():
                _hand_on(number)

    @staticmethod
    def protect_worker(worker_id: int) -> None:
        """A `worker_init_fn` that makes a `DataLoader`'s worker leave stop signals to its rank.

        It covers SIGTERM, SIGUSR1 and SIGUSR2. A worker that is forked while a request is open
        needs none.

        Args:
            worker_id: Is not used.

        Raises:
            InvalidValueError: This process is no worker, or comes from a fork server.
        """
        if (rank := multiprocessing.parent_process()) is None or rank.pid != os.getppid():
            raise InvalidValueError(
                "protect_worker: pass it as worker_init_fn to a DataLoader whose "
                "multiprocessing_context is 'fork' or 'spawn'; a fork server dies of the signal, "
                "and its workers with it"
            )
        leave_to_rank(os.getppid(), STOP_SIGNALS, True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


# Requests share one handler, so that each sees its signals and they may close in any order.
_open: list[StopRequest] = []
_handlers_before: dict[int, Any] = {}
_held: set[int] = set()  # signals that have come, and that no request has reported


def take_held_signals() -> set[int]:
    """For `hold_signals` in another process, where the next request may be made."""
    taken = set(_held)
    _held.difference_update(taken)
    return taken


def hold_signals(numbers: Iterable[int]) -> None:
    _held.update(numbers)


def _note(number: int, frame: object) -> None:
    requests = [request for request in _open if number in request._signals]  # noqa: SLF001
    for request in requests:
        request._signalled = True  # noqa: SLF001
    if not any(request._reported for request in requests):  # noqa: SLF001
        _held.add(number)


def _hand_on(number: int) -> None:
    """Never to the default action, which would end one rank, perhaps before its last save."""
    if callable(signal.getsignal(number)):
        _held.discard(number)
        signal.raise_signal(number)
    else:
        _log.warning(
            "signal %d came after the last received(); the next StopRequest gets it", number
        )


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
    """A worker must outlive the scheduler's signal, and `terminate()` must still end it."""
    rank, numbers = os.getppid(), set(_handlers_before)
    _open.clear()
    _held.clear()
    if not numbers:
        return
    with _deferring(numbers):
        _restore_unused_signals()
        leave_to_rank(rank, numbers, False)

    def start_loader_worker(set_torchs_handlers: Callable[[], None]) -> None:
        """torch's handler would end it, and torch takes any status but 0 for a failure."""
        with _deferring(numbers):
            set_torchs_handlers()
            leave_to_rank(os.getppid(), numbers, True)

    around_loader_workers_handlers(start_loader_worker)


@contextmanager
def _deferring(numbers: set[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


os.register_at_fork(after_in_child=_close_in_child)
