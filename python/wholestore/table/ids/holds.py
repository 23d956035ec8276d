"""Keeping a key from eviction until its gradient is used or dropped."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.key_ledger import Holding, KeyLedger
from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome, Vote
from wholestore.device.cpu import Runtime
from wholestore.exchange.keys import KeyBatch


class Hold:
    """A lookup's keys stay while any rank keeps this: in the graph, and then with the gradient."""

    # It may refuse the gradient, and gives a mask of the ids that are to have none, if any are.
    before_gradient: Callable[[], torch.Tensor | None] | None = None


class _Held(NamedTuple):
    hold: "weakref.ref[Hold]"
    holding: Holding
    batch: KeyBatch  # this rank's keys, of all ranks' lookups


class Holds:
    """One job's lookups that hold keys. Every rank lists the same ones.

    A table spares the keys that were used from some clock on. When a lookup lets go, that clock
    moves up, and the keys of the others count as just used.
    """

    def __init__(self) -> None:
        self._held: list[_Held] = []

    @classmethod
    def of(cls, job: Job) -> "Holds":
        if job not in _by_job:
            job.gradients.add(_by_job.setdefault(job, cls()))
        return _by_job[job]

    def ask(self, vote: Vote) -> Outcome[list[int]]:
        return vote.greatest(*[held.hold() is not None for held in self._held])

    def release(self, still_held: Sequence[int]) -> None:
        """Takes the outcome of `ask`."""
        if not all(still_held):
            before, self._held = self._held, list(itertools.compress(self._held, still_held))
            for held, stays in zip(before, still_held, strict=True):
                if not stays:
                    held.holding.release()

    def forget(self) -> None:
        self.release([False] * len(self._held))

    def add(self, hold: Hold, stores: Sequence[KeyLedger], batch: KeyBatch, spared: bool) -> None:
        """`spared` is whether the keys have just been used."""
        self._held.append(_Held(weakref.ref(hold), Holding(stores, spared), batch))

    def batches(self, runtime: Runtime, stores: Sequence[KeyLedger]) -> Iterator[KeyBatch]:
        """The keys that are held in any of these stores."""
        for _, holding, batch in self._held:
            if (places := holding.places_among(stores)) is None:
                yield batch
            elif max(places) >= 0:
                yield batch.renumbered(runtime, places)


_by_job: weakref.WeakKeyDictionary[Job, Holds] = weakref.WeakKeyDictionary()
