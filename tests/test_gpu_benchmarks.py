"""The benchmarks for a GPU still run. Their times in the emulator mean nothing, and are dropped."""

from dataclasses import replace

import pytest

from benchmarks import gpu_gather, gpu_sampling, gpu_trainer, gpu_training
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


def test_the_trainers_benchmark_runs_in_every_placement(pool, tmp_path):
    def alone(comm):
        settings = replace(gpu_trainer.write(comm, Tiny(True), tmp_path), fanouts=[3, 2])
        host = gpu_trainer.train(comm, settings)
        assert len(list(gpu_trainer.compare_placements(comm, settings, host))) == 2
        return gpu_trainer.shared_by_two(settings)

    (settings,) = pool.run(alone, "emulated", 1)
    mixed, _ = pool.run(gpu_trainer.train, "mixed", 2, settings=settings)
    assert (mixed.ranks, mixed.gpu_ranks) == (2, 1)
