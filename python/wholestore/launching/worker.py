"""The process of one rank that `Ranks` started. It runs what its parent sends, and ends with it."""

import io
import linecache
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import cloudpickle

from wholestore.bindings.section import main_thread_is_inside
from wholestore.comm import lifecycle
from wholestore.comm.communicator import finalize, live_jobs
from wholestore.comm.stop_request import hold_signals, take_held_signals
from wholestore.errors import BackendError
from wholestore.launching.ranks import INTERRUPT

_INTERRUPT_SIGNAL = signal.SIGRTMIN + 2  # leaves SIGUSR1 and SIGUSR2 to schedulers
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1.0  # for a call that is under way, and for the GPU's queue


class _State:
    busy = False  # from a task's arrival until its outcome is ready
    interruptible = False


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, for all ranks
    signal.signal(_INTERRUPT_SIGNAL, _stop_work)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(parent, tasks), daemon=True).start()
    while message := tasks.get():
        # Before the task is unpickled, which imports modules that may parse the command line.
        held, sys.argv, task = pickle.loads(message)
        hold_signals(held)
        outcome = _run(task)
        _State.busy = False
        sys.stdout.flush()
        sys.stderr.flush()
        parent.send_bytes(pickle.dumps((take_held_signals(), outcome)))
    finalize()


def _listen(parent: Connection, tasks: queue.SimpleQueue[bytes]) -> None:
    try:
        while task := parent.recv_bytes():
            if task == INTERRUPT:
                _interrupt(parent)
            else:
                _State.busy = True
                tasks.put(task)
        tasks.put(b"")
    except (EOFError, OSError):
        os._exit(1)  # the parent was killed


@contextmanager
def interruptible() -> Iterator[None]:
    """The part of a task in which the parent's interrupt raises KeyboardInterrupt."""
    _State.interruptible = True
    try:
        yield
    finally:
        _State.interruptible = False


def _interrupt(parent: Connection) -> None:
    """Stops the task between two of our calls, so that no table is left with half a write."""
    while _State.busy and not _State.interruptible and not parent.poll(_POLL_SECONDS):
        pass  # the ranks are still connecting
    end = time.monotonic() + _GRACE_SECONDS
    on_gpu = any(job.runtime.device.type == "cuda" for job in live_jobs())
    while (_State.busy or on_gpu) and time.monotonic() < end:
        if _State.interruptible:  # again, since Python misses a signal just before it sleeps
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT_SIGNAL)
        time.sleep(_POLL_SECONDS)
    # A wait inside torch sees no signal, and one inside our calls must not raise for it.
    for job in live_jobs():
        lifecycle.give_up(job, "this rank was interrupted")
        job.groups.abort()


def _stop_work(*_: object) -> None:
    if _State.interruptible:
        _State.interruptible = False
        if not main_thread_is_inside():
            raise KeyboardInterrupt
        sys.setprofile(_stop_once_outside)  # which Python calls at each call and return


def _stop_once_outside(*_: object) -> None:
    if not main_thread_is_inside():
        raise KeyboardInterrupt  # and Python removes a profiler that raises


def _run(task: bytes) -> bytes:
    """A pickled (result, error, traceback text)."""
    outcome: bytes
    try:
        sources, function, arguments = pickle.loads(task)
        linecache.cache.update(sources)
        outcome = cloudpickle.dumps((function(*arguments), None, ""))
    except BaseException as error:
        outcome = cloudpickle.dumps((None, portable(error), traceback.format_exc()))
    return outcome


def portable(error: BaseException) -> Exception:
    """The error itself if the parent can unpickle and raise it, and a description otherwise."""
    if isinstance(error, Exception):
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            pass
        else:
            return error
    return BackendError(f"a rank raised {error!r}")
