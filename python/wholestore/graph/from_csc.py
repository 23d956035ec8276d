"""A graph from arrays that are sorted by target already. Each rank reads only its own part."""

from collections.abc import Callable

import torch

from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.build import check_weighted_degrees
from wholestore.graph.csc import Csc, check_nodes, id_dtype, making_tables
from wholestore.graph.edge_list import CHUNK_EDGES, as_weights, check_vector
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.table.front.arguments import ArrayLike, as_tensor, check_ids
from wholestore.table.front.whole_tensor import WholeTensor

OPERATION = "Graph.from_csc"

# A slice of a table is a gather, and may be collective.
ArrayOrTable = torch.Tensor | WholeTensor


def copy_csc(
    job: Job, placement: Placement, offsets: ArrayLike, sources: ArrayLike, weight: ArrayLike
) -> Csc:
    """Collective."""
    with job.vote(OPERATION) as vote:
        offsets, sources = _ids("offsets", offsets), _ids("sources", sources)
        nodes, edges = len(offsets) - 1, len(sources)
        if nodes < 0:
            raise InvalidValueError("offsets must have one entry more than there are nodes")
        if weight is not None and not isinstance(weight, WholeTensor):
            weight = as_tensor("weight", weight, torch.float64)
        if weight is not None and weight.shape != sources.shape:
            raise InvalidValueError(
                f"weight must have the shape {tuple(sources.shape)}, not {tuple(weight.shape)}"
            )
        kinds = [type(given).__name__ for given in (offsets, sources, weight)]
        vote.signature = f"{nodes} nodes, {edges} edges, {kinds}"

    owners = Partition.even(nodes + 1, job.size)
    first, end = owners.range_of(job.rank)
    bounds = offsets[min(first, nodes) : min(end, nodes) + 1]
    with job.vote(OPERATION) as vote:
        bounds = bounds.cpu().long()
        _check_offsets(bounds, min(first, nodes), nodes, edges)
        if weight is not None:
            check_weighted_degrees(bounds.diff())
        counts = vote.share(int(bounds[-1] - bounds[0]))
    edge_rows = Partition.from_counts(counts.value)

    def checked_sources(part: torch.Tensor, _: int) -> torch.Tensor:
        check_nodes("sources", part, nodes)
        return part

    def fill_offsets(table: WholeTensor) -> None:
        table.local().copy_(bounds[: end - first])

    def fill_ids(table: WholeTensor) -> None:
        start = table.row_range[0]
        for part in table.local().split(CHUNK_EDGES):
            part.copy_(torch.arange(start, start + len(part), device=CPU))
            start += len(part)

    with making_tables(job, OPERATION, placement) as new_table:
        csc = Csc(
            new_table(owners, torch.int64, fill_offsets),
            new_table(edge_rows, id_dtype(nodes)),
            new_table(edge_rows, id_dtype(edges), fill_ids),
            None if weight is None else new_table(edge_rows, torch.float32),
        )
        _copy_edges(job, edge_rows, sources, csc.sources, checked_sources)
        if csc.weights is not None:
            _copy_edges(job, edge_rows, weight, csc.weights, as_weights)
        job.barrier(OPERATION)
    return csc


def _ids(name: str, given: ArrayLike) -> ArrayOrTable:
    column = given if isinstance(given, WholeTensor) else check_ids(given, name)
    if column.dtype not in (torch.int32, torch.int64):
        raise InvalidTypeError(f"{name} must be int32 or int64, not {column.dtype}")
    check_vector(name, column.shape)
    return column


def _check_offsets(bounds: torch.Tensor, first: int, nodes: int, edges: int) -> None:
    if first == 0 and bounds[0] != 0:
        raise InvalidValueError(f"offsets must start at 0, not at {int(bounds[0])}")
    if first + len(bounds) > nodes and bounds[-1] != edges:
        raise InvalidValueError(
            f"offsets must end at the length of sources, {edges}, not at {int(bounds[-1])}"
        )
    if len(falls := (bounds[1:] < bounds[:-1]).nonzero()):
        raise InvalidValueError(
            f"offsets must never fall, but do after node {first + int(falls[0])}"
        )


def _copy_edges(
    job: Job,
    edge_rows: Partition,
    column: ArrayOrTable,
    table: WholeTensor,
    checked: Callable[[torch.Tensor, int], torch.Tensor],
) -> None:
    first, end = table.row_range
    for done in range(0, max(edge_rows.counts), CHUNK_EDGES):
        start = min(first + done, end)
        part = column[start : min(start + CHUNK_EDGES, end)]
        with job.vote(OPERATION):
            table.local()[done : done + CHUNK_EDGES].copy_(checked(part, start))
