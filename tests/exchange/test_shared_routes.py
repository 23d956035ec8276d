from unittest import mock

import pytest
import torch

import wholestore as ws
from support.values import awkward_keys, random_ids, random_rows
from wholestore.bindings import rows as native
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.gather import gather_together


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["aba"])
@pytest.mark.parametrize("memory_type", ["distributed", "hierarchy"])
def test_features_with_the_same_ids_and_partition_share_a_route(comm, hosts, memory_type):
    full = [random_rows(30, 4), torch.arange(30), random_rows(30, 2).half(), random_rows(31, 4)]
    tables = [table_of(ws.from_tensor(comm, rows, memory_type=memory_type), "t") for rows in full]
    ids = random_ids(30, 20, comm.rank)
    with mock.patch.object(native, "route", wraps=native.route) as route:
        found = gather_together("gather", [(table, ids) for table in tables])
    assert all(rows.equal(whole[ids]) for rows, whole in zip(found, full, strict=True))
    # A relay routes what it was asked for each table.
    assert route.call_count == 2 + 4 * (memory_type == "hierarchy")


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("hosts", ["ab"])
def test_keyed_features_with_the_same_keys_share_a_route(comm, hosts):
    keys, full = awkward_keys(30), [random_rows(30, 4), random_rows(30, 2, seed=1)]
    tables = [ws.create_keyed_tensor(comm, "cpu", torch.float32, rows.shape[1]) for rows in full]
    tables[0].scatter(full[0], keys)
    tables[1].scatter(full[1][10:], keys[10:])  # so that its keys have other slots
    full[1][:10] = 0
    asked = keys[places := random_ids(30, 20, comm.rank)]
    with mock.patch.object(native, "route", wraps=native.route) as route:
        found = gather_together("gather", [(table_of(table, "t"), asked) for table in tables])
    assert all(rows.equal(whole[places]) for rows, whole in zip(found, full, strict=True))
    assert route.call_count == 1
