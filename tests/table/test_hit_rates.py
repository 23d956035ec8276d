import pytest
import torch

from benchmarks.table.hit_rates import (
    best_fixed_rate,
    cached_table,
    hit_rate,
    sampling_trace,
    zipf_trace,
)
from support.values import shared_file

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("ratio", [0.05, 0.2])]


def test_on_zipf_ids_and_after_the_hot_set_moves(comm, ratio):
    rows, batches = zipf_trace(10_000, 1000, 160)
    table = cached_table(comm, rows, ratio)
    for trace in (batches, [rows - 1 - ids for ids in batches]):
        rate = hit_rate(comm, table, trace)
        assert comm.rank > 0 or rate > best_fixed_rate((rows, trace), ratio) - 0.05


@pytest.fixture
def path():
    return shared_file("git_edges.csv")


@pytest.mark.backends("cpu")
def test_on_a_real_sampling_trace(comm, ratio, path):
    torch.manual_seed(0)
    trace = sampling_trace(comm, path)
    rate = hit_rate(comm, cached_table(comm, trace[0], ratio), trace[1])
    assert comm.rank > 0 or rate > best_fixed_rate(trace, ratio) - 0.05
