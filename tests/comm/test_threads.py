"""A user's threads, interrupts and nested blocks in one rank."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.comm.job import Job
from wholestore.nn.weights.record import Claim
from wholestore.table.stack import Stack


def in_two_threads(work):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_two_threads_lose_no_addition(comm, memory_type):
    table = ws.create_tensor(comm, memory_type, "cpu", torch.float32, [10 * comm.size, 64])
    ids = torch.arange(10).repeat(2000) + 10 * (comm.size - 1 - comm.rank)
    ones = torch.ones(len(ids), 64)
    in_two_threads(lambda _: [table.scatter_add(ones, ids) for _ in range(30)])
    comm.barrier()
    assert everything(table).eq(2 * 30 * 2000).all()


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_two_threads_take_turns_in_a_collective_gather(comm, hosts):
    full = random_rows(1000, 3)
    table = ws.from_tensor(comm, full, memory_type="hierarchy")

    def gather(thread):
        for step in range(40):
            ids = random_ids(1000, 1 + 20 * step, seed=step + thread + 2 * comm.rank)
            assert_same(table[ids], full[ids])

    in_two_threads(gather)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("during", [(Stack, "join"), (Claim, "use_up"), (Job, "publish_alone")])
def test_a_lone_rank_saves_after_ctrl_c(comm, during, tmp_path):
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [9, 2])
    optimizer = ws.optim.Adam(embedding)
    embedding([1, 2]).sum().backward()
    with (
        mock.patch.object(*during, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        optimizer.step()
    ws.save(tmp_path, {"emb": embedding, "opt": optimizer})
    assert_same(everything(ws.open(comm, tmp_path)["emb"].weight), everything(embedding.weight))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_only_the_outermost_block_finalizes(comm):
    ws.finalize()
    with ws.init(device="cpu") as outer:
        table = ws.from_tensor(outer, torch.arange(4))
        with pytest.raises(KeyError), ws.init():
            raise KeyError
        with ws.init() as inner:
            assert inner is outer
        assert table[[3]].item() == 3
    with pytest.raises(ws.ClosedError):
        table[[3]]


def test_a_block_in_a_clusters_function_keeps_its_tables():
    def with_own_block(comm):
        comm.state["t"] = ws.from_tensor(comm, torch.arange(4))
        with ws.init():
            pass

    with ws.Cluster(1, device="cpu") as cluster:
        cluster.run(with_own_block)
        assert cluster.run(lambda comm: comm.state["t"][[3]].item()) == [3]
