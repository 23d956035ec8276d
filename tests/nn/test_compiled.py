"""Lookups inside torch.compile's graphs, beside the same lookups run eagerly."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import wholestore as ws
from support.values import random_ids, random_rows

pytestmark = pytest.mark.backends("cpu")

ROWS, WIDTH = 30, 4
KEYS = torch.arange(ROWS) * -(2**57)


class EveryLookup(nn.Module):
    def __init__(self, comm, memory_type):
        super().__init__()
        torch.manual_seed(0)
        self.plain = nn.Embedding(ROWS, WIDTH, padding_idx=3)
        self.weighted = nn.EmbeddingBag(ROWS, WIDTH, mode="sum")
        self.output = nn.Linear(WIDTH, ROWS)
        self.output.weight = self.plain.weight
        self.factor = nn.Parameter(torch.tensor(0.7))
        ws.shard_embeddings(comm, self, memory_type=memory_type)

        def table(width):
            return ws.from_tensor(comm, random_rows(ROWS, width), memory_type=memory_type)

        def keyed():
            return ws.create_keyed_tensor(comm, "cpu", torch.float32, [WIDTH], seed=1)

        self.keyed, self.keyed_bags = ws.Embedding(keyed()), ws.EmbeddingBag(keyed(), mode="max")
        bags = {"a": ws.EmbeddingBag(table(WIDTH)), "b": ws.EmbeddingBag(table(2), mode="sum")}
        self.features = ws.EmbeddingCollection({**bags, "c": ws.Embedding(table(WIDTH))})
        self.packed = ws.EmbeddingCollection(bags)

    def forward(self, ids, offsets):
        self.keyed(KEYS[ids] + 1)  # unused, but it inserts its keys
        twice = self.plain(ids).sin() + self.plain(ids).cos()
        by_name = self.features({"c": ids, "b": (ids, offsets, ids * self.factor), "a": ids[None]})
        ends = torch.cat([offsets, offsets + len(ids), offsets.new_full((1,), 2 * len(ids))])
        results = [
            by_name["b"],
            by_name["c"],  # and "a" is left unused
            self.packed(ids.repeat(2), ends),
            self.output(twice),
            checkpoint(lambda: self.plain.weight[ids - 5, 1:].tanh(), use_reentrant=False),
            self.plain.weight.index_select(0, ids) * self.plain.weight[2],
            self.weighted(ids, offsets, per_sample_weights=ids * self.factor),
            self.keyed(KEYS[ids].view(1, -1)),
            self.keyed_bags(KEYS[ids], offsets),
        ]
        return sum(result.sin().mean() for result in results)


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def one_graph():
    return torch._dynamo.config.patch(error_on_recompile=True)


def state_of(model):
    tables = {name: p for name, p in model.named_parameters() if hasattr(p, "memory_type")}
    rows = {n: t.gather(KEYS if "keyed" in n else torch.arange(ROWS)) for n, t in tables.items()}
    return rows, len(model.keyed.weight), model.factor.detach(), model.output.bias.detach()


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_one_graph_of_any_size_under_ddp_trains_as_eager_code(comm, memory_type):
    def train(compiles):
        model = EveryLookup(comm, memory_type)
        run = DistributedDataParallel(compiled(model, dynamic=True) if compiles else model)
        optimizer = ws.optim.Combined(
            torch.optim.SGD(model.parameters(), 0.1), ws.optim.SGD(model, 0.5, momentum=0.9)
        )
        for step in range(3):
            ids = random_ids(ROWS, 7 + 3 * step + comm.rank, 10 * step + comm.rank)
            run(ids, torch.arange(3 + step) * 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model)

    with one_graph():
        torch.testing.assert_close(train(True), train(False))


def small_model(comm, ours=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    return ws.shard_embeddings(comm, model) if ours else model


@pytest.mark.ranks(1)
def test_inductor_neither_merges_lookups_nor_writes_over_their_gradients(comm):
    def loss(model, ids):
        first, second = model(ids), model(ids)
        return (first * second.exp()).sum()

    fused, gradients = compiled(loss, backend="inductor"), []
    # Without the second, inductor first compiles and runs a trial for each instruction set.
    with torch._inductor.config.patch({"force_disable_caches": True, "cpp.vec_isa_ok": True}):
        for run, model in (fused, small_model(comm)), (loss, small_model(comm, False)):
            run(model, random_ids(ROWS, 9, 0)).backward()
            gradients.append([parameter.grad.to_dense() for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.ranks(1)
def test_a_graph_follows_the_table_that_it_is_given(comm):
    """Also when that is a copy, frozen or cast, and whatever autograd is asked for."""
    ids = random_ids(ROWS, 9, 0)
    loss = compiled(lambda model: model(ids).square().sum())
    model, plain = small_model(comm), small_model(comm, False)
    other, weight = copy.deepcopy(model), model[0].weight
    plain(ids).square().sum().backward()

    torch.autograd.grad(loss(model), model[2].weight)
    loss(model).backward(inputs=[model[2].bias])
    with one_graph():
        result = loss(other)
    result.backward(inputs=[other[0].weight])
    assert weight.grad is None
    torch.testing.assert_close(other[0].weight.grad.to_dense(), plain[0].weight.grad)

    weight.requires_grad_(False)
    loss(model).backward()
    assert weight.grad is None
    assert loss(model.double()).dtype == torch.float64
    with torch.inference_mode():
        torch.testing.assert_close(loss(other), result.detach())


@pytest.mark.ranks(1)
def test_a_graph_follows_the_collection_that_it_is_given(comm):
    ids, offsets = random_ids(ROWS, 4, 0), torch.arange(5)
    tables = ws.EmbeddingCollection({name: ws.EmbeddingBag(ROWS, WIDTH) for name in "ab"})
    other, look_up = copy.deepcopy(tables), compiled(lambda tables: tables(ids, offsets))
    torch.testing.assert_close(look_up(tables), tables(ids, offsets))
    with one_graph():
        look_up(other).sum().backward(inputs=list(other.parameters()))
    assert tables["b"].weight.grad is None
    assert other["b"].weight.grad.to_dense().sum() == 2 * WIDTH
    assert not look_up(tables.requires_grad_(False)).requires_grad
    assert look_up(tables.double()).dtype == torch.float64


@pytest.mark.ranks(1)
def test_what_is_no_lookup_runs_between_graphs(comm):
    model, ids = small_model(comm), random_ids(ROWS, 9, 0)
    weight, optimizer = model[0].weight, torch.optim.Adam(model.parameters(), 0.1)

    def iteration(model, optimizer, rows_of):
        with torch.no_grad():
            model[0].weight.mul_(0.5)
        (model(ids) * rows_of(ids)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    plain, in_pieces = small_model(comm, False), compiled(iteration, fullgraph=False)
    theirs = torch.optim.Adam(plain.parameters(), 0.1)
    for _ in range(2):
        in_pieces(model, optimizer, lambda ids: weight.gather(ids))
        iteration(plain, theirs, lambda ids: plain[0](ids).detach())
    assert optimizer.param_groups[0]["params"][0] is weight
    torch.testing.assert_close(ws.full_state_dict(model), plain.state_dict())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="mul_ of a table cannot be compiled"):
        compiled(lambda: weight.data.mul_(2))()
    with pytest.raises(RuntimeError, match="writes to a view of a table"):
        compiled(lambda: weight.data[1].zero_().sum())()


@pytest.mark.ranks(1)
def test_a_view_that_leaves_its_graph_still_writes_to_the_table(comm):
    weight = small_model(comm)[0].weight

    def across_graphs():
        row = weight.data[1]
        torch._dynamo.graph_break()
        row.zero_()

    compiled(across_graphs, fullgraph=False)()
    compiled(lambda: weight.data[0], fullgraph=False)().zero_()
    assert not weight.gather([0, 1]).any()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot leave a graph"):
        compiled(lambda: weight[0])()


@pytest.mark.ranks(1)
def test_a_keyed_table_compiles_and_is_counted_whatever_keys_it_has_gained(comm):
    keyed = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [WIDTH]))
    rows = keyed(KEYS[:3])
    whole = compiled(lambda keys: keyed(keys) * keyed.embedding_dim)
    torch.testing.assert_close(whole(KEYS[:3]), rows * WIDTH)
    for count in (len, lambda w: w.shape[0], lambda w: w.numel() // WIDTH):
        times = compiled(lambda one: one * count(keyed.weight), fullgraph=False)  # noqa: B023
        for _ in range(2):
            keyed(KEYS[: len(keyed.weight) + 1])
            assert times(torch.ones(())) == len(keyed.table)


@pytest.mark.ranks(1)
def test_torchs_own_functions_and_slices_of_any_length(comm):
    def loss(weight, ids):
        rows = nn.functional.embedding(ids, weight, padding_idx=-1, scale_grad_by_freq=True)
        bags = nn.functional.embedding_bag(ids[None], weight, mode="max")
        positions = (
            weight[: len(ids)] * weight[-2 * len(ids) :: 2] * weight.detach()[ids, ids % 2, None]
        )
        return (rows * bags * positions).sum() + (rows @ weight.T).sin().sum() + weight.norm()

    ours, theirs = (small_model(comm, each)[0].weight for each in (True, False))
    in_graph = compiled(loss, dynamic=True)
    for count in 5, 7:
        with one_graph():
            in_graph(ours, ids := random_ids(ROWS, count, 0)).backward()
        loss(theirs, ids).backward()
    torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("strict", [False, True])
def test_export_names_the_way_out(comm, strict):
    with pytest.raises((TypeError, RuntimeError), match=r"ws\.unshard"):
        torch.export.export(small_model(comm), (torch.tensor([1]),), strict=strict)
