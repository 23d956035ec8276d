"""No addition is lost, whoever adds at the same time."""

import os
import signal
import time

import pytest
import torch

import wholestore as ws
from support.ranks import gathered
from support.values import everything
from wholestore.comm.communicator import job_of
from wholestore.memory.rows import Rows

ROUNDS = 20


def slowly(self, ids, values):
    """Reads, waits and writes, so that two at a time are sure to lose one."""
    sums = self.take(ids) + values
    time.sleep(1e-3)
    self.scatter(ids, sums, assume_unique=False)


def add_slowly(table):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rows, "add", slowly)
        for _ in range(ROUNDS):
            table.scatter_add(torch.ones(4, dtype=torch.int64), range(4))


def several_gpus(comm):
    return len({peer.gpu for peer in job_of(comm, "test").peers} - {None}) > 1


@pytest.mark.ranks(2)
def test_ranks_lose_no_addition_to_an_auto_table(comm):
    table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])
    add_slowly(table)
    assert table[:].min() >= ROUNDS  # its own, with no barrier
    comm.barrier()
    assert everything(table).tolist() == [2 * ROUNDS] * 4


@pytest.mark.ranks(2)
def test_a_mapped_table_adds_one_sidedly_unless_gpus_differ(comm):
    table = ws.create_tensor(comm, "chunked", "cpu", torch.int64, [4])
    if several_gpus(comm):
        with pytest.raises(ws.InvalidValueError, match="collective=True"):
            table.scatter_add([1], [0])
        table.scatter_add([comm.rank], [0], collective=True)
    elif comm.rank == 1:
        table.scatter_add([1], [0])
    comm.barrier()
    assert gathered(comm, table[0].item()) == [1, 1]


@pytest.mark.ranks(2)
@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("location", ["cpu", "cuda"])
def test_ranks_that_share_a_card_take_turns(comm, location):
    job = job_of(comm, "test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "peers", [peer._replace(gpu=job.peers[0].gpu) for peer in job.peers])
        table = ws.create_tensor(comm, "chunked", location, torch.int64, [4])
    add_slowly(table)
    comm.barrier()
    assert everything(table).tolist() == [2 * ROUNDS] * 4


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_workers_take_turns_and_a_killed_one_frees_the_lock(comm):
    table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])

    def die_adding():
        Rows.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        table.scatter_add([1], [0])

    def start(work):
        if (child := os.fork()) == 0:
            try:
                work()
            finally:
                os._exit(0)
        return child

    assert os.waitpid(start(die_adding), 0)[1] == signal.SIGKILL
    worker = start(lambda: add_slowly(table))
    add_slowly(table)
    os.waitpid(worker, 0)
    assert table[:].tolist() == [2 * ROUNDS] * 4
