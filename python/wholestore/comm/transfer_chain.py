"""A collective of several transfers, in which no vote exists only to carry a failure."""

import math
from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple, Self

import torch

from wholestore.comm.job import Job
from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote

_SPARE_ROWS = 2**11
_NO_LIMIT = 2**62


class Parcel(NamedTuple):
    """Rows of int64, of which each rank gets its count."""

    rows: torch.Tensor
    counts: Sequence[int]
    inbox: torch.Tensor | None = None  # where this rank can tell how many rows may arrive


class TransferChain:
    """A vote is always open. A transfer closes it and opens the next, and the block ends the last.

    Room for what arrives is set aside before the vote, so that all ranks know when one might have
    to allocate, and vote once more only then. `rooms` keeps the sizes from call to call.
    """

    def __init__(self, job: Job, operation: str, rooms: dict[int, int]) -> None:
        self._operation, self._rooms, self._parcels = operation, rooms, 0
        self._connection = job.connection
        self._vote: Vote | None = None

    def __enter__(self) -> Self:
        self._vote = Vote(self._connection.channel, self._operation).__enter__()
        return self

    def transfer(
        self, signature: str, *parcels: Parcel, number: int = 0
    ) -> tuple[list[tuple[torch.Tensor, list[int]]], int]:
        """Each parcel's inbox with its counts by rank, and the greatest `number` of any rank.

        The rows that came are the first of an inbox, which may be longer.
        """
        (channel, runtime, transport), vote, rooms = self._connection, self._vote, self._rooms
        assert vote is not None
        vote.signature = signature
        greatest, first, waiting = vote.greatest(number), self._parcels, []
        for place, (rows, counts, inbox) in enumerate(parcels, first):
            room = _NO_LIMIT
            if inbox is None:
                room = max(rooms.get(place, 0), 2 * sum(counts) + _SPARE_ROWS)
                inbox = runtime.empty((room, *rows.shape[1:]), torch.int64)
            waiting.append((inbox, vote.send_counts(counts), vote.greatest(max(counts), -room)))
        self._vote, self._parcels = None, first + len(parcels)
        vote.__exit__(None, None, None)

        arrived, might_overflow = [], False
        for place, (inbox, arrivals, extremes) in enumerate(waiting, first):
            bound = extremes.value[0] * channel.size
            might_overflow |= bound > -extremes.value[1]
            # The bound is what spares a vote, but it may be far beyond what this rank gets.
            rooms[place] = min(2 * bound, 8 * sum(arrivals.value) + 32 * _SPARE_ROWS)
            arrived.append((inbox, arrivals.value))
        if might_overflow:
            with Vote(channel, self._operation):
                for place, (inbox, counts) in enumerate(arrived):
                    if sum(counts) > len(inbox):
                        shape = sum(counts), *inbox.shape[1:]
                        arrived[place] = runtime.empty(shape, torch.int64), counts
        if parcels:
            payloads = [
                Payload(rows, counts, *its, 8 * math.prod(rows.shape[1:]))
                for (rows, counts, _), its in zip(parcels, arrived, strict=True)
            ]
            with channel.committed(self._operation):
                transport.start(self._operation, payloads)()
        self._vote = Vote(channel, self._operation).__enter__()
        return arrived, greatest.value[0]

    def finish(self, number: int) -> int:
        """Ends the last vote, in place of the block's end. Gives the greatest of any rank."""
        assert self._vote is not None
        greatest = self._vote.greatest(number)
        self.__exit__(None, None, None)
        return greatest.value[0]

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        vote, self._vote = self._vote, None
        if vote is not None:
            vote.__exit__(kind, error, traceback)
