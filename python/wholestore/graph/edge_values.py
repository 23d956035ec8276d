"""Graphs that differ from another by a value for each edge: a weight, or a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.build import check_weighted_degrees
from wholestore.graph.csc import Csc, making_tables
from wholestore.graph.edge_list import CHUNK_EDGES, as_weights, check_vector
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.front.arguments import ArrayLike, as_tensor
from wholestore.table.front.create import build
from wholestore.table.front.whole_tensor import WholeTensor, read_local
from wholestore.table.table import Table


def check_times(name: str, given: ArrayLike, count: int | None, of: str) -> torch.Tensor:
    times = as_tensor(name, given)
    if times.numel() and times.dtype not in (torch.int32, torch.int64):
        raise InvalidTypeError(
            f"{name} must be int32 or int64, not {times.dtype}; count in a small enough unit"
        )
    check_vector(name, times.shape)
    if count is not None and len(times) != count:
        raise InvalidValueError(
            f"{name} must have a time for each of {count} {of}, not {len(times)}"
        )
    return times


def time_table(job: Job, operation: str, placement: Placement, own: torch.Tensor) -> WholeTensor:
    """Collective. Of every rank's `own` times, in rank order."""
    with job.vote(operation) as vote:
        counts = vote.send_counts([len(own)] * job.size)
    rows = Partition.from_counts(counts.value)

    def fill(table: WholeTensor) -> None:
        table.local().copy_(own)

    return build(job, operation, placement, rows, RowFormat(torch.int64, ()), fill)


def with_times(operation: str, csc: Csc, times: WholeTensor, of_sources: bool) -> Csc:
    """Collective. The same offsets, and new edge tables in order of time.

    `times` has a row for each edge id, or for each source.
    """
    job, keys = csc.job, csc.stored("sources" if of_sources else "edge_ids")
    old = {"sources": csc.sources, "edge_ids": csc.edge_ids, "weights": csc.weights}
    dtypes = {name: table.dtype for name, table in old.items() if table is not None}
    with _new_edge_tables(operation, csc, **dtypes, times=torch.int64) as new:
        for span, values in _looked_up(keys, times):
            with job.vote(operation):
                new["times"].local()[span].copy_(values)
        with job.vote(operation):
            own_times = new["times"].local()
            for span, order in _in_order_of_time(csc.local_degrees(), own_times):
                own_times[span] = own_times[span][order]
                for name in dtypes:
                    new[name].local()[span] = csc.stored(name).own_rows()[span][order]
    return csc._replace(**new)


def with_weights(operation: str, csc: Csc, weights: WholeTensor) -> Csc:
    """Collective. The same tables, and these weights, which have a row for each edge id."""
    with _new_edge_tables(operation, csc, weights=torch.float32) as new:
        for span, values in _looked_up(csc.stored("edge_ids"), weights):
            with csc.job.vote(operation):
                ids = read_local(csc.edge_ids)[span]
                new["weights"].local()[span].copy_(as_weights(values, ids))
        with csc.job.vote(operation):
            check_weighted_degrees(csc.local_degrees())
    return csc._replace(**new)


@contextmanager
def _new_edge_tables(
    operation: str, csc: Csc, **dtypes: torch.dtype
) -> Iterator[dict[str, WholeTensor]]:
    like = csc.stored("sources")
    with making_tables(csc.job, operation, like.placement) as new_table:
        yield {name: new_table(like.partition, dtype) for name, dtype in dtypes.items()}
        csc.job.barrier(operation)


def _looked_up(keys: Table, values: WholeTensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """The values of this rank's keys, in as many chunks on every rank."""
    for first in range(0, max(keys.partition.counts), CHUNK_EDGES):
        span = slice(first, first + CHUNK_EDGES)
        yield span, values.gather(keys.own_rows()[span])


def _in_order_of_time(
    degrees: torch.Tensor, times: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For runs of whole nodes: their edges, and the order that sorts each node's by time."""
    ends, node, first = degrees.cumsum(0), 0, 0
    while node < len(degrees):
        end_node = max(int(torch.searchsorted(ends, first + CHUNK_EDGES, right=True)), node + 1)
        span = slice(first, first := int(ends[end_node - 1]))
        order = times[span].argsort(stable=True)
        targets = torch.repeat_interleave(degrees[node:end_node]).to(times.device)
        yield span, order[targets[order].argsort(stable=True)]
        node = end_node
