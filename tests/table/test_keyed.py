"""Keyed tables as tables. test_keyed_state_machine.py has their eviction and admission."""

import contextlib
import copy
import gc
import os
import resource
import threading
import weakref

import numpy as np
import pyarrow
import pytest
import torch

import wholestore as ws
from support import emulator
from support.process import kilobytes
from support.ranks import gathered, on_gpu, record_votes
from support.values import assert_same, awkward_keys, random_bits, random_rows
from wholestore.memory.growing import GrowingRows
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.ids import key_set


def locations(comm):
    return ("cpu", "cuda") if on_gpu(comm) else ("cpu",)


def keyed(comm, width=4, dtype=torch.float32, **options):
    return ws.create_keyed_tensor(comm, locations(comm)[-1], dtype, width, **options)


def filled(comm, keys, rows, **options):
    table = keyed(comm, rows.shape[1:], rows.dtype, **options)
    table.scatter(rows[comm.rank :: comm.size], keys[comm.rank :: comm.size])
    return table


def all_keys(comm, table):
    return sorted(key for own in gathered(comm, table.local_keys().tolist()) for key in own)


@pytest.mark.ranks(1, 2)
def test_it_grows_and_keeps_every_row(comm):
    keys, rows = awkward_keys(12_000), random_rows(12_000, 100)
    for location in locations(comm):
        table = ws.create_keyed_tensor(comm, location, torch.float32, [100])
        table.scatter(rows[:50], keys[:50])
        early = table.local()
        for part in torch.arange(50, len(keys)).tensor_split(5):
            own = part[comm.rank :: comm.size]
            table.scatter(rows[own], keys[own])
        assert table.shape == (12_000, 100)
        assert_same(table[table.local_keys()[: len(early)]], early)
        table.remove(keys[::3])
        assert_same(table[keys], rows.index_fill(0, torch.arange(0, len(keys), 3), 0))


@pytest.mark.ranks(1, 2)
def test_keys_come_signed_or_not_and_in_any_shape(comm):
    keys, rows = awkward_keys(12), random_rows(12, 2, 3)
    unsigned = keys.view(torch.uint64)
    table = filled(comm, unsigned, rows)
    arrow = pyarrow.array(unsigned.numpy())
    for given in (keys, unsigned, unsigned.numpy(), unsigned.tolist(), keys.tolist(), arrow):
        assert_same(table[given], rows)
        assert table.contains(given).all()
    assert_same(
        table.gather_async(unsigned.view(3, 4).T).wait(), rows.view(3, 4, 2, 3).transpose(0, 1)
    )
    assert_same(table[np.uint64(2**64 - 1)], rows[1])
    assert_same(table[keys[:5].int()], rows[:5])
    hashed = filled(comm, [2**32 - 1], rows[:1])
    for given in np.array([2**32 - 1], np.uint32), torch.tensor([2**32 - 1], dtype=torch.uint32):
        assert_same(hashed[given], rows[:1])
    for dtype in torch.float16, torch.float64:
        assert_same(table.gather(keys, dtype=dtype), rows.to(dtype))
    assert_same(table[[77, 78]], torch.zeros(2, 2, 3))
    assert table.gather([]).shape == (0, 2, 3)
    assert all_keys(comm, table) == sorted(keys.tolist())
    with pytest.raises(ws.InvalidIdError):
        table.gather([2**64])


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex128])
def test_rows_of_any_dtype_move_bit_for_bit(comm, dtype):
    keys, rows = awkward_keys(30), random_bits((30, 3), dtype)
    table = filled(comm, keys, rows)
    table.remove(keys[:10])
    assert_same(table[keys[10:]], rows[10:])


@pytest.mark.ranks(1, 3)
def test_keys_in_a_pattern_spread_over_ranks_and_buckets(comm):
    for step in 1, 2**32, 2**52:
        keys = torch.arange(3000) * step
        table = filled(comm, keys, torch.ones(3000, 1))
        assert len(table.local_keys()) == pytest.approx(3000 / comm.size, rel=0.1)
        buckets = table_of(table, "t").ids.slots.buckets
        passed = buckets.tensor.view(torch.int32)[:, -1].sum()
        assert passed < 0.3 * len(table.local_keys())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_a_search_gives_keys_and_ties_go_to_the_lower(comm, metric):
    keys = awkward_keys(200).sort().values
    rows, queries = random_rows(200, 3).round(), random_rows(5, 3, seed=comm.rank + 1).round()
    table = filled(comm, keys.flip(0), rows.flip(0))
    exact = queries @ rows.T if metric == "dot" else -(queries[:, None] - rows).square().sum(2)
    left_out = exact.topk(4).indices
    exclude = torch.cat([keys[left_out], torch.full((5, 1), 12345)], 1)
    best = exact.scatter(1, left_out, -torch.inf).sort(descending=True, stable=True)
    for given in exclude, exclude.view(torch.uint64).tolist():
        scores, found = table.topk(queries, 20, metric=metric, exclude=given)
        assert_same(found, keys[best.indices[:, :20]])
        assert scores.cpu().equal(best.values[:, :20] * (1 if metric == "dot" else -1))
    table.remove(keys[2:])
    scores, found = table.topk(queries, 3, metric=metric)
    assert found[:, :2].cpu().sort().values.tolist() == [keys[:2].tolist()] * 5
    assert scores[:, 2].isinf().all()
    assert keyed(comm, 3).topk(queries, 2)[0].isinf().all()


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("drift", [0, 20])
def test_sampled_eviction_hits_within_a_point_of_the_exact_order(comm, evict, drift):
    """Zipf's law over 20,000 keys, whose favourites change by `drift` keys a step."""
    capacity, steps, batch = 1500, 240, 250
    embedding = ws.Embedding(table := keyed(comm, 1, capacity=capacity, evict=evict))
    random, shares = np.random.default_rng(0), np.cumsum(1 / np.arange(1, 20_001))
    last, uses = np.zeros((2, len(shares) + drift * steps), np.int64)
    used = hits = exact_hits = 0
    for clock in range(1, steps + 1):
        keys = shares.searchsorted(random.random(batch) * shares[-1]) + drift * (steps - clock)
        hits, exact_hits = (
            hits + int(table.contains(keys).sum()),
            exact_hits + (last[keys] > 0).sum(),
        )
        embedding(keys)
        last[keys], uses[keys], used = clock, uses[keys] + 1, used + len(set(keys))
        if evict == "lfu" and used >= 10 * capacity:
            uses, used = uses // 2, 0
        spare = np.flatnonzero((last > 0) & (last < clock))
        order = np.lexsort((uses[spare], last[spare])[:: 1 if evict == "lru" else -1])
        gone = spare[order[: max(0, (last > 0).sum() - capacity)]]
        last[gone] = uses[gone] = 0
        assert len(table) == (last > 0).sum()
    assert table.stats().evictions > 10 * capacity
    assert (exact_hits - hits) / (steps * batch) < 0.01


@pytest.mark.ranks(1, 2)
def test_a_sample_finds_the_few_keys_that_may_be_evicted(comm):
    embedding = ws.Embedding(table := keyed(comm, 1, capacity=3000))
    table.scatter(torch.ones(3000, 1), range(3000))
    held = embedding(range(5, 3000))
    embedding(range(-5, 0))
    assert all_keys(comm, table) == [*range(-5, 0), *range(5, 3000)]
    assert held.all()


@pytest.mark.ranks(2)
def test_a_rank_evicts_far_more_keys_than_it_adds(comm):
    keys = torch.arange(6000)
    first = gathered(comm, filled(comm, keys, torch.ones(6000, 1)).local_keys().tolist())[0]
    old, new = keys[~torch.isin(keys, torch.tensor(first))][:2000], torch.tensor(first[:1500])
    table = filled(comm, old, old[:, None].float(), capacity=2000)
    table.scatter(new[:, None].float(), new)
    held = torch.tensor(all_keys(comm, table))
    assert len(held) == 2000
    assert table.contains(new).all()
    assert_same(table[held], held[:, None].float())


def test_waiting_keys_take_bounded_memory(comm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(key_set, "MOST_WAITING", 50)
        embedding = ws.Embedding(table := keyed(comm, admit_after=3))
    for step in range(8):
        embedding(torch.cat([torch.tensor([-1, -2]), torch.arange(40) + 40 * step]))
    embedding(torch.arange(1000, 1500))
    assert all_keys(comm, table) == [-2, -1]
    assert table.stats().refusals == 2 * 2 + 8 * 40 + 500
    assert table_of(table, "t").ids.slots.waiting.count == 50


@pytest.mark.ranks(2)
def test_a_rank_that_cannot_grow_fails_all_and_loses_nothing(comm):
    keys, rows = awkward_keys(5000), random_rows(5000, 300)
    table = filled(comm, keys[:100], rows[:100])

    def refuse(*_):
        raise MemoryError("no room")

    with pytest.MonkeyPatch.context() as patch:
        if comm.rank == 1:
            patch.setattr(GrowingRows, "_extend", refuse)
        with pytest.raises(ws.OutOfMemoryError, match="rank 1"):
            table.scatter(rows, keys)
    assert len(table) == len(all_keys(comm, table)) == 100
    assert_same(table[keys[:100]], rows[:100])
    table.scatter(rows, keys)
    assert_same(table[keys], rows)


@pytest.mark.ranks(1)
@pytest.mark.backends("emulated", "simulated")
def test_a_table_takes_little_more_address_space_than_the_gpu_has_memory(comm):
    before = kilobytes("/proc/self/status", "VmSize")
    table = keyed(comm, 128)
    assert 1024 * (kilobytes("/proc/self/status", "VmSize") - before) < 3 * emulator.DEVICE_BYTES
    assert len(table) == 0


@pytest.mark.ranks(1)
@pytest.mark.backends("emulated")
def test_a_full_gpu_grows_into_what_torch_has_cached(comm):
    keys, rows, emptied = awkward_keys(2000), random_rows(2000, 300), []
    table = keyed(comm, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
        emulator.fail_next("cuMemCreate")
        table.scatter(rows, keys)
    assert emptied == [True]
    assert_same(table[keys], rows)


@pytest.mark.ranks(1)
def test_a_table_grows_again_after_ctrl_c_while_it_grew(comm):
    keys, rows = awkward_keys(4000), random_rows(4000, 300)
    table = filled(comm, keys[:100], rows[:100])

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(GrowingRows, "_describe", interrupt)
        table.scatter(rows, keys)
    for end in 2000, 4000:
        table.scatter_add(rows[len(table) : end], keys[len(table) : end])
    assert_same(table[keys], rows)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("method", ["reset", "move"])
def test_ctrl_c_while_rows_move_leaves_each_with_its_key(comm, tmp_path, method):
    keys, rows = awkward_keys(40), random_rows(40, 4)
    table = filled(comm, keys[:25], rows[:25], capacity=30)

    @contextlib.contextmanager
    def interrupt_once():
        patch.undo()
        yield
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(table_of(table, "t").runtime.backend, "writing", interrupt_once)
        table.remove(keys[:5]) if method == "move" else table.scatter(rows[25:], keys[25:])
    ws.save(tmp_path, {"t": table})
    for each in table, ws.open(comm, tmp_path)["t"]:
        held = each.contains(keys).cpu()
        assert len(each) == held.sum() == (20 if method == "move" else 30)
        assert_same(each[keys[:25]], rows[:25].where(held[:25, None], 0))
    table.scatter(rows[:30], keys[:30])
    assert_same(table[keys[:30]], rows[:30])


@pytest.mark.ranks(2)
def test_a_mapped_gather_takes_no_vote_and_inserting_two(comm):
    keys = awkward_keys(50)
    for options in {}, {"capacity": 50, "admit_after": 2}:
        embedding = ws.Embedding(keyed(comm, **options))
        for salt in 0, 0, 1:
            embedding(keys ^ salt)
        votes = record_votes(comm)
        embedding.gather(keys)
        assert len(votes) == 0
        embedding(keys ^ 1)
        assert len(votes) == 2


@pytest.mark.ranks(2)
def test_bad_arguments_fail_on_all_ranks(comm):
    for bad in {"capacity": 0}, {"evict": "fifo"}, {"admit_after": 0}, {"width": [-1]}:
        with pytest.raises(ws.InvalidValueError, match="rank 1"):
            keyed(comm, **bad if comm.rank == 1 else {})
    with pytest.raises(ws.MismatchError):
        keyed(comm, capacity=10 + comm.rank)
    table = keyed(comm)
    for call in table.remove, ws.Embedding(table):
        with pytest.raises(ws.InvalidTypeError, match="rank 1"):
            call([0.5] if comm.rank == 1 else [1])
    assert len(table) == 0


@pytest.mark.ranks(1, 2)
def test_what_needs_numbered_rows_is_refused(comm):
    table = filled(comm, awkward_keys(8), random_rows(8, 4))
    embedding = ws.Embedding(table)
    for call in (
        table.view,
        lambda: table[:],
        lambda: 3 in table,
        lambda: table.gather([1], skip_negative=True),
        lambda: embedding.reset_parameters(init=torch.nn.init.ones_),
        lambda: ws.TableView(table),
        lambda: ws.full_state_dict(embedding),
        lambda: copy.deepcopy(embedding.state_dict()),
        lambda: embedding.load_state_dict({"weight": torch.zeros(8, 4)}),
    ):
        with pytest.raises(ws.WholeStoreError, match="keyed table"):
            call()


@pytest.mark.ranks(1)
@pytest.mark.backends("cuda")
def test_a_cuda_graph_is_refused(comm):
    table, keys = keyed(comm), torch.ones(4, dtype=torch.int64, device=comm.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        keys.add_(1)
        with pytest.raises(ws.InvalidValueError, match="keyed table"):
            table.gather(keys)


def test_a_frozen_table_inserts_nothing_and_a_closed_one_raises(comm):
    table = filled(comm, awkward_keys(8), random_rows(8, 4))
    table.freeze()
    assert not ws.Embedding(table)([99]).any()
    for write in lambda: table.remove([0]), lambda: table.scatter(torch.ones(1, 4), [99]):
        with pytest.raises(ws.InvalidValueError, match="frozen"):
            write()
    assert len(table) == 8
    slots = weakref.ref(table_of(table, "t").ids.slots)
    table.close()
    gc.collect()
    assert slots() is None
    for call in table.local_keys, lambda: table[[0]], lambda: table.contains([0]):
        with pytest.raises(ws.ClosedError):
            call()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_forked_worker_is_refused_while_keys_may_move(comm):
    table = filled(comm, awkward_keys(8), random_rows(8, 4))
    if (child := os.fork()) == 0:
        try:
            table.gather([0])
        except ws.InvalidTypeError as error:
            os._exit(0 if "keyed table" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_frozen_table(comm, start):
    table = filled(comm, torch.arange(0, 40, 2), rows := random_rows(20, 4))
    table.freeze()
    if comm.rank == 1:
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": start}
        found = torch.utils.data.DataLoader(table, sampler=[[0, 1], [38]], **options)
        assert_same(torch.cat(list(found)), torch.stack([rows[0], torch.zeros(4), rows[19]]))
    comm.barrier()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_tables_reserve_addresses_in_proportion_to_their_size(comm):
    limits, used = resource.getrlimit(resource.RLIMIT_AS), kilobytes("/proc/self/status", "VmSize")
    resource.setrlimit(resource.RLIMIT_AS, (1024 * used + 2**29, limits[1]))
    try:
        tables = [keyed(comm, 64, capacity=10**9, admit_after=2) for _ in range(1000)]
        for table in tables[:20]:
            table.scatter(torch.ones(10, 64), range(10))
        tables[0].scatter(torch.ones(2**17, 64), torch.arange(2**17))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert tables[0][[2**17 - 1]].all()


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_more_tables_have_keys_than_there_are_open_files(comm):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(256, 2 * len(os.listdir("/dev/fd"))), limits[1])
    )
    try:
        count = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        modules = {f"t{n}": ws.Embedding(keyed(comm, 128, seed=0)) for n in range(count)}
        for keys in torch.arange(6), torch.arange(40):
            rows = ws.EmbeddingCollection(modules)(dict.fromkeys(modules, keys))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rows["t0"].all()
    for module in modules.values():
        assert_same(module.gather(keys), rows["t0"].detach())
    (last := table_of(module.weight, "t")).why_frozen = "is frozen"
    with pytest.raises(ws.InvalidValueError, match="ulimit -n"):
        last.__reduce__()


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_a_thread_reads_right_rows_while_other_ranks_move_them(comm):
    table, stop, wrong = keyed(comm, 1, capacity=300), threading.Event(), []
    keys = torch.arange(2000, device=comm.device)

    def read():
        while not stop.is_set():
            rows = table[keys][:, 0]
            wrong.extend(keys[(rows != 0) & (rows != keys)].tolist())

    (thread := threading.Thread(target=read)).start()
    try:
        for part in keys.split(100):
            table.scatter(part[:, None].float(), part)
            table.remove(part[::7])
    finally:
        stop.set()
        thread.join()
    assert not wrong


def test_strings_have_the_same_keys_in_every_release():
    # The digests of `printf STRING | b2sum -l 64`.
    expected = [0xE4A6A0577479B2B4, 0xBCF9A2BA94C6992B, 0x789FB70695EF899A]
    strings = ["", "85123A", "Zoë"]
    for given in strings, np.array(strings), pyarrow.array(strings), map(str.encode, strings):
        assert ws.hash_keys(given).view(torch.uint64).tolist() == expected
    assert ws.hash_keys([]).shape == (0,)
    for bad in "one", ["a", None], [7]:
        with pytest.raises(ws.InvalidTypeError, match="hash_keys"):
            ws.hash_keys(bad)


@pytest.mark.ranks(1)
def test_a_table_that_grew_under_inference_mode_goes_on_outside(comm):
    table = keyed(comm, capacity=5000)
    with torch.inference_mode():
        table.scatter(torch.ones(100, 4), range(100))
    ws.Embedding(table)(range(50, 120))
    assert len(table) == 120
