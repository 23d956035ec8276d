"""Splitting batches among unequal ranks."""

import json
import os
import pickle
import random
import time
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.graphs import skewed_edges
from support.ranks import gathered, on_gpu
from support.values import random_rows
from wholestore.apps.cli.main import main
from wholestore.apps.training.settings import Settings
from wholestore.loading.balance import Split
from wholestore.loading.cores import core_counts
from wholestore.loading.speeds import Speeds
from wholestore.sampling.engine_types import RandomState
from wholestore.sampling.sampler import maker_of
from wholestore.sampling.work_estimate import estimate_work

EDGES = torch.stack(skewed_edges(60, 900))
SPLITS = ("none", [5, 1], [0, 1], "dynamic")


def make_graph(comm, **options):
    return ws.Graph.from_edges(comm, *EDGES, num_nodes=60, **options)


def gradients(comm, task, sampler, kind, memory_type, balances):
    """By split and step. The graph is dense, so seeds lie in each other's neighbourhoods."""
    from wholestore.apps.training.models import Gnn, LinkGnn

    sampler = getattr(ws, sampler)(make_graph(comm, memory_type=memory_type), [4, 3, 2])
    tables = {"x": random_rows(60, 4).double(), "degree": EDGES[1].bincount(minlength=60).double()}
    features = {name: ws.from_tensor(comm, full) for name, full in tables.items()}
    model = (Gnn if task == "node" else LinkGnn)(kind, 4, 3, 3).double().to(comm.device).eval()
    model, found = DistributedDataParallel(model), []
    for balance in balances:
        options = {"global_batch_size": 8, "features": features, "balance": balance, "seed": 0}
        if task == "node":
            loader = ws.NodeLoader(sampler, [*range(24), 3], **options)
        else:
            loader = ws.LinkLoader(sampler, EDGES[:, :25], **options)
        for batch in loader:
            seeds = torch.arange(batch.batch_size, device=comm.device)
            wanted = seeds if task == "node" else batch.edge_label_index
            loss = (
                (model(batch.x, batch.blocks(dtype=torch.float64), batch.degree, wanted) - 1)
                .square()
                .mean()
            )
            model.zero_grad()
            (loss * batch.loss_weight).backward()
            found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.stack(found).cpu().unflatten(0, (len(balances), -1)), on_gpu(comm)


@pytest.mark.parametrize(
    ("task", "sampler", "kind", "memory_type"),
    [
        ("node", "NeighborSampler", "sage", "chunked"),
        ("node", "NeighborSampler", "gcn", "distributed"),
        ("node", "ShadowSampler", "gcn", "continuous"),
        ("link", "NeighborSampler", "gcn", "chunked"),
        ("link", "ShadowSampler", "sage", "distributed"),
    ],
)
def test_the_gradient_is_that_of_the_unsplit_batch(pool, task, sampler, kind, memory_type):
    case = {"task": task, "sampler": sampler, "kind": kind, "memory_type": memory_type}
    ((unsplit, _),) = pool.run(gradients, "cpu", 1, balances=[None], **case)
    ranks = pool.run(gradients, "mixed", 2, balances=SPLITS, **case)
    assert [gpu for _, gpu in ranks] == [True, False]
    assert unsplit.abs().amax(2).min() > 1e-3
    for split, _ in ranks:
        torch.testing.assert_close(split, unsplit.expand_as(split), rtol=1e-9, atol=1e-12)


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("fanouts", [[5, 2], [2, 5, 5], [-1, 2, 2, 1]], ids=str)
def test_the_parts_make_up_the_sample_of_the_whole(comm, fanouts):
    graph = ws.Graph.from_edges(comm, *skewed_edges(400, 4000), num_nodes=400)
    sampler = ws.NeighborSampler(graph, fanouts, edge_ids=True)
    options = {"global_batch_size": 30, "seed": 0}
    wholes = ws.NodeLoader(sampler, range(90), balance=[1, 0, 0], **options)
    parts = ws.NodeLoader(sampler, range(90), balance=[3, 2, 1], **options)
    assert parts.shares == pytest.approx([1 / 2, 1 / 3, 1 / 6])
    for whole, part in zip(wholes, parts, strict=True):
        assert part.batch_size == (15, 10, 5)[comm.rank]
        assert part.n_id[part.edge_index].equal(torch.stack(skewed_edges(400, 4000))[:, part.e_id])
        assert torch.cat(gathered(comm, part.input_id)).equal(gathered(comm, whole.input_id)[0])
        assert (
            torch.cat(gathered(comm, part.e_id))
            .unique()
            .equal(gathered(comm, whole.e_id)[0].sort().values)
        )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [ws.NeighborSampler, ws.ShadowSampler])
def test_the_estimate_follows_the_size_of_a_seeds_sample(comm, kind):
    graph = ws.Graph.from_edges(comm, *skewed_edges(3000, 9000), num_nodes=3000, undirected=True)
    sampler, seeds = kind(graph, [25, 10]), torch.arange(0, 3000, 100, device=comm.device)
    maker = maker_of(sampler, "test")
    estimates = estimate_work(maker.topology, maker.plan, 0, seeds, RandomState(0, 0)).cpu().numpy()
    sizes = np.array([len(sampler.sample(seed[None]).n_id) for seed in seeds])
    assert sizes.max() > 10 * sizes.min()
    assert np.corrcoef(estimates, sizes)[0, 1] > 0.9


def test_a_batch_is_cut_by_work_and_not_by_count():
    work = np.array([30, 30, 1, 1, 8, 10])
    assert [Split([3, 1]).by_work(work, rank) for rank in (0, 1)] == [slice(0, 2), slice(2, 6)]
    assert [Split([1e-9, 0, 1]).by_work(work, rank).stop for rank in range(3)] == [1, 1, 6]


def test_a_capped_rank_gets_no_more_seeds_than_its_share():
    work = np.array([50, 50] + [1] * 38)  # by work, the last rank would get nearly all seeds

    def counts(weights, capped):
        parts = (Split(weights, capped=capped).by_work(work, rank) for rank in range(len(weights)))
        return [part.stop - part.start for part in parts]

    assert counts([3, 1], ()) == [5, 35]
    assert counts([3, 1], {1}) == counts([3, 1], {0, 1}) == [30, 10]
    assert counts([2, 0, 1, 1], {2, 3}) == [20, 0, 10, 10]


def simulate(seconds, ranks, steps=400):
    """The seeds and time of each step, where `seconds(step, seeds)` gives each rank's time."""
    speeds, noise, history = Speeds(ranks), random.Random(0), []
    prefetched = deque(Split(speeds.weights()) for _ in range(2))
    for step in range(steps):
        prefetched.append(Split(speeds.weights(), speeds.idle))
        split = prefetched.popleft()
        parts = (split.by_work(np.ones(1000, int), rank) for rank in range(ranks))
        seeds = [part.stop - part.start for part in parts]
        busy = [int(1e6 * time * noise.uniform(0.95, 1.05)) for time in seconds(step, seeds)]
        speeds.record(split.idle, seeds, busy, max(busy))
        history.append((seeds, max(busy) / 1e6))
    return history


@pytest.mark.parametrize(
    ("seconds", "best", "idle"),
    [
        (lambda _, n: [n[0], n[1]], 500, []),
        (lambda _, n: [n[0], 3 * n[1]], 750, []),
        (lambda _, n: [n[0], 200 + 3 * n[1]], 800, []),
        (lambda step, n: [n[0] * (1 + 2 * (step > 200)), n[1] * (3 - 2 * (step > 200))], 750, []),
        (lambda _, n: [n[0], 1500 * (n[1] > 0) + n[1]], 1000, [1]),
        (lambda _, n: [n[0] * (1 + (n[1] > 0)), 8 * n[1]], 1000, [1]),
        (lambda _, n: [n[0], 3 * n[1], 2000 * n[2], 2100 * n[3]], 750, [2, 3]),
    ],
    ids=["equal", "slower", "overhead", "swapping", "too late", "in the way", "two too slow"],
)
def test_shares_come_near_the_best_and_leave_out_ranks_that_only_slow_the_job(seconds, best, idle):
    ranks = max([1, *idle]) + 1
    history = simulate(seconds, ranks)[3:]  # those were split before any step had ended
    assert sum(time for _, time in history) < 1.1 * best * len(history)
    for seeds, _ in history[-50:]:
        assert [rank for rank in range(ranks) if seeds[rank] == 0] == idle


@pytest.mark.parametrize("every", [3, 4, 6])
@pytest.mark.parametrize("slowdown", [3, 10])
@pytest.mark.parametrize("length", [600, 5000])
def test_pauses_of_the_whole_job_do_not_starve_a_slow_rank(every, slowdown, length):
    """Such as those for an evaluation or a checkpoint."""

    def seconds(step, n):
        pause = length * (step % every == every - 1)
        return [pause + n[0], pause + slowdown * n[1]]

    taken = [seeds[1] for seeds, _ in simulate(seconds, 2)[100:]]
    assert np.median(taken) == pytest.approx(1000 / (1 + slowdown), rel=0.2)


@pytest.mark.parametrize("every", [3, 4])
def test_pauses_of_the_whole_job_do_not_hold_a_share_down(every):
    def seconds(step, n):
        pause = 20_000 * (step % every == every - 1)
        return [pause + n[0], pause + (9 if step < 30 else 3) * n[1]]

    assert simulate(seconds, 2, steps=50)[-1][0][1] == pytest.approx(250, rel=0.1)


def test_a_rank_that_recovers_gets_seeds_again():
    history = simulate(lambda step, n: [n[0], n[1] * (2000 if step < 40 else 1)], 2, steps=150)
    assert history[39][0] == [1000, 0]
    assert 450 < history[-1][0][1] < 550


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("meeting", ["DDP", "barrier"])
def test_a_slow_rank_gets_fewer_seeds_although_all_ranks_wait_for_it(comm, meeting):
    """A step of either rank takes equally long, since the faster one waits."""
    sampler = ws.NeighborSampler(make_graph(comm), [2])
    loader = ws.NodeLoader(sampler, list(range(50)) * 10, global_batch_size=50, balance="dynamic")
    model, taken = DistributedDataParallel(torch.nn.Linear(1, 1)), Counter()
    for batch in loader:
        taken.update(batch.input_id.tolist())
        time.sleep(batch.batch_size * (0.001, 0.005)[comm.rank])
        if meeting == "DDP":
            (batch.loss_weight * model(torch.ones(1))).backward()
        else:
            comm.barrier()
    assert sum(gathered(comm, taken), Counter()) == Counter(range(500))
    assert loader.shares[0] > 2 * loader.shares[1] > 0
    assert (batch.batch_size > 30) == (comm.rank == 0)
    assert pickle.loads(pickle.dumps(batch.loss_weight)) == batch.batch_size / 25


@pytest.mark.backends("cpu")
def test_a_rank_that_is_late_with_any_seed_gets_none(comm):
    sampler = ws.NeighborSampler(make_graph(comm), [2])
    loader = ws.NodeLoader(sampler, list(range(50)) * 9, global_batch_size=30, balance="dynamic")
    for _ in range(2):  # what it has learned lasts from epoch to epoch
        for batch in loader:
            time.sleep(0.08 if comm.rank == 1 and batch.batch_size else 0.002)
    assert loader.shares == [1, 0]
    assert batch.batch_size == (30, 0)[comm.rank]


@pytest.mark.backends("cpu")
def test_bad_balances_are_refused(comm):
    sampler = ws.NeighborSampler(make_graph(comm), [2])
    for error, text, balance in [
        (ValueError, "for a static split, a share for each rank", "static"),
        (ValueError, "each of 2 ranks", [1, 2, 3]),
        (ValueError, "none negative", [2, -1]),
        (ValueError, "not all 0", np.zeros(2)),
        (ValueError, "nan", [1, float("nan")]),
        (TypeError, "or a list", True),
        (ws.MismatchError, "balance", [1, comm.rank]),
    ]:
        with pytest.raises(error, match=text):
            ws.NodeLoader(sampler, range(5), balance=balance)


@pytest.mark.parametrize(
    ("cores", "has_gpu", "counts"),
    [
        (16, [True, False], [2, 14]),
        (16, [True, True, False, False, False], [2, 2, 4, 4, 4]),
        (3, [True, False], [1, 2]),
        (7, [True, True], [4, 3]),
    ],
)
def test_cpu_ranks_get_the_cores_that_gpu_ranks_do_not_need(cores, has_gpu, counts):
    assert core_counts(cores, has_gpu) == counts


def test_every_thread_of_a_pinned_rank_keeps_to_its_own_cpus(pool):
    def pinned(comm):
        def threads():
            return map(int, os.listdir("/proc/self/task"))

        before, count = os.sched_getaffinity(0), torch.get_num_threads()
        own = set(ws.pin_cores(comm))
        assert all(os.sched_getaffinity(thread) == own for thread in threads())
        assert set(ws.pin_cores(comm)) == own
        for thread in threads():  # the process goes on to other tests
            os.sched_setaffinity(thread, before)
        torch.set_num_threads(count)
        return own

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    first, second = pool.run(pinned, "mixed", 2)
    assert not first & second
    assert first | second == os.sched_getaffinity(0)


def test_a_gpu_rank_and_a_cpu_rank_train_together(pool):
    def train(comm):
        from wholestore.apps.training.trainer import GnnTrainer

        settings = Settings(None, "sage", "auto", "cpu", [6, 3], 250, 3, 0, balance="dynamic")
        return GnnTrainer(comm, settings).run()

    report, _ = pool.run(train, "mixed", 2)
    assert (report.ranks, report.gpu_ranks) == (2, 1)
    assert report.test_accuracy > 0.5  # of eight classes


def test_the_command_splits_by_the_given_shares(capsys, forked_ranks):
    options = ("--cpu-ranks=2", "--balance=static", "--shares=3,1", "--epochs=1", "--json")
    assert main(["train", "--fanouts=3,2", *options]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["shares"] == [0.75, 0.25]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--balance=static", "needs --shares"),
        ("--balance=dynamic --shares=1,2", "takes no --shares"),
        ("--ranks=1 --shares=1,2", "a share for each of 1 ranks"),
        ("--ranks=2 --cpu-ranks=2", "either --ranks, or"),
        ("--cpu-ranks=0", "at least one rank"),
    ],
)
def test_options_that_do_not_fit_get_one_line(capsys, options, text):
    assert main(["train", *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line
