"""An optimizer prepares its tables once, and follows what then changes."""

import gc
import sys
import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import wholestore as ws
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.table.front.whole_tensor import table_of


def packed(comm, widths, memory_type="chunked"):
    tables = [
        ws.from_tensor(comm, random_rows(9, width, seed=n), memory_type=memory_type)
        for n, width in enumerate(widths)
    ]
    bags = {str(n): ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(tables)}
    return tables, ws.EmbeddingCollection(bags)


def python_calls(work):
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_step_runs_no_python_for_each_table(comm):
    calls = []
    for count in (4, 40):
        _, collection = packed(comm, [2, 3] * (count // 2))
        optimizer = ws.optim.Adam(collection)
        for _ in range(3):
            collection(torch.arange(count) % 9, torch.arange(count + 1)).sum().backward()
            made = python_calls(optimizer.step) + python_calls(optimizer.zero_grad)
        calls.append(made)
    assert calls[1] < calls[0] + 36  # a rank that waits for another makes a few more


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [ws.optim.Adam, ws.optim.RowwiseAdagrad])
def test_mixed_widths_train_as_each_table_does_alone(comm, kind):
    widths, bags, size = [4, 130, 1, 4, 6], 3, 200  # so that some sums have several chunks
    (together, collection), (apart, others) = packed(comm, widths), packed(comm, widths)
    optimizers = [kind(collection, lr=0.1), *(kind(others[n], lr=0.1) for n in "01234")]
    for step in range(2):
        ids = random_ids(2, len(widths) * bags * size, seed=step + 2 * comm.rank) * 8
        gradient = random_rows(bags, sum(widths), seed=step).to(comm.device)
        collection(ids, torch.arange(len(widths) * bags + 1) * size).backward(gradient)
        for name, its, rows in zip("01234", ids.chunk(5), gradient.split(widths, 1), strict=True):
            others[name](its.view(bags, size)).backward(rows)
        for optimizer in optimizers:
            optimizer.step()
    for found, expected in zip(together, apart, strict=True):
        assert_same(everything(found), everything(expected))


@pytest.mark.ranks(1)
def test_a_step_follows_its_tables_state_and_settings(comm):
    table = ws.from_tensor(comm, torch.zeros(2, 1))
    embedding = ws.Embedding(table)
    optimizer = ws.optim.SGD(embedding, lr=1, momentum=0.5)

    def step(row):
        embedding([row]).sum().backward()
        optimizer.step()
        return everything(table).flatten().tolist()

    assert step(0) == [-1, 0]
    table.resize(3)
    assert step(2) == [-1, 0, -1]
    moved = optimizer.state[embedding.weight] = dict(optimizer.state[embedding.weight])
    optimizer.param_groups[0]["lr"] = rate = torch.tensor(2.0)
    assert step(2) == [-1, 0, -4]
    moved["momentum_buffer"] = ws.from_tensor(comm, torch.full((3, 1), 2.0))
    rate.fill_(4)
    assert (step(1), moved["step"]) == ([-1, -8, -4], 4)

    shards = weakref.ref(table_of(table, "table").shards)
    table.close()
    gc.collect()
    assert shards() is None
    with pytest.raises(ws.ClosedError):
        optimizer.step()


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_hooks_and_the_profiler_see_each_step_once(comm):
    optimizer, seen = ws.optim.SGD(packed(comm, [2])[1]), []
    for register in (register_optimizer_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *given: seen.append(given[0])):
            optimizer.step()
        optimizer.step()
    assert seen == [optimizer] * 2
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 1
