"""Seeded property tests, in this process."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import wholestore as ws
from support.values import assert_same, random_bits
from wholestore.loading.epochs import Schedule
from wholestore.memory.partition import Partition
from wholestore.memory.storage import plan_layout

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(0, 3000), st.integers(1, 700), st.integers(1, 9), st.integers(0, 2**64 - 1))
def test_a_schedule_deals_each_seed_once_and_evenly(count, batch, ranks, seed):
    schedule, dealt = Schedule(count, batch, True, seed, False), []
    for start in schedule.starts():
        shares = [
            schedule.inputs(3, schedule.share(start, r, ranks)).tolist() for r in range(ranks)
        ]
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        dealt += [position for share in shares for position in share]
    assert sorted(dealt) == list(range(count))


def test_every_order_of_a_few_seeds_is_equally_likely():
    schedule = Schedule(4, 4, True, 0, False)
    orders = Counter(tuple(schedule.inputs(epoch, range(4)).tolist()) for epoch in range(6000))
    assert len(orders) == 24
    assert chisquare(list(orders.values())).pvalue > 1e-3


@quick
@given(
    st.lists(st.integers(0, 10**6), min_size=1, max_size=9),
    st.integers(0, 5000),
    st.sampled_from([None, 2**21]),
)
def test_continuous_segments_tile_their_region(counts, row_bytes, granule):
    layout = plan_layout("continuous", Partition.from_counts(counts), row_bytes, granule)
    end = 0
    for segment in layout.segments:
        assert segment.offset == end
        assert segment.size == 0 or segment.offset % 2**21 == 0
        end += segment.size
    assert layout.region_sizes == [end]
    assert 0 <= end - sum(counts) * row_bytes < 2**21


@pytest.fixture(scope="module")
def lone():
    with ws.init(device="cpu") as comm:
        yield comm


@quick
@given(
    st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]),
    st.lists(st.integers(0, 9), max_size=2),
    st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 19), max_size=30)), max_size=5),
)
def test_writes_match_a_plain_tensor(lone, dtype, row_shape, writes):
    expected = torch.zeros(20, *row_shape, dtype=dtype)
    table = ws.create_tensor(lone, "chunked", "cpu", dtype, expected.shape)
    for seed, (adds, ids) in enumerate(writes):
        values = random_bits((len(ids), *row_shape), dtype, seed)
        (table.scatter_add if adds else table.scatter)(values, ids)
        for row, value in zip(ids, values, strict=True):
            expected[row] = value + expected[row] * adds
        assert_same(table[ids], expected[ids])
    assert_same(table.local(), expected)
