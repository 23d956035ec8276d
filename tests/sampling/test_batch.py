import copy
import pickle

import pytest
import torch

import wholestore as ws
from support.graphs import skewed_edges
from support.typed_graphs import BUYS, COUNTS, EDGES, shop
from support.values import random_rows


def make_graph(comm):
    return ws.Graph.from_edges(comm, *skewed_edges(200, 1500), num_nodes=200)


def batches(comm):
    graph, seeds = make_graph(comm), [0, 7, 0, 150]
    yield ws.NeighborSampler(graph, [4, 3, 2]).sample(seeds)
    yield ws.NeighborSampler(graph, [4, 0, 2], replace=True, disjoint=True).sample(seeds)
    yield ws.NeighborSampler(graph, [2, 2, 2], subgraph_type="bidirectional").sample(seeds)
    yield ws.ShadowSampler(graph, [2, 2, 1]).sample(seeds)
    yield ws.NeighborSampler(graph, [2, 2, 2]).sample([])
    yield from ws.NodeLoader(ws.NeighborSampler(graph, [5, 3, 1]), range(9), balance=[1, 2])


@pytest.mark.parametrize("edges", ["adj_t", "edge_index"])
@pytest.mark.ranks(2)
def test_blocks_give_the_outputs_and_gradients_of_the_whole_batch(comm, edges):
    from torch_geometric.nn import SAGEConv

    layers = [SAGEConv(3, 3).to(comm.device) for _ in range(3)]
    for batch in batches(comm):
        rows = random_rows(200, 3).to(comm.device).requires_grad_()
        whole = trimmed = rows[batch.n_id]
        for layer, block in zip(layers, batch.blocks(), strict=True):
            assert len(trimmed) == block.num_sources
            whole = layer(whole, batch.edge_index).tanh()
            trimmed = layer((trimmed, trimmed[: block.num_targets]), getattr(block, edges)).tanh()
        outputs = [x[: batch.batch_size] for x in (whole, trimmed)]
        torch.testing.assert_close(*outputs)
        gradients = (torch.autograd.grad(x.sum(), rows, retain_graph=True) for x in outputs)
        torch.testing.assert_close(*gradients)


def test_blocks_are_views_of_the_batch(comm):
    batch = ws.NeighborSampler(make_graph(comm), [4, 3], edge_ids=True).sample([0, 1])
    outer, inner = batch.blocks(dtype=torch.float64)
    assert (inner.num_targets, inner.num_sources) == (2, outer.num_targets)
    assert inner.adj_t.shape == (2, inner.num_sources)
    assert inner.adj_t.dtype == torch.float64
    assert inner.e_id.equal(batch.e_id[: batch.num_sampled_edges[0]])
    views = outer.edge_index, inner.edge_index, outer.adj_t.col_indices()
    assert {view.data_ptr() for view in views} == {batch.edge_index.data_ptr()}


def test_typed_blocks_are_dicts(comm):
    from torch_geometric.nn import HeteroConv, SAGEConv

    batch = ws.NeighborSampler(shop(comm), [3, 2], edge_ids=True).sample(("item", [0, 9]))
    whole = {
        kind: random_rows(COUNTS[kind], 3).to(ids.device)[ids] for kind, ids in batch.n_id.items()
    }
    trimmed = whole
    for block in batch.blocks():
        layer = HeteroConv({kind: SAGEConv(3, 3) for kind in EDGES}).to(comm.device)
        targets = {kind: x[: block.num_targets[kind]] for kind, x in trimmed.items()}
        inputs = {kind: (trimmed[kind[0]], targets[kind[2]]) for kind in EDGES}
        whole, trimmed = (
            whole | layer(whole, batch.edge_index),
            targets | layer(inputs, block.adj_t),
        )
        assert len(block.e_id[BUYS]) == block.edge_index[BUYS].shape[1]
    torch.testing.assert_close(trimmed["item"], whole["item"][:2])


def test_a_batch_has_the_habits_of_pygs_data(comm):
    batch = ws.NeighborSampler(make_graph(comm), [3]).sample([0, 1])
    batch["x"] = torch.ones(batch.num_nodes)
    assert (batch.num_nodes, batch.num_edges) == (len(batch["n_id"]), 6)
    assert ("n_id" in batch, "e_id" in batch, "y" in batch) == (True, False, False)
    assert batch.keys() == list(batch.to_dict()) == [name for name, _ in batch]
    for twin in (batch.clone(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        twin.n_id.add_(1)
        assert twin.n_id.equal(batch.n_id + 1)
        assert twin.blocks()[0].edge_index.equal(batch.edge_index)
    with pytest.raises(TypeError, match="ids must stay integers"):
        batch.to(torch.float16)
    assert batch.cpu().n_id.is_cpu
    batch.to("meta", "n_id", "x")
    assert (batch.n_id.is_meta, batch.x.is_meta, batch.edge_index.is_meta) == (True, True, False)
    typed = ws.NeighborSampler(shop(comm), [1]).sample(("user", [0]))
    assert typed.to("meta").edge_index[BUYS].is_meta


@pytest.mark.ranks(1)
@pytest.mark.parametrize("replace", [False, True])
def test_adj_t_counts_repeated_edges_as_edge_index_does(comm, replace):
    """It has more entries than cells, which cuSPARSE refuses outright."""
    from torch_geometric.nn import GATConv
    from torch_geometric.utils import scatter, spmm

    sources, targets = [1, 2, 1, 1, 0, *[3] * 30, 2], [0, 0, 0, 0, 0, *[1] * 30, 1]
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, sources, targets), [40], replace=replace)
    (block,) = sampler.sample([0, 1, 2]).blocks()
    adj_t, (neighbours, centres) = block.adj_t, block.edge_index
    assert len(neighbours) > adj_t.shape.numel()
    x = random_rows(4, 5).to(comm.device).requires_grad_()
    upstream = random_rows(3, 5).to(comm.device)
    sums, means = (scatter(x[neighbours], centres, dim_size=3, reduce=r) for r in ("sum", "mean"))
    attention = GATConv(5, 5, add_self_loops=False).to(comm.device)
    for found, expected in [
        (torch.sparse.mm(adj_t, x), sums),
        (adj_t @ x, sums),
        (spmm(adj_t, x, "sum"), sums),
        (spmm(adj_t, x, "mean"), means),
        (spmm(adj_t.double(), x.double(), "mean").float(), means),
        (spmm(pickle.loads(pickle.dumps(adj_t)), x, "mean"), means),
        (torch.sparse.mm(adj_t.t().t(), x), sums),
        (attention((x, x[:3]), adj_t), attention((x, x[:3]), block.edge_index)),
    ]:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        gradients = (
            torch.autograd.grad(y, x, upstream, retain_graph=True) for y in (found, expected)
        )
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.ranks(1)
@pytest.mark.backends("cuda")
def test_a_gpus_products_get_sorted_and_distinct_columns(comm):
    """The simulated GPU multiplies with the CPU's kernels, which would not mind repeats."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch_geometric.utils import spmm

    operands = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "mm" in function.__name__:
                operands.extend(a for a in args if getattr(a, "layout", None) == torch.sparse_csr)
            return function(*args, **(kwargs or {}))

    graph = ws.Graph.from_edges(comm, [2, 1, 2, 0, 2], [0, 0, 0, 0, 1])
    (block,) = ws.NeighborSampler(graph, [-1]).sample([0, 1]).blocks()
    adj_t, x = block.adj_t, torch.ones(3, 2, device=comm.device)
    with Recording():
        spmm(adj_t, x, "mean"), adj_t @ x, torch.mm(adj_t, x), (adj_t * 1).matmul(x)
    assert len(operands) >= 4
    for matrix in operands:
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        assert [part.tolist() for part in parts] == [[0, 3, 4], [0, 1, 2, 2], [1, 1, 2, 1]]
