"""The votes of each call, against the budget in docs/architecture.md."""

import pytest
import torch

import wholestore as ws
from support.ranks import gathered, record_votes
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.gather import gather_together


def votes_of(comm, call, times=2):
    """Those of each call. The first finds the inboxes empty."""
    operations, counts = record_votes(comm), []
    for _ in range(times):
        operations.clear()
        call()
        counts.append(len(operations))
    return counts


def hops(place):
    return 0 if place.mapped else 2 if place.memory_type == "hierarchy" else 1


@pytest.mark.ranks(4)
@pytest.mark.parametrize("cached", [False, True])
def test_a_gather_takes_one_vote_and_one_more_to_grow(comm, place, cached):
    policy = ws.CachePolicy(rows=16) if cached else None
    table = ws.from_tensor(comm, random_rows(400, 3).double(), **place.options, cache_policy=policy)
    ids = random_ids(400, 200, seed=comm.rank)
    for dtype in (
        torch.float64,
        torch.float32,
    ):  # the second is a cast that the core leaves to torch
        first, second = votes_of(comm, lambda dtype=dtype: table.gather(ids, dtype=dtype))
        assert first <= 2 * hops(place)
        assert second == hops(place)


@pytest.mark.ranks(4)
def test_tables_of_any_kind_and_width_are_gathered_together(comm, place):
    fulls = [random_rows(50 + 7 * n, n + 1, seed=n) for n in range(4)]
    kinds = place.memory_type, "distributed", place.memory_type, "distributed"
    tables = [
        ws.from_tensor(comm, full, memory_type=kind, memory_location=place.memory_location)
        for full, kind in zip(fulls, kinds, strict=True)
    ]
    tables[2].set_cache_policy(ws.CachePolicy(rows=16))
    ids = [random_ids(len(full), 30 * (n != comm.rank), n) for n, full in enumerate(fulls)]
    requests = [(table_of(t, "t"), i.to(comm.device)) for t, i in zip(tables, ids, strict=True)]

    def gather():
        for rows, full, its in zip(gather_together("test", requests), fulls, ids, strict=True):
            assert_same(rows, full[its])

    assert votes_of(comm, gather)[-1] == max(hops(place), 1)


@pytest.mark.ranks(1, 4)
def test_a_step_of_many_tables_takes_two_votes_and_counts_each_tables_rows(comm, place):
    # Several widths, dtypes and partitions, and a table that no rank looks up.
    shapes = [(40, 2), (7, 2), (90, 3), (25, 2), (9, 2), (0, 2)]
    dtypes = [torch.float64 if n == 1 else torch.float32 for n in range(len(shapes))]
    embeddings = [
        ws.create_embedding(
            comm,
            *place,
            dtype,
            shape,
            random_init=False,
            partition=[0] * (comm.size - 1) + [shape[0]] if n == 3 else None,
        )
        for n, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    optimizer = ws.optim.SGD(embeddings, lr=1, reduce="sum")
    asked = [
        [random_ids(s[0], 20, 9 * r + n) for r in range(comm.size)]
        for n, s in enumerate(shapes[:4])
    ]
    operations, first = record_votes(comm), True
    for _ in range(2):
        sum(e(ids[comm.rank]).sum() for e, ids in zip(embeddings, asked, strict=False)).backward()
        for embedding in embeddings:
            embedding.weight.stats(reset=True)
        operations.clear()
        optimizer.step()
        # The counts, for each hop. Readers of mapped rows then wait for the writes.
        needed = hops(place) or 2
        assert len(operations) <= needed + first * max(hops(place), 1)  # as the inboxes grow
        first = False

    for embedding, ids in zip(embeddings, asked, strict=False):
        stats, (first, end) = embedding.weight.stats(), embedding.weight.row_range
        own = ids[comm.rank].unique()
        if hops(place) < 2:
            assert stats.local_rows == ((own >= first) & (own < end)).sum()
            assert stats.local_rows + stats.same_host_rows == len(own)
        uses = torch.cat(ids).bincount(minlength=len(embedding.weight))
        assert everything(embedding.weight).eq(-2 * uses[:, None]).all()
    assert not any(gathered(comm, embeddings[4].weight.stats().local_rows))
    assert [state["step"] for state in optimizer.state.values()] == [2, 2, 2, 2, 0, 0]


@pytest.mark.ranks(2)
def test_one_optimizer_steps_the_tables_of_several_communicators(comm):
    alone = comm.split(comm.rank)
    embeddings = [
        ws.create_embedding(each, "auto", "cpu", torch.float32, [2, 1], random_init=False)
        for each in (comm, alone)
    ]
    optimizer = ws.optim.SGD(embeddings, lr=1, reduce="sum")
    sum(embedding([comm.rank]).sum() for embedding in embeddings).backward()
    optimizer.step()
    assert everything(embeddings[0].weight).flatten().tolist() == [-1, -1]
    assert everything(embeddings[1].weight).flatten().tolist() == [comm.rank - 1, -comm.rank]
