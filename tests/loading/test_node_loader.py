import cProfile
import pstats
import threading
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.graphs import check_batch, skewed_edges
from support.ranks import gathered
from support.values import assert_same, random_rows
from wholestore.comm.vote import Vote


def make_sampler(comm, **options):
    graph = ws.Graph.from_edges(comm, *skewed_edges(100, 900), num_nodes=100, **options)
    return ws.NeighborSampler(graph, [3, 2], edge_ids=True)


@pytest.mark.ranks(1, 2, 3)
def test_each_seed_comes_once_with_its_features(comm, place):
    x, y, w = random_rows(100, 5), torch.arange(100) % 7, random_rows(900, 2)
    tables = [ws.from_tensor(comm, full, **place.options) for full in (x, y, w)]
    seeds = torch.arange(10, 100, 7)
    loader = ws.NodeLoader(
        make_sampler(comm, **place.options),
        seeds,
        batch_size=2,
        features={"x": tables[0], "z": ws.Embedding(tables[0])},
        seed_features={"y": tables[1]},
        edge_features={"w": tables[2]},
    )
    orders = []
    for _ in range(2):
        batches = list(loader)
        for batch in batches:
            own = seeds[batch.input_id.cpu()]
            check_batch(batch, *skewed_edges(100, 900), own.tolist(), [3, 2])
            assert_same(batch.x, x[batch.n_id.cpu()])
            assert_same(batch.z, batch.x)
            assert_same(batch.y, y[own])
            assert_same(batch.w, w[batch.e_id.cpu()])
        steps = gathered(comm, [batch.input_id.tolist() for batch in batches])
        assert {len(own) for own in steps} == {len(loader)} == {-(-13 // (2 * comm.size))}
        orders.append([seed for own in steps for batch in own for seed in batch])
        assert sorted(orders[-1]) == list(range(13))
    assert orders[0] != orders[1]


@pytest.mark.ranks(3)
def test_loss_weight_gives_the_mean_of_the_global_batch(comm):
    loader = ws.NodeLoader(make_sampler(comm), range(11), global_batch_size=5, shuffle=False)
    for batch, expected in zip(loader, (2, 7, 10), strict=True):
        losses = batch.n_id[: batch.batch_size].double()
        own = losses.mean().nan_to_num().item() * batch.loss_weight
        assert sum(gathered(comm, own)) / comm.size == pytest.approx(expected)


def test_an_epoch_can_be_repeated_or_cut(comm):
    loader = ws.NodeLoader(make_sampler(comm), range(50), global_batch_size=8, drop_last=True)
    first = [batch.e_id.tolist() for batch in loader]
    loader.epoch = 0
    assert [batch.e_id.tolist() for batch in loader] == first
    assert len(first) == 6
    assert list(ws.NodeLoader(make_sampler(comm), [])) == []


@pytest.mark.ranks(2)
def test_bad_loaders_are_refused(comm):
    sampler, short = make_sampler(comm), ws.from_tensor(comm, torch.ones(5))
    for error, text, seeds, options in [
        (ws.MismatchError, "checksum", [comm.rank], {}),
        (IndexError, "id 100", [100], {}),
        (TypeError, "mask", torch.ones(100, dtype=torch.bool), {}),
        (ValueError, "batch_size must be at least 1", [0], {"batch_size": 0}),
        (TypeError, "WholeTensor", [0], {"features": {"x": torch.ones(100)}}),
        (ValueError, "has 5 rows", [0], {"features": {"x": short}}),
        (ValueError, "already has 'n_id'", [0], {"features": {"n_id": short}}),
    ]:
        with pytest.raises(error, match=text):
            ws.NodeLoader(sampler, seeds, **options)


@pytest.mark.backends("cpu")
def test_a_look_at_a_batch_on_one_rank_loses_no_seeds_in_silence(comm):
    loader = ws.NodeLoader(make_sampler(comm), range(100), batch_size=10)
    if comm.rank == 0:
        next(iter(loader))
    try:
        refusal = list(loader) and ""
    except ws.MismatchError as error:
        refusal = str(error)
    assert "set loader.epoch on every rank" in "".join(gathered(comm, refusal))

    loader.epoch = 3
    next(iter(loader))
    own = torch.cat([batch.input_id for batch in loader])
    assert torch.cat(gathered(comm, own)).sort().values.equal(torch.arange(100))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_ten_times_the_seeds_take_at_most_ten_times_the_calls(comm):
    def calls(count):
        loader = ws.NodeLoader(
            make_sampler(comm), torch.arange(count) % 100, batch_size=4, prefetch=0
        )
        with cProfile.Profile() as profile:
            assert sum(batch.batch_size for batch in loader) == count
        return pstats.Stats(profile).total_calls

    assert calls(2000) <= 10 * calls(200)


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("call", ["from_edges", "sample", "batch", "NodeLoader"])
def test_another_thread_waits_for_a_whole_collective_call(comm, call):
    """Its barrier is asked for after the first of the call's votes, and must follow the last."""
    sampler = make_sampler(comm, memory_type="distributed")
    batches = iter(ws.NodeLoader(sampler, range(9), prefetch=0))
    order, exit_vote = [], Vote.__exit__
    other = threading.Thread(target=comm.barrier)

    def noting(*arguments):
        result = exit_vote(*arguments)
        order.append(threading.current_thread() is other)
        if len(order) == 1:
            other.start()
            other.join(0.05)
        return result

    with mock.patch.object(Vote, "__exit__", noting):
        {
            "from_edges": lambda: make_sampler(comm),
            "sample": lambda: sampler.sample([comm.rank]),
            "batch": lambda: next(batches),
            "NodeLoader": lambda: ws.NodeLoader(sampler, range(9)),
        }[call]()
        other.join()
    assert order[:2] == [False, False]
    assert order == sorted(order)
    assert order[-1]
