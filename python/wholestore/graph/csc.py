"""Sorting edges by target into sharded tables."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from wholestore.bindings.graph import count_edges, place_edges
from wholestore.comm.job import Job
from wholestore.memory.budget import require_memory
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.runtime.host import CPU
from wholestore.tensor.create import build
from wholestore.tensor.dtypes import RowFormat
from wholestore.tensor.whole_tensor import WholeTensor


class Csc(NamedTuple):
    """Node v's in-edges lie at offsets[v] to offsets[v + 1] in the other two, in input order."""

    offsets: WholeTensor
    sources: WholeTensor
    edge_ids: WholeTensor


class EdgeList(NamedTuple):
    """Contiguous ids on the host, all in range."""

    sources: torch.Tensor
    targets: torch.Tensor


def build_csc(
    job: Job, operation: str, placement: Placement, nodes: int, lists: Sequence[EdgeList]
) -> Csc:
    """Collective. Each rank keeps the edges into its own nodes. Each list's ids count from 0."""
    offset_rows = Partition.even(nodes + 1, job.size)
    first, end = offset_rows.range_of(job.rank)
    require_memory(job, operation, "cpu", 16 * (end - first))
    with job.agree(operation) as call:
        counters = torch.zeros(end - first + 1, dtype=torch.int64, device=CPU)
        for edges in lists:
            count_edges(first, edges.targets, counters[1:])
        counters.cumsum_(0)
        call.numbers[:, 0] = int(counters[-1])
    edge_rows = Partition.from_counts(call.numbers[:, 0].tolist())
    cursors = counters[:-1]

    def fill_offsets(offsets: WholeTensor) -> None:
        offsets.local().copy_(cursors).add_(edge_rows.starts[job.rank])

    with ExitStack() as undo:
        offsets = build(
            job, operation, placement, offset_rows, RowFormat(torch.int64, ()), fill_offsets
        )
        undo.callback(offsets.close)
        columns = []
        for count in (nodes, max(len(edges.targets) for edges in lists)):
            dtype = torch.int32 if count <= 2**31 else torch.int64
            columns.append(build(job, operation, placement, edge_rows, RowFormat(dtype, ())))
            undo.callback(columns[-1].close)
        shards = [column.local() for column in columns]
        if placement.location != "cpu":
            require_memory(job, operation, "cpu", sum(shard.nbytes for shard in shards))
        with job.agree(operation):
            on_host = [s if s.is_cpu else torch.empty_like(s, device=CPU) for s in shards]
            for edges in lists:
                place_edges(first, edges.sources, edges.targets, 0, cursors, *on_host)
            for shard, rows in zip(shards, on_host, strict=True):
                shard.copy_(rows)
            job.runtime.synchronize()
        undo.pop_all()
    return Csc(offsets, *columns)
