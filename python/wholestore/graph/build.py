"""Sorting the ranks' edges by target into sharded tables."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from wholestore.bindings.csc import Buckets, EdgeSorter
from wholestore.bindings.memory import trim_buffers
from wholestore.checks import MAX_ROWS, MAX_WEIGHTED_DEGREE, whole_number
from wholestore.comm.job import Job
from wholestore.device.host import CPU, host_empty
from wholestore.errors import InvalidValueError, OutOfMemoryError
from wholestore.graph.csc import Csc, check_nodes, id_dtype, making_tables
from wholestore.graph.edge_list import CHUNK_EDGES, EdgeList
from wholestore.memory.memory_check import require_memory
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement

BYTES_PER_NODE = 8
_SPARSE_IDS = "if the ids are sparse, number them densely, as from_file(..., relabel=True) does"


def build_csc(
    job: Job,
    operation: str,
    placement: Placement,
    edges: EdgeList,
    num_nodes: int | None,
    *,
    num_sources: int | None = None,
    undirected: bool = False,
    reverse_loops: bool = False,
    spent: Callable[[int], None] | None = None,
) -> Csc:
    """Collective. The ranks' lists, in rank order, are the input.

    `num_sources` is for sources of another type than the `num_nodes` targets. `spent` is told how
    many of this rank's first edges will not be read again.
    """
    nodes, lengths = _count(job, operation, edges, num_nodes, num_sources, undirected)
    edges = edges._replace(first_id=sum(lengths[: job.rank]))
    lists = [edges, edges.reversed(reverse_loops)] if undirected else [edges]
    owners = Partition.even(nodes + 1, job.size)
    dtypes = [id_dtype(max(nodes, num_sources or 0)), id_dtype(sum(lengths))]
    dtypes += [] if edges.weights is None else [torch.float32]
    buckets = Buckets(owners.even_share)

    with making_tables(job, operation, placement) as new_table:
        try:
            offsets = new_table(owners, torch.int64)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. That is for {nodes} nodes; {_SPARSE_IDS}") from None
        edge_rows, bounds, cursors = _lay_out(job, operation, lists, buckets)
        tables = [new_table(edge_rows, dtype) for dtype in dtypes]
        shards = [table.local() for table in (offsets, *tables)]
        count, largest = bounds[-1], int(np.diff(bounds).max())
        staged = sum(shard.nbytes for shard in shards if not shard.is_cpu)
        require_memory(job, operation, "cpu", 2 * count + 8 * largest + staged)
        with job.vote(operation):
            starts, *columns = (s if s.is_cpu else host_empty(s.shape, s.dtype) for s in shards)
            if spent is None:
                low_bits = host_empty((count,), torch.int16)
            else:  # in small pages, which are taken only as fast as the input gives its own back
                low_bits = torch.empty(count, dtype=torch.int16, device=CPU)
            spare = host_empty((largest,), torch.int64)
            sorter = EdgeSorter(buckets, offsets.row_range[0], low_bits, columns)

        for part, its_cursors in zip(lists, cursors, strict=True):
            rounds = _deliver(job, operation, part, max(lengths), owners, dtypes)
            for done, arrivals in enumerate(rounds, 1):
                with job.vote(operation):
                    for (sources, targets, weights, ids, first_id, _), ends in zip(
                        arrivals, its_cursors, strict=True
                    ):
                        sorter.place(targets, [sources, ids, weights], first_id, ends)
                    if spent is not None and part is lists[-1]:
                        spent(done * CHUNK_EDGES)
        with job.vote(operation):
            spans = itertools.pairwise(bounds)
            for span, its_starts in zip(spans, starts.split(buckets.nodes_each), strict=False):
                sorter.sort(*span, its_starts, spare)
            if edges.weights is not None and count > MAX_WEIGHTED_DEGREE:
                check_weighted_degrees(starts.diff(append=starts.new_tensor([count])))
            starts += edge_rows.starts[job.rank]
            for shard, rows in zip(shards, (starts, *columns), strict=True):
                shard.copy_(rows)
            job.runtime.synchronize()
    del sorter, low_bits, spare, starts, columns
    trim_buffers()
    return Csc(offsets, *tables)


def nodes_needed(ids: torch.Tensor) -> int:
    count = max(int(ids.max()) + 1, 0) if len(ids) else 0
    if count >= MAX_ROWS:
        raise InvalidValueError(f"the id {count - 1} is not below 2^48 - 1; {_SPARSE_IDS}")
    return count


def check_weighted_degrees(degrees: torch.Tensor) -> None:
    if len(degrees) and (most := int(degrees.max())) > MAX_WEIGHTED_DEGREE:
        raise InvalidValueError(
            f"a node has {most} edges, and in a graph with weights at most {MAX_WEIGHTED_DEGREE}"
        )


def _count(
    job: Job,
    operation: str,
    edges: EdgeList,
    num_nodes: int | None,
    num_sources: int | None,
    undirected: bool,
) -> tuple[int, list[int]]:
    """The nodes, and the edges of each rank."""
    with job.vote(operation) as vote:
        if num_nodes is None:
            nodes = max(nodes_needed(edges.sources), nodes_needed(edges.targets))
        else:
            nodes = whole_number("num_nodes", num_nodes, 0, MAX_ROWS - 1)
        check_nodes("src", edges.sources, nodes if num_sources is None else num_sources)
        check_nodes("dst", edges.targets, nodes)
        weighted = edges.weights is not None
        vote.signature = f"num_nodes={num_nodes and nodes}, {undirected=}, {weighted=}"
        most, counts = vote.greatest(nodes), vote.share(len(edges.targets))
    return most.value[0], counts.value


def _lay_out(
    job: Job, operation: str, lists: list[EdgeList], buckets: Buckets
) -> tuple[Partition, list[int], torch.Tensor]:
    """The ranks' edges, where this rank's buckets begin, and cursors by list, sender and bucket.

    With a cursor for each sender, edges may arrive in any order and still lie in the input's.
    """
    with job.vote(operation):
        counts = torch.zeros(len(lists), job.size, buckets.per_rank, dtype=torch.int64, device=CPU)
        for part, its_counts in zip(lists, counts, strict=True):
            if part.skips_loops:
                buckets.count(part.loops(), its_counts)
                its_counts.neg_()
            buckets.count(part.targets, its_counts)
    one_each = [1] * job.size
    counts, _ = job.connection.on_host().all_to_all(
        operation, counts.transpose(0, 1).contiguous(), one_each
    )
    with job.vote(operation) as vote:
        in_order = counts.permute(2, 1, 0)
        cursors = in_order.flatten().cumsum(0).view(in_order.shape) - in_order
        totals = vote.share(total := int(counts.sum()))
    edge_rows = Partition.from_counts(totals.value)
    return edge_rows, [*cursors[:, 0, 0].tolist(), total], cursors.permute(1, 2, 0).contiguous()


def _deliver(
    job: Job,
    operation: str,
    edges: EdgeList,
    longest: int,
    owners: Partition,
    dtypes: list[torch.dtype],
) -> Iterator[list[EdgeList]]:
    """In each round, what each rank sends of its next chunk: the edges into this rank's nodes."""
    for first in range(0, longest, CHUNK_EDGES):
        if job.size == 1:
            yield [edges.chunk(first)]
            continue
        with job.vote(operation):
            own = edges.chunk(first)
            chunk = [column for column in own[:3] if column is not None]
            # NumPy sorts such narrow keys by radix.
            ranks = (chunk[1].numpy() // np.int64(owners.even_share)).astype(np.uint16)
            order = torch.from_numpy(ranks.argsort(kind="stable"))
            counts = np.bincount(ranks, minlength=job.size).tolist()
            chunk[:2] = (ends.to(dtypes[0]) for ends in chunk[:2])
            sent = [column.index_select(0, order) for column in chunk]
            sent_ids = order.add_(own.first_id) if own.ids is None else own.ids[order]
            sent.append(sent_ids.to(dtypes[1]))
        received, arrivals = [], None
        for column in sent:
            rows, arrivals = job.connection.on_host().all_to_all(
                operation, column, counts, arrivals
            )
            received.append(rows.split(arrivals))
        yield [EdgeList(*rest)._replace(ids=ids) for *rest, ids in zip(*received, strict=True)]
