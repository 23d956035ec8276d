"""Training keyed tables, against torch's modules on the keys' numbers."""

import gc
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import wholestore as ws
from support.ranks import on_gpu, record_votes
from support.values import (
    assert_same,
    awkward_keys,
    everything,
    random_ids,
    random_rows,
    shared_file,
)

KEYS = awkward_keys(30)


def keyed(comm, dtype=torch.float32, width=4, **options):
    return ws.create_keyed_tensor(comm, "cuda" if on_gpu(comm) else "cpu", dtype, width, **options)


def filled(comm, rows):
    table = keyed(comm, rows.dtype, rows.shape[1:])
    table.scatter(rows, KEYS)
    return table


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_begin_and_round_as_those_of_a_plain_table_with_that_seed(comm, dtype):
    plain = ws.create_embedding(comm, "auto", "cpu", dtype, [50, 4], seed=3)
    embedding = ws.Embedding(keyed(comm, dtype, seed=3))
    optimizer = ws.optim.Adam([plain, embedding], lr=0.01)
    for step in range(3):
        ids = random_ids(50, 40, seed=10 * step + comm.rank)
        for each in plain, embedding:
            each(ids).backward(random_rows(40, 4, seed=step).round().to(comm.device, dtype))
        optimizer.step()
    assert_same(embedding(torch.arange(50)), everything(plain.weight))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_torch(comm, mode):
    full, offsets = random_rows(30, 4), torch.tensor([0, 0, 3, 4, 15])
    theirs = torch.nn.EmbeddingBag.from_pretrained(full.clone(), False, mode=mode, padding_idx=1)
    ours = ws.EmbeddingBag(filled(comm, full), mode=mode, padding_idx=2**64 - 1)
    optimizer = ws.optim.SGD(ours, lr=1, reduce="sum")
    for rank in range(comm.size):
        ids = random_ids(30, 20, seed=rank).index_fill(0, torch.tensor([3, 7]), 1)
        weights = [random_rows(20).requires_grad_() if mode == "sum" else None for _ in range(2)]
        (expected := theirs(ids, offsets, weights[0])).backward(gradient := random_rows(5, 4))
        if rank == comm.rank:
            pooled = ours(KEYS[ids].view(torch.uint64), offsets, weights[1])
            pooled.backward(gradient.to(comm.device))
            torch.testing.assert_close(pooled.cpu(), expected)
            if mode == "sum":
                torch.testing.assert_close(weights[1].grad, weights[0].grad)
    optimizer.step()
    torch.testing.assert_close(ours.weight[KEYS].cpu(), full - theirs.weight.grad)


@pytest.mark.ranks(1, 2)
def test_training_never_inserts_the_padding_key(comm):
    bag = ws.EmbeddingBag(table := keyed(comm), padding_idx=-1)
    pooled = bag(torch.tensor([[5, -1], [-1, -1]], dtype=torch.int32))
    assert_same(pooled, table[[5, 6]])
    assert len(table) == 1
    assert not bag(torch.zeros(0, dtype=torch.int64), [0]).any()
    with pytest.raises(ws.InvalidValueError, match="one padding_idx"):
        ws.Embedding(table, padding_idx=0)
    with pytest.raises(ws.InvalidValueError, match="padding_idx=-1"):
        ws.Embedding(table)([5])


@pytest.mark.ranks(1, 2)
def test_a_collection_mixes_keyed_and_plain_tables_in_one_exchange(comm):
    full = random_rows(30, 4)
    plain = ws.Embedding(ws.from_tensor(comm, full, memory_type="distributed"))
    bag = ws.EmbeddingBag(filled(comm, full), mode="sum")
    rare = ws.Embedding(keyed(comm, admit_after=2, capacity=50))
    rare.weight.scatter(
        full, range(100, 130)
    )  # so that no rank has new memory for the others to map
    tables = ws.EmbeddingCollection({"plain": plain, "bag": bag, "a": rare, "b": rare})
    optimizer = ws.optim.SGD(tables, lr=1)
    ids = torch.tensor([[0, 1], [1, 6]])
    features = {"plain": ids, "bag": KEYS[ids], "a": [7, 8], "b": [8, 2**63]}
    with torch.no_grad():
        tables(features)
    assert not tables(features)["b"].any()  # one lookup counts once, whatever the features
    optimizer.step()
    votes = record_votes(comm)
    rows = tables(features)
    assert len(votes) <= 3
    assert_same(rows["bag"], full[ids].sum(1))
    sum(each.sum() for each in rows.values()).backward()
    votes.clear()
    optimizer.step()
    assert len(votes) <= 4  # with an inbox that grows, and the wait of mapped rows' readers
    assert_same(bag.weight[KEYS], everything(plain.weight))
    torch.testing.assert_close(
        rare.weight[[7, 8]].cpu(), rows["a"].cpu() - torch.tensor([[1], [2]])
    )


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aab"])
def test_keys_travel_between_hosts_beside_a_relayed_table(comm, hosts):
    plain = ws.create_embedding(comm, "hierarchy", "cpu", torch.float32, [30, 4], seed=1)
    tables = ws.EmbeddingCollection({"plain": plain, "keyed": ws.Embedding(keyed(comm, seed=1))})
    optimizer = ws.optim.SGD(tables, lr=1, reduce="sum")
    for step in range(3):
        ids = random_ids(30, 10 * comm.rank, seed=step)
        rows = tables({"plain": ids, "keyed": ids})
        assert_same(rows["keyed"], rows["plain"])
        (rows["keyed"] + rows["plain"]).sum().backward()
        optimizer.step()


@pytest.mark.ranks(1, 2)
def test_a_gradient_follows_its_key_when_rows_move(comm):
    full = random_rows(30, 4)
    embedding = ws.Embedding(table := filled(comm, full))
    optimizer = ws.optim.SGD(embedding, lr=1)
    rows = embedding(KEYS[5:])
    table.remove(KEYS[:10])
    rows.sum().backward()
    optimizer.step()
    assert_same(table[KEYS], torch.cat([torch.zeros(10, 4), full[10:] - 1]))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("way", ["accumulated", "recomputed"])
def test_a_key_is_admitted_as_if_each_step_had_one_lookup(comm, way):
    def train(way):
        embedding = ws.Embedding(table := keyed(comm, admit_after=2, seed=1))
        optimizer, sizes = ws.optim.SGD(embedding, lr=1), []
        factor = torch.ones(4, device=comm.device, requires_grad=True)

        def loss(keys):
            return (embedding(keys) * factor).sum()

        for _ in range(2):
            for keys in KEYS.repeat(2).chunk(2 if way == "accumulated" else 1):
                recomputed = way == "recomputed"
                (
                    checkpoint(loss, keys, use_reentrant=False) if recomputed else loss(keys)
                ).backward()
            optimizer.step()
            sizes.append(len(table))
        return sizes, table[KEYS], factor.grad

    found = train(way)
    assert found[0] == [0, 30]
    torch.testing.assert_close(found, train("plain"))


@pytest.mark.ranks(1)
def test_keys_are_admitted_after_an_optimizer_was_dropped_before_its_step(comm):
    embedding = ws.Embedding(table := keyed(comm, admit_after=2))
    optimizer = ws.optim.SGD(embedding, lr=1)
    embedding(KEYS)
    del optimizer
    gc.collect()
    embedding(KEYS)
    assert len(table) == 30


@pytest.mark.ranks(2)
def test_a_reentrant_checkpoint_is_refused_if_it_lacks_keys(comm):
    embedding = ws.Embedding(keyed(comm))
    optimizer = ws.optim.SGD(embedding, lr=1)
    factor = torch.ones(4, device=comm.device, requires_grad=True)

    def train():
        checkpoint(lambda f: (embedding(KEYS) * f).sum(), factor, use_reentrant=True).backward()
        optimizer.step()

    with pytest.raises(ws.InvalidValueError, match="use_reentrant=False"):
        train()
    assert len(embedding.weight) == 0
    embedding.weight.scatter(torch.ones(30, 4), KEYS)
    train()
    assert not embedding.weight[KEYS].any()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("pooled", [False, True])
def test_evaluation_inserts_and_evicts_nothing(comm, pooled):
    module = (ws.EmbeddingBag if pooled else ws.Embedding)(table := keyed(comm, capacity=10))
    optimizer = ws.optim.SGD(module, lr=1)
    module(KEYS[:10, None])
    before = table[KEYS]
    rows = module.eval()(KEYS[:, None])
    assert_same(rows.view(30, 4), before)
    assert (len(table), table.stats().evictions) == (10, 0)
    rows.sum().backward()  # as in torch, the rows that there are still train
    optimizer.step()
    assert_same(table[KEYS[:10]], before[:10] - 1)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("way", ["ahead", "on one rank", "retained", "evaluated"])
def test_a_key_stays_until_its_gradient_is_used_or_dropped(comm, way):
    embedding = ws.Embedding(table := keyed(comm, capacity=3))
    optimizer = ws.optim.SGD(embedding, lr=1, reduce="sum")

    def other_steps():
        for key in KEYS[1:9].tolist():
            embedding([key]).sum().backward()
            optimizer.step()
            assert table.contains([key]).item()

    embedding(KEYS[:1])
    loss, senders = embedding.train(way != "evaluated")(KEYS[:1]).sum(), comm.size
    embedding.train()
    if way == "retained":
        loss.backward(retain_graph=True)
        optimizer.step()
    elif way == "on one rank":
        loss, senders = loss if comm.rank == 0 else None, 1
    before = table[KEYS[:1]]
    other_steps()
    if loss is not None:
        loss.backward()
    optimizer.step()
    assert_same(table[KEYS[:1]], before - senders)
    embedding(KEYS[:1]).sum().backward()
    (optimizer if way == "ahead" else embedding).zero_grad()
    for first in range(100, 130, 3):  # though `loss` lives on
        assert embedding(range(first, first + 3)).any(1).all()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", [None, "sum", "max"])
@pytest.mark.parametrize("way", ["ahead", "evaluated", "recomputed"])
def test_a_lookup_that_read_zeros_does_not_train_the_row_that_comes_later(comm, way, mode):
    table = keyed(comm, admit_after=1 if way == "evaluated" else 2)
    table.scatter(torch.full((1, 4), -9.0), [6])
    module = ws.Embedding(table) if mode is None else ws.EmbeddingBag(table, mode=mode)
    optimizer = ws.optim.SGD(module, lr=1)
    factor = torch.full((), 10.0, device=comm.device, requires_grad=True)

    def loss(factor):
        return (module([[5, 5], [6, 6]]) * factor).sum()

    module.train(way != "evaluated")
    early = checkpoint(loss, factor, use_reentrant=False) if way == "recomputed" else loss(factor)
    optimizer.step()
    late = module.train()([[5]])
    if way == "recomputed":
        with pytest.raises(ws.InvalidValueError, match="recomputed"):
            early.backward()
        return
    (early + late.sum()).backward()
    optimizer.step()
    assert_same(table[5], late.detach().view(4) - 1)
    assert table[6].tolist() == [-19 if mode == "max" else -29] * 4


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_lfu_lets_go_of_keys_that_are_no_longer_used(comm):
    embedding = ws.Embedding(table := keyed(comm, width=1, capacity=1000, evict="lfu"))
    for first, steps in (0, 40), (10_000, 250):
        for step in range(steps):
            embedding(first + random_ids(900, 500, seed=step))
    assert table.contains(10_000 + torch.arange(900)).all()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("pooled", [False, True])
def test_max_norm_shrinks_new_rows_and_old_as_torch_does(comm, pooled):
    first = ws.Embedding(keyed(comm, seed=1))(KEYS).detach().cpu()
    kinds = (
        (ws.EmbeddingBag, torch.nn.EmbeddingBag) if pooled else (ws.Embedding, torch.nn.Embedding)
    )
    ours, theirs = (
        kinds[0](keyed(comm, seed=1), max_norm=0.9),
        kinds[1].from_pretrained(first, max_norm=0.9),
    )
    ids = torch.arange(20).view(5, 4)
    torch.testing.assert_close(ours(KEYS[ids]).cpu(), theirs(ids))
    torch.testing.assert_close(ours.weight[KEYS[:20]].cpu(), theirs.weight[:20])
    assert not ours.gather(KEYS[20:]).any()
    assert len(ours.weight) == 20


@pytest.mark.ranks(1, 2)
def test_reset_parameters_gives_each_key_the_row_of_a_new_one(comm):
    embeddings = [
        ws.Embedding(t, padding_idx=0) for t in (filled(comm, torch.ones(30, 4)), keyed(comm))
    ]
    for embedding in embeddings:
        torch.manual_seed(3)
        embedding.reset_parameters()
    assert_same(embeddings[0].gather(KEYS), embeddings[1](KEYS).detach())
    assert embeddings[0].gather(KEYS).std().item() == pytest.approx(0.5, rel=0.3)


@pytest.mark.ranks(1, 2)
def test_a_loader_takes_keyed_features(comm):
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, [0, 1, 2, 3], [1, 2, 3, 0]), [1])
    (table := keyed(comm, width=1)).scatter([[5.0]], [1])
    learned = ws.Embedding(keyed(comm))
    for batch in ws.NodeLoader(
        sampler, range(4), batch_size=1, features={"x": table, "h": learned}
    ):
        assert_same(batch.x[:, 0], 5.0 * (batch.n_id == 1))
        assert_same(batch.h.detach(), learned.gather(batch.n_id))
    assert (len(table), len(learned.weight)) == (1, 4)


@pytest.mark.ranks(1, 2)
def test_an_evicted_keys_state_begins_anew(comm):
    embedding = ws.Embedding(table := keyed(comm, capacity=10, seed=1))
    optimizer = ws.optim.Adagrad(embedding, lr=0.5, initial_accumulator_value=3)
    after = []
    for keys in KEYS[:10], KEYS[10:20], KEYS[:10]:
        embedding(keys).sum().backward()
        optimizer.step()
        after.append(table[keys])
        assert (optimizer.state[embedding.weight]["sum"][keys] == 4).all()
    assert_same(after[2], after[0])
    with pytest.warns(UserWarning, match="more keys than the capacity"):
        assert embedding(KEYS).any(1).tolist() == [True] * 10 + [False] * 20
    stats = table.stats(reset=True)
    assert (stats.keys, stats.inserts, stats.evictions, stats.refusals) == (10, 30, 20, 20)
    assert (table.stats().keys, table.stats().inserts) == (10, 0)


@pytest.mark.ranks(1, 2)
def test_clipping_and_scaling_reach_the_rows(comm):
    full, ids = random_rows(30, 4), random_ids(10, 40, seed=0)
    ours = ws.Embedding(filled(comm, full))
    theirs = torch.nn.Embedding.from_pretrained(full.clone(), freeze=False)
    optimizer, scaler = ws.optim.SGD(ours, lr=1), torch.amp.GradScaler(comm.device.type)
    theirs(ids).square().sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
    for factor in torch.inf, 1:
        scaler.scale(ours(KEYS[ids]).square().sum() * factor).backward()
        scaler.unscale_(optimizer)
        found = ws.optim.clip_grad_norm_(ours, 2.0)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(found.cpu(), norm)
    torch.testing.assert_close(ours.weight[KEYS].cpu(), full - theirs.weight.grad)


@pytest.mark.ranks(1)
def test_clipping_by_value_takes_negative_keys_for_keys(comm):
    embedding = ws.EmbeddingBag(filled(comm, torch.zeros(30, 4)), mode="sum")
    optimizer = ws.optim.SGD(embedding, lr=1)
    embedding([[-1, -1, -1, 0]]).sum().backward()
    torch.nn.utils.clip_grad_value_(embedding.parameters(), 2)
    optimizer.step()
    assert embedding.weight[[-1, 0, -2]][:, 0].tolist() == [-2, -1, 0]


def test_a_model_with_a_keyed_table_trains_under_ddp(comm):
    full, ids = random_rows(30, 4), [random_ids(30, 10, seed=rank) for rank in range(comm.size)]
    models = [
        torch.nn.Sequential(first, torch.nn.PReLU())
        for first in (ws.Embedding(filled(comm, full)), torch.nn.Embedding(30, 4, _weight=full))
    ]
    ours = torch.nn.parallel.DistributedDataParallel(models[0].to(comm.device))
    optimizer = ws.optim.Combined(torch.optim.SGD(ours.parameters(), 1), ws.optim.SGD(ours, lr=1))
    optimizer.load_state_dict(optimizer.state_dict())  # as trainers do
    ours.load_state_dict(ours.state_dict())
    ours(KEYS[ids[comm.rank]]).square().mean().backward()
    optimizer.step()
    models[1](torch.cat(ids)).square().mean().backward()
    torch.optim.SGD(models[1].parameters(), 1).step()
    torch.testing.assert_close(models[0][0].weight[KEYS].cpu(), models[1][0].weight)
    torch.testing.assert_close(models[0][1].weight.cpu(), models[1][1].weight)


def test_the_example_recommends_better_than_popularity_and_as_well_when_served(pool):
    def recalls(comm, folder):
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/baskets.py"))
        return SimpleNamespace(**example["main"](comm, folder, steps=30)._asdict())

    first, second = pool.run(recalls, "cpu", 2, folder=shared_file("online_retail"))
    assert first == second
    assert first.trained > first.popular > 0.04
    assert abs(first.served - first.trained) < 0.005
