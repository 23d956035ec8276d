"""No addition is lost and no row is torn, whoever writes at the same time."""

import os
import signal
import threading
import time

import pytest
import torch

import wholestore as ws
from support.process import fork
from support.ranks import gathered
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.comm.communicator import job_of
from wholestore.memory import write_locks
from wholestore.memory.rows import Rows
from wholestore.table.front.whole_tensor import table_of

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


def add_at_length(table, ids):
    """Long enough that a rank is also overtaken in mid-call where the ranks share a core."""
    ones = torch.ones(len(ids), *table.shape[1:], dtype=table.dtype, device=table.device)
    for _ in range(ROUNDS):
        table.scatter_add(ones, ids)


def with_rows(table, work, *part):
    table_of(table, "table").shards.locks.table_lock.turns(0, 1).with_rows(work, *part)


def several_gpus(comm):
    return len({peer.gpu for peer in job_of(comm, "test").peers} - {None}) > 1


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("width", [1, 40])
def test_ranks_lose_no_addition(comm, width):
    table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [64, width])
    add_at_length(table, torch.arange(64).repeat(1000))
    assert table[:].min() >= 1000 * ROUNDS  # its own, with no barrier
    comm.barrier()
    assert everything(table).unique().tolist() == [2000 * ROUNDS]


@pytest.mark.ranks(2)
@pytest.mark.backends("emulated", "cuda")
def test_gpus_lose_no_addition_to_an_auto_table(comm):
    table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])
    add_slowly(table)
    comm.barrier()
    assert everything(table).tolist() == [2 * ROUNDS] * 4


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_ranks_that_scatter_to_one_row_leave_it_whole(comm, dtype):
    table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [2, 2**18])
    values = torch.full(table.shape, comm.rank, dtype=dtype)
    for _ in range(2 * ROUNDS):
        comm.barrier()
        table.scatter(values, [comm.rank, 1 - comm.rank] if dtype == torch.float16 else [0, 1])
        comm.barrier()
        low, high = table[:].aminmax(dim=1)
        assert low.equal(high)


@pytest.mark.ranks(2)
@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("location", ["cpu", "cuda"])
def test_gpus_that_scatter_to_the_same_rows_leave_them_whole(comm, location):
    table = ws.create_tensor(comm, "chunked", location, torch.float32, [64, 2**13])
    values = torch.full(table.shape, comm.rank, dtype=table.dtype, device=comm.device)
    for _ in range(3):
        comm.barrier()
        table.scatter(values, range(64))
        comm.barrier()
        low, high = table[:].aminmax(dim=1)
        assert low.equal(high)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("write", ["scatter", "scatter_add"])
def test_a_write_waits_for_the_rows_that_another_rank_has_claimed(comm, write):
    if write == "scatter_add" and several_gpus(comm):
        pytest.skip("it is collective there")
    table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [2, 3])

    def hold():
        comm.barrier()
        time.sleep(0.1)
        assert not table[[0]].any()

    if comm.rank == 0:
        with_rows(table, hold)
    else:
        comm.barrier()
        getattr(table, write)(torch.ones(1, 3), [0])
    comm.barrier()
    assert table[[0]].all()


@pytest.mark.ranks(2)
@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("location", ["cpu", "cuda"])
def test_a_gpu_writes_one_part_while_another_gpu_has_the_other(comm, location):
    if not several_gpus(comm):
        pytest.skip("ranks on one GPU write in one part")
    table = ws.create_tensor(comm, "chunked", location, torch.float32, [300, 4])
    ids, values = torch.arange(300).repeat(2), torch.arange(1.0, 2401).view(600, 4)

    def hold():
        comm.barrier()
        deadline = time.monotonic() + 30
        while not table[:].any() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        assert 100 < table[:].any(dim=1).sum() < 200

    if comm.rank == 0:
        with_rows(table, hold, 0, 2)
    else:
        comm.barrier()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(write_locks, "_BYTES_OF_PART", 1000)
            table.scatter(values, ids)
        assert (stats := table.stats()).local_rows + stats.same_host_rows == 600
    comm.barrier()
    assert_same(table[:], values[300:])


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threads", [1, 3])
def test_claimed_writes_keep_the_order_of_their_ids(comm, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    for width, count in (
        (1, 9000),
        (4, 9000),
        (32, 20_000),
        (33, 5000),
        (100, 6000),
        (100, 70),
        (9000, 70),
    ):
        full, ids = random_rows(300, width), random_ids(300, count, seed=0)
        ids[count // 2 :] = ids[count // 2 :].sort().values
        table, values = ws.from_tensor(comm, full), random_rows(count, width, seed=1)
        for given, its_ids in (values, ids), (values.half(), ids.int()):
            if comm.rank == 1:
                table.scatter(given, its_ids)
                table.scatter_add(given, its_ids)
            last = torch.zeros(300, dtype=torch.int64).scatter_reduce(
                0, ids, torch.arange(count), "amax"
            )
            full[ids] = given.float()[last[ids]]
            torch.set_num_threads(1)
            full.index_add_(0, ids, given.float())
            torch.set_num_threads(threads)
            comm.barrier()
            assert_same(table[:], full)
            comm.barrier()
    torch.set_num_threads(before)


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
def test_workers_take_turns_and_a_killed_one_frees_its_rows(comm):
    table, ids = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4]), torch.arange(20_000) % 4
    killed = fork(lambda: with_rows(table, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert os.waitpid(killed, 0)[1] == signal.SIGKILL
    worker = fork(lambda: torch.set_num_threads(1) or add_at_length(table, ids))
    add_at_length(table, ids)
    os.waitpid(worker, 0)
    assert table[:].tolist() == [10_000 * ROUNDS] * 4


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_write_gives_up_on_a_suspended_worker(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_of(comm, "test").channel, "timeout", 0.2)
        table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])
    worker = fork(lambda: with_rows(table, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
    try:
        os.waitpid(worker, os.WUNTRACED)
        with pytest.raises(ws.DeadlineError, match="may be suspended"):
            table.scatter_add([1], [0])
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
    table.scatter_add([1], [0])
    assert table[:].tolist() == [1, 0, 0, 0]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_those_who_wait_for_one_table_hold_up_no_other(comm):
    with pytest.MonkeyPatch.context() as patch:
        stalled = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])
        patch.setattr(job_of(comm, "test").channel, "timeout", 0.2)
        other = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])
    holder = fork(lambda: with_rows(stalled, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
    os.waitpid(holder, os.WUNTRACED)
    waiter = fork(lambda: stalled.scatter_add([1], [0]))
    try:
        while not table_of(stalled, "table").shards.locks.table_lock.worker_has_written:
            time.sleep(0.01)
        time.sleep(0.07)
        os.kill(waiter, signal.SIGSTOP)  # as by Ctrl-Z, so that no clock has to show the delay
        os.waitpid(waiter, os.WUNTRACED)
        other.scatter_add([1], [0])
    finally:
        for worker in holder, waiter:
            os.kill(worker, signal.SIGKILL)
            os.waitpid(worker, 0)
    stalled.scatter_add([1], [1])
    assert (other[:].tolist(), stalled[:].tolist()) == ([1, 0, 0, 0], [0, 1, 0, 0])


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_wait_runs_signal_handlers_and_then_goes_on_or_ends(comm, threads):
    table, ids = ws.create_tensor(comm, "auto", "cpu", torch.int64, [500]), torch.arange(100_000)
    ids, ones = ids % 500, torch.ones_like(ids)
    worker = fork(lambda: with_rows(table, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
    os.waitpid(worker, os.WUNTRACED)

    def add_with_handler(handler):
        before = signal.signal(signal.SIGUSR1, handler)
        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
        timer.start()
        try:
            table.scatter_add(ones, ids)
        finally:
            timer.join()
            signal.signal(signal.SIGUSR1, before)

    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with pytest.raises(KeyboardInterrupt):
            add_with_handler(signal.default_int_handler)
        add_with_handler(lambda *_: os.kill(worker, signal.SIGCONT))
    finally:
        torch.set_num_threads(threads_before)
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
    assert table[:].unique().tolist() == [200]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_resize_leaves_no_worker_with_the_old_rows(comm):
    table = ws.create_tensor(comm, "auto", "cpu", torch.int64, [4])

    def pause():
        os.kill(os.getpid(), signal.SIGSTOP)

    def begin_late():
        pause()
        with pytest.raises(ws.BackendError, match="resized"):
            table.scatter_add([1], [1])
        os._exit(7)

    early, late = fork(lambda: (table.scatter_add([1], [0]), pause())), fork(begin_late)
    try:
        for worker in early, late:
            os.waitpid(worker, os.WUNTRACED)
        with pytest.raises(ws.InvalidValueError, match="end the workers"):
            table.resize(5)
        os.kill(early, signal.SIGCONT)
        os.waitpid(early, 0)
        early = None
        table.resize(5)
    finally:
        for worker in filter(None, (early, late)):
            os.kill(worker, signal.SIGCONT)
    assert os.waitstatus_to_exitcode(os.waitpid(late, 0)[1]) == 7
    os.waitpid(fork(lambda: table.scatter_add([1], [4])), 0)
    assert table[:].tolist() == [1, 0, 0, 0, 1]
