"""A cache's hit rate on a trace's second half, beside the best fixed set from its first half."""

from collections.abc import Iterator
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.datasets import find_dataset
from benchmarks.measure import Result, Scale, id_source

Trace = tuple[int, list[torch.Tensor]]  # the rows, and the ids of each batch


def run(scale: Scale) -> Iterator[Result]:
    yield from ws.launch(_measure, 2, scale, device="cpu")[0]


def zipf_trace(rows: int, batch: int, batches: int) -> Trace:
    new_ids = id_source("Zipf", rows, batch)
    return rows, [new_ids() for _ in range(batches)]


def sampling_trace(comm: ws.Communicator, path: Path) -> Trace:
    """Two epochs with fanouts 10 and 5."""
    graph = ws.Graph.from_file(comm, path, undirected=True)
    sampler = ws.NeighborSampler(graph, [10, 5])
    seeds = [part for _ in range(2) for part in torch.randperm(graph.num_nodes).split(256)]
    return graph.num_nodes, [sampler.sample(part).n_id.cpu() for part in seeds]


def cached_table(comm: ws.Communicator, rows: int, ratio: float) -> ws.WholeTensor:
    """The last rank has all rows, so that rank 0 can cache any."""
    partition, policy = [*[0] * (comm.size - 1), rows], ws.CachePolicy(ratio=ratio)
    table = ws.from_tensor(
        comm,
        torch.arange(rows),
        memory_type="distributed",
        partition=partition,
        cache_policy=policy,
    )
    table.freeze()
    return table


def hit_rate(comm: ws.Communicator, table: ws.WholeTensor, batches: list[torch.Tensor]) -> float:
    """Rank 0's, on the second half."""
    for number, ids in enumerate(batches):
        if number == len(batches) // 2:
            table.stats(reset=True)
        asked = ids[: None if comm.rank == 0 else 0]
        assert table[asked].cpu().equal(asked)
        comm.barrier()
    stats = table.stats()
    return stats.cache_hits / max(1, stats.cache_hits + stats.cache_misses)


def best_fixed_rate(trace: Trace, ratio: float) -> float:
    rows, batches = trace
    half = len(batches) // 2
    first, second = (
        torch.cat(b).bincount(minlength=rows) for b in (batches[:half], batches[half:])
    )
    return float(second[first.topk(round(ratio * rows)).indices].sum() / second.sum())


def _measure(comm: ws.Communicator, scale: Scale) -> list[Result]:
    torch.manual_seed(0)
    traces = {"Zipf": zipf_trace(scale.of(1_000_000), scale.of(100_000), 200)}
    if (graph := find_dataset("git_edges.csv")) and not scale.quick:
        traces[graph.name] = sampling_trace(comm, graph)
    results = []
    for name, trace in traces.items():
        for ratio in (0.05, 0.2):
            ours = hit_rate(comm, cached_table(comm, trace[0], ratio), trace[1])
            best = best_fixed_rate(trace, ratio)
            work = f"points below the best fixed set, {name}, {ratio:.0%}"
            detail = f"{ours:.1%} against {best:.1%}"
            results.append(Result(work, 100 * (best - ours), 5, detail, at_most=True))
    return results
