"""Starting the ranks of a job on this host."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

import cloudpickle
import torch.distributed as dist

from wholestore.checks import seconds, whole_number
from wholestore.comm.communicator import init
from wholestore.errors import CommunicationError, DeadlineError, Explaining, InvalidTypeError
from wholestore.runtime.select import Device

Result = TypeVar("Result")

MAX_LAUNCHED_RANKS = 1024

_GRACE_SECONDS = 2.0  # for the other ranks to report, once one has failed
_WORKER = (
    "import sys; descriptor = int(sys.argv.pop(1)); sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from wholestore.comm.worker import serve; serve(descriptor)"
)


def launch(
    fn: Callable[..., Result],
    nprocs: int,
    *args: Any,
    device: Device = None,
    timeout: float = 300.0,
) -> list[Result]:
    """Runs `fn(comm, *args)` in `nprocs` new processes, and returns their results by rank.

    `device` and `timeout` go to each rank's `init()`. If a rank fails, all are ended, and its error
    is raised here with its traceback as a note.
    """
    with Explaining("launch"):
        if not callable(fn):
            raise InvalidTypeError(f"the first argument must be a function, not {fn!r}")
        nprocs = whole_number("nprocs", nprocs, 1, MAX_LAUNCHED_RANKS)
        timeout = seconds("timeout", timeout)
    with Ranks(nprocs) as ranks:
        return ranks.run(_run_with_communicator, fn, args, device, timeout)


def _run_with_communicator(
    fn: Callable[..., Result], args: tuple[Any, ...], device: Device, timeout: float
) -> Result:
    with init(device=device, timeout=timeout) as comm:
        return fn(comm, *args)


class Ranks:
    """Processes that have a launcher's variables, and run one function after another."""

    def __init__(self, count: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._busy = False
        # TCPStore would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_LAUNCHED_RANKS)
        port = listener.getsockname()[1]
        self._store: dist.TCPStore | None = dist.TCPStore(
            "127.0.0.1",
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        with ExitStack() as undo:
            undo.callback(self.close)
            for rank in range(count):
                self._spawn(_environment(rank, count, port))
            undo.pop_all()

    def run(
        self, function: Callable[..., Any], *arguments: Any, limit: float | None = None
    ) -> list[Any]:
        """The results by rank. `limit` is the most seconds that they may take."""
        with Explaining("launch could not pickle the function or its arguments"):
            task = cloudpickle.dumps((function, arguments))
        self._busy = True
        for pipe in self._pipes:
            with suppress(OSError):  # a dead rank is reported below
                pipe.send_bytes(task)
        results: list[Any] = [None] * len(self._pipes)
        failures: list[Exception] = []
        running = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = None if limit is None else time.monotonic() + limit
        while running and (deadline is None or time.monotonic() < deadline):
            ready = wait(list(running), 0.2)
            for pipe, rank in list(running.items()):
                # A rank's own child may hold its pipe open after it has died.
                if pipe in ready or self.processes[rank].poll() is not None:
                    del running[pipe]
                    results[rank], error = self._receive(rank)
                    if error is not None:
                        failures.append(error)
                        deadline = time.monotonic() + _GRACE_SECONDS
        self._busy = bool(running)
        if failures:
            raise min(failures, key=_is_consequence)
        if running:
            raise DeadlineError(f"ranks {list(running.values())} did not finish in {limit} s")
        return results

    def close(self) -> None:
        """Lets idle ranks exit by themselves, and kills the others."""
        try:
            if not self._busy:
                for pipe in self._pipes:
                    with suppress(OSError):
                        pipe.send_bytes(b"")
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _spawn(self, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self.processes.append(process)
            self._pipes.append(Connection(ours.detach()))

    def _receive(self, rank: int) -> tuple[Any, Exception | None]:
        try:
            if not self._pipes[rank].poll():
                raise EOFError
            message = self._pipes[rank].recv_bytes()
        except (EOFError, OSError):
            status = self.processes[rank].wait()
            how = f"status {status}" if status >= 0 else f"signal {signal.Signals(-status).name}"
            return None, _RankDiedError(f"launch: rank {rank} ended with {how}")
        result, error, traceback = pickle.loads(message)
        if error is not None:
            error.add_note(f"On rank {rank}:\n{traceback}")
        return result, error


class _RankDiedError(CommunicationError):
    pass


def _is_consequence(error: Exception) -> bool:
    """Whether the error only tells that some other rank had failed."""
    lost_peer = isinstance(error, CommunicationError) or "gloo" in str(error)
    return lost_peer and not isinstance(error, _RankDiedError | DeadlineError)


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // count)}
    launch = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # the store's server is here, and not in rank 0
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return {name: str(value) for name, value in {**defaults, **os.environ, **launch}.items()}
