"""The torch process groups of a communicator: the user's, and one for payloads on the GPU."""

import os
import secrets
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.cuda import nccl

from wholestore import _torch
from wholestore.comm.channel import Channel
from wholestore.comm.gloo import sever
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime

# Left alone, both libraries listen on the host's network, even for ranks that are all on it.
_LOOPBACK_SETTINGS = {"gloo": ("GLOO_SOCKET_IFNAME", "lo"), "nccl": ("NCCL_SOCKET_IFNAME", "=lo")}
_ORDER_VARIABLE, _ORDER_VERSION = "NCCL_LAUNCH_ORDER_IMPLICIT", (2, 26)
# Each block has a channel, which takes GPU memory for every peer, after the tables were sized.
_PREFETCH_BLOCKS = 4

# The last closed group that something else still held. If DDP dropped the last reference, it would
# do so with the GIL, and wait for ever for a thread of gloo's that needs it. Python's does not.
_outliving: list[dist.ProcessGroup] = []


def order_nccl_launches() -> None:
    """Lets two NCCL communicators be at work on one GPU, which may deadlock otherwise.

    NCCL reads the setting once, so it comes too late for a program with a process group of its own.
    """
    if not dist.is_initialized():
        os.environ.setdefault(_ORDER_VARIABLE, "1")


class Groups:
    """Uses `given`, or else makes the subgroup of `world_ranks`, or else torch's default group.

    `backend` is the one that takes the ranks' device tensors, if any does. The `local` libraries
    listen only on loopback while the groups are open, also for the user's own later groups.
    """

    def __init__(
        self,
        channel: Channel,
        backend: str | None,
        given: dist.ProcessGroup | None = None,
        world_ranks: list[int] | None = None,
        local: Sequence[str] = (),
    ) -> None:
        self.users: dist.ProcessGroup | None = None
        self.device: Any = None
        self._channel, self._backend = channel, backend
        self._given, self._world_ranks, self._local = given, world_ranks, local
        self._limit = timedelta(seconds=channel.timeout)
        self._own_nccl: list[Any] = []
        self._teardown = ExitStack()

    def open(self, store: dist.Store) -> None:
        """At first, or after `close`."""
        _outliving.clear()
        for name, value in (_LOOPBACK_SETTINGS[library] for library in self._local):
            self._teardown.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        backends = "cpu:gloo,cuda:nccl" if self._backend == "nccl" else "gloo"
        if self._given is not None:
            self.users = self._given
        elif self._world_ranks is None:
            self.users = self._make_default(dist.PrefixStore("default", store), backends)
        else:
            self.users = self._make_subgroup(store, backends, self._world_ranks)
        if self._given is None and self._backend == "nccl":
            self._own_nccl.append(self.users)
        if self._backend is None:
            return
        if self._backend in dist.get_backend_config(self.users):
            # Sharing DDP's NCCL communicator keeps both in one order, and costs no GPU memory.
            self.device = self.users
        else:
            self.device = self._make_nccl(store)

    def connect(self, operation: str, runtime: Runtime, group: Any) -> None:
        """Collective. Makes NCCL connect every pair of ranks now, where a failure reaches all.

        It would wait for the first transfer, when tables may have taken the memory that it needs.
        """
        channel = self._channel
        if self._backend != "nccl" or channel.size == 1:
            return
        with Vote(channel, operation):
            sent, received = (runtime.scratch(channel.size).zero_() for _ in range(2))
        with Vote(channel, operation):
            try:
                work = group.alltoall_base(received, sent, [], [])
                channel.waits.poll(operation, work.is_completed)
                work.wait()
            except BaseException:
                for own in self._own_nccl:  # or the others would wait for this rank inside NCCL
                    own.abort()
                raise

    def another_for_device(self, operation: str, runtime: Runtime, store: dist.Store) -> Any:
        """Collective. A group like `device`, whose transfers do not queue behind that one's.

        Where NCCL cannot keep two communicators in order, it is `device` itself.
        """
        if self._backend != "nccl":
            return self.device
        with Vote(self._channel, operation) as vote:
            supported = nccl.version() >= _ORDER_VERSION
            unordered = vote.greatest(not supported or os.environ.get(_ORDER_VARIABLE) != "1")
        if unordered.value[0]:
            return self.device
        with Vote(self._channel, operation):
            group = self._make_nccl(store, _PREFETCH_BLOCKS)
        self.connect(operation, runtime, group)
        return group

    @property
    def borrows_nccl(self) -> bool:
        return self._backend == "nccl" and self.device is self._given

    def abort(self) -> None:
        """Ends the waits on groups that we made, which an orderly end would wait for."""
        for group in self._own_nccl:
            group.abort()
        if self.users is not None and self._given is None:
            sever(self.users)

    def close(self) -> None:
        made = weakref.ref(self.users) if self.users and self._given is None else None
        self.users = self.device = self._given = None
        self._own_nccl = []
        self._teardown.close()
        if made is not None and (group := made()) is not None:
            _outliving[:] = [group]

    def _make_nccl(self, store: dist.Store, most_blocks: int | None = None) -> Any:
        place = dist.PrefixStore("nccl", store), self._channel.rank, self._channel.size
        options = _torch.nccl_options(self._limit)
        if most_blocks is not None:
            options.config.max_ctas = most_blocks
        group = dist.ProcessGroupNCCL(*place, options)
        self._own_nccl.append(group)
        self._teardown.callback(group.shutdown)
        return group

    def _make_default(self, store: dist.Store, backends: str) -> dist.ProcessGroup:
        hook_before, rank, size = sys.excepthook, self._channel.rank, self._channel.size
        dist.init_process_group(
            backends, store=store, rank=rank, world_size=size, timeout=self._limit
        )
        group = dist.group.WORLD
        assert group is not None
        self._teardown.callback(_destroy_default, group, hook_before, sys.excepthook)
        return group

    def _make_subgroup(
        self, store: dist.Store, backends: str, ranks: list[int]
    ) -> dist.ProcessGroup:
        # `new_group` needs every rank of the default group, or else reuses the keys of a group that
        # was destroyed.
        name = store.compare_set("name", "", secrets.token_hex(16)).decode()
        group = _torch.new_subgroup(ranks, self._channel.rank, backends, store, name, self._limit)
        self._teardown.callback(_destroy_subgroup, group)
        return group


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _destroy_default(group: dist.ProcessGroup, hook_before: Any, torch_hook: Any) -> None:
    if dist.group.WORLD is group:  # the user may have destroyed it, and even made another
        dist.destroy_process_group()
    if sys.excepthook is torch_hook:  # torch adds one more wrapper for each group
        sys.excepthook = hook_before


def _destroy_subgroup(group: dist.ProcessGroup) -> None:
    with suppress(ValueError):  # it went with the default group
        dist.destroy_process_group(group)
