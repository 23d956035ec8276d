"""What takes a GPU, real or simulated: streams, graphs, CuPy and RMM."""

import gc

import pytest
import torch

import wholestore as ws
from support.process import python, segment_bytes
from support.values import assert_same, random_ids, random_rows

pytestmark = pytest.mark.backends("cuda")


def test_the_barrier_waits_for_the_current_stream(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [comm.size, 64])
    ids, values = torch.tensor([comm.rank]).cuda(), torch.ones(1, 64).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        table.scatter(values, ids)
        comm.barrier()
    assert table[:].eq(1).all()


@pytest.mark.parametrize("memory_type", ["continuous", "chunked"])
@pytest.mark.parametrize("location", ["cpu", "cuda"])
@pytest.mark.ranks(1, 2)
def test_mapped_calls_can_be_captured(comm, memory_type, location):
    table = ws.create_tensor(comm, memory_type, location, torch.float32, [100 * comm.size, 32])
    ids = torch.arange(100).cuda() + 100 * comm.rank
    values = torch.zeros(100, 32).cuda()

    def work():
        table.scatter(values, ids)
        table.scatter_add(values, ids) if comm.size == 1 else table.scatter(2 * values, ids)
        return table[ids.flip(0)]

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = work()
    values.copy_(random_rows(100, 32))
    graph.replay()
    assert_same(rows, 2 * values.flip(0))


def test_a_cache_steps_aside_for_a_graph(comm):
    full, ids = random_rows(100, 16), torch.arange(20).cuda() + 20 * comm.rank
    table = ws.from_tensor(comm, full, cache_policy=ws.CachePolicy(rows=64))
    values = torch.ones(20, 16).cuda()
    for _ in range(2):
        table[ids]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        table[ids]
        table.scatter(values, ids, assume_unique=True)
    assert_same(table[ids], full[ids.cpu()])
    graph.replay()
    assert_same(table[ids], values)
    assert table.stats().cache_hits == 20


@pytest.mark.backends("simulated")  # where no other process changes what the card has free
def test_memory_is_not_released_by_a_finaliser_or_during_a_capture(comm, place):
    def holdings():
        return segment_bytes(), segment_bytes("emulated-gpu"), own_device_bytes()

    def own_device_bytes():
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    gc.collect()
    comm.barrier()
    before = holdings()
    dropped, closed = (
        ws.create_tensor(comm, *place, torch.float32, [2048, 1024]) for _ in range(2)
    )
    held = holdings()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        del dropped
        closed.close()
        torch.ones(1, device=comm.device)
    assert holdings() == held != before
    comm.barrier()
    assert holdings() == before


@pytest.mark.real_gpu("CuPy does not start")
def test_cupy_arrays_pass_without_a_copy(comm):
    import cupy

    full, ids = random_rows(50, 8), random_ids(50, 20, seed=0)
    table = ws.from_tensor(comm, cupy.asarray(full.numpy()), memory_location="cuda")
    out = cupy.empty((20, 8), cupy.float32)
    assert table.gather(cupy.asarray(ids.numpy())[::-1], out=out) is out
    assert_same(torch.from_dlpack(out), full[ids.flip(0)])
    assert cupy.from_dlpack(table.local()).data.ptr == table.local().data_ptr()
    comm.barrier()
    table.scatter(cupy.ones((1, 8), cupy.float32), cupy.asarray([comm.rank]))
    assert table[comm.rank].eq(1).all()


POOL_SCRIPT = """
import cupy, rmm, torch, wholestore as ws
ws.use_rmm_pool()
counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
assert isinstance(counted.get_upstream(), rmm.mr.PoolMemoryResource)
rmm.mr.set_current_device_resource(counted)
with ws.init() as comm:
    table = ws.create_tensor(comm, "distributed", "cuda", torch.uint8, [2**24])
    kept = torch.ones(2**25, dtype=torch.uint8, device="cuda"), cupy.ones(2**26, cupy.uint8)
    assert counted.allocation_counts.current_bytes >= 2**24 + 2**25 + 2**26
    assert not table[[0, 2**24 - 1]].any()
"""


@pytest.mark.ranks(1)
@pytest.mark.real_gpu("RMM does not start")
def test_one_rmm_pool_serves_shards_torch_and_cupy(comm):
    done = python("-c", POOL_SCRIPT)
    assert done.returncode == 0, done.stderr


def test_an_async_gather_can_be_awaited_on_another_stream(comm, place):
    full, ids = random_rows(500, 64), random_ids(500, 300, seed=comm.rank).cuda()
    table = ws.from_tensor(comm, full, **place.options)
    torch.cuda._sleep(100_000_000)
    pending = table.gather_async(ids)
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = pending.wait().cpu()
    assert_same(rows, full[ids.cpu()])


@pytest.mark.real_gpu("CuPy does not start")
def test_cupy_sees_a_gather_that_ran_on_a_side_stream(comm):
    import cupy

    table = ws.from_tensor(comm, torch.ones(50, 8), memory_location="cuda")
    out, ids = cupy.zeros((20, 8), cupy.float32), cupy.arange(20)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        table.gather(ids + 1, out=out)
    assert out.get().all()
