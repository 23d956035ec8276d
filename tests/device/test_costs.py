"""What each call asks of the GPU. Until that can be timed, it is counted."""

from functools import partial

import pytest
import torch

import wholestore as ws
from support import simulator
from support.values import random_ids, random_rows

pytestmark = pytest.mark.backends("simulated")


def cost(call):
    """Our launches, of which a memset or a call of CUB is one, and all waits of the host."""
    with simulator.counting() as counts:
        call()
    return counts.launches, counts.host_waits


@pytest.mark.parametrize("location", ["cpu", "cuda"])
def test_a_mapped_gather_is_one_launch_and_no_wait(comm, location):
    table = ws.from_tensor(comm, random_rows(100, 16), memory_location=location)
    ids, values = random_ids(100, 50, seed=0), random_rows(50, 16)
    many = random_ids(100, 20_000, seed=0)
    for call, launches in [
        (lambda: table[ids], 1),
        (lambda: table[many], 3 if location == "cpu" else 1),  # a key for each id, and their sort
        (lambda: table.gather(ids, dtype=torch.float16), 1),
        (lambda: table.scatter(values[:1], ids[:1], assume_unique=True), 1),
    ]:
        assert cost(call) == (launches, 0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("location", ["cpu", "cuda"])
def test_a_write_waits_only_beside_other_ranks(comm, location):
    table = ws.from_tensor(comm, random_rows(100, 16), memory_location=location)
    ids, values = random_ids(100, 50, seed=0), random_rows(50, 16)
    waits = 2 if comm.size > 1 else 0  # before its claim, and under it
    assert cost(lambda: table.scatter(values, ids)) == (3, waits)
    if comm.size == 1:
        assert cost(lambda: table.scatter_add(values, ids)) == (3, 0)


@pytest.mark.ranks(1, 2)
def test_the_launches_and_waits_of_a_step(comm):
    embedding = ws.create_embedding(comm, "chunked", "cuda", torch.float32, [100, 16])
    optimizer = ws.optim.Adam(embedding, lr=0.1)
    costs = []
    for _ in range(2):
        embedding(torch.arange(100)).sum().backward()
        costs.append(cost(optimizer.step))
    # A routing is 7 launches, and an update 2. The counts and the barrier are a wait each.
    assert costs == 2 * [{1: (9, 0), 2: (17, 2)}[comm.size]]


@pytest.mark.ranks(1, 2)
def test_lookups_backward_and_torchs_tools_never_wait(comm):
    embedding = ws.create_embedding(comm, "chunked", "cuda", torch.float32, [100, 16])
    model = torch.nn.parallel.DistributedDataParallel(embedding, process_group=comm.group)
    optimizer, scaler = ws.optim.SGD(embedding), torch.amp.GradScaler()
    ids, half = torch.arange(100, device=comm.device), torch.tensor(0.5, device=comm.device)

    def iteration():
        model.zero_grad()
        for _ in range(2):
            scaler.scale(model(ids).sum()).backward()
            embedding.weight.grad.mul_(half)
        scaler.unscale_(optimizer)
        embedding.weight.grad.isfinite().all()
        scaler.update()

    for _ in range(6):  # DDP waits to time its first ten passes
        iteration()
    assert cost(iteration)[1] == 0


@pytest.mark.parametrize(("weighted", "launches"), [(False, 8), (True, 9)])
def test_a_sample_waits_once(comm, weighted, launches):
    ends = random_ids(200, 4000, seed=0).view(2, -1)
    graph = ws.Graph.from_edges(comm, *ends, weight=torch.ones(2000), memory_location="cuda")
    for hops in (1, 3):
        sampler = ws.NeighborSampler(graph, [3] * hops, weighted=weighted)
        assert cost(partial(sampler.sample, torch.arange(4))) == (4 + launches * hops, 1)


@pytest.mark.ranks(2)
def test_an_exchange_waits_once(comm):
    table = ws.from_tensor(
        comm, random_rows(100, 16), memory_type="distributed", memory_location="cuda"
    )
    ids, values = torch.arange(100), random_rows(100, 16)
    assert cost(lambda: table[ids]) == (10, 1)
    assert cost(lambda: table.scatter(values, ids)) == (15, 1)
    assert cost(lambda: table.scatter_add(values, ids)) == (16, 1)


def test_a_cache_never_waits(comm):
    table = ws.from_tensor(comm, random_rows(100, 16), cache_policy=ws.CachePolicy(rows=64))
    for _ in range(2):
        assert cost(lambda: table[torch.arange(20)]) == (5, 0)
