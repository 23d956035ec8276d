import gc
import os
import threading

import pytest
import torch

import wholestore as ws
from support.process import kilobytes, segment_bytes, table_descriptors
from support.ranks import gathered, on_gpu
from support.values import assert_same, random_ids, random_rows


def mapped_bytes():
    return segment_bytes() + segment_bytes("emulated-gpu")


def test_a_view_outlives_close_and_finalize(comm, place):
    full = random_rows(100, 8)
    table = ws.from_tensor(comm, full, **place.options)
    expected = full[slice(*table.row_range)]
    alias, rows = table.local()[1:].detach(), table[[5]]
    comm.barrier()
    table.close()
    table.close()
    ws.finalize()
    gc.collect()
    assert_same(alias, expected[1:])
    assert_same(rows, full[[5]])


def test_closed_objects_raise(comm, place):
    closed, open_until_finalize = (
        ws.create_tensor(comm, *place, torch.int8, [4]) for _ in range(2)
    )
    closed.close()
    for call in (closed.local, lambda: closed[[0]], lambda: closed.scatter([1], [0])):
        with pytest.raises(ws.ClosedError, match="it was closed"):
            call()
    assert "closed" in repr(closed)
    ws.finalize()
    for call in (lambda: open_until_finalize[[0]], comm.barrier, lambda: comm.group):
        with pytest.raises(ws.ClosedError, match="finalized"):
            call()
    with pytest.raises(ws.ClosedError):
        ws.create_tensor(comm, *place, torch.int8, [4])


def test_a_dropped_table_is_freed_without_close(comm, place):
    gc.collect()
    comm.barrier()
    before = mapped_bytes(), table_descriptors()
    gc.disable()
    try:
        table = ws.create_tensor(comm, *place, torch.float32, [4096, 1024])
        table[[0]]
        assert place.memory_location == "cuda" or mapped_bytes() > before[0]
        del table
        comm.barrier()
        assert mapped_bytes() == before[0]
        # CUDA's driver opens descriptors of its own as it sees fit.
        assert comm.device.type == "cuda" or table_descriptors() == before[1]
    finally:
        gc.enable()


def test_a_result_is_recycled_only_when_its_storage_dies(comm):
    full = random_rows(1000, 256)
    table = ws.from_tensor(comm, full)
    kept = table[:500].detach()[10:]
    dropped = table[500:].data_ptr()
    again = table[500:]
    assert_same(kept, full[10:500])
    assert not again._is_view()
    assert again.data_ptr() == dropped or on_gpu(comm)


@pytest.mark.ranks(1)
def test_close_while_another_thread_gathers(comm):
    full, ids, outcomes = random_rows(2000, 64), random_ids(2000, 2000, seed=0), []

    def gather_until_closed(table, started):
        try:
            while table[ids].cpu().equal(full[ids]):
                started.set()
        except ws.ClosedError as error:
            outcomes.append(error)

    for _ in range(10):
        table, started = ws.from_tensor(comm, full), threading.Event()
        thread = threading.Thread(target=gather_until_closed, args=(table, started))
        thread.start()
        assert started.wait(30)
        table.close()
        thread.join()
    assert len(outcomes) == 10


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_forked_child_gathers_after_a_threaded_gather(comm):
    threads = torch.get_num_threads()
    full, ids = random_rows(2000, 64), random_ids(2000, 50_000, seed=0)
    table, expected = ws.from_tensor(comm, full), full[ids].numpy()
    torch.set_num_threads(3)
    table[ids]
    if (child := os.fork()) == 0:
        os._exit(0 if (table[ids].numpy() == expected).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(table[ids], full[ids])
    torch.set_num_threads(threads)


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
def test_a_shared_table_is_held_once(comm, place):
    def held():
        comm.barrier()
        own = kilobytes("/proc/self/smaps_rollup", "Pss")
        return 1024 * sum(gathered(comm, own))

    ws.create_tensor(comm, *place, torch.uint8, [8, 4096])[[0]]
    before = held()
    table = ws.create_tensor(comm, *place, torch.uint8, [50_000, 4096])
    table.local().fill_(1)
    for first in range(0, 50_000 if place.mapped else 0, 20):
        table[first : first + 20]
    assert 0.95 < (held() - before) / (50_000 * 4096) < 1.05


def test_finalize_frees_a_table_that_only_a_kept_traceback_holds():
    before = segment_bytes()
    with ws.init(device="cpu") as comm:
        embedding = ws.create_embedding(comm, "chunked", "cpu", torch.float32, [100_000, 16])
        with pytest.raises(ws.InvalidIdError) as kept:
            embedding([10**9])
    assert segment_bytes() == before
    assert kept.value.__traceback__ is not None
