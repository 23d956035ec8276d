"""Loaders on typed and timed graphs, and their negatives."""

import pytest
import torch
from scipy.stats import chisquare

import wholestore as ws
from support import typed_graphs as shops
from support.ranks import gathered
from support.typed_graphs import BOUGHT, BUYS, COUNTS, EDGES, FOLLOWS, check_search, shop
from support.values import assert_same, random_rows

both_engines = pytest.mark.parametrize("memory_type", ["chunked", "distributed"])


def pairs(sources, targets):
    return set(zip(sources.tolist(), targets.tolist(), strict=True))


def ends_of(batch, kind):
    sources, targets = batch.edge_label_index
    return batch.n_id[kind[0]][sources].cpu(), batch.n_id[kind[2]][targets].cpu()


def test_features_come_by_type_for_seeds_with_times(comm, place):
    rows = {"user": random_rows(30, 2), "item": random_rows(50, 3), BUYS: random_rows(200)}
    users, items, prices = (ws.from_tensor(comm, full, **place.options) for full in rows.values())
    graph = shop(comm, edge_time=shops.EDGE_TIME, **place.options)
    seeds, times = torch.tensor([0, 1, 0, 4, 0]), torch.tensor([3, 9, 20, 0, -5])
    loader = ws.NodeLoader(
        ws.NeighborSampler(graph, [2, 2], temporal="last", edge_ids=True),
        ("item", seeds),
        seed_time=times,
        batch_size=2,
        features={"user": {"x": ws.Embedding(users)}, "item": {"x": items}},
        seed_features={"item": {"y": items}},
        edge_features={BUYS: {"price": prices}},
    )
    seen = []
    for batch in loader:
        seen += (own := batch.cpu().input_id).tolist()
        fanouts, own_seeds = dict.fromkeys(EDGES, (2, 2)), {"item": seeds[own].tolist()}
        check_search(batch, own_seeds, fanouts, times[own], shops.EDGE_TIME, temporal="last")
        assert_same(batch.seed_time, times[own])
        for kind in ("user", "item"):
            assert_same(batch.x[kind], rows[kind][batch.n_id[kind]])
        assert_same(batch.y["item"], rows["item"][seeds[own]])
        assert_same(batch.price[BUYS], rows[BUYS][batch.e_id[BUYS]])
    assert sorted(seed for own in gathered(comm, seen) for seed in own) == list(range(5))


@both_engines
@pytest.mark.parametrize("balance", [[1, 2], "dynamic_hard"], ids=str)
@pytest.mark.ranks(2)
def test_typed_parts_make_up_the_sample_of_the_whole(comm, memory_type, balance):
    sampler = ws.NeighborSampler(shop(comm, memory_type=memory_type), [3, 1, 1], edge_ids=True)
    options = {"batch_size": 3, "seed": 0}
    wholes, parts = (
        list(ws.LinkLoader(sampler, (BUYS, EDGES[BUYS][:, :12]), balance=split, **options))
        for split in ([1, 0], balance)
    )
    for whole, part in zip(wholes, parts, strict=True):
        for kind in EDGES:
            found = torch.cat(gathered(comm, part.e_id[kind].cpu()))
            assert found.unique().equal(gathered(comm, whole.e_id[kind].cpu())[0].sort().values)


@both_engines
@pytest.mark.ranks(2)
def test_binary_negatives_are_the_same_however_the_batch_is_split(comm, memory_type):
    sampler = ws.NeighborSampler(shop(comm, memory_type=memory_type), [-1], edge_ids=True)
    edges, labels, found = EDGES[BUYS][:, :7], torch.arange(7) % 2, []
    for balance in (None, [1, 0]):
        (batch,) = ws.LinkLoader(
            sampler,
            (BUYS, edges),
            labels=labels,
            negatives=ws.Negatives(1.5, mode="binary", filtered=True),
            exclude="reverse",
            seed=0,
            balance=balance,
        )
        ends, own, negative = (
            torch.stack(ends_of(batch.cpu(), BUYS)),
            batch.input_id,
            batch.is_negative,
        )
        assert ends[:, ~negative].equal(edges[:, own])
        assert batch.edge_label[~negative].equal(labels[own])
        found.append(sorted(p for its in gathered(comm, ends[:, negative].T.tolist()) for p in its))
        for kind, hidden in ((BUYS, edges), (BOUGHT, edges.flip(0))):
            seeds = set(batch.n_id[kind[2]][: batch.num_sampled_nodes[kind[2]][0]].tolist())
            expected = {pair for pair in pairs(*EDGES[kind]) if pair[1] in seeds} - pairs(*hidden)
            assert pairs(*EDGES[kind][:, batch.e_id[kind]]) == expected
    assert len(found[0]) == 11
    assert found[0] == found[1]
    assert not set(map(tuple, found[0])) & pairs(*EDGES[BUYS])


@pytest.mark.ranks(1)
def test_disjoint_triplets_are_laid_out_as_pygs(comm):
    sampler = ws.NeighborSampler(shop(comm, node_time=shops.NODE_TIME), [2], temporal="uniform")
    options = {"negatives": ws.Negatives(2), "seed_time": [0, 20], "shuffle": False}
    (batch,) = ws.LinkLoader(sampler, (FOLLOWS, [[3, 3], [1, 2]]), **options)
    indices = [batch[name].tolist() for name in ("src_index", "dst_pos_index", "dst_neg_index")]
    assert indices == [[0, 1], [2, 3], [[4, 6], [5, 7]]]
    assert batch.cpu().n_id["user"][:4].tolist() == [3, 3, 1, 2]
    assert batch.batch["user"][:8].tolist() == [0, 1] * 4
    assert "edge_label" not in batch
    for kind, first in (("user", 4), ("item", 0)):
        latest = batch.seed_time[batch.batch[kind][first:]]
        assert (shops.NODE_TIME[kind][batch.n_id[kind][first:]] <= latest).all()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("timed", [False, True])
def test_negatives_follow_their_weights_among_the_nodes_allowed(comm, filtered, timed):
    graph, weight = shop(comm, node_time=shops.NODE_TIME), torch.arange(50.0) % 4
    bought = EDGES[BUYS][1, EDGES[BUYS][0] == 0]
    weight[bought] *= 30  # so that many draws outlast all redraws
    (batch,) = ws.LinkLoader(
        ws.NeighborSampler(graph, [], temporal="last" if timed else None),
        (BUYS, [[0] * 60, [0] * 60]),
        negatives=ws.Negatives(50, weight=weight, filtered=filtered),
        seed_time=[15] * 60 if timed else None,
    )
    counts = batch.n_id["item"][batch.dst_neg_index].flatten().bincount(minlength=50).cpu()
    expected = weight.double().index_fill(0, bought if filtered else bought[:0], 0)
    expected *= (shops.NODE_TIME["item"] <= 15) | (not timed)
    assert not counts[expected == 0].any()
    allowed = expected > 0
    assert chisquare(counts[allowed], expected[allowed] * 3000 / expected.sum()).pvalue > 1e-3


@both_engines
def test_a_filtered_negative_is_found_or_its_source_is_named(comm, memory_type):
    sources, targets = [0] * 39 + [1] * 40, [*range(39), *range(40)]
    graph = ws.HeteroGraph.from_edges(comm, {BUYS: (sources, targets)}, memory_type=memory_type)
    sampler, negatives = ws.NeighborSampler(graph, [1]), ws.Negatives(3, filtered=True)
    (batch,) = ws.LinkLoader(sampler, (BUYS, [[0], [5]]), negatives=negatives)
    assert batch.n_id["item"][batch.dst_neg_index].tolist() == [[39] * 3] * (comm.rank == 0)
    with pytest.raises(ValueError, match="node 1 has an edge to every node"):
        list(ws.LinkLoader(sampler, (BUYS, [[1, 1], [5, 6]]), negatives=negatives))


@pytest.mark.backends("cpu")
def test_no_seed_follows_rank_0s_generator_and_a_loaded_state(comm):
    graph = shop(comm)

    def make(seed):
        torch.manual_seed(seed + 10 * comm.rank)
        sampler = ws.NeighborSampler(graph, [2], seed=None, edge_ids=True)
        return sampler, ws.NodeLoader(sampler, ("item", range(50)))

    def draws(sampler, loader):
        edges = sampler.sample(("item", range(9))).e_id[BUYS].tolist()
        assert gathered(comm, edges) == [edges] * comm.size
        return edges, next(iter(loader)).input_id.tolist()

    one, again, two = (draws(*make(seed)) for seed in (1, 1, 2))
    assert one == again
    assert (one[0] != two[0], one[1] != two[1]) == (True, True)
    (_, first), (sampler, second) = make(1), make(2)
    second.load_state_dict(first.state_dict())
    assert draws(sampler, second)[1] == one[1]


@pytest.mark.backends("cpu")
def test_mistakes_are_named(comm):
    graph = shop(comm, edge_time=shops.EDGE_TIME)
    plain, timed = (ws.NeighborSampler(graph, [1], temporal=how) for how in (None, "last"))
    x, users, buys = ws.from_tensor(comm, torch.ones(30)), ("user", [0]), (BUYS, [[0], [0]])
    for error, text, sampler, seeds, options in [
        (TypeError, "needs a node type", plain, [0], {}),
        (IndexError, "id 4, .* for 4 nodes", plain, ("shop", [4]), {}),
        (ValueError, "pass seed_time=", timed, users, {}),
        (ValueError, "must have 1 times", timed, users, {"seed_time": [1, 2]}),
        (TypeError, "such as {'user': {'x'", plain, users, {"features": {"x": x}}),
        (ValueError, "no node type 'cat'", plain, users, {"features": {"cat": {"x": x}}}),
        (ValueError, "30 rows, but .* 50 nodes", plain, users, {"features": {"item": {"x": x}}}),
    ]:
        with pytest.raises(error, match=text):
            ws.NodeLoader(sampler, seeds, **options)
    for error, text, sampler, edges, options in [
        (TypeError, "needs an edge type", plain, [[0], [0]], {}),
        (IndexError, f"id 49, .* for {COUNTS['user']} nodes", plain, (BUYS, [[49], [0]]), {}),
        (ValueError, "needs seed_time=", timed, buys, {}),
        (ValueError, "no reverse type", plain, (shops.SELLS, [[0], [0]]), {"exclude": "reverse"}),
        (ValueError, "no labels", plain, buys, {"negatives": ws.Negatives(1), "labels": [1]}),
        (ValueError, "each of 50 nodes", plain, buys, {"negatives": ws.Negatives(1, weight=[1])}),
    ]:
        with pytest.raises(error, match=text):
            ws.LinkLoader(sampler, edges, **options)
    for kind in (ws.NeighborSampler, ws.ShadowSampler):
        with pytest.raises(ValueError, match=r"the graph has times.*temporal=None"):
            kind(graph, [1])
    everything = ws.ShadowSampler(graph, [-1], temporal=None).sample(("item", [0]))
    assert set(everything.n_id["user"].tolist()) == set(
        EDGES[BUYS][0, EDGES[BUYS][1] == 0].tolist()
    )
    with pytest.raises(ValueError, match="whole amount"):
        ws.Negatives(1.5)
