"""`launch` and `Cluster`, also in a real Jupyter kernel."""

import os
import sys
import time

import psutil
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.forked import ForkedRanks
from support.graphs import skewed_edges


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr("wholestore.launching.launch.Ranks", ForkedRanks)
    with ws.Cluster(3, device="cpu", timeout=60) as started:
        yield started


def set_up(comm):
    table = ws.from_tensor(comm, torch.arange(30.0), memory_type="distributed")
    graph = ws.Graph.from_edges(comm, *skewed_edges(30, 99), num_nodes=30)
    loader = ws.NodeLoader(
        ws.NeighborSampler(graph, [2]), range(30), batch_size=2, features={"x": table}
    )
    pair = comm.split(comm.rank // 2)
    shared = ws.from_local(pair, torch.tensor([comm.rank]), memory_type="distributed")
    comm.state.update(table=table, loader=loader, shared=shared, model=torch.nn.Linear(1, 1))


def use_everything(comm):
    state = comm.state
    DistributedDataParallel(state["model"])(torch.ones(1)).backward()
    assert all(batch.x.equal(batch.n_id.float()) for batch in state["loader"])
    assert state["shared"][:].tolist() == [[0, 1], [2]][comm.rank // 2]
    assert ws.from_tensor(comm, torch.ones(3), memory_type="distributed")[[2]] == 1
    return state["table"][[29, 0]].tolist()


WHAT_THE_OTHERS_DO = {
    "nothing": lambda comm: None,
    "gather": lambda comm: comm.state["table"][[1]],
    "gather in a pair": lambda comm: comm.state["shared"][:],
    "create": lambda comm: ws.from_tensor(comm, torch.ones(3)),
    "prefetch": lambda comm: list(comm.state["loader"]),
    "DDP": lambda comm: DistributedDataParallel(comm.state["model"]),
    "compute": lambda comm: time.sleep(100),
}


def test_tables_outlive_an_error_on_one_rank(cluster):
    def fail_on_rank_one(comm, others):
        if comm.rank == 1:
            raise KeyError("a typo")
        WHAT_THE_OTHERS_DO[others](comm)

    cluster.run(set_up)
    for others in WHAT_THE_OTHERS_DO:
        with pytest.raises(KeyError, match="a typo") as raised:
            cluster.run(fail_on_rank_one, others)
        assert raised.value.__notes__[-1].startswith("On rank 1")
        assert cluster.run(use_everything) == [[29, 0]] * 3, others
    assert len(set(cluster.run(lambda comm: comm.state["loader"].epoch))) == 1
    with pytest.raises(TypeError, match="WholeTensor belongs to its job"):
        cluster.run(lambda comm: comm.state["table"])
    assert cluster.run(use_everything) == [[29, 0]] * 3


def test_ranks_see_the_callers_command_line(cluster, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.5"])
    assert cluster.run(lambda comm: sys.argv) == [["train.py", "--lr", "0.5"]] * 3


def test_a_function_may_use_torchs_settings(cluster):
    def setting(comm):
        return torch.backends.cudnn.benchmark

    assert cluster.run(setting) == [False] * 3


def test_a_failed_runs_gradients_are_dropped(cluster):
    def step(comm, fails):
        if not comm.state:
            embedding = ws.Embedding(ws.from_tensor(comm, torch.zeros(4, 1)))
            comm.state.update(embedding=embedding, optimizer=ws.optim.SGD(embedding, lr=1))
        comm.state["embedding"]([3]).sum().backward()
        assert comm.rank != fails
        comm.state["optimizer"].step()
        return comm.state["embedding"].gather([3]).item()

    with pytest.raises(AssertionError):
        cluster.run(step, 1)
    assert cluster.run(step, None) == [-1] * 3


def test_a_dead_rank_closes_the_cluster(cluster):
    processes = cluster.run(lambda comm: os.getpid())
    with pytest.raises(ws.CommunicationError, match="rank 2 ended with status 3"):
        cluster.run(lambda comm: os._exit(3) if comm.rank == 2 else comm.barrier())
    assert not any(map(psutil.pid_exists, processes))
    with pytest.raises(ws.ClosedError):
        cluster.run(print)


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, cell, interrupt_at=None):
        """All that the cell shows."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))
            shown.extend(content.get("traceback", ()))
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(cell, output_hook=show, timeout=120, stop_on_error=False)
        return "".join(shown)

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


CELL = """
def work(comm):
    table = comm.state["t"]
    print("rank", comm.rank, "has", table)
    return {}
"""


def test_in_a_jupyter_kernel(kernel):
    kernel.run("import time, torch, wholestore as ws\ncluster = ws.Cluster(2, device='cpu')")
    kernel.run("cluster.run(lambda c: c.state.update(t=ws.from_tensor(c, torch.arange(4))))")
    kernel.run(CELL.format("1 // (1 - comm.rank), comm.barrier()"))
    shown = kernel.run("cluster.run(work)")
    assert "rank 1 has WholeTensor(shape=(4,), dtype=torch.int64, chunked on cpu" in shown
    for text in ("ZeroDivisionError", "On rank 1", "in work", "return 1 // (1 - comm.rank)"):
        assert text in shown
    kernel.run(CELL.format("table[3].item(), comm.barrier()"))
    assert kernel.run("cluster.run(work)").endswith("[(3, None), (3, None)]")

    kernel.run("def hang(comm): time.sleep(99) if comm.rank else (print('waits'), comm.barrier())")
    assert "KeyboardInterrupt" in kernel.run("cluster.run(hang)", interrupt_at="waits")
    assert kernel.run("cluster.run(work)").endswith("[(3, None), (3, None)]")
    kernel.run("cluster.close()")
    cell = "ws.launch(hang, 2, device='cpu')"
    assert "KeyboardInterrupt" in kernel.run(cell, interrupt_at="waits")
    assert kernel.children() == []
    shown = kernel.run("ws.launch(lambda comm: print('again') or comm.size, 1, device='cpu')")
    assert shown == "again\n[1]"
