"""Running `convert`, `train` and `predict` on the ranks of a test."""

import csv
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from wholestore.apps.cli import convert
from wholestore.apps.cli.main import main, make_parser
from wholestore.apps.training.settings import Settings


def files(comm, folder, *arguments, into="data", **contents):
    """Converts them into a folder there. Without `comm`, that is outside the ranks, on the CPU."""
    for name, rows in contents.items() if comm is None or comm.rank == 0 else ():
        with open(folder / name, "w", newline="") as file:
            file.write(rows) if isinstance(rows, str) else csv.writer(file).writerows(rows)
    first, *rest = (str(folder / a) if a in contents else str(a) for a in arguments)
    command = ["convert", first, str(folder / into), *rest]
    if comm is None:
        assert main(command) == 0
    else:
        comm.barrier()
        convert._convert(comm, vars(make_parser().parse_args(command)))
    return _settings(folder / into)


def arrays(comm, path, **contents):
    """Saves them as an .npz file. By default the nodes are split 6 to 2 to 2."""
    if "y" in contents:
        splits = np.split(
            np.arange(count := len(contents["y"])), [count * 6 // 10, count * 8 // 10]
        )
        contents = dict(zip(("train_idx", "val_idx", "test_idx"), splits, strict=True)) | contents
    comm.barrier()
    if comm.rank == 0:
        np.savez(path, **contents)
    comm.barrier()
    return _settings(path)


def train(comm, settings, **changes):
    from wholestore.apps.training.trainer import GnnTrainer

    trainer = GnnTrainer(comm, replace(settings, **changes))
    return trainer.run(), trainer.model.cpu().eval()


def predict(comm, settings, name, embeddings=False, top=None, data=None, **more):
    from wholestore.apps.prediction.predict import PredictOptions, predict

    path = settings.output.parent / name
    comm.barrier()
    options = embeddings, top, None, "distributed", "cpu"
    predict(comm, PredictOptions(settings.output, path, data, *options, **more))
    return np.load(path) if name.endswith("npy") else path


def columns(path):
    return pq.read_table(path).to_pydict()


def _settings(data):
    return Settings(data, "sage", "auto", "cpu", [-1, -1], 64, 3, 0, output=data.parent / "r")
