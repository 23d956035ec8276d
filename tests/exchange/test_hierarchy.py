"""Split communicators, and tables on several hosts. Here the hosts are only named as such."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.ranks import gathered, on_gpu
from support.values import assert_same, everything, random_ids, random_rows


def total(comm, field, table):
    return sum(gathered(comm, getattr(table.stats(), field)))


@pytest.mark.ranks(4)
def test_split_orders_by_key_and_has_tables_and_a_group_of_its_own(comm, tmp_path):
    for _ in range(2):  # the same ranks again
        pair = comm.split([5, 0, 5, None][comm.rank], key=-comm.rank)
        if comm.rank == 3:
            assert pair is None
            continue
        members = [2, 0] if comm.rank != 1 else [1]
        with pair:
            assert (pair.rank, pair.size) == (members.index(comm.rank), len(members))
            table = ws.from_local(pair, torch.tensor([comm.rank]), memory_type="distributed")
            assert table[:].tolist() == gathered(pair, comm.rank) == members
            assert dist.get_process_group_ranks(pair.group) == members
            layer = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=pair.group)
            layer(torch.tensor([float(comm.rank)])).backward()
            assert layer.module.weight.grad == 1
            ws.save(path := tmp_path / str(len(members)), {"t": table}, comm=pair)
            table.local().zero_()
            ws.load(path, {"t": table}, comm=pair)
            assert table[:].tolist() == members
        with pytest.raises(ws.ClosedError):
            table.local()
    everyone = comm.split(0)
    table = ws.from_tensor(everyone, torch.ones(4))
    with pytest.raises(ValueError, match="t belongs to another communicator"):
        ws.save(tmp_path, {"t": table})
    with pytest.raises(ValueError, match="split failed on rank 1: color must be at least 0"):
        comm.split(-1 if comm.rank == 1 else 0)
    ws.finalize()
    with pytest.raises(ws.ClosedError):
        everyone.barrier()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("hosts", ["abaa", "aabb", "abcd"])
def test_a_row_crosses_to_a_host_once(comm, hosts):
    near = [rank for rank in range(4) if hosts[rank] == hosts[comm.rank]]
    node = comm.node()
    assert comm.node() is node
    assert (node.rank, node.size) == (comm.local_rank, comm.local_size)
    assert ws.from_local(node, torch.tensor([comm.rank]), memory_type="chunked")[:].tolist() == near
    with pytest.raises(ValueError, match=r"spans \d hosts; use memory_type='hierarchy'"):
        ws.create_tensor(comm, "chunked", "cpu", torch.float32, [4])

    full, owners = random_rows(400, 5), torch.arange(400) // 100
    table = ws.from_tensor(comm, full, memory_location="cuda" if on_gpu(comm) else "cpu")
    assert (table.memory_type, table.collective) == ("hierarchy", True)
    asked = [random_ids(400, 300, seed=rank) for rank in range(4)]
    crossing = sum(
        hosts[owners[row]] != host
        for host in set(hosts)
        for row in torch.cat([ids for r, ids in enumerate(asked) if hosts[r] == host]).unique()
    )
    assert_same(table[asked[comm.rank]], full[asked[comm.rank]])
    assert total(comm, "remote_rows", table) == crossing
    assert total(comm, "remote_bytes", table) == crossing * (20 + 8)

    embedding = ws.Embedding(table)
    optimizer = ws.optim.SGD(embedding, lr=1, reduce="sum")
    embedding(asked[comm.rank]).sum().backward()
    table.stats(reset=True)
    optimizer.step()
    assert total(comm, "remote_rows", table) == crossing
    assert_same(everything(table), full - torch.cat(asked).bincount(minlength=400)[:, None])


@pytest.mark.ranks(2)
def test_stats_tell_own_rows_from_a_neighbours(comm, place):
    table = ws.from_tensor(comm, random_rows(10, 300), **place.options)
    ids = torch.tensor([0, 1, 2, 3, 4, 9]) if comm.rank == 0 else torch.tensor([5, 6, 7, 8, 9, 0])
    table.gather([*ids.tolist(), -1], skip_negative=True)
    read = table.stats(reset=True)
    sent_id = 8 * (place.memory_type == "distributed")
    assert (read.local_rows, read.same_host_rows, read.remote_rows) == (5, 1, 0)
    assert (read.local_bytes, read.same_host_bytes) == (6000, 1200 + sent_id)
    for write in (table.scatter, partial(table.scatter_add, collective=on_gpu(comm))):
        write(torch.ones(6, 300), ids)
        written = table.stats(reset=True)
        assert (written.local_rows, written.same_host_rows) == (5, 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hosts", ["aab"])
def test_no_id_of_the_callers_passes_for_an_absent_one(comm, hosts):
    for policy in (None, ws.CachePolicy(rows=4)):
        table = ws.from_tensor(comm, torch.ones(9), cache_policy=policy)
        assert table.gather([-(2**31), 0, 8], skip_negative=True).tolist() == [0, 1, 1]
        with pytest.raises(IndexError, match="id -214748364"):
            table[[-(2**31)]]
