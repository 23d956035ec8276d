"""Counting the rows that a rank's calls move."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from wholestore.bindings.constants import TALLY_COUNTERS
from wholestore.bindings.optimizer import count_before
from wholestore.comm.job import Job
from wholestore.exchange.owners import Owners, int64_tensor
from wholestore.exchange.route import Route

_ID_BYTES = 8
_PAST_ALL_ROWS = 2**63 - 1
_MOST_HELD_IDS, _MOST_HELD_ROUTES = 2**20, 256
_LOCAL, _SAME_HOST, _REMOTE = range(3)


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """What one rank has read and written of a table, by where the other end lay.

    An exchange counts each distinct id once, and its bytes as they travelled, with the id's 8.

    Attributes:
        local_rows, local_bytes: Of this rank's own share.
        same_host_rows, same_host_bytes: Of the other ranks of its host.
        remote_rows, remote_bytes: Of the ranks of other hosts.
        cache_hits, cache_misses: Rows that this rank's cache had, and lacked.
    """

    local_rows: int
    local_bytes: int
    same_host_rows: int
    same_host_bytes: int
    remote_rows: int
    remote_bytes: int
    cache_hits: int
    cache_misses: int


class Meter:
    """Exchanges report here. Direct calls count in `counters`, so that a GPU need not wait."""

    def __init__(self, job: Job, row_bytes: int, counters: torch.Tensor) -> None:
        self._rank, self._neighbours = job.rank, job.hosts.neighbours
        self._row_bytes, self._counters = row_bytes, counters
        self._rows, self._bytes = [0, 0, 0], [0, 0, 0]
        self.pending: list[Callable[[], None]] = []  # each adds counts that it has held back

    def count(self, route: Route, row_bytes: int, to_relays: bool) -> None:
        if to_relays:
            return self._count(_SAME_HOST, route.remote, row_bytes + _ID_BYTES)
        by_owner = route.sent.copy()
        by_owner[self._rank] += route.distinct - route.remote
        self.count_by_owner(by_owner, 0, row_bytes)

    def count_own(self, rows: int) -> None:
        self._count(_LOCAL, rows, self._row_bytes)

    def count_by_owner(self, rows: list[int], to_relays: int, row_bytes: int) -> None:
        own, near = rows[self._rank], sum(map(rows.__getitem__, self._neighbours))
        self._count(_LOCAL, own, self._row_bytes)
        self._count(_SAME_HOST, near - own + to_relays, row_bytes + _ID_BYTES)
        self._count(_REMOTE, sum(rows) - near, row_bytes + _ID_BYTES)

    def count_direct(self, rows: list[int], row_bytes: int) -> None:
        """By owner, on this host."""
        self._count(_LOCAL, rows[self._rank], row_bytes)
        self._count(_SAME_HOST, sum(rows) - rows[self._rank], row_bytes)

    def count_ids(self, ids: list[int], id_bytes: int) -> None:
        """By owner, those that have travelled in bags."""
        near = sum(map(ids.__getitem__, self._neighbours))
        self._bytes[_SAME_HOST] += (near - ids[self._rank]) * id_bytes
        self._bytes[_REMOTE] += (sum(ids) - near) * id_bytes

    def read(self, reset: bool) -> TableStats:
        for flush in self.pending:
            flush()
        own, others, hits, misses = self._counters[:, :TALLY_COUNTERS].sum(0).tolist()
        stats = TableStats(
            local_rows=self._rows[_LOCAL] + own,
            local_bytes=self._bytes[_LOCAL] + own * self._row_bytes,
            same_host_rows=self._rows[_SAME_HOST] + others,
            same_host_bytes=self._bytes[_SAME_HOST] + others * self._row_bytes,
            remote_rows=self._rows[_REMOTE],
            remote_bytes=self._bytes[_REMOTE],
            cache_hits=hits,
            cache_misses=misses,
        )
        if reset:
            self._counters.zero_()
            self._rows, self._bytes = [0, 0, 0], [0, 0, 0]
        return stats

    def _count(self, place: int, rows: int, row_bytes: int) -> None:
        self._rows[place] += rows
        self._bytes[place] += rows * row_bytes


class _HeldRoute:
    def __init__(self, shard_rows: torch.Tensor, owners: Owners, sent: list[int], own: int) -> None:
        self.shard_rows, self.sent, self.own = shard_rows, sent, own
        self.runtime, self.rank = owners.runtime, owners.job.rank
        self.starts = owners.partition.starts


class StackMeter:
    """Counts by piece of a stack, on the device until a table's stats are read.

    `pieces` says where each begins, by rank and then by table.
    """

    def __init__(self, pieces: torch.Tensor, meters: Sequence[Meter]) -> None:
        self._pieces, self._meters = pieces, meters
        # By what was counted and its bytes. An entry is the number before a piece.
        self._before: dict[tuple[str, int], torch.Tensor] = {}
        with torch.inference_mode(False):  # since a step adds to it in place, as a CUDA graph needs
            self._before["own", 0] = torch.zeros_like(pieces)
        # Routes are counted many at a time, since each count takes several launches.
        self._held: dict[tuple[str, int], list[_HeldRoute]] = {}
        self._held_ids = 0
        for meter in meters:
            meter.pending.append(self.flush)

    def count(self, route: Route, row_bytes: int, to_relays: bool) -> None:
        if route.owners.job.size == 1:
            self.count_alone(route.owners.job, route.shard_rows, route.shard_rows.numel())
        elif len(self._meters) == 1:
            self._meters[0].count(route, row_bytes, to_relays)
        else:
            held = self._held.setdefault(("relays" if to_relays else "owners", row_bytes), [])
            own = 0 if to_relays else route.distinct - route.remote
            held.append(_HeldRoute(route.shard_rows, route.owners, route.sent, own))
            self._held_ids += route.ids.numel() + 2 * self._pieces.numel()
            if self._held_ids > _MOST_HELD_IDS or len(held) == _MOST_HELD_ROUTES:
                with suppress(torch.OutOfMemoryError, MemoryError):  # others may be waiting
                    self._count_held()

    def count_alone(self, job: Job, shard_rows: torch.Tensor, size: int) -> None:
        """The first `size` are those of a lone rank's route, whose counts are never read."""
        if job.peers[0].gpu is None:
            count_before(shard_rows, size, self._pieces, self._before["own", 0])
        else:
            ids = torch.where((rows := shard_rows[:size]) < 0, _PAST_ALL_ROWS, rows)
            self._before["own", 0] += torch.searchsorted(ids, self._pieces)

    def count_direct(self, ids: torch.Tensor, row_bytes: int) -> None:
        """Negative ids are left out."""
        ones = ids.new_ones(1).expand(len(ids))
        self._add("direct", row_bytes, self._spread(self._pieces_of(ids), ones))

    def count_bags(
        self, first_ids: torch.Tensor, sizes: torch.Tensor, row_bytes: int, id_bytes: int
    ) -> None:
        pieces = self._pieces_of(first_ids)
        self._add("owners", row_bytes, self._spread(pieces, sizes.new_ones(1).expand(len(sizes))))
        self._add("ids", id_bytes, self._spread(pieces, sizes))

    def flush(self) -> None:
        self._count_held()
        for (kind, size), before in self._before.items():
            by_table = before.diff().view(-1, len(self._meters)).T.tolist()
            with torch.inference_mode(before.is_inference()):
                before.zero_()
            for meter, rows in zip(self._meters, by_table, strict=True):
                if kind == "relays":
                    meter.count_by_owner([0] * len(rows), sum(rows), size)
                elif kind == "direct":
                    meter.count_direct(rows, size)
                elif kind == "ids":
                    meter.count_ids(rows, size)
                else:
                    meter.count_by_owner(rows, 0, size)

    def retire(self) -> None:
        """Once nothing counts here any more."""
        self.flush()
        for meter in self._meters:
            meter.pending.remove(self.flush)

    def _count_held(self) -> None:
        """A route's ids ascend among the other ranks', and among its own. So all can be made to."""
        for key, held in list(self._held.items()):
            runtime, rank = held[0].runtime, held[0].rank
            span, firsts, counts = held[0].starts[-1] + 1, [], []
            for number, route in enumerate(held):
                firsts += [2 * number * span + start for start in route.starts[:-1]]
                firsts.append((2 * number + 1) * span + route.starts[rank])
                counts += [*route.sent, route.own]
            ids = torch.cat([route.shard_rows[: sum(route.sent) + route.own] for route in held])
            shifts, repeats = runtime.upload(int64_tensor([firsts, counts]))
            ids += shifts.repeat_interleave(repeats, output_size=len(ids))
            runs = torch.arange(2 * len(held), device=ids.device)[:, None] * span
            self._add(*key, torch.searchsorted(ids, runs + self._pieces).sum(0))
            del self._held[key]
        self._held_ids = 0

    def _pieces_of(self, ids: torch.Tensor) -> torch.Tensor:
        """Numbered from 1."""
        return torch.bucketize(ids, self._pieces, right=True)

    def _spread(self, pieces: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(self._pieces).index_add_(0, pieces, amounts).cumsum_(0)

    def _add(self, kind: str, size: int, before: torch.Tensor) -> None:
        # Never in place, since the first count may have been made under `inference_mode`.
        self._before[kind, size] = self._before.get((kind, size), 0) + before
