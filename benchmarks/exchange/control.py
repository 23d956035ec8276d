"""What a vote costs between hosts, measured in parts so that it can be predicted for many."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import wholestore as ws
from benchmarks.hosts import Host
from benchmarks.measure import Scale
from wholestore.comm.communicator import job_of
from wholestore.comm.control import Ballot
from wholestore.comm.hosts import Hosts
from wholestore.comm.many_hosts import ManyHosts
from wholestore.comm.speakers import Speakers


class VoteCost(NamedTuple):
    """In seconds, on a speaker."""

    fixed: float  # the call, and the mailbox's two rounds
    counting: float  # packing, adding up and unpacking the counts
    messages: float  # of all rounds
    rounds: int


def vote_costs(two: list[Host], counts: list[int], each: int, scale: Scale) -> list[VoteCost]:
    """Runs on a rank of each of `two` hosts. For jobs of so many hosts with `each` ranks."""
    torch.set_num_threads(1)
    with two[int(os.environ["RANK"])].entered():
        with mock.patch.object(Speakers, "swap", side_effect=Speakers.swap, autospec=True) as spy:
            comm = ws.init(device="cpu")
        with comm:
            speakers, job, calls = spy.call_args.args[0], job_of(comm, "model"), 20 * scale.rounds

            def vote() -> None:
                with job.vote("gather") as ballot:
                    ballot.send_counts([1, 1]), ballot.greatest(1, 1)

            def swap_seconds(size: int) -> float:
                message = bytes(size)
                return _median(lambda: speakers.swap("model", 1, message, None), calls)

            counting, (size,) = _counting(2, 1, calls)
            fixed = max(0.0, _median(vote, calls) - swap_seconds(size) - counting)
            costs = []
            for count in counts:
                counting, sizes = _counting(count, each, calls)
                costs.append(VoteCost(fixed, counting, sum(map(swap_seconds, sizes)), len(sizes)))
            comm.barrier()
    return costs


def _counting(count: int, each: int, calls: int) -> tuple[float, list[int]]:
    """The seconds of a gather's vote in which every message returns at once, and their sizes."""
    hosts, echo = Hosts([str(rank // each) for rank in range(count * each)], 0), _Echo(count, each)
    stand_in: Any = echo
    control, ballot = ManyHosts(stand_in, hosts, stand_in), Ballot(1, [1, 1], [[1] * hosts.size])
    seconds = _median(lambda: control.vote("gather", ballot, None), calls)
    return seconds, echo.sizes[-len(echo.distances) :]


class _Echo:
    """Stands in for a host's mailbox and for the other hosts."""

    def __init__(self, hosts: int, each: int) -> None:
        self.distances = [2**power for power in range((hosts - 1).bit_length())]
        self.sizes: list[int] = []
        self._each = each

    def all_gather(self, operation: str, message: bytes, timeout: None) -> list[bytes]:
        return [message] * self._each

    def swap(self, operation: str, distance: int, message: bytes, timeout: None) -> bytes:
        self.sizes.append(len(message))
        return message


def _median(call: Callable[[], object], calls: int) -> float:
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
