"""When and how often one rank's keys were used, and so which to evict and which to admit."""

import math

import torch

from wholestore.device.cpu import Runtime
from wholestore.exchange.keys import distinct
from wholestore.store.keyed.slots import NUMBER, KeySlots

POLICIES = ("lru", "lfu")
MOST_USES = 2**23 - 1
MOST_WAITING = 2**20

_USE_BITS = MOST_USES.bit_length()
_KEYS_WORTH_A_TENSOR = 16


class Usage:
    """A number for each key: the clock of its last use, above the count of its uses.

    The keys with the lowest scores are kept as candidates, so that few evictions read all scores.
    Scores only rise until the counts are halved, so only a new key can join them.
    """

    def __init__(self, slots: KeySlots, policy: str) -> None:
        self._slots, self._policy = slots, policy
        self.column = slots.column("device", NUMBER, lambda rows, _: rows.zero_())
        self.forget_candidates()

    def forget_candidates(self) -> None:
        """After scores have fallen, or keys have come without `note_new`."""
        self._candidates: list[torch.Tensor] = []  # some may have been removed since
        self._noted = 0
        self._bound = (0, 0)  # all keys up to this score, and with it up to this key, are there

    def note_new(self, keys: torch.Tensor, clock: int) -> None:
        """Before they are added. Each then counts as used once, at that clock."""
        self.column.initial = lambda rows, _: rows.fill_(clock << _USE_BITS | 1)
        if self._candidates and len(keys):
            self._candidates.append(keys)
            self._noted += len(keys) + _KEYS_WORTH_A_TENSOR
            if self._noted > self._slots.count:  # as when removals leave nothing to evict
                self.forget_candidates()

    def halve_counts(self) -> None:
        numbers = self.column.tensor[: self._slots.count]
        numbers -= (numbers & MOST_USES).add_(1) >> 1
        self.forget_candidates()

    def touch(self, slots: torch.Tensor, clock: int, uses: torch.Tensor | int = 1) -> torch.Tensor:
        """For distinct slots. Returns the clock of their use before this."""
        numbers = self.column.tensor
        before = numbers[slots]
        counts = (before & MOST_USES).add_(uses).clamp_(max=MOST_USES)
        numbers[slots] = counts.add_(clock << _USE_BITS)
        return before >> _USE_BITS

    def last_use(self, slots: torch.Tensor | slice) -> torch.Tensor:
        return self.column.tensor[slots] >> _USE_BITS

    def uses(self, slots: torch.Tensor) -> torch.Tensor:
        return self.column.tensor[slots] & MOST_USES

    def victims(self, count: int, spared_from: int, spared: int) -> torch.Tensor:
        """The slots to evict, but none of the `spared` that were used from that clock on."""
        if count == 0:
            return self._slots.runtime.empty((0,), torch.int64)
        keys, slots, scores, free = self._read_candidates(spared_from)
        if int(free.sum()) < count:
            held = self._slots.count
            self._find_candidates(min(held, count + spared + math.isqrt(4 * held * count)))
            keys, slots, scores, free = self._read_candidates(spared_from)
        chosen = free & _up_to(scores, keys, _nth_lowest(scores[free], keys[free], count))
        self._candidates, self._noted = [keys[~chosen]], 0
        return slots[chosen]

    def _find_candidates(self, count: int) -> None:
        keys, scores = self._slots.keys, self._scores(self.column.tensor[: self._slots.count])
        self._bound = _nth_lowest(scores, keys, count)
        self._candidates = [keys[_up_to(scores, keys, self._bound)]]

    def _read_candidates(self, spared_from: int) -> tuple[torch.Tensor, ...]:
        keys = distinct(self._slots.runtime, torch.cat([self._slots.keys[:0], *self._candidates]))
        slots = self._slots.find(keys)
        numbers = self.column.tensor[slots]
        scores = self._scores(numbers)
        low = (_up_to(scores, keys, self._bound) & (slots >= 0)).nonzero()[:, 0]
        return keys[low], slots[low], scores[low], numbers[low] >> _USE_BITS < spared_from

    def _scores(self, numbers: torch.Tensor) -> torch.Tensor:
        return scores_of(numbers, self._policy)


def scores_of(numbers: torch.Tensor, policy: str) -> torch.Tensor:
    """The keys with the lowest go first."""
    if policy == "lru":
        return numbers
    return (numbers & MOST_USES) << (63 - _USE_BITS) | numbers >> _USE_BITS


def _nth_lowest(scores: torch.Tensor, keys: torch.Tensor, n: int) -> tuple[int, int]:
    """Keys decide ties, so that it does not matter where rows lie."""
    score = scores.topk(n, largest=False, sorted=False).values.max()
    tied = keys[scores == score].topk(n - int((scores < score).sum()), largest=False, sorted=False)
    return int(score), int(tied.values.max())


def _up_to(scores: torch.Tensor, keys: torch.Tensor, bound: tuple[int, int]) -> torch.Tensor:
    return (scores < bound[0]) | ((scores == bound[0]) & (keys <= bound[1]))


class Waiting:
    """Counts the steps that look up keys without a row. It forgets those seen longest ago.

    A key that was admitted within a step would take the gradients of the zeros that it had read as.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.slots = KeySlots(runtime, MOST_WAITING)
        self.usage = Usage(self.slots, "lru")

    def count(self, keys: torch.Tensor, clock: int, step_began: int) -> torch.Tensor:
        """For distinct keys. Returns in how many steps each has been seen, with this one."""
        slots = self.slots.find(keys)
        known, uses = slots >= 0, torch.ones_like(slots)
        slots = slots[known]
        self.usage.touch(slots, clock, self.usage.last_use(slots) < step_began)
        uses[known] = self.usage.uses(slots)
        new = keys[~known][: self.slots.most - len(slots)]
        excess = max(0, self.slots.count + len(new) - self.slots.most)
        victims = self.usage.victims(excess, clock, len(slots))
        self.usage.note_new(new, clock)
        self.slots.apply(self.slots.prepare(victims, new))
        return uses

    def forget(self, keys: torch.Tensor) -> None:
        slots = self.slots.find(keys)
        self.slots.drop(slots[slots >= 0])
