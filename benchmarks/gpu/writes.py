"""Writes of 1M rows to a 4 GiB table of 512-byte rows on one GPU, and saving it."""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch

import wholestore as ws
from benchmarks.gpu.turns import Call, seconds_per_call
from benchmarks.measure import Result, Scale, id_source, numbered_rows, slowdown, speedup

WIDTH = 128


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from compare(comm, scale)
        yield _pause_of_a_save(comm, scale)


def compare(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    rows, count = scale.of(2**23), scale.of(2**20)
    table = ws.create_tensor(comm, "continuous", "cuda", torch.float32, [rows, WIDTH])
    plain = torch.zeros(rows, WIDTH, device=comm.device)
    values = numbered_rows(torch.empty(count, WIDTH, device=comm.device))
    ones, copied = torch.ones_like(values), torch.empty_like(values)

    def distinct_ids() -> torch.Tensor:
        return torch.randperm(rows, device=comm.device)[:count].clone()

    adds: dict[str, Call] = {
        "ours": functools.partial(table.scatter_add, ones),
        "index_add_": lambda ids: plain.index_add_(0, ids, ones),
    }
    writes: dict[str, Call] = {
        "ours": functools.partial(table.scatter, values),
        "index_copy_": lambda ids: plain.index_copy_(0, ids, values),
    }
    distinct_writes: dict[str, Call] = {
        "ours": functools.partial(table.scatter, values, assume_unique=True),
        "a copy": lambda ids: copied.copy_(values),
    }
    for ids, calls in ((distinct_ids(), writes), (id_source("Zipf", rows, count)().cuda(), adds)):
        for call in calls.values():
            call(ids)
        assert table[ids].equal(plain[ids])

    seconds = seconds_per_call(comm, scale, distinct_writes, distinct_ids)
    yield speedup("scatter of distinct ids, over a copy", seconds, "ours", "a copy", None)
    for kind in ("uniform", "Zipf"):
        draw = id_source(kind, rows, count)
        batches = itertools.cycle([draw().to(comm.device) for _ in range(7)])
        for work, calls in (("scatter", writes), ("scatter_add", adds)):
            seconds = seconds_per_call(comm, scale, calls, batches.__next__, calls=2)
            peer = list(calls)[1]
            yield speedup(f"{work}, {kind}, over {peer}", seconds, "ours", peer, None)
    table.close()


def _pause_of_a_save(comm: ws.Communicator, scale: Scale) -> Result:
    table = ws.create_tensor(comm, "continuous", "cuda", torch.float32, [scale.of(2**21), WIDTH])
    rows = numbered_rows(table.local())
    pinned = torch.empty(rows.shape, pin_memory=True)
    seconds: dict[str, list[float]] = {"ours": [], "a copy": []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            comm.barrier()
            start = time.perf_counter()
            pinned.copy_(rows)
            copied = time.perf_counter()
            saving = ws.save(folder, {"table": table}, wait=False)
            seconds["ours"].append(time.perf_counter() - copied)
            seconds["a copy"].append(copied - start)
            saving.wait()
    work = "pause of a background save, over a pinned copy"
    result = slowdown(work, seconds, "ours", "a copy", None)
    rate = rows.nbytes / statistics.median(seconds["ours"]) / 1e9
    return result._replace(detail=f"{result.detail}, {rate:.3g} GB/s")
