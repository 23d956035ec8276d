"""A collection's packed and dict forms, and tables that lie whole at a rank, against torch."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn

import wholestore as ws
from support.ranks import gathered, record_transfers, record_votes
from support.values import everything, generator, random_ids, random_rows
from wholestore.nn.table_wise import TableSize, choose_owners
from wholestore.table.front.whole_tensor import table_of

ROWS, BATCH = 12, 5


def packed(features, seed, lone=()):
    """The features in `lone` have one id in each bag."""
    sizes = torch.randint(4, (features, BATCH), generator=generator(seed))
    sizes[list(lone)] = 1
    offsets = torch.cat([sizes.new_zeros(1), sizes.flatten().cumsum(0)])
    return random_ids(ROWS, int(offsets[-1]), seed), offsets


def by_feature(modules, ids, offsets, weights=None):
    inputs = {}
    for n, (name, module) in enumerate(modules.items()):
        starts = offsets[n * BATCH : (n + 1) * BATCH + 1]
        span = slice(starts[0], starts[-1])
        bags = ids[span], starts[:-1] - starts[0], None if weights is None else weights[span]
        inputs[name] = bags if isinstance(module, nn.EmbeddingBag) else bags[:1]
    return inputs


def in_torch(modules, *inputs):
    given = by_feature(modules, *inputs)
    return torch.cat([module(*given[name]) for name, module in modules.items()], 1)


def close(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), rtol=1e-4, atol=1e-4)


def twins(comm, plain, whole=False, **options):
    """Our modules with the rows and settings of torch's."""
    made = {}
    for n, module in enumerate(dict.fromkeys(plain.values())):
        if whole:
            options["partition"] = [ROWS * (rank == n % comm.size) for rank in range(comm.size)]
        table = ws.from_tensor(comm, module.weight.detach(), **options)
        settings = {"padding_idx": module.padding_idx}
        if isinstance(module, nn.EmbeddingBag):
            made[module] = ws.EmbeddingBag(table, mode=module.mode, **settings)
        else:
            made[module] = ws.Embedding(table, **settings)
    return ws.EmbeddingCollection({name: made[module] for name, module in plain.items()})


def mixed():
    plain = {
        "history": nn.EmbeddingBag(ROWS, 16, mode="sum"),
        "user": nn.Embedding(ROWS, 4, padding_idx=1),
        "tags": nn.EmbeddingBag(ROWS, 16, mode="mean", padding_idx=2),
        "peak": nn.EmbeddingBag(ROWS, 6, mode="max"),
        "shop": nn.EmbeddingBag(ROWS, 16, mode="sum"),
    }
    return plain | {"cart": plain["history"]}


def train_beside_torch(comm, plain, tables, weighted=False, learned=False):
    parameters = list(nn.ModuleDict(plain).parameters())
    theirs = torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=1)
    ours = ws.optim.Adagrad(tables, lr=0.1, initial_accumulator_value=1)
    lone = [n for n, module in enumerate(plain.values()) if isinstance(module, nn.Embedding)]
    for step in range(3):
        for rank, call in ((r, c) for r in range(comm.size) for c in range(1 + (step == 2))):
            ids, offsets = packed(len(plain), seed := 100 * step + 10 * rank + call, lone)
            weights = random_rows(len(ids), seed=seed).requires_grad_(learned) if weighted else None
            expected = in_torch(plain, ids, offsets, weights)
            gradient = random_rows(*expected.shape, seed=seed)
            expected.backward(gradient / comm.size)
            if rank != comm.rank:
                continue
            given = weights.detach().requires_grad_(learned) if weighted else None
            if step == 1:
                inputs = by_feature(plain, ids, offsets, given)
                inputs = {name: x if len(x) > 1 else x[0] for name, x in inputs.items()}
                rows = torch.cat(list(tables(inputs).values()), 1)
            else:
                rows = tables(ids.int(), offsets, given)
            close(rows, expected)
            rows.backward(gradient.to(rows.device))
            if learned:
                close(given.grad, comm.size * weights.grad)
        if step == 2:
            close(ws.optim.clip_grad_norm_(tables, 3.0), nn.utils.clip_grad_norm_(parameters, 3.0))
        ours.step(), theirs.step(), theirs.zero_grad()
    for name, module in plain.items():
        close(everything(tables[name].weight), module.weight)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("whole", [False, True])
def test_both_forms_train_as_torchs_modules_do(comm, place, whole):
    train_beside_torch(comm, plain := mixed(), twins(comm, plain, whole, **place.options))


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("layout", ["chunked", "distributed", "whole", "cached"])
def test_packed_weights(comm, layout, learned):
    plain = {
        str(n): nn.EmbeddingBag(ROWS, w, mode="sum", padding_idx=0) for n, w in enumerate([4, 4, 6])
    }
    options = {"memory_type": "chunked" if layout == "chunked" else "distributed"}
    options["cache_policy"] = ws.CachePolicy(rows=8) if layout == "cached" else None
    tables = twins(comm, plain, layout == "whole", **options)
    train_beside_torch(comm, plain, tables, True, learned)


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_dtypes_codecs_and_keys_share_one_result(comm, memory_type):
    def table(dtype, owner=None):
        partition = None if owner is None else [ROWS * (r == owner) for r in range(comm.size)]
        full = random_rows(ROWS, 8).to(dtype)
        return ws.from_tensor(comm, full, memory_type=memory_type, partition=partition)

    keyed = ws.create_keyed_tensor(comm, "cpu", torch.float32, [8])
    keyed.scatter(random_rows(6, 8), torch.arange(6))
    fronts = [table(torch.float16), table(torch.bfloat16, comm.size - 1), keyed]
    fronts += [table(torch.float32, owner).quantize("int8") for owner in (None, comm.size - 1)]
    bags = {str(n): ws.EmbeddingBag(front, mode="mean") for n, front in enumerate(fronts)}
    tables, (ids, offsets) = ws.EmbeddingCollection(bags), packed(len(bags), comm.rank)
    inputs = by_feature(bags, ids, offsets)
    expected = [
        nn.functional.embedding_bag(given, front[torch.arange(ROWS)].cpu().float(), starts).to(
            front.dtype
        )
        for front, (given, starts, _) in zip(fronts, inputs.values(), strict=True)
    ]
    with torch.no_grad():
        close(tables(ids, offsets), torch.cat([rows.float() for rows in expected], 1))
        for found, rows in zip(tables(inputs).values(), expected, strict=True):
            close(found, rows)


@pytest.mark.ranks(1)
def test_an_unused_result_gives_its_rows_no_gradient(comm):
    """Under weight decay, a gradient of zeros would move them."""
    tables = twins(comm, plain := mixed())
    optimizer = ws.optim.SGD(tables, lr=0.1, weight_decay=0.5)
    rows = tables({"history": [[1]], "shop": [[2]], "cart": [[3]], "user": [4]})
    rows["history"].mul_(2).sum().backward()
    optimizer.step()
    for name, moved in (("history", [1]), ("shop", []), ("user", [])):
        changed = (everything(tables[name].weight) != plain[name].weight).any(1)
        assert changed.nonzero()[:, 0].tolist() == moved


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_a_collection_follows_its_modules_and_tables(comm, memory_type):
    plain = {name: nn.EmbeddingBag(ROWS, 4, mode="sum") for name in "ab"}
    tables, inputs = twins(comm, plain, memory_type=memory_type), packed(2, comm.rank)
    close(tables(*inputs), in_torch(plain, *inputs))
    for modules in (plain, tables):
        modules["a"].mode, modules["b"].padding_idx = "max", 3
    close(tables(*inputs), in_torch(plain, *inputs))
    tables["a"].table.resize(ROWS + 7)
    tables["b"].table.set_cache_policy(ws.CachePolicy(rows=4))
    close(tables(*inputs), in_torch(plain, *inputs))
    assert not tables([ROWS + 6], [0, 1, 1]).any()
    close(copy.deepcopy(tables)(*inputs), in_torch(plain, *inputs))
    shards = weakref.ref(table_of(tables["a"].table, "table").shards)
    tables["a"].table.close()
    assert shards() is None
    with pytest.raises(ws.ClosedError):
        tables(*inputs)


@pytest.mark.backends("cpu")
def test_a_dropped_collection_frees_its_tables_at_once(comm):
    tables = twins(comm, mixed(), True, memory_type="distributed")
    tables(*packed(6, 0, [1])).sum().backward()
    table = weakref.ref(table_of(tables["shop"].table, "table"))
    gc.disable()
    try:
        del tables
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole", [False, True])
def test_bad_packed_input_on_one_rank_raises_on_all(comm, whole):
    plain = {"a": nn.EmbeddingBag(ROWS, 4, mode="sum"), "b": nn.EmbeddingBag(ROWS, 4)}
    tables, good = twins(comm, plain, whole, memory_type="distributed"), ([1, 2], [0, 1, 2])
    for text, *bad in [
        ("id 12 is out of range for 12 rows", [1, 12], [0, 1, 2]),
        ("id -1 ", [-1, 1], [0, 1, 2]),
        ("2 x B \\+ 1 offsets", [1, 2], [0, 1]),
        ("2 x B \\+ 1 offsets", [1], [0]),
        ("one dimension", [[1, 2]], [0, 1, 2]),
        ("mode='sum', not 'mean'", *good, [1.0, 1.0]),
        ("ids and offsets, not list", [1, 2]),
        ("by itself", {"a": [[1]]}, [0]),
    ]:
        with pytest.raises(ws.WholeStoreError, match=f"failed on .*: .*{text}"):
            tables(*bad if comm.rank == comm.size - 1 else good)
    assert tables([], [0]).shape == (0, 8)
    assert tables(*good).shape == (1, 8)


@pytest.mark.ranks(1)
def test_malformed_packed_offsets_touch_no_other_memory(comm):
    tables = twins(comm, {"a": nn.EmbeddingBag(ROWS, 4), "b": nn.Embedding(ROWS, 4)})
    for offsets in ([1, 2, 3], [0, 4, 3], [0, 2, 2**40], [0, -5, 3], [0, 1, 3]):
        with pytest.raises(ws.InvalidValueError, match="offsets must"):  # noqa: PT012
            tables([1, 2, 3], offsets)
            comm.barrier()


@pytest.mark.ranks(2)
def test_a_whole_table_sends_one_row_and_one_gradient_for_each_bag(comm):
    bags, size, width = 50, 20, 32
    model = nn.ModuleList(nn.EmbeddingBag(1000, width, mode="sum") for _ in range(4))
    model.append(nn.Embedding(10, width))
    ws.shard_embeddings(comm, model, memory_type="distributed")
    owned = gathered(comm, [len(module.table.local()) for module in model])
    assert owned == [[1000, 0, 1000, 0, 5], [0, 1000, 0, 1000, 5]]
    tables = ws.EmbeddingCollection({str(n): model[n] for n in range(4)})
    optimizer, ids = ws.optim.SGD(tables), random_ids(1000, 4 * bags * size, comm.rank)
    votes, sent = record_votes(comm), record_transfers(comm)
    for _ in range(2):
        votes.clear(), sent.clear(), [module.table.stats(reset=True) for module in model]
        tables(ids, torch.arange(4 * bags + 1) * size).sum().backward()
        optimizer.step()
    each_way = 4 * width + 8 + 4 * size
    assert sum(sent) == 2 * 4 * bags * each_way
    assert len(votes) == 3  # the lookup, and two for the step
    other = model[1 - comm.rank].table.stats()
    assert (other.same_host_rows, other.same_host_bytes) == (2 * bags, 2 * bags * each_way)


@pytest.mark.ranks(2)
def test_a_whole_table_takes_any_mixture_of_gradients(comm):
    """Sums on one rank or both, weighted or not, beside maxima, single rows and none at all."""
    plain = {name: nn.EmbeddingBag(ROWS, 4, mode="sum") for name in "ab"}
    tables = twins(comm, plain, True, memory_type="distributed")
    optimizers = (
        ws.optim.SGD(tables, lr=0.1),
        torch.optim.SGD(nn.ModuleDict(plain).parameters(), 0.1),
    )

    def losses(modules, look_up, rank):
        ids, offsets = packed(2, rank)
        square, weight = (
            random_ids(ROWS, 6, rank).view(2, 3).to(modules["a"].weight.device),
            modules["a"].weight,
        )
        results = look_up(ids, offsets), look_up(ids, offsets, random_rows(len(ids)))
        results += nn.functional.embedding_bag(square, weight, mode="max"), weight[square]
        return [rows.sin().sum() for rows in results]

    for used in ([[0], []], [[0], [1]], [[1, 2], [3]], [[0, 1, 2, 3], [2]]):
        ours = losses(tables, tables, comm.rank)
        for place in used[comm.rank]:
            ours[place].backward()
        for rank, places in enumerate(used):
            theirs = losses(plain, functools.partial(in_torch, plain), rank)
            for place in places:
                (theirs[place] / 2).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        for name, module in plain.items():
            close(everything(tables[name].weight), module.weight)


@pytest.mark.ranks(3)
def test_stats_count_each_table_of_a_set_as_if_it_were_alone(comm, place):
    def stats(together):
        tables = twins(comm, {name: nn.EmbeddingBag(ROWS, 4) for name in "abc"}, **place.options)
        optimizers = [ws.optim.SGD(m) for m in ([tables] if together else tables.children())]
        for step in range(2):
            ids = {
                name: random_ids(ROWS, 6, 9 * step + n + comm.rank).view(2, 3)
                for n, name in enumerate("abc")
            }
            rows = tables(ids).values() if together else [tables[name](ids[name]) for name in ids]
            sum(rows).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        return [tables[name].table.stats() for name in "abc"]

    found = stats(True), stats(False)
    if place.memory_type == "hierarchy":  # where a stack gives the relays other rows
        counts = [[[s.local_bytes, s.remote_rows, s.remote_bytes] for s in each] for each in found]
        found = torch.tensor(gathered(comm, counts)).sum(0).tolist()
    assert found[0] == found[1]


def test_small_tables_are_balanced_by_bytes_and_then_by_number():
    sizes = [TableSize(rows, 1, True) for rows in (4000, 500, 300, 200, 400, *[1] * 6)]
    owners = choose_owners([*sizes, TableSize(5, 1, False)], 3)
    assert owners[0] is owners[-1] is None
    loads = [
        sum(s.rows for s, o in zip(sizes, owners[:-1], strict=True) if o == r) for r in range(3)
    ]
    assert max(loads) == 500
    assert choose_owners(sizes[1:2], 2) == [None]


def constant_bag(comm, value, rows=ROWS, **options):
    table = ws.from_tensor(comm, torch.full((rows, 2), float(value)), **options)
    return ws.EmbeddingBag(table, mode="sum")


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_module_that_replaces_another_is_looked_up_and_trained(comm):
    shared = constant_bag(comm, 1)
    tables = ws.EmbeddingCollection({"a": shared, "b": constant_bag(comm, 2), "c": shared})
    inputs = [0, 0, 0], [0, 1, 2, 3]
    assert tables(*inputs).tolist() == [[1, 1, 2, 2, 1, 1]]
    copied, tables.a = copy.deepcopy(tables), constant_bag(comm, 5)
    copied.b = constant_bag(comm, 7)
    assert tables["c"] is tables.a
    optimizer = ws.optim.SGD(tables, lr=1)
    tables(*inputs).sum().backward()
    optimizer.step()
    assert tables(*inputs).tolist() == [[3, 3, 1, 1, 3, 3]]
    assert tables({"c": [[0, 1]]})["c"].tolist() == [[8, 8]]
    assert copied(*inputs).tolist() == [[1, 1, 7, 7, 1, 1]]
    tables.b = nn.EmbeddingBag(ROWS, 2)
    with pytest.raises(ws.InvalidTypeError, match="'b' must be a wholestore Embedding"):
        tables(*inputs)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_forward_that_would_be_skipped_is_refused(comm):
    class Scaled(ws.EmbeddingBag):
        def forward(self, *inputs):
            return 8 * super().forward(*inputs)

    class Named(ws.EmbeddingBag):
        pass

    table = constant_bag(comm, 1).table
    with pytest.raises(ws.InvalidTypeError, match="'a' has a forward of its own"):
        ws.EmbeddingCollection({"a": Scaled(table)})
    tables = ws.EmbeddingCollection({"a": Named(table)})
    assert tables([0], [0, 1]).tolist() == [[1, 1]]
    tables.a = Scaled(tables.a.weight)
    with pytest.raises(ws.InvalidTypeError, match="'a' has a forward of its own"):
        tables([0], [0, 1])


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_a_bad_id_names_its_feature(comm, memory_type):
    sizes = {"user": 9, "shop": 3, "item": 3}
    bags = {name: constant_bag(comm, 1, n, memory_type=memory_type) for name, n in sizes.items()}
    tables = ws.EmbeddingCollection(bags)
    for inputs in ([8, 2, 3], [0, 1, 2, 3]), ({"item": [[-1]], "user": [[8]]},):
        with pytest.raises(ws.InvalidIdError, match="feature 'item' has an id out of range"):
            tables(*inputs)
