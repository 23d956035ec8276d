"""A cache of the rows that sampling reaches most often."""

import torch
import torch.distributed as dist

from wholestore.comm.communicator import Communicator
from wholestore.graph.graph import topology_of
from wholestore.graph.hetero import AnyGraph
from wholestore.table.front.cache_policy import CachePolicy
from wholestore.table.front.whole_tensor import WholeTensor, read_local


def cache_by_degree(
    comm: Communicator, x: WholeTensor, graph: AnyGraph, node_type: str | None, ratio: float
) -> None:
    """Collective. A node is sampled through its out-edges, so those are what ranks it."""
    x.set_cache_policy(CachePolicy(ratio=ratio))
    topology, degrees = (
        topology_of(graph),
        torch.zeros(len(x), dtype=torch.int64, device=comm.device),
    )
    for edges in topology.edges:
        if edges.source == topology.node_type(node_type):
            degrees += torch.bincount(read_local(edges.csc.sources), minlength=len(x)).to(
                comm.device
            )
    dist.all_reduce(degrees, group=comm.group)
    x.warm(degrees.argsort(descending=True, stable=True))
    x.stats(reset=True)


def hit_rate(x: WholeTensor) -> float | None:
    """None where no row went through a cache."""
    stats = x.stats()
    asked = stats.cache_hits + stats.cache_misses
    return stats.cache_hits / asked if asked else None
