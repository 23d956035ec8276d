"""Finding out, when a wait fails, which ranks are to blame. gloo's own errors name none."""

import time
from typing import Any

import torch

WAITING, GAVE_UP = 1, 2

_TAG = 1
_PATIENCE_SECONDS = 1.0


class RollCall:
    """Each rank may send every other one byte, once. A receive for it stands from the start.

    gloo's own thread writes the byte when it comes, so listening costs nothing.
    """

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self._group, self._others = group, [other for other in range(size) if other != rank]
        self._heard = bytearray(size)
        heard = torch.frombuffer(self._heard, dtype=torch.uint8)
        self._transfers = [group.recv([heard[r : r + 1]], r, _TAG) for r in self._others]
        self._unreachable: list[int] | None = None

    @property
    def called(self) -> bool:
        return any(self._heard)

    def answer(self, state: int) -> None:
        if self._unreachable is None:
            self._unreachable, byte = [], torch.tensor([state], dtype=torch.uint8, device="cpu")
            for rank in self._others:
                try:
                    self._transfers.append(self._group.send([byte], rank, _TAG))
                except RuntimeError:
                    self._unreachable.append(rank)

    def take(self) -> tuple[list[int], list[int], list[int]]:
        """The ranks that gave up, those whose connection is closed, and those that are silent."""
        self.answer(WAITING)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            gave_up = [rank for rank in self._others if self._heard[rank] == GAVE_UP]
            silent = [rank for rank in self._others if not self._heard[rank]]
            gone = [rank for rank in self._unreachable or () if rank in silent]
            if gave_up or gone or not silent or time.monotonic() > deadline:
                return gave_up, gone, silent
            time.sleep(0.01)


def ranks_text(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"
