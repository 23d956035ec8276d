"""Private gloo groups, whose connecting can be interrupted and whose waits can be ended."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wholestore.comm.deadlines import Waits
from wholestore.errors import CommunicationError

_UNUSED_TAG = 2**20 + 7


class GlooGroup:
    def __init__(
        self, waits: Waits, operation: str, store: dist.Store, rank: int, size: int
    ) -> None:
        self._timeout, self._store = waits.timeout, _PolledStore(waits, operation, store)
        try:
            self.group: Any = dist.ProcessGroupGloo(self._store, rank, size, self.limit(None))
        except RuntimeError as error:
            waits.check(operation)  # gloo may have rewritten the store's error
            raise CommunicationError(
                f"{operation}: could not connect to the other hosts: {error}. If their names do "
                "not resolve to addresses that this one reaches, set GLOO_SOCKET_IFNAME"
            ) from error

    def limit(self, timeout: float | None) -> timedelta:
        """gloo's own deadline closes its connections, so it comes after our roll call."""
        return timedelta(seconds=(timeout or self._timeout) + 5)

    def sever(self) -> None:
        sever(self.group)


def sever(group: Any) -> None:
    """Closes a gloo group's connections, which ends all waits on it. `abort()` does not."""
    for rank in range(group.size()):
        if rank != group.rank():
            # gloo answers a receive that times out by closing every connection.
            with suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                group.recv([nothing], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class _PolledStore(dist.Store):
    """A store's own wait would see no failure or Ctrl-C, and would block the other threads' use."""

    def __init__(self, waits: Waits, operation: str, store: dist.Store) -> None:
        super().__init__()
        self._waits, self._operation, self._store = waits, operation, store

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._waits.poll(self._operation, lambda: self._store.check(list(keys)))
