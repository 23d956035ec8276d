"""A picture of a run: its loss, its validation score, and where the time went."""

import importlib.util
from pathlib import Path

import wholestore as ws
from wholestore.apps.training.report import RunReport
from wholestore.apps.training.scores import SCORES
from wholestore.formats.source import naming

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Before the run, so that its picture is not lost."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ws.BackendError("--plot needs matplotlib, from the extra `train`")
    if path.suffix.lower() not in _SUFFIXES:
        raise ws.InvalidValueError(f"--plot {path}: its name must end in {' or '.join(_SUFFIXES)}")
    if not path.absolute().parent.is_dir():
        raise ws.FileError(f"--plot {path}: its folder does not exist")


def draw(report: RunReport, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    loss, score, time = figure.subplots(1, 3)
    epochs = range(1, len(report.losses) + 1)
    name = SCORES[report.chosen_by]
    for axes, values, title in (
        (loss, report.losses, "Training loss"),
        (score, report.validation_scores, f"Validation {name}"),
    ):
        axes.plot(epochs, values, marker="." if len(epochs) < 30 else None)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    score.axvline(report.best_epoch, color="gray", linestyle=":", label="Best epoch")
    simple = report.baseline_validation[report.chosen_by]
    score.axhline(simple, color="gray", linestyle="--", label=report.baseline.capitalize())
    score.legend(frameon=False)

    phases = {
        "Sampling": report.sample_seconds,
        "Gathering": report.gather_seconds,
        "Computing": report.compute_seconds,
        "Validating": report.validation_seconds,
    }
    bars = time.barh(list(phases), [1e3 * seconds for seconds in phases.values()])
    time.bar_label(bars, fmt="{:,.1f}", padding=3)
    time.set(title="Time of an epoch on rank 0", xlabel="Milliseconds")
    time.margins(x=0.18)
    time.invert_yaxis()
    for axes in (loss, score, time):
        axes.spines[["top", "right"]].set_visible(False)
    with naming(path):
        figure.savefig(path, dpi=130)
