"""What a model's outputs mean for each kind of label: the loss, the scores and the answers."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch.nn import functional

from wholestore.apps.training.scores import Scores

_TINY = 1e-9  # makes F1 0 where no label is there or predicted


@dataclass(frozen=True)
class Objective:
    """Its numbers come from the training labels. Labels arrive with a row for each node."""

    typical: list[float]  # for each output
    spread: float = 1.0

    baseline: ClassVar[str]  # what outputs of zero answer
    preferred: ClassVar[tuple[str, ...]]  # the first of these that is defined tells the best epoch

    @classmethod
    def fit(cls, labels: torch.Tensor, outputs: int) -> Self:
        raise NotImplementedError

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def judge(self, outputs: torch.Tensor, labels: torch.Tensor, scores: Scores) -> None:
        raise NotImplementedError

    def answers(
        self, outputs: torch.Tensor, nodes: np.ndarray, names: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The columns of a table, and an array with a row for each node."""
        raise NotImplementedError

    def _odds(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs + outputs.new_tensor(self.typical)


class Classes(Objective):
    """An output adds to the logarithm of its class's frequency among the training nodes.

    Otherwise a model spends its first steps, and its hidden units, on saying that a class is rare.
    """

    baseline = "the commonest class"
    preferred = ("auc", "accuracy")  # one of two classes is often rare, and accuracy says little

    @classmethod
    def fit(cls, labels: torch.Tensor, outputs: int) -> Self:
        logs = (labels.flatten().long().bincount(minlength=outputs).double() + 0.5).log()
        return cls((logs - logs.max()).tolist())

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self._odds(outputs), labels.flatten().long())

    def judge(self, outputs: torch.Tensor, labels: torch.Tensor, scores: Scores) -> None:
        odds = self._odds(outputs)
        scores.add("accuracy", (odds.argmax(1) == labels.flatten()).sum(), len(labels))
        if odds.shape[1] == 2:
            scores.add_binary(odds[:, 1] - odds[:, 0], labels.flatten())

    def answers(
        self, outputs: torch.Tensor, nodes: np.ndarray, names: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        confidence, classes = (found.numpy() for found in self._odds(outputs).softmax(1).max(1))
        return {"node": nodes, "prediction": names[classes], "confidence": confidence}, classes


class Numbers(Objective):
    """An output is a distance from the median, in mean distances, so the unit is no matter."""

    baseline = "the median"
    preferred = ("mae",)

    @classmethod
    def fit(cls, labels: torch.Tensor, outputs: int) -> Self:
        median = labels.double().median()
        return cls([float(median)], float((labels - median).abs().mean()) or 1.0)

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        wanted = (labels.double() - self.typical[0]) / self.spread
        return functional.l1_loss(outputs, wanted.float())

    def judge(self, outputs: torch.Tensor, labels: torch.Tensor, scores: Scores) -> None:
        scores.add("mae", (self._values(outputs) - labels.flatten()).abs().sum(), len(labels))

    def answers(
        self, outputs: torch.Tensor, nodes: np.ndarray, names: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        values = self._values(outputs).numpy()
        return {"node": nodes, "prediction": values}, values

    def _values(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.flatten().double() * self.spread + self.typical[0]


class SeveralLabels(Objective):
    """An output adds to the log odds that its label has among the training nodes."""

    baseline = "each label's frequency"
    preferred = ("auc", "f1")

    @classmethod
    def fit(cls, labels: torch.Tensor, outputs: int) -> Self:
        return cls(((labels.double().sum(0) + 0.5) / (len(labels) + 1)).logit().tolist())

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mean = functional.binary_cross_entropy_with_logits(self._odds(outputs), labels.float())
        return mean * len(self.typical)  # or weight decay would outweigh each of many labels

    def judge(self, outputs: torch.Tensor, labels: torch.Tensor, scores: Scores) -> None:
        odds, has = self._odds(outputs).flatten(), labels.flatten() > 0
        scores.add_binary(odds, has)
        scores.add("f1", 2 * (has & (odds > 0)).sum(), has.sum() + (odds > 0).sum() + _TINY)

    def answers(
        self, outputs: torch.Tensor, nodes: np.ndarray, names: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        chances = self._odds(outputs).sigmoid().numpy()
        pairs = {"node": nodes.repeat(len(names)), "label": np.tile(names, len(nodes))}
        return pairs | {"confidence": chances.flatten()}, chances


OBJECTIVES: dict[str, type[Objective]] = {
    "classes": Classes,
    "numbers": Numbers,
    "labels": SeveralLabels,
}
