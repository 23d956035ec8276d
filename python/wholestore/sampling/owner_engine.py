"""The engine for a collective graph, on which each node's owner draws its edges."""

import array
import itertools
from collections.abc import Sequence
from types import TracebackType
from typing import Self

import torch

from wholestore.bindings import sampling as native
from wholestore.comm.transfer_chain import Parcel, TransferChain
from wholestore.graph.csc import Csc
from wholestore.sampling.engine import Engine, choosing, columns_of, most_edges
from wholestore.sampling.engine_types import Ask, Induced, SampleCall, Sets
from wholestore.sampling.native_steps import MOST_UNCOUNTED, edges_within, pick_in, ranges_of


class OwnerEngine(Engine):
    """A hop is two transfers, whatever the number of edge types: requests, and then answers."""

    _may_be_short = False

    def __enter__(self) -> Self:
        self._job, self._signature = self._tables[0].offsets.job, self._tables[0].offsets.name
        self._uploaded: dict[str, tuple[torch.Tensor, list[native.Relation]]] = {}
        self._chain = TransferChain(self._job, "sample", self._buffers.inbox_rooms).__enter__()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and self._may_be_short:
            self.came_short = self._chain.finish(bool(self._short)) > 0
        else:
            self._chain.__exit__(kind, error, traceback)

    def induce(self, edge_type: int, members: Sets, centres: Sets, set_count: int) -> Induced:
        """Every owner gets the members, and its own centres. Only edges within a set come back."""
        csc, job = self.topology.edges[edge_type].csc, self._job
        owners = centres.ids // self._tables[edge_type].nodes_each
        centre_rows = self._tagged(centres)[owners.argsort(stable=True)]
        ((theirs, sending), (asked, asking)), _ = self._chain.transfer(
            f"induce in {self._signature}, type {edge_type}",
            Parcel(self._tagged(members).repeat(job.size, 1), [len(members.ids)] * job.size),
            Parcel(centre_rows, torch.bincount(owners, minlength=job.size).tolist()),
        )
        found, items = self._induce_here(csc, theirs[: sum(sending)], asked[: sum(asking)])
        counts = torch.searchsorted(items, self._bounds(asking)).diff().tolist()
        ((rows, arrivals),), _ = self._chain.transfer("induced", Parcel(found, counts))
        rows = rows[: sum(arrivals)]
        return Induced(*rows[rows[:, 1].argsort(stable=True)].T.contiguous())

    def anyone(self, wants: bool) -> bool:
        return self._chain.transfer("anyone", number=wants)[1] > 0

    def _rereads_now(self) -> bool:
        self._may_be_short = not self._thorough
        return self._thorough and self.anyone(bool(self._short))

    def _frontiers(
        self, asks: Sequence[Ask], call: SampleCall
    ) -> list[tuple[native.Frontier, int]]:
        runtime, transfer = self.runtime, self._chain.transfer
        requests, sent, slots = self._address(asks, call)
        most = max([most_edges(1, ask.fanout) for ask in asks], default=0)
        with_times = any(replaced.timed for replaced in call.replaced.values())
        columns = columns_of(call, with_times)
        signature = f"{self._signature}, {columns}, window={call.plan.window}"
        ((asked, asking),), most = transfer(signature, Parcel(requests, sent), number=most)

        def requested(column: str) -> native.Frontier:
            return native.Frontier().of_requests(asked, sum(asking), self._relations(column))

        offsets, picks, _ = self._draw(requested, most, columns, bare=True)
        firsts = list(itertools.accumulate(asking, initial=0))
        answering = _differences(runtime.read_at(offsets, firsts))
        bounds, inbox = [most_edges(ask.size, ask.fanout) for ask in asks], None
        if sum(bounds) <= MOST_UNCOUNTED:
            inbox = runtime.empty((sum(bounds), 1 + len(columns)), torch.int64)
        ranges = runtime.empty((sum(sent) + 1,), torch.int64).zero_()
        (_, (rows, arrivals)), _ = transfer(
            "answers", Parcel(offsets.diff(), asking, ranges[1:]), Parcel(picks, answering, inbox)
        )

        # The answers are a small graph, with a node for each request. All its edges are taken.
        ranges.cumsum_(0)
        answers = native.Relation.of_answers(
            rows[: sum(arrivals), :-1].contiguous() if with_times else rows
        )
        found, first_slot = [], 0
        for ask, bound in zip(asks, bounds, strict=True):
            if ask.kept is None or ask.positions is None:
                frontier = ask.frontier(answers).within(ranges, slots, first_slot)
                found.append((frontier, min(bound, sum(arrivals))))
            else:
                own = slots[first_slot : first_slot + ask.size]
                _, places, items = pick_in(runtime, own, ranges_of(ranges, own))
                found.append(self._replacing(ask, call, rows[places], ask.positions[items]))
            first_slot += ask.size
        return found

    def _address(
        self, asks: Sequence[Ask], call: SampleCall
    ) -> tuple[torch.Tensor, list[int], torch.Tensor]:
        """The requests by owner, their counts, and which is that of each ask's nodes."""
        parts, count, empty = [], 0, self.runtime.empty
        for ask in asks:
            frontier = choosing(ask.frontier(None), ask.edge_type, ask.fanout, call)
            parts.append((frontier, self._tables[ask.edge_type].nodes_each))
            count += len(frontier)
        requests = empty((count, native.REQUEST_WORDS), torch.int64)
        slots, starts = empty((count,), torch.int64), empty((self._job.size + 1,), torch.int64)
        native.address_requests(self.runtime.backend, parts, requests, slots, starts)
        return requests, _differences(starts.tolist()), slots

    def _induce_here(
        self, csc: Csc, members: torch.Tensor, centres: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For rows from `_tagged`: a row for each edge as in `Induced`, and its centre's row."""
        names = "offsets", "sources", "edge_ids"
        offsets, edge_sources, edge_ids = (csc.stored(name).shards.own for name in names)
        distinct, sets = torch.cat([members[:, 0], centres[:, 0]]).unique(return_inverse=True)
        first_node, end_node = csc.offsets.row_range
        first_edge, end_edge = csc.sources.row_range
        rows, last = centres[:, 1] - first_node, max(end_node - first_node - 1, 0)
        ranges = offsets.take(torch.stack([rows, (rows + 1).clamp_(max=last)], 1))
        ranges[:, 1].masked_fill_(rows == last, end_edge)  # that offset is the next rank's
        places, sources, targets = edges_within(
            self.runtime,
            Sets(members[:, 1].contiguous(), sets[: len(members)]),
            sets[len(members) :],
            len(distinct),
            ranges.sub_(first_edge),
            edge_sources.view,
        )
        ids = edge_ids.take(places, torch.int64)
        return torch.stack([members[sources, 2], centres[targets, 2], ids], 1), targets

    def _tagged(self, nodes: Sets) -> torch.Tensor:
        """A row for each node: a number for its set that no other rank uses, its id and place."""
        places = torch.arange(len(nodes.ids), device=nodes.ids.device)
        return torch.stack([nodes.sets + (self._job.rank << 32), nodes.ids, places], 1)

    def _bounds(self, counts: list[int]) -> torch.Tensor:
        bounds = array.array("q", itertools.accumulate(counts, initial=0))
        return self.runtime.upload(torch.frombuffer(bounds, dtype=torch.int64))

    def _relations(self, column: str) -> torch.Tensor:
        if column not in self._uploaded:
            shards = [tables.own(column) for tables in self._tables]  # they keep the memory
            raw = torch.frombuffer(bytearray().join(map(bytes, shards)), dtype=torch.int64)
            self._uploaded[column] = self.runtime.upload(raw), shards
        return self._uploaded[column][0]


def _differences(bounds: list[int]) -> list[int]:
    return list(map(int.__sub__, bounds[1:], bounds))
