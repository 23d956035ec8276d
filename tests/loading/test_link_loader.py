import pytest
import torch
from scipy.stats import chisquare

import wholestore as ws
from support.graphs import skewed_edges
from support.ranks import gathered
from support.values import assert_same, random_rows

EDGES = torch.stack(skewed_edges(60, 400))


def pairs(edge_index):
    return set(map(tuple, edge_index.T.tolist()))


def test_each_edge_comes_once_with_its_label_negatives_and_features(comm, place):
    x, w, labels = random_rows(60, 3), random_rows(400, 2), torch.arange(1, 42)
    graph = ws.Graph.from_edges(comm, *EDGES, num_nodes=60, **place.options)
    x_table, w_table, edge_table, label_table = (
        ws.from_tensor(comm, full, **place.options)
        for full in (x, w, EDGES[:, :41].T.int(), labels)
    )
    epochs = []
    for edges, given in ((EDGES[:, :41], labels), (edge_table, label_table)):
        loader = ws.LinkLoader(
            ws.NeighborSampler(graph, [2], edge_ids=True),
            edges,
            labels=given,
            negatives=2,
            global_batch_size=20,
            seed=0,
            features={"x": x_table},
            edge_features={"w": w_table},
        )
        epochs.append([])
        for batch in loader:
            own, ends = batch.input_id.cpu(), batch.n_id[batch.edge_label_index].cpu()
            assert ends[:, : len(own)].equal(EDGES[:, own])
            assert ends[0, len(own) :].equal(EDGES[0, own].repeat_interleave(2))
            assert batch.edge_label.tolist() == labels[own].tolist() + [0] * 2 * len(own)
            assert batch.n_id[: batch.batch_size].sort().values.cpu().equal(ends.unique())
            assert_same(batch.x, x[batch.n_id.cpu()])
            assert_same(batch.w, w[batch.e_id.cpu()])
            epochs[-1].append((own.tolist(), ends.tolist()))
    assert epochs[0] == epochs[1]
    steps = gathered(comm, [own for own, _ in epochs[0]])
    assert {len(own) for own in steps} == {len(loader)} == {3}
    assert sorted(edge for own in steps for batch in own for edge in batch) == list(range(41))


@pytest.mark.parametrize("kind", [ws.NeighborSampler, ws.ShadowSampler])
def test_excluded_edges_are_missing_and_no_others(comm, place, kind):
    graph = ws.Graph.from_edges(comm, *EDGES, undirected=True, **place.options)
    targets = EDGES[:, :6]
    hidden = {
        None: set(),
        "self": pairs(targets),
        "reverse": pairs(targets) | pairs(targets.flip(0)),
    }
    hidden["auto"] = hidden["reverse"]
    for exclude, gone in hidden.items():
        (batch,) = ws.LinkLoader(kind(graph, [-1, -1]), targets, negatives=0, exclude=exclude)
        expanded = set(batch.n_id[: sum(batch.num_sampled_nodes[:2])].tolist())
        expected = {e for e in pairs(EDGES) | pairs(EDGES.flip(0)) if e[1] in expanded} - gone
        found = pairs(batch.n_id[batch.edge_index])
        assert found >= expected if kind is ws.ShadowSampler else found == expected
        assert not found & gone


@pytest.mark.ranks(1)
def test_negatives_are_uniform_and_new_each_epoch(comm):
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, *EDGES, num_nodes=60), [])
    loader = ws.LinkLoader(sampler, tuple(EDGES), negatives=20, shuffle=False)
    first, second = (b.n_id[b.edge_label_index[1, 400:]].cpu() for b in (*loader, *loader))
    assert chisquare(torch.bincount(first, minlength=60)).pvalue > 1e-3
    assert chisquare(torch.bincount(first // 10 * 6 + second // 10, minlength=36)).pvalue > 1e-3


def test_bad_link_loaders_are_refused(comm):
    sampler = ws.NeighborSampler(
        ws.Graph.from_edges(comm, *EDGES, num_nodes=60), [2], edge_ids=True
    )
    short = ws.from_tensor(comm, torch.ones(399))
    for error, text, edges, options in [
        (ValueError, r"shape \(2, edges\)", EDGES.T, {}),
        (IndexError, "id 60", [[0], [60]], {}),
        (TypeError, "rows of two", short, {}),
        (ValueError, "each of 400 edges", EDGES, {"labels": [1]}),
        (ValueError, "negatives must be at least 0", EDGES, {"negatives": -1}),
        (ValueError, "'self', 'reverse'", EDGES, {"exclude": True}),
        (ValueError, "399 rows.*id 399", EDGES, {"edge_features": {"w": short}}),
    ]:
        with pytest.raises(error, match=text):
            ws.LinkLoader(sampler, edges, **options)
