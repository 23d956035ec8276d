"""The tables of a graph, and what a rank can read from its own shards of them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from wholestore.bindings.graph import draw_below
from wholestore.bindings.sampling import Relation
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidIdError
from wholestore.graph.edge_list import CHUNK_EDGES
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.table.front.create import build
from wholestore.table.front.whole_tensor import WholeTensor, read_local, table_of
from wholestore.table.table import Table

EDGE_TABLES = ("sources", "edge_ids", "weights", "times")


class Csc(NamedTuple):
    """Node v's in-edges lie at offsets[v] to offsets[v + 1] in the edge tables.

    They are in order of time if they have one, and then of the input. The rank that owns offsets[v]
    owns all those edges too. Kernels rely on that.
    """

    offsets: WholeTensor
    sources: WholeTensor
    edge_ids: WholeTensor
    weights: WholeTensor | None = None
    times: WholeTensor | None = None  # of each edge, or of its source

    def stored(self, name: str) -> Table:
        """What lies behind one of its tables."""
        return table_of(getattr(self, name), "graph")

    @property
    def job(self) -> Job:
        return self.stored("offsets").job

    @property
    def runtime(self) -> Runtime:
        """Not to be kept, since a forked worker has another."""
        return self.stored("offsets").runtime

    @property
    def nodes(self) -> int:
        return len(self.offsets) - 1

    def tables(self) -> dict[str, WholeTensor]:
        return {name: table for name, table in self._asdict().items() if table is not None}

    def section(self, operation: str) -> AbstractContextManager[None, None]:
        """Reads of a collective graph take turns with the job's other calls."""
        return self.job.section(operation) if self.offsets.collective else nullcontext()

    def ranges(self, nodes: torch.Tensor) -> torch.Tensor:
        """Each node's first edge, and the end of its edges. Collective if the graph is."""
        with self.job.vote_if("sample", self.offsets.collective):
            bounds = self.runtime.empty((len(nodes), 2), torch.int64)
            bounds[:, 0] = nodes
            torch.add(nodes, 1, out=bounds[:, 1])
        return self.offsets.gather(bounds)

    def in_degrees(self, nodes: ArrayLike, count: int) -> torch.Tensor:
        """Of ids below `count`, in any shape. Collective if the graph is."""
        with self.section("in_degree"):
            with self.job.vote_if("in_degree", self.offsets.collective):
                ids = as_ids(nodes, self.runtime, "nodes")
                check_nodes("nodes", ids, count)
            return self.ranges(ids.flatten().long()).diff().view(ids.shape)

    def local_edges(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The sources, targets and ids of this rank's edges, as int64 on the host."""
        with Explaining("local_edges"):
            targets = torch.repeat_interleave(self.local_degrees()).add_(self.offsets.row_range[0])
            sources, ids = (
                read_local(table).to(CPU, torch.int64, copy=True)
                for table in (self.sources, self.edge_ids)
            )
        return sources, targets, ids

    def digests(self, operation: str) -> list[int]:
        """Collective. Of all edges in whatever order, and of their reverses."""
        with self.job.vote(operation) as vote:
            sums = vote.share(self._local_digests())
        return [sum(of_ranks) % 2**64 for of_ranks in zip(*sums.value, strict=True)]

    def local_degrees(self) -> torch.Tensor:
        """The in-degrees of this rank's nodes, on the host."""
        first, end = self.offsets.row_range
        last = torch.tensor([self.sources.row_range[1]], device=CPU)
        bounds = torch.cat([read_local(self.offsets).cpu(), last])
        return bounds.diff()[: min(end, self.nodes) - first]

    def _local_digests(self) -> list[int]:
        ends, sources, sums = self.local_degrees().cumsum(0), read_local(self.sources), [0, 0]
        for first in range(0, len(sources), CHUNK_EDGES):
            part = sources[first : first + CHUNK_EDGES].to(CPU, torch.int64)
            places = torch.arange(first, first + len(part), device=CPU)
            targets = torch.searchsorted(ends, places, right=True).add_(self.offsets.row_range[0])
            for turned, (one, other) in enumerate([(part, targets), (targets, part)]):
                draw_below(2**62, 0, 0, hashes := one.clone())
                draw_below(2**62, 1, 0, hashes.add_(other))
                sums[turned] += int(hashes.sum())
        return sums


@contextmanager
def making_tables(
    job: Job, operation: str, placement: Placement
) -> Iterator[Callable[..., WholeTensor]]:
    """Gives the collective `new_table(rows, dtype, fill=None)`. An error closes what it made."""
    with ExitStack() as undo:

        def new_table(rows: Partition, dtype: torch.dtype, fill: Any = None) -> WholeTensor:
            table = build(job, operation, placement, rows, RowFormat(dtype, ()), fill)
            undo.callback(table.close)
            return table

        yield new_table
        undo.pop_all()


def id_dtype(count: int) -> torch.dtype:
    """For the ids below `count`."""
    return torch.int32 if count <= 2**31 else torch.int64


def check_nodes(name: str, ids: torch.Tensor, nodes: int) -> None:
    if ids.numel() > 0:
        for node in torch.stack(torch.aminmax(ids)).tolist():
            if not 0 <= node < nodes:
                raise InvalidIdError(
                    f"{name} holds id {node}, which is out of range for {nodes} nodes; "
                    "ids count from 0"
                )


class EdgeTables:
    """A `Csc` as the core reads it. It keeps no view, so a closed graph raises and is freed.

    A draw gives each edge's source, and its value in the table `column` where the type has that.
    """

    def __init__(self, csc: Csc, window: int | None = None) -> None:
        tables = {name: csc.stored(name) for name in csc.tables()}
        self.offsets, self._window = tables["offsets"], window or 0
        self._by_column = {
            column: tables | {"edge_ids": tables.get(column, tables["edge_ids"])}
            for column in EDGE_TABLES
        }

    @functools.cached_property
    def nodes_each(self) -> int:
        """How many nodes a rank owns, unless they run out."""
        return self.offsets.partition.even_share

    def whole(self, column: str = "edge_ids") -> Relation:
        views = {name: table.shards.mapped.view for name, table in self._by_column[column].items()}
        return Relation(**views, first_node=0, first_edge=0, window=self._window)

    def own(self, column: str = "edge_ids") -> Relation:
        tables = self._by_column[column]
        views = {name: table.shards.own.view for name, table in tables.items()}
        first_node, first_edge = self.offsets.row_range[0], tables["sources"].row_range[0]
        return Relation(**views, first_node=first_node, first_edge=first_edge, window=self._window)
