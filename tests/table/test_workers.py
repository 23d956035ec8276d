"""Tables in a DataLoader's worker processes."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import wholestore as ws
from support.rows_dataset import LookupDataset, RowsDataset
from support.values import assert_same, random_rows

FULL = random_rows(12, 3)


def load(start, *tables):
    options = {"batch_size": 12, "num_workers": 1, "multiprocessing_context": start, "timeout": 60}
    batches = iter(DataLoader(RowsDataset(*tables), **options))
    try:
        return next(batches)
    finally:
        batches._shutdown_workers()  # which takes 5 s when it is left to the garbage collector


def test_a_forked_worker_reads_a_mapped_host_table_and_is_told_of_others(comm, place):
    table = ws.from_tensor(comm, FULL, cache_policy=ws.CachePolicy(rows=4), **place.options)
    table.gather_async([0]).wait()
    if place.mapped and place.memory_location == "cpu":
        assert_same(load("fork", table)[0], FULL)
    elif comm.size > 1:
        with pytest.raises(ws.WholeStoreError, match=r"worker process.*(collective|GPU)"):
            load("fork", table)
    assert_same(table[:], FULL)
    comm.barrier()


def test_so_is_a_spawned_worker(comm):
    tables = [ws.from_tensor(comm, FULL, memory_type=kind) for kind in ("chunked", "continuous")]
    if comm.rank == comm.size - 1:
        for rows in load("spawn", *tables):
            assert_same(rows, FULL)
    with pytest.raises(
        TypeError, match="cannot use a distributed table on cpu, since reading it is"
    ):
        load("spawn", ws.from_tensor(comm, FULL, memory_type="distributed"))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(tables[0])
    if comm.rank == 0:
        tables[0].close()
    comm.barrier()


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_modules_look_up_rows_in_a_spawned_worker(comm):
    table, ids = ws.from_tensor(comm, FULL), torch.tensor([[0, 11], [7, 7]])
    keyed = ws.create_keyed_tensor(comm, "cpu", FULL.dtype, [3])
    keyed.scatter(FULL, torch.arange(12))
    keyed.freeze()
    bags = {"a": ws.EmbeddingBag(table, mode="sum"), "b": ws.EmbeddingBag(keyed, mode="sum")}
    calls = [
        (ws.Embedding(table).double(), ids),
        (ws.Embedding(keyed), ids),
        (ws.shard_embeddings(comm, torch.nn.Embedding.from_pretrained(FULL.clone())), ids),
        (ws.EmbeddingCollection(bags), dict.fromkeys(bags, ids)),
    ]
    if comm.rank == 1:
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 60}
        found = list(DataLoader(LookupDataset(*calls), batch_size=None, **options))
        rows = FULL[ids]
        expected = [rows.double(), rows, rows, dict.fromkeys(bags, rows.sum(1))]
        torch.testing.assert_close(found, expected)
    comm.barrier()
