"""Calls never interleave: another thread waits, and a signal handler is refused."""

import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.process import fork
from wholestore.bindings.section import Section, main_thread_is_inside
from wholestore.comm.communicator import job_of
from wholestore.table.front.whole_tensor import table_of

SIGNAL = signal.SIGUSR1


@contextmanager
def handling(handler):
    before = signal.signal(SIGNAL, handler)
    try:
        yield
    finally:
        signal.signal(SIGNAL, before)


@contextmanager
def at_each_event(action):
    """Calls `action` wherever Python could run a handler: as functions begin, and after calls."""

    def profile(frame, event, argument):
        if event in ("call", "c_return"):
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class CtrlCAfter:
    """An action for `at_each_event`."""

    def __init__(self, events):
        self.events_left = events

    def __call__(self):
        self.events_left -= 1
        if self.events_left == 0:
            raise KeyboardInterrupt


def handlers(call):
    def plain(number, frame):
        call()

    def forgetful(number, frame):
        del number, frame
        call()

    def once(*arguments):
        signal.signal(SIGNAL, signal.SIG_IGN)
        call()

    class Callback:
        def __call__(self, extra, number, frame):
            del number, frame
            call()

    return [plain, forgetful, once, lambda *_: call(), functools.partial(Callback(), 1)]


def test_any_kind_of_handler_is_refused_inside_a_section_and_may_nest_outside():
    section, other, outcomes = Section(), Section(), []

    def save():
        try:
            with other("save"):
                (lambda: nested(other))()
            outcomes.append("saved")
        except ws.WholeStoreError as error:
            outcomes.append(str(error))

    def nested(section):
        with section("vote"):
            pass

    for handler in handlers(save):
        with handling(handler), section("step"):
            signal.raise_signal(SIGNAL)
            nested(section)  # as from a user's `state_dict`
        with handling(handler):
            signal.raise_signal(SIGNAL)
        assert outcomes.pop() == "saved"
        assert all(word in outcomes[0] for word in ("save:", "middle of step", "ws.StopRequest"))
        outcomes.clear()


def test_a_thread_gets_its_turn_beside_one_that_never_rests():
    section, stop, inside = Section(), threading.Event(), []

    def work():
        while not stop.is_set():
            with section("scatter"):
                inside.append(1)
                time.sleep(0)
                inside.pop()

    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(20):
            with section("save"):
                time.sleep(0)
                assert not inside
    finally:
        stop.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    section = Section()
    with section("save"):
        results = []

        def fork_here():
            if (child := os.fork()) == 0:
                signal.alarm(20)
                with section("scatter"):
                    os._exit(0)
            results.append(os.waitpid(child, 0)[1])

        (thread := threading.Thread(target=fork_here)).start()
        thread.join()
    assert results == [0]


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_handler_never_sees_half_of_a_call_and_does_not_harm_it(comm):
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, [1], capacity=4)
    embedding, seen = ws.Embedding(table), set()
    optimizer = ws.optim.SGD(embedding, lr=0.0)

    def handler(number, frame):
        try:
            with job_of(comm, "test").section("save"):
                seen.add(table.local()[:, 0].equal(table.local_keys().float()))
        except ws.BackendError:
            seen.add("refused")

    with handling(handler), at_each_event(lambda: signal.raise_signal(SIGNAL)):
        for keys in torch.arange(1, 7).split(3):
            table.scatter(keys.float()[:, None], keys)
        embedding([6]).sum().backward()
        optimizer.step()
        table.remove([4])
    assert seen == {True, "refused"}
    assert table[[4, 5, 6]].flatten().tolist() == [0, 5, 6]


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_ctrl_c_anywhere_in_a_step_leaves_the_grad_mode_and_frees_the_section(comm):
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [4, 2])
    optimizer = ws.optim.SGD(embedding)

    for moment in range(1, 10_000):
        optimizer.zero_grad()
        embedding([1]).sum().backward()
        ctrl_c = CtrlCAfter(moment)
        try:
            with at_each_event(ctrl_c):
                ws.optim.clip_grad_norm_(embedding, 1.0) if moment < 20 else optimizer.step()
        except (KeyboardInterrupt, ws.WholeStoreError):
            assert torch.is_grad_enabled()
        if ctrl_c.events_left > 0:
            break
    assert moment > 50
    (thread := threading.Thread(target=comm.barrier, daemon=True)).start()
    thread.join(20)
    assert not thread.is_alive()


def in_torchs_step(comm, action):
    """A table of zeros, and a step of torch's that subtracts 1 and calls `action` in its middle."""

    def update(parameters, gradients, *_, **__):
        new = parameters[0] - gradients[0]
        action()
        parameters[0].copy_(new)

    def step():
        embedding([0, 1]).sum().backward()
        with mock.patch("torch.optim.sgd.sgd", update):
            optimizer.step()

    embedding = ws.Embedding(ws.create_tensor(comm, "chunked", "cpu", torch.float32, [2, 1]))
    optimizer = torch.optim.SGD(embedding.parameters())
    return embedding.table, step


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1, 2)
def test_a_thread_waits_for_a_step_of_torchs_optimizer(comm):
    def add_meanwhile():
        threads.submit(table.scatter_add, torch.full((2, 1), 10.0), [0, 1])
        time.sleep(0.1)

    table, step = in_torchs_step(comm, add_meanwhile)
    with ThreadPoolExecutor() as threads:
        step()
    comm.barrier()
    assert table[:].tolist() == [[10 * comm.size - 1]] * 2


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_handler_cannot_save_half_of_torchs_step_but_may_take_a_whole_one(comm, tmp_path):
    def save(*_):
        with pytest.raises(ws.BackendError, match="middle of step"):
            ws.save(tmp_path, {"table": table})

    table, step = in_torchs_step(comm, lambda: signal.raise_signal(SIGNAL))
    with handling(save):
        step()
    other, undisturbed_step = in_torchs_step(comm, lambda: None)
    with handling(lambda *_: undisturbed_step()):
        signal.raise_signal(SIGNAL)
    assert table[:].tolist() == other[:].tolist() == [[-1], [-1]]


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_step_of_torchs_that_has_failed_holds_up_nobody(comm):
    table, step = in_torchs_step(comm, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step()
    assert not main_thread_is_inside()
    (thread := threading.Thread(target=table.scatter_add, args=([[1.0]], [0]), daemon=True)).start()
    thread.join(20)
    assert table[:].tolist() == [[1], [0]]


class OfOnesOwn(torch.optim.Optimizer):
    """Its weight is swapped for a copy of the rows."""

    def __init__(self, parameters, in_the_middle=lambda: None):
        super().__init__(parameters, {})
        self.in_the_middle = in_the_middle

    def step(self):
        self.in_the_middle()
        (weight,) = {*self.param_groups[0]["params"]}
        weight.data.sub_(weight.grad)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [OfOnesOwn, functools.partial(torch.optim.SGD, lr=1)])
def test_ctrl_c_anywhere_in_torchs_step_leaves_a_table_that_trains_and_holds_no_lock(comm, kind):
    embedding = ws.Embedding(ws.create_tensor(comm, "auto", "cpu", torch.float32, [4, 2]))
    optimizer, table = kind(embedding.parameters()), embedding.table
    os.waitpid(fork(lambda: None), 0)  # which might have been a worker
    locks = table_of(table, "table").shards.locks.table_lock.file.path.descriptor

    for moment in range(1, 10_000):
        optimizer.zero_grad()
        embedding([1]).sum().backward()
        ctrl_c, before = CtrlCAfter(moment), table[1]
        with suppress(KeyboardInterrupt, ws.WholeStoreError), at_each_event(ctrl_c):
            optimizer.step()
        torch.set_grad_enabled(True)  # which torch's own steps may leave off
        assert embedding.table is table
        assert optimizer.param_groups[0]["params"][0] is embedding.weight
        assert not main_thread_is_inside()
        assert "POSIX" not in Path(f"/proc/self/fdinfo/{locks}").read_text()
        if ctrl_c.events_left > 0:
            break
    assert moment > 50
    assert table[1].equal(before - 1)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_only_the_thread_that_steps_sees_a_weight_as_a_copy(comm):
    embedding = ws.Embedding(ws.create_tensor(comm, "auto", "cpu", torch.float32, [2, 1]))
    weight, found = embedding.weight, []

    def in_child():
        os._exit(7 + int(embedding.table[0]))

    def refuse(*_):
        with pytest.raises(ws.BackendError, match="middle of step"):
            _ = embedding.table

    def use_meanwhile():
        assert weight.gather(0, torch.tensor([[1]])).tolist() == [[0]]
        assert os.waitpid(threads.submit(fork, in_child).result(), 0)[1] == 7 << 8
        assert threads.submit(embedding.gather, [0]).result().tolist() == [[0]]
        for use in lambda: embedding.table[[0]], lambda: weight.gather([0]), lambda: weight[[0]]:
            found.append(threads.submit(use))
        with handling(refuse):
            signal.raise_signal(SIGNAL)
        time.sleep(0.1)

    embedding([0]).sum().backward()
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = OfOnesOwn([weight, weight], use_meanwhile)
    with ThreadPoolExecutor(4) as threads:
        optimizer.step()
    assert [each.result().tolist() for each in found] == 3 * [[[-1]]]


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_closure_that_an_optimizer_keeps_takes_no_turn_later(comm):
    class Keeping(OfOnesOwn):
        def step(self, closure):
            self.closure = closure

    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [2, 1])
    (optimizer := Keeping(embedding.parameters())).step(lambda: 5)
    assert optimizer.closure() == 5
    assert not main_thread_is_inside()
    assert embedding.table.shape == (2, 1)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_step_that_waits_for_a_thread_that_waits_for_it_does_not_hang(comm):
    table, step = in_torchs_step(comm, lambda: threads.submit(comm.barrier).result())
    with (
        ThreadPoolExecutor() as threads,
        mock.patch.object(job_of(comm, "test").channel, "timeout", 0.1),
        pytest.raises(ws.DeadlineError, match="middle of step"),
    ):
        step()
    assert not table[:].any()
