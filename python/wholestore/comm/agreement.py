"""The small all-to-all that opens every collective, so that ranks fail together."""

import json
import zlib
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from wholestore import errors
from wholestore.comm.channel import Channel
from wholestore.comm.roll_call import ranks_text

_DIGEST, _FAILED, _HAS_NOTE, _LETTER_BYTES, _FIRST_NUMBER = range(5)
_NUMBERS = 4


class Agreement:
    """A block of local work that every rank leaves in the same way.

    If the block raises on any rank, or the ranks' operations or signatures differ, it raises on
    all of them. Otherwise `numbers[r]` holds what rank r put in its row for this rank, and `notes`
    holds every rank's `note`, which is anything that JSON can carry.
    """

    def __init__(self, channel: Channel, operation: str, timeout: float | None = None) -> None:
        self._channel, self._operation, self._timeout = channel, operation, timeout
        self._header = np.zeros((channel.size, _FIRST_NUMBER + _NUMBERS), np.int64)
        self.numbers = self._header[:, _FIRST_NUMBER:]
        self.signature = ""
        self.note: Any = None
        self.notes: list[Any] = [None] * channel.size

    def __enter__(self) -> Self:
        self._channel.check(self._operation)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        channel = self._channel
        if error is not None and not isinstance(error, Exception):
            channel.give_up(f"{self._operation} was interrupted")
        if channel.failure is not None:
            return
        if channel.size == 1:
            if isinstance(error, Exception):
                raise errors.explained(self._operation, error).with_traceback(traceback)
            self.notes = [json.loads(json.dumps(self.note))]
            return
        with channel.committed(self._operation):
            letters = self._exchange(error)
        if letters is not None:
            self._read(letters, error)

    def _exchange(self, error: BaseException | None) -> list[Any] | None:
        """Sends the header, and then the letters if any rank has something to say."""
        call = f"{self._operation}({self.signature})"
        failure = None if error is None else (errors.class_for(error).__name__, str(error))
        letter = json.dumps((call, failure, self.note)).encode()
        digest = zlib.crc32(call.encode())
        self._header[:, :_FIRST_NUMBER] = digest, bool(failure), self.note is not None, len(letter)
        header = self._all_to_all(self._header, np.empty_like(self._header))
        self.numbers = header[:, _FIRST_NUMBER:]
        if all(row == [digest, 0, 0] for row in header[:, :_LETTER_BYTES].tolist()):
            return None
        sizes = header[:, _LETTER_BYTES]
        sent = np.tile(np.frombuffer(letter, np.uint8), len(sizes))
        received = np.empty(sizes.sum(), np.uint8)
        self._all_to_all(sent, received, sizes.tolist(), [len(letter)] * len(sizes))
        return [json.loads(part.tobytes()) for part in np.split(received, sizes.cumsum()[:-1])]

    def _all_to_all(self, sent: np.ndarray, received: np.ndarray, *sizes: list[int]) -> np.ndarray:
        received_sizes, sent_sizes = sizes or ([], [])
        work = self._channel.start(
            torch.from_numpy(received),
            torch.from_numpy(sent),
            received_sizes,
            sent_sizes,
            self._timeout,
        )
        self._channel.wait(self._operation, work, self._timeout)
        return received

    def _read(self, letters: list[Any], error: BaseException | None) -> None:
        calls, failures, self.notes = (list(column) for column in zip(*letters, strict=True))
        failed = [rank for rank, failure in enumerate(failures) if failure]
        if failed:
            name, message = failures[failed[0]]
            alike = [rank for rank in failed if failures[rank] == failures[failed[0]]]
            where = "every rank" if len(alike) == len(calls) else ranks_text(alike)
            operation = calls[failed[0]].partition("(")[0]
            raised = getattr(errors, name, errors.BackendError)
            raise raised(f"{operation} failed on {where}: {message}") from error
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise errors.MismatchError(
                    f"the ranks made different calls: rank 0 called {calls[0]}, but rank {rank} "
                    f"called {call}. Every rank must make the same collective calls in one order"
                )
