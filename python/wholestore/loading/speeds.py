"""Shares that follow the ranks' measured speeds.

Every rank runs this on the same numbers and must reach the same shares, so it uses only arithmetic
that all machines round alike.
"""

from collections import deque
from collections.abc import Collection, Sequence
from statistics import median

# Groups of ranks that get no seeds, in the order in which they were left out.
Idle = tuple[frozenset[int], ...]

_RECENT_STEPS = 9  # enough to ignore a stall, and few enough to follow a change
_SHORT_TRIAL, _LONG_TRIAL = 3, 7
_CLEAR_GAP = 1.15  # ends a trial early
_LEAST_GAIN = 1.03  # for which ranks are left out
_FIRST_PAUSE, _PAUSE_AFTER_CHANGE, _LONGEST_PAUSE = 12, 64, 1024  # steps between trials


class Speeds:
    """Shares in proportion to speed make all ranks finish together.

    A slow rank may still cost more than it gives, by a fixed time for each batch or by taking
    memory bandwidth from the others. No speed shows that, so now and then a few steps try the job
    without its slowest ranks, or with them again, and the faster way stays.
    """

    def __init__(self, ranks: int) -> None:
        self.idle: Idle = ()
        self._speeds: list[deque[float]] = [deque(maxlen=_RECENT_STEPS) for _ in range(ranks)]
        self._top_speeds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._costs: deque[float] = deque(maxlen=_LONG_TRIAL)  # the job's time for a unit of work
        self._incumbent: tuple[Idle, float] | None = None  # during a trial, with its cost
        self._pause = self._countdown = _FIRST_PAUSE
        self._trials = 0

    def weights(self) -> list[float]:
        fastest = max((median(speeds) for speeds in self._speeds if speeds), default=1.0)
        measured = [_reliable(speeds, fastest) if speeds else None for speeds in self._speeds]
        guess = min((speed for speed in measured if speed), default=1.0)
        idle = frozenset().union(*self.idle)
        return [0.0 if rank in idle else speed or guess for rank, speed in enumerate(measured)]

    def record(self, idle: Idle, work: Sequence[int], busy: Sequence[int], elapsed: int) -> None:
        """One step that was split under `idle`: each rank's work and time, and the job's time."""
        self._note_speeds([done / max(time, 1) for done, time in zip(work, busy, strict=True)])
        if idle != self.idle:  # it was prefetched before the last change
            return
        self._costs.append(elapsed / sum(work))
        self._countdown -= 1
        if self._incumbent is not None:
            self._judge(*self._incumbent)
        elif self._countdown <= 0 and (options := self._alternatives()):
            self._incumbent = self.idle, median(self._costs)
            self._change(options[self._trials % len(options)])
            self._trials += 1

    def _note_speeds(self, measured: Sequence[float]) -> None:
        """A pause of all ranks, as for an evaluation, must not count against the slow ones.

        Their lower quantile would find it, and starve them. So speeds are relative to the step's
        fastest, and a step that was mostly a pause is left out.
        """
        self._top_speeds.append(top := max(measured))
        if 2 * top < median(self._top_speeds):
            return
        for speeds, speed in zip(self._speeds, measured, strict=True):
            if speed > 0:
                speeds.append(speed / top)

    def _judge(self, before: Idle, cost_before: float) -> None:
        gain = cost_before / median(self._costs)
        clear = max(gain, 1 / gain) > _CLEAR_GAP
        if len(self._costs) < (_SHORT_TRIAL if clear else _LONG_TRIAL):
            return
        if gain > (_LEAST_GAIN if len(self.idle) > len(before) else 1 / _LEAST_GAIN):
            self._pause = _PAUSE_AFTER_CHANGE
        else:
            self._pause = min(8 * self._pause, _LONGEST_PAUSE)
            self._change(before)
        self._incumbent, self._countdown = None, self._pause

    def _change(self, idle: Idle) -> None:
        self.idle = idle
        self._costs.clear()

    def _alternatives(self) -> list[Idle]:
        options = [self.idle[:-1]] if self.idle else []
        working = {rank: weight for rank, weight in enumerate(self.weights()) if weight}
        slowest, fastest = min(working.values()), max(working.values())
        # Ranks of one kind go together, since any one of them would hold the job up.
        slow = frozenset(rank for rank, weight in working.items() if weight < 1.5 * slowest)
        if 2 * slowest < fastest and 2 * sum(map(working.__getitem__, slow)) < sum(
            working.values()
        ):
            options.append((*self.idle, slow))
        return options


def _reliable(speeds: Collection[float], fastest: float) -> float:
    """The median for the fastest rank, and a lower quantile for a slower one.

    Everyone waits when a slow rank is late, but little is lost when it is early.
    """
    typical = median(speeds)
    quantile = max(typical / (typical + fastest), 1 / 8)
    return sorted(speeds)[round(quantile * (len(speeds) - 1))]
