"""Saves that go on while the caller does."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import wholestore as ws
from support.training import train
from support.values import assert_same, everything, random_rows
from wholestore.comm.communicator import job_of
from wholestore.device.limits import Allowance
from wholestore.launching.launch import _run_and_stay
from wholestore.persist.writing import own_rows, part_writer

FULL = random_rows(40, 3)


@contextlib.contextmanager
def held_up():
    """No file is written until the block ends."""
    go, real = threading.Event(), part_writer.write_data_file
    with mock.patch.object(part_writer, "write_data_file", lambda *a: (go.wait(50), real(*a))[1]):
        try:
            yield
        finally:
            go.set()


@contextlib.contextmanager
def full_disk_on_the_last_rank(comm):
    error = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(part_writer, "make_durable") as sync:
        sync.side_effect = error if comm.rank == comm.size - 1 else None
        yield


def fail_to_save(comm, path, things):
    with full_disk_on_the_last_rank(comm):
        saving = ws.save(path, things, comm=comm, wait=False)
        while not saving.done():
            time.sleep(0.002)
    return saving


def test_the_state_at_the_call_is_saved_while_training_goes_on(comm, place, tmp_path):
    embedding = ws.Embedding(ws.from_tensor(comm, FULL, **place.options))
    optimizer, bias, losses = ws.optim.Adam(embedding, lr=0.1), torch.ones(2), [0.5]
    things = {"embedding": embedding, "optimizer": optimizer, "bias": bias, "losses": losses}
    train(comm, embedding, optimizer, [0])
    (state,) = optimizer.state.values()
    rows, means = everything(embedding.weight), everything(state["exp_avg"])
    with held_up():
        saving = ws.save(tmp_path, things, wait=False)
        train(comm, embedding, optimizer, [1, 2])
        bias += 1
        losses.append(0.25)
        assert not saving.done()
        assert not (tmp_path / "manifest.json").exists()
        comm.barrier()
    saving.wait()
    assert saving.done()
    assert ws.load(tmp_path, things)["losses"] == [0.5]
    (state,) = optimizer.state.values()
    assert_same(everything(embedding.weight), rows)
    assert_same(everything(state["exp_avg"]), means)
    assert (bias.tolist(), state["step"]) == ([1, 1], 1)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_saves_keep_their_order_and_a_load_waits_for_the_last(comm, tmp_path, hosts):
    table = ws.from_tensor(comm, FULL)
    for step in range(4):
        table.local()[0] = step
        ws.save(tmp_path, {"table": table, "step": step}, wait=False, incremental=step % 2)
    table.close()
    opened = ws.open(comm, tmp_path)
    assert (opened["step"], opened["table"].local()[0].tolist()) == (3, [3, 3, 3])


@pytest.mark.backends("cpu")
def test_calls_on_another_communicator_wait_for_a_save_to_their_folder(comm, tmp_path):
    other = comm.split(0)

    def save_late(step):
        job_of(comm, "test").saver._thread.submit(lambda: time.sleep(0.2))
        ws.save(tmp_path, {"step": step}, wait=False)

    save_late(1)
    assert ws.load(tmp_path, comm=other) == {"step": 1}
    save_late(2)
    ws.save(tmp_path, {"step": 3}, comm=other)
    assert ws.load(tmp_path) == {"step": 3}


@pytest.mark.backends("cpu")
def test_finalize_finishes_a_save_also_after_an_error_and_a_change_of_folder(comm, tmp_path):
    with contextlib.suppress(KeyError), comm.split(0) as own, held_up(), contextlib.chdir(tmp_path):
        ws.save("run", {"table": ws.from_tensor(own, FULL)}, comm=own, wait=False)
        raise KeyError
    assert_same(everything(ws.open(comm, tmp_path / "run")["table"]), FULL)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("at", ["wait", "load", "open", "save", "finalize"])
def test_an_error_surfaces_once_and_the_old_checkpoint_stays(comm, tmp_path, at):
    things, path = {"table": ws.from_tensor(comm, FULL)}, tmp_path / "run"
    ws.save(path, things | {"step": 1})
    saving = fail_to_save(comm, path, things | {"step": 2})
    calls = {
        "wait": saving.wait,
        "load": lambda: ws.load(path),
        "open": lambda: ws.open(comm.split(0), path),
        "save": lambda: ws.save(tmp_path / "other", {}),
        "finalize": ws.finalize,
    }
    with pytest.raises(ws.FileError, match="No space left"):
        calls[at]()
    if comm.rank == 0:  # which clears up, and the others may not wait for that
        assert len(os.listdir(path)) == 2
    if at != "finalize":
        assert ws.load(path)["step"] == 1
        ws.save(path, things | {"step": 3}, wait=False).wait()
        assert ws.load(path)["step"] == 3


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("wait", [True, False])
def test_a_later_save_is_written_before_it_reports_the_error(comm, tmp_path, wait):
    things = {"table": ws.from_tensor(comm, FULL)}
    saving = fail_to_save(comm, tmp_path, things | {"step": 1})
    if comm.rank == 0:
        with pytest.raises(ws.FileError):
            saving.wait()
    with pytest.raises(ws.FileError, match=r"rank 1.*No space left.*This save.*was written"):
        ws.save(tmp_path, things | {"step": 2}, wait=wait)
    assert ws.load(tmp_path, things) == {"step": 2}


@pytest.mark.backends("cpu")
def test_an_error_that_was_only_logged_is_still_raised_by_a_load(comm, tmp_path):
    ws.save(tmp_path, {"step": 1})
    with contextlib.suppress(KeyError), comm.split(0) as own:
        fail_to_save(own, tmp_path, {"table": ws.from_tensor(own, FULL)})
        raise KeyError
    with pytest.raises(ws.FileError, match="background save"):
        ws.load(tmp_path)
    assert ws.load(tmp_path) == {"step": 1}


ENDINGS = """
import atexit, contextlib, multiprocessing, os, resource, sys, torch
atexit.register(print, "cleaned up")
import wholestore as ws

def save(comm):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return ws.save(sys.argv[1], {"rows": torch.ones(100_000)}, wait=False)

def falls_off_the_end():
    save(ws.init(device="cpu"))

def leaves_the_block():
    with ws.init(device="cpu") as comm:
        save(comm)

def exits_inside_the_block():
    with ws.init(device="cpu") as comm:
        save(comm)
        sys.exit(0)

def is_a_forked_child():
    child = multiprocessing.get_context("fork").Process(target=falls_off_the_end)
    child.start()
    child.join()
    sys.exit(child.exitcode)

def handles_the_error():
    with contextlib.suppress(ws.FileError):
        save(ws.init(device="cpu")).wait()

for name in sys.argv[2:]:
    if (child := os.fork()) == 0:
        sys.exit(globals()[name]())
    print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
os._exit(0)
"""


def test_a_failed_last_save_fails_the_program_however_that_ends(tmp_path):
    failing = [
        "falls_off_the_end",
        "leaves_the_block",
        "exits_inside_the_block",
        "is_a_forked_child",
    ]
    command = [sys.executable, "-c", ENDINGS, tmp_path, *failing, "handles_the_error"]
    done = subprocess.run(command, capture_output=True, text=True)
    expected = "".join(f"cleaned up\n{name} 1\n" for name in failing)
    assert done.stdout == f"{expected}cleaned up\nhandles_the_error 0\n", done.stderr
    assert done.stderr.count("wholestore: the background save to") == 3


CHILDREN = """
import multiprocessing, resource, sys, torch
import wholestore as ws

def save():
    ws.init(device="cpu")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    ws.save(sys.argv[1], {"rows": torch.ones(100_000)}, wait=False)

if __name__ == "__main__":
    for method in "spawn", "forkserver":
        child = multiprocessing.get_context(method).Process(target=save)
        child.start()
        child.join()
        print(method, child.exitcode)
"""


def test_it_fails_a_child_however_that_was_started(tmp_path):
    (script := tmp_path / "children.py").write_text(CHILDREN)
    command = [sys.executable, script, tmp_path / "saved"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "spawn 1\nforkserver 1\n", done.stderr
    assert done.stderr.count("wholestore: the background save to") == 2


@pytest.mark.backends("cpu")
def test_a_failed_save_lets_go_of_its_copy(comm, tmp_path):
    copies = []

    def empty(shape, dtype):
        copy = torch.empty(shape, dtype=dtype)
        copies.append(StorageWeakRef(copy.untyped_storage()))
        return copy

    with mock.patch.object(own_rows, "host_empty", empty), full_disk_on_the_last_rank(comm):
        saving = ws.save(tmp_path, {"table": ws.from_tensor(comm, FULL)}, wait=False)
        with pytest.raises(ws.FileError):
            saving.wait()
    assert [copy.expired() for copy in copies] == [True]


@pytest.mark.backends("cpu")
def test_a_copy_that_does_not_fit_is_refused_and_other_bad_calls_too(comm, tmp_path):
    things = {"table": ws.from_tensor(comm, torch.ones(2**10, 2**8))}
    tight = [Allowance("host", "the host", 64 * 2**20 + 3 * 2**18)]  # room for one rank's half
    with mock.patch("wholestore.memory.memory_check.host_allowances", return_value=tight):
        with pytest.raises(ws.OutOfMemoryError, match=r"asked for 1.*copy of its rows.*wait=True"):
            ws.save(tmp_path, things, wait=False)
        assert not os.listdir(tmp_path)
        comm.barrier()
        assert ws.save(tmp_path, things) is None
    for option in ("wait", "incremental"):
        with pytest.raises(ws.MismatchError, match=option):
            ws.save(tmp_path, things, **{option: comm.rank == 0})
    ws.save(tmp_path, things, wait=False).wait()
    no_memory = mock.patch(
        "wholestore.persist.writing.own_rows.host_empty", side_effect=MemoryError
    )
    with no_memory, pytest.raises(ws.OutOfMemoryError):
        ws.save(tmp_path, things, wait=False)
    ws.save(tmp_path, things | {"step": 1}, wait=False).wait()
    assert ws.load(tmp_path) == {"step": 1}


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_run_on_a_cluster_ends_with_its_save(comm, tmp_path):
    def leave_a_save(comm):
        ws.save(tmp_path, {"table": ws.from_tensor(comm, FULL)}, wait=False)

    with full_disk_on_the_last_rank(comm), pytest.raises(ws.FileError, match="background save"):
        _run_and_stay(leave_a_save, (), "cpu", 60, None)
