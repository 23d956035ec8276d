"""8 GiB of rows and Adagrad state on a `ws.Disk`, in a cgroup of 1 GiB, beside the run in memory.

Every row is trained once, and then 20 batches of 65,536 uniform ids. The process joins the cgroup
after it has imported torch.
"""

import multiprocessing
import os
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.cgroups import memory_cgroup
from benchmarks.measure import Result, Scale, id_source, with_peak
from benchmarks.table.disk_training import Training

CAP = 2**30


def run(scale: Scale) -> Iterator[Result]:
    # Not in the usual temporary folder, which may lie in memory.
    with memory_cgroup(CAP) as cgroup, tempfile.TemporaryDirectory(dir=".") as folder:
        if cgroup is None:
            print("  this process may not make a memory cgroup, so the peak is only measured")
        found = []
        for place, its in (ws.Disk(folder, memory=scale.of(CAP // 2)), cgroup), ("cpu", None):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found.append(process.submit(_measured, place, its, scale).result())
    (checksum, peak), (expected, peak_in_memory) = found
    detail = f"checksums {checksum:08x} and {expected:08x}"
    yield Result(
        "whether the rows have the bits of the run in memory", checksum == expected, 1, detail
    )
    detail = f"{peak / 2**20:,.0f} MiB, against {peak_in_memory / 2**20:,.0f} in memory"
    yield Result("peak memory beyond torch's, over the cap", peak / CAP, 1, detail, at_most=True)


def _measured(place: str | ws.Disk, cgroup: Path | None, scale: Scale) -> tuple[int, int]:
    if cgroup is not None:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    return with_peak(lambda: _checksum_after_training(place, scale))


def _checksum_after_training(place: str | ws.Disk, scale: Scale) -> int:
    rows, batch, checksum = scale.of(2**23), scale.of(2**16), 0
    with ws.init(device="cpu") as comm:
        training, new_ids = Training(comm, place, rows), id_source("uniform", rows, batch)
        training.write_every_row(batch)
        for _ in range(20):
            training.step(new_ids())
        for ids in torch.arange(rows).split(batch):
            checksum = zlib.crc32(training.embedding.weight.gather(ids).numpy().data, checksum)
    return checksum
