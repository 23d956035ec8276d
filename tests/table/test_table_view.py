"""The view that users' own kernels take, through the example's kernel."""

import ctypes
import gc
import runpy
from pathlib import Path

import pytest
import torch

import wholestore as ws

EXAMPLE = Path(__file__).parents[2] / "examples/own_kernel"


@pytest.mark.real_gpu("what nvcc compiles does not run")
def test_a_kernel_reads_every_row_of_a_mapped_table(comm):
    example = runpy.run_path(str(EXAMPLE / "run.py"))
    library = example["build"](comm.device.type == "cuda")
    full = torch.arange(1001 * 3.0).view(-1, 3)
    bags = torch.stack([torch.arange(1001), torch.arange(1001).flip(0) // 2, -torch.ones(1001)], 1)
    bags = bags.long()
    for memory_type in ("continuous", "chunked"):
        for partition in (None, [1] * (comm.size - 1) + [1002 - comm.size]):
            table = ws.from_tensor(comm, full, memory_type=memory_type, partition=partition)
            sums = example["bag_sum"](library, table, bags.to(comm.device))
            assert sums.cpu().equal(full[bags[:, :2]].sum(1))

    view = ws.TableView(table)
    table.close()
    del table
    gc.collect()
    comm.barrier()
    copy, ids = ctypes.create_string_buffer(bytes(view)), torch.arange(1001, device=comm.device)
    assert library.bag_sum(copy, ids.data_ptr(), 1, sums.data_ptr(), sums.numel(), None) == 0
    assert sums.cpu().equal(full)


@pytest.mark.ranks(1, 2)
def test_only_an_open_mapped_table_has_a_view(comm):
    with pytest.raises(ws.InvalidValueError, match=r"TableView: .* distributed table"):
        ws.TableView(ws.from_tensor(comm, torch.ones(4), memory_type="distributed"))
    with pytest.raises(ws.InvalidTypeError, match="must be a WholeTensor, not Tensor"):
        ws.TableView(torch.ones(4))
    table = ws.from_tensor(comm, torch.ones(4), memory_type="chunked")
    table.close()
    with pytest.raises(ws.ClosedError):
        ws.TableView(table)


@pytest.mark.ranks(1)
@pytest.mark.backends("emulated")  # whose GPU pointers the host can follow
def test_a_cache_sees_a_write_through_the_view_after_a_barrier(comm):
    policy, ids = ws.CachePolicy(rows=16), torch.tensor([0])
    table = ws.from_tensor(comm, torch.zeros(64, 1), memory_type="continuous", cache_policy=policy)
    view = ws.TableView(table)
    base = ctypes.c_void_p.from_address(view.address + 24).value
    for value in (1, 2, 3):
        ctypes.c_float.from_address(base).value = value
        comm.barrier()
        assert [table[ids].item() for _ in range(4)] == [value] * 4
    assert table.stats().cache_hits > 0
