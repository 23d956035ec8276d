"""Adding hops to a batch in one native call, into buffers that are sized from the fanouts."""

from collections.abc import Sequence

import torch

from wholestore.bindings import sampling as native
from wholestore.checks import MAX_IDS
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.topology import Topology
from wholestore.sampling.engine_types import (
    SampleCall,
    SampledEdges,
    SampledNodes,
    SamplePlan,
    Subgraph,
)
from wholestore.sampling.native_steps import check_batch_size

# Up to so many edges, a batch gets room for all that its fanouts allow. A second try costs a GPU
# another wait, and a CPU less than large buffers would.
_MOST_ON_GPU, _MOST_ON_CPU = 2**23, 2**20
_FIRST_GUESS = 2**12
_SMALL_WORDS = 2**15


class BatchBuffers:
    """Remembers how many edges of each type its batches have had, where fanouts say too little.

    A batch that outgrows its buffers is drawn again, which gives the same edges and then more.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._guesses = [_FIRST_GUESS] * len(topology.edges)
        self.inbox_rooms: dict[int, int] = {}  # likewise, of the owners' engine

    def job(self, nodes: Sequence[SampledNodes], call: SampleCall) -> native.SampleJob:
        """One without draws, for the caller to add."""
        return native.SampleJob(self._topology, nodes, call.groups, call.plan.edge_ids, call.hidden)

    def extend(
        self,
        runtime: Runtime,
        job: native.SampleJob,
        nodes: Sequence[SampledNodes],
        hops: int,
        plan: SamplePlan,
    ) -> Subgraph:
        """The job's nodes with `hops` more hops, and the edges of those."""
        most, guesses, empty = job.most, self._guesses, runtime.empty
        sure = sum(most) <= (_MOST_ON_GPU if isinstance(runtime, CudaRuntime) else _MOST_ON_CPU)
        room = most if sure else list(map(min, most, guesses))
        while True:
            longest, node_words, edge_words = job.make_room(room)
            check_batch_size(longest)
            words = empty((node_words,), torch.int64), empty((edge_words,), torch.int64)
            if (wanted := job.run(runtime.backend, *words, empty)) is None:
                check_seeds(self._topology, nodes)
                raise InvalidValueError("the seeds changed while they were being sampled")
            for kind, count in enumerate(wanted):
                if count + count // 8 > guesses[kind]:
                    guesses[kind] = min(count + count // 2, MAX_IDS)
            if all(map(int.__le__, wanted, room)):
                return _subgraph(job, nodes, hops, plan, *words)
            check_batch_size(max(wanted))
            room = list(map(max, room, wanted, map(min, most, guesses)))


def check_seeds(topology: Topology, seeds: Sequence[SampledNodes]) -> None:
    for node_set, given in zip(topology.nodes, seeds, strict=True):
        name = "seeds" if node_set.name is None else f"seeds[{node_set.name!r}]"
        check_nodes(name, given.ids, node_set.size)


def _subgraph(
    job: native.SampleJob,
    nodes: Sequence[SampledNodes],
    hops: int,
    plan: SamplePlan,
    node_words: torch.Tensor,
    edge_words: torch.Tensor,
) -> Subgraph:
    new_nodes, node_sizes, new_edges, edge_sizes = job.results(hops)
    grouped, with_ids = plan.disjoint, plan.edge_ids
    parts = iter(_used_parts(node_words, node_sizes))
    grown = [
        SampledNodes(next(parts), next(parts) if grouped else None, known.counts + new)
        for known, new in zip(nodes, new_nodes, strict=True)
    ]
    parts = iter(_used_parts(edge_words, edge_sizes))
    edges = [
        SampledEdges(next(parts).view(2, sum(new)), next(parts) if with_ids else None, new)
        for new in new_edges
    ]
    return Subgraph(grown, edges)


def _used_parts(words: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    """Every other part. Autograd does not take a write to one of them for a write to the others."""
    parts, used = words.unsafe_split_with_sizes(sizes)[::2], sizes[::2]
    if sum(sizes) > 4 * sum(used) + _SMALL_WORDS:  # a small batch must not keep a large buffer
        return torch.cat(parts).unsafe_split_with_sizes(used)
    return parts
