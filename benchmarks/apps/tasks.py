"""The test scores of `wholestore train` with its defaults on real tasks, on two ranks.

    WHOLESTORE_DATA=FOLDER python -m benchmarks.apps.tasks [TASK...] [--seeds 0 1 2] [--folder DIR]

It prints each command. With `--folder`, a second call goes on where the first was stopped.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.apps import task_tables
from benchmarks.datasets import find_dataset


class Task(NamedTuple):
    source: Callable[[Path, Path], Path]  # from the datasets' folder, and one to write into
    score: str
    target: float | None
    convert: str | None = ""  # its options; None for data that `train` reads as it is
    train: str = ""


TASKS = {
    "top3": Task(task_tables.top_3, "auc", 0.926),
    "position": Task(task_tables.mean_position, "mae", 2.6),
    "churn_monthly": Task(partial(task_tables.churn, step=30, test_from="2011-11-01"), "auc", 0.72),
    "churn_weekly": Task(partial(task_tables.churn, step=7, test_from="2011-11-05"), "auc", 0.72),
    "next_items": Task(
        task_tables.past_purchases,
        "map_at_10",
        0.044,
        "--typed --columns customer item --time time",
        "--task link",
    ),
    "deezer": Task(
        lambda data, _: data / "deezer/edges.csv.gz",
        "auc",
        None,
        "--undirected --labels {data}/deezer/genres.csv.gz --y-kind labels",
        "--train-embedding",
    ),
    "cora": Task(lambda data, _: data / "cora.npz", "accuracy", 0.776, None),
    "pubmed": Task(lambda data, _: data / "pubmed.npz", "accuracy", 0.754, None),
}


def wholestore(*arguments: object) -> str:
    line = ["wholestore", *map(str, arguments)]
    print("$", shlex.join(line), file=sys.stderr, flush=True)
    return subprocess.check_output([sys.executable, "-m", *line], text=True)


def measure(name: str, data: Path, folder: Path, seeds: list[int]) -> str:
    task = TASKS[name]
    folder.mkdir(parents=True, exist_ok=True)
    source, found = task.source(data, folder), []
    if task.convert is not None:
        options = [word.format(data=data) for word in task.convert.split()]
        wholestore("convert", source, source := folder / "data", *options)
    for seed in seeds:
        run = folder / f"run{seed}"
        options = [*task.train.split(), "--ranks=2", f"--seed={seed}", f"--output={run}", "--json"]
        *said, last = wholestore("train", source, *options).splitlines()
        print(*said, sep="\n", file=sys.stderr)
        report = json.loads(last)
        scores = report[f"test_{task.score}"], report[f"baseline_test_{task.score}"]
        if name == "next_items":  # on the 30 days that follow all that `train` has seen
            wholestore("predict", run, folder / "offers.csv", "--top=10", "--ranks=2")
            scores = task_tables.map_of_offers(data, folder / "offers.csv")
        found.append(scores)
    mean, baseline = map(statistics.fmean, zip(*found, strict=True))
    each = ", ".join(f"{own:.4f}" for own, _ in found)
    line = f"{name}: {task.score} {mean:.4f} (seeds {seeds}: {each}), baseline {baseline:.4f}"
    if task.target is None:
        return line
    met = mean <= task.target if task.score == "mae" else mean >= task.target
    return f"{line}, {'meets' if met else 'MISSES'} {task.target}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.apps.tasks")
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, help="keeps the tables and the runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()}")
    if (data := find_dataset("")) is None:
        parser.error("set WHOLESTORE_DATA to the folder of the datasets")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or TASKS:
            folder = Path(options.folder or scratch, name)
            print(measure(name, data, folder, options.seeds), flush=True)


if __name__ == "__main__":
    main()
