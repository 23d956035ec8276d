import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import DataLoader

import wholestore as ws
from support.graphs import check_batch, skewed_edges, stars
from support.values import random_ids
from wholestore.sampling.engine_types import RandomState
from wholestore.sampling.native_steps import Choice, pick_in


@pytest.mark.ranks(1, 2, 3)
def test_batches_follow_pygs_conventions(comm, place):
    src, dst = skewed_edges(300, 2500)
    graph = ws.Graph.from_edges(comm, src.int(), dst.numpy(), num_nodes=305, **place.options)
    assert (graph.num_nodes, graph.num_edges, graph.collective) == (305, 2500, not place.mapped)
    seeds = [2, 2, 304, *random_ids(300, 9, comm.rank).tolist()] if comm.rank != 2 else []
    for fanouts, replace in [
        ([5, 3, 2], False),
        ([-1, 60], False),
        ([4, -1], True),
        ([0, 3], False),
        ([], False),
    ]:
        sampler = ws.NeighborSampler(graph, fanouts, replace=replace, edge_ids=True)
        check_batch(sampler.sample(seeds), src, dst, seeds, fanouts, replace)


def test_a_small_batch_of_a_large_graph(comm):
    src, dst = (ends * 9973 for ends in skewed_edges(100, 600))
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, src, dst), [4, 4], edge_ids=True)
    check_batch(sampler.sample([0, 9973, 0]), src, dst, [0, 9973, 0], [4, 4])


def test_a_reverse_edge_shares_its_id(comm, place):
    graph = ws.Graph.from_edges(comm, [0, 2, 1], [1, 1, 3], undirected=True, **place.options)
    batch = ws.NeighborSampler(graph, [-1], edge_ids=True).sample([1, 2])
    assert graph.num_edges == 6
    assert batch.n_id[batch.edge_index].tolist() == [[0, 2, 3, 1], [1, 1, 1, 2]]
    assert batch.e_id.tolist() == [0, 1, 2, 1]


def test_a_batch_moves_to_a_device(comm):
    batch = ws.NeighborSampler(ws.Graph.from_edges(comm, [0], [1]), [1]).sample([1])
    assert batch.to("meta") is batch
    assert (batch.n_id.is_meta, batch.edge_index.is_meta, batch.batch_size) == (True, True, 1)


def test_isolated_nodes(comm, place):
    graph = ws.Graph.from_edges(comm, [], [], num_nodes=3, **place.options)
    batch = ws.NeighborSampler(graph, [2, 2], replace=True).sample([1, 2])
    assert (batch.n_id.tolist(), batch.edge_index.shape, batch.e_id) == ([1, 2], (2, 0), None)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("degree", "fanout"), [(6, 3), (33, 2), (25, 23)])
def test_every_set_of_neighbours_is_equally_likely(comm, degree, fanout):
    centres = 8000
    graph = ws.Graph.from_edges(comm, *stars(centres, degree))
    batch = ws.NeighborSampler(graph, [fanout], seed=3).sample(torch.arange(centres))
    picks = (batch.n_id[batch.edge_index[0]] - centres).view(centres, fanout).sort().values.cpu()
    counts = Counter(map(tuple, picks.tolist()))
    sets = list(itertools.combinations(range(degree), fanout))
    assert set(counts) <= set(sets)
    assert chisquare([counts[chosen] for chosen in sets]).pvalue > 1e-3


@pytest.mark.ranks(1)
def test_streams_of_nodes_and_of_calls_are_independent(comm):
    graph = ws.Graph.from_edges(comm, *stars(1000, 100))
    sampler = ws.NeighborSampler(graph, [25], replace=True)
    batches = [sampler.sample(torch.arange(1000)) for _ in range(2)]
    first, second = ((b.n_id[b.edge_index[0]] - 1000).view(1000, 25).cpu() for b in batches)
    assert sum(len(set(row)) for row in first.tolist()) / 1000 == pytest.approx(22.2, abs=0.3)
    for one, other in [(first, second), (first[::2], first[1::2])]:
        pairs = torch.bincount((one // 10 * 10 + other // 10).flatten(), minlength=100)
        assert chisquare(pairs).pvalue > 1e-3


@pytest.mark.ranks(1)
def test_edge_offsets_and_degrees_past_32_bits(comm):
    runtime = comm._job.runtime
    nodes = torch.tensor([1, 2], device=comm.device)
    ranges = torch.tensor([[2**31, 2**31 + 2], [2**32, 2**40]], device=comm.device)
    edges = pick_in(runtime, nodes, ranges, Choice(50, False, RandomState(0, 0))).places
    assert edges[:2].tolist() == [2**31, 2**31 + 1]
    assert 2**32 <= edges[2:].min() < 2**38 < edges[2:].max() < 2**40


@pytest.mark.ranks(2)
def test_a_bad_seed_raises_where_it_should(comm, place):
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, [0], [1], **place.options), [1])
    if comm.rank == 1 or not place.mapped:
        with pytest.raises(IndexError, match="id 2, which is out of range for 2 nodes"):
            sampler.sample([2 * comm.rank])
    assert sampler.sample([1]).n_id.tolist() == [1, 0]


def test_bad_samplers_are_refused(comm):
    graph = ws.Graph.from_edges(comm, [0], [1])
    with pytest.raises(ValueError, match="fanout must be at least -1"):
        ws.NeighborSampler(graph, [-2])
    with pytest.raises(ValueError, match="made with weight="):
        ws.ShadowSampler(graph, [2], weighted=True)
    sampler = ws.NeighborSampler(graph, [1])
    graph.close()
    with pytest.raises(ws.ClosedError):
        sampler.sample([0])


def test_one_hop_gives_each_neighbour_its_centre(comm, place):
    src, dst = skewed_edges(60, 700)
    graph = ws.Graph.from_edges(comm, src, dst, num_nodes=62, **place.options)
    sampler, nodes = ws.NeighborSampler(graph, [4], edge_ids=True), [61, 0, 0, 9, 61][comm.rank :]
    for fanout, most in ((None, 4), (-1, 700), (0, 0)):
        offsets, neighbours, centres, e_id = (
            t.cpu() for t in sampler.one_hop(nodes, fanout=fanout)
        )
        counts = torch.bincount(dst, minlength=62)[nodes].clamp(max=most)
        assert offsets.tolist() == [0, *counts.cumsum(0).tolist()]
        assert centres.equal(torch.repeat_interleave(counts))
        assert neighbours.equal(src[e_id])
        assert torch.tensor(nodes)[centres].equal(dst[e_id])


@pytest.mark.ranks(1, 3)
def test_shadow_gives_the_subgraph_that_each_seeds_sample_induces(comm, place):
    src, dst = skewed_edges(80, 1500)
    graph = ws.Graph.from_edges(comm, src, dst, num_nodes=81, **place.options)
    seeds = [[0, 80, 5, 5, 33], [], [7]][comm.rank]
    batch = ws.ShadowSampler(graph, [3, 2], seed=1, edge_ids=True).sample(seeds)
    n_id, owner, e_id = batch.n_id.cpu(), batch.batch.cpu(), batch.e_id.cpu()
    neighbours, centres = batch.edge_index.cpu()
    assert n_id[: batch.batch_size].tolist() == seeds
    assert n_id[neighbours].equal(src[e_id])
    assert n_id[centres].equal(dst[e_id])
    assert owner[neighbours].equal(owner[centres])
    for position in range(5):
        reached = ws.NeighborSampler(graph, [3, 2], seed=1).sample(seeds[position:][:1]).n_id.cpu()
        assert n_id[owner == position].equal(reached)
        inside = torch.isin(src, reached) & torch.isin(dst, reached)
        assert e_id[owner[centres] == position].sort().values.equal(inside.nonzero()[:, 0])


@pytest.mark.ranks(1)
def test_a_forked_worker_samples_a_host_graph(comm):
    src, dst = skewed_edges(50, 400)
    graph = ws.Graph.from_edges(comm, src, dst, memory_type="chunked")
    sampler = ws.NeighborSampler(graph, [3, 2], edge_ids=True)

    def sample(seeds):
        batch = sampler.sample(seeds)
        check_batch(batch, src, dst, seeds, [3, 2])
        return batch.e_id.tolist()

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (in_worker,) = DataLoader([1, 2], batch_size=2, collate_fn=sample, **options)
    assert in_worker == sample([1, 2])
