"""Batches of 1,024 seeds with fanouts 15, 10, 5 from a graph on one GPU."""

import statistics
import time
from collections.abc import Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, power_law_edges


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from measure(comm, scale)


def measure(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    nodes, edges = power_law_edges(scale)
    weight = 1 - torch.rand(edges.shape[1])
    graph = ws.Graph.from_edges(
        comm, *edges, num_nodes=nodes, weight=weight, memory_location="cuda"
    )
    samplers = {
        "uniform": ws.NeighborSampler(graph, [15, 10, 5]),
        "weighted": ws.NeighborSampler(graph, [15, 10, 5], weighted=True),
        "ShaDow with fanouts 10, 5": ws.ShadowSampler(graph, [10, 5]),
    }
    for name, sampler in samplers.items():
        rates = []
        for _ in range(2 + scale.rounds):
            seeds = torch.randint(nodes, (min(1024, nodes // 20),), device=comm.device)
            comm.barrier()
            start = time.perf_counter()
            count = sampler.sample(seeds).edge_index.shape[1]
            comm.barrier()
            rates.append(count / (time.perf_counter() - start) / 1e6)
        yield Result(f"{name}, million edges a second", statistics.median(rates[2:]), None, "")
