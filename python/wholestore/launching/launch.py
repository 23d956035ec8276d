"""Starting the ranks of a job on this host, for one function or for many."""

import gc
import os
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from wholestore.checks import MAX_LAUNCHED_RANKS, seconds, whole_number
from wholestore.comm import lifecycle
from wholestore.comm.communicator import init, job_of, live_jobs
from wholestore.device.select import Device
from wholestore.errors import ClosedError, Explaining, InvalidTypeError
from wholestore.launching.ranks import Ranks
from wholestore.launching.worker import interruptible

Result = TypeVar("Result")


def launch(
    fn: Callable[..., Result],
    nprocs: int,
    *args: Any,
    device: Device = None,
    timeout: float = 300.0,
) -> list[Result]:
    """Runs a function on the ranks of a new job. If one fails, all are ended.

    SIGTERM goes on to ranks that catch it, as with a `StopRequest`, and they have time to return.

    Args:
        fn: Is called as `fn(comm, *args)`. It may be a closure, or come from a notebook's cell.
        nprocs: How many ranks to start on this host, up to 1,024.
        *args: Go to every rank.
        device: As for `init`, on each rank.
        timeout: The most seconds that a call waits for another rank.

    Returns:
        The results, by rank.

    Raises:
        Exception: That of the rank that failed, with its traceback as a note.
        CommunicationError: A rank died.

    Example:
        >>> ws.launch(lambda comm: comm.rank, 2)
        [0, 1]
    """
    with Explaining("launch"):
        check_function(fn)
        nprocs = whole_number("nprocs", nprocs, 1, MAX_LAUNCHED_RANKS)
        timeout = seconds("timeout", timeout)
    with Ranks(nprocs) as ranks:
        return ranks.run(_run_with_communicator, fn, args, device, timeout)


def _run_with_communicator(
    fn: Callable[..., Result], args: tuple[Any, ...], device: Device, timeout: float
) -> Result:
    with init(device=device, timeout=timeout) as comm:
        return fn(comm, *args)


class Cluster:
    """Ranks that stay alive between calls of `run`, and keep their tables in `comm.state`.

    They end with `close()`, the `with` block, this object or this process.

    Args:
        nprocs: How many ranks to start on this host, up to 1,024.
        device: As for `init`, on each rank.
        timeout: The most seconds that a call waits for another rank.

    Example:
        >>> with ws.Cluster(2) as cluster:
        ...     cluster.run(lambda comm: comm.state.update(t=ws.from_tensor(comm, torch.arange(9))))
        ...     rows = cluster.run(lambda comm: comm.state["t"][[8, 0]])
    """

    def __init__(self, nprocs: int, *, device: Device = None, timeout: float = 300.0) -> None:
        with Explaining("Cluster"):
            self._size = whole_number("nprocs", nprocs, 1, MAX_LAUNCHED_RANKS)
            self._device, self._timeout = device, seconds("timeout", timeout)
        self._ranks = Ranks(self._size)
        self._close = weakref.finalize(self, _close_from, os.getpid(), self._ranks)
        self._runs = 0
        self._in_step = True
        try:
            self._ranks.run(_run_and_stay, lambda comm: None, (), device, self._timeout, None)
        except BaseException:
            self.close()
            raise

    def run(self, fn: Callable[..., Result], *args: Any) -> list[Result]:
        """Runs a function on every rank.

        If it raises on one, or is interrupted here, all are stopped, and the cluster can be used
        again with its tables. A second interrupt, or a rank's death, closes the cluster. SIGTERM
        goes on to the ranks, as in `launch`.

        Args:
            fn: Is called as `fn(comm, *args)`. It may be a closure, or come from a notebook's cell.
            *args: Go to every rank.

        Returns:
            The results, by rank.

        Raises:
            Exception: That of the rank that failed, with its traceback as a note.
            ClosedError: The cluster is closed.
        """
        with Explaining("Cluster.run"):
            check_function(fn)
            if not self._close.alive:
                raise ClosedError("the cluster is closed, and its tables are gone; start another")
        self._runs += 1
        repair = None if self._in_step else (self._runs, self._ranks.interrupted)
        try:
            outcomes = self._ranks.run(
                _run_and_stay, fn, args, self._device, self._timeout, repair, patience=self._timeout
            )
        except BaseException as error:
            self._in_step = False
            if not self._ranks.ready:
                self.close()
                error.add_note("The cluster is closed.")
            raise
        self._in_step = all(in_step for _, in_step in outcomes)
        return [result for result, _ in outcomes]

    def close(self) -> None:
        """Ends the ranks, and with them their tables."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster(nprocs={self._size}{'' if self._close.alive else ', closed'})"


def check_function(fn: object) -> None:
    if not callable(fn):
        raise InvalidTypeError(f"fn must be a function, not {fn!r}")


def _close_from(owner: int, ranks: Ranks) -> None:
    if os.getpid() == owner:  # and not in a fork of it
        ranks.close()


def _run_and_stay(
    fn: Callable[..., Result],
    args: tuple[Any, ...],
    device: Device,
    timeout: float,
    repair: tuple[int, bool] | None,
) -> tuple[Result, bool]:
    """The result, and whether the ranks are still in step."""
    if repair is not None and live_jobs():
        gc.collect()  # the failed run's DDP wrapper still has hooks on the model
        lifecycle.reconnect(live_jobs()[0], *repair)
    # Never left, so that a `with init()` in the function does not end the cluster's tables.
    comm = init(device=device, timeout=timeout).__enter__()
    try:
        with interruptible():
            result = fn(comm, *args)
        for job in live_jobs():  # or closing the cluster might cut a background save short
            job.saver.settle()
    except BaseException as error:
        lifecycle.give_up(job_of(comm, "Cluster.run"), f"this rank raised {error!r}")
        raise
    return result, all(job.channel.failure is None for job in live_jobs())
