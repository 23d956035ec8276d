"""Sorting the ranks' edges by target into sharded tables."""

import functools
from contextlib import ExitStack

import numpy as np
import torch

from wholestore.bindings.graph import advance_counters
from wholestore.bindings.memory import trim_buffers
from wholestore.checks import MAX_ROWS, MAX_WEIGHTED_DEGREE, whole_number
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError, OutOfMemoryError
from wholestore.graph.csc import Csc, check_nodes, id_dtype
from wholestore.graph.edge_list import CHUNK_EDGES, EdgeList
from wholestore.memory.budget import require_memory
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.runtime.host import host_empty
from wholestore.runtime.select import cpu_runtime
from wholestore.tensor.create import build
from wholestore.tensor.dtypes import RowFormat
from wholestore.tensor.rows import Rows
from wholestore.tensor.whole_tensor import WholeTensor

BYTES_PER_NODE = 16  # an offset and a cursor
SPARSE_IDS = "if the ids are sparse, number them densely, as from_file(..., relabel=True) does"


def build_csc(
    job: Job,
    operation: str,
    placement: Placement,
    edges: EdgeList,
    num_nodes: int | None,
    undirected: bool,
) -> Csc:
    """Collective. The ranks' lists, in rank order, are the input. This uses `edges` up."""
    nodes, total = _count(job, operation, edges, num_nodes, undirected)
    owners = Partition.even(nodes + 1, job.size)
    first, end = owners.range_of(job.rank)
    try:
        require_memory(job, operation, "cpu", BYTES_PER_NODE * (end - first))
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error}. That is for {nodes} nodes; {SPARSE_IDS}") from None

    dtypes = {"sources": id_dtype(nodes), "edge_ids": id_dtype(total)}
    if "weights" in edges.columns:
        dtypes["weights"] = torch.float32
    lists = [edges, edges.reversed()] if undirected else [edges]
    if job.size > 1:
        lists = [_send_to_owners(job, operation, part, owners, dtypes) for part in lists]

    with job.agree(operation) as call:
        counters = host_empty((end - first + 1,), torch.int64).zero_()
        for part in lists:
            advance_counters(counters[1:], first, part.targets)
        if "weights" in dtypes:
            check_weighted_degrees(counters)
        call.numbers[:, 0] = int(counters.cumsum_(0)[-1])
    edge_rows = Partition.from_counts(call.numbers[:, 0].tolist())
    cursors, first_edge = counters[:-1], edge_rows.starts[job.rank]

    def fill_offsets(table: WholeTensor) -> None:
        table.local().copy_(cursors).add_(first_edge)

    def fill_column(name: str, table: WholeTensor) -> None:
        cursors.copy_(tables["offsets"].local()).sub_(first_edge)
        shard = table.local()
        on_host = shard if shard.is_cpu else host_empty(shard.shape, shard.dtype)
        for part in lists:
            _place(part, name, first, cursors, on_host)
            part.columns.pop(name, None)
        shard.copy_(on_host)

    tables: dict[str, WholeTensor] = {}
    with ExitStack() as undo:
        row = RowFormat(torch.int64, ())
        tables["offsets"] = build(job, operation, placement, owners, row, fill_offsets)
        undo.callback(tables["offsets"].close)
        # One at a time, so that each column's input is freed before the next table is made.
        for name, dtype in dtypes.items():
            fill, row = functools.partial(fill_column, name), RowFormat(dtype, ())
            tables[name] = build(job, operation, placement, edge_rows, row, fill)
            undo.callback(tables[name].close)
            trim_buffers()
        undo.pop_all()
    return Csc(**tables)


def check_weighted_degrees(degrees: torch.Tensor) -> None:
    if len(degrees) and (most := int(degrees.max())) > MAX_WEIGHTED_DEGREE:
        raise InvalidValueError(
            f"a node has {most} edges, and in a graph with weights at most {MAX_WEIGHTED_DEGREE}"
        )


def _count(
    job: Job, operation: str, edges: EdgeList, num_nodes: int | None, undirected: bool
) -> tuple[int, int]:
    """The nodes, and the edges of all ranks. Also numbers this rank's edges."""
    ends = {"src": edges.columns["sources"], "dst": edges.targets}
    with job.agree(operation) as call:
        if num_nodes is None:
            nodes = max(0, *(int(ids.max()) + 1 for ids in ends.values())) if len(edges) else 0
            if nodes >= MAX_ROWS:
                raise InvalidValueError(f"the id {nodes - 1} is not below 2^48 - 1; {SPARSE_IDS}")
        else:
            nodes = whole_number("num_nodes", num_nodes, 0, MAX_ROWS - 1)
        for name, ids in ends.items():
            check_nodes(name, ids, nodes)
        weighted = "weights" in edges.columns
        call.signature = f"num_nodes={num_nodes and nodes}, {undirected=}, {weighted=}"
        call.numbers[:, :2] = nodes, len(edges)
    counts = call.numbers[:, 1].tolist()
    edges.first_id = sum(counts[: job.rank])
    return int(call.numbers[:, 0].max()), sum(counts)


def _send_to_owners(
    job: Job, operation: str, edges: EdgeList, owners: Partition, dtypes: dict[str, torch.dtype]
) -> EdgeList:
    """The edges into this rank's nodes, still in input order."""

    def owners_of(first: int) -> np.ndarray:
        targets = edges.targets[first : first + CHUNK_EDGES].numpy()
        # NumPy sorts such narrow keys by radix.
        return np.asarray(targets // np.int64(owners.even_share), np.min_scalar_type(job.size))

    with job.agree(operation) as call:
        for first in range(0, len(edges), CHUNK_EDGES):
            call.numbers[:, 0] += np.bincount(owners_of(first), minlength=job.size)
        call.numbers[:, 1] = len(edges)
    *cursors, count = Partition.from_counts(call.numbers[:, 0].tolist()).starts
    dtypes = {"targets": dtypes["sources"], **dtypes}
    require_memory(job, operation, "cpu", count * sum(dtype.itemsize for dtype in dtypes.values()))
    with job.agree(operation):
        kept = {name: host_empty((count,), dtype) for name, dtype in dtypes.items()}

    outgoing = EdgeList(edges.targets, {**edges.columns, "targets": edges.targets}, edges.first_id)
    for first in range(0, int(call.numbers[:, 1].max()), CHUNK_EDGES):
        with job.agree(operation):
            ranks = owners_of(first)
            order = torch.from_numpy(ranks.argsort(kind="stable"))
            counts = np.bincount(ranks, minlength=job.size).tolist()
            sent = {n: outgoing.part(n, first).to(dtypes[n]).index_select(0, order) for n in kept}
        arrivals = None
        for name, column in kept.items():
            received, arrivals = job.host_transport.deal(operation, sent[name], counts, arrivals)
            for cursor, part in zip(cursors, received.split(arrivals), strict=True):
                column[cursor : cursor + len(part)] = part
        assert arrivals is not None
        cursors = [cursor + arrived for cursor, arrived in zip(cursors, arrivals, strict=True)]
    edges.columns, edges.targets = {}, edges.targets.new_empty(0)
    return EdgeList(kept.pop("targets"), kept)


def _place(
    edges: EdgeList, name: str, first_node: int, cursors: torch.Tensor, column: torch.Tensor
) -> None:
    rows, places = Rows.of(cpu_runtime(), column), host_empty((CHUNK_EDGES,), torch.int64)
    for first in range(0, len(edges), CHUNK_EDGES):
        targets = edges.targets[first : first + CHUNK_EDGES]
        advance_counters(cursors, first_node, targets, places)
        rows.scatter(places[: len(targets)], edges.part(name, first), assume_unique=True)
