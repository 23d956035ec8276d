"""A collective of several transfers, in which no vote exists only to carry a failure."""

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
    most_arrivals: int | None = None  # where this rank can tell


class TransferChain:
    """A vote is always open. A transfer closes it and opens the next, and the block ends the last.

    Room for what arrives is set aside before the vote, so that all ranks know when one might have
    to allocate, and vote once more only then. `rooms` keeps the sizes from call to call.
    """

    def __init__(self, job: Job, operation: str, rooms: dict[int, int]) -> None:
        self._job, self._operation, self._rooms, self._parcels = job, operation, rooms, 0
        self._connection = job.connection
        self._vote: Vote | None = None

    def __enter__(self) -> Self:
        self._vote = self._job.vote(self._operation).__enter__()
        return self

    def transfer(
        self, signature: str, *parcels: Parcel, number: int = 0
    ) -> tuple[list[tuple[torch.Tensor, list[int]]], int]:
        """The rows that came with their counts by rank, and the greatest `number` of any rank."""
        (channel, _, transport), vote = self._connection, self._vote
        assert vote is not None
        vote.signature = signature
        inboxes, announced, extremes = [], [], list[int]()
        for place, (rows, counts, most) in enumerate(parcels, self._parcels):
            guess = max(self._rooms.get(place, 0), 2 * sum(counts) + _SPARE_ROWS)
            inboxes.append(self._like(rows, guess if most is None else most))
            announced.append(vote.send_counts(counts))
            extremes += max(counts), -guess if most is None else -_NO_LIMIT
        greatest = vote.greatest(number, *extremes)
        self.__exit__(None, None, None)

        arrivals = [outcome.value for outcome in announced]
        if self._might_overflow(arrivals, greatest.value[1::2], greatest.value[2::2]):
            with self._job.vote(self._operation):
                for place, counts in enumerate(arrivals):
                    if sum(counts) > len(inboxes[place]):
                        inboxes[place] = self._like(inboxes[place], sum(counts))
        payloads = [
            Payload(rows, counts, inbox, its_arrivals, 8 * rows.shape[1:].numel())
            for (rows, counts, _), inbox, its_arrivals in zip(
                parcels, inboxes, arrivals, strict=True
            )
        ]
        if payloads:
            with channel.committed(self._operation):
                transport.start(self._operation, payloads)()
        self._vote = Vote(channel, self._operation).__enter__()
        arrived = [(rows[: sum(its)], its) for rows, its in zip(inboxes, arrivals, strict=True)]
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

    def _might_overflow(
        self, arrivals: list[list[int]], most_sent: list[int], negated_rooms: list[int]
    ) -> bool:
        """On any rank. It also chooses the next call's rooms."""
        overflows = False
        for counts, sent, negated in zip(arrivals, most_sent, negated_rooms, strict=True):
            bound = sent * len(counts)
            overflows |= bound > -negated
            # The bound is what spares a vote, but it may be far beyond what this rank gets.
            self._rooms[self._parcels] = min(2 * bound, 8 * sum(counts) + 32 * _SPARE_ROWS)
            self._parcels += 1
        return overflows

    def _like(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        return self._connection.runtime.empty((count, *rows.shape[1:]), torch.int64)
