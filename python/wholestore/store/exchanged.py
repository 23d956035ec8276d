"""Rows that come from their owners, in a collective call."""

import torch

from wholestore.errors import Explaining, OutOfMemoryError, class_for
from wholestore.exchange.fetch import Served
from wholestore.exchange.route import Route
from wholestore.exchange.ways import Exchange
from wholestore.exchange.write import WriteExchange
from wholestore.memory.row_format import RowFormat, narrower
from wholestore.memory.rows import Rows
from wholestore.store.source import Plan, RowSource, Write


class ExchangedSource:
    """This rank serves from `own`, which is `shard` or a cache of it.

    Rows travel in the narrower dtype, unless `as_stored`, which is how a cache takes them.
    """

    def __init__(
        self,
        name: str,
        exchange: Exchange,
        mapped: Rows,
        shard: Rows,
        own: RowSource,
        as_stored: bool,
    ) -> None:
        self._name, self._exchange, self._as_stored = name, exchange, as_stored
        self._mapped, self._shard, self._own = mapped, shard, own

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: Plan | None) -> None:
        assert plan is not None
        wire = self._shard.row
        if not self._as_stored and narrower(wire.dtype, out.dtype) != wire.dtype:
            wire = RowFormat(out.dtype, wire.shape)
        plan.vote.signature += f"{self._name}, rows as {wire.dtype}; "
        fetch = self._exchange.fetch(Served(self._read_own, self._mapped, wire), ids, out, skips)
        plan.fetches.append(fetch)
        plan.last_steps.append(lambda: fetch.expand(out))

    def write(self, write: Write, plan: Plan | None) -> None:
        assert plan is not None
        plan.vote.signature += self._name
        route, operation = Route(self._exchange.owners, write.ids), plan.vote.operation
        exchange = WriteExchange(plan.vote, route, self._shard.row, write.values, write.adds)

        def write_at_owners() -> None:
            job, parts = route.owners.job, exchange.deliver(operation)
            with job.vote(operation) as vote:  # so that no rank writes unless all can
                prepared = Plan(vote)
                for ids, rows in parts:
                    self._own.write(Write(ids, rows, write.adds), prepared)
            with job.channel.committed(operation), Explaining(operation):
                prepared.start()()

        plan.writes.append(write_at_owners)

    def _read_own(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        try:
            self._own.read(ids, out, 0, None)
        except Exception as error:
            if class_for(error) is not OutOfMemoryError:
                raise
            self._shard.gather(ids, out)  # others wait for these rows, and this needs no memory
