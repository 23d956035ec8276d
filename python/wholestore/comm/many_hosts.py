"""Control for several hosts. Each host's first rank speaks for it, in log2(hosts) rounds."""

import json
from typing import Any

import numpy as np

from wholestore.comm.control import Ballot, Tally
from wholestore.comm.hosts import Hosts
from wholestore.comm.mailbox import HostMailbox
from wholestore.comm.speakers import Speakers

_DISSENT = b""  # in place of a message or a result, once any two ballots have differed


class ManyHosts:
    """`speakers` is given to the ranks that speak."""

    def __init__(self, mailbox: HostMailbox, hosts: Hosts, speakers: Speakers | None) -> None:
        self._mailbox, self._hosts, self._speakers = mailbox, hosts, speakers
        self._bruck = None if speakers is None else _Bruck(speakers, hosts)

    def vote(self, operation: str, ballot: Ballot, timeout: float | None) -> Tally | None:
        ballots, result = self._mailbox.all_gather(operation, ballot.encode(), timeout), b""
        if self._bruck is not None:
            result = self._bruck.tally(operation, ballots, len(ballot.numbers), timeout)
        result = self._mailbox.all_gather(operation, result, timeout)[0]
        if result == _DISSENT:
            return None
        words, end = np.frombuffer(result, np.int64), 1 + len(ballot.numbers)
        by_place = words[end:].reshape(self._hosts.most_ranks, len(ballot.counts), self._hosts.size)
        return words[1:end].tolist(), by_place[self._hosts.place].tolist()

    def all_gather(self, operation: str, value: object, timeout: float | None) -> list[Any]:
        texts, result = self._mailbox.all_gather(operation, _encode(value), timeout), b""
        if (speakers := self._speakers) is not None:
            known = dict(zip(map(str, self._hosts.neighbours), map(json.loads, texts), strict=True))
            for distance in speakers.distances:
                known |= json.loads(speakers.swap(operation, distance, _encode(known), timeout))
            result = _encode([known[str(rank)] for rank in range(self._hosts.size)])
        return list(json.loads(self._mailbox.all_gather(operation, result, timeout)[0]))


def _encode(value: object) -> bytes:
    return json.dumps(value).encode()


def _stacked(ballots: list[bytes]) -> np.ndarray | None:
    """The words of each in a row, if all are for one call."""
    if len({(ballot[:8], len(ballot)) for ballot in ballots}) > 1:
        return None
    return np.frombuffer(b"".join(ballots), np.int64).reshape(len(ballots), -1)


class _Bruck:
    """Bruck's all-to-all, of a block of counts for each pair of hosts.

    A block for the host i places on moves by each power of two in i. The digest and the greatest
    numbers so far go with every message, and so reach all hosts too.
    """

    def __init__(self, speakers: Speakers, hosts: Hosts) -> None:
        self._speakers, self._size, self._width = speakers, hosts.size, hosts.most_ranks
        count, steps = len(hosts.ranks_of), np.arange(len(hosts.ranks_of))
        self._moving = [(d, np.flatnonzero(steps & d)) for d in speakers.distances]
        # Smaller hosts are padded with repeats, so that all blocks have one shape.
        padded = np.array([np.resize(ranks, self._width) for ranks in hosts.ranks_of])
        self._senders = np.resize(np.arange(len(hosts.neighbours)), self._width)
        self._receivers = padded[(hosts.own + steps) % count]
        self._row_of_sender = np.empty(hosts.size, np.int64)
        for host, ranks in enumerate(hosts.ranks_of):
            first = (hosts.own - host) % count * self._width
            self._row_of_sender[ranks] = range(first, first + len(ranks))

    def tally(
        self, operation: str, ballots: list[bytes], numbers: int, timeout: float | None
    ) -> bytes:
        """The digest, the greatest numbers, and the counts by receiver, kind and sender."""
        words, end = _stacked(ballots), 1 + numbers
        agreed = words is not None
        if words is not None:
            head = words[:, :end].max(0)
            kinds = (words.shape[1] - end) // self._size
            counts = words[self._senders, end:].reshape(self._width, kinds, self._size)
            # By distance, sender, kind and receiver.
            blocks = counts.take(self._receivers, 2).transpose(2, 0, 1, 3).copy()
        for distance, moving in self._moving:
            sent = head.tobytes() + blocks[moving].tobytes() if agreed else _DISSENT
            received = self._speakers.swap(operation, distance, sent, timeout)
            agreed = agreed and (received[:8], len(received)) == (sent[:8], len(sent))
            if agreed:
                theirs = np.frombuffer(received, np.int64)
                np.maximum(head, theirs[:end], out=head)
                blocks[moving] = theirs[end:].reshape(len(moving), *blocks.shape[1:])
        if not agreed:
            return _DISSENT
        by_sender = blocks.reshape(len(blocks) * self._width, kinds, self._width)
        return bytes(head.tobytes() + by_sender[self._row_of_sender].T.tobytes())
