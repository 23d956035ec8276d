"""Loading a cached .npy file of 4 GiB, beside a plain read; opening a language model's table."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import wholestore as ws
from benchmarks.language_models import KEY, NGRAM_SHAPE, SCALE, write_sparse_table
from benchmarks.measure import Result, Scale, numbered_rows, speedup, take_turns, with_peak


def run(scale: Scale) -> Iterator[Result]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, ws.init(device="cpu") as comm:
        path, rows = Path(folder, "rows.npy"), scale.of(2**23)
        np.save(path, numbered_rows(torch.empty(rows, 128)).numpy())

        table, peak = with_peak(lambda: ws.from_files(comm, path, progress=False))
        extra = peak - 512 * rows
        assert table[rows - 1].eq(rows - 1).all()
        table.close()
        yield Result("peak memory beyond the table, in MB", extra / 1e6, 256, "", at_most=True)

        buffer = np.ones(path.stat().st_size, np.uint8)

        def read_into_buffer(_: None) -> None:
            with path.open("rb") as file:
                file.readinto(buffer.data)

        def compare(work: str, peer: Callable[[None], object], target: float | None) -> Result:
            """By the fastest round of each.

            A virtual machine may give freed memory back to its host every few seconds. The round
            that uses it again then takes twice as long, whoever's it is.
            """
            pair = {"ours": lambda _: ws.from_files(comm, path, progress=False), "peer": peer}
            seconds = take_turns(pair, lambda: None, min(scale.rounds, 9))
            fastest = {name: [min(times)] for name, times in seconds.items()}
            return speedup(work, fastest, "ours", "peer", target)._replace(spread=None)

        def read_anew(_: None) -> np.ndarray:
            return np.fromfile(path, np.uint8)

        yield compare("from_files over numpy.fromfile", read_anew, 0.8)
        yield compare("from_files over a read that allocates nothing", read_into_buffer, None)
        torch.set_num_threads(threads)
        yield compare(f"from_files on {threads} threads over numpy.fromfile", read_anew, 0.8)

        write_sparse_table(Path(folder), scale.of(NGRAM_SHAPE[0]), NGRAM_SHAPE[1])

        def open_table(_: None) -> ws.WholeTensor:
            return ws.from_files(comm, folder, key=KEY, scale=SCALE, memory_location="disk")

        assert open_table(None)[[0, scale.of(NGRAM_SHAPE[0]) - 1]].shape == (2, NGRAM_SHAPE[1])
        opening = statistics.median(take_turns({"open": open_table}, lambda: None, 3)["open"])
        work = "seconds to open 320M x 160 in FP8, as 128 tensors"
        yield Result(work, opening, 1, "a sparse file for each", at_most=True)
