"""One thread's connection to the other ranks: its control, and its transport for host tensors."""

import os
from contextlib import ExitStack, closing
from types import TracebackType
from typing import Any, TypeVar

import torch.distributed as dist

from wholestore.bindings.mailbox import create as create_mailbox
from wholestore.bindings.section import Section
from wholestore.comm.control import Control, OneHost, OneRank
from wholestore.comm.deadlines import Waits
from wholestore.comm.descriptor_sockets import DescriptorListener, send_descriptor
from wholestore.comm.hosts import Hosts
from wholestore.comm.listener import Address, Listener
from wholestore.comm.mailbox import HostMailbox
from wholestore.comm.many_hosts import ManyHosts
from wholestore.comm.rendezvous import share_through_store
from wholestore.comm.roll_call import RemoteAttendance, RollCall
from wholestore.comm.speakers import Speakers
from wholestore.comm.transport import BetweenHosts, OwnCopy, Transport
from wholestore.errors import CommunicationError

Closable = TypeVar("Closable", Listener, HostMailbox, Speakers, BetweenHosts)

_SPIN_SECONDS = 300e-6  # about what ranks that do like work differ by


class Channel:
    """Until it is connected, the process is no rank and makes no collective calls."""

    def __init__(self, rank: int, hosts: Hosts, timeout: float) -> None:
        self.rank, self.size, self.hosts, self.timeout = rank, hosts.size, hosts, timeout
        self.waits = Waits(rank, timeout)
        self.control: Control = OneRank()
        self.transport: Transport = OwnCopy()
        self.section = Section()  # held from a call's first vote to its last transfer or write
        self._process: int | None = None
        self._teardown = ExitStack()

    def connect(self, store: dist.Store, spins: bool = True) -> None:
        """Collective. At first, or after `close`."""
        self.waits = Waits(self.rank, self.timeout)
        if self.size > 1:
            try:
                self._connect(store, spins)
            except BaseException:
                self.close()
                raise
        self._process = os.getpid()

    @property
    def closed(self) -> bool:
        return self.waits.closed

    @property
    def failure(self) -> str | None:
        return self.waits.failure

    @property
    def in_worker(self) -> bool:
        return self._process != os.getpid()

    def check(self, operation: str) -> None:
        self.waits.check(operation)
        if self._process != os.getpid():
            raise CommunicationError(
                f"{operation}: a worker process is not a rank and cannot make collective calls; "
                "make them in the process that called init(), and give workers mapped host tables"
            )

    def committed(self, operation: str) -> "_Committed":
        """Around steps that the other ranks count on. After a failure they are out of step."""
        return _Committed(self, operation)

    def give_up(self, reason: str) -> None:
        """A lone rank has nobody to be out of step with, and so goes on."""
        if self.size > 1 and not self.in_worker:
            self.waits.give_up(reason)

    def close(self) -> None:
        self.waits.closed, self.waits.roll = True, None
        self.control, self.transport = OneRank(), OwnCopy()
        self._teardown.close()

    def _connect(self, store: dist.Store, spins: bool) -> None:
        hosts, waits, speaks = self.hosts, self.waits, self.hosts.place == 0
        # One for the roll call, and one for a speaker.
        ports = [
            self._closed_with(Listener()) for _ in range(1 + speaks) if len(hosts.ranks_of) > 1
        ]
        with DescriptorListener() as listener:
            own = listener.name, sorted(os.sched_getaffinity(0)), [port.address for port in ports]
            everyones = share_through_store(store, self.rank, self.size, own, self.timeout)
            listeners, cores, addresses = zip(*everyones, strict=True)
            descriptor = self._mailbox_descriptor(store, listener, listeners)
        # A rank that spins on a shared core only keeps the awaited one from running.
        spins &= len(hosts.neighbours) <= len({c for r in hosts.neighbours for c in cores[r]})
        mailbox = self._closed_with(HostMailbox(waits, descriptor, hosts, _SPIN_SECONDS * spins))
        if not ports:
            waits.roll = RollCall([mailbox])
            self.control, self.transport = OneHost(mailbox, self.rank), mailbox
            return

        far = {r: Address(*addresses[r][0]) for r in {*range(self.size)} - {*hosts.neighbours}}
        waits.roll, speakers = RollCall([mailbox, RemoteAttendance(self.rank, ports[0], far)]), None
        if speaks:
            others = [Address(*addresses[ranks[0]][1]) for ranks in hosts.ranks_of]
            speakers = self._closed_with(Speakers(waits, hosts.own, others, _SPIN_SECONDS * spins))
            speakers.connect(ports[1])
            ports[1].close()
        self.control = ManyHosts(mailbox, hosts, speakers)
        self.transport = self._closed_with(BetweenHosts(waits, store, self.rank, self.size))

    def _closed_with(self, part: Closable) -> Closable:
        return self._teardown.enter_context(closing(part))

    def _mailbox_descriptor(
        self, store: dist.Store, listener: DescriptorListener, listeners: tuple[Any, ...]
    ) -> int:
        """The host's first rank makes the mailbox, and sends it to the others."""
        first, *others = self.hosts.neighbours
        if self.rank != first:
            self.waits.poll("init", lambda: store.check([f"mailbox/{first}"]))
            return next(listener.arrivals())[1]
        descriptor = create_mailbox(1 + len(others))
        with ExitStack() as undo:
            undo.callback(os.close, descriptor)
            for rank in others:
                send_descriptor(listeners[rank], self.rank, descriptor)
            store.set(f"mailbox/{first}", "")
            undo.pop_all()
        return descriptor


class _Committed:
    def __init__(self, channel: Channel, operation: str) -> None:
        self._channel, self._operation = channel, operation

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._channel.give_up(f"{self._operation} was cut short by {error!r}")
