"""Making a job: of a launcher's ranks, of a process group's, or of some ranks of another job."""

import logging
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist

from wholestore.checks import MAX_RANKS, whole_number
from wholestore.comm.channel import Channel
from wholestore.comm.groups import Groups, order_nccl_launches
from wholestore.comm.hosts import Hosts, Peer, host_identity
from wholestore.comm.job import Job
from wholestore.comm.lifecycle import forget_closed_splits
from wholestore.comm.rendezvous import (
    Meeting,
    find_launcher,
    fresh_store,
    launchers_meeting,
    share_through_store,
)
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import share_idle_buffers
from wholestore.device.select import Device, select_runtime
from wholestore.errors import CommunicationError, Explaining, InvalidTypeError, WholeStoreError

_log = logging.getLogger("wholestore")


def start_job(
    group: dist.ProcessGroup | None, device: Device, timeout: float, meeting: Meeting | None = None
) -> Job:
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InvalidTypeError(f"init: group must be a process group of this rank, not {group!r}")
    with ExitStack() as undo:
        channel, store = _connect(group, timeout, meeting)
        undo.callback(channel.close)
        with Vote(channel, "init") as vote:
            if device is None and group is not None:
                device = group.bound_device_id
            runtime = select_runtime(device, channel.hosts.place)
            runtime.activate()
            share_idle_buffers(len(channel.hosts.neighbours))
            gpus = vote.share(runtime.backend.uuid() if isinstance(runtime, CudaRuntime) else None)
        peers = list(map(Peer, channel.hosts.names, gpus.value))
        backend = _device_backend(runtime, peers)
        if backend == "nccl":
            order_nccl_launches()
        groups = Groups(channel, backend, group, local=_local_libraries(channel, group, meeting))
        undo.callback(groups.close)
        with Explaining("init"):
            groups.open(store)
        groups.connect("init", runtime, groups.device)
        # No rank may leave, and perhaps exit with the store, while another is still connecting.
        with Vote(channel, "init"):
            job = Job(channel, runtime, peers, groups, store)
        undo.pop_all()
    hosts = len(job.hosts.ranks_of)
    _log.info("rank %d of %d, on %s and %d hosts", job.rank, job.size, runtime.device, hosts)
    return job


def split_job(parent: Job, operation: str, color: int | None, key: int) -> Job | None:
    """Collective. The job of the ranks with this color, in the order of their keys and ranks."""
    with parent.vote(operation) as vote:
        color = -1 if color is None else whole_number("color", color)
        choices = vote.share((color, whole_number("key", key, -(2**63)), dist.get_rank()))
    colors, keys, world_ranks = zip(*choices.value, strict=True)
    members = sorted((r for r in range(parent.size) if colors[r] == color), key=keys.__getitem__)
    parent.splits_made += 1
    name, job = f"split/{parent.splits_made}/{color}", None
    with ExitStack() as undo:
        with parent.vote(operation):
            if color >= 0:
                store, rank = dist.PrefixStore(name, parent.store), members.index(parent.rank)
                peers = [parent.peers[member] for member in members]
                hosts = Hosts([peer.host for peer in peers], rank)
                channel = Channel(rank, hosts, parent.channel.timeout)
                undo.callback(channel.close)
                channel.connect(dist.PrefixStore("channel", store))
                backend = _device_backend(parent.runtime, peers)
                groups = Groups(channel, backend, world_ranks=[world_ranks[r] for r in members])
                undo.callback(groups.close)
                groups.open(store)
                groups.connect(operation, parent.runtime, groups.device)
                job = Job(channel, parent.runtime, peers, groups, store)
        undo.pop_all()
    if job is not None:
        forget_closed_splits(parent)
        parent.splits[name] = job, members
    return job


def _connect(
    group: dist.ProcessGroup | None, timeout: float, meeting: Meeting | None
) -> tuple[Channel, dist.Store]:
    try:
        if group is not None:
            meeting = Meeting(group.get_group_store(), group.rank(), group.size())
        if place := meeting or find_launcher():
            whole_number("init: the number of ranks", place.size, 1, MAX_RANKS)
        meeting = meeting or launchers_meeting(timedelta(seconds=timeout))
        store, rank, size = fresh_store(meeting, timeout), meeting.rank, meeting.size
        hosts = share_through_store(store, rank, size, host_identity(), timeout)
        channel = Channel(rank, Hosts(hosts, rank), timeout)
        channel.connect(dist.PrefixStore("channel", store))
        return channel, store
    except WholeStoreError:
        raise
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        raise CommunicationError(
            f"init: could not reach the other ranks: {error}. Every rank must call init(). Check "
            "MASTER_ADDR and MASTER_PORT, and on several hosts GLOO_SOCKET_IFNAME"
        ) from error


def _local_libraries(
    channel: Channel, group: dist.ProcessGroup | None, meeting: Meeting | None
) -> tuple[str, ...]:
    """Those through which this process has no other host to reach."""
    if len(channel.hosts.ranks_of) > 1 or (group is not None and group is not dist.group.WORLD):
        return ()
    # NCCL chooses its interface once for the life of a process.
    return ("gloo",) if meeting is not None and meeting.more_hosts else ("gloo", "nccl")


def _device_backend(runtime: Runtime, peers: list[Peer]) -> str | None:
    gpus = {peer.gpu for peer in peers}
    exclusive = None not in gpus and len(gpus) == len(peers)  # NCCL refuses ranks that share a GPU
    return runtime.collectives if exclusive and isinstance(runtime, CudaRuntime) else None
