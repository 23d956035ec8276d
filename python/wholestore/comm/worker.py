"""The process of one rank under `launch`. It runs what its parent sends, and ends with it."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from wholestore.comm.communicator import finalize
from wholestore.errors import BackendError


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, by ending the ranks
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(parent, tasks), daemon=True).start()
    while task := tasks.get():
        outcome = _run(task)
        sys.stdout.flush()
        sys.stderr.flush()
        parent.send_bytes(outcome)
    finalize()


def _listen(parent: Connection, tasks: queue.SimpleQueue[bytes]) -> None:
    try:
        while task := parent.recv_bytes():
            tasks.put(task)
        tasks.put(b"")
    except (EOFError, OSError):
        os._exit(1)  # the parent was killed


def _run(task: bytes) -> bytes:
    """A pickled (result, error, traceback text)."""
    outcome: bytes
    try:
        function, arguments = pickle.loads(task)
        outcome = cloudpickle.dumps((function(*arguments), None, ""))
    except BaseException as error:
        outcome = cloudpickle.dumps((None, _portable(error), traceback.format_exc()))
    return outcome


def _portable(error: BaseException) -> Exception:
    """The error itself if the parent can unpickle and raise it, and a description otherwise."""
    if isinstance(error, Exception):
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            pass
        else:
            return error
    return BackendError(f"launch: a rank raised {error!r}")
