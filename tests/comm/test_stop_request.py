"""All ranks learn of a signal at the same step."""

import multiprocessing
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wholestore as ws
from support import simulator
from support.ranks import record_votes


def test_a_signal_to_one_rank_stops_all_at_the_same_step(comm):
    before, answers = signal.getsignal(signal.SIGTERM), []
    with ws.StopRequest(comm) as stop:
        votes = record_votes(comm)
        for step in range(5):
            if step in (2, 3) and comm.rank == comm.size - 1:  # launchers may repeat the signal
                signal.raise_signal(signal.SIGTERM)
            answers.append(stop.received())
    assert answers == [False, False, True, True, True]
    assert len(votes) == 5
    assert signal.getsignal(signal.SIGTERM) is before
    with pytest.raises(ws.ClosedError, match="request was closed"):
        stop.received()


@pytest.mark.backends("simulated")
def test_asking_leaves_the_gpu_alone(comm):
    with ws.StopRequest(comm) as stop:
        with simulator.counting() as counts:
            stop.received()
        with simulator.counting() as nothing:
            pass
    assert counts == nothing


@pytest.mark.backends("cpu")
def test_requests_overlap_and_close_in_any_order(comm):
    both = signal.SIGTERM, signal.SIGUSR1
    before = list(map(signal.getsignal, both))
    first, second = ws.StopRequest(comm), ws.StopRequest(comm, signals=both)
    signal.raise_signal(signal.SIGUSR1)
    assert (first.received(), second.received()) == (False, True)
    with ws.StopRequest(comm) as third:
        second.close()
        signal.raise_signal(signal.SIGTERM)
        assert first.received()
        first.close()
        assert third.received()
    assert list(map(signal.getsignal, both)) == before


@pytest.mark.backends("cpu")
def test_a_forked_worker_can_still_be_terminated(comm):
    forks = multiprocessing.get_context("fork")
    started = forks.Event()
    with ws.StopRequest(comm) as stop:
        worker = forks.Process(target=lambda: (started.set(), time.sleep(30)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        assert (worker.exitcode, stop.received()) == (-signal.SIGTERM, False)


@pytest.mark.backends("cpu")
def test_a_signal_after_the_last_question_goes_to_the_next_request(comm):
    answers = []
    for block in range(3):
        with ws.StopRequest(comm) as stop:
            answers.append(stop.received())
            if block < 2 and comm.rank == 0:  # the second only repeats what was reported
                signal.raise_signal(signal.SIGTERM)
        comm.barrier()
    assert answers == [False, True, False]


@pytest.mark.backends("cpu")
def test_the_programs_own_handler_gets_a_signal_that_was_not_reported(comm):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    with ws.StopRequest(comm):
        signal.raise_signal(signal.SIGTERM)
        assert seen == []
    with ws.StopRequest(comm) as stop:
        assert not stop.received()
    signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loaders_worker_outlives_the_signal_and_ends_at_its_ranks_word(comm, start):
    init = None if start == "fork" else ws.StopRequest.protect_worker
    loader = torch.utils.data.DataLoader(
        range(99), num_workers=1, multiprocessing_context=start, worker_init_fn=init
    )
    with ws.StopRequest(comm) as stop:
        others, batches = set(multiprocessing.active_children()), iter(loader)
        (worker,) = set(multiprocessing.active_children()) - others
        next(batches)
        subprocess.run(f"kill {os.getpid()} {worker.pid}", shell=True, check=True)
        assert [int(next(batches)) for _ in range(8)] == list(range(1, 9))
        assert stop.received()
    worker.terminate()  # as Python does at exit
    worker.join(30)
    assert worker.exitcode == 0


@pytest.mark.backends("cpu")
def test_a_bad_request_changes_no_handler(comm):
    before = signal.getsignal(signal.SIGTERM)
    for signals in ((), (signal.SIGTERM, signal.SIGKILL), "SIGTERM"):
        with pytest.raises(ws.InvalidValueError, match="that a process can catch"):
            ws.StopRequest(comm, signals=signals)
    with pytest.raises(ws.InvalidValueError, match="'fork' or 'spawn'"):
        ws.StopRequest.protect_worker(0)
    with pytest.raises(ws.InvalidTypeError, match="must be a tuple"):
        ws.StopRequest(comm, signals=signal.SIGTERM)
    with ThreadPoolExecutor() as thread, pytest.raises(ws.InvalidValueError, match="main thread"):
        thread.submit(ws.StopRequest, comm).result()
    assert signal.getsignal(signal.SIGTERM) is before
