import itertools
import warnings

import numpy as np
import pytest
import torch

import wholestore as ws
from support.values import ALL_DTYPES, assert_same, bits, random_bits, random_ids, random_rows


@pytest.mark.ranks(1, 2, 3)
def test_gather_matches_torch_indexing(comm, place):
    full = random_rows(1000, 24)
    table = ws.from_tensor(comm, full, **place.options)
    for count in (1, 37, 3000):
        ids = random_ids(1000, count + 11 * comm.rank, seed=count + comm.rank)
        rows = table.gather(ids)
        assert rows.device == comm.device
        assert_same(rows, full[ids])


def test_every_dtype_keeps_its_bits(comm, place):
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
    ids = torch.tensor([9, 0, 4, 9, 5])
    for dtype in ALL_DTYPES:
        full = random_bits((10, 3), dtype)
        table = ws.create_tensor(comm, *place, dtype, [10, 3])
        own = torch.arange(comm.rank, 10, comm.size)
        table.scatter(bits(full)[own].view(dtype)[..., 0], own)
        comm.barrier()
        for rows in (table[ids], ws.from_tensor(comm, full, **place.options)[ids]):
            assert rows.dtype == dtype
            assert bits(rows).equal(bits(full)[ids]), dtype


def test_values_that_a_cast_would_lose_survive(comm, place):
    for full in (torch.tensor([2**53 + 1, -(2**63)]), torch.tensor([float("nan"), -0.0])):
        assert_same(ws.from_tensor(comm, full, **place.options)[[0, 1]], full)


def test_rows_keep_their_shape(comm, place):
    for shape in [(10,), (10, 1), (10, 2, 3), (10, 0), (10, 2, 0, 3)]:
        full = random_rows(*shape)
        assert_same(ws.from_tensor(comm, full, **place.options)[[9, 0]], full[[9, 0]])


def test_rows_of_every_width_and_alignment(comm, place):
    for width in (1, 2, 3, 6, 12, 17, 24, 33, 48, 100, 129, 400, 1025, 20_001):
        full = random_bits((50, width), torch.uint8)
        table = ws.from_tensor(comm, full, **place.options)
        ids = random_ids(50, 2 + 8000 // width, seed=comm.rank)
        assert_same(table[ids], full[ids])
        memory = torch.zeros(len(ids) * width + 2, dtype=torch.uint8, device=comm.device)
        table.gather(ids, out=memory[1:-1].view(-1, width))
        assert_same(memory[1:-1].view(-1, width), full[ids])
        assert memory[[0, -1]].tolist() == [0, 0]


@pytest.mark.backends("cpu", "cuda")
def test_large_results_on_several_threads(comm, place):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    for width, dtype in [(4, None), (100, None), (301, None), (75, torch.float16)]:
        full = random_rows(5000, width)
        ids = random_ids(5000, 3_000_001 // width, seed=comm.rank)
        ids[::97] = -1
        expected = torch.where(ids[:, None] < 0, 0, full[ids]).to(dtype or full.dtype)
        table = ws.from_tensor(comm, full, **place.options)
        assert_same(table.gather(ids, dtype=dtype, skip_negative=True), expected)
    torch.set_num_threads(threads)


def test_casts_match_torch(comm, place):
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    pairs = [(source, target) for source in floats for target in floats]
    pairs += [(torch.int64, torch.int16), (torch.int8, torch.float32), (torch.float32, torch.bool)]
    pairs += [(torch.float8_e4m3fn, torch.float32), (torch.float32, torch.complex64)]
    ids = random_ids(20, 30, seed=comm.rank)
    for source, target in pairs:
        for width in (3, 6, 20):
            full = (30 * random_rows(20, width)).clamp(-100, 100).to(source)
            table = ws.from_tensor(comm, full, **place.options)
            assert_same(table.gather(ids, dtype=target), full.to(target)[ids])


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_results_that_are_large_enough_to_be_streamed(comm, dtype):
    cached = {"memory_type": "distributed", "cache_policy": ws.CachePolicy(rows=16)}
    for width, options in itertools.product((64, 67), ({}, cached)):
        full, ids = random_rows(50, width).to(dtype), random_ids(51, 20_000, comm.rank) - 1
        table = ws.from_tensor(comm, full, **options)
        expected = full[ids].float().masked_fill_(ids[:, None] < 0, 0)
        for _ in range(2):
            assert_same(table.gather(ids, dtype=torch.float32, skip_negative=True), expected)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_streamed_rows_of_any_alignment(comm):
    for width in 20, 24, 28, 36, 200, 202, 204, 1205:
        full = torch.randint(256, (50, width), dtype=torch.uint8)
        ids = random_ids(51, 2**22 // width + 3, width) - 1
        expected = full[ids].masked_fill_(ids[:, None] < 0, 0)
        assert_same(ws.from_tensor(comm, full).gather(ids, skip_negative=True), expected)


def test_ids_of_any_kind(comm, place):
    full = random_rows(12, 2)
    table = ws.from_tensor(comm, full, **place.options)
    ids = torch.tensor([[3, 11, 0], [7, 7, 1]])
    read_only = ids.numpy().copy()
    read_only.flags.writeable = False
    for given in (ids.int(), ids.to(comm.device), ids.tolist(), ids.numpy(), read_only):
        assert_same(table[given], full[ids])
    assert_same(table[ids.T], full[ids.T])
    assert_same(table[ids[0, :1].expand(4)], full[[3] * 4])
    assert_same(table[ids.numpy()[:, ::-1]], full[ids.flip(1)])
    assert_same(table[ids.numpy().astype(">i4")], full[ids])
    for single in (5, np.int64(5), torch.tensor(5)):
        assert_same(table[single], full[5])
    for rows in (slice(2, 9, 3), slice(-3, None), slice(5, 5), slice(None)):
        assert_same(table[rows], full[rows])
    assert_same(table.gather(range(4)), full[:4])


@pytest.mark.ranks(2, 3)
def test_uneven_and_empty_batches(comm, place):
    full = random_rows(10, 4)
    table = ws.from_tensor(comm, full, **place.options)
    for batches in ([[], [0, 9], [3]], [[], [], []], [[9] * 500, [], [0]], [[1], [2], [3] * 70]):
        ids = batches[comm.rank]
        assert_same(table[ids], full[ids])


def test_negative_ids_give_zeros_on_request(comm, place):
    full = random_rows(10, 4)
    table = ws.from_tensor(comm, full, **place.options)
    rows = table.gather([9, -1, 0, -(2**63)], skip_negative=True)
    assert_same(rows, torch.stack([full[9], torch.zeros(4), full[0], torch.zeros(4)]))
    assert_same(table.gather([-1], skip_negative=True), torch.zeros(1, 4))
    comm.barrier()


def test_out_is_filled_and_returned(comm, place):
    full = random_rows(10, 4)
    table = ws.from_tensor(comm, full, **place.options)
    out = torch.empty(2, 4, dtype=torch.float16, device=comm.device)
    assert table.gather([9, 0], out=out) is out
    assert_same(out, full[[9, 0]].half())
    if comm.device.type == "cpu":
        array = np.empty((2, 4), np.float32)
        assert table.gather([9, 0], out=array) is array
        assert_same(torch.from_numpy(array), full[[9, 0]])


def test_out_may_be_the_ids(comm, place):
    full = torch.randperm(5000)
    ids = random_ids(5000, 5000, seed=1)
    table = ws.from_tensor(comm, full, **place.options)
    memory = torch.cat([ids, ids]).to(comm.device)
    assert_same(table.gather(memory[:5000], out=memory[100:5100]), full[ids])


def test_async_gathers_overlap_other_calls(comm, place):
    full = random_rows(300, 16)
    table = ws.from_tensor(comm, full, **place.options)
    ids = torch.empty(200, dtype=torch.int64)
    pending = []
    for step in range(5):
        pending.append(table.gather_async(ids.copy_(random_ids(300, 200, step + comm.rank))))
    comm.barrier()
    table[slice(*table.row_range)] = 0
    table.close()
    for step in (3, 0, 4, 1, 2, 3):
        assert_same(pending[step].wait(), full[random_ids(300, 200, step + comm.rank)])


@pytest.mark.ranks(2)
def test_rows_past_two_to_the_31_elements(comm, place):
    rows = 2**21 + 5000
    table = ws.create_tensor(comm, *place, torch.uint8, [rows, 1024], partition=[3, rows - 3])
    ids = torch.tensor([rows - 1, 2**21 + 7, 2**21, 2**21 - 1, 7], dtype=torch.int32)
    values = random_bits((5, 1024), torch.uint8)
    table.scatter(values[: 5 * (comm.rank == 0)], ids[: 5 * (comm.rank == 0)])
    comm.barrier()
    assert_same(table[ids], values)
    assert not table[[4999, 0]].any()
    if comm.rank == 1:
        assert_same(table.local()[-1], values[0])
