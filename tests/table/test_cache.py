import pytest
import torch

import wholestore as ws
from support.ranks import gathered, on_gpu
from support.training import train
from support.values import assert_same, everything, random_bits, random_ids, random_rows

SMALL = ws.CachePolicy(rows=64)


def hits_and_misses(table):
    stats = table.stats(reset=True)
    return stats.cache_hits, stats.cache_misses


def far_rows(comm, place, table):
    """Those that a cache brings nearer."""
    rows, (first, end) = torch.arange(len(table)), table.row_range
    if on_gpu(comm) and place.memory_location == "cpu":
        return rows
    shared = not on_gpu(comm) and place.memory_type != "distributed"
    return rows[:0] if shared else rows[(rows < first) | (rows >= end)]


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 32), (torch.uint8, 3)])
def test_a_cached_gather_gives_the_rows(comm, place, dtype, width):
    full = random_bits((500, width), torch.uint8).to(dtype)
    table = ws.from_tensor(comm, full, cache_policy=SMALL, **place.options)
    for step in range(40):
        ids = (random_ids(500, 60, seed=step + comm.rank) ** 2 // 500).view(3, 20)
        ids = ids.int() - 1 if step % 2 else ids
        wanted = (None, torch.float32, torch.int8)[step % 3]
        expected = (full[ids] * (ids >= 0)[..., None]).to(wanted or dtype)
        pending = table.gather_async(ids, dtype=wanted, skip_negative=True)
        assert_same(pending.wait(), expected)
    assert (table.stats().cache_hits > 0) == (len(far_rows(comm, place, table)) > 0)


@pytest.mark.ranks(2)
def test_a_barrier_expires_values_and_keeps_ids_unless_frozen(comm, place):
    table = ws.from_tensor(comm, torch.zeros(20), cache_policy=SMALL, **place.options)
    own, far = table.local(), len(far_rows(comm, place, table))
    for value in range(300):  # past the last stamp
        comm.barrier()
        own.fill_(value)
        comm.barrier()
        if value % 255 < 3:
            assert table[:].tolist() == table[:].tolist() == [value] * 20
            assert hits_and_misses(table) == (far, far)
    del own
    table.freeze()
    for expected in ((0, far), (far, 0)):
        assert table[:].tolist() == [299] * 20
        assert hits_and_misses(table) == expected
        comm.barrier()


def test_a_gather_under_way_leaves_no_stale_row(comm, place):
    table = ws.from_tensor(comm, torch.zeros(20), cache_policy=SMALL, **place.options)
    pending = table.gather_async(torch.arange(20))
    table.scatter_add(torch.ones(20), torch.arange(20), collective=True)
    comm.barrier()
    assert table[[0]].item() == comm.size
    pending.wait()
    assert table[:].tolist() == [comm.size] * 20


def test_a_step_shows_in_every_gather_and_in_a_checkpoint(comm, place, tmp_path):
    table = ws.from_tensor(comm, torch.ones(8, 1), cache_policy=SMALL, **place.options)
    embedding = ws.Embedding(table)
    optimizer = ws.optim.SGD(embedding, lr=0.5)
    ws.save(tmp_path / "before", {"t": table})
    assert table[[3]].item() == table[[3]].item() == 1
    embedding([3]).sum().backward()
    optimizer.step()
    assert table[[3]].item() == 0.5
    ws.save(tmp_path / "after", {"t": table})
    assert ws.open(comm, tmp_path / "after")["t"][[3]].item() == 0.5
    ws.load(tmp_path / "before", {"t": table})
    assert table[[3]].item() == 1


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("emulated", "cuda")
def test_an_owners_cache_stays_hot_through_steps(comm):
    embeddings = [
        ws.create_embedding(
            comm, "distributed", "cpu", torch.bfloat16, [40, 6], cache_policy=policy, seed=0
        )
        for policy in (None, ws.CachePolicy(rows=128))
    ]
    for embedding in embeddings:
        optimizer = ws.optim.Adam(embedding, lr=0.1)
        embedding.weight.warm(range(40))
        train(comm, embedding, optimizer, range(5))
    plain, cached = (embedding.weight for embedding in embeddings)
    assert_same(everything(cached), everything(plain))
    hits, misses = hits_and_misses(cached)
    assert (hits > 40, misses) == (True, 0)
    cached.local().fill_(2)
    comm.barrier()
    assert (everything(cached) == 2).all()


@pytest.mark.ranks(2)
def test_warm_keeps_the_best_of_a_ranking(comm, place):
    full = random_rows(4000, 3)
    table = ws.from_tensor(comm, full, cache_policy=ws.CachePolicy(ratio=0.1), **place.options)
    table.freeze()
    ranking = torch.randperm(4000)
    table.warm(ranking[: 4000 // (1 + comm.rank)])
    best = ranking[torch.isin(ranking, far_rows(comm, place, table))][:200]
    assert_same(table[best], full[best])
    hits, misses = hits_and_misses(table)
    assert hits + misses == len(best)
    assert misses <= 4
    with pytest.raises(IndexError, match=r"warm.*id 4000"):
        table.warm([4000])


@pytest.mark.ranks(2)
def test_a_cache_on_a_mapped_table_is_one_sided(comm):
    table = ws.from_tensor(comm, torch.arange(100), cache_policy=SMALL)
    if comm.rank == 1:
        table.warm(range(100))
        assert table[[3, 99]].tolist() == [3, 99]
        table[[3]] = 7
        assert table[[3, 99]].tolist() == [7, 99]
    assert gathered(comm, comm.rank) == [0, 1]


def test_a_frozen_table_refuses_every_write(comm, place, tmp_path):
    table = ws.from_tensor(comm, torch.ones(4, 2), **place.options)
    embedding = ws.Embedding(table)
    optimizer = ws.optim.SGD(embedding, lr=1)
    ws.save(tmp_path, {"t": ws.from_tensor(comm, torch.zeros(4, 2))})
    embedding([0]).sum().backward()
    table.freeze()
    for write in (
        lambda: table.scatter(torch.zeros(1, 2), [0]),
        lambda: table.scatter_add(torch.ones(1, 2), [0]),
        optimizer.step,
        lambda: ws.optim.SGD(embedding),
        lambda: ws.load(tmp_path, {"t": table}),
        lambda: embedding.load_state_dict({"weight": torch.zeros(4, 2)}),
    ):
        with pytest.raises(ws.InvalidValueError, match="frozen"):
            write()
    assert table.frozen
    assert "frozen" in repr(table)
    assert everything(table).equal(torch.ones(4, 2))


def test_bad_policies_are_refused(comm):
    for options in ({}, {"ratio": 0.1, "rows": 1}, {"ratio": 20}, {"rows": -1}, {"rows": 2**31}):
        with pytest.raises(ws.InvalidValueError, match="CachePolicy"):
            ws.CachePolicy(**options)
    with pytest.raises(TypeError, match=r"must be a CachePolicy or None, not 0\.2"):
        ws.from_tensor(comm, torch.ones(4), cache_policy=0.2)
    if comm.size > 1:
        with pytest.raises(ws.MismatchError, match=r"rows=0.*rows=1"):
            ws.from_tensor(comm, torch.ones(4), cache_policy=ws.CachePolicy(rows=comm.rank))


@pytest.mark.ranks(2)
def test_a_frozen_table_gives_no_view_and_an_earlier_one_leaves_no_stale_rows(comm):
    policy = ws.CachePolicy(rows=8)
    table = ws.from_tensor(comm, torch.zeros(4), memory_type="distributed", cache_policy=policy)
    view = table.local()
    table.freeze()
    with pytest.raises(ws.InvalidValueError, match="frozen"):
        table.local()
    table[:], table[:]
    comm.barrier()
    view.add_(1)
    comm.barrier()
    assert table[:].tolist() == [1] * 4
