"""Batches of 1,024 seeds with fanouts 15, 10, 5 from a graph on one GPU."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch

import wholestore as ws
from benchmarks.gpu.peer import WholeGraph, find_wholegraph
from benchmarks.gpu.turns import seconds_per_call
from benchmarks.measure import Result, Scale, power_law_edges, speedup

FANOUTS = [15, 10, 5]

Sample = Callable[[torch.Tensor], list[int]]  # gives the number of edges of each hop


class Csc(NamedTuple):
    offsets: torch.Tensor
    sources: torch.Tensor
    weight: torch.Tensor


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from compare(comm, scale, find_wholegraph(comm), "continuous", make_csc(comm, scale))


def make_csc(comm: ws.Communicator, scale: Scale) -> Csc:
    nodes, edges = power_law_edges(scale)
    sources, targets = torch.from_numpy(edges).to(comm.device)
    targets, order = targets.sort(stable=True)
    offsets = torch.searchsorted(targets, torch.arange(nodes + 1, device=comm.device).int())
    return Csc(offsets, sources[order], 1 + (order % 8).float())


def compare(
    comm: ws.Communicator, scale: Scale, peer: WholeGraph | None, memory_type: str, csc: Csc
) -> Iterator[Result]:
    graph = ws.Graph.from_csc(
        comm, *csc[:2], weight=csc.weight, memory_type=memory_type, memory_location="cuda"
    )

    def ours(sampler: ws.NeighborSampler | ws.ShadowSampler) -> Sample:
        return lambda seeds: sampler.sample(seeds).num_sampled_edges

    kinds = {
        "uniform": {"ours": ours(ws.NeighborSampler(graph, FANOUTS))},
        "weighted": {"ours": ours(ws.NeighborSampler(graph, FANOUTS, weighted=True))},
        "weighted, with replacement": {
            "ours": ours(ws.NeighborSampler(graph, FANOUTS, weighted=True, replace=True))
        },
        "ShaDow 10, 5": {"ours": ours(ws.ShadowSampler(graph, FANOUTS[1:]))},
    }
    with ExitStack() as stack:
        stack.callback(graph.close)
        if peer is not None:
            offsets, sources, weight = (
                stack.enter_context(peer.tensor(memory_type, column)) for column in csc
            )
            theirs = peer.api.GraphStructure()
            theirs.set_csr_graph(offsets, sources)
            theirs.set_edge_attribute("weight", weight)

            def hops(weight_name: str | None) -> Sample:
                sample = theirs.multilayer_sample_without_replacement
                return lambda seeds: [len(c) for c in sample(seeds, FANOUTS, weight_name)[3][::-1]]

            kinds["uniform"]["WholeGraph"] = hops(None)
            if memory_type != "distributed":  # where it cannot weigh
                kinds["weighted"]["WholeGraph"] = hops("weight")
        for kind, samplers in kinds.items():
            aim = 1.5 if kind == "uniform" and comm.size == 1 else None
            yield from _time(comm, scale, f"{kind}, {memory_type}", samplers, graph.num_nodes, aim)


def _time(
    comm: ws.Communicator,
    scale: Scale,
    work: str,
    samplers: dict[str, Sample],
    nodes: int,
    aim: float | None,
) -> Iterator[Result]:
    def new_seeds() -> torch.Tensor:
        return torch.randperm(nodes, device=comm.device)[: min(1024, nodes // 50)].int()

    comm.barrier()
    seeds = new_seeds()
    edges = {name: sample(seeds) for name, sample in samplers.items()}
    assert len({hops[0] for hops in edges.values()}) == 1, edges
    seconds = seconds_per_call(comm, scale, samplers, new_seeds)
    batch = statistics.median(seconds["ours"])
    rate = sum(edges["ours"]) / batch / 1e6
    yield Result(f"{work}, million edges a second", rate, None, f"{1e3 * batch:.3g} ms a batch")
    if "WholeGraph" in samplers:
        yield speedup(f"{work}, a batch, over WholeGraph", seconds, "ours", "WholeGraph", None)
        # It samples the earlier hops' nodes again, so its batches hold more edges.
        each = {name: [1e6 * s / sum(edges[name]) for s in seconds[name]] for name in samplers}
        yield speedup(f"{work}, 1M edges, over WholeGraph", each, "ours", "WholeGraph", aim)
