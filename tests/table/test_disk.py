"""Tables that stay in their files."""

import gc
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import wholestore as ws
from support.graphs import edges_of
from support.process import open_files
from support.values import assert_same, everything, random_bits, random_ids, random_rows
from wholestore.bindings.disk import Files
from wholestore.table.shards import disk_files
from wholestore.table.shards.disk_files import DiskFiles, Extent


def on_disk(comm, path, rows, **options):
    if comm.rank == 0:
        np.save(path, rows.numpy())
    comm.barrier()
    return ws.from_files(comm, path, memory_location="disk", **options)


@pytest.fixture(params=["ring", "threads", "ring without O_DIRECT", "threads without O_DIRECT"])
def _each_reader(request, monkeypatch):
    if request.param.startswith("ring") and not disk_files.USES_IO_URING:
        pytest.skip("io_uring is not available")
    monkeypatch.setattr(disk_files, "USES_IO_URING", request.param.startswith("ring"))
    if "without" in request.param:
        monkeypatch.setattr(disk_files, "_open_direct", lambda _: None)


@pytest.mark.usefixtures("_each_reader")
@pytest.mark.parametrize(("rows", "size"), [(300_000, 3), (4000, 700), (900, 4096), (7, 200_001)])
def test_rows_of_any_size_come_from_their_extents(tmp_path, rows, size):
    full, extents = random_bits((rows, size), torch.uint8), []
    for index, part in enumerate(full.tensor_split([2, 2, rows // 2])):
        (tmp_path / str(index)).write_bytes(b"x" * 37 * index + part.numpy().tobytes())
        extents.append(Extent(tmp_path / str(index), 37 * index, len(part)))
    files = DiskFiles(extents, size)
    for ids in torch.arange(rows), random_ids(rows, 700, seed=0).unique(), torch.tensor([rows - 1]):
        out = torch.zeros(len(ids), size, dtype=torch.uint8)
        files.read(ids, out)
        assert out.equal(full[ids])


def test_neighbours_share_a_read(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(4096 * 1000))
    files, out = DiskFiles([Extent(tmp_path / "rows", 0, 1000)], 4096), torch.empty(1000, 1024)
    assert files.read(torch.tensor([1, 2, 3, 500, 501, 999]), out) == 3
    assert files.read(torch.arange(640), out) == 20  # of 128 KiB


@pytest.mark.usefixtures("_each_reader")
def test_a_file_that_is_too_short_or_cannot_be_read_is_reported(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(4096 * 500 + 100))
    ids, out = torch.arange(0, 1000, 2), torch.empty(500, 1024)
    with pytest.raises(ws.FileError, match="rows: it is cut short"):
        DiskFiles([Extent(tmp_path / "rows", 0, 1000)], 4096).read(ids, out)
    with (tmp_path / "rows").open("ab") as only_for_writing:
        files = Files([(only_for_writing.fileno(), 512, 0, 0, 1000)], 4096)
        _, failed, code = files.read(ids, out, disk_files.USES_IO_URING)
    assert (failed, os.strerror(code)) == (0, "Bad file descriptor")


@pytest.mark.parametrize("cached", [False, True])
def test_a_gather_reads_what_the_files_hold(comm, tmp_path, cached):
    full, names = random_rows(600, 2, 5), ["a.npy", "b.npz", "c.safetensors"]
    if comm.rank == 0:
        np.save(tmp_path / names[0], full[:100].numpy())
        np.savez(tmp_path / names[1], x=full[100:350].numpy())
        save_file({"x": full[350:].clone()}, tmp_path / names[2])
    comm.barrier()
    policy, paths = ws.CachePolicy(rows=2048) if cached else None, [tmp_path / n for n in names]
    table = ws.from_files(comm, paths, memory_location="disk", cache_policy=policy)
    assert (table.memory_location, table.frozen, table.collective) == ("disk", True, False)
    ids = random_ids(600, 400, seed=comm.rank).view(20, 20).int()
    for _ in range(2 + comm.rank):
        assert_same(table[ids], full[ids])
    stats = table.stats()
    assert stats.local_rows == len(ids.unique()) * (1 if cached else 2 + comm.rank)
    padded = table.gather_async(ids - 50, dtype=torch.half, skip_negative=True).wait()
    assert_same(padded, torch.where(ids[..., None, None] < 50, 0, full[ids - 50]).half())
    assert table[[]].shape == (0, 2, 5)
    for bad in 600, -1:
        with pytest.raises(ws.InvalidIdError, match=f"id {bad} is out of range for 600 rows"):
            table[[3, bad]]


def test_loaders_searches_and_copies_work(comm, tmp_path):
    full = random_rows(100, 8)
    table = on_disk(comm, tmp_path / "x.npy", full, cache_policy=ws.CachePolicy(ratio=0.3))
    table.warm(torch.arange(100))
    graph = ws.Graph.from_edges(comm, *random_ids(100, 800, seed=0).view(2, -1))
    sampler = ws.NeighborSampler(graph, [2])
    for batch in ws.NodeLoader(sampler, torch.arange(40), batch_size=10, features={"x": table}):
        assert_same(batch.x, full[batch.n_id.cpu()])
    assert table.topk(full[[7, 93]], 1, metric="l2")[1].tolist() == [[7], [93]]
    copy = table.clone()
    assert_same(everything(copy), full)
    assert_same(everything(table.quantize("int8")), everything(copy.quantize("int8")))


def test_a_checkpoint_opens_in_place_and_outlives_the_next_save(comm, tmp_path):
    full, odd = random_rows(101, 4), random_bits((33, 3), torch.float8_e4m3fn)
    graph = ws.Graph.from_edges(comm, *random_ids(50, 200, seed=0).view(2, -1))
    tables = {"emb": ws.Embedding(ws.from_tensor(comm, full)), "odd": ws.from_tensor(comm, odd)}
    hollow = ws.from_tensor(comm, torch.ones(4, 0))
    ws.save(tmp_path / "saved", {**tables, "hollow": hollow, "graph": graph, "step": 3})
    opened = ws.open(comm, tmp_path / "saved", memory_location="disk")
    ws.save(tmp_path / "saved", {"odd": ws.from_tensor(comm, odd[:1])})
    assert opened["emb"].weight.memory_location == "disk"
    assert_same(opened["emb"](torch.arange(101)), full)
    assert_same(everything(opened["odd"]), odd)
    assert (opened["hollow"][[3]].shape, opened["step"]) == ((1, 0), 3)
    assert str(edges_of(opened["graph"])) == str(edges_of(graph))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_a_file_that_changes_is_named(comm, tmp_path, change):
    path = tmp_path / "x.npy"
    table = on_disk(comm, path, torch.ones(1000, 64))
    if change == "truncate":
        os.truncate(path, 5000)
    else:
        np.save(path, np.zeros((1000, 64), np.float32))
        os.utime(path, (0, 0))  # in case the clock has not moved
    with pytest.raises(ws.FileError, match=r"x\.npy: it was changed or cut short"):
        table[[0, 999]]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_forked_worker_reads_and_a_closed_table_keeps_no_file(comm, tmp_path):
    full = random_rows(6, 3)
    table = on_disk(comm, tmp_path / "x.npy", full)
    (rows,) = torch.utils.data.DataLoader(table, 6, num_workers=1, multiprocessing_context="fork")
    assert_same(rows, full)
    gc.collect()
    assert open_files().count(str(tmp_path / "x.npy")) == 1
    table.close()
    assert str(tmp_path / "x.npy") not in open_files()


@pytest.mark.ranks(2)
def test_what_cannot_stay_on_disk_is_refused(comm, tmp_path):
    path, rows = tmp_path / "x.npy", np.ones((4, 3), np.float32)
    if comm.rank == 0:
        np.savez_compressed(tmp_path / "packed.npz", x=rows)
        np.save(tmp_path / "columns.npy", np.asfortranarray(rows))
        np.save(tmp_path / "swapped.npy", rows.astype(rows.dtype.newbyteorder()))
        torch.save(torch.ones(4, 3), tmp_path / "pickled.pt")
    table = on_disk(comm, path, torch.ones(4, 3))
    for name in "packed.npz", "columns.npy", "swapped.npy", "pickled.pt":
        with pytest.raises(ValueError, match=f"{name}: its rows cannot be read in place"):
            ws.from_files(comm, tmp_path / name, memory_location="disk")
    for options, text in [
        ({"dtype": torch.half}, "stay torch.float32"),
        ({"quantize": "int8"}, "stay torch.float32"),
        ({"memory_type": "distributed"}, "cannot be distributed"),
        ({"memory_location": ["disk", "cpu"][comm.rank]}, "different calls"),
    ]:
        with pytest.raises(ValueError, match=text):
            ws.from_files(comm, path, **{"memory_location": "disk", **options})
    for call in [
        lambda: table.scatter(torch.ones(1, 3), [0]),
        lambda: ws.optim.SGD(ws.Embedding(table), lr=1),
        lambda: ws.TableView(table),
        table.local,
    ]:
        with pytest.raises(ValueError, match="lies on disk"):
            call()
