"""Keeping a key from eviction until its gradient is used or dropped."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from wholestore.comm.vote import Outcome, Vote
from wholestore.store.keyed.slots import KeySlots
from wholestore.store.keyed.usage import Usage


class Hold:
    """A lookup's keys stay while any rank keeps this: in the graph, and then with the gradient."""

    # It may refuse the gradient, and gives a mask of the ids that are to have none, if any are.
    before_gradient: Callable[[], torch.Tensor | None] | None = None


@dataclass
class _Held:
    holds: list["weakref.ref[Hold]"]
    keys: torch.Tensor  # this rank's, of all ranks' lookups, and distinct
    is_spared: bool


class Holds:
    """One table's. Every rank lists the same lookups.

    The keys that were used from the clock `spared_from` on are not evicted. When a lookup lets go,
    that clock moves up, and the keys of the others count as just used.
    """

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self.spared_from: int | None = None
        self.spared = 0  # how many of this rank's keys

    def ask(self, vote: Vote) -> Outcome[list[int]]:
        return vote.greatest(*(any(hold() for hold in held.holds) for held in self._held))

    def release(self, still_held: list[int]) -> None:
        """Takes the outcome of `ask`."""
        if not (self._held and all(still_held)):
            self._held = list(itertools.compress(self._held, still_held))
            self.count_again()

    def count_again(self) -> None:
        self.spared_from = None

    def add(self, holds: list[Hold], keys: torch.Tensor, is_spared: bool) -> None:
        self._held.append(_Held(list(map(weakref.ref, holds)), keys, is_spared))

    def spare(self, slots: KeySlots, usage: Usage, clock: int) -> int:
        """Begins a call that may evict. Returns `spared_from`."""
        anew = self.spared_from is None
        if self.spared_from is None:
            self.spared_from, self.spared = clock, 0
        for held in self._held:
            if anew or not held.is_spared:
                found, held.is_spared = slots.find(held.keys), True
                self.use(usage, found[found >= 0], clock, uses=0)
        return self.spared_from

    def use(self, usage: Usage, slots: torch.Tensor, clock: int, uses: int = 1) -> None:
        self.spared += int((usage.touch(slots, clock, uses) < (self.spared_from or 0)).sum())

    def note_dropped(self, usage: Usage, slots: torch.Tensor) -> None:
        if self.spared_from is not None and len(slots):
            self.spared -= int((usage.last_use(slots) >= self.spared_from).sum())
