"""Points of test accuracy that `train --quantize` loses on Cora and Pubmed, over three seeds."""

import contextlib
import io
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.datasets import find_dataset
from benchmarks.measure import Result, Scale
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.trainer import GnnTrainer
from wholestore.table.codecs import FORMATS


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    seeds, epochs = (1, 1) if scale.quick else (3, 40)

    def accuracy(path: Path, name: str | None) -> float:
        runs = [
            Settings(path, "sage", "auto", "cpu", [25, 10], 1024, epochs, seed, quantize=name)
            for seed in range(seeds)
        ]
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bars
            return 100 * statistics.mean(GnnTrainer(comm, its).run().test_accuracy for its in runs)

    with ws.init(device="cpu") as comm:
        for path in filter(None, map(find_dataset, ("cora.npz", "pubmed.npz"))):
            plain = accuracy(path, None)
            for name in FORMATS:
                own, most = accuracy(path, name), 0.5 if name == "int8" else None
                detail = f"{own:.2f}% against {plain:.2f}%"
                yield Result(f"{path.stem}, {name}", plain - own, most, detail, at_most=True)
