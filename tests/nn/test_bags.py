"""Pooled lookups and collections, against nn.EmbeddingBag."""

import copy

import pytest
import torch
from torch import nn

import wholestore as ws
from support import simulator
from support.process import MemoryPeak
from support.ranks import record_votes
from support.values import everything, generator, random_ids, random_rows

ROWS = 40


def jagged(seed, bags=9, last=False):
    """Ids and offsets, with empty bags at both ends and one bag past a chunk of gradients."""
    sizes = torch.randint(5, (bags,), generator=generator(seed))
    sizes[0], sizes[-1], sizes[3] = 0, 0, 600
    ends = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    ids = random_ids(ROWS, int(ends[-1]), seed)
    ids[ends[3] : ends[4] - 20] = 7
    return ids, ends if last else ends[:-1]


def close(actual, expected, **limits):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), **limits)


def loss(rows, seed):
    return (rows * random_rows(*rows.shape, seed=seed).to(rows)).sum()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_a_bag_looks_up_and_trains_as_torchs(comm, place, mode):
    weighted, full = mode == "weighted", random_rows(ROWS, 6)
    options = {"mode": "sum" if weighted else mode, "padding_idx": 2}
    plain = nn.EmbeddingBag.from_pretrained(full.double(), freeze=False, **options)
    policy = ws.CachePolicy(rows=16) if mode == "mean" else None
    bag = ws.EmbeddingBag(
        ws.from_tensor(comm, full, **place.options, cache_policy=policy), **options
    )
    ours, theirs = ws.optim.SGD(bag, lr=0.01), torch.optim.SGD(plain.parameters(), lr=0.01)
    for step in range(2):
        for rank in range(comm.size):
            ids, offsets = jagged(seed := 10 * step + rank)
            weights = random_rows(len(ids), seed=seed).requires_grad_() if weighted else None
            expected = plain(ids, offsets, weights.double() if weighted else None)
            (loss(expected, seed) / comm.size).backward()
            if rank == comm.rank:
                given = weights.detach().requires_grad_() if weighted else None
                rows = bag(ids.int(), offsets, given)
                close(rows, expected.float(), rtol=1e-4, atol=1e-3)
                loss(rows, seed).backward()
                if weighted:
                    close(given.grad, comm.size * weights.grad, rtol=1e-4, atol=1e-3)
        ours.step(), theirs.step(), theirs.zero_grad()
        close(everything(bag.weight), plain.weight.float(), rtol=1e-4, atol=1e-4)
        comm.barrier()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_float_width_and_form_of_input(comm, dtype):
    ids, offsets = jagged(0, last=True)
    for width in (1, 7, 16, 32, 64, 128, 516):
        full = random_rows(ROWS, width).to(dtype)
        table = ws.from_tensor(comm, full)
        for mode in ("sum", "mean", "max"):
            bag = ws.EmbeddingBag(table, mode=mode, include_last_offset=True)
            plain = nn.EmbeddingBag.from_pretrained(
                full.double(), mode=mode, include_last_offset=True
            )
            limits = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}
            with torch.no_grad():
                close(bag(ids.numpy(), offsets.tolist()), plain(ids, offsets).to(dtype), **limits)
                square = ids[-12:].view(3, 4).T
                close(bag(square), plain(square).to(dtype), **limits)
                assert bag([], [0]).shape == (0, width)
                assert not bag(torch.empty(2, 0, dtype=torch.int64)).any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_bags_of_a_quantized_table(comm, memory_type):
    table = ws.from_tensor(comm, random_rows(ROWS, 6), memory_type=memory_type).quantize("int8")
    expected = nn.functional.embedding_bag(
        jagged(comm.rank)[0], everything(table), jagged(comm.rank)[1]
    )
    close(ws.EmbeddingBag(table)(*jagged(comm.rank)), expected, rtol=1e-4, atol=1e-5)


def raised_by(comm, call):
    """A GPU may raise as late as the next barrier."""
    with pytest.raises(ws.WholeStoreError) as raised:  # noqa: PT012
        call()
        comm.barrier()
    return raised.value


@pytest.mark.ranks(1)
def test_bad_input_names_its_cause_and_moves_no_row(comm):
    table = ws.from_tensor(comm, full := random_rows(ROWS, 4))
    bag, ids = ws.EmbeddingBag(table, mode="sum"), [1, 2, 3]
    last = ws.EmbeddingBag(table, include_last_offset=True)
    for kind, text, call in [
        (ValueError, "bag 0 do not", lambda: bag(ids, [1, 2])),
        (ValueError, "never fall", lambda: bag(ids, [0, 2, 1])),
        (ValueError, "end within", lambda: bag(ids, [0, 2**40])),
        (ValueError, "never fall", lambda: bag(ids, [0, -1])),
        (ValueError, "bag 1 do not", lambda: last(ids, [0, 1, 2])),
        (ValueError, "too few", lambda: last(ids, [0])),
        (ValueError, "too few", lambda: bag(ids, [])),
        (ValueError, "needs offsets", lambda: bag(ids)),
        (ValueError, "no offsets", lambda: bag([ids], [0])),
        (ValueError, "one or two dimensions", lambda: bag([[ids]])),
        (TypeError, "offsets must be int32", lambda: bag(ids, [0.0])),
        (ValueError, "input's shape", lambda: bag(ids, [0], [1.0])),
        (TypeError, "must be floats", lambda: bag(ids, [0], torch.ones(3, dtype=torch.int64))),
        (ValueError, "mode='sum'", lambda: last(ids, [0, 3], [1.0] * 3)),
        (IndexError, "id 40 is out of range for 40 rows", lambda: bag([[1, 40]])),
        (IndexError, "id -1 ", lambda: bag([[1, -1]])),
        (
            TypeError,
            "cannot record",
            lambda: torch.jit.trace(lambda i: bag(i), torch.tensor([ids])),
        ),
        (ValueError, "mode must be", lambda: ws.EmbeddingBag(table, mode="min")),
        (TypeError, "floats", lambda: ws.EmbeddingBag(ws.from_tensor(comm, torch.arange(3)))),
    ]:
        error = raised_by(comm, call)
        assert isinstance(error, kind), error
        assert text in str(error)
    assert everything(table).equal(full)


@pytest.mark.ranks(2)
def test_a_mistake_on_one_rank_of_a_collective_table_raises_on_all(comm):
    bag = ws.EmbeddingBag(ws.from_tensor(comm, random_rows(ROWS, 4), memory_type="distributed"))
    tables = ws.EmbeddingCollection({"a": bag})
    for text, good, bad in [
        ("id 40 ", {"a": [[1]]}, {"a": [[40]]}),
        ("needs offsets", {"a": [[1]]}, {"a": [1]}),
        ("no feature 'b'", {"a": [[1]]}, {"b": [[1]]}),
    ]:
        with pytest.raises(ws.WholeStoreError, match=f"failed on rank 1: .*{text}"):
            tables(bad if comm.rank == 1 else good)
    assert tables({"a": [[1]]})["a"].shape == (1, 4)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(ROWS, 3, padding_idx=0)
        self.history = nn.EmbeddingBag(ROWS, 8, mode="sum")
        self.tags = nn.EmbeddingBag(ROWS, 8, mode="max", include_last_offset=True)

    def modules_by_feature(self):
        return {"user": self.user, "type": self.history, "cart": self.history, "tags": self.tags}


def inputs(seed):
    features = {"tags": jagged(seed, last=True), "user": random_ids(ROWS, 12, seed).view(3, 4)}
    return features | {"type": jagged(seed + 50), "cart": random_ids(ROWS, 10, seed).view(5, 2)}


@pytest.mark.ranks(3)
def test_a_collection_trains_as_its_modules_do_in_one_vote(comm, place, tmp_path):
    plain = Features()
    model = ws.shard_embeddings(comm, copy.deepcopy(plain), **place.options)
    tables = ws.EmbeddingCollection(model.modules_by_feature())
    assert list(tables.state_dict()) == ["user.weight", "type.weight", "tags.weight"]
    ours = ws.optim.Adagrad(tables, lr=0.1, initial_accumulator_value=1)
    theirs = torch.optim.Adagrad(plain.parameters(), lr=0.1, initial_accumulator_value=1)
    votes = record_votes(comm)
    for _ in range(2):
        for rank in range(comm.size):
            expected = {
                name: plain.modules_by_feature()[name](*given if type(given) is tuple else [given])
                for name, given in inputs(rank).items()
            }
            (sum(loss(rows, rank) for rows in expected.values()) / comm.size).backward()
            if rank == comm.rank:
                votes.clear()
                found = tables(inputs(rank))
                taken = len(votes)
                assert list(found) == list(expected)
                for name, rows in found.items():
                    close(rows, expected[name], rtol=1e-4, atol=1e-2)
                sum(loss(rows, rank) for rows in found.values()).backward()
        norm = ws.optim.clip_grad_norm_(tables, 50.0)
        close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 50.0), rtol=1e-4, atol=0)
        ours.step(), theirs.step(), theirs.zero_grad()
    assert taken == (0 if place.mapped else 2 if place.memory_type == "hierarchy" else 1)
    for name in ("user", "history", "tags"):
        close(
            everything(getattr(model, name).weight), getattr(plain, name).weight, rtol=0, atol=1e-4
        )

    ws.save(tmp_path, {"tags": model.tags})
    opened = ws.open(comm, tmp_path)["tags"]
    with torch.no_grad():
        close(opened(*jagged(0, last=True)), plain.tags(*jagged(0, last=True)), rtol=0, atol=1e-4)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_torchs_tools_see_the_gradient_of_each_row(comm, mode):
    full, (ids, offsets) = random_rows(ROWS, 4), jagged(1)
    plain = nn.EmbeddingBag.from_pretrained(full.clone(), freeze=False, mode=mode)
    bag = ws.EmbeddingBag.from_pretrained(full, freeze=False, mode=mode)
    for module, optimizer in (
        (plain, torch.optim.SGD(plain.parameters(), 1)),
        (bag, ws.optim.SGD(bag, 1)),
    ):
        rows = module(ids, offsets)
        gradient = random_rows(*rows.shape).to(rows.device)
        gradient[0] = torch.nan  # of an empty bag, which reaches no row
        rows.backward(gradient)
        assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
        nn.utils.clip_grad_value_(module.parameters(), 0.5)
        optimizer.step()
    close(everything(bag.weight), plain.weight)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("mode", ["mean", "max", "weighted"])
def test_no_row_is_stored_for_each_id(comm, mode):
    table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [1000, 512])
    bag = ws.EmbeddingBag(table, mode="sum" if mode == "weighted" else mode)
    optimizer, ids = ws.optim.Adagrad(bag), random_ids(1000, 200_000, 0).view(100, -1)
    with MemoryPeak() as peak:
        bag(ids, None, torch.ones(ids.shape) if mode == "weighted" else None).sum().backward()
        optimizer.step()
    assert peak.extra < ids.numel() * 512 * 4 / 8


@pytest.mark.ranks(2)
@pytest.mark.backends("simulated")
@pytest.mark.parametrize(("memory_type", "waits"), [("chunked", 0), ("distributed", 1)])
def test_a_collection_waits_only_for_its_exchange(comm, memory_type, waits):
    options = {"memory_type": memory_type, "memory_location": "cuda"}
    bags = {
        str(n): ws.EmbeddingBag(ws.from_tensor(comm, random_rows(ROWS, 4 * n), **options))
        for n in (1, 2, 3)
    }
    tables, ids = ws.EmbeddingCollection(bags), random_ids(ROWS, 12, 0).view(3, 4).to(comm.device)
    for _ in range(2):
        with simulator.counting() as counts:
            tables(dict.fromkeys(bags, ids))
    if counts.nccl_launches or not waits:  # ranks that share a GPU also wait to stage
        assert counts.host_waits == waits
    assert waits or counts.launches == 3  # to pack the ids, to pool, and to label them for the step


@pytest.mark.ranks(1, 2)
def test_one_table_trains_through_an_embedding_and_a_bag(comm, tmp_path):
    theirs = torch.nn.Embedding.from_pretrained(random_rows(6, 3), freeze=False)
    ours = ws.Embedding(ws.from_tensor(comm, theirs.weight))
    model = torch.nn.ModuleList([ours, bag := ws.EmbeddingBag(ours.weight, mode="sum")])
    optimizers = ws.optim.Adagrad(model, lr=0.1), torch.optim.Adagrad(theirs.parameters(), lr=0.1)
    for _ in range(2):
        (ours([1, 4]).square().sum() + bag([[1, 2]]).sin().sum()).backward()
        rows = theirs(torch.tensor([[1, 4], [1, 2]]))
        (rows[0].square().sum() + rows[1].sum(0).sin().sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        torch.testing.assert_close(ws.optim.clip_grad_norm_(model, 0.5).cpu(), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        ws.save(tmp_path, objects := {"model": model, "optimizer": optimizers[0]})
        ws.load(tmp_path, objects)
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    torch.testing.assert_close(ours.weight[:].cpu(), theirs.weight.detach())


@pytest.mark.ranks(1)
def test_max_norm_refuses_to_pool_rows_that_it_cannot_shrink(comm):
    (table := ws.from_tensor(comm, torch.full((2, 2), 9.0))).freeze()
    with pytest.raises(ws.InvalidValueError, match="max_norm"):
        ws.EmbeddingBag(table, max_norm=1.0)([[0, 1]])
