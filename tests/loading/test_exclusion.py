"""What a `LinkLoader` keeps out of its samples by default."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import wholestore as ws
from support.values import generator
from wholestore.sampling import exclusion

both_engines = pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")

# Few nodes and times, so that pairs meet again and again. No event comes twice.
_CODES = torch.randperm(6 * 7 * 8, generator=generator(0))[:150]
USERS, ITEMS, TIMES = _CODES % 6, _CODES // 6 % 7, _CODES // 42 - 3


def sampled_pairs(batch, kind):
    sources, targets = batch.edge_index[kind]
    ends = batch.n_id[kind[0]][sources].tolist(), batch.n_id[kind[2]][targets].tolist()
    return set(zip(*ends, strict=True))


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.ranks(1)
def test_an_edge_goes_with_its_repeats_and_its_reverse(comm, undirected):
    graph = ws.Graph.from_edges(comm, [0, 0, 1, 2], [1, 1, 0, 1], undirected=undirected)
    sampler = ws.NeighborSampler(graph, [-1, -1], edge_ids=True)
    (batch,) = ws.LinkLoader(sampler, [[0], [1]], negatives=0)
    assert set(batch.e_id.tolist()) == {3}


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("target", "hiding", "others"),
    [
        ("item", [], []),
        ("item", ["rev_buys"], ["suits"]),
        ("item", ["bought_by", "owned_by"], ["rev_views"]),
        ("user", ["bought_by"], []),
    ],
)
def test_reverses_go_from_every_type_that_may_hold_them(comm, target, hiding, others):
    own, ends = ("user", "buys", target), torch.tensor([[0, 2], [1, 1]])
    edges = {own: ends, ("user", "views", target): ends}
    edges |= {(target, name, "user"): ends.flip(0) for name in hiding + others}
    sampler = ws.NeighborSampler(ws.HeteroGraph.from_edges(comm, edges), [-1, -1])
    (batch,) = ws.LinkLoader(sampler, (own, [[0], [1]]), negatives=0)
    for kind, its in edges.items():
        gone = {(0, 1)} if kind == own else {(1, 0)} if kind[1] in hiding else set()
        assert sampled_pairs(batch, kind) == set(map(tuple, its.T.tolist())) - gone


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ["rev_knows", "known_by"])
def test_a_symmetric_type_and_its_mirror_lose_both_directions(comm, name):
    knows, known = ("user", "knows", "user"), ("user", name, "user")
    both_ways = {(0, 1), (1, 0), (1, 2), (2, 1)}
    for own, mirrored in [
        (both_ways, both_ways),
        (both_ways, both_ways | {(0, 2)}),
        (both_ways | {(2, 0)}, both_ways | {(0, 2)}),  # nearly symmetric
    ]:
        edges = {knows: torch.tensor([*own]).T, known: torch.tensor([*mirrored]).T}
        sampler = ws.NeighborSampler(ws.HeteroGraph.from_edges(comm, edges), [-1, -1])
        (batch,) = ws.LinkLoader(sampler, (knows, [[0] * 2, [1] * 2]), negatives=0)
        assert sampled_pairs(batch, knows) == own - {(0, 1), (1, 0)}
        assert sampled_pairs(batch, known) == mirrored - {(0, 1), (1, 0)}


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("target", "names"),
    [("item", ["bought_by"]), ("item", ["bought_by", "suits"]), ("user", ["by"])],
)
def test_no_type_that_may_hold_reverses_goes_without_times(comm, target, names):
    own, back = ("user", "buys", target), [(target, name, "user") for name in names]
    edges = {own: (USERS, ITEMS)} | dict.fromkeys(back, (ITEMS, USERS))
    graph = ws.HeteroGraph.from_edges(comm, edges, edge_time=dict.fromkeys([own, *back[1:]], TIMES))
    with pytest.raises(ws.InvalidValueError, match=f"'{names[0]}'.* has no times"):
        ws.NeighborSampler(graph, [-1], temporal="last")
    ws.NeighborSampler(graph, [-1], temporal=None)


def history(targets, node, time, hidden):
    """The ids of the edges that a subgraph of that time may take into the node, in time's order."""
    ids = [e for e in (targets == node).nonzero()[:, 0].tolist() if TIMES[e] <= time]
    ids = [e for e in ids if not (e in hidden and TIMES[e] == time)]
    return sorted(ids, key=lambda e: int(TIMES[e]))


@both_engines
@pytest.mark.parametrize(("temporal", "fanout"), [("uniform", -1), ("uniform", 3), ("last", 3)])
def test_earlier_edges_stay_and_others_replace_the_predicted(comm, memory_type, temporal, fanout):
    edges = {BUYS: (USERS, ITEMS), BOUGHT: (ITEMS, USERS)}
    times = dict.fromkeys(edges, TIMES)
    graph = ws.HeteroGraph.from_edges(comm, edges, edge_time=times, memory_type=memory_type)
    options = {"seed_time": TIMES[:24], "global_batch_size": 12, "shuffle": False, "seed": 0}
    with_ids, without = (
        ws.LinkLoader(
            ws.NeighborSampler(graph, [fanout, 2], temporal=temporal, edge_ids=edge_ids),
            (BUYS, (USERS[:24], ITEMS[:24])),
            **options,
        )
        for edge_ids in (True, False)
    )
    for step, (batch, twin) in enumerate(zip(list(with_ids), list(without), strict=True)):
        batch, hidden = batch.cpu(), range(12 * step, 12 * step + 12)
        for kind, (sources, targets) in edges.items():
            (neighbours, centres), e_id = batch.edge_index[kind], batch.e_id[kind]
            assert twin.edge_index[kind].cpu().equal(batch.edge_index[kind])
            assert batch.n_id[kind[0]][neighbours].equal(sources[e_id])
            seeds, found, _ = batch.num_sampled_nodes[kind[2]]
            for centre in range(seeds + found):
                node, time = (field[kind[2]][centre] for field in (batch.n_id, batch.batch))
                allowed = history(targets, node, batch.seed_time[time], hidden)
                most = 2 if centre >= seeds else len(allowed) if fanout < 0 else fanout
                chosen = e_id[centres == centre].tolist()
                assert len(set(chosen)) == len(chosen) == min(most, len(allowed))
                assert set(chosen) <= set(allowed[-most:] if temporal == "last" else allowed)


@both_engines
@pytest.mark.parametrize(
    "options", [{"replace": True}, {"weighted": True}, {"subgraph_type": "bidirectional"}], ids=str
)
def test_no_kind_of_temporal_sample_holds_its_edge(comm, memory_type, options):
    values = {"edge_time": [1, 2, 3], "weight": [1.0] * 3, "memory_type": memory_type}
    graph = ws.Graph.from_edges(comm, [0] * 3, [1] * 3, undirected=True, **values)
    sampler = ws.NeighborSampler(graph, [9, 9], temporal="uniform", edge_ids=True, **options)
    (batch,) = ws.LinkLoader(sampler, [[0], [1]], seed_time=[2], negatives=0)
    assert set(batch.e_id.tolist()) == ({0} if comm.rank == 0 else set())


@both_engines
@pytest.mark.parametrize(
    "options", [{}, {"replace": True}, {"disjoint": True}, {"weighted": True}], ids=str
)
def test_no_count_of_neighbours_tells_an_edge_from_a_negative(comm, memory_type, options):
    nodes = torch.arange(60).repeat(3)
    edges = torch.stack([nodes, (nodes + torch.arange(180) // 60 + 1) % 60])  # six at each node
    values = {"weight": torch.ones(180), "memory_type": memory_type}
    graph = ws.Graph.from_edges(comm, *edges, undirected=True, **values)
    sampler = ws.NeighborSampler(graph, [4, 3], edge_ids=True, **options)
    (batch,) = ws.LinkLoader(sampler, edges[:, :30], seed=0)
    seeds, found, _ = batch.num_sampled_nodes
    assert batch.edge_index[1].bincount().tolist() == [4] * seeds + [3] * found
    assert batch.e_id.min() >= 30


@both_engines
@pytest.mark.parametrize("weighted", [False, True])
def test_edges_are_replaced_in_many_types_and_with_their_repeats(comm, memory_type, weighted):
    nodes = torch.arange(20).repeat(6)
    ends = torch.stack([nodes, (nodes + torch.arange(120) // 20 + 1) % 20]).repeat(1, 3)
    edges = {BUYS: ends} | {("item", f"back{n}", "user"): ends.flip(0) for n in range(6)}
    weight = dict.fromkeys(list(edges)[:3], torch.ones(360))
    graph = ws.HeteroGraph.from_edges(comm, edges, weight=weight, memory_type=memory_type)
    sampler = ws.NeighborSampler(graph, [9], weighted=weighted, edge_ids=True)
    (batch,) = ws.LinkLoader(sampler, (BUYS, ends[:, :20]), seed=0)
    for kind in edges:
        seeds = batch.num_sampled_nodes[kind[2]][0]
        assert batch.edge_index[kind][1].bincount().tolist() == [9] * seeds
        assert (batch.e_id[kind] % 120).min() >= 20


@both_engines
def test_a_node_whose_edges_are_mostly_predicted_gets_its_whole_fanout(comm, memory_type):
    # Node 0 has five other edges, and one that is predicted and comes 200 times.
    sources, times = torch.tensor([2, 3, 4, 5, 6] + [1] * 200), torch.tensor([0] * 5 + [1] * 200)
    values = {"weight": 1.0 + 9 * times, "edge_time": times, "memory_type": memory_type}
    graph = ws.Graph.from_edges(comm, sources, sources * 0, **values)
    for options in (
        {"temporal": None},
        {"temporal": None, "replace": True, "edge_ids": True},
        {"temporal": None, "weighted": True},
        {"temporal": "uniform", "weighted": True, "edge_ids": True},
        {"temporal": "uniform", "weighted": True, "replace": True},
        {"temporal": "last", "edge_ids": True},
    ):
        sampler, seed_time = (
            ws.NeighborSampler(graph, [4, 4], **options),
            options["temporal"] and [1],
        )
        (batch,) = ws.LinkLoader(sampler, [[1], [0]], negatives=0, seed_time=seed_time, seed=0)
        found = batch.n_id[batch.edge_index[0]].tolist()  # rank 0 has the one input
        assert len(found) == 4 * (comm.rank == 0), options
        assert set(found) <= ({3, 4, 5, 6} if options["temporal"] == "last" else {2, 3, 4, 5, 6})
        assert "replace" in options or len(set(found)) == len(found)
        assert batch.e_id is None or sources[batch.e_id.cpu()].tolist() == found


@both_engines
@pytest.mark.parametrize("repeats", [0, 3, 30])
def test_the_edges_that_are_left_are_drawn_by_their_weights(comm, memory_type, repeats):
    count, weights = 1500, torch.tensor([1.0, 2, 3, 6, 9, 4])  # the last two are to be predicted
    star = torch.tensor([*range(6)] + [4] * repeats)
    leaves, centres = star.repeat(count), torch.arange(count).repeat_interleave(len(star)) + 6
    graph = ws.Graph.from_edges(
        comm, leaves, centres, weight=weights[leaves], memory_type=memory_type
    )
    edges = torch.stack([leaves, centres])[:, leaves >= 4].unique(dim=1)
    sampler = ws.NeighborSampler(graph, [2], weighted=True)
    (batch,) = ws.LinkLoader(sampler, edges, negatives=0, batch_size=2 * count, seed=0)
    sources, targets = batch.edge_index.cpu()
    drawn = batch.n_id.cpu()[sources[targets.argsort()]].view(-1, 2).sort(1).values
    counts, w = Counter(map(tuple, drawn.tolist())), weights[:4].tolist()
    chances = [w[a] * w[b] / 12 * (1 / (12 - w[a]) + 1 / (12 - w[b])) for a, b in counts]
    assert chisquare(list(counts.values()), [len(drawn) * p for p in chances]).pvalue > 1e-3


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("timed", [False, True])
def test_the_edges_that_are_left_are_drawn_uniformly(comm, timed):
    count = 1500  # stars of five leaves, of which the last is to be predicted
    leaves, centres = torch.arange(5).repeat(count), torch.arange(count).repeat_interleave(5) + 5
    graph = ws.Graph.from_edges(comm, leaves, centres, edge_time=leaves)
    sampler, edges = (
        ws.NeighborSampler(graph, [2], temporal="uniform" if timed else None),
        (leaves[4::5], centres[4::5]),
    )
    (batch,) = ws.LinkLoader(
        sampler, edges, seed_time=[4] * count if timed else None, negatives=0, batch_size=count
    )
    drawn = batch.n_id[batch.edge_index[0]].view(count, 2).sort(1).values
    counts = Counter(map(tuple, drawn.tolist()))
    assert (len(counts), int(drawn.max())) == (6, 3)
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.ranks(1)
def test_with_node_times_the_edge_goes_however_old_its_source_is(comm):
    graph = ws.Graph.from_edges(comm, [0, 2], [1, 1], undirected=True, node_time=[0, 1, 2])
    sampler = ws.NeighborSampler(graph, [-1, -1], temporal="last", edge_ids=True)
    (batch,) = ws.LinkLoader(sampler, [[0], [1]], seed_time=[9], negatives=0)
    assert set(batch.e_id.tolist()) == {1}


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_the_adapter_leaves_the_edge_in_as_pyg_does(comm):
    from torch_geometric.data import Data

    from wholestore.integrations.pyg import LinkNeighborLoader

    data = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2)
    batches = (*LinkNeighborLoader(data, [-1]), *LinkNeighborLoader(data, [-1], exclude="auto"))
    assert [batch.num_edges for batch in batches] == [1, 0]


@pytest.mark.parametrize("scale", [1, 2**44])
def test_hidden_edges_are_sorted_however_large_their_ids(scale):
    edges = torch.stack([USERS, ITEMS]) * scale
    found = exclusion._by_target(edges).T.tolist()
    assert found == sorted(edges.T.tolist(), key=lambda edge: edge[::-1])
