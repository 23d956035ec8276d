"""Interleaved timing, and the rows of a report."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Made = TypeVar("Made")


@dataclass(frozen=True)
class Scale:
    """The workloads at full size, or small enough to show only that they still run."""

    quick: bool
    lists_kernels: bool = False

    @property
    def rounds(self) -> int:
        return 2 if self.quick else 15

    def of(self, size: int) -> int:
        return size // 200 if self.quick else size


class Result(NamedTuple):
    work: str
    ratio: float  # the median over the rounds
    target: float | None
    detail: str
    at_most: bool = False
    spread: tuple[float, float] | None = None  # the ratio's quartiles

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        return self.ratio > self.target if self.at_most else self.ratio < self.target

    def __str__(self) -> str:
        verdict = f"{'MISSES' if self.missed else 'meets'} {self.target:.3g}" if self.target else ""
        spread = "({:.2f}-{:.2f}), ".format(*self.spread) if self.spread else ""
        return f"{self.work:<58} {self.ratio:7.2f}  {verdict:<12} {spread}{self.detail}"


def take_turns(
    contenders: Mapping[str, Callable[[Any], object]],
    make_input: Callable[[], Any],
    rounds: int,
    line_up: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds by contender and round. Each call gets a fresh input, so none finds a warm cache."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, contender in contenders.items():
            argument = make_input()
            line_up()
            start = time.perf_counter()
            result = contender(argument)
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: times[2:] for name, times in seconds.items()}


def speedup(
    work: str, seconds: Mapping[str, list[float]], ours: str, peer: str, target: float | None
) -> Result:
    ratios = sorted(slow / fast for fast, slow in zip(seconds[ours], seconds[peer], strict=True))
    low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
    times = " against ".join(f"{1e3 * statistics.median(seconds[n]):.3g}" for n in (ours, peer))
    return Result(work, statistics.median(ratios), target, f"{times} ms", spread=(low, high))


def slowdown(
    work: str, seconds: Mapping[str, list[float]], ours: str, peer: str, most: float | None
) -> Result:
    result = speedup(work, seconds, peer, ours, most)
    times = " against ".join(f"{1e3 * statistics.median(seconds[n]):.3g}" for n in (ours, peer))
    return result._replace(at_most=True, detail=f"{times} ms")


def on_huge_pages(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Zeros, in memory that has been touched. NumPy asks for huge pages, and torch does not."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + 4096, np.uint8)
    aligned = raw[-raw.ctypes.data % 4096 :][: len(raw) - 4096]
    return torch.from_numpy(aligned).zero_().view(dtype).view(shape)


def id_source(kind: str, rows: int, count: int, seed: int = 0) -> Callable[[], torch.Tensor]:
    """Uniform ids, or ids that follow Zipf's law with exponent 1.05, strewn over the rows."""
    random = np.random.default_rng(seed)
    if kind == "uniform":
        return lambda: torch.from_numpy(random.integers(rows, size=count))
    shares = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    places = np.random.default_rng(0).permutation(rows)
    return lambda: torch.from_numpy(places[shares.searchsorted(random.random(count) * shares[-1])])


def numbered_rows(rows: torch.Tensor, first: int = 0) -> torch.Tensor:
    """Fills float rows cheaply, with values that tell them apart."""
    numbers = torch.arange(first, first + len(rows), device=rows.device) % 2**24
    return rows.copy_(numbers[:, None].float())


def with_peak(make: Callable[[], Made]) -> tuple[Made, int]:
    """The result, and the most bytes that the process held meanwhile, beyond those before."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = proc_bytes("self/status", "VmRSS")
    return make(), proc_bytes("self/status", "VmHWM") - before


def power_law_edges(scale: Scale, part: int = 0, parts: int = 1) -> tuple[int, np.ndarray]:
    """2.4M nodes, and 2 x 60M edges. The node of rank r is an end in proportion to r^-0.5.

    So degrees follow a power law with exponent 3, up to about 19,000 as in ogbn-products.
    """
    nodes, random = scale.of(2_400_000), np.random.default_rng(part)
    places = np.random.default_rng(0).permutation(nodes).astype(np.int32)
    edges = np.empty((2, scale.of(60_000_000) // parts), np.int32)
    for ends in edges:
        places.take((random.random(len(ends)) ** 2 * nodes).astype(np.int32), out=ends)
    return nodes, edges


def proc_bytes(file: str, field: str) -> int:
    lines = Path("/proc", file).read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))
