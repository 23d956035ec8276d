"""The small messages by which ranks keep in step. Payload never goes this way."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from wholestore.bindings.ballots import encode_ballot, tally_ballots
from wholestore.comm.mailbox import HostMailbox


class Ballot(NamedTuple):
    digest: int  # of the call, and of the lengths of the other two
    numbers: Sequence[int]
    counts: Sequence[Sequence[int]]  # each with a count for every rank

    def encode(self) -> bytes:
        return encode_ballot(*self)


# The greatest of each number over the ranks, and the counts that each rank has sent to this one.
Tally = tuple[list[int], list[list[int]]]


class Control(Protocol):
    def vote(self, operation: str, ballot: Ballot, timeout: float | None) -> Tally | None:
        """Waits for every rank. None, on all of them, if their digests differ."""

    def all_gather(self, operation: str, value: object, timeout: float | None) -> list[Any]:
        """Every rank's value, of any size, as JSON carries it."""


class OneRank:
    def vote(self, operation: str, ballot: Ballot, timeout: float | None) -> Tally | None:
        return [*map(int, ballot.numbers)], [*map(list, ballot.counts)]

    def all_gather(self, operation: str, value: object, timeout: float | None) -> list[Any]:
        return [json.loads(json.dumps(value))]


class OneHost:
    def __init__(self, mailbox: HostMailbox, rank: int) -> None:
        self._mailbox, self._rank = mailbox, rank

    def vote(self, operation: str, ballot: Ballot, timeout: float | None) -> Tally | None:
        ballots = self._mailbox.all_gather(operation, ballot.encode(), timeout)
        return tally_ballots(ballots, len(ballot.numbers), self._rank)

    def all_gather(self, operation: str, value: object, timeout: float | None) -> list[Any]:
        texts = self._mailbox.all_gather(operation, json.dumps(value).encode(), timeout)
        return list(map(json.loads, texts))
