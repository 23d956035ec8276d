"""Each node's best links."""

from typing import Any

import torch

from wholestore.apps.training.network import Network
from wholestore.comm.communicator import Communicator, job_of
from wholestore.graph.graph import Graph
from wholestore.sampling.sampler import NeighborSampler
from wholestore.table.front.create import create_tensor
from wholestore.table.front.whole_tensor import WholeTensor

_NODES_AT_ONCE = 4096  # on each rank


def best_links(
    comm: Communicator,
    network: Network,
    edge_type: Any,
    sources: WholeTensor,
    targets: WholeTensor,
    count: int,
    keep_existing: bool,
) -> tuple[WholeTensor, WholeTensor]:
    """Collective. The products and the targets for each source, with -1 where none is left."""
    edges = network.topology.edges[network.topology.edge_type(edge_type)]
    # A graph holds in-edges, so the reversed one gives each source's targets.
    ends = [ids[: 0 if keep_existing else None] for ids in edges.csc.local_edges()[1::-1]]
    nodes_in_all = max(len(sources), len(targets))
    reverse = Graph.from_local_edges(comm, ends[0], ends[1], num_nodes=nodes_in_all)
    del ends
    sampler, sizes = NeighborSampler(reverse, [-1]), (len(sources), min(count, len(targets)))
    products = create_tensor(comm, "auto", "cpu", torch.float32, sizes)
    chosen = create_tensor(comm, "auto", "cpu", torch.int64, sizes)
    for first in range(0, len(sources), _NODES_AT_ONCE * comm.size):
        everyones = torch.arange(first, min(first + _NODES_AT_ONCE * comm.size, len(sources)))
        nodes = everyones.tensor_split(comm.size)[comm.rank]
        hop = sampler.one_hop(nodes)
        linked = [its.tolist() for its in hop.neighbors.cpu().split(hop.offsets.diff().tolist())]
        if edges.source == edges.target:
            linked = [[*its, node] for its, node in zip(linked, nodes.tolist(), strict=False)]
        scores, ids = targets.topk(sources.gather(nodes), sizes[1], exclude=linked[: len(nodes)])
        products.scatter(scores, nodes)
        chosen.scatter(ids, nodes)
    job_of(comm, "predict").barrier("predict")
    reverse.close()
    return products, chosen
