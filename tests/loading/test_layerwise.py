import functools

import pytest
import torch

import wholestore as ws
from support import typed_graphs as shops
from support.graphs import skewed_edges
from support.values import random_rows

EDGES = torch.stack(skewed_edges(70, 500))
EDGES = EDGES[:, EDGES[0] != EDGES[1]]  # GCNConv would merge a self loop with its own
X = random_rows(70, 4)


@pytest.mark.ranks(1, 3)
def test_every_node_gets_pygs_output_on_the_whole_graph(comm, place):
    from torch_geometric.nn import GraphSAGE

    model = GraphSAGE(4, 8, 3, 2)
    expected = model(X, EDGES)
    graph = ws.Graph.from_edges(comm, *EDGES, num_nodes=70, **place.options)
    x, layers = ws.from_tensor(comm, X, **place.options), model.to(comm.device).convs
    out = ws.infer_layerwise(graph, x, layers, activation=torch.relu, batch_size=23)
    assert out.memory_type == place.memory_type
    torch.testing.assert_close(out[:].cpu(), expected)
    assert x[:].cpu().equal(X)


@pytest.mark.parametrize("kind", ["sage", "gcn"])
def test_the_models_of_train_are_exact_on_all_neighbours(comm, kind):
    from wholestore.apps.training.models import Gnn

    model, expected = Gnn(kind, 4, 3, 2).eval(), X
    for depth, layer in enumerate(model.layers):
        layer.normalize = layer.add_self_loops = kind == "gcn"
        expected = layer(expected.relu() if depth else expected, EDGES)
    graph = ws.Graph.from_edges(comm, *EDGES, num_nodes=70, memory_type="distributed")

    def step(depth, batch):
        return model.to(comm.device).step(
            depth, batch.x, *batch.blocks(), graph.in_degree(batch.n_id)
        )

    layers = [functools.partial(step, depth) for depth in range(2)]
    out = ws.infer_layerwise(graph, ws.from_tensor(comm, X), layers, whole_batch=True)
    torch.testing.assert_close(out[:].cpu(), expected)


def test_a_typed_graph_gives_a_table_for_each_type_with_an_output(comm):
    from torch_geometric.nn import HeteroConv, SAGEConv

    rows = {kind: random_rows(shops.COUNTS[kind], 3) for kind in ("user", "item", "shop")}
    first = HeteroConv({kind: SAGEConv(3, 3) for kind in shops.EDGES})
    second = HeteroConv({kind: SAGEConv(3, 2) for kind in (shops.BUYS, shops.BOUGHT)})
    expected = second(first(rows, shops.EDGES), shops.EDGES)
    x = {kind: ws.from_tensor(comm, full) for kind, full in rows.items()}
    out = ws.infer_layerwise(shops.shop(comm), x, [first.to(comm.device), second.to(comm.device)])
    torch.testing.assert_close({kind: table[:].cpu() for kind, table in out.items()}, expected)


@pytest.mark.backends("cpu")
def test_times_and_a_bad_layer_are_refused_on_every_rank(comm):
    x, graph = ws.from_tensor(comm, X), ws.Graph.from_edges(comm, *EDGES)
    timed = ws.Graph.from_edges(comm, *EDGES, edge_time=EDGES[0])
    with pytest.raises(ValueError, match="the graph has times"):
        ws.infer_layerwise(timed, x, [lambda pair, _: pair[1]])
    with pytest.raises(ValueError, match=r"rank 1: a layer gave \d+ rows for 35 targets"):
        ws.infer_layerwise(graph, x, [lambda pair, _: pair[1 - comm.rank]])
    with pytest.raises(ws.WholeStoreError, match="rank 0: division by zero"):
        ws.infer_layerwise(graph, x, [lambda pair, _: pair[1] * (1 / comm.rank)])


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = torch.nn.BatchNorm1d(4), torch.nn.Dropout().eval()

    def forward(self, pair, edge_index):
        return self.norm(torch.nn.functional.dropout(pair[1], 0.5, self.training))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_layers_run_in_eval_mode_and_get_their_own_modes_back(comm):
    graph, x, layer = (
        ws.Graph.from_edges(comm, *EDGES, num_nodes=70),
        ws.from_tensor(comm, X),
        Noisy(),
    )
    listed = [layer]

    def interrupted(*arguments):
        layer(*arguments)
        raise KeyboardInterrupt

    for given in (
        layer,
        layer.forward,
        functools.partial(Noisy.forward, layer),
        lambda *arguments: listed[0].forward(*arguments),
    ):
        out = ws.infer_layerwise(graph, x, [given] * 2, activation=torch.nn.Dropout())
        torch.testing.assert_close(out[:], X / (1 + layer.norm.eps))
        assert [module.training for module in layer.modules()] == [True, True, False]
    with pytest.raises(KeyboardInterrupt):
        ws.infer_layerwise(graph, x, [interrupted])
    assert [module.training for module in layer.modules()] == [True, True, False]
    assert (torch.is_grad_enabled(), layer.norm.num_batches_tracked) == (True, 0)
