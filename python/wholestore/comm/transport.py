"""How payload moves once the ranks have voted on its size. The mailbox is a transport too."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from wholestore._torch import in_one_launch
from wholestore.comm.deadlines import Waits
from wholestore.comm.gloo import GlooGroup
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import as_bytes

_ALIGNMENT = 16


class Payload(NamedTuple):
    """An all-to-all between the leading rows of two contiguous tensors, of any dtype."""

    sent: torch.Tensor
    sent_rows: Sequence[int]  # for each rank
    received: torch.Tensor
    received_rows: Sequence[int]
    row_bytes: int

    def in_bytes(self) -> "Payload":
        sent = [rows * self.row_bytes for rows in self.sent_rows]
        received = [rows * self.row_bytes for rows in self.received_rows]
        return Payload(
            as_bytes(self.sent)[: sum(sent)],
            sent,
            as_bytes(self.received)[: sum(received)],
            received,
            1,
        )


class Transport(Protocol):
    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        """Every rank calls. Returns what waits until this rank's part has arrived."""


class OwnCopy:
    """For a lone rank."""

    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        for payload in map(Payload.in_bytes, payloads):
            payload.received.copy_(payload.sent)
        return lambda: None


class DeviceGroup:
    """Through NCCL, in one launch for all payloads."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        if not payloads or not payloads[0].sent.is_cuda:  # on the emulator, whose group is gloo's
            queued = [_all_to_all(self._group, payload) for payload in payloads]
            return lambda: [work.wait() for work in queued]
        sent, received = [], []
        for payload in map(Payload.in_bytes, payloads):
            sent.append(_Aligned(payload.sent, payload.sent_rows, filled=True))
            received.append(_Aligned(payload.received, payload.received_rows, filled=False))

        def queue() -> Any:
            for source, target in zip(sent, received, strict=True):
                work = self._group.alltoall(target.parts, source.parts, dist.AllToAllOptions())
            return work

        several = len(payloads) > 1
        work = in_one_launch(self._group, payloads[0].sent.device, queue) if several else queue()

        def finish() -> None:
            work.wait()  # which only orders streams; with a deadline it would block the host
            sent.clear()
            for target in received:
                target.copy_back()

        return finish


class _Aligned:
    """Each rank's part of some bytes, at a multiple of 16, where NCCL moves them in wide words."""

    def __init__(self, whole: torch.Tensor, sizes: Sequence[int], filled: bool) -> None:
        self.parts, self._whole = list(whole.split_with_sizes(sizes)), None
        starts = itertools.accumulate(sizes, initial=whole.data_ptr())
        if not any(size and start % _ALIGNMENT for start, size in zip(starts, sizes, strict=False)):
            return
        padded = [each for size in sizes for each in (size, -size % _ALIGNMENT)]
        # The other ranks count on this transfer, which needs no copy to be right.
        with suppress(torch.OutOfMemoryError, MemoryError):
            pieces = (staged := whole.new_empty(sum(padded))).split_with_sizes(padded)
            if filled:
                gaps = whole.new_empty(_ALIGNMENT)
                pairs = zip(self.parts, padded[1::2], strict=True)
                torch.cat([x for part, gap in pairs for x in (part, gaps[:gap])], out=staged)
            self.parts, self._whole = list(pieces[::2]), whole

    def copy_back(self) -> None:
        if self._whole is not None:
            torch.cat(self.parts, out=self._whole)


class BetweenHosts:
    """Host tensors through gloo, which connects every pair of ranks, and so only on first use."""

    def __init__(self, waits: Waits, store: dist.Store, rank: int, size: int) -> None:
        self._waits, self._place = waits, (dist.PrefixStore("payload", store), rank, size)
        self._gloo: GlooGroup | None = None
        self._unfinished: list[dist.Work] = []

    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        gloo = self._gloo = self._gloo or GlooGroup(self._waits, operation, *self._place)
        started = [_all_to_all(gloo.group, payload, gloo.limit(None)) for payload in payloads]
        self._unfinished = [old for old in self._unfinished if not old.is_completed()] + started

        def finish() -> None:
            for work in started:
                self._waits.until(operation, lambda seconds, work=work: _finished(work, seconds))  # type: ignore[misc]
            self._unfinished = [old for old in self._unfinished if old not in started]

        return finish

    def close(self) -> None:
        if self._gloo is not None and not all(work.is_completed() for work in self._unfinished):
            self._gloo.sever()
        self._gloo, self._unfinished = None, []


class ThroughHost:
    """For a GPU rank without NCCL, as where ranks share a GPU or some have none."""

    def __init__(self, runtime: CudaRuntime, on_host: Transport) -> None:
        self._runtime, self._on_host = runtime, on_host

    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        staging, payloads = self._runtime.staging, [payload.in_bytes() for payload in payloads]
        staged = [
            p._replace(sent=staging(len(p.sent)).copy_(p.sent), received=staging(len(p.received)))
            for p in payloads
        ]
        wait = self._on_host.start(operation, staged)

        def finish() -> None:
            wait()
            for payload, copy in zip(payloads, staged, strict=True):
                payload.received.copy_(copy.received, non_blocking=True)

        return finish


def _all_to_all(group: Any, payload: Payload, *limit: timedelta) -> dist.Work:
    sent, sent_sizes, received, received_sizes, _ = payload.in_bytes()
    work: dist.Work = group.alltoall_base(received, sent, received_sizes, sent_sizes, *limit)
    return work


def _finished(work: dist.Work, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=max(seconds, 0.001)))  # 0 would mean no limit
    except RuntimeError:
        if not work.is_completed():
            return False
    try:
        return work.wait()  # it may have finished just after the slice ended
    except RuntimeError as error:
        raise ConnectionError from error
