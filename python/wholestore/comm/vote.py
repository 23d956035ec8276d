"""The vote that ends a collective's local work, so that ranks fail together."""

import zlib
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, TypeVar

from wholestore import errors
from wholestore.bindings.section import refuse_handler
from wholestore.comm.channel import Channel
from wholestore.comm.control import Ballot, Tally
from wholestore.comm.roll_call import ranks_text

Value = TypeVar("Value")

_FAILED = Ballot(-1, (), ())


class Outcome(Generic[Value]):
    """Has its value once the vote is over."""

    __slots__ = ("value",)
    value: Value


class Vote:
    """A block of local work that every rank leaves in the same way.

    If the block raises on any rank, or the ranks' operations or signatures differ, it raises on all
    of them. Ranks that make the same call must ask for the same outcomes, in one order.
    """

    def __init__(self, channel: Channel, operation: str) -> None:
        self.operation, self.signature = operation, ""
        self.timeout: float | None = None  # in place of the communicator's
        self._channel = channel
        self._numbers: list[int] = []
        self._greatest: list[tuple[Outcome[list[int]], int]] = []
        self._counts: list[Sequence[int]] = []
        self._received: list[tuple[Outcome[Any], int | slice]] = []
        self._shared: list[tuple[Outcome[Any], object]] = []

    def greatest(self, *numbers: int) -> Outcome[list[int]]:
        """The greatest of each of these int64 over the ranks."""
        outcome: Outcome[list[int]] = Outcome()
        self._numbers += numbers
        self._greatest.append((outcome, len(numbers)))
        return outcome

    def send_counts(self, counts: Sequence[int]) -> Outcome[list[int]]:
        """Sends each rank its count, and gives the count that each has sent to this one."""
        outcome: Outcome[list[int]] = Outcome()
        self._received.append((outcome, len(self._counts)))
        self._counts.append(counts)
        return outcome

    def gather(self, numbers: Sequence[int]) -> Outcome[list[list[int]]]:
        """Each of these int64 as every rank has it, with no second round."""
        outcome: Outcome[list[list[int]]] = Outcome()
        first, size = len(self._counts), self._channel.size
        self._received.append((outcome, slice(first, first + len(numbers))))
        self._counts += zip(*[numbers] * size, strict=True)
        return outcome

    def share(self, value: Value) -> Outcome[list[Value]]:
        """Every rank's value, as JSON carries it. It takes a second round of messages."""
        outcome: Outcome[list[Value]] = Outcome()
        self._shared.append((outcome, value))
        return outcome

    def __enter__(self) -> Self:
        refuse_handler(self.operation)
        self._channel.check(self.operation)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        channel = self._channel
        if error is not None and not isinstance(error, Exception):
            channel.give_up(f"{self.operation} was interrupted")
            return
        if channel.waits.failure is not None:
            if error is None:  # on another thread
                channel.check(self.operation)
            return
        if channel.size == 1 and error is not None:
            raise errors.explained(self.operation, error).with_traceback(traceback)
        if channel.size == 1 and not self._shared:  # it takes no turn, and has nothing to compare
            self._adopt(
                channel.control.vote(self.operation, Ballot(0, self._numbers, self._counts), None)
            )
            return
        call = f"{self.operation}({self.signature})"
        with channel.section(self.operation), channel.committed(self.operation):
            ballot = _FAILED
            if error is None:
                shape = f"{len(self._numbers)} {len(self._counts)} {len(self._shared)}"
                ballot = Ballot(zlib.crc32((call + shape).encode()), self._numbers, self._counts)
            tally = channel.control.vote(self.operation, ballot, self.timeout)
            unanimous = error is None and self._adopt(tally)  # all made this call, and none failed
            if unanimous and not self._shared:
                return
            failure = None if error is None else (errors.class_for(error).__name__, str(error))
            own = call, failure, [value for _, value in self._shared]
            reports = channel.control.all_gather(self.operation, own, self.timeout)
        calls, failures, shared = zip(*reports, strict=True)
        _raise_failure(calls, failures, error)
        if not unanimous:
            _raise_mismatch(calls)
        for (outcome, _), values in zip(self._shared, zip(*shared, strict=True), strict=True):
            outcome.value = list(values)

    def _adopt(self, tally: Tally | None) -> bool:
        if tally is None:
            return False
        (greatest, counts), first = tally, 0
        for outcome, count in self._greatest:
            outcome.value = greatest[first : (first := first + count)]
        for received, place in self._received:
            received.value = counts[place]
        return True


def _raise_mismatch(calls: Sequence[str]) -> NoReturn:
    difference = f"they are at different steps of {calls[0]}"
    if rank := next((rank for rank, call in enumerate(calls) if call != calls[0]), 0):
        difference = f"rank 0 called {calls[0]}, but rank {rank} called {calls[rank]}"
    raise errors.MismatchError(
        f"the ranks made different calls: {difference}. Every rank must make the same "
        "collective calls in one order"
    )


def _raise_failure(calls: Sequence[str], failures: Sequence[Any], own: Exception | None) -> None:
    failed = [rank for rank, failure in enumerate(failures) if failure]
    if failed:
        name, message = failures[failed[0]]
        alike = [rank for rank in failed if failures[rank] == failures[failed[0]]]
        where = "every rank" if len(alike) == len(calls) else ranks_text(alike)
        operation = calls[failed[0]].partition("(")[0]
        raised = getattr(errors, name, errors.BackendError)
        raise raised(f"{operation} failed on {where}: {message}") from own
