"""Runs of release 0.1, which kept neither a design nor a fingerprint of their data.

Such a run keeps its model, its loss and the score that chooses its best epoch. Its checkpoints get
a design and a fingerprint as training replaces them.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.conversion.folder import Conversion, difference, first_difference
from wholestore.apps.training.design import Design, outline
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.graph.graph import topology_of

_LEAST_FALL = 0.05  # of an accuracy; another --quantize may cost a little


def is_old(about: dict[str, Any]) -> bool:
    """`about` is what a checkpoint says of its run."""
    return "design" not in about


def design_of(about: dict[str, Any], settings: Settings, data: TaskData) -> Design:
    """That release scaled no column, ignored weights, and started from equal odds."""
    design, classes = outline(settings, data), about["sizes"]["classes"]
    by_auc = settings.task == "link" or (classes == 2 and None not in design.widths)
    preferred = ["auc", "accuracy"] if by_auc else ["accuracy"]
    return replace(design, weighted=False, typical=[0.0] * classes, preferred=preferred)


def why_other_data(about: dict[str, Any], settings: Settings, data: TaskData) -> str | None:
    """As far as the sizes tell. A folder that has a recipe was converted since."""
    widths = outline(settings, data).widths
    then: dict[str, Any] = {"its sizes": about["sizes"]["rows"]}
    sizes = {str(kind): [count, widths[kind]] for kind, count in data.counts.items()}
    now: dict[str, Any] = {"its sizes": sizes}
    if data.labels is not None:
        then["its classes"] = max(about["sizes"]["classes"], len(data.conversion.classes or ()))
        now["its classes"] = data.labels.outputs
    return difference(Conversion(), data.conversion) or first_difference(then, now)


def is_elsewhere(about: dict[str, Any], settings: Settings) -> bool:
    """Whether the run's data is not the one given. Data that has left its place may have moved."""
    if about["data"] is None or settings.data is None:
        return (about["data"], about["attach"]) != (settings.data, settings.attach)
    return Path(about["data"]).exists() and not settings.data.samefile(about["data"])


def why_other_seeds(then: int, now: int) -> str | None:
    return None if then == now else f"it had {then:,} examples for training, and this has {now:,}"


def why_other_accuracy(then: float, now: float, examples: int) -> str | None:
    """Other rows or ids of the same sizes show only in the score of the run's best model.

    Another sample of neighbours changes an accuracy by a deviation of at most sqrt(0.5 / examples).
    """
    if then - now <= max(_LEAST_FALL, 4 * math.sqrt(0.5 / examples)):
        return None
    return f"its best model had a validation accuracy of {then:.1%}, and has {now:.1%} on this data"


def refuse_leak(settings: Settings, data: TaskData) -> None:
    """Only the user knows whether such a folder leaks. A model must keep the inputs that it had."""
    if data.labels is not None and _may_leak(data) and not settings.all_known:
        raise ws.InvalidValueError(
            f"{settings.source}: release 0.1 converted it, so a prediction can see its outcome "
            "through its own links or through earlier rows. Train anew on the folder from "
            f"`wholestore convert {settings.source} NEW`. Or, if all of a row's links are known "
            "before its outcome, and outcomes take no time, pass --all-known"
        )


def hide_own_outcomes(data: TaskData, rows: dict[Any, torch.Tensor], seeds: int) -> None:
    """In a batch's copy. That release's folders hold each row's outcome among its features."""
    if _may_leak(data) and data.target in data.features:
        own = rows[data.target][:seeds]
        own *= own.new_tensor(data.conversion.target["known"])


def _may_leak(data: TaskData) -> bool:
    """Later releases leave what is not known out of the folder, and so do not list what is."""
    return "known" in data.conversion.target and topology_of(data.graph).timed
