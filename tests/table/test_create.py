import pytest
import torch

import wholestore as ws
from support.ranks import gathered, on_gpu
from support.values import assert_same, everything, random_bits, random_rows


@pytest.mark.ranks(1, 3, 4)
def test_default_partition_and_empty_shards(comm, place):
    for rows in (0, 2, 5, 7):
        full = random_rows(rows, 3)
        table = ws.from_tensor(comm, full, **place.options)
        share = -(-rows // comm.size)
        first, end = min(comm.rank * share, rows), min((comm.rank + 1) * share, rows)
        assert table.row_range == (first, end)
        assert_same(table.local(), full[first:end])
        assert_same(everything(table), full)


@pytest.mark.ranks(3)
def test_custom_partitions(comm, place):
    full = random_rows(20, 5)
    for counts in ([0, 20, 0], [1, 0, 19], [7, 7, 6], [3, 3, 14], [12, 8, 0], [0, 0, 20]):
        table = ws.from_tensor(comm, full, partition=torch.tensor(counts), **place.options)
        assert_same(table.local(), full.split(counts)[comm.rank])
        assert_same(everything(table), full)


@pytest.mark.ranks(3)
def test_from_local_keeps_each_ranks_rows(comm, place):
    full = random_rows(9, 2, 2)
    table = ws.from_local(
        comm, full.split([4, 0, 5])[comm.rank], dtype=torch.float16, **place.options
    )
    assert table.shape == (9, 2, 2)
    assert table.row_range == [(0, 4), (4, 4), (4, 9)][comm.rank]
    assert_same(everything(table), full.half())


def test_a_fresh_table_reads_as_zeros(comm, place):
    table = ws.create_tensor(comm, *place, torch.int64, (torch.tensor(700), 1000))
    assert table.shape == (700, 1000)
    assert (table.memory_type, table.memory_location) == place
    assert table.collective == (not place.mapped)
    assert not everything(table).any()


@pytest.mark.ranks(2, 3)
def test_rows_that_straddle_segments(comm, place):
    full = random_bits((7, 900_001), torch.uint8)
    assert_same(everything(ws.from_tensor(comm, full, **place.options)), full)


def test_local_and_view_are_the_table_itself(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [10, 2])
    local = table.local()
    assert local.device == (comm.device if place.memory_location == "cuda" else torch.device("cpu"))
    assert local.untyped_storage().nbytes() == local.nbytes
    local.copy_(torch.arange(*table.row_range)[:, None])
    comm.barrier()
    expected = torch.arange(10.0)[:, None].expand(10, 2)
    assert_same(everything(table), expected)
    if place.memory_type == "continuous":
        assert_same(table.view(), expected)
        assert table.view()[table.row_range[0]].data_ptr() == local.data_ptr()
    else:
        with pytest.raises(ValueError, match="memory_type='continuous'"):
            table.view()


def test_auto_maps_where_it_can(comm):
    for location in ("cpu", "cuda") if on_gpu(comm) else ("cpu",):
        table = ws.create_tensor(comm, "auto", location, torch.float32, [4])
        assert (table.memory_type, table.collective) == ("chunked", False)


def test_random_rows_are_normal_with_variance_one_over_d(comm, place):
    embedding = ws.create_embedding(comm, *place, torch.float32, [500, 64], seed=1, padding_idx=-1)
    rows = embedding(torch.arange(500)).cpu()
    assert_same(embedding.gather([3, 499]), rows[[3, 499]])
    assert not rows[499].any()
    values = (8 * rows[:499]).flatten().sort().values.double()
    distance = (torch.special.ndtr(values) - torch.linspace(0, 1, len(values))).abs().max()
    assert distance < 1.95 / len(values) ** 0.5  # Kolmogorov's bound at p = 0.001
    for correlations in (rows[:499].T.corrcoef(), rows[:64].corrcoef()):
        assert correlations.fill_diagonal_(0).abs().max() < 0.55


def test_random_rows_of_other_dtypes(comm, place):
    def rows(dtype, **options):
        return everything(
            ws.create_embedding(comm, *place, dtype, [40, 6], seed=5, **options).weight
        )

    floats = rows(torch.float32)
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2):
        assert_same(rows(dtype), floats.to(dtype))
    assert 0.8 < 6 * rows(torch.complex64).abs().square().mean() < 1.2
    assert not rows(torch.int32).any()
    assert not rows(torch.float32, random_init=False).any()


def test_without_a_seed_rank_zero_draws_one(comm):
    def rows():
        return everything(ws.create_embedding(comm, "auto", "cpu", torch.float32, [8, 4]).weight)

    torch.manual_seed(comm.rank)
    first, second = rows(), rows()
    torch.manual_seed(7 * comm.rank)
    assert_same(rows(), first)
    assert not first.equal(second)
    assert all(first.equal(other) for other in gathered(comm, first))


def test_an_embedding_wraps_a_table_without_a_copy(comm, place):
    table = ws.from_tensor(comm, random_rows(6, 2), **place.options)
    model = torch.nn.Sequential(ws.Embedding(table), torch.nn.Linear(2, 1)).to(torch.float64)
    assert model[0].table is table
    assert_same(model[0]([5, 0]), random_rows(6, 2)[[5, 0]].double())
    assert table.dtype == torch.float32
    assert not list(model.buffers())
