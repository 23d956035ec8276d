"""Cold random rows of 512 bytes from a 1 GiB file, beside fio and `numpy.memmap`."""

import json
import mmap
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, speedup, take_turns
from wholestore.table.shards.disk_files import USES_IO_URING

WIDTH = 128


def run(scale: Scale) -> Iterator[Result]:
    rows, count = scale.of(2**21), scale.of(4000)
    # Not in the usual temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder, ws.init(device="cpu") as comm:
        path = Path(folder, "rows.bin")
        np.arange(rows * WIDTH, dtype=np.int32).tofile(path)
        table = ws.from_files(comm, path, file_dtype="i4", row_shape=WIDTH, memory_location="disk")

        ws.save(Path(folder, "saved"), {"table": table})
        checked = ws.open(comm, Path(folder, "saved"), memory_location="disk")["table"]

        def on_threads(ids: torch.Tensor) -> torch.Tensor:
            with mock.patch("wholestore.table.shards.disk_files.USES_IO_URING", False):
                return table.gather(ids)

        with path.open("rb") as file:
            os.fsync(file.fileno())
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            pages.madvise(mmap.MADV_RANDOM)
            mapped = np.frombuffer(pages, np.int32).reshape(rows, WIDTH)

            def forget_pages() -> None:
                pages.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

            new_ids = id_source("uniform", rows, count)
            ids = new_ids()
            assert np.array_equal(table[ids].numpy(), mapped[ids.numpy()])
            contenders = {
                "io_uring": table.gather,
                "checkpoint": checked.gather,
                "threads": on_threads,
                "memmap": lambda ids: mapped[ids.numpy()],
            }
            seconds = take_turns(contenders, new_ids, min(scale.rounds, 7), forget_pages)
        if shutil.which("fio") and USES_IO_URING:
            yield _beside_fio(table, path, scale)
    yield speedup(f"{count} rows by io_uring, over memmap", seconds, "io_uring", "memmap", 3)
    yield speedup(f"{count} rows on threads, over memmap", seconds, "threads", "memmap", None)
    title = f"{count} checked rows of a checkpoint, over unchecked ones"
    yield speedup(title, seconds, "checkpoint", "io_uring", 0.9)


def _beside_fio(table: ws.WholeTensor, path: Path, scale: Scale) -> Result:
    """fio's time is by its own clock, without its start, and so it needs more reads."""
    count, by_fio = scale.of(40_000), []
    command = [
        *("fio", "--name=rows", f"--filename={path}", "--readonly", "--rw=randread", "--direct=1"),
        *("--ioengine=io_uring", "--iodepth=128", f"--bs={4 * WIDTH}", f"--number_ios={count}"),
        *("--randrepeat=0", "--output-format=json"),
    ]

    def run_fio(_: torch.Tensor) -> None:
        (job,) = json.loads(subprocess.check_output(command))["jobs"]
        by_fio.append(count / job["read"]["iops"])

    def distinct_ids() -> torch.Tensor:
        return torch.randperm(len(table))[:count]

    rounds = min(scale.rounds, 5)
    seconds = take_turns({"ours": table.gather, "fio": run_fio}, distinct_ids, rounds)
    seconds["fio"] = by_fio[-rounds:]
    return speedup(f"{count} rows by io_uring, over fio's reads", seconds, "ours", "fio", 0.8)
