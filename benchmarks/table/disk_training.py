"""Adagrad on a `ws.Disk`: 512k rows of 128 floats, 512 MiB with their state, in 64 MiB."""

import importlib.util
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, slowdown, speedup, take_turns
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.shards.paged.disk import paged_shards

WIDTH, MEMORY = 128, 2**26
RECORD_BYTES = 8 * WIDTH


class Training:
    def __init__(self, comm: ws.Communicator, place: str | ws.Disk, rows: int) -> None:
        self.rows = rows
        self.embedding = ws.create_embedding(
            comm, "auto", place, torch.float32, [rows, WIDTH], seed=0
        )
        self._optimizer = ws.optim.Adagrad(self.embedding, lr=0.1)

    def step(self, ids: torch.Tensor, model: Callable[[], object] = lambda: None) -> None:
        """Each row is its own gradient, so that a wrong row spreads."""
        rows = self.embedding(ids)
        model()
        rows.backward(rows.detach())
        self._optimizer.step()

    def write_every_row(self, batch: int) -> None:
        for ids in torch.arange(self.rows).split(batch):
            self.step(ids)

    def counts(self) -> dict[str, int]:
        return paged_shards(table_of(self.embedding.weight, "weight").shards).pages.counts()


def run(scale: Scale) -> Iterator[Result]:
    rows, batch, memory = scale.of(2**19), scale.of(20_000), scale.of(MEMORY)
    # Not in the usual temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as name, ws.init(device="cpu") as comm:
        folder = Path(name)
        yield _resident(comm, folder, scale)
        yield _bytes_written(comm, folder, scale)
        training = Training(comm, ws.Disk(folder / "cold", memory=memory), rows)
        training.write_every_row(batch)
        new_ids = id_source("uniform", rows, batch)
        while training.counts()["records_added"] < 2.2 * rows:  # until cleaning is under way
            training.step(new_ids())
        yield from _cold(training, folder, new_ids, scale)
        yield _prefetched(training, new_ids, scale)


def _resident(comm: ws.Communicator, folder: Path, scale: Scale) -> Result:
    rows, batch = scale.of(2**18), scale.of(20_000)
    both = {
        "disk": Training(comm, ws.Disk(folder / "resident"), rows),
        "memory": Training(comm, "cpu", rows),
    }
    for training in both.values():
        training.write_every_row(batch)
    steps = {name: training.step for name, training in both.items()}
    seconds = take_turns(steps, id_source("uniform", rows, batch), 2 * scale.rounds)
    assert both["disk"].counts()["records_read"] == 0
    return slowdown("time of a step on resident rows, over memory", seconds, "disk", "memory", 1.5)


def _bytes_written(comm: ws.Communicator, folder: Path, scale: Scale) -> Result:
    rows = scale.of(2**17)
    training = Training(comm, ws.Disk(folder / "zipf", memory=rows * RECORD_BYTES // 16), rows)
    new_ids = id_source("zipf", rows, rows // 16)
    while (counts := training.counts())["records_added"] < 8 * rows:
        training.step(new_ids())
    ratio = counts["bytes_written"] / counts["bytes_added"]
    detail = f"{counts['records_added']:,} evictions of {rows:,} rows, by Zipf's law"
    return Result("bytes written, over those evicted dirty", ratio, 2.5, detail, at_most=True)


def _cold(
    training: Training, folder: Path, new_ids: Callable[[], torch.Tensor], scale: Scale
) -> Iterator[Result]:
    """Beside fio, only rows that came from the disk count. RocksDB too has some in memory."""
    batch, rounds = len(new_ids()), min(scale.rounds, 5)
    steps, seconds = 2 if scale.quick else 5, dict[str, list[float]]()  # which include cleaning

    def ours() -> float:
        batches, before = [new_ids() for _ in range(steps)], training.counts()["records_read"]
        start = time.perf_counter()
        for ids in batches:
            training.step(ids)
        taken = time.perf_counter() - start
        read = training.counts()["records_read"] - before
        seconds.setdefault("ours beside fio", []).append(taken * batch / read)
        return taken / steps

    contenders = {"ours beside RocksDB": ours}
    if shutil.which("fio"):
        np.arange(training.rows * RECORD_BYTES // 8).tofile(path := folder / "fio.bin")
        subprocess.run(["sync", path], check=True)
        contenders["fio"] = lambda: batch / _reads_a_second(path, steps * batch)
    if importlib.util.find_spec("rocksdict"):
        contenders["RocksDB"] = _rocksdb(folder / "rocks", training.rows, new_ids)
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds.setdefault(name, []).append(contender())
    for peer, target in ("fio", 0.7), ("RocksDB", 5):
        if peer in seconds:
            title = f"cold rows a second in steps, over {peer}"
            yield speedup(title, seconds, f"ours beside {peer}", peer, target)
        else:
            print(f"  skipped: {peer} is not installed")


def _reads_a_second(path: Path, count: int) -> float:
    command = [
        *("fio", "--name=rows", f"--filename={path}", "--readonly", "--rw=randread", "--direct=1"),
        *("--ioengine=io_uring", "--iodepth=128", f"--bs={RECORD_BYTES}", f"--number_ios={count}"),
        *("--randrepeat=0", "--output-format=json"),
    ]
    (job,) = json.loads(subprocess.check_output(command))["jobs"]
    return float(job["read"]["iops"])


def _rocksdb(folder: Path, rows: int, new_ids: Callable[[], torch.Tensor]) -> Callable[[], float]:
    """As FBGEMM runs it, without a log or compression. It only reads and writes."""
    import rocksdict

    options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
    blocks.set_block_cache(rocksdict.Cache(MEMORY))
    blocks.set_bloom_filter(10, False)
    options.set_block_based_table_factory(blocks)
    options.set_use_direct_reads(True)
    options.set_use_direct_io_for_flush_and_compaction(True)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    database, unlogged = rocksdict.Rdict(str(folder), options), rocksdict.WriteOptions()
    unlogged.disable_wal = True  # type: ignore[method-assign, assignment]

    def write(keys: list[bytes], records: list[bytes]) -> None:
        changes = rocksdict.WriteBatch(raw_mode=True)
        for key, record in zip(keys, records, strict=True):
            changes.put(key, record)
        database.write(changes, unlogged)

    def keys_of(ids: torch.Tensor) -> list[bytes]:
        return [id.to_bytes(8) for id in ids.tolist()]

    for ids in torch.arange(rows).split(2**14):
        write(keys_of(ids), [bytes(RECORD_BYTES)] * len(ids))
    database.flush()

    def step() -> float:
        keys = keys_of(new_ids().unique())
        start = time.perf_counter()
        write(keys, database.get(keys))  # type: ignore[arg-type]
        return time.perf_counter() - start

    return step


def _prefetched(training: Training, new_ids: Callable[[], torch.Tensor], scale: Scale) -> Result:
    """The model sleeps, as the host does while a GPU computes."""
    reads = []
    for ids in (new_ids() for _ in range(10)):
        start = time.perf_counter()
        training.embedding(ids)
        reads.append(time.perf_counter() - start)
        training.step(ids)
    model_seconds = statistics.mean(reads)  # with their share of cleaning

    def epoch(batches: list[torch.Tensor], ahead: bool) -> None:
        for ids, later in zip(batches, [*batches[1:], batches[0][:0]], strict=True):
            if ahead:
                training.embedding.prefetch(later)
            training.step(ids, lambda: time.sleep(model_seconds))

    seconds: dict[str, list[float]] = {"with": [], "without": []}
    for name in [*seconds] * (1 if scale.quick else 2):
        batches, start = [new_ids() for _ in range(scale.rounds)], time.perf_counter()
        epoch(batches, ahead=name == "with")
        seconds[name].append(time.perf_counter() - start)
    return speedup("speed with prefetch, over that without", seconds, "with", "without", 1.6)
