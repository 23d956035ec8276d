"""A graph from an edge list in a file. Each rank reads one part of it."""

import mmap
from dataclasses import dataclass, replace

import numpy as np
import torch

from wholestore.checks import MAX_ROWS
from wholestore.comm.job import Job
from wholestore.device.limits import host_allowances
from wholestore.errors import InvalidValueError
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.edges.read import open_edges
from wholestore.formats.open import PathLike, find_files
from wholestore.graph.build import BYTES_PER_NODE, build_csc
from wholestore.graph.edge_list import EdgeList
from wholestore.graph.original_ids import Renumbering
from wholestore.graph.topology import Topology
from wholestore.memory.placement import Placement
from wholestore.table.front.whole_tensor import WholeTensor

OPERATION = "Graph.from_file"


class GrowingColumn:
    """A value for each edge of a file, whose length is not known before it is read.

    It grows in place and gives memory back as it is used, so that no edge is held twice.
    """

    def __init__(self, dtype: type | np.dtype) -> None:
        self.dtype, self._count = np.dtype(dtype), 0
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def add(self, values: np.ndarray) -> None:
        """A column of int32 turns into int64 when it must."""
        if self.dtype == np.int32 and values.max(initial=0) >= 2**31:
            self._widen(np.dtype(np.int64))
        first, self._count = self._count, self._count + len(values)
        if (size := self._count * self.dtype.itemsize) > len(self._memory):
            self._memory.resize(size + size // 4)
        self._values()[first:] = values

    def joined(self, dtype: np.dtype) -> torch.Tensor:
        self._widen(dtype)
        return torch.from_numpy(self._values())

    def release(self, count: int) -> None:
        """The first `count` values will not be read again."""
        size = min(count, self._count) * self.dtype.itemsize
        self._memory.madvise(mmap.MADV_DONTNEED, 0, size - size % mmap.PAGESIZE)

    def _values(self) -> np.ndarray:
        return np.frombuffer(self._memory, self.dtype, self._count)

    def _widen(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            wide = GrowingColumn(dtype)
            wide.add(self._values())
            self.dtype, self._memory = dtype, wide._memory


@dataclass
class ReadEdges:
    """A file's edges, of which this rank holds one part. The rest is alike on all ranks."""

    job: Job
    placement: Placement
    own: EdgeList
    columns: list[GrowingColumn]  # behind that
    original_ids: WholeTensor | None
    num_nodes: int | None  # as the options, the file or the relabelling say
    least_nodes: int  # the largest id plus one
    count: int
    summary: str

    def build(self, undirected: bool) -> Topology:
        """Collective. It uses up the edges."""

        def release(edges: int) -> None:
            for column in self.columns:
                column.release(edges)

        arguments = self.placement, self.own, self.num_nodes
        csc = build_csc(self.job, OPERATION, *arguments, undirected=undirected, spent=release)
        return Topology.plain(csc, original_ids=self.original_ids)


def read_edges(job: Job, placement: Placement, path: PathLike, options: EdgeOptions) -> ReadEdges:
    """Collective."""
    with job.vote(OPERATION) as vote:
        options = replace(options.checked(), most_nodes=_most_nodes(job))
        file = open_edges(path, options)
        size = sum(part.stat().st_size for part in find_files(path))
        vote.signature = f"a file of {size} bytes, {options}"

    sources, targets, weights = map(GrowingColumn, (np.int32, np.int32, np.float32))
    renumbering, count, least_nodes = Renumbering(), 0, 0
    with job.vote(OPERATION) as vote:
        for block in file.read(job.rank, job.size):
            if options.relabel:
                renumbering.add(block.ends)
            else:
                least_nodes = max(least_nodes, int(block.ends.max()) + 1)
                sources.add(block.ends[0])
                targets.add(block.ends[1])
            weights.add(block.weights)
            count += block.ends.shape[1]
        found = vote.share((count, least_nodes))
    counts, leasts = zip(*found.value, strict=True)
    num_nodes = file.num_nodes if options.num_nodes is None else options.num_nodes
    if num_nodes is None and not any(counts):
        raise InvalidValueError(
            f"{OPERATION}: {path} holds no edge; if that is right, pass num_nodes"
        )

    original_ids, blocks = None, list[np.ndarray]()
    if options.relabel:
        blocks, original_ids = renumbering.finish(job, OPERATION, placement)
        num_nodes = len(original_ids)
    with job.vote(OPERATION):
        while blocks:
            ends = blocks.pop(0)
            sources.add(ends[0])
            targets.add(ends[1])
        dtype = np.result_type(sources.dtype, targets.dtype)
        own = EdgeList(sources.joined(dtype), targets.joined(dtype))
        if options.weight is not None:
            own = own._replace(weights=weights.joined(weights.dtype))
    facts = max(leasts), sum(counts), file.summary
    return ReadEdges(
        job, placement, own, [sources, targets, weights], original_ids, num_nodes, *facts
    )


def _most_nodes(job: Job) -> int:
    """More than could fit, so that a far larger id is refused at its line."""
    free = min((allowance.free for allowance in host_allowances()), default=MAX_ROWS)
    return min(free * job.size // BYTES_PER_NODE, MAX_ROWS - 1)
