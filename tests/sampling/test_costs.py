"""The votes, launches and waits that a sample takes."""

import pytest
import torch

import wholestore as ws
from support import simulator
from support import typed_graphs as shops
from support.graphs import skewed_edges
from support.ranks import record_transfers, record_votes
from support.typed_graphs import BUYS, shop


@pytest.mark.ranks(3)
def test_h_hops_take_2h_plus_1_votes_for_any_number_of_edge_types(comm):
    plain = ws.Graph.from_edges(comm, *skewed_edges(200, 2000), memory_type="distributed")
    typed = shop(comm, edge_time=shops.EDGE_TIME, weight=shops.WEIGHT, memory_type="distributed")
    votes = record_votes(comm)
    for graph, fanouts, seeds, options in [
        (plain, [5, -1, 2], range(8 * comm.rank), {}),
        (plain, [], [0], {}),
        (
            typed,
            [3, 3, 3],
            ("item", [comm.rank]),
            {"weighted": True, "edge_ids": True, "temporal": None},
        ),
        (typed, [2, 2], ("user", [comm.rank]), {"temporal": "last"}),
    ]:
        votes.clear()
        times = [5] if options.get("temporal") else None
        ws.NeighborSampler(graph, fanouts, **options).sample(seeds, seed_time=times)
        assert len(votes) == 2 * len(fanouts) + 1


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_replacing_hidden_edges_takes_no_more_votes(comm):
    graph = shop(comm, edge_time=shops.EDGE_TIME, memory_type="distributed")
    sampler = ws.NeighborSampler(graph, [2, 2], temporal="last", edge_ids=True)
    edges, times = (BUYS, shops.EDGES[BUYS][:, :9]), shops.EDGE_TIME[BUYS][:9]
    loader, votes = ws.LinkLoader(sampler, edges, seed_time=times, prefetch=0), record_votes(comm)
    list(loader)
    assert len(votes) == 2 * 2 + 1


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_with_replacement_a_leaf_whose_edge_is_hidden_does_not_repeat_the_sample(comm):
    ends = [1, 2, 3], [0, 0, 0]
    graph = ws.Graph.from_edges(comm, *ends, undirected=True, memory_type="distributed")
    sampler = ws.NeighborSampler(graph, [2, 2], replace=True)
    loader, votes = ws.LinkLoader(sampler, [[1], [0]], negatives=0, prefetch=0), record_votes(comm)
    list(loader)
    assert len(votes) == (2 * 2 + 1) + 2 + 2  # each hop asks who came short, and the first rereads


@pytest.mark.backends("cpu")
def test_an_inbox_that_had_to_grow_is_remembered(comm):
    graph = ws.Graph.from_edges(comm, *skewed_edges(9000, 9000), memory_type="distributed")
    sampler, votes, counts = ws.NeighborSampler(graph, [2]), record_votes(comm), []
    for _ in range(2):
        sampler.sample(range(4000 * comm.rank))  # all are rank 0's, which has no seeds
        counts.append(len(votes) - sum(counts))
    assert counts == [4, 3]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("learned", ["", "bc", "abc"])
def test_all_features_of_a_batch_take_one_more_vote(comm, learned):
    def tables(rows):
        made = {n: ws.from_tensor(comm, torch.ones(rows), memory_type="distributed") for n in "ab"}
        made["c"] = made["a"]
        return {n: ws.Embedding(table) if n in learned else table for n, table in made.items()}

    loader = ws.NodeLoader(
        ws.NeighborSampler(shop(comm, memory_type="distributed"), [2, 2], edge_ids=True),
        ("user", range(10)),
        features={"user": tables(30), "item": tables(50)},
        edge_features={BUYS: tables(200)},
        prefetch=0,
    )
    list(loader)  # which sizes the inboxes
    loader.epoch, votes = 0, record_votes(comm)
    list(loader)
    assert len(votes) == 2 * 2 + 1 + 1


@pytest.mark.backends("cpu")
def test_shadow_does_not_fetch_a_hubs_edges(comm):
    leaves = torch.arange(1, 50_001)
    graph = ws.Graph.from_edges(comm, leaves, leaves * 0, memory_type="distributed")
    sizes = record_transfers(comm)
    assert ws.ShadowSampler(graph, [5]).sample([0]).num_edges == 5
    assert 0 < sum(sizes) < 2000


@pytest.mark.backends("simulated")
@pytest.mark.ranks(1)
def test_a_typed_sample_with_times_waits_for_the_gpu_once(comm):
    typed = shop(comm, edge_time=shops.EDGE_TIME, memory_location="cuda")
    seeds = torch.arange(16, device=comm.device)
    sampler = ws.NeighborSampler(typed, [4, 4, 4], temporal="uniform")
    with simulator.counting() as counts:
        sampler.sample(("user", seeds), seed_time=seeds)
    assert counts.host_waits == 1


@pytest.mark.backends("simulated")
@pytest.mark.ranks(1)
def test_so_does_a_loaders_batch_of_links(comm):
    sampler = ws.NeighborSampler(shop(comm, memory_location="cuda"), [4, 4])
    x = {"item": {"x": ws.from_tensor(comm, torch.ones(50, 4), memory_location="cuda")}}
    edges = BUYS, shops.EDGES[BUYS]
    loader = ws.LinkLoader(
        sampler, edges, exclude="reverse", batch_size=100, features=x, prefetch=0
    )
    with simulator.counting() as counts:
        assert len(list(loader)) == 2
    assert counts.host_waits == 2
