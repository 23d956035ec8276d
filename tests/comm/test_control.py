"""What a vote and a transport do, on one rank, on one host and on several."""

import random
import time

import psutil
import pytest
import torch

import wholestore as ws
from wholestore.comm.communicator import job_of
from wholestore.comm.transport import Payload

LAYOUTS = ["a", "aaaa", "aabb", "abab", "abcb", "abcd"]


def on_every_layout(test):
    """Runs `test(job)` on ranks whose hosts are only named as such."""

    @pytest.mark.parametrize("hosts", LAYOUTS)
    def run(pool, hosts):
        pool.run(lambda comm, hosts: test(job_of(comm, "test")), "cpu", len(hosts), hosts=hosts)

    return run


def drawn(seed, *shape):
    """The same on every rank."""
    return torch.randint(-(2**62), 2**62, shape, generator=torch.Generator().manual_seed(seed))


@on_every_layout
def test_a_vote_delivers_counts_greatest_numbers_and_values(job):
    # The widest outgrows both a mailbox's slot and a socket's buffers.
    for seed, kinds in enumerate([0, 1, 3, 9000]):
        counts, numbers = drawn(seed, job.size, kinds, job.size), drawn(seed, job.size, kinds)
        with job.vote("test") as vote:
            received = [vote.send_counts(row) for row in counts[job.rank].tolist()]
            greatest = vote.greatest(*numbers[job.rank].tolist())
        assert [outcome.value for outcome in received] == counts[:, :, job.rank].T.tolist()
        assert greatest.value == numbers.amax(0).tolist()
    values = [{"text": "é\0" * 100_000 * (rank % 2), "odd": rank % 2 == 1} for rank in range(4)]
    with job.vote("test") as vote:
        shared, ranks = vote.share(values[job.rank]), vote.share(job.rank)
    assert (shared.value, ranks.value) == (values[: job.size], list(range(job.size)))


@on_every_layout
def test_any_rank_can_fail_or_differ_and_the_job_goes_on(job):
    def call(fails=False, signature="", kinds=1):
        with job.vote("test") as vote:
            vote.signature = signature
            outcomes = [vote.send_counts([job.rank] * job.size) for _ in range(kinds)]
            if fails:
                raise ValueError("no good")
        return outcomes[0].value

    for odd in range(job.size):
        where = f" failed on rank {odd}" * (job.size > 1)
        with pytest.raises(ws.InvalidValueError, match=f"^test{where}: no good"):
            call(fails=job.rank == odd)
        if job.size > 1:
            with pytest.raises(ws.MismatchError, match=rf"rank {odd} called test\(other\)"):
                call(signature="other" * (job.rank == odd))
            with pytest.raises(ws.MismatchError, match="at different steps of test"):
                call(kinds=9000 if job.rank == odd else 1)
        assert call() == list(range(job.size))


@on_every_layout
def test_a_transport_moves_several_payloads_of_any_size(job):
    def rows(kind, sender, receiver, count):
        return drawn(100 * kind + 10 * sender + receiver, count, kind + 1)

    ranks, choose = range(job.size), random.Random(0).choice
    for _ in range(3):
        counts = [[[choose([0, 1, 7, 20_000]) for _ in ranks] for _ in ranks] for _ in range(3)]
        payloads, expected = [], []
        for kind, sizes in enumerate(counts):
            sent = torch.cat([rows(kind, job.rank, r, sizes[job.rank][r]) for r in ranks])
            expected.append(torch.cat([rows(kind, r, job.rank, sizes[r][job.rank]) for r in ranks]))
            arrivals, received = [row[job.rank] for row in sizes], torch.zeros_like(expected[-1])
            payloads.append(Payload(sent, sizes[job.rank], received, arrivals, 8 * (kind + 1)))
        job.transport.start("test", payloads)()
        assert all(map(torch.equal, (payload.received for payload in payloads), expected))
    job.barrier("test")


@pytest.mark.ranks(4)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_waiting_rank_sleeps(comm, hosts):
    comm.barrier()
    before = time.process_time()
    time.sleep(1 if comm.rank == 3 else 0)
    comm.barrier()
    assert time.process_time() - before < 0.05


@pytest.mark.ranks(4)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize(("hosts", "opened"), [("aaaa", 0), ("aabb", 3)])
def test_payload_connections_open_when_rows_first_cross_hosts(comm, hosts, opened):
    def connections():
        comm.barrier()
        found = psutil.Process().net_connections("tcp")
        comm.barrier()  # or a quicker rank might have finalized, and closed its end
        return {(c.laddr, c.raddr) for c in found if c.status == psutil.CONN_ESTABLISHED}

    before = connections()
    table = ws.from_tensor(comm, torch.arange(8), memory_type="distributed")
    assert not connections() - before
    assert table[:].tolist() == list(range(8))
    assert len(connections() - before) == opened


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_a_bad_timeout_on_one_rank_raises_on_all(comm):
    with pytest.raises(ValueError, match="barrier failed on rank 1: timeout must be positive"):
        comm.barrier(timeout=-1 if comm.rank == 1 else 5)
    comm.barrier()
