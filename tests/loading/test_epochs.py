"""The order of an epoch, its split among ranks, and resuming it."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.graphs import skewed_edges
from support.process import MemoryPeak, in_small_file_system
from support.ranks import gathered
from support.values import random_rows
from wholestore.loading.epochs import Schedule

EDGES = torch.stack(skewed_edges(50, 400))


def make_loader(comm, task, memory_type="auto", **options):
    graph = ws.Graph.from_edges(comm, *EDGES, num_nodes=50, memory_type=memory_type)
    if task == "node":
        return ws.NodeLoader(ws.NeighborSampler(graph, [3, 3]), range(25), **options)
    return ws.LinkLoader(ws.NeighborSampler(graph, [3, 3]), EDGES[:, :25], **options)


def gradients(comm, task):
    from torch_geometric.nn import GraphSAGE

    x, found = {"x": ws.from_tensor(comm, random_rows(50, 4))}, []
    model = DistributedDataParallel(GraphSAGE(4, 4, 2))
    # The last batch has one seed, so two of three ranks have none.
    for batch in make_loader(comm, task, "distributed", global_batch_size=8, features=x):
        out = model(batch.x, batch.edge_index)
        if task == "node":
            losses = out[: batch.batch_size].square().sum(1)
        else:
            losses = (out[batch.edge_label_index].prod(0).sum(1) - batch.edge_label).square()
        model.zero_grad()
        (losses.mean() * batch.loss_weight).backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.stack(found)


@pytest.mark.parametrize("task", ["node", "link"])
def test_ddps_gradient_is_that_of_the_global_batch(pool, task):
    (alone,) = pool.run(gradients, "cpu", 1, task=task)
    for split in pool.run(gradients, "cpu", 3, task=task):
        torch.testing.assert_close(split, alone)


@pytest.mark.parametrize("task", ["node", "link"])
def test_an_epoch_resumes_on_another_world_size(pool, tmp_path, task):
    def seen(comm, batches):
        return [sum(gathered(comm, batch.input_id.tolist()), []) for batch in batches]  # noqa: RUF017

    def interrupted(comm):
        loader = make_loader(comm, task, batch_size=2)
        epochs = [seen(comm, loader) for _ in range(3)]
        loader.epoch = 1
        assert seen(comm, itertools.islice(loader, 3)) == epochs[1][:3]
        ws.save(tmp_path, {"loader": loader})
        return [[seed for step in epoch for seed in step] for epoch in epochs]

    def resumed(comm):
        loader = make_loader(comm, task, "distributed", batch_size=3)
        ws.load(tmp_path, {"loader": loader})
        assert loader.epoch == 1
        rest, following = seen(comm, loader), seen(comm, loader)
        assert list(map(len, rest)) == [9, 4]
        return [[seed for step in epoch for seed in step] for epoch in (rest, following)]

    epochs = pool.run(interrupted, "cpu", 2)[0]
    assert pool.run(resumed, "cpu", 3)[0] == [epochs[1][12:], epochs[2]]


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_resumed_loader_gives_the_very_same_batches(comm):
    first, second = (make_loader(comm, "link", batch_size=10) for _ in range(2))
    states, batches = [], []
    for batch in first:
        states.append(first.state_dict())
        batches.append(batch.n_id[batch.edge_index].tolist())
    for done, state in enumerate(states, 1):
        second.load_state_dict(state)
        assert second.state_dict() == state
        assert [batch.n_id[batch.edge_index].tolist() for batch in second] == batches[done:]
    assert first.state_dict() == second.state_dict() == {**state, "epoch": 1, "position": 0}
    for other in (make_loader(comm, "node"), make_loader(comm, "link", seed=1)):
        with pytest.raises(ValueError, match="same seeds, shuffle and seed"):
            other.load_state_dict(state)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_resumed_loop_ends_each_epoch_once_wherever_it_was_saved(comm, drop_last):
    def events(state=None):
        loader = make_loader(comm, "node", batch_size=10, drop_last=drop_last, seed=0)
        if state is not None:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 2):
            for batch in loader:
                yield batch.input_id.tolist(), loader.state_dict()
            yield f"end of {epoch}", loader.state_dict()

    unbroken = list(events())
    for done, (_, state) in enumerate(unbroken, 1):
        assert list(events(state)) == unbroken[done:]


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_the_order_follows_rank_0s_torch_seed(comm, task):
    def order(first_seed, other_seed):
        torch.manual_seed(other_seed if comm.rank else first_seed)
        own = [batch.input_id.tolist() for batch in make_loader(comm, task, batch_size=4)]
        return list(itertools.chain(*itertools.chain(*gathered(comm, own))))

    assert sorted(order(1, 2)) == list(range(25))
    assert order(1, 2) == order(1, 3) != order(2, 2)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_state_from_when_the_default_seed_was_0_resumes(comm):
    state = {"epoch": 2, "position": 16, "seed_count": 25, "shuffle": True, "seed": 0}
    loader = make_loader(comm, "node")
    loader.load_state_dict({**state, "seed_checksum": 3665821519})
    assert [batch.input_id.tolist() for batch in loader] == [[23, 5, 12, 14, 21, 15, 8, 22, 1]]


@pytest.mark.backends("cpu")
def test_loaders_that_release_0_1_saved_in_an_epoch_go_on_with_the_seeds_that_it_had_left(comm):
    """That release wrote the checkpoint after two batches of one rank, and the seeds that came."""
    folder = Path(__file__).parents[1] / "fixtures/loaders-0.1"
    edges = torch.stack([torch.arange(120) * 7 % 40, torch.arange(120) // 3])
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, *edges), [2])
    loaders = {
        "nodes": ws.NodeLoader(sampler, torch.arange(40), global_batch_size=8),
        "links": ws.LinkLoader(sampler, edges, global_batch_size=32),
    }
    ws.load(folder / "saved", loaders, comm=comm)
    for name, left in json.loads((folder / "left.json").read_text()).items():
        own = [batch.input_id.tolist() for _ in range(2) for batch in loaders[name]]
        assert own == [torch.tensor(b).tensor_split(comm.size)[comm.rank].tolist() for b in left]


def test_the_shuffle_takes_no_memory_for_each_seed():
    schedule = Schedule(10**12, 1000, True, 0, False)
    with MemoryPeak() as peak:
        positions = schedule.inputs(3, schedule.whole(schedule.starts()[-1]))
    assert len(positions.unique()) == 1000
    assert peak.extra < 2**24


LINK_EPOCH = """
import torch, wholestore as ws

def epoch(comm):
    torch.manual_seed(comm.rank)
    own = torch.randint(10**7, (10**7, 2), dtype=torch.int32)
    graph = ws.Graph.from_local_edges(comm, *own.T, num_nodes=10**7)
    x = ws.create_tensor(comm, "auto", "cpu", torch.float16, [10**7, 4])
    sampler, edges = ws.NeighborSampler(graph, [1]), ws.from_local(comm, own)
    loader = ws.LinkLoader(sampler, edges, batch_size=2**16, exclude=None, features={"x": x})
    return sum(int(batch.input_id.sum()) for batch in loader)

print(sum(ws.launch(epoch, 2, device="cpu")))
"""


def test_an_epoch_of_20m_links_needs_no_shared_memory_folder():
    done = in_small_file_system("/dev/shm", sys.executable, "-c", LINK_EPOCH)
    assert done.stdout.split() == [str(sum(range(2 * 10**7)))], done.stderr
