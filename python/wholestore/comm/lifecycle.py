"""Ending a job with all that it holds, and putting its ranks in step again after a failure."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch.distributed as dist

from wholestore.bindings.memory import trim_buffers
from wholestore.comm.background import Background
from wholestore.comm.job import Job


def with_splits(job: Job) -> Iterator[Job]:
    """The job and the open ones that were split from it, each before its own splits."""
    if not job.channel.closed:
        yield job
        for split, _ in list(job.splits.values()):
            yield from with_splits(split)


def forget_closed_splits(job: Job) -> None:
    job.splits = {name: split for name, split in job.splits.items() if not split[0].channel.closed}


def give_up(job: Job, reason: str) -> None:
    for member in with_splits(job):
        member.channel.give_up(reason)
        member.background.give_up(reason)


def reconnect(job: Job, attempt: int, regroup: bool) -> None:
    """Collective. Puts the ranks in step again, and keeps the tables.

    `attempt` is a number that no earlier call had. `regroup` also replaces aborted groups.
    """
    for gradients in job.gradients:  # or the next step would apply those of the failed run
        gradients.forget()
    channel, prefetched = job.channel, job.background.connection is not None
    job.background.close()
    channel.close()
    store = dist.PrefixStore(f"again/{attempt}", job.store)
    channel.connect(dist.PrefixStore("channel", store))
    if regroup:
        job.groups.close()
        job.groups.open(store)
        job.groups.connect("reconnect", job.runtime, job.groups.device)
    job.background = Background(channel, job.runtime, job.groups, store)
    forget_closed_splits(job)
    with job.publishing("reconnect") as vote:
        made = vote.greatest(job.tables_made, job.splits_made)
        open_splits, any_prefetched = vote.share([*job.splits]), vote.share(prefetched)
    job.tables_made, job.splits_made = made.value
    job.last_reconnection = attempt + 1
    if any(any_prefetched.value):
        job.background.connect("reconnect")
    for name, (split, members) in job.splits.items():
        if all(name in open_splits.value[rank] for rank in members):
            reconnect(split, attempt, regroup)
        else:
            close(split, after_error=True)


def close(job: Job, after_error: bool) -> None:
    """Does every step even if one fails. `after_error` if the others may not be finalizing."""
    channel, runtime, groups = job.channel, job.runtime, job.groups
    if channel.closed or channel.in_worker:
        return
    out_of_step = after_error or channel.failure is not None
    steps: list[Callable[[], object]] = [
        functools.partial(close, split, out_of_step) for split, _ in reversed(job.splits.values())
    ]
    steps.append(functools.partial(job.saver.close, after_error))
    steps += [job.background.close, channel.close, runtime.stop_thread]
    steps.append(job.close_tables)
    # NCCL's orderly end waits for the other ranks, and so may any stream with a transfer on it.
    if out_of_step:
        steps.append(groups.abort)
    if not (out_of_step and groups.borrows_nccl):
        steps += [runtime.synchronize, runtime.release_dropped]
    steps += [groups.close, trim_buffers, job.raise_deferred]
    job.splits, job.store = {}, dist.HashStore()  # a kept communicator must not hold its port
    with ExitStack() as remaining:
        for step in reversed(steps):
            remaining.callback(step)
