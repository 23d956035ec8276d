"""A step or a scatter that runs out of memory changes no row on any rank."""

import itertools
from contextlib import contextmanager

import pytest
import torch

import wholestore as ws
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.comm.communicator import job_of


@contextmanager
def memory_for(comm, allocations):
    """The last rank's allocations fail from that one on."""
    runtime, left = job_of(comm, "test").runtime, itertools.count(allocations, -1)
    empty = runtime.empty

    def failing(*arguments):
        if next(left) <= 0:
            raise MemoryError("no room")
        return empty(*arguments)

    if comm.rank == comm.size - 1:
        runtime.empty = failing
    try:
        yield
    finally:
        vars(runtime).pop("empty", None)


def retry_until_it_fits(comm, call, snapshot):
    before = snapshot()
    for allocations in itertools.count():
        try:
            with memory_for(comm, allocations):
                call()
        except ws.OutOfMemoryError:
            for found, expected in zip(snapshot(), before, strict=True):
                assert_same(found, expected)
        else:
            assert allocations > 0
            return


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("cached", [False, True])
def test_a_step_moves_all_rows_or_none_and_can_be_tried_again(comm, place, cached):
    def trained(step):
        policy = ws.CachePolicy(rows=16) if cached else None
        embeddings = [
            ws.create_embedding(
                comm, *place, torch.float32, [20, width], seed=1, cache_policy=policy
            )
            for width in (2, 3)
        ]
        optimizer = ws.optim.Adam(embeddings, lr=0.1)
        for seed in (0, 1):
            sum(
                e(random_ids(20, 300, seed + comm.rank)).square().sum() for e in embeddings
            ).backward()
        step(optimizer.step, snapshot := lambda: [everything(e.weight) for e in embeddings])
        assert [state["step"] for state in optimizer.state.values()] == [1, 1]
        return torch.cat(snapshot(), 1)

    expected = trained(lambda step, _: step())
    assert_same(trained(lambda *both: retry_until_it_fits(comm, *both)), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("write", ["scatter", "scatter_add"])
def test_a_scatter_writes_all_rows_or_none(comm, write):
    table = ws.create_tensor(comm, "distributed", "cpu", torch.float64, [20, 2])
    rows = random_rows(20, 2)
    retry_until_it_fits(
        comm, lambda: getattr(table, write)(rows, range(20)), lambda: [everything(table)]
    )
    assert_same(everything(table), rows.double() * (2 if write == "scatter_add" else 1))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("options", [{}, {"capacity": 25, "admit_after": 2}])
def test_a_keyed_scatter_inserts_evicts_and_writes_all_or_nothing(comm, options):
    table, keys = ws.create_keyed_tensor(comm, "cpu", torch.float64, 2, **options), range(30)
    table.scatter(torch.ones(20, 2), keys[:20])
    retry_until_it_fits(
        comm,
        lambda: table.scatter_add(torch.ones(15, 2), keys[15:]),
        lambda: [table[keys], table.contains(keys)],
    )
    assert table[keys[15:]][:, 0].tolist() == [1 + comm.size] * 5 + [comm.size] * 10
