"""Chains of incremental saves in tiny tables, and copies that follow them."""

import contextlib
from unittest import mock

import torch

import wholestore as ws
from support.ranks import on_gpu
from support.values import awkward_keys, random_ids, random_rows
from wholestore.persist.reading import filling
from wholestore.persist.writing import compaction

ROWS, WIDTH = 600, 16
KEYS = awkward_keys(2 * ROWS)


def save_uncompacted(path, objects, **options):
    """As if files cost nothing to open, which for a tiny table is most of a load."""
    with mock.patch.object(compaction, "_RANK_COST", 2**30):
        if saving := ws.save(path, objects, **{"incremental": True, **options}):
            saving.wait()


def location(comm):
    return "cuda" if on_gpu(comm) else "cpu"


def new_table(comm, keyed, width=WIDTH, **options):
    if not keyed:
        return ws.from_tensor(comm, random_rows(ROWS, width), memory_location=location(comm))
    table = ws.create_keyed_tensor(comm, location(comm), torch.float32, width, **options)
    table.scatter(random_rows(ROWS, width), KEYS[:ROWS])
    return table


def ids_of(table):
    return KEYS if isinstance(table, ws.KeyedTensor) else torch.arange(ROWS)


def contents(table):
    """With a column that says whether there is a row."""
    ids = ids_of(table)
    held = table.contains(ids) if ids is KEYS else torch.ones(ROWS, device=table.device)
    return torch.cat([held[:, None], table.gather(ids).float().view(len(ids), -1)], 1).cpu()


def change(comm, table, seed, count=12):
    """Writes, adds and removes some rows."""
    ids = ids_of(table)
    comm.barrier()
    written = ids[random_ids(len(ids), count, seed)].unique()
    table.scatter(random_rows(len(written), *table.shape[1:], seed=seed + 1), written)
    if ids is KEYS:
        table.remove(ids[random_ids(len(ids), count * (seed % 3), seed + 100)])
    comm.barrier()


@contextlib.contextmanager
def counting_full_loads():
    with mock.patch.object(filling, "_fill", wraps=filling._fill) as fill:
        yield fill


def refresh(path, objects, **options):
    with counting_full_loads() as fill:
        values = ws.load(path, objects, **options)
    assert not fill.called
    return values


def loads_in_full(path, objects, **options):
    with counting_full_loads() as fill:
        ws.load(path, objects, **options)
    return fill.called
