"""Training on GPUs, real or simulated, learns what training on the CPU learns."""

import pytest

from support.ranks import Place, why_unavailable
from support.values import shared_file
from wholestore.apps.training.settings import Settings

pytestmark = pytest.mark.skipif(bool(why_unavailable("cuda")), reason="there is no GPU")


def train_on_cora(comm, place, data):
    from wholestore.apps.training.trainer import GnnTrainer

    return GnnTrainer(comm, Settings(data, "sage", *place, [25, 10], 256, 10, 0)).run()


@pytest.fixture(scope="module")
def accuracy_on_the_cpu(pool):
    options = {"place": Place("chunked", "cpu"), "data": shared_file("cora.npz")}
    return pool.run(train_on_cora, "cpu", 2, **options)[0].test_accuracy


@pytest.mark.parametrize("memory_type", ["continuous", "chunked", "hierarchy", "distributed"])
def test_cora_comes_within_two_points_of_the_cpu(pool, accuracy_on_the_cpu, memory_type):
    options = {"place": Place(memory_type, "cuda"), "data": shared_file("cora.npz")}
    report, _ = pool.run(train_on_cora, "cuda", 2, **options)
    print(f"{report.test_accuracy:.1%}, and {accuracy_on_the_cpu:.1%} on the CPU")
    assert (report.gpu_ranks, report.memory_type) == (2, memory_type)
    assert report.test_accuracy == pytest.approx(accuracy_on_the_cpu, abs=0.02)
