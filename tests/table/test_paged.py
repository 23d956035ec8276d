"""Tables that are trained on a `Disk`, against the same tables in memory."""

import gc
import itertools
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import wholestore as ws
from support.paged import ROWS, WIDTH, Twins, await_prefetch, counts_of, files_in, small_disk, train
from support.process import MemoryPeak
from support.values import assert_same, random_ids, random_rows
from wholestore.bindings.memory import trim_buffers
from wholestore.table.shards import disk_files

OPTIMIZERS = {
    "SGD": lambda rows: ws.optim.SGD(rows, lr=0.1),
    "momentum": lambda rows: ws.optim.SGD(rows, lr=0.1, momentum=0.9),
    "Adagrad": lambda rows: ws.optim.Adagrad(rows, lr=0.1, initial_accumulator_value=0.5),
    "RowwiseAdagrad": lambda rows: ws.optim.RowwiseAdagrad(rows, lr=0.1),
    "RMSprop": ws.optim.RMSprop,
    "Adam": ws.optim.Adam,
    "AdamW": ws.optim.AdamW,
    "Adam by row": lambda rows: ws.optim.Adam(rows, per_row_step=True),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("keyed", [False, True])
def test_every_optimizer_gives_the_bits_of_a_table_in_memory(comm, tmp_path, keyed):
    for number, optimizer in enumerate(OPTIMIZERS.values()):
        dtype = (torch.float32, torch.bfloat16)[number % 2]  # whose rounding depends on the id
        twins = Twins(comm, small_disk(tmp_path / str(number)), keyed, dtype, optimizer)
        twins.hold_only(100 if comm.size == 1 else 70)
        twins.train(range(6))
        twins.check()
        assert counts_of(twins.on_disk)["records_read"] > 0
        twins.close()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("keyed", [False, True])
def test_a_collection_of_bags_shares_a_disk_with_a_table_in_memory(comm, tmp_path, keyed):
    def trained(place):
        torch.manual_seed(0)
        tables = [
            ws.create_keyed_tensor(comm, where, torch.float32, WIDTH)
            if keyed
            else ws.create_embedding(comm, "auto", where, torch.float32, [ROWS, WIDTH]).weight
            for where in (place, "cpu", place)
        ]
        modes = dict(zip(("sum", "mean", "max"), tables, strict=True))
        bags = ws.EmbeddingCollection(
            {
                mode: ws.EmbeddingBag(table, mode=mode, padding_idx=3)
                for mode, table in modes.items()
            }
        )
        optimizer = ws.optim.Adagrad(bags, lr=0.1)
        batches = [
            dict.fromkeys(modes, random_ids(ROWS, 24, 2 * step + comm.rank).view(8, 3))
            for step in range(12)
        ]
        for batch, later in itertools.pairwise(batches):
            bags.prefetch(later)
            bags.prefetch(torch.cat(list(later.values())).view(-1), torch.arange(0, 73, 3))
            sum(rows.square().sum() for rows in bags(batch).values()).backward()
            optimizer.step()
        return [table.gather(torch.arange(ROWS)) for table in tables]

    for found, expected in zip(trained(small_disk(tmp_path)), trained("cpu"), strict=True):
        assert_same(found, expected)


@pytest.mark.ranks(1)
def test_a_key_that_was_evicted_or_removed_begins_anew(comm, tmp_path):
    twins = Twins(comm, small_disk(tmp_path), True, capacity=300)
    twins.train(range(15))
    for embedding in twins.embeddings:
        embedding.weight.remove(torch.arange(0, ROWS, 2))
        embedding.weight.scatter_add(torch.ones(20, WIDTH), torch.arange(20))
    twins.train(range(15, 25))
    assert twins.on_disk.weight.stats().evictions > 0
    twins.check()


@pytest.mark.ranks(2)
def test_a_table_of_any_size_opens_at_once_and_takes_no_disk(comm, tmp_path):
    disk, ids = ws.Disk(tmp_path, memory=2**20), torch.tensor([0, 5, 2**47, 2**48 - 1])
    with MemoryPeak() as peak:
        huge = ws.create_embedding(comm, "auto", disk, torch.float32, [2**48, 64], seed=1)
        optimizer, before = ws.optim.Adam(huge), huge.weight.gather(ids)
        huge(ids).sum().backward()
        optimizer.step()
    assert peak.extra < 2**26
    small = ws.create_embedding(comm, "auto", "cpu", torch.float32, [6, 64], seed=1)
    assert_same(before[:2], small.weight.gather(ids[:2]))
    torch.testing.assert_close(huge.weight.gather(ids), before - 1e-3)
    assert not files_in(tmp_path)
    comm.barrier()  # a rank that returns removes its folder, which the other may be listing


@pytest.mark.ranks(1, 2)
def test_rows_come_from_files_that_stay_as_they_are(comm, tmp_path):
    rows, path = random_rows(ROWS, WIDTH).half(), tmp_path / "rows.npy"
    if comm.rank == 0:
        np.save(path, rows.numpy())
    comm.barrier()
    tables = [
        ws.Embedding(ws.from_files(comm, path, dtype=torch.float32, memory_location=place))
        for place in (small_disk(tmp_path / "disk"), "cpu")
    ]
    for embedding in tables:
        train(comm, embedding, ws.optim.Adam(embedding), range(8))
    assert_same(*(embedding.weight.gather(torch.arange(ROWS)) for embedding in tables))
    assert np.array_equal(np.load(path), rows.numpy())


@pytest.mark.ranks(1, 3)
def test_state_and_rows_are_added_reset_and_resized_as_in_memory(comm, tmp_path):
    twins = Twins(comm, small_disk(tmp_path, 2), optimizer=OPTIMIZERS["SGD"])
    twins.train(range(5))
    for optimizer in twins.optimizers:
        optimizer.param_groups[0]["momentum"] = 0.5
    twins.train(range(5, 10))
    for init in None, torch.nn.init.uniform_:
        for embedding in twins.embeddings:
            torch.manual_seed(1)
            embedding.reset_parameters(init=init)
        twins.train(range(10, 13))
        for rows in ROWS // 2, ROWS:
            for embedding in twins.embeddings:
                embedding.weight.resize(rows)
        twins.train(range(13, 15))
        twins.check()


@pytest.mark.ranks(1, 2)
def test_a_step_or_a_write_that_does_not_fit_raises_and_changes_nothing(comm, tmp_path):
    twins = Twins(comm, small_disk(tmp_path))
    twins.train(range(3))
    twins.on_disk(torch.arange(ROWS)).sum().backward()
    with pytest.raises(ws.OutOfMemoryError, match="raise `memory`"):
        twins.optimizers[0].step()
    with pytest.raises(ws.OutOfMemoryError, match="raise `memory`"):
        twins.on_disk.weight.scatter(torch.zeros(ROWS, WIDTH), torch.arange(ROWS))
    twins.optimizers[0].zero_grad()
    twins.train(range(3, 6))
    twins.check()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_all_tables_of_a_disk_stay_within_its_memory(comm, tmp_path):
    disk, ids = ws.Disk(tmp_path, memory=2**24), torch.arange(2**15).split(2**10)
    Twins(comm, small_disk(tmp_path / "first")).train([0])  # whose imports are not the tables'
    with MemoryPeak() as peak:
        tables = []
        for _ in range(3):  # 32 MiB each, and the earlier ones make room
            tables.append(ws.create_embedding(comm, "auto", disk, torch.float32, [2**15, 128]))
            optimizer = ws.optim.Adagrad(tables[-1])
            for batch in ids:
                tables[-1](batch).sum().backward()
                optimizer.step()
        for table in tables:
            table(ids[0])
    assert peak.extra < 2**24 + 2**24


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_the_index_takes_no_more_memory_than_the_manual_says(comm, tmp_path):
    rows, batch = 1_800_000, 2**13  # just after the index has grown
    table = ws.create_tensor(comm, "auto", ws.Disk(tmp_path, memory=2**20), torch.uint8, [rows])
    torch.ones(2**24, dtype=torch.uint8)  # malloc then keeps freed blocks of up to that size
    batches, ones = torch.arange(rows).split(batch), torch.ones(batch, dtype=torch.uint8)
    table.scatter(ones, batches[0])
    trim_buffers()
    with MemoryPeak() as peak:
        for ids in batches:
            table.scatter(ones[: len(ids)], ids)
    assert peak.extra < 27 * rows + 2**23  # with the buffers


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("plain", [False, True], ids=["direct, in a ring", "buffered, on threads"])
def test_cleaning_keeps_the_folder_near_twice_the_rows(comm, tmp_path, plain):
    with pytest.MonkeyPatch.context() as patch:
        if plain:
            patch.setattr(disk_files, "USES_IO_URING", False)
            patch.setattr(disk_files, "_open_direct", lambda _: None)
        table = ws.create_tensor(
            comm, "auto", ws.Disk(tmp_path, memory=2**18), torch.int32, [4000, 99]
        )
    expected, largest = torch.zeros(4000, 99, dtype=torch.int32), 0
    for step in range(150):
        ids = random_ids(4000, 400, step)
        ws.Embedding(table, _freeze=True).prefetch(random_ids(4000, 400, step + 1)[: step % 3 * 99])
        table.scatter_add(values := torch.full((400, 99), step, dtype=torch.int32), ids)
        expected.index_add_(0, ids, values)
        await_prefetch(table)
        largest = max(largest, sum(file.stat().st_size for file in files_in(tmp_path)))
    assert_same(table[torch.arange(4000)], expected)
    assert expected.nbytes < largest < 2.2 * expected.nbytes
    counts = counts_of(table)
    assert 8 * expected.nbytes < counts["bytes_written"] < 2.5 * counts["bytes_added"]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("keyed", [False, True])
def test_prefetch_reads_the_rows_before_their_lookup(comm, tmp_path, keyed):
    twins = Twins(comm, small_disk(tmp_path), keyed)
    for embedding in twins.embeddings:
        for ids in torch.arange(ROWS).split(50):
            embedding.weight.scatter(random_rows(50, WIDTH), ids)
    ids, before = torch.arange(0, 60, 2), counts_of(twins.on_disk)["records_read"]
    for embedding in twins.embeddings:
        embedding.prefetch(torch.cat([ids, torch.tensor([-1, ROWS])]))
    await_prefetch(twins.on_disk)
    assert (prefetched := counts_of(twins.on_disk)["records_read"]) > before or comm.rank > 0
    twins.on_disk(ids)
    assert counts_of(twins.on_disk)["records_read"] == prefetched
    twins.train(range(20), ahead=2)
    twins.check()


@pytest.mark.ranks(1, 2)
def test_a_loader_prefetches_the_rows_of_an_embedding(comm, tmp_path):
    graph = ws.Graph.from_edges(comm, torch.arange(ROWS), torch.arange(ROWS).roll(1))
    twins, hinted = Twins(comm, small_disk(tmp_path)), []
    shards = twins.shards
    shards.prefetch = lambda ids, hint=shards.prefetch: (hinted.append(len(ids)), hint(ids))
    for embedding, optimizer in zip(twins.embeddings, twins.optimizers, strict=True):
        torch.manual_seed(0)
        sampler = ws.NeighborSampler(graph, [1], seed=0)
        seeds, features = torch.arange(0, ROWS, 4), {"x": embedding}
        for batch in ws.NodeLoader(sampler, seeds, batch_size=10, features=features, prefetch=2):
            batch.x.square().sum().backward()
            optimizer.step()
    assert sum(hinted) >= ROWS // 4 // comm.size
    twins.check()


@contextmanager
def no_room():
    """Files cannot grow, as on a full disk."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_full_disk_raises_and_loses_no_row(comm, tmp_path):
    twins, done = Twins(comm, small_disk(tmp_path / "disk")), 5
    twins.train(range(done))
    ws.save(tmp_path / "saved", {"rows": twins.on_disk})
    saved = twins.in_memory.weight.gather(torch.arange(ROWS))

    def until_it_fails():
        nonlocal done
        while done < 100:
            twins.train([done])
            done += 1

    with no_room():
        with pytest.raises(ws.FileError, match=r"disk/.*\.run: could not write"):
            until_it_fails()
        with pytest.raises(ws.FileError, match="could not write"):
            ws.save(tmp_path / "saved", {"rows": twins.on_disk})
    twins.optimizers[0].zero_grad()
    twins.train(range(done, done + 5))
    twins.check()
    assert_same(ws.open(comm, tmp_path / "saved")["rows"].weight.gather(torch.arange(ROWS)), saved)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("keyed", [False, True])
def test_a_change_in_place_that_fails_half_way_changes_no_row(comm, tmp_path, keyed, monkeypatch):
    twins = Twins(comm, small_disk(tmp_path), keyed)
    twins.train(range(5))
    pages, writes = twins.shards.pages, itertools.count()
    room, holding = pages.room(), pages.holding

    def until_full(wanted, **how):
        if how["writes"] and next(writes) == 1 and comm.rank == comm.size - 1:
            raise ws.FileError("the disk is full")
        return holding(wanted, **how)

    monkeypatch.setattr(pages, "holding", until_full)
    with pytest.raises(ws.FileError, match="the disk is full"):
        twins.on_disk.weight.data.mul_(0.5)
    twins.check()
    assert pages.room() == room
    for embedding in twins.embeddings:
        embedding.weight.data.mul_(0.5)
    twins.train(range(5, 8))
    twins.check()
    assert pages.room() == room


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_what_failed_or_was_dropped_gives_back_its_memory_and_files(comm, tmp_path):
    twins = Twins(comm, disk := small_disk(tmp_path / str(comm.rank)))
    twins.train(range(5))
    pages, kept = twins.shards.pages, []
    room = pages.room()
    for call in (
        lambda: twins.on_disk.table.resize(2 * ROWS),
        lambda: ws.from_tensor(comm, random_rows(50 * ROWS, WIDTH), memory_location=disk),
    ):
        for is_flushed in False, True:  # so that the old table's write fails, or the new one's
            twins.train(range(5, 7))
            if is_flushed:
                pages.seal().release()
            with no_room(), pytest.raises(ws.WholeStoreError, match="File too large") as caught:
                call()
            kept.append(caught)  # as a notebook does
            pages.flush()
            assert pages.room() == room
            assert len(list(disk.folder.glob("*/*"))) == 1
    optimizer = ws.optim.Adam(twins.on_disk)
    assert pages.room() < room
    del optimizer
    gc.collect()
    assert pages.room() == room
    twins.check()


@pytest.mark.ranks(1, 2)
def test_rows_that_a_warm_start_left_out_do_not_come_back_in_a_resize(comm, tmp_path):
    disk = small_disk(tmp_path / "disk")
    saved = ws.create_embedding(comm, "auto", disk, torch.float32, [100, WIDTH]).table
    saved.resize(90)
    ws.save(tmp_path / "saved", {"rows": saved})
    table = ws.create_tensor(comm, "auto", disk, torch.float32, [40, WIDTH])
    ws.load(tmp_path / "saved", {"rows": table}, strict=False)
    table.resize(80)
    assert_same(table[:], torch.cat([saved[:40], saved[:40].zero_()]))


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_folder_that_was_removed_under_a_table_takes_new_ones(comm, tmp_path):
    old = Twins(comm, disk := small_disk(tmp_path / "disk", tables=2))
    old.train(range(5))
    if comm.rank == 0:
        shutil.rmtree(disk.folder)
    comm.barrier()
    new = Twins(comm, disk)
    new.train(range(5))
    new.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "damaged"),
        (lambda file: os.truncate(file, 100), "cut short|damaged"),
        (os.unlink, "could not open"),
    ],
    ids=["zeroed", "cut", "removed"],
)
def test_a_failed_read_raises_on_every_rank_and_names_the_file(comm, tmp_path, harm, message):
    table = ws.from_tensor(comm, random_rows(ROWS, 256), memory_location=small_disk(tmp_path))
    if comm.rank == 0:
        harm(max(files_in(tmp_path), key=lambda file: file.stat().st_size))
    comm.barrier()
    with pytest.raises(ws.FileError, match=rf"\.run: .*({message})"):
        table.gather(torch.arange(ROWS)[:: 1 + ROWS * comm.rank])
    comm.barrier()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_folder_has_one_job_and_is_cleared_after_a_killed_one(comm, tmp_path):
    def table():
        return ws.from_tensor(
            ws.init(), random_rows(ROWS, 256), memory_location=small_disk(tmp_path)
        )

    (tmp_path / "mine.txt").touch()
    ws.finalize()
    ready, is_ready = os.pipe()
    if (other := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # a fork has none of OpenMP's
            kept = table()  # noqa: F841
            os.write(is_ready, b"x")
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        os.close(is_ready)
        assert os.read(ready, 1)
        with pytest.raises(ws.FileError, match="another job is using it"):
            table()
    finally:
        os.kill(other, signal.SIGKILL)
        os.waitpid(other, 0)
        os.close(ready)
    left = files_in(tmp_path)
    ours = table()
    assert left
    assert not any(file.exists() for file in left)
    gc.disable()
    try:
        ours.close()
        assert os.listdir(tmp_path) == ["mine.txt"]
    finally:
        gc.enable()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_kept_traceback_does_not_keep_the_folder_after_finalize(comm, tmp_path):
    table = ws.create_tensor(comm, "auto", small_disk(tmp_path), torch.float32, [ROWS, WIDTH])
    with pytest.raises(ws.OutOfMemoryError) as kept:
        table.scatter(torch.ones(ROWS, WIDTH), torch.arange(ROWS))
    ws.finalize()
    assert kept.tb is not None
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_what_cannot_be_done_is_refused(comm, tmp_path):
    table = ws.create_tensor(comm, "auto", disk := small_disk(tmp_path), torch.float32, [9, 2])
    assert (table.memory_location, table.collective, table.frozen) == ("disk", True, False)
    (tmp_path / "file").touch()
    for error, message, call in [
        (ws.InvalidValueError, "lies on disk", table.local),
        (ws.InvalidIdError, "id 9", lambda: table[[9]]),
        (ws.InvalidIdError, "id -1", lambda: table.scatter(torch.ones(1, 2), [-1])),
        (
            ws.InvalidValueError,
            "chunked",
            lambda: ws.create_tensor(comm, "chunked", disk, torch.int8, [1]),
        ),
        (ws.InvalidTypeError, "memory", lambda: ws.Disk(tmp_path, memory=1e9)),
        (ws.InvalidTypeError, "folder", lambda: ws.Disk(None)),
        (
            ws.FileError,
            "file",
            lambda: ws.from_tensor(comm, [1], memory_location=ws.Disk(tmp_path / "file")),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    if (worker := os.fork()) == 0:
        try:
            table.gather([1])
        except ws.InvalidTypeError as error:
            os._exit("worker process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(worker, 0)[1] == 0
    assert not table[[1]].any()
