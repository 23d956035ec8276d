"""Ranks that die, stop, are interrupted or run short. Those that are hurt are started afresh."""

import gc
import os
import resource
import signal
import socket
import threading
import time
from unittest import mock

import psutil
import pytest
import torch

import wholestore as ws
from support.forked import ForkedRanks
from support.process import left_in_dev_shm, open_descriptors, segment_bytes, table_descriptors
from support.ranks import gathered, on_hosts
from wholestore.comm.mailbox import HostMailbox
from wholestore.memory import segment_file as descriptors


@pytest.fixture(autouse=True)
def time_for_survivors(monkeypatch):
    """Their parent would end them 2 s after a death, which on a busy machine cuts their report."""
    monkeypatch.setattr("wholestore.launching.ranks._GRACE_SECONDS", 20)


OPERATIONS = {
    "create": lambda comm, emb, opt, path: ws.from_tensor(
        comm, torch.ones(9), memory_location="cpu"
    ),
    "gather": lambda comm, emb, opt, path: emb.gather([0, 5, 8]),
    "step": lambda comm, emb, opt, path: opt.step(),
    "save": lambda comm, emb, opt, path: ws.save(path, {"emb": emb}),
}


def killed_in(operation, rounds, path, hosts):
    """Rank 1 dies as it is about to take the operation's round of that number in the mailbox."""
    with on_hosts(hosts):
        comm = ws.init(device="cpu", timeout=60)
    embedding = ws.create_embedding(comm, "distributed", "cpu", torch.float32, [9, 2])
    optimizer = ws.optim.SGD(embedding)
    embedding([0, 5, 8]).sum().backward()
    left = iter(range(rounds))

    def or_die(method):
        def call(*arguments):
            if next(left, None) is None and comm.rank == 1:
                signal.raise_signal(signal.SIGKILL)
            return method(*arguments)

        return call

    began = time.monotonic()
    dying = {name: or_die(getattr(HostMailbox, name)) for name in ("all_gather", "start")}
    with mock.patch.multiple(HostMailbox, **dying):
        with pytest.raises(ws.CommunicationError, match="lost the connection") as raised:
            OPERATIONS[operation](comm, embedding, optimizer, path)
        seconds, message = time.monotonic() - began, str(raised.value)
    del raised
    with pytest.raises(ws.CommunicationError, match="earlier"):
        comm.barrier()
    ws.finalize()
    gc.collect()
    left_behind = segment_bytes(), table_descriptors()[0]
    path.with_name(f"{comm.rank}.txt").write_text(f"{seconds < 10} {left_behind} {message}")


ROUNDS = {"create": (1, 6, 12), "gather": (0, 1, 2), "step": (1, 2), "save": (1, 4)}


# Rank 1 is one of a host, a host's speaker, the neighbour of one, and a host by itself.
@pytest.mark.parametrize(
    ("operation", "hosts"),
    [
        *((operation, "aaa") for operation in OPERATIONS),
        *(("step", h) for h in ("abb", "aab", "abc")),
    ],
)
def test_the_others_outlive_a_killed_rank(operation, hosts, tmp_path):
    files = os.listdir("/dev/shm")
    for rounds in ROUNDS[operation]:
        with ForkedRanks(3) as ranks, pytest.raises(ws.CommunicationError, match="1 ended with"):
            ranks.run(killed_in, operation, rounds, tmp_path / "saved", hosts, limit=60)
        reports = [tmp_path / f"{rank}.txt" for rank in (0, 2)]
        texts = [report.read_text() for report in reports]
        assert all(text.startswith("True (0, 0)") for text in texts), texts
        assert all("to rank 1, which exited" in text for text in texts), texts
        for report in reports:
            report.unlink()
    assert not left_in_dev_shm(files)


@pytest.mark.parametrize("hosts", ["aaa", "aab", "abb"])
def test_a_rank_that_is_killed_in_the_middle_of_a_vote_is_named(hosts, tmp_path):
    def die_while_waiting():
        with on_hosts(hosts):
            comm = ws.init(device="cpu", timeout=60)
        victim = psutil.Process(gathered(comm, os.getpid())[1])
        if comm.rank == 0:  # once the victim has posted its ballot
            time.sleep(0.3)
            victim.kill()
        with pytest.raises(ws.CommunicationError) as raised:  # noqa: PT012
            comm.barrier()  # which that ballot may still complete
            comm.barrier()
        ws.finalize()
        (tmp_path / str(comm.rank)).write_text(str(raised.value))

    with ForkedRanks(3) as ranks, pytest.raises(ws.CommunicationError, match="1 ended with"):
        ranks.run(die_while_waiting, limit=30)
    assert all("to rank 1, which exited" in (tmp_path / rank).read_text() for rank in "02")


# Rank 2 is one of a host, a host's speaker, the neighbour of one, and a host by itself.
@pytest.mark.parametrize("hosts", ["aaa", "aabb", "abb", "abc"])
def test_a_stopped_rank_is_named_at_the_deadline(hosts):
    def wait_for_rank_two():
        with on_hosts(hosts):
            comm = ws.init(device="cpu")
        stopped = psutil.Process(gathered(comm, os.getpid())[2])
        if comm.rank == 2:
            signal.raise_signal(signal.SIGSTOP)
            return ws.finalize()
        # The others' own deadlines are far off.
        with pytest.raises(ws.DeadlineError, match=r"barrier waited .* for rank 2: stuck"):
            comm.barrier(timeout=0.5 if comm.rank == 0 else 100)
        ws.finalize()
        time.sleep(0.3)
        stopped.resume()

    with ForkedRanks(len(hosts)) as ranks:
        ranks.run(wait_for_rank_two, limit=30)


def test_a_rank_that_never_starts_is_named_and_can_join_later():
    def start_without_rank_one():
        if os.environ["RANK"] != "1":
            with pytest.raises(ws.DeadlineError, match=r"init waited 0\.5 s for rank 1;"):
                ws.init(device="cpu", timeout=0.5)

    with ForkedRanks(3) as ranks:
        ranks.run(lambda: ws.init(device="cpu") and ws.finalize(), limit=30)
        ranks.run(start_without_rank_one, limit=30)
        assert ranks.run(lambda: ws.init(device="cpu").size, limit=30) == [3] * 3


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aaa", "abb", "aba"])
def test_ctrl_c_ends_a_wait_here_and_on_the_other_ranks(comm, hosts):
    if comm.rank == 0:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            comm.barrier()
        assert time.monotonic() - began < 2.3
        signal.signal(signal.SIGINT, before)
    elif comm.rank == 1:
        with pytest.raises(ws.CommunicationError, match="rank 0, which failed or was interrupted"):
            comm.barrier()
    torch.distributed.barrier()
    ws.finalize()
    ws.init(device="cpu").barrier()
    ws.finalize()


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
def test_one_rank_runs_out_of_descriptors(comm):
    limits, failures = resource.getrlimit(resource.RLIMIT_NOFILE), 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 40, limits[1]))
    taken = []
    while comm.rank == 1 and len(taken) < 1000:
        try:
            taken.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            break
    try:
        for _ in range(20):  # with one more each time, so that each step fails in turn
            try:
                table = ws.from_tensor(comm, torch.arange(9))
                break
            except ws.WholeStoreError as error:
                assert "rank 1" in str(error)  # noqa: PT017
                assert "many open files" in str(error)  # noqa: PT017
                failures += 1
            if taken:
                os.close(taken.pop())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)
    assert failures > 3
    assert table[[8, 4, 0]].tolist() == [8, 4, 0]


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_one_rank_runs_out_of_memory(comm):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if comm.rank == 1:
        room = psutil.Process().memory_info().vms + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        with pytest.raises(ws.OutOfMemoryError, match="failed on rank 1"):
            ws.create_tensor(comm, "chunked", "cpu", torch.uint8, [200, 2**20])
        assert not ws.create_tensor(comm, "chunked", "cpu", torch.uint8, [8, 2**20])[:].any()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def as_another_user(name, rank):
    """Connects to a rank's socket and poses as `rank`. Returns what tells whether anything came."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            os.setuid(65534)
            stranger = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stranger.connect(name)
            socket.send_fds(stranger, [rank.to_bytes(8, "little")], [os.open(os.devnull, 0)])
            theirs.send(b"connected")
            try:
                got = socket.recv_fds(stranger, 64, 8)[:2]
            except ConnectionResetError:
                got = (b"", [])
            os._exit(0 if got == (b"", []) else 1)
        finally:
            os._exit(2)
    theirs.close()
    with ours:
        assert ours.recv(20) == b"connected"
    return lambda: os.waitpid(child, 0)[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process of another user")
@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_another_user_gets_nothing_from_the_descriptor_socket(comm):
    send, strangers = descriptors.send_descriptor, []

    def send_after_a_stranger(name, rank, descriptor):
        strangers.append(as_another_user(name, rank))
        send(name, rank, descriptor)

    with mock.patch.object(descriptors, "send_descriptor", send_after_a_stranger):
        table = ws.from_tensor(comm, torch.arange(10))
    assert table[[9, 0]].tolist() == [9, 0]
    descriptors_sent = 2 if comm.rank == 0 else 1  # its segment's, and the job's lock file
    assert [status() for status in strangers] == [0] * descriptors_sent
