"""Keeping a copy of 10M keys of 64 floats fresh, while 1% are written and 0.1% evicted."""

import ctypes
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, on_huge_pages, slowdown, with_peak
from wholestore.bindings.memory import trim_buffers

WIDTH = 64
_ODD = -0x61C8864680B583EB  # which strews the keys over all 64 bits


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    keys, rounds = scale.of(10_000_000), min(scale.rounds, 5)
    # Not in the usual temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder, ws.init(device="cpu") as comm:
        small = _Pair(comm, keys // 10, Path(folder, "small")).measure(keys // 1000, rounds)
        pair = _Pair(comm, keys, Path(folder, "large"))
        usual, few = pair.measure(keys // 100, rounds), pair.measure(keys // 1000, rounds)

    def ratio(work: str, name: str, most: float) -> Result:
        return Result(work, statistics.median(usual[name]), most, "", at_most=True)

    yield ratio("bytes that a refresh reads, over the changed rows and keys", "bytes", 1.2)
    large = slowdown("its time, over a scatter of the same rows", usual, "refresh", "scatter", 5)
    tenth = slowdown("  in a table a tenth as large", small, "refresh", "scatter", None)
    yield from (large, tenth)
    yield Result("  the first of those over the second", large.ratio / tenth.ratio, 1, "", True)
    seconds = {"large": few["refresh"], "small": small["refresh"]}
    work = "  its time for as many rows, in the large over the small"
    yield slowdown(work, seconds, "large", "small", None)
    yield slowdown("the longest wait of a lookup, over that scatter", usual, "wait", "scatter", 2)
    yield ratio("memory of a background save, over the changed rows", "memory", 2)


class _Pair:
    """A trainer's table that is full, and a copy that follows its saves."""

    def __init__(self, comm: ws.Communicator, keys: int, path: Path) -> None:
        self._table = ws.create_keyed_tensor(comm, "cpu", torch.float32, WIDTH, capacity=keys)
        self._path, self._made, self._other_memory = path, keys, on_huge_pages(min(keys, 2**20), 64)
        rows = torch.randn(2**16, WIDTH)
        for some in torch.arange(keys).split(len(rows)):
            self._table.scatter(rows[: len(some)], some * _ODD)
        ws.save(path, {"table": self._table}, incremental=True)
        self._copy = ws.open(comm, path)

    def measure(self, written: int, rounds: int) -> dict[str, list[float]]:
        """Every other refresh has a thread beside it that looks up."""
        found = defaultdict[str, list[float]](list)
        for has_reader in [False, True] * rounds:
            scatter, size = self._write(written), written * 4 * WIDTH
            trim_buffers()  # or memory that is kept for later temporaries would hide the save's
            ctypes.CDLL(None).malloc_trim(0)
            found["memory"].append(with_peak(self._save)[1] / size)
            if has_reader:
                found["wait"].append(self._longest_wait())
                continue
            before = _bytes_read()
            found["refresh"].append(_seconds(self._refresh))
            found["bytes"].append((_bytes_read() - before) / (size + 8 * written))
            found["scatter"].append(scatter)
        return found

    def _write(self, count: int) -> float:
        """A tenth are new keys. Returns the time of a scatter that has none to insert or evict."""
        held, new = self._table.local_keys(), torch.arange(count // 10) + self._made
        places = torch.randint(len(held), (2 * count,)).unique()
        keys = torch.cat([held[places[torch.randperm(len(places))]][len(new) : count], new * _ODD])
        rows, self._made = torch.randn(count, WIDTH), self._made + len(new)
        self._table.scatter(rows, keys)
        self._other_memory += 1  # which takes the processor's caches
        return _seconds(lambda: self._table.scatter(rows, keys))

    def _save(self) -> None:
        ws.save(self._path, {"table": self._table}, wait=False, incremental=True).wait()

    def _refresh(self) -> None:
        ws.load(self._path, self._copy)

    def _longest_wait(self) -> float:
        stop, table, keys = threading.Event(), self._copy["table"], torch.arange(16) * _ODD

        def look_up() -> float:
            longest = 0.0
            while not stop.is_set():
                longest = max(longest, _seconds(lambda: table.gather(keys)))
            return longest

        with ThreadPoolExecutor(1) as thread:
            reader = thread.submit(look_up)
            try:
                self._refresh()
            finally:
                stop.set()
            return reader.result()


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])
