import pytest
import torch

import wholestore as ws
from support.ranks import on_gpu
from support.values import assert_same, everything, random_bits, random_ids, random_rows


def one_rank_at_a_time(comm, table, write, ids, values):
    """Ranks that write the same rows of a mapped table need barriers between them."""
    if table.collective:
        write(values, ids)
    for rank in range(comm.size):
        if rank == comm.rank and not table.collective:
            write(values, ids)
        comm.barrier()


@pytest.mark.ranks(1, 2, 3)
def test_the_last_duplicate_wins_and_no_row_is_torn(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [400, 33])
    batches = [
        (random_ids(400, 700, rank), random_rows(700, 33, seed=rank)) for rank in range(comm.size)
    ]
    expected = torch.zeros(400, 33)
    for ids, values in batches:
        for row, value in zip(ids, values, strict=True):
            expected[row] = value
    one_rank_at_a_time(comm, table, table.scatter, *batches[comm.rank])
    assert_same(everything(table), expected)


def test_rows_of_every_width(comm, place):
    for width in (1, 2, 7, 12, 24, 48, 130, 20_001):
        full = random_bits((40, width), torch.uint8)
        table = ws.create_tensor(comm, *place, torch.uint8, full.shape)
        ids = torch.randperm(40).chunk(comm.size)[comm.rank]
        table.scatter(full[ids], ids, assume_unique=True)
        comm.barrier()
        assert_same(everything(table), full)


def test_values_are_cast_to_the_table(comm, place):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16)
    ids = torch.arange(comm.rank, 12, comm.size)
    for source in dtypes:
        for target in dtypes:
            full = (50 * random_rows(12, 6)).to(source)
            table = ws.create_tensor(comm, *place, target, full.shape)
            table.scatter(full[ids], ids)
            comm.barrier()
            assert_same(everything(table), full.to(target))


@pytest.mark.ranks(2)
def test_ranks_may_pass_different_dtypes_or_nothing(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [4, 2])
    if comm.rank == 0:
        table.scatter(torch.ones(2, 2, dtype=torch.float16), [3, 0])
    else:
        table.scatter([], [])
    comm.barrier()
    assert everything(table)[:, 0].tolist() == [1, 0, 0, 1]


def test_assignment_takes_what_torch_takes(comm, place):
    table = ws.create_tensor(comm, *place, torch.int64, [8, 3])
    expected = torch.zeros(8, 3, dtype=torch.int64)
    for ids, values in [
        ([7, 0], 2**53 + 1),
        (slice(2, 4), torch.tensor([1, 2, 3])),
        (5, torch.tensor([4, 5, 6])),
        (torch.tensor([[1], [6]]), torch.arange(6).view(3, 2).T[:, None]),
    ]:
        table[ids] = expected[ids] = values
    comm.barrier()
    assert_same(everything(table), expected)


@pytest.mark.ranks(1)
def test_values_may_be_a_view_of_the_table(comm, place):
    full = random_rows(3000, 4)
    table = ws.from_tensor(comm, full, **place.options)
    table.scatter(table.local(), torch.arange(2999, -1, -1))
    assert_same(everything(table), full.flip(0))


@pytest.mark.ranks(1, 3)
def test_scatter_add_matches_index_add(comm, place):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    for dtype in (*dtypes, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64):
        for width in (3, 16):
            # Small whole numbers, whose sum does not depend on its order.
            ids = [random_ids(30, 50, rank) for rank in range(comm.size)]
            values = (random_ids(7, 50 * width, 0).view(50, width) - 3).to(dtype)
            expected = torch.zeros(30, width, dtype=dtype)
            for batch in ids:
                expected.index_add_(0, batch, values)
            table = ws.create_tensor(comm, *place, dtype, expected.shape)
            table.scatter_add(values, ids[comm.rank], collective=on_gpu(comm))
            comm.barrier()
            assert everything(table).equal(expected), dtype


@pytest.mark.ranks(3)
def test_owners_add_in_rank_order(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [6])
    # In float32 these give 1 in rank order, and 0 in any order that does not end with the 1.
    table.scatter_add(torch.full((6,), [1e8, -1e8, 1.0][comm.rank]), range(6), collective=True)
    comm.barrier()
    assert everything(table).tolist() == [1.0] * 6


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_threads_do_not_change_the_result(comm):
    ids, values = random_ids(5000, 60_000, seed=0), random_rows(60_000, 16)
    last = torch.zeros(5000, dtype=torch.int64).scatter_reduce(0, ids, torch.arange(60_000), "amax")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    sums = torch.zeros(5000, 16).index_add_(0, ids, values)
    for threads in (1, 4):
        torch.set_num_threads(threads)
        table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [5000, 16])
        table.scatter_add(values, ids)
        assert_same(table.local(), sums)
        table.scatter(values, ids)
        assert_same(table[ids], values[last[ids]])
    torch.set_num_threads(before)
