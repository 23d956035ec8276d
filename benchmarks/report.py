"""Writing results as JSON, and as plots."""

import json
import platform
import re
from pathlib import Path

import torch

from benchmarks.measure import Result

# For the README: the results that match each pattern, under a plainer name.
HEADLINES = {
    r"gather, 512-byte rows, over index_select": "gather, over index_select",
    r"gather, 512-byte rows, over tuned .*": "gather, over tuned torch or NumPy",
    r"scatter_add, over index_add_": "scatter_add, over index_add_",
    r"chunked, 512-byte rows, uniform, over gloo": "two ranks, shared table, over gloo code",
    r"Adam, uniform, over SparseAdam": "Adam step, over SparseAdam",
    r"Adagrad, uniform, over FBGEMM": "Adagrad step, over FBGEMM",
    r"epoch, over pyg": "loader epoch, over PyG",
    r"epoch, over dgl": "loader epoch, over DGL",
}


def write(folder: Path, name: str, results: list[Result], peak_bytes: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    report = {
        "machine": platform.platform(),
        "torch": torch.__version__,
        "largest_process_bytes": peak_bytes,
        "results": [result._asdict() for result in results],
    }
    (folder / f"{name}.json").write_text(json.dumps(report, indent=1))
    if ratios := [result for result in results if result.spread or result.target]:
        _plot(folder / f"{name}.svg", ratios, "ratio, with its quartiles and its target")


def write_headlines(folder: Path) -> None:
    """From all reports in the folder, so also from earlier runs."""
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    results = [Result(**result) for report in reports for result in report["results"]]
    chosen = [
        result._replace(work=title, target=None)
        for pattern, title in HEADLINES.items()
        for result in results
        if re.fullmatch(pattern, result.work)
    ]
    if chosen:
        _plot(folder / "speed.svg", chosen, "times as fast, on one CPU thread a process")


def _plot(path: Path, results: list[Result], label: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7.5, 0.7 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, result in enumerate(results):
        low, high = result.spread or (result.ratio, result.ratio)
        axes.barh(place, result.ratio, color="#d9843b" if result.missed else "#4a86c5")
        axes.hlines(place, low, high, "black", linewidth=1)
        axes.text(high, place, f" {result.ratio:.3g}", va="center")
        if result.target:
            axes.vlines(result.target, place - 0.45, place + 0.45, "crimson")
    axes.set_yticks(range(len(results)), [result.work for result in results])
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wholestore"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
