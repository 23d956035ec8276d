"""What every source of rows does, and the plan in which a collective call gathers their work."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from wholestore.comm.vote import Vote
from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Fetch, Fetching, prepare_fetches, start_fetches
from wholestore.exchange.route import Route


class Write(NamedTuple):
    ids: torch.Tensor
    values: torch.Tensor
    adds: bool = False
    assume_unique: bool = False


class RowSource(Protocol):
    """Tensors are contiguous and on the rank's device. A collective source needs a `CallPlan`."""

    def read(
        self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: "CallPlan | None"
    ) -> None:
        """Fills the row of `out` for each id that is not absent, at once or through the plan."""

    def write(self, write: Write, plan: "CallPlan | None") -> None: ...


class ReadOnly:
    """For a source of a frozen table."""

    def write(self, write: Write, plan: "CallPlan | None") -> None:
        raise InvalidValueError("these rows are read-only")


class CallPlan:
    """Made inside a vote. Sources add to it, `prepare` ends the block, and `start` follows."""

    def __init__(self, vote: Vote) -> None:
        self.vote = vote
        self.fetches: list[Fetching] = []
        # For other tables to take the same route. Each keeps the ids whose identity is in its key.
        self.routed: dict[object, tuple[Fetch, torch.Tensor]] = {}
        self.checked: list[Route] = []
        self.once_ids_arrive: Callable[[], None] = lambda: None  # at their owners; it may vote
        self.writes: list[Callable[[], None]] = []
        self.last_steps: list[Callable[[], None]] = []
        # Those of an owner that had promised its rows, where a source says that there may be any.
        self.read_errors: list[Exception] | None = None

    def prepare(self) -> None:
        prepare_fetches(self.vote, self.fetches, self.checked)

    def start(self) -> Callable[[], None]:
        """Does the writes and serves the other ranks. Returns what completes the reads."""
        try:
            for write in self.writes:
                write()
        except Exception:
            self._finish()  # some rows may have changed, and caches must hear of that
            raise
        if not self.fetches:
            self.once_ids_arrive()
            return self._finish
        wait = start_fetches(self.vote.operation, self.fetches, self.once_ids_arrive)
        if self.read_errors is not None:
            wait()
            with self.fetches[0].route.owners.job.vote(self.vote.operation):
                while self.read_errors:
                    raise self.read_errors.pop()
            return self._finish

        def finish() -> None:
            wait()
            self._finish()

        return finish

    def _finish(self) -> None:
        for step in self.last_steps:
            step()


def afterwards(plan: CallPlan | None, step: Callable[[], None]) -> None:
    """Takes the step once all that was asked of sources so far is done."""
    if plan is None:
        step()
    else:
        plan.last_steps.append(step)
