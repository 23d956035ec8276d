"""Random walks against their exact probabilities."""

import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from scipy.stats import chisquare

import wholestore as ws
from support.graphs import skewed_edges
from support.values import generator, shared_file

EXAMPLE = Path(__file__).parents[2] / "examples/node2vec.py"

# Into each node: its sources and their weights. 4 has none, and 5 only one of weight 0.
INTO = {
    0: [(1, 1.0), (2, 2.0), (3, 0.5), (1, 1.0)],
    1: [(0, 3.0), (2, 1.0), (4, 0.5), (5, 1.0)],
    2: [(0, 1.0), (1, 0.0), (2, 2.0), (3, 1.0)],
    3: [(0, 1.0), (1, 4.0)],
    5: [(0, 0.0)],
}
LAWS = [(1, 1), (0.25, 4), (4, 0.25), (0.5, 1)]

both_engines = pytest.mark.parametrize("memory_type", ["chunked", "distributed"])


def exact(walk, steps, p, q, weighted):
    """The probability of each way in which `walk` can go on."""
    if steps == 0:
        return {walk: 1.0}
    odds = Counter()
    for node, weight in INTO.get(walk[-1], ()):
        bias = 1
        if len(walk) > 1:
            bias = 1 / p if node == walk[-2] else 1 if node in dict(INTO[walk[-2]]) else 1 / q
        odds[node] += bias * (weight if weighted else 1)
    odds = +odds or Counter({-1: 1})
    return {
        whole: share / odds.total() * rest
        for node, share in odds.items()
        for whole, rest in exact((*walk, node), steps - 1, p, q, weighted).items()
    }


@pytest.mark.ranks(1)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), LAWS)
def test_whole_walks_have_their_exact_probabilities(comm, p, q, weighted):
    src, weight, dst = zip(
        *((*edge, v) for v, edges in INTO.items() for edge in edges), strict=True
    )
    graph = ws.Graph.from_edges(comm, src, dst, weight=weight)
    walks = graph.random_walks([0] * 20_000, 3, p=p, q=q, seed=1, weighted=weighted)
    seen, law = Counter(map(tuple, walks.tolist())), exact((0,), 3, p, q, weighted)
    assert seen.keys() <= law.keys()
    assert chisquare([seen[walk] for walk in law], [20_000 * x for x in law.values()]).pvalue > 1e-4


@pytest.mark.ranks(1)
@pytest.mark.parametrize("near", [3, 64, 130, 199])
def test_a_neighbour_is_found_anywhere_among_a_hubs_edges(comm, near):
    # From the hub 0 only the edge from 1 has weight. 1 leads on to one of the hub's, or to 200.
    src, dst = [*range(1, 200), near, 200], [0] * 199 + [1, 1]
    graph = ws.Graph.from_edges(comm, src, dst, weight=[1.0] + [0.0] * 198 + [1.0, 1.0])
    ends = graph.random_walks([0] * 2000, 2, q=9, seed=0)[:, 2]
    assert (
        chisquare([(ends == near).sum().item(), (ends == 200).sum().item()], [1800, 200])[1] > 1e-4
    )


def some_walks(comm, memory_type):
    src, dst = skewed_edges(300, 900)
    weight = torch.rand(900, generator=generator(1)).round(decimals=1)
    graph = ws.Graph.from_edges(comm, src, dst, weight=weight, memory_type=memory_type)
    starts = torch.arange(300) % 200 if comm.rank == 0 else torch.arange(5 * (comm.rank - 1))
    return [
        graph.random_walks(starts, length, p=p, q=q, seed=-3, weighted=weighted).tolist()
        for p, q in LAWS[:3]
        for weighted, length in ((False, 6), (True, 4), (False, 0))
    ]


def test_walks_are_the_same_on_any_layout(pool):
    (alone,) = pool.run(some_walks, "cpu", 1, memory_type="continuous")
    assert {walk[-1] < 0 for walk in alone[0]} == {False, True}
    for count, memory_type in ((2, "chunked"), (3, "distributed")):
        assert pool.run(some_walks, "mixed", count, memory_type=memory_type)[0] == alone


@both_engines
def test_each_call_draws_anew_from_torchs_generator(comm, memory_type):
    leaves = torch.arange(1, 101)
    graph = ws.Graph.from_edges(comm, leaves, leaves * 0, undirected=True, memory_type=memory_type)
    torch.manual_seed(0)
    first, second = (graph.random_walks([0] * 1000, 3) for _ in range(2))
    torch.manual_seed(0)
    assert graph.random_walks([0] * 1000, 3).equal(first)
    assert first.device == comm.device
    assert len(first[:, 1].unique()) == 100
    for one, other in ((first[:, 1], second[:, 1]), (first[:, 1], first[:, 3])):
        assert (one == other).sum() < 30


@both_engines
def test_mistakes_are_named(comm, memory_type):
    graph = ws.Graph.from_edges(comm, [0, 1], [1, 0], memory_type=memory_type)
    for arguments, options, error, message in [
        (([2], 1), {}, IndexError, "starts holds id 2"),
        (([[0]], 1), {}, ValueError, "starts"),
        (([0], -1), {}, ValueError, "length must be at least 0"),
        (([0], 1), {"p": 0}, ValueError, "p must be from 0.01 to 100"),
        (([0], 1), {"q": float("nan")}, ValueError, "q must be from"),
        (([0], 1), {"q": "2"}, TypeError, "q must be a number"),
    ]:
        with pytest.raises(error, match=message):
            graph.random_walks(*arguments, **options)
    assert graph.random_walks([], 2).shape == (0, 3)
    assert graph.random_walks([1], 2).tolist() == [[1, 0, 1]]
    graph.close()
    with pytest.raises(ws.ClosedError):
        graph.random_walks([0], 1)


def test_the_node2vec_example_learns_coras_classes(pool):
    def score(comm, path):
        return runpy.run_path(str(EXAMPLE))["main"](comm, path, epochs=5)

    first, second = pool.run(score, "cpu", 2, path=shared_file("cora.npz"))
    assert min(first, second) > 0.25  # by chance it is 0.14
