"""The benchmarks for a GPU still run. Their times in the emulator mean nothing, and are dropped."""

import pytest

from benchmarks import gpu_gather, gpu_sampling, gpu_training
from benchmarks.measure import Scale


class Tiny(Scale):
    def of(self, size):
        return size // 5000


@pytest.mark.ranks(1)
@pytest.mark.backends("emulated")
def test_the_gpu_benchmarks_run_and_agree_with_torch(comm):
    results = [
        *gpu_gather.compare(comm, Tiny(True), "cuda", 400),
        *gpu_gather.compare(comm, Tiny(True), "cpu", 128),
    ]
    assert len([*results, *gpu_training.compare(comm, Tiny(True))]) == 5
    assert len(list(gpu_sampling.measure(comm, Tiny(True)))) == 3
