"""The processes of `launch` and `Cluster`, as their parent sees them."""

import importlib
import io
import linecache
import marshal
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import types
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import cloudpickle
import torch.distributed as dist

from wholestore.comm.rendezvous import LOOPBACK, serve_store
from wholestore.comm.stop_request import hold_signals, take_held_signals
from wholestore.errors import CommunicationError, DeadlineError, Explaining, explained
from wholestore.launching.output import Output
from wholestore.launching.signals import HeldInterrupt, forwarding_stops

INTERRUPT = b"interrupt"

_GRACE_SECONDS = 2.0  # for the other ranks to report, once one has failed
_WORKER = (
    "import sys; descriptor = int(sys.argv.pop(1)); sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from wholestore.launching.worker import serve; serve(descriptor)"
)


class Ranks:
    """Processes that have a launcher's variables, and run one function after another."""

    def __init__(self, count: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self.interrupted = False  # since the last run that went well
        self._busy = False
        self._store: dist.TCPStore | None = serve_store(LOOPBACK)
        self._output = Output()
        with ExitStack() as undo:
            undo.callback(self.close)
            for rank in range(count):
                self._spawn(_environment(rank, count, self._store.port))
            undo.pop_all()

    @property
    def ready(self) -> bool:
        return not self._busy and all(process.poll() is None for process in self.processes)

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        limit: float | None = None,
        patience: float | None = None,
    ) -> list[Any]:
        """The results by rank. `limit` is the most seconds that they may take.

        With `patience`, ranks that go on after another has failed, or after Ctrl-C here, are
        interrupted, and have that many seconds to stop. A second Ctrl-C does not wait for them.
        """
        with Explaining("could not pickle the function or its arguments"):
            task = _pickled((_cell_sources(), function, arguments))
        results: list[Any] = [None] * len(self._pipes)
        running, interrupt = set(range(len(self._pipes))), HeldInterrupt()
        holding = nullcontext() if patience is None else interrupt.holding()
        with forwarding_stops(self.processes), holding:
            self._busy = True
            self._send(pickle.dumps((take_held_signals(), sys.argv, task)))
            failures = self._collect(running, results, limit, _GRACE_SECONDS, interrupt)
            died = any(isinstance(failure, _RankDiedError) for failure in failures)
            if (failures or interrupt.error) and running and patience is not None and not died:
                self.interrupted = True
                self._send(INTERRUPT)
                self._collect(running, results, patience)
            self._busy = bool(running)
        if interrupt.error is not None:
            raise interrupt.error.with_traceback(None)
        if failures:
            raise min(failures, key=is_consequence)
        if running:
            raise DeadlineError(f"ranks {sorted(running)} did not finish in {limit} s")
        self.interrupted = False
        return results

    def close(self) -> None:
        """Lets idle ranks exit by themselves, and kills the others."""
        try:
            if not self._busy:
                self._send(b"")
                with suppress(subprocess.TimeoutExpired):
                    for process in self.processes:
                        process.wait(30)
        finally:
            for process in self.processes:
                process.kill()
            for process, pipe in zip(self.processes, self._pipes, strict=True):
                process.wait()
                pipe.close()
            self._store = None
            self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _send(self, message: bytes) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # a dead rank is reported when its result is due
                pipe.send_bytes(message)

    def _collect(
        self,
        running: set[int],
        results: list[Any],
        limit: float | None,
        grace: float | None = None,
        interrupt: HeldInterrupt | None = None,
    ) -> list[Exception]:
        """Takes ranks out of `running` for `limit` seconds, until `grace` after a failure, or
        until the interrupt comes."""
        failures = []
        deadline = time.monotonic() + (math.inf if limit is None else limit)
        while running and time.monotonic() < deadline and not (interrupt and interrupt.error):
            ready = wait([*(self._pipes[rank] for rank in running), *self._output.sources], 0.2)
            self._output.forward()
            for rank in sorted(running):
                # A rank's own child may hold its pipe open after it has died.
                if self._pipes[rank] in ready or self.processes[rank].poll() is not None:
                    running.remove(rank)
                    results[rank], error = self._receive(rank)
                    if error is not None:
                        failures.append(error)
                        deadline = deadline if grace is None else time.monotonic() + grace
        self._output.forward(finish=True)
        return failures

    def _spawn(self, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs, self._output.for_child() as (stdout, stderr):
            command = [sys.executable, "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)]
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
            )
            self.processes.append(process)
            self._pipes.append(Connection(ours.detach()))

    def _receive(self, rank: int) -> tuple[Any, Exception | None]:
        try:
            if not self._pipes[rank].poll():
                raise EOFError
            held, message = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):
            status = self.processes[rank].wait()
            how = f"status {status}" if status >= 0 else f"signal {signal.Signals(-status).name}"
            return None, _RankDiedError(f"rank {rank} ended with {how}")
        hold_signals(held)  # for the next run, which may be on other ranks
        try:
            result, error, traceback = pickle.loads(message)
        except Exception as unreadable:
            return None, explained(f"could not unpickle the result of rank {rank}", unreadable)
        if error is not None:
            error.add_note(f"On rank {rank}:\n{traceback}")
        return result, error


class _RankDiedError(CommunicationError):
    pass


def is_consequence(error: Exception) -> bool:
    """Whether the error only tells that some other rank had failed."""
    lost_peer = isinstance(error, CommunicationError) or "gloo" in str(error)
    return lost_peer and not isinstance(error, _RankDiedError | DeadlineError)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle alone drops the name of a function's file, which tracebacks need.

    It also fails on modules of a subclass, such as `torch.backends.cudnn`.
    """

    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, types.CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:
            return importlib.import_module, (thing.__name__,)
        return super().reducer_override(thing)


def _pickled(task: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(task)
    return file.getvalue()


def _cell_sources() -> dict[str, Any]:
    """A notebook's cells lie in no file, and a rank's traceback needs their lines."""
    entries = list(linecache.cache.items())
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // count)}
    launch = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # the store's server is here, and not in rank 0
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return {name: str(value) for name, value in {**defaults, **os.environ, **launch}.items()}
