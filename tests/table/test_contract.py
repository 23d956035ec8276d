"""Every operation on every combination of ids, shards and codec, against a dict of rows."""

import os
import threading
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import pytest
import torch

import wholestore as ws
from support.dict_shards import InDicts
from support.quantized import round_trip
from support.ranks import gathered, on_gpu, record_votes
from support.values import assert_same, awkward_keys, random_ids, random_rows
from wholestore.comm.hosts import Peer
from wholestore.comm.job import Job
from wholestore.device import select
from wholestore.sharing.server import Server
from wholestore.table.codecs import CODECS

ROWS = 60
# One of the formats that kernels decode stands for them all.
FORMATS = [None, "int8", *(name for name, codec in CODECS.items() if not codec((4,)).in_kernels)]
# For each kind of shards, given a folder, the options with which `ws.open` makes it.
SHARDS = {
    "mapped": lambda _: {},
    "mapped on the GPU": lambda _: {"memory_location": "cuda"},
    "distributed": lambda _: {"memory_type": "distributed"},
    "disk": lambda _: {"memory_location": "disk"},
    "paged": lambda folder: {"memory_location": ws.Disk(folder, memory=2**14)},
    "in dicts": lambda _: {"memory_location": InDicts()},
    "attached": None,
}


class Case(NamedTuple):
    table: ws.WholeTensor
    ids: torch.Tensor  # ascending
    rows: torch.Tensor  # as they read
    format: str | None

    def check(self, table, rows=None):
        rows = self.rows if rows is None else rows
        assert (len(table), type(table)) == (len(rows), type(self.table))
        assert_same(table[self.ids], rows)
        ws.init().barrier()  # before another rank writes


@contextmanager
def serving(comm, folder):
    name = f"contract-{gathered(comm, os.getpid())[0]}"
    if comm.rank > 0:
        comm.barrier()
        yield name
        comm.barrier()
        return
    alone = Job.for_worker(0, [Peer("here", None)])  # a server runs on the CPU
    alone.channel.connect(alone.store)
    with Server(name) as server:
        server.load(ws.Communicator(alone), [str(folder)])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        comm.barrier()
        yield name
        comm.barrier()
        server.shutdown()


def as_read(rows, format):
    if (codec := CODECS[format]((4,))).in_kernels:
        return round_trip(rows, format)
    return codec.numbers(select.cpu_runtime(), codec.encode(rows, range(ROWS)))


def make(comm, folder, keyed, shards, format, cached):
    rows = random_rows(ROWS, 4)
    if keyed:
        ids, table = (
            awkward_keys(ROWS).sort().values,
            ws.create_keyed_tensor(comm, "cpu", torch.float32, 4),
        )
        table.scatter(rows, ids)
    else:
        ids, table = torch.arange(ROWS), ws.from_tensor(comm, rows)
    if format:
        table, rows = table.quantize(format), as_read(rows, format)
    ws.save(folder, {"t": table})
    if shards == "attached":
        with serving(comm, folder) as name:
            table = ws.attach(comm, name)["t"]
    else:
        table = ws.open(comm, folder, **SHARDS[shards](folder.with_name("shards")))["t"]
    if cached:
        table.set_cache_policy(ws.CachePolicy(rows=32))
        table.warm(ids[:10])
    return Case(table, ids, rows, format)


def check_reads(comm, case):
    table, ids, rows, _ = case
    for seed in (0, 0, 0, 1):  # a cache admits a row when it comes again
        places = random_ids(ROWS, 24, seed + 2 * comm.rank).view(6, 4)
        assert_same(table[ids[places]], rows[places])
    assert_same(table.gather_async(ids, dtype=torch.float64).wait(), rows.double())
    assert table.gather([]).shape == (0, 4)
    bag = ws.EmbeddingBag(table, mode="sum").requires_grad_(False)
    torch.testing.assert_close(bag(ids[places]).cpu(), rows[places].sum(1))
    if isinstance(table, ws.KeyedTensor):
        assert table.contains([ids[3], 12345]).tolist() == [True, False]
        assert not table[[12345, 12345]].any()
        assert sorted(chain(*gathered(comm, table.local_keys().tolist()))) == ids.tolist()


def check_search(comm, case):
    table, ids, rows, _ = case
    queries = random_rows(3, 4, seed=7 + comm.rank)
    order = (queries.double() @ rows.double().T).argsort(descending=True, stable=True)
    expected = torch.cat([ids[order[:, 1:]], torch.full((3, 3), -1)], 1)
    assert_same(table.topk(queries, ROWS + 2, exclude=ids[order[:, :1]])[1], expected)
    if table.collective and comm.size > 1:
        with pytest.raises(ws.InvalidValueError, match="collective=False"):
            table.topk(queries, 2, collective=False)
    elif comm.rank == comm.size - 1:
        votes = record_votes(comm)
        found = table.topk(queries, 5, exclude=ids[order[:, :1]], collective=False)[1]
        assert_same(found, expected[:, :5])
        assert_same(ws.Embedding(table).eval()(ids).detach(), rows)
        assert not votes
    comm.barrier()


def check_copies(comm, case, folder):
    clone = case.table.clone()
    case.check(clone)
    clone.scatter(torch.zeros(ROWS, 4), case.ids)
    comm.barrier()
    case.check(case.table.quantize("int4"), round_trip(case.rows, "int4"))
    ws.save(folder, {"t": case.table}, wait=False).wait()
    case.check(ws.open(comm, folder)["t"])
    ws.load(folder, {"t": clone})
    case.check(clone)
    ws.load(folder, {"t": case.table})
    case.check(case.table)


def check_writes(comm, case):
    table, ids, rows, _ = case
    if table.frozen:
        for write in (
            lambda: table.scatter(rows, ids),
            lambda: table.scatter_add(rows, ids),
            lambda: table.resize(5),
            lambda: ws.optim.SGD(ws.Embedding(table)),
            table.local,
        ):
            with pytest.raises(ws.InvalidValueError, match=r"read-only|no rows of numbers"):
                write()
        return
    own = slice(comm.rank, None, comm.size)
    table.scatter(2 * rows[own], ids[own])
    comm.barrier()
    table.scatter_add(-rows[own], ids[own], collective=True)
    comm.barrier()
    case.check(table)
    optimizer = ws.optim.SGD(embedding := ws.Embedding(table), lr=1, momentum=0.5)
    for expected in rows - 1, rows - 1 - 1.5:
        embedding(ids).sum().backward()
        optimizer.step()
        assert_same(table[ids], expected)
        comm.barrier()
        table.resize(ROWS + 10)
    assert_same(table[ids], rows - 1 - 1.5)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("keyed", [False, True])
def test_every_operation_works_on_every_table(comm, tmp_path, keyed, shards, format, cached):
    if shards == "mapped on the GPU" and not on_gpu(comm):
        shards = "mapped"
    case = make(comm, tmp_path / "first", keyed, shards, format, cached)
    check_reads(comm, case)
    if cached and (
        case.table.memory_location == "disk" or (shards == "distributed" and comm.size > 1)
    ):
        assert case.table.stats().cache_hits > 0
    check_search(comm, case)
    check_copies(comm, case, tmp_path / "second")
    check_writes(comm, case)
