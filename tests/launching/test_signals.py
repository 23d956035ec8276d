"""A scheduler's signal, or Ctrl-C, reaches the parent of ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import wholestore as ws
from support.forked import ForkedRanks

PREEMPTED = """
import os, signal, time, wholestore as ws

def work(comm, whom):
    with ws.StopRequest(comm, signals=(signal.SIGTERM, signal.SIGUSR2)) as stop:
        comm.barrier()
        if comm.rank == 0:
            os.kill(*whom)
        while not stop.received():
            pass
        time.sleep(0.2)
        return "finished"

def ignore_the_scheduler(comm):
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(100)

print(ws.launch(work, 2, (-os.getpid(), signal.SIGTERM), device="cpu"), flush=True)
with ws.Cluster(1, device="cpu") as cluster:
    for number in (signal.SIGTERM, signal.SIGUSR2):
        print(cluster.run(work, (os.getpid(), number)), flush=True)
    cluster.run(ignore_the_scheduler)
"""


def test_ranks_that_catch_a_signal_finish_and_others_end_with_their_parent():
    command = sys.executable, "-c", PREEMPTED
    done = subprocess.run(
        command, capture_output=True, text=True, start_new_session=True, timeout=90
    )
    assert done.stdout == "['finished', 'finished']\n['finished']\n['finished']\n", done.stderr
    assert done.returncode == -signal.SIGTERM


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr("wholestore.launching.launch.Ranks", ForkedRanks)
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ws.Cluster(2, device="cpu", timeout=60) as started:
        yield started
    for number, handler in before.items():
        signal.signal(number, handler)


def test_the_programs_own_handler_waits_only_for_ranks_that_catch_the_signal(cluster, tmp_path):
    parent, seen = os.getpid(), []

    def work(comm):
        with ws.StopRequest(comm) as stop:
            comm.barrier()
            if comm.rank == 0:
                os.kill(parent, signal.SIGTERM)
            while not stop.received():
                pass
            (tmp_path / str(comm.rank)).touch()

    def go_on_until_the_handler_has_run(comm):
        if comm.rank == 0:
            os.kill(parent, signal.SIGTERM)
        while not (tmp_path / "handled").exists():
            time.sleep(0.01)

    signal.signal(signal.SIGTERM, lambda *_: seen.append(sorted(os.listdir(tmp_path))))
    cluster.run(work)
    assert seen == [["0", "1"]]
    signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "handled").touch())
    cluster.run(go_on_until_the_handler_has_run)


def test_a_rank_that_has_stopped_with_the_others_is_not_signalled(cluster, monkeypatch):
    parent, kill = os.getpid(), os.kill

    def work(comm):
        with ws.StopRequest(comm) as stop:
            comm.barrier()
            if comm.rank == 0:
                os.kill(parent, signal.SIGTERM)
            while not stop.received():
                pass
        return "stopped"

    def kill_and_lose_the_processor(process, number):
        kill(process, number)
        time.sleep(0.3)

    signal.signal(signal.SIGTERM, lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", kill_and_lose_the_processor)
        assert cluster.run(work) == ["stopped", "stopped"]
    assert cluster.run(lambda comm: comm.rank) == [0, 1]


def test_a_signal_after_the_last_question_stops_the_next_run_on_any_ranks(cluster):
    def signalled_late(comm):
        with ws.StopRequest(comm) as stop:
            answer = stop.received()
            if comm.rank == 1:
                signal.raise_signal(signal.SIGTERM)
        return answer

    def ask(comm):
        with ws.StopRequest(comm) as stop:
            return stop.received()

    assert cluster.run(signalled_late) == [False, False]
    cluster.run(lambda comm: None)
    assert cluster.run(ask) == [True, True]
    assert cluster.run(signalled_late) == [False, False]
    assert ws.launch(ask, 1, device="cpu") == [True]
    assert cluster.run(ask) == [False, False]


def train_for_ever(comm):
    embedding = comm.state["embedding"]
    optimizer = ws.optim.SGD(embedding, lr=1)
    while True:
        embedding(torch.arange(8)).sum().backward()
        optimizer.step()


WHAT_THE_RANKS_DO = {
    "train": train_for_ever,
    "sleep": lambda comm: time.sleep(100),
    "wait for one that has returned": lambda comm: comm.rank or comm.barrier(),
    "wait inside torch": lambda comm: torch.distributed.recv(torch.ones(1), 1 - comm.rank),
}


def test_tables_outlive_an_interrupt(cluster):
    parent = os.getpid()

    def set_up(comm):
        table = ws.from_tensor(comm, torch.zeros(8, 2), memory_type="distributed")
        comm.state["embedding"] = ws.Embedding(table)

    def be_interrupted(comm, name):
        comm.barrier()
        if comm.rank == 0:
            threading.Timer(0.1, os.kill, (parent, signal.SIGINT)).start()
        WHAT_THE_RANKS_DO[name](comm)

    def distinct_values(comm):
        torch.distributed.barrier(comm.group)
        return comm.state["embedding"].gather(torch.arange(8)).unique().tolist()

    cluster.run(set_up)
    for name in [*["train"] * 5, *WHAT_THE_RANKS_DO]:
        with pytest.raises(KeyboardInterrupt):
            cluster.run(be_interrupted, name)
        first, second = cluster.run(distinct_values)
        assert first == second, name
        assert len(first) == 1, "some rows have had a step that others have not"
    assert first[0] < 0


def test_a_lone_rank_that_does_nothing_but_write_is_interrupted(cluster):
    parent = os.getpid()

    def write_for_ever(comm):
        table = ws.from_tensor(comm.split(comm.rank), torch.zeros(8))
        ids, values = torch.arange(8), torch.ones(8)
        comm.barrier()
        if comm.rank == 0:
            os.kill(parent, signal.SIGINT)
        while True:
            table.scatter_add(ids, values)

    with pytest.raises(KeyboardInterrupt):
        cluster.run(write_for_ever)
    assert cluster.run(lambda comm: sys.getprofile()) == [None, None]


def test_a_second_interrupt_ends_the_ranks(cluster):
    parent = os.getpid()

    def refuse_to_stop(comm):
        comm.barrier()
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                if comm.rank == 0:
                    os.kill(parent, signal.SIGINT)
                time.sleep(100)

    processes = cluster.run(lambda comm: os.getpid())
    with pytest.raises(KeyboardInterrupt) as raised:
        cluster.run(refuse_to_stop)
    assert raised.value.__notes__ == ["The cluster is closed."]
    assert not any(map(psutil.pid_exists, processes))
