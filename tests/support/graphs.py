"""Graphs for tests, and a plain reference for what a batch must hold."""

from collections import Counter, defaultdict

import torch

import wholestore as ws
from support.values import generator
from wholestore.graph.graph import csc_of


def skewed_edges(nodes, edges, seed=0):
    """Some hubs, some isolated nodes, repeated edges and self loops."""
    ends = torch.rand(2, edges, generator=generator(seed))
    return (ends[0] * nodes).long(), (ends[1] ** 3 * nodes).long()


def stars(centres, degree):
    """Nodes 0 to centres - 1, each with the same `degree` leaves, numbered from `centres`."""
    leaves = torch.arange(centres, centres + degree)
    return leaves.repeat(centres), torch.arange(centres).repeat_interleave(degree)


def check_batch(batch, src, dst, seeds, fanouts, replace=False):
    """For a batch with edge ids, of a directed graph."""
    n_id, (neighbours, centres), e_id = batch.n_id.cpu(), batch.edge_index.cpu(), batch.e_id.cpu()
    assert n_id.dtype == neighbours.dtype == e_id.dtype == torch.int64
    assert batch.batch_size == len(seeds)
    assert n_id[neighbours].equal(src[e_id])
    assert n_id[centres].equal(dst[e_id])

    degrees = Counter(dst.tolist())
    nodes, first_node, first_edge = list(seeds), 0, 0
    positions = {node: nodes.index(node) for node in nodes}
    assert batch.num_sampled_nodes[0] == len(seeds)
    for hop, fanout in enumerate(fanouts):
        known, end_edge = len(nodes), first_edge + batch.num_sampled_edges[hop]
        picked = defaultdict(list)
        for edge in range(first_edge, end_edge):
            picked[int(centres[edge])].append(int(e_id[edge]))
            node = int(src[e_id[edge]])
            if node not in positions:
                positions[node] = len(nodes)
                nodes.append(node)
            assert neighbours[edge] == positions[node]
        assert set(picked) <= set(range(first_node, known))
        for position in range(first_node, known):
            degree, edges = degrees[nodes[position]], picked[position]
            if fanout >= 0 and replace:
                assert len(edges) == (fanout if degree else 0)
            else:
                assert (
                    len(edges) == len(set(edges)) == (degree if fanout < 0 else min(degree, fanout))
                )
        assert batch.num_sampled_nodes[hop + 1] == len(nodes) - known
        first_node, first_edge = known, end_edge
    assert n_id.tolist() == nodes
    assert first_edge == len(e_id)


def edges_of(graph):
    """Every edge as (source, target, id), by target and then in the input's order."""
    hop = ws.NeighborSampler(graph, [-1], edge_ids=True).one_hop(range(graph.num_nodes))
    return list(zip(hop.neighbors.tolist(), hop.centers.tolist(), hop.e_id.tolist(), strict=True))


def sorted_edges(src, dst, undirected=False):
    """What `edges_of` must give."""
    edges = [(int(s), int(d), i) for i, (s, d) in enumerate(zip(src, dst, strict=True))]
    return sorted(
        edges + [(d, s, i) for s, d, i in edges if undirected and s != d], key=lambda edge: edge[1]
    )


def weights_of(graph):
    """By edge id."""
    csc = csc_of(graph)
    return dict(zip(csc.edge_ids[:].tolist(), csc.weights[:].tolist(), strict=True))
