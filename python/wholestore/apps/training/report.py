"""What a finished run reports."""

from dataclasses import asdict, dataclass
from typing import Any

# By their names in the JSON.
SCORES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "f1": "F1",
    "mae": "MAE",
    "mrr": "MRR",
    "recall_at_10": "recall at 10",
    "map_at_10": "MAP at 10",
}
_GROUPS = ("test", "validation", "baseline_test", "baseline_validation")


def as_text(name: str, score: float) -> str:
    return format(score, {"accuracy": ".1%", "mae": ",.6g"}.get(name, ".3f"))


def merits(names: list[str], scores: dict[str, float]) -> list[float]:
    """Higher for better scores."""
    return [-scores[name] if name == "mae" else scores[name] for name in names]


@dataclass(frozen=True)
class Report:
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
    caveat: str | None  # about the scores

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
        return [*lines, *filter(None, [ranked, chosen, self.caveat])]
