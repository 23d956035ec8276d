"""Many keyed tables in one call, against torch and against the same tables one at a time."""

import pytest
import torch

import wholestore as ws
from support.ranks import on_gpu, record_votes
from support.values import assert_same, awkward_keys, random_ids, random_rows

KEYS = awkward_keys(400)

# Mapped, and with their keys sent to the owners.
on_one_host_or_two = pytest.mark.parametrize("hosts", [None, "ab"])


def keyed(comm, width=4, **options):
    location = "cuda" if on_gpu(comm) else "cpu"
    return ws.create_keyed_tensor(comm, location, torch.float32, width, **options)


def varied(comm):
    shared, cached = keyed(comm, seed=4, capacity=30), keyed(comm, seed=5, capacity=300)
    cached.set_cache_policy(ws.CachePolicy(rows=32))
    return {
        "free": ws.EmbeddingBag(keyed(comm, seed=0), mode="sum"),
        "full": ws.EmbeddingBag(keyed(comm, seed=1, capacity=30), mode="mean", padding_idx=-1),
        "plain": ws.EmbeddingBag(ws.from_tensor(comm, random_rows(400, 4)), mode="sum"),
        "rare": ws.EmbeddingBag(keyed(comm, 6, seed=2, admit_after=2), mode="max"),
        "wide": ws.EmbeddingBag(keyed(comm, 6, seed=3, capacity=30, evict="lfu"), mode="sum"),
        "evaluated": ws.EmbeddingBag(shared, mode="sum").eval(),
        "trained": ws.EmbeddingBag(shared, mode="sum"),
        "cached": ws.EmbeddingBag(cached, mode="sum"),
    }


def check_against_lone_modules(comm):
    together, apart = varied(comm), varied(comm)
    tables = ws.EmbeddingCollection(together)
    optimizers = [ws.optim.SGD(list(each.values()), lr=0.5) for each in (together, apart)]
    for step in range(6):
        ids = random_ids(30, 8 * 12, seed=step + 10 * comm.rank).view(8, 4, 3) + 15 * step
        ids[:, 0, 0] = 1  # the padding key
        given = dict(zip(together, KEYS[ids], strict=True)) | {"plain": ids[2]}
        given["evaluated"] = given["trained"].flip(0)
        rows = tables(torch.cat([each.view(-1) for each in given.values()]), range(0, 97, 3))
        alone = {name: apart[name](given[name]) for name in reversed(apart)}
        assert_same(rows.detach(), (expected := torch.cat([*alone.values()][::-1], 1)).detach())
        for result in rows, expected:
            result.backward(random_rows(4, 36, seed=step).round().to(comm.device))
        for optimizer in optimizers:
            optimizer.step()
    for name in sorted(together.keys() - {"plain"}):
        ours, theirs = together[name].table, apart[name].table
        assert_same(ours[KEYS], theirs[KEYS])
        assert [*vars(ours.stats()).values()][-4:] == [*vars(theirs.stats()).values()][-4:]
    assert all(together[name].table.stats().evictions for name in ("full", "wide", "trained"))


@pytest.mark.ranks(1)
def test_a_collection_trains_as_its_modules_do(comm):
    check_against_lone_modules(comm)


@pytest.mark.ranks(2)
@on_one_host_or_two
def test_it_does_so_on_several_ranks(comm, hosts):
    check_against_lone_modules(comm)


@pytest.mark.ranks(2)
@on_one_host_or_two
def test_a_lookup_that_admits_and_evicts_and_its_step_take_two_votes_each(comm, hosts):
    bags = {f"t{n}": ws.EmbeddingBag(keyed(comm, capacity=40, admit_after=2)) for n in range(3)}
    tables, optimizer = ws.EmbeddingCollection(bags), ws.optim.Adagrad(list(bags.values()))
    votes = record_votes(comm)
    for step in range(10):
        votes.clear()
        tables(KEYS[10 * step : 10 * step + 20].repeat(3), range(61)).sum().backward()
        optimizer.step()
    assert votes == ["EmbeddingCollection"] * 2 + ["step"] * 2
    stats = bags["t2"].table.stats()
    assert (stats.keys, stats.evictions, stats.refusals) == (40, 50, 110)
    assert (stats.remote_rows > 0) == (hosts is not None)


@pytest.mark.ranks(2)
@on_one_host_or_two
def test_only_the_table_that_refused_a_key_leaves_it_without_a_gradient(comm, hosts):
    rare, free = (ws.Embedding(keyed(comm, admit_after=n, seed=0)) for n in (2, 1))
    tables = ws.EmbeddingCollection({"rare": rare, "free": free})
    optimizer = ws.optim.SGD(tables, lr=1)
    early = tables({"rare": KEYS[:8], "free": KEYS[:8]})
    optimizer.step()
    first = rare(KEYS[:8]).detach()
    (early["rare"] + early["free"]).sum().backward()
    optimizer.step()
    assert_same(rare.gather(KEYS[:8]), first)
    assert_same(free.gather(KEYS[:8]), first - 1)


@pytest.mark.ranks(1, 2)
def test_the_weights_gradient_follows_rows_that_have_moved(comm):
    (table := keyed(comm)).scatter(rows := random_rows(400, 4), KEYS)
    weights = torch.ones(2, 2, requires_grad=True)
    pooled = ws.EmbeddingBag(table, mode="sum").eval()(
        [[KEYS[399], KEYS[398]], [12345, 0]], None, weights
    )
    table.remove(KEYS[1:200])
    table.scatter(torch.ones(5000, 4), torch.arange(5000) + 12345)
    pooled.sum().backward()
    expected = torch.stack([rows[399], rows[398], torch.zeros(4), rows[0]]).sum(1)
    torch.testing.assert_close(weights.grad.view(-1), expected)


@pytest.mark.ranks(1)
def test_a_gradient_is_scaled_by_the_frequency_of_its_key(comm):
    (table := keyed(comm)).scatter(torch.zeros(2, 4), [-1, 7])
    optimizer = ws.optim.SGD(embedding := ws.Embedding(table), lr=1)
    keys = torch.tensor([[-1, 7], [-1, -1]])
    torch.nn.functional.embedding(keys, embedding.weight, scale_grad_by_freq=True).sum().backward()
    optimizer.step()
    assert table[[-1, 7]].tolist() == [[-1] * 4] * 2
