"""Two CPU ranks, one of them three times slower, over the sum of their throughputs apart.

Apart, each takes whole global batches, both at the same time, and shares no gradients.
"""

import ctypes
import itertools
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from benchmarks.measure import Result, Scale, power_law_edges
from wholestore.apps.training.models import Gnn

SLOWDOWNS = (1, 3)
WIDTH, CLASSES, FANOUTS = 100, 47, [15, 10]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # as in malloc.h


class Loop:
    """A training loop. Before it shares its gradients, a slow rank sleeps for what it has done."""

    def __init__(self, kind: str, loader: ws.NodeLoader, group: dist.ProcessGroup) -> None:
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))
        model = Gnn(kind, WIDTH, CLASSES, len(FANOUTS))
        self._model = DistributedDataParallel(model, process_group=group)
        self._optimizer = torch.optim.Adam(model.parameters())

        def slowed(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            if bucket.is_last():
                time.sleep((SLOWDOWNS[dist.get_rank()] - 1) * (time.thread_time() - self._began))
            return allreduce_hook(group, bucket)

        self._model.register_comm_hook(None, slowed)

    def steps_per_second(self, steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self._began = time.thread_time()
            batch = next(self._batches)
            seeds = torch.arange(batch.batch_size)
            scores = self._model(batch.x.float(), batch.blocks(), batch.degree, seeds)
            (torch.nn.functional.cross_entropy(scores, batch.y) * batch.loss_weight).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return steps / (time.perf_counter() - start)


def run(scale: Scale) -> Iterator[Result]:
    for size in (8,) if scale.quick else (256, 1024):
        yield from ws.launch(_on_each_rank, 2, scale, size, device="cpu")[0]


def _reuse_freed_memory() -> None:
    """glibc maps large tensors anew each time, which would slow whole batches more than parts."""
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1)):
        raise RuntimeError("this C library cannot be told to keep freed memory")


def _on_each_rank(comm: ws.Communicator, scale: Scale, size: int) -> list[Result]:
    ws.pin_cores(comm)
    torch.set_num_threads(1)
    nodes, edges = power_law_edges(scale, comm.rank, 2 * comm.size)
    graph = ws.Graph.from_local_edges(comm, *edges, num_nodes=nodes)
    degree = torch.bincount(torch.from_numpy(edges[1]), minlength=nodes).float()
    dist.all_reduce(degree)
    x = ws.create_tensor(comm, "auto", "cpu", torch.float16, [nodes, WIDTH])
    x.local().normal_()
    tables = {
        "features": {"x": x, "degree": ws.from_tensor(comm, degree)},
        "seed_features": {"y": ws.from_tensor(comm, torch.arange(nodes) % CLASSES)},
    }
    _reuse_freed_memory()
    results: list[Result] = []
    own_group, _ = dist.new_subgroups(1)
    samplers = (ws.NeighborSampler, ws.ShadowSampler)
    for sampler, kind in itertools.product(samplers, ("sage", "gcn")):
        ways = {"apart": (None, 2 * size), "none": ("none", size), "dynamic": ("dynamic", size)}
        loops = {}
        for way, (balance, seeds) in ways.items():
            loader = ws.NodeLoader(
                sampler(graph, FANOUTS),
                torch.arange(nodes),
                global_batch_size=seeds,
                seed=0,
                balance=balance,
                prefetch=0,
                **tables,  # type: ignore[arg-type]
            )
            loops[way] = Loop(kind, loader, own_group if way == "apart" else comm.group)
        results += _compare(f"{size} seeds, {sampler.__name__}, {kind}", loops, scale)
    return results


def _compare(title: str, loops: dict[str, Loop], scale: Scale) -> Iterator[Result]:
    loops["dynamic"].steps_per_second(1 if scale.quick else 20)  # until its shares have settled
    rounds = []
    for _ in range(1 + (1 if scale.quick else 7)):
        summed = torch.tensor(loops["apart"].steps_per_second(3 // SLOWDOWNS[dist.get_rank()]))
        dist.all_reduce(summed)
        together = loops["dynamic"].steps_per_second(4), loops["none"].steps_per_second(1)
        rounds.append([rate / float(summed) for rate in together] + [1e3 / together[0]])
    dynamic, none, step = map(sorted, zip(*rounds[1:], strict=True))
    spread = f"({dynamic[len(dynamic) // 4]:.2f}-{dynamic[-1 - len(dynamic) // 4]:.2f})"
    detail = f"{spread}, {statistics.median(step):.0f} ms a step"
    yield Result(f"{title}, dynamic", statistics.median(dynamic), 0.9, detail)
    yield Result(f"{title}, none", statistics.median(none), None, "")
