"""Several jobs at one checkpoint's folder."""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import wholestore as ws
from wholestore.persist.reading import reader
from wholestore.persist.stored import locks

pytestmark = pytest.mark.backends("cpu")


def save(comm, path, value):
    tables = {name: ws.from_tensor(comm, torch.full((50,), value)) for name in "ab"}
    ws.save(path, {**tables, "value": value}, comm=comm)


def load(comm, path):
    tables = {name: ws.from_tensor(comm, torch.full((50,), -1)) for name in "ab"}
    value = ws.load(path, tables, comm=comm)["value"]
    assert all(table.local().eq(value).all() for table in tables.values())
    return value


def test_two_jobs_save_and_load_at_once(comm, tmp_path):
    alone = comm.split(comm.rank)
    for trial in range(20):
        comm.barrier()
        save(alone, tmp_path, 2 * trial + comm.rank)
        assert load(alone, tmp_path) // 2 == trial
    comm.barrier()
    if comm.rank == 0:
        save(alone, tmp_path, 0)
        assert len(os.listdir(tmp_path)) == 2


def test_a_reader_keeps_the_checkpoint_that_it_began_to_load(comm, tmp_path):
    alone, verify = comm.split(comm.rank), reader.CheckpointReader.verify
    save(comm, tmp_path, 1)

    def verify_after_two_saves(*arguments):
        for value in (2, 3):
            save(alone, tmp_path, value)
        verify(*arguments)

    with mock.patch.object(reader.CheckpointReader, "verify", verify_after_two_saves):
        assert load(comm, tmp_path) == 1
    assert load(comm, tmp_path) == 3
    save(comm, tmp_path, 4)
    assert len(list(tmp_path.glob("wholestore-*"))) == 1


def test_a_save_is_refused_when_another_takes_too_long(comm, tmp_path):
    save(comm, tmp_path, 1)
    with locks.sole_saver(tmp_path, 10) if comm.rank == 0 else mock.MagicMock():
        clock = mock.Mock(monotonic=iter(range(0, 10**6, 20)).__next__)
        with mock.patch.object(locks, "time", clock), pytest.raises(OSError, match="another job"):
            save(comm, tmp_path, 2)
    assert load(comm, tmp_path) == 1


@pytest.mark.ranks(1)
def test_a_lock_dies_with_its_holder_though_a_forked_worker_lives_on(comm, tmp_path):
    read, write = os.pipe()
    if (holder := os.fork()) == 0:
        with locks.sole_saver(tmp_path, 1):
            if os.fork() == 0:
                os.write(write, b"%d" % os.getpid())
            time.sleep(60)
            os._exit(0)
    worker = int(os.read(read, 20))
    try:
        assert locks.try_lock(tmp_path / locks.SAVING, "a") is None
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
        assert locks.try_lock(tmp_path / locks.SAVING, "a").close() is None
        save(comm, tmp_path, 1)
    finally:
        os.kill(worker, signal.SIGKILL)
    assert len(os.listdir(tmp_path)) == 2


def without_locks(code=errno.ENOLCK):
    return mock.patch.object(fcntl, "flock", side_effect=OSError(code, "refused"))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, 524])
def test_a_file_system_that_neither_locks_nor_syncs_folders(comm, tmp_path, code):
    def sync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, "refused")
        real(descriptor)

    with without_locks(code), mock.patch.object(os, "fsync", sync):
        for value in (1, 2):
            save(comm, tmp_path / "new/run", value)
            assert load(comm, tmp_path / "new/run") == value
    assert len(os.listdir(tmp_path / "new/run")) == 2


@pytest.mark.ranks(1)
def test_without_locks_a_save_in_the_middle_of_another_leaves_a_whole_checkpoint(comm, tmp_path):
    other = comm.split(0)
    for stage in itertools.count():
        steps = itertools.count()

        def step(real, *arguments, stage=stage, steps=steps):
            if next(steps) == stage:
                save(other, tmp_path, 3)
            return real(*arguments)

        with without_locks(), pytest.MonkeyPatch.context() as patch:
            save(comm, tmp_path, 1)
            for name in ("fsync", "replace", "listdir", "unlink", "rmdir"):
                patch.setattr(os, name, functools.partial(step, getattr(os, name)))
            with contextlib.suppress(ws.FileError):
                save(comm, tmp_path, 2)
        if next(steps) <= stage:
            break
        assert load(comm, tmp_path) in (2, 3)
    assert stage > 10


def test_a_folder_that_an_nfs_client_remembers_as_missing(comm, tmp_path):
    missing, real_stat, real_scandir = set(), os.stat, os.scandir

    def remembering(path, **options):
        if not missing.isdisjoint([Path(path), *Path(path).parents]):
            raise FileNotFoundError(errno.ENOENT, "remembered", str(path))
        return real_stat(path, **options)

    def forgetting(path):
        missing.difference_update([name for name in missing if name.parent == path])
        return real_scandir(path)

    run = tmp_path / "runs/1"
    with mock.patch.multiple(os, stat=remembering, scandir=forgetting):
        missing.update([run.parent, run] * comm.rank)
        save(comm, run, 1)
        missing.add(run / "manifest.json")
        assert load(comm, run) == 1
