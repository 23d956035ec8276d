"""Scores of a model, summed over batches and ranks in a fixed amount of memory."""

import torch
import torch.distributed as dist

import wholestore as ws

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
_RATIOS = tuple(name for name in SCORES if name != "auc")
_BINS = 2**16


def as_text(name: str, score: float) -> str:
    return format(score, {"accuracy": ".1%", "mae": ",.6g"}.get(name, ".3f"))


def merits(names: list[str], scores: dict[str, float]) -> list[float]:
    """Higher for better scores."""
    return [-scores[name] if name == "mae" else scores[name] for name in names]


class Scores:
    def __init__(self, comm: ws.Communicator) -> None:
        self._comm = comm
        self._ratios = torch.zeros(len(_RATIOS), 2, dtype=torch.float64, device=comm.device)
        self._histogram = torch.zeros(2 * _BINS, dtype=torch.int64, device=comm.device)

    def add(self, name: str, total: torch.Tensor | float, count: torch.Tensor | int) -> None:
        """The score is the sum of all totals over the sum of all counts."""
        self._ratios[_RATIOS.index(name), 0] += total
        self._ratios[_RATIOS.index(name), 1] += count

    def add_binary(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        """For the AUC. Scores that are equal in float16 count as ties."""
        bits = (scores.half() + 0).view(torch.int16).long()  # adding zero makes -0 into 0
        rising = torch.where(bits < 0, -1 - bits, bits + _BINS // 2)
        self._histogram += torch.bincount(labels.long() * _BINS + rising, minlength=2 * _BINS)

    def result(self) -> dict[str, float]:
        """Collective. The scores that are defined."""
        for tensor in (self._ratios, self._histogram):
            dist.all_reduce(tensor, group=self._comm.group)
        ratios = zip(_RATIOS, self._ratios.tolist(), strict=True)
        found = {name: total / count for name, (total, count) in ratios if count}
        negatives, positives = self._histogram.cpu().double().view(2, -1)
        if pairs := float(negatives.sum() * positives.sum()):
            found["auc"] = float(positives @ (negatives.cumsum(0) - negatives / 2)) / pairs
        return found
