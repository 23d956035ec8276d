"""Checkpoints of tables on a `Disk`."""

import errno
import json
import os
import random
import shutil
import signal
import time
import traceback
from unittest import mock

import numpy as np
import pytest
import torch

import wholestore as ws
from support.paged import (
    ROWS,
    WIDTH,
    Twins,
    assert_alike,
    counts_of,
    embedding_at,
    files_in,
    small_disk,
    train,
)
from support.values import assert_same, random_rows

ALL = torch.arange(ROWS)


def objects(embedding, optimizer):
    return {"rows": embedding, "optimizer": optimizer}


def loaded(comm, folder, place, keyed=False):
    """Into a table with other rows, some of them trained."""
    optimizer = ws.optim.Adam(embedding := embedding_at(comm, place, keyed, seed=99))
    train(comm, embedding, optimizer, range(50, 53))
    ws.load(folder, objects(embedding, optimizer))
    return embedding, optimizer


def save_both(comm, folder, keyed):
    twins = Twins(comm, small_disk(folder / "first"), keyed)
    twins.train(range(10))
    ws.save(folder / "disk", objects(*twins.pairs[0]))
    ws.save(folder / "memory", objects(*twins.pairs[1]))
    twins.train(range(10, 30))  # which cleans away the files that the checkpoint shares


def load_both(comm, folder, keyed):
    expected = loaded(comm, folder / "memory", "cpu", keyed)
    disks = [small_disk(folder / name) for name in "ab"]
    sources = zip(("disk", "disk", "memory"), ("cpu", *disks), strict=True)
    found = [loaded(comm, folder / saved, place, keyed) for saved, place in sources]
    for place in "cpu", "disk", small_disk(folder / "c"):
        opened = ws.open(comm, folder / "disk", memory_location=place)["rows"]
        assert_same(opened.weight.gather(ALL), expected[0].weight.gather(ALL))
    for pair in (expected, *found):
        train(comm, *pair, range(10, 14))
    for pair in found:
        assert_alike(pair, expected)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("saving", "loading"), [(2, 3), (3, 1)])
def test_it_loads_at_any_number_of_ranks_on_disk_or_in_memory(
    pool, tmp_path, saving, loading, keyed
):
    pool.run(save_both, "cpu", saving, folder=tmp_path, keyed=keyed)
    assert not os.listdir(tmp_path / "first")
    pool.run(load_both, "cpu", loading, folder=tmp_path, keyed=keyed)


@pytest.mark.ranks(2)
def test_a_huge_table_is_saved_and_loaded_by_its_written_rows(comm, tmp_path):
    def huge(seed):
        disk = ws.Disk(tmp_path / "disk", memory=2**20)
        rows = ws.create_embedding(comm, "auto", disk, torch.float32, [2**44, 8], seed=seed)
        return rows, ws.optim.Adagrad(rows)

    (first, optimizer), second, ids = huge(1), huge(2), torch.tensor([3, 2**43 + 1, 2**44 - 1])
    first(ids[:2]).sum().backward()
    optimizer.step()
    ws.save(tmp_path / "saved", objects(first, optimizer), incremental=True)
    ws.load(tmp_path / "saved", objects(*second))
    opened = ws.open(comm, tmp_path / "saved", memory_location="disk")["rows"]
    for other in second[0], opened:
        assert_same(other.weight.gather(ids), first.weight.gather(ids))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("links", [True, False], ids=["with links", "without"])
def test_a_later_save_writes_only_what_changed_and_reads_nothing(comm, tmp_path, links):
    np.save(tmp_path / "base.npy", (rows := random_rows(20_000, 64)).numpy())
    disk = ws.Disk(tmp_path / "disk", memory=2**20)
    table = ws.from_files(comm, tmp_path / "base.npy", memory_location=disk)
    for ids in torch.arange(10_000).split(1000):
        table.scatter(rows[ids].neg_(), ids)
    rows[:10_000].neg_()

    def bytes_moved():
        with open("/proc/self/io") as lines:
            counts = dict(line.split(": ") for line in lines)
        return np.array([int(counts["rchar"]), int(counts["wchar"])])

    refusing = mock.patch("os.link", side_effect=OSError(errno.EXDEV, "another device"))
    with mock.patch.dict({}) if links else refusing:
        start = bytes_moved()
        ws.save(tmp_path / "saved", {"t": table}, incremental=True)
        assert ((bytes_moved() - start)[1] < 2**21) == links
        table.scatter(rows[:100].mul_(2), torch.arange(100))
        start, read = bytes_moved(), counts_of(table)["records_read"]
        ws.save(tmp_path / "saved", {"t": table}, incremental=True)
        assert (bytes_moved() - start < 2**17).all()
        assert counts_of(table)["records_read"] == read
    table.close()
    os.unlink(tmp_path / "base.npy")
    shutil.copytree(tmp_path / "saved", tmp_path / "moved")
    for _ in range(3):  # of which each removes the files that the table was opened from
        table = ws.open(comm, tmp_path / "moved", memory_location=disk)["t"]
        ws.save(tmp_path / "moved", {"t": table})
        ws.save(tmp_path / "moved", {"t": table})
    assert_same(ws.open(comm, tmp_path / "moved")["t"].local(), rows)


@pytest.mark.ranks(1, 2)
def test_training_goes_on_during_a_background_save(comm, tmp_path):
    twins = Twins(comm, small_disk(tmp_path / "disk"))
    twins.train(range(10))
    expected, go = twins.in_memory.weight.gather(ALL), tmp_path / "go"

    def late(source, *arguments, link=os.link, **options):
        while not go.exists():
            time.sleep(0.01)
        link(source, *arguments, **options)

    with mock.patch("os.link", late):
        saving = ws.save(tmp_path / "saved", {"rows": twins.on_disk}, wait=False)
        twins.train(range(10, 60))
        go.touch()
        saving.wait()
    assert_same(ws.open(comm, tmp_path / "saved")["rows"].weight.gather(ALL), expected)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("pattern", ["*.run", "*.live", "shared-" + "?" * 32])
def test_a_damaged_file_is_named_before_any_row_changes(comm, tmp_path, pattern):
    np.save(tmp_path / "base.npy", random_rows(ROWS, WIDTH).numpy())
    table = ws.from_files(comm, tmp_path / "base.npy", memory_location=small_disk(tmp_path / "a"))
    table.scatter(torch.ones(50, WIDTH), ALL[:50])
    ws.save(tmp_path / "saved", {"t": table})
    (file,) = (tmp_path / "saved").glob(f"*/{pattern}")
    content = bytearray(file.read_bytes())
    content[1] ^= 1
    file.unlink()
    file.write_bytes(content)
    target = ws.create_tensor(comm, "auto", small_disk(tmp_path / "b"), table.dtype, table.shape)
    with pytest.raises(ws.InvalidValueError, match=f"{file.name}: it is damaged"):
        ws.load(tmp_path / "saved", {"t": target})
    assert not target[ALL].any()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_warm_start_takes_other_sizes_and_dtypes(comm, tmp_path):
    twins = Twins(comm, small_disk(tmp_path / "a"))
    twins.train(range(5))
    ws.save(tmp_path / "saved", {"rows": twins.on_disk})
    saved = twins.in_memory.weight.gather(ALL)
    for rows, dtype in (ROWS // 2, torch.float32), (2 * ROWS, torch.float32), (ROWS, torch.half):
        full = torch.ones(rows, WIDTH, dtype=dtype)
        table = ws.from_tensor(comm, full, memory_location=small_disk(tmp_path / "b"))
        ws.load(tmp_path / "saved", {"rows": table}, strict=False)
        full[:ROWS] = saved[:rows]
        assert_same(table[torch.arange(rows)], full)
        table.close()


def train_until_killed(folder, running):
    """Resumes, checks that the rows are those of the saved step, and saves every few steps."""
    torch.set_num_threads(1)  # a fork has none of OpenMP's
    signal.alarm(20)
    comm = ws.init(device="cpu")
    disk = ws.Disk(folder / "disk", memory=2**17)
    rows = ws.create_embedding(comm, "auto", disk, torch.float32, [600, 64], random_init=False)
    state = objects(rows, optimizer := ws.optim.SGD(rows, lr=1, momentum=1e-30))
    step = ws.load(folder / "saved", state)["step"] if (folder / "saved").exists() else 0
    # Step s adds 1 to every fourth row from s % 4 on.
    expected = (step + 3 - torch.arange(600) % 4) // 4
    assert_same(rows.weight.gather(torch.arange(600)), expected.float()[:, None].expand(-1, 64))
    assert len(os.listdir(folder / "disk")) == 2  # this job's folder and its lock
    if step == 0:
        ws.save(folder / "saved", state | {"step": step})
    while True:
        os.write(running, b"x")
        rows(torch.arange(step % 4, 600, 4)).sum().neg().backward()
        optimizer.step()
        if (step := step + 1) % 2 == 0:
            ws.save(folder / "saved", state | {"step": step}, incremental=True, wait=step % 4 == 0)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_job_that_is_killed_at_100_moments_resumes_from_a_whole_checkpoint(comm, tmp_path):
    """Each step evicts most rows, so it spends its time on writing, cleaning and saving."""
    # What the first step and save import is then imported once, and not in each job.
    twins = Twins(comm, small_disk(tmp_path / "first"))
    twins.train([0])
    ws.save(tmp_path / "first" / "saved", objects(*twins.pairs[0]))
    ws.finalize()
    moments = random.Random(0)
    for _ in range(100):
        began, running = os.pipe()
        if (job := os.fork()) == 0:
            try:
                train_until_killed(tmp_path, running)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(running)
        times = [os.read(began, 1) and time.monotonic() for _ in range(moments.randint(2, 5))]
        assert all(times)
        time.sleep(moments.uniform(0, np.diff(times).max()))
        os.kill(job, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]) == -signal.SIGKILL
        os.close(began)
    manifest = json.loads((tmp_path / "saved" / "manifest.json").read_text())
    assert manifest["objects"]["step"]["value"] > 20
    assert sum(file.stat().st_size for file in files_in(tmp_path / "disk")) < 4 * 600 * 512
