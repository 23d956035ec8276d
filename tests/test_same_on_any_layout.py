"""Random rows, samples and seed order depend on no layout, thread count or backend."""

import pytest
import torch

import wholestore as ws
from support.graphs import skewed_edges, stars
from support.ranks import Place, gathered, why_unavailable
from support.values import bits, everything

LAYOUTS = [
    ("cpu", 1, Place("continuous", "cpu"), 2),
    ("cpu", 3, Place("distributed", "cpu"), 1),
    ("emulated", 2, Place("chunked", "cuda"), 1),
    ("emulated", 3, Place("distributed", "cuda"), 1),
    ("cuda", 2, Place("chunked", "cuda"), 1),
]


def draws(comm, place, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    results = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        embedding = ws.create_embedding(comm, *place, dtype, [3000, 37], seed=11)
        results.append(bits(everything(embedding.weight)).numpy().tobytes())

    star = ws.Graph.from_edges(comm, *stars(1, 128), **place.options)
    results.append(ws.NeighborSampler(star, [3]).sample([0]).n_id.tolist())
    weight = (torch.arange(40_000) % 7) ** 3
    graph = ws.Graph.from_edges(comm, *skewed_edges(5000, 40_000), weight=weight, **place.options)
    for fanouts, replace in [([4, 3], False), ([100], False), ([3], True)]:
        options = {"seed": 2, "replace": replace, "edge_ids": True}
        uniform = ws.NeighborSampler(graph, fanouts, **options)
        weighted = ws.NeighborSampler(graph, fanouts, weighted=True, **options)
        shadow = ws.ShadowSampler(graph, fanouts, **options)
        for sampler, seeds in ((uniform, 3000), (uniform, 3000), (weighted, 3000), (shadow, 20)):
            batch = sampler.sample(torch.arange(seeds))
            results.append([t.tolist() for t in (batch.n_id, batch.edge_index, batch.e_id)])

    one_hop = ws.NeighborSampler(graph, [3], edge_ids=True)
    for batch in ws.NodeLoader(one_hop, range(50), global_batch_size=16, seed=4):
        shares = gathered(comm, (batch.input_id.tolist(), batch.e_id.tolist()))
        results.append([[value for share in shares for value in share[i]] for i in range(2)])
    torch.set_num_threads(before)
    return results


def test_every_layout_draws_the_same(pool, pytestconfig):
    expected = pool.run(draws, "cpu", 1, place=Place("chunked", "cpu"), threads=1)[0]
    for backend, ranks, place, threads in LAYOUTS:
        if backend in pytestconfig.getoption("backends") and not why_unavailable(backend):
            for results in pool.run(draws, backend, ranks, place=place, threads=threads):
                if results != expected:
                    pytest.fail(f"{backend} on {ranks} ranks, {place}, draws other values")
