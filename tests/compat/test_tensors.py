import time

import numpy as np
import pytest
import torch

import wholestore as ws
from support.ranks import gathered, on_gpu
from support.wholegraph import numbered, rows_of, tensor_of
from wholestore.compat import wholegraph as wgth
from wholestore.table.front.whole_tensor import table_of


@pytest.mark.ranks(3)
def test_scatter_and_gather_skip_negative_ids(comm, place):
    full = numbered(10, 3)
    tensor = tensor_of(torch.zeros(10, 3), place)
    assert (tensor.shape, tensor.dim(), tensor.dtype) == ((10, 3), 2, torch.float32)
    assert type(tensor.shape) is tuple
    ids = torch.tensor([[0, -1, 4], [7, 8, -5], []][comm.rank], dtype=torch.int32)
    tensor.scatter(full[ids.long()].half(), ids)
    tensor.get_comm().barrier()
    found = tensor.gather(torch.tensor([8, -1, 9, 5, 4]), force_dtype=torch.float64)
    assert (found.dtype, found.device) == (torch.float64, comm.device)
    assert found.tolist() == [[24, 25, 26], [0, 0, 0], [0, 0, 0], [0, 0, 0], [12, 13, 14]]


@pytest.mark.ranks(2)
def test_cugraph_pyg_reads_what_a_slower_rank_puts(comm, place):
    library = {"__name__": "cugraph_pyg.tensor.dist_tensor"}
    put = eval("lambda tensor, rows, ids: tensor.scatter(rows, ids)", library)
    tensor, own = tensor_of(torch.zeros(4, 3), place), torch.arange(2) + 2 * comm.rank
    for full in (numbered(4, 3), numbered(4, 3) + 1):
        time.sleep(0.05 * comm.rank)
        put(tensor, full[own], own)
        time.sleep(0.05 * comm.rank)
        assert tensor.gather(torch.arange(4)).cpu().equal(full)


@pytest.mark.ranks(4)
def test_partitions(comm):
    for partition, counts in (
        (None, [2, 2, 1, 0]),
        ([1, 1, 2, 1], [1, 1, 2, 1]),
        (np.array([2, 1, 1, 1], np.uintp), [2, 1, 1, 1]),
    ):
        local, first = tensor_of(torch.arange(5), partition=partition).get_local_tensor()
        assert (len(local), first) == (counts[comm.rank], sum(counts[: comm.rank]))
    for partition in ([3, 2, 0, 0], [2, 2, 2, 2], [4, 1]):
        with pytest.raises(ValueError, match="partition"):
            tensor_of(torch.arange(5), partition=partition)


@pytest.mark.ranks(2)
def test_strides_and_sub_tensors(comm, place):
    full = numbered(9, 5)
    tensor = tensor_of(full, place, strides=[8, 1])
    assert tensor.stride() == tensor.get_local_tensor()[0].stride() == (8, 1)
    assert torch.equal(rows_of(tensor), full)
    view = tensor.get_sub_tensor([2, 1], [-1, -1]).get_sub_tensor([1, -1], [5, 2])
    assert (view.shape, view.stride(), view.storage_offset()) == ((4, 2), (8, 1), 25)
    assert view.gather(torch.tensor([3, -1])).tolist() == [[31, 32], [0, 0]]
    local, first = view.get_local_tensor()
    assert (first, local.tolist()) == (2 * comm.rank, full[3:7, 1:3].split(2)[comm.rank].tolist())
    comm.barrier()

    view.scatter(torch.full((1, 2), -1.0), torch.tensor([3 - 3 * comm.rank]))
    wgth.destroy_wholememory_tensor(view)
    comm.barrier()
    full[[3, 6], 1:3] = -1
    assert torch.equal(rows_of(tensor), full)
    for starts, ends in (([2, 0], [2, 5]), ([0, 0], [10, 5]), ([0, 0], [9, 6]), ([0], [9])):
        with pytest.raises(ValueError, match="get_sub_tensor"):
            tensor.get_sub_tensor(starts, ends)


@pytest.mark.ranks(3)
def test_ranks_write_different_columns_of_the_same_rows(comm, place):
    expected = numbered(2000, 6)
    tensor, ids = tensor_of(expected, place), torch.arange(2000).flip(0)
    starts = [0, 2, 4] if place.mapped else [0, 2, 1]  # a collective call writes in rank order
    view = tensor.get_sub_tensor([0, starts[comm.rank]], [-1, starts[comm.rank] + 2])
    for step in range(8):
        values = [numbered(2000, 2) * (rank - 3) - step for rank in range(3)]
        own = values[comm.rank]
        view.scatter(torch.cat([own + 1, own]).double(), ids.repeat(2))  # the last one wins
        view.scatter(own[:0], ids[:0])
        comm.barrier()
        for start, its in zip(starts, values, strict=True):
            expected[ids, start : start + 2] = its
        assert torch.equal(rows_of(tensor), expected)
        comm.barrier()
    with pytest.raises(IndexError, match="id 2000"):
        view.scatter(torch.ones(1, 2), torch.tensor([2000]))


@pytest.mark.ranks(2)
def test_a_write_of_some_columns_waits_for_another_ranks_claim(comm, place):
    if not place.mapped:
        pytest.skip("its owners write")
    tensor = tensor_of(torch.zeros(4, 3), place)

    def hold():
        comm.barrier()
        time.sleep(0.1)
        assert not tensor.table[:].any()

    if comm.rank == 0:
        table_of(tensor.table, "table").shards.locks.table_lock.turns(0, 1).with_rows(hold)
    else:
        comm.barrier()
        tensor.get_sub_tensor([0, 1], [-1, 3]).scatter(torch.ones(4, 2), torch.arange(4))
    comm.barrier()
    assert rows_of(tensor).tolist() == [[0, 1, 1]] * 4


@pytest.mark.ranks(2)
def test_a_cache_shows_the_columns_that_its_rank_wrote(comm, place):
    tensor, own = tensor_of(torch.zeros(4, 3), place), torch.tensor([3 - comm.rank])
    tensor.table.set_cache_policy(ws.CachePolicy(ratio=1.0))
    for value in (1.0, 2.0, 3.0):
        tensor.get_sub_tensor([0, 1], [-1, 2]).scatter(torch.tensor([[value]]), own)
        assert tensor.gather(own.repeat(3)).tolist() == [[0, value, 0]] * 3


@pytest.mark.ranks(1, 3)
def test_views(comm, place):
    full = numbered(2, 3)
    tensor = tensor_of(full, place)
    if place.memory_type == "continuous" or place == ("chunked", "cpu"):
        assert torch.equal(tensor.get_global_tensor().cpu(), full)
    else:
        with pytest.raises(ValueError, match="one address range"):
            tensor.get_global_tensor()
    if place.mapped:
        chunks = [chunk.tolist() for chunk in tensor.get_all_chunked_tensor()]
        assert chunks == gathered(comm, tensor.get_local_tensor()[0].tolist())
    if place.memory_location == "cuda":
        with pytest.raises(ValueError, match="host view"):
            tensor.get_local_tensor(host_view=True)
    else:
        assert tensor.get_local_tensor(host_view=True)[0].is_cpu
    assert tensor.get_local_tensor()[0].device == comm.device


@pytest.mark.ranks(2)
def test_a_bad_argument_on_one_rank_raises_on_all(comm):
    tensor, ids = tensor_of(numbered(4, 2)), torch.tensor([1])
    for bad, error, text in (
        (lambda: tensor.scatter(torch.ones(1, 3), ids), AssertionError, r"shape \(1, 2\)"),
        (lambda: tensor.scatter(torch.ones(1, 2).int(), ids), RuntimeError, "cannot become"),
        (lambda: tensor.gather(ids, force_dtype=torch.int32), RuntimeError, "cannot become"),
        (lambda: tensor.gather(ids[None]), AssertionError, "one dimension"),
    ):
        with pytest.raises(error if comm.rank == 1 else ws.WholeStoreError, match=text):
            bad() if comm.rank == 1 else tensor.gather(ids)
    assert tensor.gather(ids).tolist() == [[2, 3]]


@pytest.mark.ranks(1)
def test_what_can_be_created(comm):
    world = wgth.get_global_communicator()
    sizes = (torch.tensor(4, device=comm.device), np.int64(2))
    tensor = wgth.create_wholememory_tensor(world, "chunked", "cpu", sizes, torch.int8, None)
    assert tensor.shape == (4, 2)
    wgth.destroy_wholememory_tensor(tensor)
    with pytest.raises(ws.ClosedError):
        tensor.gather(torch.tensor([0]))
    for dtype in (torch.bool, torch.uint8, torch.float8_e4m3fn):
        with pytest.raises(ValueError, match="takes the dtypes"):
            wgth.create_wholememory_tensor(world, "chunked", "cpu", [4], dtype, None)
    with pytest.raises(AssertionError, match="strides"):
        wgth.create_wholememory_tensor(world, "chunked", "cpu", [4, 3], torch.int8, [2, 1])
    assert world.support_type_location("continuous", "cpu")
    assert world.support_type_location("distributed", "cuda") == on_gpu(comm)
    if not on_gpu(comm):
        with pytest.raises(ValueError, match=r"needs a GPU.*memory_location='cpu'"):
            wgth.create_embedding(world, "chunked", "cuda", torch.float32, [4, 2])


@pytest.mark.ranks(2)
def test_the_functors(comm):
    tensor, ids = tensor_of(torch.zeros(4)), torch.tensor([comm.rank])
    wgth.wholememory_ops.wholememory_scatter_functor(ids + 5.0, ids, tensor.wmb_tensor)
    rows = wgth.wholememory_ops.wholememory_gather_forward_functor(
        tensor.wmb_tensor, torch.arange(3), True, torch.float16
    )
    assert (rows.tolist(), rows.dtype, rows.requires_grad) == ([5, 6, 0], torch.float16, True)


@pytest.mark.ranks(1)
def test_the_scatter_functor_takes_a_column_for_a_vector(comm):
    tensor = tensor_of(torch.zeros(3))
    scatter = wgth.wholememory_ops.wholememory_scatter_functor
    scatter(torch.ones(2, 1), torch.tensor([0, 2]), tensor.wmb_tensor)
    assert rows_of(tensor).tolist() == [1, 0, 1]
