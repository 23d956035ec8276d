"""Growing and cutting tables, and setting a keyed table's capacity."""

from unittest import mock

import pytest
import torch

import wholestore as ws
from support.values import assert_same, everything, random_rows
from wholestore.table.ids import ranges as ids


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("rows", [0, 7, 45])
def test_training_goes_on_as_in_a_table_that_always_had_that_size(comm, place, rows):
    full = torch.cat([random_rows(20, 3), torch.zeros(25, 3)])
    tables = [ws.from_tensor(comm, full[:n], **place.options) for n in (20, 45)]
    tables[0].set_cache_policy(ws.CachePolicy(rows=16))
    embeddings = [ws.Embedding(table) for table in tables]
    optimizer = ws.optim.Adagrad(embeddings, lr=0.1, initial_accumulator_value=2)
    for size in 20, rows:
        tables[0].resize(size) if size != 20 else None
        sum((each(torch.arange(size)) + 1).square().sum() for each in embeddings).backward()
        optimizer.step()
    assert embeddings[0].num_embeddings == rows
    assert_same(everything(tables[0]), everything(tables[1])[:rows])


@pytest.mark.ranks(2)
def test_a_resize_that_does_not_fit_changes_nothing(comm):
    embedding = ws.Embedding(table := ws.from_tensor(comm, torch.ones(4, 2)))
    optimizer, allocate = ws.optim.Adagrad(embedding, lr=1), ids.allocate
    (state,) = optimizer.state.values()

    def only_the_rows(*arguments):
        patch.side_effect = MemoryError
        return allocate(*arguments)

    with (
        mock.patch.object(ids, "allocate", side_effect=only_the_rows) as patch,
        pytest.raises(MemoryError),
    ):
        table.resize(9)
    with pytest.raises(ws.InvalidValueError, match="follows its table"):
        state["sum"].resize(2)
    embedding(range(4)).sum().backward()
    optimizer.step()
    assert_same(everything(table), torch.zeros(4, 2))


@pytest.mark.ranks(1, 2)
def test_a_smaller_capacity_evicts_the_oldest_keys(comm):
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 1)
    table.scatter(torch.ones(100, 1), range(100))
    table.resize(100)
    optimizer = ws.optim.SGD(embedding := ws.Embedding(table), lr=1)
    rows = embedding(range(40, 50))
    with pytest.raises(ws.InvalidValueError, match="10 keys await"):
        table.resize(9)
    assert (table.capacity, len(table)) == (100, 100)
    table.resize(10)
    rows.sum().backward()
    optimizer.step()
    assert table.contains(range(100)).nonzero()[:, 0].tolist() == [*range(40, 50)]
    assert (table.capacity, table.stats().evictions) == (10, 90)
    table.resize(None)
    embedding(range(100))
    assert (table.capacity, len(table)) == (None, 100)


@pytest.mark.ranks(2)
def test_padding_and_rows_that_await_their_step_are_not_cut(comm):
    embedding = ws.Embedding(table := ws.from_tensor(comm, torch.ones(10, 2)), padding_idx=4)
    optimizer = ws.optim.SGD(embedding, lr=1)
    embedding([8 * comm.rank]).sum().backward()
    for rows, cause in (4, "padding_idx=4"), (8, "await their step"):
        with pytest.raises(ws.InvalidValueError, match=cause):
            table.resize(rows)
    optimizer.step()
    table.resize(5)
