"""Rows that come from their owners, in a collective call."""

import functools

import torch

from wholestore.errors import OutOfMemoryError, class_for
from wholestore.exchange.exchange import Exchange
from wholestore.exchange.fetch import Served
from wholestore.exchange.scatter import Scatter
from wholestore.memory.row_format import RowFormat, is_fused, narrower
from wholestore.memory.rows import NEGATIVE
from wholestore.table.ids.ids import Arrived, Ids, PrepareWrite
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.source import CallPlan, RowSource, Write


class ExchangedSource:
    """This rank serves from `own`, which is its shard or a cache of it.

    Rows travel in the narrower dtype, unless `as_stored`, which is how a cache takes them.
    """

    def __init__(
        self,
        name: str,
        ids: Ids,
        shards: Shards,
        exchange: Exchange,
        own: RowSource,
        as_stored: bool,
    ) -> None:
        self._name, self._ids, self._shards, self._exchange = name, ids, shards, exchange
        self._own, self._as_stored = own, as_stored

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        assert plan is not None
        wire = self._shards.row
        if not self._as_stored and narrower(wire.dtype, out.dtype) != wire.dtype:
            wire = RowFormat(out.dtype, wire.shape)
        plan.vote.signature += f"{self._name}, rows as {wire.dtype}; "
        if (locator := self._ids.locator()) and not is_fused(self._shards.row.dtype, wire.dtype):
            wire = self._shards.row  # since a cast after the vote would allocate
        own_skips, exchange = NEGATIVE if locator else 0, self._exchange
        if self._shards.paged:
            plan.read_errors = [] if plan.read_errors is None else plan.read_errors
            serve = functools.partial(self._serve_or_note, plan.read_errors, own_skips)
        else:
            serve = functools.partial(self._serve, own_skips)
        # The features of a batch's nodes have the same ids, and so take one route.
        like, _ = plan.routed.get(key := (exchange.routing, skips, id(ids)), (None, None))
        served = Served(serve, self._shards.mapped, wire, locator)
        plan.fetches.append(fetch := exchange.fetch(served, ids, out, skips, like))
        plan.routed[key] = fetch, ids
        plan.last_steps.append(lambda: fetch.expand(out))

    def write(self, write: Write, plan: CallPlan | None) -> None:
        assert plan is not None
        vote, shards = plan.vote, self._shards
        vote.signature += self._name
        writer = self._ids.writer(vote, shards)

        def at_owners(arrived: Arrived, prepare: PrepareWrite) -> None:
            if shards.paged:  # what may fail does so while no rank has written
                with shards.job.vote(vote.operation):
                    shards.page_in(torch.cat([ids.view(-1).long() for ids, _ in arrived]))
            writer(arrived, prepare)

        def prepare(arrived: Arrived, prepared: CallPlan) -> None:
            for slots, rows in arrived:
                self._own.write(Write(slots, rows, write.adds), prepared)

        if shards.job.size == 1:
            shards.meter.count_own(write.ids.numel())
            return plan.writes.append(lambda: at_owners([(write.ids, write.values)], prepare))
        route = self._exchange.route(write.ids)
        exchange = Scatter(vote, route, shards.row, write.values, write.adds)
        plan.writes.append(lambda: at_owners(exchange.deliver(vote.operation), prepare))

    def _serve_or_note(
        self, errors: list[Exception], skips: int, slots: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Others wait for these rows, and so hear of a failure only afterwards."""
        try:
            self._own.read(slots, out, skips, None)
        except Exception as error:
            errors.append(error)

    def _serve(self, skips: int, slots: torch.Tensor, out: torch.Tensor) -> None:
        try:
            self._own.read(slots, out, skips, None)
        except Exception as error:
            if class_for(error) is not OutOfMemoryError:
                raise
            # Others wait for these rows, and this needs no memory.
            self._shards.own.gather(slots, out, skips)
