"""What every stored kind must do. A new kind adds its example here."""

from unittest import mock

import pytest
import torch

import wholestore as ws
from support.typed_graphs import BUYS, NODE_TIME, WEIGHT, shop
from support.values import everything, random_ids, random_rows
from wholestore.graph.graph import csc_of, topology_of
from wholestore.persist.objects import kinds
from wholestore.persist.objects.kinds import KINDS, kind_of


def table(comm, seed):
    return ws.from_tensor(comm, random_rows(7, 3, seed=seed))


def graph(comm, seed):
    """Only the weights depend on the seed, since a graph fills only one with the same edges."""
    ends = random_ids(7, 40, seed=0).view(2, -1)
    return ws.Graph.from_edges(comm, *ends, weight=random_rows(20, 1, seed=seed)[:, 0].abs())


def module(comm, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(ws.Embedding(table(comm, seed)), torch.nn.Linear(3, 2))


def optimizer(comm, seed):
    embedding = ws.Embedding(table(comm, 0))
    made = ws.optim.Adam(embedding, lr=1 + seed)
    (embedding([seed, 5]) * (1 + seed)).sum().backward()
    made.step()
    return made


def rows(tensor):
    return everything(tensor).tolist()


def optimizer_contents(made):
    (state,) = made.state.values()
    return made.param_groups[0]["lr"], state["step"], rows(state["exp_avg"])


# For each kind: how to make one from a seed, and its contents by other means than the kind's.
EXAMPLES = {
    "table": (table, rows),
    "embedding": (
        lambda comm, seed: ws.Embedding(table(comm, seed), padding_idx=2),
        lambda embedding: (rows(embedding.weight), embedding.padding_idx),
    ),
    "graph": (graph, lambda g: {name: rows(t) for name, t in csc_of(g).tables().items()}),
    "hetero_graph": (
        lambda comm, seed: shop(comm, node_time=NODE_TIME, weight={BUYS: WEIGHT[BUYS] + seed}),
        lambda g: [
            g.num_nodes,
            [(s.name, rows(s.times)) for s in topology_of(g).nodes[:2]],
            [(*s[:3], *map(rows, s.csc.tables().values())) for s in topology_of(g).edges],
        ],
    ),
    "module": (module, lambda model: (rows(model[0].weight), model[1].weight.tolist())),
    "state": (optimizer, optimizer_contents),
    "value": (
        lambda comm, seed: {"table": table(comm, seed), "dense": torch.tensor([seed])},
        lambda value: (rows(value["table"]), value["dense"].tolist()),
    ),
}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", list(KINDS))
def test_a_kind_saves_loads_and_opens(comm, tmp_path, name):
    make, contents = EXAMPLES[name]
    saved, other = make(comm, 1), make(comm, 2)
    assert kind_of(saved).name == name
    assert contents(other) != contents(saved)
    ws.save(tmp_path, {"it": saved})
    ws.load(tmp_path, {"it": other})
    assert contents(other) == contents(saved)

    opened = ws.open(comm, tmp_path)
    if not KINDS[name].opens:
        assert opened == {}
    elif "it" in opened:
        assert contents(opened["it"]) == contents(saved)
    else:  # only its tables
        assert {key: rows(t) for key, t in opened.items()} == {"it.0.weight": contents(saved)[0]}

    stranger = graph(comm, 0) if name != "graph" else table(comm, 0)
    with pytest.raises(ws.InvalidValueError, match=f"saved as a {name}"):
        ws.load(tmp_path, {"it": stranger})


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_kind_of_a_later_release_is_named(comm, tmp_path):
    ws.save(tmp_path, {"it": graph(comm, 0), "step": 3})
    with mock.patch.dict(kinds.KINDS):  # which also puts their order back
        del kinds.KINDS["graph"]
        with pytest.raises(ws.InvalidValueError, match="knows no graph; upgrade"):
            ws.open(comm, tmp_path)
        assert ws.load(tmp_path) == {"step": 3}
