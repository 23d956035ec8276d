"""Loads that read only what has changed."""

import itertools
import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.chains import (
    KEYS,
    ROWS,
    WIDTH,
    change,
    contents,
    ids_of,
    loads_in_full,
    location,
    new_table,
    refresh,
    save_uncompacted,
)
from support.ranks import gathered
from support.values import assert_same, random_ids, random_rows


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def among(comm, ranks):
    part = comm.split(int(comm.rank >= ranks))
    return part if comm.rank < ranks else None


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("savers", "followers"), [(1, 3), (3, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("keyed", [True, False])
def test_a_copy_and_a_list_of_changes_follow_on_any_ranks(comm, tmp_path, savers, followers, keyed):
    saving, following = among(comm, savers), among(comm, followers)
    trained = saving and new_table(saving, keyed)
    copy = mark = before = None
    for round in range(4):
        for step in range((1, 1, 3, 2)[round] if saving else 0):
            change(saving, trained, 10 * round + step)
            save_uncompacted(tmp_path, {"t": trained}, comm=saving, wait=bool(step % 2))
        now = contents(trained) if saving else None
        comm.barrier()
        if following and copy is None:
            copy = ws.open(following, tmp_path, memory_location=location(comm))["t"]
        elif following:
            refresh(tmp_path, {"t": copy}, comm=following)
        found = contents(copy) if following else None
        changes = ws.changes(tmp_path, "t", since=mark)
        if comm.rank == 0:
            assert_same(found, now)
            assert len(copy) == len(trained)
        if comm.rank == 0 and mark:
            ids, differs = ids_of(copy), (now != before).any(1)
            assert changes.written.tolist() == sorted(ids[differs & (now[:, 0] == 1)].tolist())
            assert torch.isin(ids[now[:, 0] < before[:, 0]], changes.removed).all()
            assert not torch.isin(ids[now[:, 0] == 1], changes.removed).any()
        assert (changes.written is None) == (mark is None)
        mark, before = changes.mark, now
        comm.barrier()


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize("form", ["frozen", "cached", "int8", "int4 of the trainer's"])
def test_frozen_cached_and_quantized_copies_follow_also_a_plain_save(comm, tmp_path, keyed, form):
    trained = new_table(comm, keyed)
    save_uncompacted(tmp_path, {"t": trained})
    copy = ws.open(comm, tmp_path, memory_type="distributed" if form == "cached" else "auto")["t"]
    if form == "cached":
        copy.set_cache_policy(ws.CachePolicy(rows=2 * ROWS))
    copy.freeze()
    if "int" in form:
        copy = (trained if "trainer" in form else copy).quantize(form[:4])
    for step in range(4):
        for _ in range(2):
            assert_same(
                contents(copy), contents(trained.quantize(form[:4]) if "int" in form else trained)
            )
        change(comm, trained, step)
        save_uncompacted(tmp_path, {"t": trained}, incremental=step != 1)
        assert loads_in_full(tmp_path, {"t": copy}) == (step == 1)
    with pytest.raises(ValueError, match="read-only"):
        copy[[0]] = 1.0
    ws.save(tmp_path / "other", {"t": new_table(comm, keyed)})
    with pytest.raises(ValueError, match="does not hold the rows"):
        ws.load(tmp_path / "other", {"t": copy})


@pytest.mark.parametrize("incremental", [True, False])
def test_a_row_that_cannot_be_quantized_changes_nothing(comm, tmp_path, incremental):
    trained = ws.from_tensor(comm, random_rows(ROWS, WIDTH).bfloat16())
    save_uncompacted(tmp_path, {"t": trained})
    before = contents(copy := trained.quantize("int8"))
    trained[[0, ROWS - 1]] = torch.tensor([[1.0], [torch.nan]])
    save_uncompacted(tmp_path, {"t": trained}, incremental=incremental)
    with pytest.raises(ValueError, match=f"row {ROWS - 1} holds NaN"):
        ws.load(tmp_path, {"t": copy})
    assert_same(contents(copy), before)
    trained[[ROWS - 1]] = 2.0
    save_uncompacted(tmp_path, {"t": trained}, incremental=incremental)
    assert loads_in_full(tmp_path, {"t": copy}) != incremental
    assert_same(contents(copy), contents(trained.quantize("int8")))


def write_in_a_worker(table):
    if (child := os.fork()) == 0:
        try:
            table[[5]] = 9.0
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def train(table):
    optimizer = ws.optim.SGD(embedding := ws.Embedding(table), lr=1)
    yield
    embedding(ids_of(table)[:3]).sum().backward()
    optimizer.step()
    yield


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    "how", ["scatter", "view", "kept view", "worker", "step", "keyed step", "remove", "insert"]
)
def test_a_copy_that_was_written_to_is_loaded_in_full(comm, tmp_path, how):
    trained = new_table(comm, keyed=how in ("keyed step", "remove", "insert"))
    save_uncompacted(tmp_path, {"t": trained})
    copy, is_last = ws.open(comm, tmp_path)["t"], comm.rank == comm.size - 1
    view, training = copy.local() if how == "kept view" and is_last else None, train(copy)
    next(training)
    ws.load(tmp_path, {"t": copy})
    if "step" in how:
        next(training)
    elif how == "remove":
        copy.remove(KEYS[:1])
    elif how == "insert":
        ws.Embedding(copy)(KEYS[-1:])
    elif how == "scatter" and is_last:
        copy[[0]] = 9.0
    elif how == "worker" and is_last:
        write_in_a_worker(copy)
    elif is_last:
        (copy.local() if view is None else view)[0] = 9.0
        del view
    change(comm, trained, 1)
    save_uncompacted(tmp_path, {"t": trained})
    assert loads_in_full(tmp_path, {"t": copy})
    assert_same(contents(copy), contents(trained))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_refreshed_model_and_optimizer_train_on_as_the_trainers_do(comm, tmp_path, evict):
    def run():
        options = {"capacity": ROWS, "evict": evict, "admit_after": 2, "seed": 1}
        model = torch.nn.Sequential(ws.Embedding(new_table(comm, True, **options)))
        return {"model": model, "optimizer": ws.optim.Adam(model, lr=0.1)}

    def step(things, seed):
        for _ in range(2):
            ids = KEYS[random_ids(len(KEYS), 10, seed + 50 * comm.rank)]
            things["model"](ids).square().sum().backward()
            things["optimizer"].step()

    def table_of(things):
        return things["model"][0].weight

    def usage_of(things):
        keys = ws.table.front.whole_tensor.table_of(table_of(things), "weight").ids
        by_key = zip(keys.slots.keys.tolist(), keys.usage.tensor.tolist(), strict=False)
        return keys.clock, keys.uses_since_aging, dict(by_key)

    trainer, follower = run(), run()
    for seed in range(5):
        step(trainer, seed)
        save_uncompacted(tmp_path, trainer, wait=False)
        if seed != 2:
            assert loads_in_full(tmp_path, follower) == (seed == 0)
    assert table_of(trainer).stats().evictions > 10
    assert usage_of(follower) == usage_of(trainer)
    for things in trainer, follower:  # whose rows lie in another order, and so evict other samples
        table_of(things).resize(None)
    for seed, things in itertools.product(range(5, 12), (trainer, follower)):
        step(things, seed)
    assert_same(contents(table_of(follower)), contents(table_of(trainer)))


def test_an_optimizer_that_skipped_saves_gets_no_state_of_a_key_that_came_and_went(comm, tmp_path):
    def run():
        embedding = ws.Embedding(new_table(comm, True, seed=1))
        return {"embedding": embedding, "optimizer": ws.optim.Adam(embedding, lr=0.1)}

    def step(things):
        things["embedding"](KEYS[ROWS - 6 : ROWS + 6]).square().sum().backward()
        things["optimizer"].step()
        return things["embedding"].weight

    trainer, follower = run(), run()
    save_uncompacted(tmp_path, trainer)
    ws.load(tmp_path, follower)
    table = step(trainer)
    save_uncompacted(tmp_path, trainer)
    table.remove(KEYS[ROWS - 3 : ROWS + 3])
    save_uncompacted(tmp_path, trainer)
    refresh(tmp_path, follower)
    assert_same(contents(step(follower)), contents(step(trainer)))


@pytest.mark.parametrize("capacity", [2 * ROWS, None])
def test_a_frozen_copy_takes_a_larger_capacity_from_its_own_folder(comm, tmp_path, capacity):
    save_uncompacted(tmp_path, {"t": (trained := new_table(comm, True, capacity=ROWS))})
    small, bounded = trained.quantize("int8"), ws.open(comm, tmp_path)["t"]
    with pytest.raises(ValueError, match="read-only"):
        small.resize(capacity)
    (stranger := new_table(comm, True, capacity=ROWS)).freeze()
    trained.resize(capacity)
    for added in KEYS[ROWS : ROWS + 6].split(3):
        trained[added] = 1.0
        save_uncompacted(tmp_path, {"t": trained})
        ws.load(tmp_path, {"t": small})
        assert_same(contents(small), contents(trained.quantize("int8")))
    assert small.capacity == (capacity or len(trained))
    with pytest.raises(ValueError, match="does not hold the rows"):
        ws.load(tmp_path, {"t": stranger})
    with pytest.raises(ValueError, match=f"a capacity of {ROWS} cannot hold"):
        ws.load(tmp_path, {"t": bounded})
    bounded.freeze()
    ws.load(tmp_path, {"t": bounded}, strict=False)
    assert len(bounded) == bounded.capacity == stranger.capacity == ROWS


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_refresh_reads_little_more_than_the_changed_rows(comm, tmp_path):
    keys, table = torch.arange(40_000) * 7, ws.create_keyed_tensor(comm, "cpu", torch.float32, 64)
    table.scatter(random_rows(40_000, 64), keys)
    things = {"t": table, "bias": torch.ones(3), "step": 0}
    ws.save(tmp_path, things, incremental=True)
    served = {"t": ws.open(comm, tmp_path)["t"], "bias": torch.zeros(3)}
    table.remove(keys[5::200])
    table.scatter(torch.ones(2000, 64), keys[::20])
    ws.save(tmp_path, things | {"step": 1}, incremental=True)
    before = bytes_read()
    assert ws.load(tmp_path, served)["step"] == 1
    assert bytes_read() - before < 1.2 * 2000 * (256 + 8)
    assert_same(served["t"][keys], table[keys])
    assert served["bias"].tolist() == [1, 1, 1]


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("damage", ["rows", "keys", "end", "cut", "gone", "dense"])
def test_a_damaged_save_changes_nothing(comm, tmp_path, damage):
    trained = {"plain": new_table(comm, False), "keyed": new_table(comm, True, 256)}
    trained["bias"] = torch.zeros(3000)
    save_uncompacted(tmp_path, trained)
    served = ws.open(comm, tmp_path)
    before = [contents(served[name]) for name in ("plain", "keyed")]
    for name in "plain", "keyed":
        change(comm, trained[name], 1, 40)
    save_uncompacted(tmp_path, trained | {"bias": torch.ones(3000)})
    arrays = json.loads((tmp_path / "manifest.json").read_text())["arrays"]
    piece = arrays["keyed"]["history"][0]["written"][-1]
    place = {"keys": piece["ids"], "dense": arrays["bias"]["parts"][0]}.get(damage, piece["values"])
    whole = (file := tmp_path / place["file"]).read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    at = start + json.loads(whole[8:start])[place["key"]]["data_offsets"][1] - 1
    comm.barrier()
    if comm.rank == 0:
        damaged = bytearray(whole[:-9] if damage == "cut" else whole)
        damaged[-1 if damage == "end" else at] ^= damage != "cut"
        file.unlink() if damage == "gone" else file.write_bytes(damaged)
    with pytest.raises(ws.WholeStoreError, match=r"damaged|No such file"):
        ws.load(tmp_path, served)
    assert not served["bias"].any()
    for name, rows in zip(("plain", "keyed"), before, strict=True):
        assert_same(contents(served[name]), rows)
    if comm.rank == 0:
        file.write_bytes(whole)
    refresh(tmp_path, served)
    assert_same(contents(served["keyed"]), contents(trained["keyed"]))


@pytest.mark.backends("cpu", "simulated")
def test_each_lookup_of_another_thread_sees_one_save(comm, tmp_path):
    """Every save writes its number to the same rows of two tables, and moves keys about."""
    trained = {"plain": new_table(comm, False), "keyed": new_table(comm, True)}
    watched = {"plain": torch.arange(0, ROWS, 20), "keyed": KEYS[ROWS - 30 : ROWS]}

    def save(number):
        trained["keyed"].remove(KEYS[10 * number : 10 * number + 10])
        trained["keyed"][KEYS[ROWS + 15 * number :][:15]] = -1.0
        for name, ids in watched.items():
            trained[name][ids] = float(number)
        save_uncompacted(tmp_path, trained, incremental=number % 4 != 3)

    save(0)
    served = ws.open(comm, tmp_path, memory_location=location(comm))
    modules = {"plain": ws.Embedding(served["plain"]), "keyed": ws.EmbeddingBag(served["keyed"])}
    collection, seen, stop = ws.EmbeddingCollection(modules), [], threading.Event()
    features = {"plain": watched["plain"], "keyed": watched["keyed"][:, None]}

    def look_up():
        stream = torch.cuda.Stream(comm.device) if comm.device.type == "cuda" else None
        with torch.no_grad(), torch.cuda.stream(stream):
            while not stop.wait(0.0005):
                seen.append(torch.cat(list(collection(features).values())))
                seen.append(served["keyed"].gather(watched["keyed"]))
                seen.append(served["plain"].gather_async(watched["plain"]).wait())
                seen[-3:] = [rows.unique().tolist() for rows in seen[-3:]]

    def slow_put(table, block, put=ws.table.table.Table.put):
        put(table, block)
        stop.wait(0.004 * (1 + comm.rank))

    with ThreadPoolExecutor(1) as pool, mock.patch("wholestore.table.table.Table.put", slow_put):
        reader = pool.submit(look_up)
        try:
            for number in range(1, 7):
                save(number)
                ws.load(tmp_path, served)
        finally:
            stop.set()
        reader.result()
    assert all(len(numbers) == 1 for numbers in seen)
    assert seen == sorted(seen)
    assert max(gathered(comm, len({number for (number,) in seen}))) > 2


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_refresh_outlives_the_chain_that_it_reads(comm, tmp_path):
    trained = new_table(comm, True)
    save_uncompacted(tmp_path, {"t": trained})
    copy, mark = ws.open(comm, tmp_path)["t"], ws.changes(tmp_path, "t").mark
    change(comm, trained, 1)
    save_uncompacted(tmp_path, {"t": trained})
    expected, other = contents(trained), comm.split(0)

    def replace_first(*arguments, real=ws.persist.load.read_deltas):
        ws.save(tmp_path, {"t": new_table(other, True)}, comm=other)
        return real(*arguments)

    with mock.patch("wholestore.persist.load.read_deltas", replace_first):
        refresh(tmp_path, {"t": copy})
    assert_same(contents(copy), expected)
    assert ws.changes(tmp_path, "t", since=mark, until=copy).written is None
    assert loads_in_full(tmp_path, {"t": copy})
    assert_same(contents(copy), contents(new_table(comm, True)))


def report_rows(table, orders, results):
    for _ in iter(orders.get, None):
        try:
            results.put(table.gather(KEYS[:ROWS]).tolist())
        except ws.WholeStoreError as error:
            results.put(str(error))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_frozen_table_never_changes_under_a_worker(comm, tmp_path):
    save_uncompacted(tmp_path, {"t": (trained := new_table(comm, True))})
    (copy := ws.open(comm, tmp_path)["t"]).freeze()
    context, rows = multiprocessing.get_context("fork"), copy[KEYS[:ROWS]].tolist()
    queues = [(context.SimpleQueue(), context.SimpleQueue()) for _ in range(2)]
    workers = [
        context.Process(target=report_rows, args=(copy, *its), daemon=True) for its in queues
    ]

    def ask(worker):
        orders, results = queues[worker]
        orders.put(True)
        return results.get()

    try:
        for worker in workers:
            worker.start()
        assert ask(0) == rows
        refresh(tmp_path, {"t": copy})
        change(comm, trained, 1)
        save_uncompacted(tmp_path, {"t": trained})
        with pytest.raises(ValueError, match="end the worker processes"):
            ws.load(tmp_path, {"t": copy})
        assert ask(0) == rows
        queues[0][0].put(None)
        workers[0].join()
        refresh(tmp_path, {"t": copy})
        assert "loaded after this worker began" in ask(1)
    finally:
        for worker in workers:
            worker.kill()
    assert_same(contents(copy), contents(trained))


@pytest.mark.ranks(1)
@pytest.mark.backends("cuda")
def test_a_copy_that_a_cuda_graph_writes_to_is_loaded_in_full(comm, tmp_path):
    save_uncompacted(tmp_path, {"t": (trained := new_table(comm, False))})
    copy, graph = new_table(comm, False), torch.cuda.CUDAGraph()
    ids, rows = torch.arange(2, device=comm.device), torch.ones(2, WIDTH, device=comm.device)
    with torch.cuda.graph(graph):
        copy.scatter(rows, ids, assume_unique=True)
    ws.load(tmp_path, {"t": copy})
    graph.replay()
    ws.load(tmp_path, {"t": copy})
    assert_same(contents(copy), contents(trained))


def step_with(optimizer_class, embedding):
    optimizer = optimizer_class(embedding.parameters(), lr=1.0)
    yield
    embedding([0]).sum().backward()
    optimizer.step()
    yield


WRITES = {
    "init": lambda embedding: torch.nn.init.zeros_(embedding.weight),
    "in place": lambda embedding: embedding.weight.data.mul_(2),
    "slice": lambda embedding: embedding.weight.data[:2].zero_(),
    "reset": lambda embedding: embedding.reset_parameters(),
    "max_norm": lambda embedding: ws.Embedding(embedding.weight, max_norm=0.1)([0]),
    "state": lambda embedding: embedding.load_state_dict({"weight": torch.ones(ROWS, WIDTH)}),
    "add": lambda embedding: embedding.weight.scatter_add(torch.ones(1, WIDTH), [0]),
}


@pytest.mark.backends("cpu")
def test_a_load_undoes_each_way_to_write_to_a_weight(comm, tmp_path):
    ws.save(tmp_path, {"e": (trained := new_table(comm, False))})
    copy = ws.Embedding(new_table(comm, False))
    for way in (*WRITES.values(), torch.optim.SGD, torch.optim.Adam, ws.optim.Adagrad):
        steps = step_with(way, copy) if isinstance(way, type) else (way(copy) for _ in range(2))
        next(steps)
        ws.load(tmp_path, {"e": copy})
        refresh(tmp_path, {"e": copy})
        next(steps)
        comm.barrier()
        assert not contents(copy.weight).equal(contents(trained))
        ws.load(tmp_path, {"e": copy})
        assert_same(contents(copy.weight), contents(trained))
        comm.barrier()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("keyed", [True, False])
def test_a_copy_on_a_disk_follows(comm, tmp_path, keyed):
    save_uncompacted(path := tmp_path / "run", {"t": (trained := new_table(comm, keyed))})
    copy = ws.open(comm, path, memory_location=ws.Disk(tmp_path / "disk", memory=2**20))["t"]
    for step in range(3):
        change(comm, trained, step)
        save_uncompacted(path, {"t": trained})
        refresh(path, {"t": copy})
        assert_same(contents(copy), contents(trained))
