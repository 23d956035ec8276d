"""A save or a load never sees half of a write, nor a write half of a load."""

import multiprocessing
import signal
import threading
from unittest import mock

import pytest
import torch

import wholestore as ws
from wholestore.persist.reading.reader import CheckpointReader
from wholestore.persist.writing import part_writer
from wholestore.table.ids.admission import Admission

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.ranks(1)]


def put(table, first):
    """Each row holds its key."""
    keys = torch.arange(first, first + 50)
    table.scatter(keys.float()[:, None], keys)


def full_table(comm):
    put(table := ws.create_keyed_tensor(comm, "cpu", torch.float32, [1], capacity=50), 0)
    return table


def before(owner, name, action):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **k: (action(), real(*a, **k))[1])


@pytest.mark.parametrize("call", ["save", "load", "open"])
def test_a_thread_that_writes_waits_its_turn(comm, tmp_path, call):
    ws.save(tmp_path, things := {"table": full_table(comm)})
    writer = threading.Thread(target=put, args=(things["table"], 100))

    def write_meanwhile():
        writer.start()
        writer.join(0.1)
        assert writer.is_alive()

    middle = (part_writer, "write_data_file") if call == "save" else (CheckpointReader, "verify")
    with before(*middle, write_meanwhile):
        getattr(ws, call)(*((comm, tmp_path) if call == "open" else (tmp_path, things)))
    writer.join()
    for table, first in ((ws.open(comm, tmp_path)["table"], 0), (things["table"], 100)):
        assert table[torch.arange(first, first + 50)][:, 0].tolist() == [*range(first, first + 50)]


@pytest.mark.parametrize("interrupted", ["write", "save"])
def test_a_signal_handler_in_the_middle_of_a_call_is_refused(comm, tmp_path, interrupted):
    ws.save(tmp_path, things := {"table": full_table(comm), "step": 1})
    refused = []

    def handler(*_):
        for call in (
            lambda: ws.save(tmp_path, {"step": 2}),
            lambda: ws.load(tmp_path, things),
            lambda: ws.open(comm, tmp_path),
            lambda: ws.from_files(comm, "x.npy"),
            lambda: ws.full_state_dict(torch.nn.Identity()),
        ):
            with pytest.raises(ws.WholeStoreError, match=r"ws\.StopRequest"):
                call()
            refused.append(call)

    middle = (Admission, "apply") if interrupted == "write" else (part_writer, "write_data_file")
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with before(*middle, lambda: signal.raise_signal(signal.SIGTERM)):
            put(things["table"], 100) if interrupted == "write" else ws.save(tmp_path, things)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert len(refused) >= 5
    assert things["table"].local()[:, 0].equal(things["table"].local_keys().float())
    assert ws.load(tmp_path)["step"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("operation", ["scatter", "scatter_add"])
def test_a_worker_waits_for_a_save(comm, tmp_path, operation):
    table, fork = ws.from_tensor(comm, torch.zeros(4, 2)), multiprocessing.get_context("fork")
    saving, written = fork.Event(), fork.Event()

    def write():
        saving.wait()
        getattr(table, operation)(torch.ones(4, 2), range(4))
        written.set()

    def give_it_time():
        saving.set()
        assert not written.wait(0.2)

    worker = fork.Process(target=write)
    if comm.rank == 1:
        worker.start()
    with before(part_writer.PartWriter, "add", give_it_time):
        ws.save(tmp_path, {"table": table})
    if comm.rank == 1:
        worker.join()
    comm.barrier()
    assert table[:].eq(1).all()
    assert not ws.open(comm, tmp_path)["table"][:].any()
