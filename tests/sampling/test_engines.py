"""The contract of a sampler engine. Each memory type puts the mapped one or the owners' to it."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import wholestore as ws
from support import typed_graphs as shops
from support.graphs import skewed_edges
from support.ranks import gathered
from support.typed_graphs import BOUGHT, BUYS, EDGES, FOLLOWS, SELLS, check_search, lists, shop
from wholestore.device.select import cpu_runtime
from wholestore.sampling import buffers
from wholestore.sampling.native_steps import append_new

FANOUTS = {BUYS: [3, 2, 1], BOUGHT: [-1, 0, 2], FOLLOWS: [2, 2, 0], SELLS: [1, -1, 1]}
BY_SOURCE = {k: shops.NODE_TIME[k[0]][EDGES[k][0]] for k in EDGES if k[0] in shops.NODE_TIME}

both_engines = pytest.mark.parametrize("memory_type", ["chunked", "distributed"])


def seeds_of(comm):
    return [{"item": [0, 49, 0], "user": [1]}, {"user": [0, 3]}, {"town": []}][comm.rank]


@pytest.mark.ranks(1, 3)
def test_a_typed_sample_is_a_search_within_the_fanouts(comm, place):
    graph, seeds = shop(comm, weight=shops.WEIGHT, **place.options), seeds_of(comm)
    for options in (
        {},
        {"disjoint": True},
        {"replace": True},
        {"weighted": True},
        {"weighted": True, "replace": True, "disjoint": True},
    ):
        batch = ws.NeighborSampler(graph, FANOUTS, edge_ids=True, **options).sample(seeds)
        check_search(batch, seeds, FANOUTS, **options)
    batch = ws.NeighborSampler(graph, [2, 1], edge_ids=True).sample(("user", [comm.rank]))
    check_search(batch, {"user": [comm.rank]}, dict.fromkeys(EDGES, (2, 1)))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("timed", ["edge_time", "node_time"])
def test_nothing_comes_from_a_seeds_future(comm, place, timed):
    given, times = (shops.EDGE_TIME,) * 2 if timed == "edge_time" else (shops.NODE_TIME, BY_SOURCE)
    graph = shop(comm, weight=shops.WEIGHT, **{timed: given}, **place.options)
    seeds, seed_time = [0, 1, 0, 2, 0][comm.rank :], [-11, 5, 12, 2**62, -3][comm.rank :]
    for options in ({"temporal": "last"}, {"temporal": "uniform"}, {"weighted": True}):
        options = {"temporal": "uniform"} | options
        sampler = ws.NeighborSampler(graph, FANOUTS, edge_ids=True, **options)
        batch = sampler.sample(("item", seeds), seed_time=seed_time)
        check_search(batch, {"item": seeds}, FANOUTS, seed_time, times, **options)
    if timed == "node_time":
        batch, own = sampler.sample({"user": seeds}), shops.NODE_TIME["user"][seeds]
        check_search(batch, {"user": seeds}, FANOUTS, own, times, **options)
    hop = sampler.one_hop(seeds, fanout=-1, edge_type=BUYS, seed_time=seed_time)
    expected = [shops.candidates(BUYS, *s, times, True) for s in zip(seeds, seed_time, strict=True)]
    assert [ids.tolist() for ids in hop.e_id.split(hop.offsets.diff().tolist())] == expected


@both_engines
@pytest.mark.parametrize("window", [1, 7, 2**63 - 1])
def test_a_window_leaves_out_older_edges(comm, memory_type, window):
    src, dst = skewed_edges(20, 300)
    times, weight = torch.arange(300) * 7 % 41 - 20, torch.arange(300) % 3
    graph = ws.Graph.from_edges(
        comm, src, dst, edge_time=times, weight=weight, memory_type=memory_type
    )
    seeds, now = [0, 0, 0, 1, 5, 0, 0], [-20, 0, 26, 3, 10, -(2**63), 2**63 - 1]
    for options in ({"temporal": "last"}, {}, {"weighted": True}, {"replace": True}):
        options = {"temporal": "uniform", "window": window, "edge_ids": True} | options
        hop = ws.NeighborSampler(graph, [4], **options).one_hop(seeds, seed_time=now)
        assert hop.neighbors.cpu().equal(src[hop.e_id.cpu()])
        for seed, time, ids in zip(seeds, now, hop.e_id.split(hop.offsets.diff().tolist())):  # noqa: B905
            edges = ((dst == seed) & (weight >= ("weighted" in options))).nonzero()[:, 0].tolist()
            edges = [e for e in edges if time - window < times[e].item() <= time]
            assert set(ids.tolist()) <= set(edges)
            assert len(ids) == min(4, len(edges) * (4 if "replace" in options else 1))
            if options["temporal"] == "last":
                assert ids.tolist() == sorted(edges, key=times.__getitem__)[-4:]
    with pytest.raises(ValueError, match="window= needs temporal"):
        ws.NeighborSampler(graph, [4], temporal=None, window=3)
    with pytest.raises(ValueError, match="window must be at least 1"):
        ws.NeighborSampler(graph, [4], temporal="last", window=0)


def typed_samples(comm, memory_type):
    graph = shop(comm, edge_time=shops.EDGE_TIME, weight=shops.WEIGHT, memory_type=memory_type)
    found = []
    for options in ({}, {"weighted": True}, {"subgraph_type": "induced"}, {"temporal": "uniform"}):
        sampler = ws.NeighborSampler(
            graph, FANOUTS, seed=7, edge_ids=True, **{"temporal": None} | options
        )
        batch = sampler.sample(
            ("item", [0, 1]), seed_time=[9, 20] if "temporal" in options else None
        )
        found.append([lists(batch[name]) for name in ("n_id", "edge_index", "e_id")])
    edges, times = (BUYS, EDGES[BUYS][:, :20]), shops.EDGE_TIME[BUYS][:20]
    (batch,) = ws.LinkLoader(sampler, edges, seed_time=times, seed=0)
    ids = gathered(comm, batch.e_id[BUYS].tolist())
    found.append(sorted(edge for own in ids for edge in own))
    return found


def test_typed_samples_are_the_same_on_any_layout(pool):
    (alone,) = pool.run(typed_samples, "cpu", 1, memory_type="continuous")
    for count, memory_type in ((2, "chunked"), (3, "distributed")):
        assert pool.run(typed_samples, "mixed", count, memory_type=memory_type) == [alone] * count


@both_engines
def test_pygs_worked_examples(comm, memory_type):
    def sample(fanouts, temporal, seeds, seed_time, **times):
        edges = [1, 2, 3, 4, 4], [0, 0, 0, 1, 2]
        graph = ws.Graph.from_edges(comm, *edges, memory_type=memory_type, **times)
        sampler = ws.NeighborSampler(graph, fanouts, temporal=temporal, edge_ids=True)
        batch = sampler.sample(seeds, seed_time=seed_time)
        rows = batch.n_id, batch.batch, *batch.edge_index, batch.e_id
        rows = [*(row.tolist() for row in rows), batch.num_sampled_nodes, batch.num_sampled_edges]
        return " ".join("".join(map(str, row)) for row in rows)

    on_edges, on_nodes = {"edge_time": [10, 20, 30, 25, 5]}, {"node_time": [20, 10, 20, 30, 15]}
    assert (
        sample([-1, -1], "uniform", [0, 0], [20, 25], **on_edges)
        == "00121244 01001101 2345677 0011345 0101434 242 43"
    )
    assert (
        sample([1, 1], "last", [0, 0], [20, 25], **on_edges)
        == "002244 010101 2345 0123 1144 222 22"
    )
    assert sample([-1, -1], "uniform", [0], None, **on_nodes) == "0124 0000 1233 0012 0134 121 22"


@pytest.mark.ranks(1)
def test_draws_are_uniform_in_the_past_and_independent_between_types(comm):
    centres, times = 4000, torch.tensor([9, 3, 7, 1, 8, 5])
    ends = torch.arange(6).repeat(centres), torch.arange(centres).repeat_interleave(6)
    kinds = ("leaf", "one", "centre"), ("leaf", "other", "centre")
    graph = ws.HeteroGraph.from_edges(
        comm, dict.fromkeys(kinds, ends), edge_time=dict.fromkeys(kinds, times.repeat(centres))
    )
    sampler = ws.NeighborSampler(graph, [2], temporal="uniform", edge_ids=True)
    batch = sampler.sample(("centre", range(centres)), seed_time=[7] * centres)
    picks = [(batch.e_id[kind] % 6).view(-1, 2).sort().values.tolist() for kind in kinds]
    counts = Counter((tuple(one), tuple(other)) for one, other in zip(*picks, strict=True))
    assert set(counts) == set(itertools.product(itertools.combinations([1, 2, 3, 5], 2), repeat=2))
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("disjoint", [False, True])
def test_an_induced_subgraph_has_every_edge_among_its_nodes(comm, place, disjoint):
    graph, seeds = shop(comm, **place.options), seeds_of(comm)
    drawn, batch = (
        ws.NeighborSampler(
            graph, [2, 1], edge_ids=True, disjoint=disjoint, subgraph_type=kind
        ).sample(seeds)
        for kind in ("directional", "induced")
    )
    assert lists(batch.n_id) == lists(drawn.n_id)
    groups = lists(batch.batch) if disjoint else dict.fromkeys(shops.COUNTS, [0] * 99)
    nodes = {k: list(zip(groups[k], ids, strict=False)) for k, ids in lists(batch.n_id).items()}
    for kind, (sources, targets) in lists(EDGES).items():
        expected = [
            (nodes[kind[0]].index((group, sources[edge])), centre, edge)
            for centre, (group, node) in enumerate(nodes[kind[2]])
            for edge in range(len(sources))
            if targets[edge] == node and (group, sources[edge]) in nodes[kind[0]]
        ]
        found = zip(*batch.edge_index[kind].tolist(), batch.e_id[kind].tolist(), strict=True)
        assert sorted(found) == sorted(expected)


@both_engines
def test_a_bidirectional_subgraph_is_pygs(comm, memory_type):
    from torch_geometric.sampler import HeteroSamplerOutput

    graph, seeds = shop(comm, memory_type=memory_type), ("user", [comm.rank, 5])
    drawn = ws.NeighborSampler(graph, [3, 3], edge_ids=True).sample(seeds).cpu()
    with pytest.warns(UserWarning, match="sells.* no reverse type"):
        sampler = ws.NeighborSampler(graph, [3, 3], edge_ids=True, subgraph_type="bidirectional")
    batch = sampler.sample(seeds).cpu()
    rows, columns = ({k: ends[side] for k, ends in drawn.edge_index.items()} for side in (0, 1))
    with pytest.warns(UserWarning, match="reverse"):
        pygs = HeteroSamplerOutput(drawn.n_id, rows, columns, drawn.e_id).to_bidirectional()
    for kind in (BUYS, BOUGHT, FOLLOWS):
        by_target = torch.stack([pygs.col[kind], pygs.row[kind]]).T.tolist()
        assert batch.edge_index[kind].flip(0).T.tolist() == sorted(by_target)
    assert set(batch.e_id) == {FOLLOWS, SELLS}
    ends = batch.n_id["user"][batch.edge_index[FOLLOWS]]
    assert ends.sort(0).values.equal(EDGES[FOLLOWS][:, batch.e_id[FOLLOWS]].sort(0).values)


@both_engines
def test_a_batch_that_outgrows_its_buffers_is_drawn_again(comm, memory_type):
    src, dst = skewed_edges(3000, 40_000)
    graph = ws.Graph.from_edges(comm, src, dst, memory_type=memory_type)
    sampler = ws.NeighborSampler(graph, [-1, -1], edge_ids=True)
    for seeds in ([2999], [0, 1, 2], range(3000)):
        batch = sampler.sample(seeds).cpu()
        expanded = batch.n_id[: sum(batch.num_sampled_nodes[:2])]
        assert batch.e_id.sort().values.equal(torch.isin(dst, expanded).nonzero()[:, 0])
        assert batch.n_id[batch.edge_index].equal(torch.stack([src, dst])[:, batch.e_id])
    assert batch.num_edges > 8 * buffers._FIRST_GUESS


@both_engines
def test_mistakes_are_named(comm, memory_type):
    graph = shop(comm, edge_time=shops.EDGE_TIME, memory_type=memory_type)
    for text, fanouts, options in [
        ("no edge type .*'hates'", {**FANOUTS, ("user", "hates", "item"): [1]}, {}),
        ("lacks the edge types .*'sells'", {BUYS: [1], BOUGHT: [1], FOLLOWS: [1]}, {}),
        (r"as many fanouts, not \[1, 3\]", {**FANOUTS, SELLS: [1]}, {}),
        ("'uniform', 'last'", [1], {"temporal": True}),
        ("takes no weighted or replace", [1], {"temporal": "last", "replace": True}),
        ("would hold later edges", [1], {"temporal": "last", "subgraph_type": "induced"}),
    ]:
        with pytest.raises(ValueError, match=text):
            ws.NeighborSampler(graph, fanouts, **options)
    with pytest.raises(ValueError, match="made with edge_time= or node_time="):
        ws.NeighborSampler(shop(comm), [1], temporal="last")

    plain, timed = (ws.NeighborSampler(graph, [1], temporal=how) for how in (None, "last"))
    for error, text, sampler, seeds, times in [
        (TypeError, r"needs a node type, as in \('user', seeds\)", plain, [0], None),
        (ValueError, "no node type 'cat'; it has 'user', 'item'", plain, ("cat", [0]), None),
        (IndexError, "'shop'.* id 4, which is out of range for 4", plain, ("shop", [4]), None),
        (ValueError, "made with temporal=", plain, ("user", [0]), [1]),
        (ValueError, "pass seed_time=", timed, ("user", [0]), None),
        (ValueError, "must have 1 times, one a seed, not 2", timed, ("user", [0]), [1, 2]),
        (TypeError, "seed_time must be int32 or int64", timed, ("user", [0]), [1.5]),
    ]:
        with pytest.raises(error, match=text):
            sampler.sample(seeds, seed_time=times)
    assert timed.sample(("user", [0]), seed_time=[0]).batch_size == 1


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_the_engines_agree_on_a_graph_that_outgrows_the_cache(comm):
    """Only then does the mapped one prefetch, and choose a node's edges before it reads them."""
    src, dst = skewed_edges(70_000, 200_000)
    graphs = [
        ws.Graph.from_edges(comm, src, dst, edge_time=src % 97, memory_type=kind)
        for kind in ("continuous", "chunked", "distributed")
    ]
    seeds = dst[comm.rank :: 100]
    for options in ({}, {"replace": True}, {"temporal": "uniform"}, {"temporal": "last"}):
        times = seeds % 97 if "temporal" in options else None
        *mapped, owners = (
            ws.NeighborSampler(graph, [4, 3], edge_ids=True, **{"temporal": None} | options).sample(
                seeds, seed_time=times
            )
            for graph in graphs
        )
        assert owners.n_id[owners.edge_index].equal(torch.stack([src, dst])[:, owners.e_id])
        assert owners.num_edges > len(seeds)
        assert all(b.e_id.equal(owners.e_id) and b.n_id.equal(owners.n_id) for b in mapped)


@pytest.mark.parametrize("bound", [2**31 - 1, 2**31, 2**32 + 1, 2**40])
def test_ids_that_are_alike_in_32_bits_are_numbered_apart(bound):
    last = bound - 1
    ids = [last, last % 2**32, last % 2**31, 5, last]
    nodes, places = append_new(cpu_runtime(), torch.tensor([5]), torch.tensor(ids), bound)
    assert nodes.tolist() == list(dict.fromkeys([5, *ids]))
    assert nodes[places].tolist() == ids
