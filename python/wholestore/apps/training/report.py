"""What a run shows while it trains, and what it reports at the end."""

import sys
from dataclasses import asdict, dataclass
from typing import Any, Self

from wholestore.apps.training.scores import SCORES, as_text
from wholestore.progress import ProgressBar

_GROUPS = ("test", "validation", "baseline_test", "baseline_validation")


@dataclass(frozen=True)
class RunReport:
    # Scores by name, of the epoch with the best validation score and of the baseline.
    test: dict[str, float]
    validation: dict[str, float]
    baseline_test: dict[str, float]
    baseline_validation: dict[str, float]
    baseline: str
    ranked: str | None  # which links, and against what
    best_epoch: int
    chosen_by: str
    losses: list[float]  # of each epoch
    validation_scores: list[float]
    # Rank 0's means over the epochs.
    epoch_seconds: float
    sample_seconds: float
    gather_seconds: float
    compute_seconds: float
    validation_seconds: float
    cache_hit_rate: float | None  # rank 0's
    ranks: int
    gpu_ranks: int
    shares: list[float]  # of the last epoch's training seeds, by rank
    device: str
    memory_type: str
    memory_location: str
    instruction_set: str

    @property
    def test_accuracy(self) -> float:
        return self.test["accuracy"]

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        groups = {group: fields.pop(group) for group in _GROUPS}
        return {
            f"{g}_{name}": its.get(name) for g, its in groups.items() for name in SCORES
        } | fields

    def lines(self) -> list[str]:
        """Each score beside the baseline's."""

        def pair(name: str, test: dict[str, float], validation: dict[str, float]) -> str:
            other = as_text(name, validation[name]) if name in validation else "none"
            return f"{as_text(name, test[name])} (validation {other})"

        lines = [
            f"Test {title} {pair(name, self.test, self.validation)}; {self.baseline} gets "
            f"{pair(name, self.baseline_test, self.baseline_validation)}."
            for name, title in SCORES.items()
            if name in self.test
        ]
        chosen = f"The model is epoch {self.best_epoch}'s, by validation {SCORES[self.chosen_by]}."
        ranked = self.ranked and f"The test ranks {self.ranked}."
        return [*lines, *filter(None, [ranked, chosen])]


class Display:
    """A bar on a terminal, and a line for each epoch in a log."""

    def __init__(self, shown: bool, title: str, done: int, total: int | None) -> None:
        """`done` and `total` are in steps."""
        live = shown and sys.stderr.isatty()
        self._in_lines = shown and not live
        self._bar = ProgressBar(
            desc=title, initial=done, total=total, unit="step", disable=not live
        )
        self.say(f"Training on {title}, from step {done + 1:,}")

    def end_step(self) -> None:
        self._bar.update()

    def end_epoch(self, status: str) -> None:
        self._bar.set_postfix_str(status, refresh=False)
        self.say(status)

    def say(self, line: str) -> None:
        """In a log alone."""
        if self._in_lines:
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
