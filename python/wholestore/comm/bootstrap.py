"""Finding the other ranks, and making the process groups."""

import functools
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from wholestore.comm.agreement import Agreement
from wholestore.comm.channel import Channel
from wholestore.comm.job import Job, Peer
from wholestore.comm.transport import Transport
from wholestore.errors import CommunicationError, Explaining, InvalidTypeError
from wholestore.runtime.cuda import CudaRuntime
from wholestore.runtime.limits import boot_id
from wholestore.runtime.select import Device, select_runtime


def start_job(group: dist.ProcessGroup | None, device: Device, timeout: float) -> Job:
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InvalidTypeError(f"init: group must be a process group of this rank, not {group!r}")
    limit = timedelta(seconds=timeout)
    with ExitStack() as teardown:
        channel, store = _connect(group, limit)
        teardown.callback(channel.close)

        with Agreement(channel, "init") as call:
            call.note = _host_identity()
        hosts = call.notes
        with Agreement(channel, "init") as call:
            if device is None and group is not None:
                device = group.bound_device_id
            runtime = select_runtime(device, hosts[: channel.rank].count(hosts[channel.rank]))
            runtime.activate()
            call.note = runtime.backend.uuid() if isinstance(runtime, CudaRuntime) else None
        gpus = call.notes

        # NCCL refuses ranks that share a GPU.
        exclusive = None not in gpus and len(set(gpus)) == len(gpus)
        backend = runtime.collectives if exclusive and isinstance(runtime, CudaRuntime) else None
        users_group = group
        with Explaining("init"):
            if group is None:
                group = _make_default_group(store, channel, backend, limit, teardown)
            device_group = _device_group(group, backend, store, limit, teardown)
        # No rank may leave, and perhaps exit with the store, while another is still connecting.
        with Agreement(channel, "init"):
            peers = [Peer(host, gpu) for host, gpu in zip(hosts, gpus, strict=True)]
        abort = (
            device_group.abort if backend == "nccl" and device_group is not users_group else None
        )
        transport = Transport(channel, runtime, device_group)
        return Job(transport, peers, group, store, teardown.pop_all(), abort)


def _connect(group: dist.ProcessGroup | None, limit: timedelta) -> tuple[Channel, dist.Store]:
    try:
        if group is not None:
            root, rank, size = group.get_group_store(), group.rank(), group.size()
        elif "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            names = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")
            root, rank, size = _launcher_store(tuple(map(os.environ.get, names)), limit)
        else:
            root, rank, size = dist.HashStore(), 0, 1
        # The keys of an earlier init, or of an attempt that torchrun restarted, are still there.
        prefix = f"wholestore/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        cycle = root.add(f"{prefix}/inits/{rank}", 1)
        store = dist.PrefixStore(f"{prefix}/{cycle}", root)
        return Channel(dist.PrefixStore("channel", store), rank, size, limit.total_seconds()), store
    except (RuntimeError, ValueError) as error:
        raise CommunicationError(
            f"init: could not reach the other ranks: {error}. Every rank must call init(), with "
            "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set as torchrun sets them"
        ) from error


_launcher_stores: dict[object, tuple[dist.Store, int, int]] = {}


def _launcher_store(launch: object, limit: timedelta) -> tuple[dist.Store, int, int]:
    """Kept for later inits: rank 0 may be its server, and a slower rank may still be using it."""
    if launch not in _launcher_stores:
        _launcher_stores[launch] = next(dist.rendezvous("env://", timeout=limit))
    _launcher_stores[launch][0].set_timeout(limit)
    return _launcher_stores[launch]


def _host_identity() -> str:
    try:
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        network = ""
    return f"{boot_id()}/{network}/{os.geteuid()}"


def _make_default_group(
    store: dist.Store, channel: Channel, backend: str | None, limit: timedelta, teardown: ExitStack
) -> dist.ProcessGroup:
    hook_before = sys.excepthook
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo",
        store=dist.PrefixStore("default", store),
        rank=channel.rank,
        world_size=channel.size,
        timeout=limit,
    )
    group = dist.group.WORLD
    assert group is not None
    teardown.callback(functools.partial(_destroy_default_group, group, hook_before, sys.excepthook))
    return group


def _destroy_default_group(group: dist.ProcessGroup, hook_before: Any, torch_hook: Any) -> None:
    if dist.group.WORLD is group:  # the user may have destroyed it, and even made another
        dist.destroy_process_group()
    if sys.excepthook is torch_hook:  # torch adds one more wrapper for each group
        sys.excepthook = hook_before


def _device_group(
    group: dist.ProcessGroup,
    backend: str | None,
    store: dist.Store,
    limit: timedelta,
    teardown: ExitStack,
) -> Any:
    """The group for payloads on the GPU, if there can be one."""
    if backend is None:
        return None
    if backend in dist.get_backend_config(group):
        # Sharing DDP's NCCL communicator keeps both in one order, and costs no GPU memory.
        return group
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = limit
    own = dist.ProcessGroupNCCL(
        dist.PrefixStore("nccl", store), group.rank(), group.size(), options
    )
    teardown.callback(own.shutdown)
    return own
