from unittest import mock

import numpy as np
import pytest
import torch

import wholestore as ws
from support import typed_graphs as shops
from support.graphs import edges_of, skewed_edges, weights_of
from support.ranks import gathered
from support.typed_graphs import BUYS, COUNTS, EDGES, SELLS, shop
from wholestore.graph import build, edge_list, edge_values


def all_edges(comm, graph):
    """By type: the sources, targets and ids, in the graph's order."""
    return {
        kind: torch.cat(gathered(comm, torch.stack(graph.local_edges(kind))), 1).tolist()
        for kind in graph.edge_types
    }


@pytest.mark.ranks(1, 3)
def test_each_types_edges_lie_by_target_and_time(comm, place):
    with mock.patch.object(edge_values, "CHUNK_EDGES", 16):
        graph = shop(comm, edge_time=shops.EDGE_TIME, **place.options)
    assert (graph.num_nodes, graph.node_types) == (COUNTS, list(COUNTS))
    assert graph.num_edges == {kind: ends.shape[1] for kind, ends in EDGES.items()}
    found = all_edges(comm, graph)
    for kind, (sources, targets) in EDGES.items():
        times = shops.EDGE_TIME.get(kind, torch.zeros_like(sources))
        order = (targets * 100 + times).argsort(stable=True)
        assert found[kind] == [sources[order].tolist(), targets[order].tolist(), order.tolist()]
    degrees = graph.in_degree(torch.arange(50).view(5, 10), BUYS)
    assert degrees.flatten().cpu().equal(EDGES[BUYS][1].bincount(minlength=50))

    def own(arrays):
        return {k: a.tensor_split(comm.size, -1)[comm.rank] for k, a in arrays.items()}

    local = ws.HeteroGraph.from_local_edges(comm, own(EDGES), edge_time=own(shops.EDGE_TIME))
    assert all_edges(comm, local) == found
    assert local.num_nodes == {"user": 30, "item": 50, "shop": 4}
    graph.close()
    with pytest.raises(ws.ClosedError):
        graph.in_degree([0], SELLS)


def test_a_reverse_edge_has_its_originals_time_or_its_own_sources(comm):
    on_edges = ws.Graph.from_edges(comm, [0, 1], [1, 2], undirected=True, edge_time=[9, 3])
    on_nodes = ws.Graph.from_edges(comm, [0, 1], [1, 2], undirected=True, node_time=[1, 9, 9, 0])
    for graph, expected in ((on_edges, [2]), (on_nodes, [0])):
        sampler = ws.NeighborSampler(graph, [-1], temporal="uniform")
        assert sampler.one_hop([1], seed_time=[5]).neighbors.tolist() == expected
    assert on_nodes.in_degree(range(on_nodes.num_nodes)).tolist() == [1, 2, 1, 0]


@pytest.mark.ranks(1, 2)
def test_a_self_loop_is_stored_once_however_the_graph_is_made(comm, tmp_path):
    src, dst = skewed_edges(6, 40)
    twice = edges_of(ws.Graph.from_edges(comm, src, dst, undirected=True, reverse_loops=True))
    assert len(twice) == 80
    once, weight = list(dict.fromkeys(twice)), torch.arange(40)
    assert len(once) == 80 - (src == dst).sum() < len(twice)
    if comm.rank == 0:
        np.savetxt(tmp_path / "edges.txt", torch.stack([src, dst, weight], 1), "%d")
    comm.barrier()
    own = [column.tensor_split(comm.size)[comm.rank] for column in (src, dst, weight)]
    with mock.patch.object(build, "CHUNK_EDGES", 8), mock.patch.object(edge_list, "CHUNK_EDGES", 8):
        for graph in (
            ws.Graph.from_edges(comm, src, dst, weight=weight, undirected=True),
            ws.Graph.from_local_edges(comm, *own[:2], weight=own[2], undirected=True),
            ws.Graph.from_file(comm, tmp_path / "edges.txt", weight=2, undirected=True),
        ):
            assert edges_of(graph) == once
            assert weights_of(graph) == dict(enumerate(weight.tolist()))


@pytest.mark.ranks(2)
def test_bad_typed_graphs_are_refused(comm):
    for error, text, edges, options in [
        (TypeError, "edges must be a dict", EDGES[BUYS], {}),
        (TypeError, "an edge type is .*, unlike 'buys'", {"buys": EDGES[BUYS]}, {}),
        (ValueError, "2 x E", {BUYS: EDGES[BUYS].T}, {}),
        (ValueError, "must have 1 to", {}, {}),
        (IndexError, "shop sells item.* id 3, .* for 3 nodes", EDGES, {"num_nodes": {"shop": 3}}),
        (ValueError, "node_time names 'cat'", EDGES, {"node_time": {"cat": [1]}}),
        (ValueError, "'shop'.* each of 4 nodes, not 2", EDGES, {"node_time": {"shop": [1, 2]}}),
        (ValueError, "'sells'.* each of 60 edges, not 1", EDGES, {"edge_time": {SELLS: [1]}}),
        (TypeError, "int32 or int64", EDGES, {"edge_time": {SELLS: torch.rand(60)}}),
        (ValueError, "but not its reverse", EDGES, {"edge_time": {BUYS: shops.EDGE_TIME[BUYS]}}),
        (ValueError, "not both", EDGES, {"edge_time": shops.EDGE_TIME, "node_time": {"shop": []}}),
        (ws.MismatchError, "different calls", dict(list(EDGES.items())[comm.rank :]), {}),
    ]:
        with pytest.raises(error, match=text):
            ws.HeteroGraph.from_edges(comm, edges, **options)


def test_a_saved_graph_gives_the_same_samples_on_other_ranks(pool, tmp_path):
    def samples(graphs):
        found = []
        for graph, seeds in ((graphs["typed"], ("item", [0, 49])), (graphs["plain"], [0, 29])):
            sampler = ws.NeighborSampler(graph, [3, 3], temporal="uniform", edge_ids=True)
            e_id = sampler.sample(seeds).e_id
            found.append(shops.lists(e_id) if isinstance(e_id, dict) else e_id.tolist())
        return found

    def save(comm):
        plain = ws.Graph.from_edges(comm, *EDGES[shops.FOLLOWS], node_time=shops.NODE_TIME["user"])
        ws.save(
            tmp_path, graphs := {"typed": shop(comm, node_time=shops.NODE_TIME), "plain": plain}
        )
        return samples(graphs)

    def reopen(comm):
        return samples(ws.open(comm, tmp_path, memory_type="distributed"))

    saved, _ = pool.run(save, "cpu", 2)
    assert pool.run(reopen, "cpu", 3) == [saved] * 3
