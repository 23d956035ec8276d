"""`init`, `finalize` and the communicator that lives between them."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Self, cast, overload

import torch
import torch.distributed as dist

from wholestore.bindings.section import refuse_handler
from wholestore.checks import seconds
from wholestore.comm import lifecycle
from wholestore.comm.bootstrap import split_job, start_job
from wholestore.comm.job import Job
from wholestore.comm.rendezvous import Meeting
from wholestore.device.select import Device, select_runtime
from wholestore.errors import ClosedError, Explaining, InvalidTypeError, InvalidValueError
from wholestore.tracing import Arguments, Result, traced


class Communicator:
    """The ranks of a job. `init()` makes it, and its outermost `with` block finalizes it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._state: dict[Any, Any] = {}
        self._node: Communicator | None = None
        self._open_blocks = 0

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._job.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._job.size

    @property
    def local_rank(self) -> int:
        """This rank's place among the ranks of its host."""
        return self._job.hosts.place

    @property
    def local_size(self) -> int:
        """The number of ranks on this host."""
        return len(self._job.hosts.neighbours)

    @property
    def device(self) -> torch.device:
        """Where results land."""
        return self._job.runtime.device

    @property
    def group(self) -> dist.ProcessGroup:
        """The torch process group of these ranks, for DDP and the user's own collectives."""
        if self._job.groups.users is None:
            raise ClosedError("group: the communicator was finalized; call init() again")
        return self._job.groups.users

    @property
    def state(self) -> dict[Any, Any]:
        """For whatever should outlive one `Cluster.run`. Each rank has its own."""
        return self._state

    @traced("barrier")
    def barrier(self, *, timeout: float | None = None) -> None:
        """Waits for every rank and the current stream. All ranks then see all earlier writes.

        Collective.

        Args:
            timeout: Seconds to wait, in place of the communicator's.

        Raises:
            DeadlineError: A rank did not come in time.
            InvalidIdError: An earlier call on the GPU had an id out of range.
        """
        with self._job.section("barrier"):
            self._job.users_barriers += 1
            with self._job.publishing("barrier") as vote:
                vote.timeout = None if timeout is None else seconds("timeout", timeout)
                self._job.background.finish_reads()  # since a write through a view may follow
        self._job.raise_deferred()

    @overload
    def split(self, color: int, *, key: int = 0) -> "Communicator": ...
    @overload
    def split(self, color: int | None, *, key: int = 0) -> "Communicator | None": ...
    def split(self, color: int | None, *, key: int = 0) -> "Communicator | None":
        """A communicator of some of these ranks.

        Collective. It ends with this communicator, or with its own `with` block.

        Args:
            color: Ranks that pass the same number are together. None leaves this rank out.
            key: The new ranks are in the order of their keys, and then of their ranks here.

        Returns:
            This rank's new communicator, or None if it was left out.

        Example:
            >>> pair = comm.split(comm.rank // 2)
        """
        with self._job.section("split"):
            job = split_job(self._job, "split", color, key)
        return None if job is None else Communicator(job)

    def node(self) -> "Communicator":
        """The communicator of this host's ranks.

        Collective. A repeat returns the same one.
        """
        with self._job.section("node"):
            with self._job.vote("node") as vote:
                node = self._node
                lacking = vote.share(node is None or job_of(node, "node").channel.closed)
            if any(lacking.value):
                self._node = self.split(self._job.hosts.neighbours[0])
        assert self._node is not None
        return self._node

    def __enter__(self) -> Self:
        self._open_blocks += 1
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        self._open_blocks -= 1
        if self._open_blocks > 0:
            return
        if self is _live:
            _finalize(after_error=kind is not None)
        else:
            lifecycle.close(self._job, after_error=kind is not None)

    def __repr__(self) -> str:
        state = ", finalized" if self._job.channel.closed else ""
        return f"Communicator(rank={self.rank}, size={self.size}, device={self.device}{state})"


_live: Communicator | None = None


def init(
    *, group: dist.ProcessGroup | None = None, device: Device = None, timeout: float = 300.0
) -> Communicator:
    """Joins the other ranks.

    Collective. A repeat returns the live communicator.

    Args:
        group: The ranks. By default they are those of torch's default group, else of the
            launcher's variables, else this process alone.
        device: This rank's. By default it is a GPU if one can be used.
        timeout: How many seconds any call waits for another rank.

    Returns:
        The communicator, whose outermost `with` block finalizes it.

    Raises:
        CommunicationError: The other ranks cannot be reached.
        InvalidValueError: A communicator of another group or device is live.

    Example:
        >>> with ws.init() as comm:
        ...     comm.barrier()
    """
    global _live
    with Explaining("init"):
        timeout = seconds("timeout", timeout)
        if _live is not None:
            _check_repeat(_live, group, device)
    if _live is None:
        _live = Communicator(start_job(group, device, timeout))
    return _live


def init_at(meeting: Meeting, device: Device, timeout: float) -> Communicator:
    """For a launcher that sets no variables."""
    global _live
    if _live is not None or dist.is_initialized():
        raise InvalidValueError("init: this process is a rank of another job; finalize that first")
    _live = Communicator(start_job(None, device, timeout, meeting))
    return _live


def finalize() -> None:
    """Finishes a background save, and closes every table and the communicator.

    It may be called again.

    Raises:
        WholeStoreError: That save failed, or a call on the GPU had an id out of range, and nothing
            has raised it yet. All is closed nevertheless.
    """
    refuse_handler("finalize")  # the call that it has interrupted would go on with closed tables
    _finalize(after_error=sys.exception() is not None)


def _finalize(after_error: bool) -> None:
    global _live
    closing, _live = _live, None
    if closing is not None:
        closing.state.clear()
        lifecycle.close(job_of(closing, "finalize"), after_error)


def live_jobs() -> list[Job]:
    """That of `init`, if any, and then those that were split from it."""
    return [] if _live is None else list(lifecycle.with_splits(job_of(_live, "init")))


def live_communicator(operation: str) -> Communicator:
    if _live is None:
        raise ClosedError(f"{operation}: there is no communicator; call init() first")
    return _live


def live_job(operation: str) -> Job:
    return job_of(live_communicator(operation), operation)


def job_of(comm: object, operation: str) -> Job:
    if not isinstance(comm, Communicator):
        raise InvalidTypeError(
            f"{operation}: the first argument must be the communicator that init() returns, "
            f"not {type(comm).__name__}"
        )
    return comm._job  # noqa: SLF001


def _check_repeat(live: Communicator, group: dist.ProcessGroup | None, device: Device) -> None:
    job = job_of(live, "init")
    if job.channel.failure is not None:
        job.channel.check("the live communicator cannot be used")
    other_group = group is not None and group is not job.groups.users
    if other_group or (
        device is not None and select_runtime(device, live.local_rank) is not job.runtime
    ):
        wanted = "group" if other_group else "device"
        raise InvalidValueError(f"{live} is live; call finalize() before choosing another {wanted}")


@atexit.register
def _finalize_at_exit() -> None:
    _finalize(after_error=hasattr(sys, "last_value"))


def _forget_in_child() -> None:
    """A forked process must not tear down its parent's groups."""
    global _live
    for job in live_jobs():
        for table in job.tables:
            table.leave_to_parent()
    _inherited.append(_live)
    _live = None


_inherited: list[Communicator | None] = []
os.register_at_fork(after_in_child=_forget_in_child)


def collective(
    operation: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Traces a function whose first argument is `comm`, and runs it in that job's section."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(comm: Any, *arguments: Any, **options: Any) -> Result:
            with job_of(comm, operation).section(operation):
                return function(comm, *arguments, **options)

        return traced(operation)(cast("Callable[Arguments, Result]", call))

    return decorate
