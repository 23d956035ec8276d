"""The loaders with PyG's signatures, and the habits of its users."""

import numpy as np
import pytest
import torch

import wholestore as ws
from support import typed_graphs as shops
from support.ranks import gathered
from support.typed_graphs import BOUGHT, BUYS, COUNTS, EDGES, FOLLOWS
from support.values import random_rows

both_kinds = pytest.mark.parametrize("kind", ["chunked", "distributed"])
alone = pytest.mark.ranks(1)


def integration():
    from wholestore.integrations import pyg

    return pyg


def toy(**fields):
    from torch_geometric.data import Data

    return Data(edge_index=torch.tensor([[0, 1, 2], [3, 2, 1]]), num_nodes=4, **fields)


def shop(**edge_fields):
    from torch_geometric.data import HeteroData

    data = HeteroData()
    for kind in ("user", "item"):
        data[kind].x, data[kind].born = random_rows(COUNTS[kind], 3), shops.NODE_TIME[kind]
    for kind in (BUYS, BOUGHT, FOLLOWS):
        data[kind].edge_index, data[kind].time = EDGES[kind], shops.EDGE_TIME[kind]
    data[BUYS].update(edge_fields)
    data.title = "shop"
    return data


def whole(data, **options):
    (batch,) = integration().NeighborLoader(data, [-1], batch_size=4, **options)
    return batch.cpu()


def pairs(batch):
    return list(map(tuple, batch.n_id[batch.edge_index].T.tolist()))


def check_typed(batch, data):
    for kind in ("user", "item"):
        assert batch[kind].x.equal(data[kind].x[batch[kind].n_id])
    for kind in batch.edge_types:
        (sources, targets), e_id = batch[kind].edge_index, batch[kind].e_id
        ends = batch[kind[0]].n_id[sources], batch[kind[2]].n_id[targets]
        assert torch.stack(ends).equal(EDGES[kind][:, e_id])


@both_kinds
def test_a_typed_model_gives_on_batches_what_it_gives_on_the_whole_graph(comm, kind):
    from torch_geometric.nn import GraphSAGE, HeteroConv, SAGEConv, to_hetero
    from torch_geometric.utils import trim_to_layer

    data, pyg = shop(), integration()
    model = to_hetero(GraphSAGE(3, 4, 2), data.metadata())
    layers = [HeteroConv({k: SAGEConv(3, 3) for k in data.edge_types}) for _ in range(2)]
    expected = model(data.x_dict, data.edge_index_dict)["user"]
    layered = layers[1](layers[0](data.x_dict, data.edge_index_dict), data.edge_index_dict)["user"]

    stores, seen = pyg.from_data(comm, data, memory_type=kind), []
    for batch in pyg.NeighborLoader(stores, [-1, -1], "user", batch_size=8, shuffle=True):
        check_typed(batch.cpu(), data)
        assert (batch.title, batch.validate()) == ("shop", True)
        seeds = batch["user"].n_id[: batch["user"].batch_size]
        seen += batch["user"].input_id.tolist()
        x, edges = batch.x_dict, batch.edge_index_dict
        torch.testing.assert_close(model(x, edges)["user"][: len(seeds)], expected[seeds])
        for depth, layer in enumerate(layers):
            counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
            x, edges, _ = trim_to_layer(depth, *counts, x, edges)
            x = layer(x, edges)
        torch.testing.assert_close(x["user"][: len(seeds)], layered[seeds])
    assert sorted(seed for own in gathered(comm, seen) for seed in own) == list(range(30))


@both_kinds
@pytest.mark.parametrize("time_attr", ["time", "born"])
def test_times_come_from_an_attribute(comm, kind, time_attr):
    from torch_geometric.loader import NodeLoader

    data, pyg = shop(), integration()
    stores = pyg.from_data(comm, data, memory_type=kind)
    seeds, options = ("item", torch.tensor([0, 1, 0, 2])), {"batch_size": 4}
    options["input_time"] = times = torch.tensor([0, 5, 20, 9])
    (ours,) = pyg.NeighborLoader(stores, [-1, 2], seeds, time_attr=time_attr, **options)
    sampler = pyg.NeighborSampler(stores, [-1, 2], time_attr=time_attr)
    (theirs,) = NodeLoader(stores, sampler, seeds, **options)
    for batch in (ours.cpu(), theirs.cpu()):
        check_typed(batch, data)
        assert batch["item"].seed_time.equal(times[batch["item"].input_id])
        for name, store in batch.edge_items():
            own = data[name].time if time_attr == "time" else data[name[0]].born[EDGES[name][0]]
            limits = batch["item"].seed_time[batch[name[2]].batch[store.edge_index[1]]]
            assert (own[store.e_id] <= limits).all()
            if name == BUYS:
                into = EDGES[BUYS][1] == seeds[1][batch["item"].input_id, None]
                count = (into & (own <= batch["item"].seed_time[:, None])).sum()
                assert store.num_sampled_edges[0] == count > 0


@alone
def test_a_window_leaves_out_old_edges(comm):
    from torch_geometric.data import Data
    from torch_geometric.loader import NodeLoader

    pyg, star = integration(), torch.stack([torch.arange(1, 7), torch.zeros(6, dtype=torch.int64)])
    stores = pyg.from_data(comm, Data(edge_index=star, time=torch.arange(6), num_nodes=7))
    options, seed, now = {"time_attr": "time", "window": 2}, torch.tensor([0]), torch.tensor([4])
    for (batch,) in (
        pyg.NeighborLoader(stores, [-1], seed, input_time=now, **options),
        pyg.LinkNeighborLoader(stores, [-1], star[:, :1], edge_label_time=now, **options),
        NodeLoader(stores, pyg.NeighborSampler(stores, [-1], **options), seed, input_time=now),
    ):
        assert sorted(batch.e_id.tolist()) == [3, 4]


@both_kinds
@pytest.mark.ranks(2)
def test_links_between_two_types(comm, kind):
    from torch_geometric.loader import LinkLoader

    data, pyg = shop(), integration()
    stores, edges = pyg.from_data(comm, data, memory_type=kind), EDGES[BUYS][:, :6]

    def both(neg_sampling, time_attr=None, **options):
        options |= {"neg_sampling": neg_sampling, "batch_size": 6}
        sampler = pyg.NeighborSampler(stores, [2], time_attr=time_attr)
        for (batch,) in (
            pyg.LinkNeighborLoader(stores, [2], (BUYS, edges), time_attr=time_attr, **options),
            LinkLoader(stores, sampler, (BUYS, edges), **options),
        ):
            check_typed(batch.cpu(), data)
            yield batch["user"], batch["item"], batch[BUYS], batch[BUYS].input_id

    labels = torch.tensor([0, 1, 2, 0, 1, 2])
    for users, items, links, own in both({"mode": "binary", "amount": 2}, edge_label=labels):
        ends = users.n_id[links.edge_label_index[0]], items.n_id[links.edge_label_index[1]]
        assert torch.stack(ends)[:, : len(own)].equal(edges[:, own])
        assert links.edge_label.tolist() == (labels[own] + 1).tolist() + [0] * 2 * len(own)
    times = torch.arange(10, 16)
    for users, items, links, own in both(
        {"mode": "triplet", "amount": 2}, "time", edge_label_time=times
    ):
        assert users.n_id[users.src_index].equal(edges[0, own])
        assert items.n_id[items.dst_pos_index].equal(edges[1, own])
        assert items.batch[items.dst_neg_index].tolist() == [[i, i] for i in range(len(own))]
        assert users.seed_time.equal(times[own])
        assert "edge_label_index" not in links
    (batch,) = pyg.LinkNeighborLoader(stores, [1], ("user", "item"), batch_size=200)
    assert batch[BUYS].edge_label_index.shape == (2, 100)
    assert "edge_label" not in batch[BUYS]


@alone
def test_no_conversion_renumbers_the_edges(comm):
    stores = integration().from_data(comm, toy(edge_attr=torch.tensor([3, 12, 21])))
    for change in (
        lambda: stores[1].csc(store=True),
        lambda: stores[1].remove_edge_index(None, "coo"),
    ):
        change()
        batch = whole(stores)
        assert dict(zip(pairs(batch), batch.edge_attr.tolist(), strict=True)) == {
            (0, 3): 3,
            (1, 2): 12,
            (2, 1): 21,
        }
    stores[1].put_edge_index((torch.tensor([3]), torch.tensor([0])), None, "coo", size=(4, 4))
    assert pairs(whole(stores)) == [(3, 0)]


def test_each_layout_stands_alone(comm):
    graphs, kind = integration().GraphStore(comm), ("v", "to", "w")
    given = {"coo": ([1, 0], [0, 2]), "csr": ([0, 1, 2], [2, 0])}
    for layout, columns in given.items():
        graphs.put_edge_index(tuple(map(torch.tensor, columns)), kind, layout)
    assert not graphs.remove_edge_index(kind, "csc")
    for layout in ("coo", "csr"):
        assert [attr.layout.value for attr in graphs.get_all_edge_attrs()] == list(given)
        assert tuple(c.tolist() for c in graphs.get_edge_index(kind, layout)) == given.pop(layout)
        assert graphs.remove_edge_index(kind, layout)
    with pytest.raises(KeyError):
        graphs.get_edge_index(kind, "coo")


def test_stores_that_are_filled_by_hand(comm):
    pyg = integration()
    features, graphs = stores = (
        pyg.FeatureStore(comm),
        pyg.GraphStore(comm, memory_type="distributed"),
    )
    features.put_tensor(torch.ones(2, 2), group_name="v", attr_name="x", index=torch.tensor([0, 8]))
    assert features.get_tensor("v", "x", torch.tensor([8, 1, 0]))[:, 0].tolist() == [1, 0, 1]
    graphs.put_edge_index((torch.tensor([1, 0]), torch.tensor([0, 1])), ("v", "to", "v"), "coo")
    (batch,) = pyg.NeighborLoader(stores, [1], ("v", [8, 0] * comm.size), batch_size=2)
    assert (batch["v"].n_id.tolist(), batch["v", "v"].e_id.tolist()) == ([8, 0, 1], [0])

    graphs = pyg.GraphStore(comm)
    graphs.put_graph(shops.shop(comm, node_time=shops.NODE_TIME))
    options = {"time_attr": "time", "batch_size": 30}
    (batch,) = pyg.NeighborLoader((features, graphs), [3], "user", **options)
    assert (
        batch["user"].seed_time.cpu().equal(shops.NODE_TIME["user"][batch["user"].input_id.cpu()])
    )
    with pytest.raises(ws.InvalidValueError, match="has times; pass time_attr"):
        pyg.NeighborLoader((features, graphs), [3], "user")
    with pytest.raises(ws.InvalidValueError, match="has times; pass time_attr"):
        pyg.NeighborSampler(graphs, [3])
    (batch,) = pyg.NeighborLoader((features, graphs), [3], "user", time_attr=None, batch_size=30)
    assert "seed_time" not in batch["user"]


@alone
def test_the_new_loaders_follow_torchs_seed(comm):
    def orders(seed, **options):
        torch.manual_seed(seed)
        loader = integration().LinkNeighborLoader(shop(), [1], BUYS, shuffle=True, **options)
        return next(iter(loader))[BUYS].input_id.item()

    def nodes(seed):
        stores = integration().from_data(comm, toy())
        torch.manual_seed(seed)
        return (
            integration().NeighborLoader(stores, [1], [0] * 99, shuffle=True).state_dict()["seed"]
        )

    assert orders(1) == orders(1) != orders(2)
    assert nodes(1) == nodes(1) != nodes(2)
    assert len({orders(seed, generator=torch.Generator().manual_seed(5)) for seed in (1, 2)}) == 1


@alone
def test_every_attribute_of_a_data_reaches_the_batch(comm):
    names = ["a", "b", "c", "d"]
    fields = {"title": "toy", "num_classes": 2, "mean": torch.ones(1, 5), "names": names}
    data = toy(edge_label=torch.tensor([1, 0, 1]), array=np.array(names), **fields)
    loader = integration().NeighborLoader(data, [-1], [2, 3], batch_size=2)
    batch = next(iter(loader)).cpu()
    assert loader.data is data
    assert (batch.title, batch.num_classes, batch.mean.shape) == ("toy", 2, (1, 5))
    assert batch.names == batch.array.tolist() == ["c", "d", "b", "a"]
    assert batch.edge_label.tolist() == [0, 1]

    batch = whole(toy(edge_label=torch.ones(2), edge_label_index=torch.eye(2).long()))
    assert (batch.edge_label.shape, batch.edge_label_index.shape) == ((2,), (2, 2))
    assert whole(toy(n_id=torch.arange(4) + 10)).n_id.tolist() == [10, 11, 12, 13]


@alone
def test_weights_come_from_an_attribute(comm):
    data = toy(edge_weight=torch.tensor([1.0, 0.0, 2.0]))
    for options in ({"weighted": True}, {"weight_attr": "edge_weight"}):
        assert pairs(whole(data, **options)) == [(2, 1), (0, 3)]
    with pytest.raises(ValueError, match="the weight of edge 2 is -1"):
        whole(toy(w=torch.tensor([1.0, 0.0, -1.0])), weight_attr="w")


@alone
def test_pygs_keywords_work_or_get_a_message(comm):
    nothing = (
        "time_attr input_time weight_attr filter_per_worker transform transform_sampler_output"
    )
    defaults = dict.fromkeys(f"{nothing} neighbor_sampler generator sampler worker_init_fn".split())
    defaults |= {"subgraph_type": "directional", "disjoint": False, "directed": True, "timeout": 0}
    assert pairs(whole(toy(), temporal_strategy="uniform", is_sorted=False, **defaults)) == pairs(
        whole(toy())
    )
    assert whole(toy(), disjoint=True).batch.tolist() == [0, 1, 2, 3, 1, 2, 3]
    assert whole(toy(), transform=lambda batch: batch.update({"mark": 1})).mark == 1
    for options in ({"subgraph_type": "bidirectional"}, {"directed": False}):
        batch = whole(toy(), input_nodes=[2], **options)
        assert (sorted(pairs(batch)), "num_sampled_edges" in batch) == ([(1, 2), (2, 1)], False)
    for text, options in [
        ("sampler= is not taken", {"sampler": [0, 1]}),
        ("input_time needs time_attr", {"input_time": [1]}),
        ("window needs time_attr", {"window": 3}),
        ("neither nodes nor edges", {"time_attr": "time"}),
        ("the edges have no 'w'", {"weight_attr": "w"}),
        (r"train_mask\[:, 0\]", {"input_nodes": torch.ones(4, 2, dtype=torch.bool)}),
    ]:
        with pytest.raises(ws.InvalidValueError, match=text):
            whole(toy(), **options)


@both_kinds
def test_calling_a_loader_gives_the_batch_of_those_inputs(comm, kind):
    pyg, data = integration(), shop()
    stores, index = pyg.from_data(comm, data, memory_type=kind), [4, comm.rank]
    nodes = pyg.NeighborLoader(stores, [2, 2], ("user", range(10, 20)), batch_size=4)
    links = pyg.LinkNeighborLoader(stores, [-1], BUYS, exclude="self", neg_sampling="binary")
    check_typed(batch := nodes(index).cpu(), data)
    assert batch["user"].n_id[:2].tolist() == [14, 10 + comm.rank]
    assert len({str(nodes(index)[BOUGHT].e_id) for _ in range(5)}) > 1
    check_typed(batch := links(index).cpu(), data)
    sources, targets = batch[BUYS].edge_label_index[:, :2]
    ends = torch.stack([batch["user"].n_id[sources], batch["item"].n_id[targets]])
    assert ends.equal(EDGES[BUYS][:, index])
    assert not set(index) & set(batch[BUYS].e_id.tolist())
    assert (nodes.epoch, str(nodes), str(links)) == (0, "NeighborLoader()", "LinkNeighborLoader()")
    with pytest.raises(IndexError, match="index holds id 10"):
        nodes([10 if comm.rank == 0 or kind == "chunked" else 0])


@pytest.mark.backends("cpu")
def test_other_stores_and_data_without_edges_are_taken(comm):
    from torch_geometric.data import Data
    from torch_geometric.testing import MyFeatureStore, MyGraphStore

    data, features, graphs = shop(), MyFeatureStore(), MyGraphStore()
    for kind in data.node_types:
        features.put_tensor(data[kind].x, kind, "x", None)
    for kind in data.edge_types:
        graphs.put_edge_index(tuple(EDGES[kind]), kind, "coo", size=data[kind].size())
    check_typed(batch := whole((features, graphs), input_nodes=("item", range(4))), data)
    assert batch.num_edges > 0

    pyg, likes = integration(), ("user", "likes", "item")
    assert whole(Data(x=torch.ones(4, 1))).num_edges == 0
    data[likes].edge_label_index = EDGES[BUYS]
    batch = pyg.LinkNeighborLoader(data, [1], (likes, EDGES[BUYS]))([0])
    assert (batch[likes].num_edges, batch[likes].edge_label_index.shape) == (0, (2, 1))
    with pytest.raises(ValueError, match="drop ToSparseTensor"):
        pyg.from_data(comm, Data(adj_t=torch.eye(4).to_sparse(), num_nodes=4))


@alone
def test_typed_data_without_an_edge_type_gets_a_message(comm):
    from torch_geometric.data import HeteroData

    pyg, data = integration(), HeteroData(user={"x": torch.ones(3, 2)})
    for make in (
        lambda: pyg.NeighborLoader(data, [2], "user"),
        lambda: pyg.LinkNeighborLoader(data, [2], BUYS),
        lambda: pyg.NeighborSampler(pyg.from_data(comm, data), [2]),
    ):
        with pytest.raises(ws.InvalidValueError, match="no edge type to sample; give one"):
            make()


@both_kinds
@pytest.mark.parametrize(
    "fanouts", [[2], {BUYS: [0], BOUGHT: [2], FOLLOWS: [1]}], ids=["list", "dict"]
)
def test_links_of_a_type_that_the_data_lacks(comm, kind, fanouts):
    data, pyg, likes, edges = shop(), integration(), ("user", "likes", "item"), EDGES[BUYS][:, :4]
    stores, options = pyg.from_data(comm, data, memory_type=kind), {"batch_size": 4}
    options |= {"time_attr": "time", "edge_label_time": torch.arange(4) + 20}
    (batch,) = pyg.LinkNeighborLoader(stores, fanouts, (likes, edges), **options)
    users, items = batch.cpu()[likes].edge_label_index
    ends = torch.stack([batch["user"].n_id[users], batch["item"].n_id[items]])
    assert ends.equal(edges[:, batch[likes].input_id])
    assert set(batch.edge_index_dict) == set(data.edge_types)
    assert batch[BOUGHT].num_edges > 0
    with pytest.raises(ValueError, match="no node type 'cat'"):
        pyg.LinkNeighborLoader(stores, [1], (("user", "likes", "cat"), edges))


@alone
def test_sparse_features_and_the_habits_of_pygs_scripts(comm):
    words = torch.arange(12.0).view(4, 3) % 2
    loader = integration().NeighborLoader(toy(x=words.to_sparse()), [-1], [3, 1, 0], batch_size=2)
    assert (len(loader.dataset), len(loader)) == (3, 2)
    with loader.enable_cpu_affinity(), loader.enable_multithreading(1):
        for batch in loader:
            assert batch.cpu().x.to_dense().equal(words[batch.n_id])


@alone
def test_the_sampler_takes_a_short_edge_type(comm):
    from torch_geometric.loader import LinkLoader

    pyg, edges = integration(), EDGES[BUYS][:, :3]
    stores = pyg.from_data(comm, shop())
    sampler = pyg.NeighborSampler(stores, [2], share_memory=True, is_sorted=False)
    (batch,) = LinkLoader(stores, sampler, (("user", "item"), edges), batch_size=3)
    users, items = batch.cpu()[BUYS].edge_label_index
    assert torch.stack([batch["user"].n_id[users], batch["item"].n_id[items]]).equal(edges)


@both_kinds
def test_a_models_inference_equals_its_pass_over_the_whole_graph(comm, kind):
    from torch_geometric.data import Data
    from torch_geometric.nn import GraphSAGE

    torch.manual_seed(0)
    data = Data(random_rows(30, 3), torch.randint(30, (2, 90)))
    model = GraphSAGE(3, 4, 3, 2, dropout=0.5, norm="batch_norm").to(comm.device)
    stores = integration().from_data(comm, data, memory_type=kind)
    found = model.inference(integration().NeighborLoader(stores, [-1], batch_size=4, shuffle=True))
    assert model.training
    whole = model.eval()(data.x.to(comm.device), data.edge_index.to(comm.device))
    torch.testing.assert_close(found, whole.cpu(), atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match=r"num_neighbors=\[-1\]"):
        model.inference(integration().NeighborLoader(stores, [2]))
