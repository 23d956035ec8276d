"""A worker's write is never lost to the ranks' collective calls, nor undoes one."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.process import fork
from support.ranks import gathered
from support.values import assert_same, everything, random_rows
from support.wholegraph import embedding_of, write_parts
from wholestore.compat import wholegraph as wgth
from wholestore.compat.wholegraph.tensor import window_of
from wholestore.memory.rows import Rows
from wholestore.memory.table_lock import TableLock

FULL, ALL = random_rows(8, 3), torch.arange(8)


def add_ones(table):
    torch.set_num_threads(1)  # a fork has none of OpenMP's
    table.scatter_add(torch.ones(table.shape), torch.arange(len(table)))


def suspended_before_storing(rows, ids, values, adds, turns):
    def write():
        sums = rows.take(ids) + values
        os.kill(os.getpid(), signal.SIGSTOP)
        rows.scatter(ids, sums, assume_unique=False)

    return lambda: turns.with_rows(write)


@contextlib.contextmanager
def worker_in_mid_write(comm, table, resumes_after=None):
    """The last rank's worker has read all rows to add 1, and has stored none."""
    comm.barrier()
    with contextlib.ExitStack() as stack:
        if comm.rank == comm.size - 1:
            with mock.patch.object(Rows, "prepare_write", suspended_before_storing):
                worker = fork(lambda: add_ones(table))
            os.waitpid(worker, os.WUNTRACED)
            stack.callback(os.waitpid, worker, 0)
            stack.callback(os.kill, worker, signal.SIGCONT)
        comm.barrier()
        if comm.rank == comm.size - 1 and resumes_after:
            (timer := threading.Timer(resumes_after, os.kill, (worker, signal.SIGCONT))).start()
            stack.callback(timer.join)
        yield
    comm.barrier()


def stepping(make_optimizer):
    def prepare(embedding, folder):
        optimizer = make_optimizer(embedding.parameters(), lr=0.5)
        embedding(ALL).sum().backward()
        return optimizer.step

    return prepare


def loading(embedding, folder):
    ws.save(folder, {"rows": ws.from_tensor(ws.init(), 2 * FULL)})
    return lambda: ws.load(folder, {"rows": embedding.table})


def resetting(embedding, folder):
    return lambda: embedding.reset_parameters(init=torch.nn.init.ones_)


class OfOnesOwn(torch.optim.Optimizer):
    """It gets a copy of all rows, since it might mix them."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=self.param_groups[0]["lr"])


# What prepares each call, and the rows after a worker's addition and that call.
CHANGES = {
    "a row optimizer": (stepping(ws.optim.SGD), FULL + 1 - 0.5),
    "torch's optimizer": (stepping(torch.optim.SGD), FULL + 1 - 0.5),
    "any optimizer": (stepping(OfOnesOwn), FULL + 1 - 0.5),
    "mul_": (lambda it, _: lambda: it.weight.data.mul_(2), (FULL + 1) * 2),
    "scatter_add": (
        lambda it, _: lambda: it.table.scatter_add(FULL / ws.init().size, ALL, collective=True),
        FULL + 1 + FULL,
    ),
    "reset_parameters": (resetting, torch.ones_like(FULL)),
    "load": (loading, 2 * FULL),
    "load_state_dict": (lambda it, _: lambda: it.load_state_dict({"weight": -FULL}), -FULL),
}


def embedding_on_host(comm):
    return ws.Embedding(ws.from_tensor(comm, FULL, memory_type="chunked", memory_location="cpu"))


@pytest.mark.ranks(1, 2)
def test_a_change_by_the_owners_waits_for_a_workers_write(comm, tmp_path):
    for name, (prepare, expected) in CHANGES.items():
        change = prepare(embedding := embedding_on_host(comm), tmp_path)
        with worker_in_mid_write(comm, embedding.table, resumes_after=0.05):
            change()
        torch.testing.assert_close(everything(embedding.table), expected, msg=name)


@pytest.mark.ranks(1, 2)
def test_all_ranks_give_up_on_a_suspended_worker_and_may_try_again(comm, tmp_path):
    def impatient(lock, file, table, timeout, create=TableLock.__init__):
        create(lock, file, table, 0.02 + 0.02 * comm.rank)

    for name, (prepare, expected) in CHANGES.items():
        with mock.patch.object(TableLock, "__init__", impatient):
            embedding = embedding_on_host(comm)
        change = prepare(embedding, tmp_path)
        with worker_in_mid_write(comm, embedding.table):
            with pytest.raises(ws.DeadlineError, match="may be suspended"):
                change()
            assert_same(everything(embedding.table), FULL)
            comm.barrier()
        change()
        torch.testing.assert_close(everything(embedding.table), expected, msg=name)


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("wait", [True, False])
def test_a_save_waits_for_a_workers_write(comm, tmp_path, wait):
    table = embedding_on_host(comm).table
    with worker_in_mid_write(comm, table, resumes_after=0.05):
        ws.save(tmp_path, {"rows": table}, wait=wait)
    assert_same(everything(ws.open(comm, tmp_path)["rows"]), FULL + 1)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_collective_copy_waits_for_a_workers_write(comm):
    for copy in (
        lambda it: everything(it.table.clone()),
        lambda it: ws.full_state_dict(it).get("weight"),
        lambda it: getattr(ws.unshard(it), "weight", None),
    ):
        with worker_in_mid_write(comm, (embedding := embedding_on_host(comm)).table, 0.05):
            rows = copy(embedding)
        if comm.rank == 0:
            assert_same(rows.detach(), FULL + 1)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_line_search_does_not_undo_what_a_worker_or_a_thread_adds(comm):
    def add_to_last_row():
        torch.set_num_threads(1)
        table.scatter_add(torch.ones(1, 3), [7])

    def closure():
        optimizer.zero_grad()
        (loss := embedding([0]).sub(5).square().sum()).backward()
        workers.append(fork(add_to_last_row))
        threads.submit(table.scatter_add, torch.ones(1, 3), [7])
        time.sleep(0.05)
        return loss

    embedding, workers = embedding_on_host(comm), []
    (table := embedding.table).local().zero_()
    comm.barrier()
    optimizer = torch.optim.LBFGS(embedding.parameters(), line_search_fn="strong_wolfe")
    with ThreadPoolExecutor() as threads:
        optimizer.step(closure)
    for worker in workers:
        os.waitpid(worker, 0)
    comm.barrier()
    assert len(workers) > 2
    assert table[7].tolist() == [2 * len(workers) * comm.size] * 3
    torch.testing.assert_close(table[0], torch.full((3,), 5.0))


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_wholegraphs_step_and_files_wait_too(comm, tmp_path):
    embedding = embedding_of(FULL, ("chunked", "cpu"))
    optimizer = wgth.create_wholememory_optimizer(embedding, "sgd", {})
    tensor = embedding.get_embedding_tensor()
    embedding.add_gradients(ALL, torch.ones_like(FULL))
    embedding.need_apply = True
    with worker_in_mid_write(comm, window_of(tensor).table, resumes_after=0.05):
        optimizer.step(0.25)
    torch.testing.assert_close(tensor.gather(ALL), FULL + 1 - 0.5)
    if comm.rank == 0:
        write_parts(tmp_path / "x", -FULL, 2)
    with worker_in_mid_write(comm, window_of(tensor).table, resumes_after=0.05):
        tensor.from_file_prefix(str(tmp_path / "x"))
    assert_same(tensor.gather(ALL), -FULL)
    with worker_in_mid_write(comm, window_of(tensor).table, resumes_after=0.05):
        tensor.to_file_prefix(str(tmp_path / "y"))
    own = torch.from_file(str(tmp_path / f"y_part_{comm.rank}_of_2"), size=12).view(4, 3)
    assert_same(own, (1 - FULL).chunk(2)[comm.rank])


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_step_waits_for_no_other_table(comm):
    embeddings = [embedding_on_host(comm) for _ in range(3)]
    optimizer = ws.optim.SGD(embeddings[::2], lr=0.5)
    sum(embedding(ALL).sum() for embedding in embeddings[::2]).backward()
    with worker_in_mid_write(comm, embeddings[1].table):
        optimizer.step()
    for embedding, change in zip(embeddings, (-0.5, 1, -0.5), strict=True):
        assert_same(everything(embedding.table), FULL + change)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("kind", [ws.optim.SGD, torch.optim.SGD], ids=["rows", "torch"])
def test_workers_that_never_rest_lose_nothing_and_let_the_steps_through(comm, kind):
    embedding = ws.Embedding(ws.create_tensor(comm, "chunked", "cpu", torch.float32, [2000, 64]))
    optimizer, table = kind(embedding.parameters(), lr=1), embedding.table
    calls, stop = ws.create_tensor(comm, "chunked", "cpu", torch.int64, [1]), torch.zeros(1)
    stop.share_memory_()

    def add_until_stopped():
        while not stop:
            add_ones(table)
            calls.scatter_add([1], [0])

    workers = [fork(add_until_stopped) for _ in range(2)]
    try:
        steps = 0
        while steps < 20 or min(gathered(comm, calls[0].item())) < 40:
            embedding(torch.arange(2000)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
    finally:
        stop += 1
        for worker in workers:
            os.waitpid(worker, 0)
    comm.barrier()
    assert table[:].unique().tolist() == [calls[0].item() - steps]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_workers_write_again_after_a_step_of_torchs_has_failed(comm):
    embedding = embedding_on_host(comm)
    optimizer = torch.optim.SGD(embedding.parameters(), lr=0.5)
    embedding(ALL).sum().backward()
    os.waitpid(fork(lambda: None), 0)
    with (
        mock.patch("torch.optim.sgd.sgd", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        optimizer.step()
    os.waitpid(fork(lambda: add_ones(embedding.table)), 0)
    assert_same(embedding.table[:], FULL + 1)


@pytest.mark.ranks(1)
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("work", ["step", "scatter_add"])
def test_a_cuda_graph_and_a_worker_do_not_both_change_a_table(comm, work):
    ids, ones = ALL.to(comm.device), torch.ones_like(FULL).to(comm.device)

    def prepared():
        optimizer = ws.optim.SGD(embedding := embedding_on_host(comm), lr=1)

        def add():
            if work == "scatter_add":
                return embedding.table.scatter_add(ones, ids)
            (-embedding(ids)).sum().backward()
            return optimizer.step()

        add()
        comm.barrier()
        return embedding.table, add

    def refused_in_a_worker():
        assert_same(table.local()[:], FULL + 1 + 1)
        with pytest.raises(ws.InvalidValueError, match="CUDA graph"):
            add_ones(table)
        os._exit(7)

    table, add = prepared()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add()
    graph.replay()
    comm.barrier()
    assert os.waitstatus_to_exitcode(os.waitpid(fork(refused_in_a_worker), 0)[1]) == 7

    table, add = prepared()
    os.waitpid(fork(lambda: add_ones(table)), 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ones.mul_(1)  # torch warns of an empty graph
        with pytest.raises(ws.InvalidValueError, match="worker process"):
            add()
    assert_same(everything(table), FULL + 1 + 1)
