"""Numbering sparse or text ids densely, in rising order, and the map between the two."""

import numpy as np
import torch

from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.errors import InvalidIdError, InvalidTypeError
from wholestore.graph.csc import id_dtype
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.front.arguments import ArrayLike, check_ids
from wholestore.table.front.create import build, copy_rows
from wholestore.table.front.whole_tensor import WholeTensor, table_of

_SAMPLES = 64  # from each rank, to choose the bounds between the ranks' shares of the ids


class Renumbering:
    """Takes one rank's ids in blocks, each of int64 or each of bytes."""

    def __init__(self) -> None:
        self._distinct: list[np.ndarray] = []
        self._places: list[np.ndarray] = []

    def add(self, ids: np.ndarray) -> None:
        distinct, places = np.unique(ids, return_inverse=True)
        self._distinct.append(distinct)
        self._places.append(places.astype(np.int32).reshape(ids.shape))

    def finish(
        self, job: Job, operation: str, placement: Placement
    ) -> tuple[list[np.ndarray], WholeTensor]:
        """Collective. The blocks with nodes in place of ids, and the table of each node's id."""
        with job.vote(operation) as vote:
            own = _sorted_distinct(self._distinct)
            widest = vote.greatest(own.itemsize if own.dtype.kind == "S" else 0)
        (width,) = widest.value
        dtype = np.dtype(f"S{width}" if width else np.int64)

        # A sample sort: each rank numbers the ids of one interval.
        with job.vote(operation):
            own = own.astype(dtype, copy=False)
            picks = _as_rows(own[:: len(own) // _SAMPLES + 1])
        all_to_all = job.connection.on_host().all_to_all
        samples, _ = all_to_all(operation, torch.cat([picks] * job.size), [len(picks)] * job.size)
        with job.vote(operation):
            bounds = np.array_split(np.sort(_from_rows(samples)), job.size)[1:]
            cuts = [own.searchsorted(part[0]) if len(part) else len(own) for part in bounds]
            counts = np.diff([0, *cuts, len(own)]).tolist()
        asked, arrivals = all_to_all(operation, _as_rows(own), counts)
        with job.vote(operation) as vote:
            interval = _sorted_distinct([_from_rows(asked)])
            answers = torch.from_numpy(interval.searchsorted(_from_rows(asked)))
            lengths = vote.share(len(interval))
        owners = Partition.from_counts(lengths.value)
        nodes, _ = all_to_all(operation, answers.add_(owners.starts[job.rank]), arrivals, counts)

        with job.vote(operation):
            numbers, blocks = nodes.to(id_dtype(owners.rows)).numpy(), []
            while self._places:
                distinct = self._distinct.pop(0).astype(dtype, copy=False)
                blocks.append(numbers[own.searchsorted(distinct)][self._places.pop(0)])
        rows = _as_rows(interval)
        row = RowFormat(rows.dtype, tuple(rows.shape[1:]))
        return blocks, build(
            job, operation, placement, owners, row, lambda t: copy_rows(t.local(), rows)
        )


def ids_of_nodes(table: WholeTensor, nodes: ArrayLike) -> np.ndarray:
    ids = _from_rows(table.gather(nodes).cpu())
    return np.char.decode(ids, "utf-8", "surrogateescape") if ids.dtype.kind == "S" else ids


def search(table: WholeTensor, ids: ArrayLike) -> np.ndarray:
    """The node of each original id, or -1. Every rank makes the same number of gathers."""
    with table_of(table, "graph").job.vote_if("find_nodes", table.collective):
        wanted = _as_text(ids) if table.dtype == torch.uint8 else check_ids(ids).cpu().numpy()
        nodes, count = np.zeros(wanted.shape, np.int64), len(table)
    if count == 0:
        return nodes - 1
    while count > 1:
        half = count // 2
        nodes += half * (_from_rows(table.gather(nodes + half).cpu()) <= wanted)
        count -= half
    return np.where(_from_rows(table.gather(nodes).cpu()) == wanted, nodes, -1)


def nodes_of_ids(table: WholeTensor, ids: ArrayLike) -> torch.Tensor:
    nodes = search(table, ids)
    with table_of(table, "graph").job.vote_if("find_nodes", table.collective):
        if (nodes < 0).any():
            given = ids.cpu() if isinstance(ids, torch.Tensor) else ids
            raise InvalidIdError(f"no node has the id {np.asarray(given)[nodes < 0].tolist()[0]!r}")
    return torch.as_tensor(nodes, device=CPU)


def _as_text(ids: ArrayLike) -> np.ndarray:
    array = np.asarray(ids)
    if array.dtype.kind == "S":
        return array
    if array.size and not all(isinstance(name, str) for name in array.flat):
        raise InvalidTypeError(f"this graph's original ids are strings, not {array.dtype}")
    return np.char.encode(array.astype(str), "utf-8", "surrogateescape").astype("S")


def _sorted_distinct(blocks: list[np.ndarray]) -> np.ndarray:
    # np.unique hashes, and is then several times slower than this.
    ids = np.sort(np.concatenate(blocks or [np.empty(0, np.int64)]))
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def _as_rows(ids: np.ndarray) -> torch.Tensor:
    ids = np.ascontiguousarray(ids)
    is_text = ids.dtype.kind == "S"
    return torch.from_numpy(ids.view(np.uint8).reshape(-1, ids.itemsize) if is_text else ids)


def _from_rows(rows: torch.Tensor) -> np.ndarray:
    array = rows.numpy()
    return array.view(f"S{rows.shape[-1]}")[..., 0] if rows.dtype == torch.uint8 else array
