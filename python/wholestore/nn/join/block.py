"""The block of DDP's `join()`. A rank that has run out of batches must still serve its rows.

Inside that block, the ranks announce each collective call before its first vote, and a rank that
has left the block makes the same call with no ids. They also announce DDP's own two turns, at which
that rank goes back to torch's loop. So all ranks communicate in one order, as NCCL needs.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from wholestore import _torch, _torch_patches
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.errors import InvalidValueError
from wholestore.nn.join.announced import announcers
from wholestore.nn.join.announcements import Announcements
from wholestore.nn.weights.weight import Weight, weights_in

_FORWARD, _BACKWARD = ["DDP's forward"], ["DDP's backward"]
_OPERATION = "join"


@functools.cache
def watch_joins() -> None:
    """torch has no hook for the start of the block, or for its end before the first all-reduce."""
    kind: Any = Join
    enter, leave = kind.__enter__, kind.__exit__

    def entering(join: Any) -> Any:
        join.with_tables = _JoinBlock.of(join)
        return enter(join)

    def leaving(join: Any, *error: Any) -> Any:
        with vars(join).pop("with_tables", None) or ExitStack():
            return leave(join, *error)

    kind.__enter__, kind.__exit__ = entering, leaving


class _NoBackwardError(Exception):
    """Ends torch's hook where the other ranks reduce nothing, as for a model of only tables."""


class _JoinBlock(ExitStack):
    @classmethod
    def of(cls, join: Join) -> "_JoinBlock | None":
        members = _torch.joinables_of(join)
        ddps = [each for each in members if isinstance(each, DistributedDataParallel)]
        jobs = {weight.trained.table.job for ddp in ddps for weight in weights_in(ddp)}
        if all(job.size == 1 for job in jobs):
            return None
        if len(members) > 1 or [job.size for job in jobs] != [ddps[0].process_group.size()]:
            raise InvalidValueError(
                "join: with tables it takes one DDP model and nothing else, and their "
                "communicator must have that model's ranks"
            )
        if not _torch.divides_by_all_ranks(ddps[0]):
            raise InvalidValueError(
                "join: the gradients of tables are averaged over all ranks; leave "
                "divide_by_initial_world_size at True"
            )
        return cls(join, ddps[0], *jobs)

    def __init__(self, join: Join, ddp: DistributedDataParallel, job: Job) -> None:
        super().__init__()
        self._job, self._announcements = job, Announcements(weights_in(ddp))
        self._depth = 0  # of the calls that are running, of which the outermost is announced
        self._describe: Callable[[], list[Any]] | None = None  # until that has been
        self._reduces = False  # whether DDP's next backward does
        self._ahead: list[Any] | None = None  # a turn that torch's loop has yet to reach
        self._dense = [p for p in ddp.parameters() if p.requires_grad and not isinstance(p, Weight)]
        hooks = [
            ddp.register_forward_pre_hook(self._forward),
            ddp.register_forward_hook(self._outputs),
        ]
        if self._dense:
            hooks.append(register_multi_grad_hook(self._dense, self._backward, mode="any"))
        for hook in hooks:
            self.callback(hook.remove)
        self.callback(_torch_patches.around_join(join, ddp, self._count, self._hook, self._reduce))
        vars(job)["vote"] = self._vote
        self.callback(vars(job).pop, "vote")
        announcers.append(self)
        self.callback(announcers.remove, self)

    # On a rank that has batches.

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._job.background.here.inside:
            return function(*args, **kwargs)
        if self._depth == 0:
            self._describe = self._announcements.describer(name, args, kwargs)
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1
            self._describe = self._describe if self._depth else None

    def _vote(self, operation: str) -> Vote:
        if not self._job.background.here.inside:  # prefetch has its own channel
            describe, self._describe = self._describe, None
            if describe is not None or self._depth == 0:
                self._announce(describe() if describe else ["unknown", operation])
        return Job.vote(self._job, operation)

    @_torch.never_compiled
    def _forward(self, *_: object) -> None:
        self._announce(_FORWARD)

    @_torch.never_compiled
    def _outputs(self, ddp: Any, inputs: object, outputs: object) -> None:
        self._reduces = bool(self._dense) and ddp.require_backward_grad_sync
        tracked = [t for t in _torch.tree_leaves(outputs) if getattr(t, "grad_fn", None)]
        if tracked:  # since this rank may use none of the dense parameters
            register_multi_grad_hook(tracked, self._backward, mode="any")

    def _backward(self, _: object) -> None:
        if self._reduces:
            self._reduces = False
            self._announce(_BACKWARD)

    def _announce(self, call: list[Any] | None) -> list[Any] | None:
        """Collective. Returns the others' turn to a rank with no call, once it has announced it."""
        job = self._job
        with job.section(_OPERATION):
            with Job.vote(job, _OPERATION) as vote:
                calls = vote.share(call)
            theirs: list[Any] | None = next(filter(None, calls.value), None)
            if all(calls.value) or theirs in (None, _FORWARD, _BACKWARD):
                return theirs
            with Job.vote(job, _OPERATION):  # so that all ranks hear if it cannot follow
                repeat = None if call else self._announcements.prepared(*theirs)
        if repeat is not None:
            self._depth += 1
            try:
                repeat()
            finally:
                self._depth -= 1
        return theirs

    # On a rank that has none.

    def _follow(self, *turns: list[str]) -> list[Any] | None:
        """Until one of these, or until no rank has batches."""
        while (call := self._announce(None)) is not None and call not in turns:
            pass
        return call

    def _count(self, torchs: Callable[[], int]) -> int:
        if self._ahead is None:
            self._follow(_FORWARD)
        self._ahead = None
        return torchs()

    def _hook(self, torchs: Callable[[], None]) -> None:
        with suppress(_NoBackwardError):
            torchs()

    def _reduce(self, torchs: Callable[[], None]) -> None:
        if (turn := self._follow(_FORWARD, _BACKWARD)) != _BACKWARD:
            self._ahead = turn or []
            raise _NoBackwardError
        torchs()
