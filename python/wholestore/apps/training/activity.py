"""How many edges a node has had of late, which a mean over its sampled neighbours cannot tell."""

from collections.abc import Sequence

import torch

import wholestore as ws
from wholestore.graph.csc import Csc
from wholestore.graph.topology import Topology
from wholestore.table.front.whole_tensor import read_local

_WINDOWS = 9


def time_range(topology: Topology) -> tuple[int, int]:
    """Collective. The times of the first and the last edge."""
    tables = (edges.csc.times for edges in topology.edges)
    own = [read_local(table) for table in tables if table is not None]
    ends = [int(end) for times in own if len(times) for end in times.aminmax()]
    with topology.job.vote("reading the times") as vote:
        found = vote.greatest(~min(ends, default=2**63 - 1), max(ends, default=-(2**63)))
    return ~found.value[0], found.value[1]


def choose_windows(topology: Topology, end_of_training: int) -> list[int]:
    """Collective. The time that training spans, half of it, and so on."""
    span = end_of_training - time_range(topology)[0] + 1
    return [max(1, span >> halvings) for halvings in range(_WINDOWS)]


class Activity:
    def __init__(
        self, topology: Topology, edge_types: Sequence[object], windows: Sequence[int]
    ) -> None:
        """Collective. The counts are in the order of `edge_types`."""
        chosen = [topology.edges[topology.edge_type(name)] for name in edge_types if windows]
        timed = [edges for edges in chosen if edges.csc.times is not None]
        with topology.job.vote("reading the times") as vote:
            degrees = (edges.csc.local_degrees() for edges in timed)
            most = vote.greatest(*(int(its.max()) if len(its) else 0 for its in degrees))
        self._lags = torch.tensor([0, *windows], device=topology.runtime.device)
        self._edges: dict[str, list[tuple[Csc, int]]] = {}
        for edges, degree in zip(timed, most.value, strict=True):
            self._edges.setdefault(str(topology.nodes[edges.target].name), []).append(
                (edges.csc, degree)
            )
        self.widths = {kind: len(its) * len(windows) for kind, its in self._edges.items()}

    def of(self, batch: ws.Batch) -> dict[str, torch.Tensor]:
        """Collective. For the nodes whose neighbours were sampled, which are a batch's first."""
        found = {}
        for kind, types in self._edges.items():
            count = sum(batch.num_sampled_nodes[kind][:-1])
            limits = batch.seed_time[batch.batch[kind][:count], None] - self._lags
            ends = [_search(csc, most, batch.n_id[kind][:count], limits) for csc, most in types]
            found[kind] = torch.cat([end[:, :1] - end[:, 1:] for end in ends], 1).log1p() / 2
        return found


def _search(csc: Csc, most: int, nodes: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """Where each node's edges pass each of its times. Every rank makes the same gathers."""
    assert csc.times is not None
    first, end = csc.ranges(nodes).T[:, :, None]
    places: torch.Tensor = first.expand_as(limits)
    for bit in reversed(range(most.bit_length() if len(nodes) or csc.times.collective else 0)):
        further = torch.minimum(places + 2**bit, end)
        passed = csc.times.gather((further - 1).clamp(min=0)) <= limits
        places = torch.where(passed, further, places)
    return places
