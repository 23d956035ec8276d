"""Bringing the gradients of any number of tables to their owners, and updating the rows there."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from wholestore.bindings.optimizer import PreparedUpdate, apply_updates
from wholestore.comm.vote import Vote
from wholestore.embedding.rule import UpdateRule
from wholestore.errors import Explaining
from wholestore.exchange.keys import KeyExchange, KeyStack
from wholestore.exchange.push import (
    BagRows,
    GradientRows,
    Gradients,
    deliver_pushes,
    prepare_pushes,
    scaled,
    with_rows,
)
from wholestore.exchange.route import read_counts
from wholestore.exchange.stack import Stack
from wholestore.store.call_gradient import CallGradient
from wholestore.store.table import Table

# A lookup's ids, flat and on the device, their gradient, and a factor that it still lacks.
RowGradient = tuple[torch.Tensor, GradientRows, float]


class _Stacked(NamedTuple):
    stack: Stack | KeyStack
    places: list[int]  # of its tables
    width: int
    scale: float  # of the sum over the ranks


class Reduction:
    """Made inside a vote, for tables of one job. `deliver` follows, and then `update` or `sums`.

    Hold the job's section throughout. Every rank's earlier reads of the tables are
    complete once the first vote is.
    """

    def __init__(
        self,
        vote: Vote,
        tables: Sequence[Table],
        gradients: Sequence[Sequence[RowGradient]],
        averaged: Sequence[bool],
    ) -> None:
        self._operation, self._tables = vote.operation, tables
        self._shards = [(table.shards, table.caching) for table in tables]
        layout = tuple(zip([table.number for table in tables], averaged, strict=True))
        vote.signature += f"tables, and whether their gradients are averaged: {layout}"
        known = _stacks.setdefault(tables[0], {})
        self._stacks = known[layout] = known.get(layout) or _stack(tables, averaged)
        tables[0].runtime.before_write()
        self._pushes = [s.stack.exchange.push(_join(s, gradients)) for s in self._stacks]
        prepare_pushes(vote, self._pushes)
        self._used = vote.greatest(*map(len, gradients))

    @property
    def used(self) -> list[bool]:
        """Whether each table has a gradient on any rank."""
        return list(map(bool, self._used.value))

    def deliver(self) -> None:
        self._pushes = deliver_pushes(self._operation, self._pushes)

    def sums(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """By each table's place, this rank's ids that were touched and a row for each."""
        pairs = zip(self._pushes, self._stacks, strict=True)
        arrived = [push.arrived(stacked.scale) for push, stacked in pairs]
        read_counts([grouped.route for grouped in arrived])
        found = {}
        for grouped, stacked in zip(arrived, self._stacks, strict=True):
            rows, sums = grouped.route.shard_rows[: grouped.route.distinct], grouped.sums()
            for place, first in zip(stacked.places, stacked.stack.first_rows, strict=True):
                listing = self._tables[place].ids.listing()
                its = ((rows >= first) & (rows < first + listing.size)).nonzero().view(-1)
                found[place] = listing.ids_at(rows[its] - first), sums[its]
        return found

    def update(
        self, steps: Sequence[int], rules: Sequence[UpdateRule], once_certain: Callable[[], None]
    ) -> None:
        """Collective. Gives each touched row one update, or if any rank fails, none on any rank.

        All ranks then see the new rows. `once_certain` is called when nothing can fail any more.
        """
        job, operation = self._tables[0].job, self._operation
        with ExitStack() as caches:
            if job.size == 1:  # which has nobody to wait for in between
                with job.publishing(operation):
                    updates = self._prepare(steps, rules, caches)
                    once_certain()
                    apply_updates(job.runtime.backend, updates)
                return
            with job.vote(operation):
                updates = self._prepare(steps, rules, caches)
            with job.channel.committed(operation), Explaining(operation):
                once_certain()
                apply_updates(job.runtime.backend, updates)
        # Other ranks reach the rows of an exchanged table only in a later collective call.
        job.publish(operation, waits=any(not table.exchanges for table in self._tables))

    def _prepare(
        self, steps: Sequence[int], rules: Sequence[UpdateRule], caches: ExitStack
    ) -> list[PreparedUpdate]:
        prepared = []
        for push, stacked in zip(self._pushes, self._stacks, strict=True):
            grouped = push.arrived(stacked.scale)
            shard_rows, updates = grouped.route.shard_rows, []
            for place, first in zip(stacked.places, stacked.stack.first_rows, strict=True):
                (shards, (_, at_owner, cache)), cached = self._shards[place], None
                # No other rank writes these rows, so the barrier does not expire them.
                if cache is not None and (at_owner or shards.job.size == 1):
                    slots = caches.enter_context(cache.writing(shard_rows - first))
                    cached = cache.rows.view, slots
                shard, first_id = shards.own.view, shards.first
                updates.append((shard, first, first_id, steps[place], rules[place], cached))
            prepared.append(grouped.groups.prepare_update(shard_rows, updates))
        return prepared


def by_table(tables: Sequence[Table], calls: Sequence[CallGradient]) -> list[list[RowGradient]]:
    found: dict[Table, list[RowGradient]] = {table: [] for table in tables}
    for call in calls:
        for place, table in enumerate(call.trace.tables):
            if table in found and (part := call.part(place)) is not None:
                trace, rows = part.trace, part.rows
                if trace.cell_of is not None:
                    rows = BagRows(rows, trace.cell_of, trace.factors, trace.winners)  # type: ignore[assignment]
                found[table].append((trace.ids, rows, part.factor))
    return list(found.values())


def sums_at_owners(
    operation: str, tables: Sequence[Table], calls: Sequence[CallGradient], averaged: Sequence[bool]
) -> list[tuple[torch.Tensor, torch.Tensor] | None]:
    """Collective. For each table that has a call on any rank, this rank's ids and their sums."""
    job = tables[0].job
    with job.section(operation):
        with job.vote(operation) as vote:
            reduction = Reduction(vote, tables, by_table(tables, calls), averaged)
        reduction.deliver()
        with job.vote(operation):
            sums = reduction.sums()
    return [sums[place] if used else None for place, used in enumerate(reduction.used)]


# By the first table, since a stack costs uploads and remembers how much arrived.
_stacks: weakref.WeakKeyDictionary[Table, dict[object, list[_Stacked]]]
_stacks = weakref.WeakKeyDictionary()


def _stack(tables: Sequence[Table], averaged: Sequence[bool]) -> list[_Stacked]:
    alike: dict[tuple[int, bool, object], list[int]] = {}
    # A GPU updates neighbours of one dtype in one launch.
    for place in sorted(range(len(tables)), key=lambda place: str(tables[place].row.dtype)):
        exchange = tables[place].exchange
        way: object = exchange if tables[place].keyed else type(exchange)
        kind = math.prod(tables[place].row.shape), averaged[place], way
        alike.setdefault(kind, []).append(place)
    stacks = []
    for (width, average, way), places in alike.items():
        members = [tables[place] for place in places]
        stack: Stack | KeyStack
        if isinstance(way, KeyExchange):
            stack = KeyStack(way)
        else:
            stack = Stack([t.exchange for t in members], [t.shards.meter for t in members], width)
        stacks.append(_Stacked(stack, places, width, 1 / tables[0].job.size if average else 1))
    return stacks


def _join(stacked: _Stacked, gradients: Sequence[Sequence[RowGradient]]) -> Gradients:
    """The rows are not copied, unless their dtype or their factors call for it."""
    upload = functools.partial(stacked.stack.exchange.owners.runtime.upload, dtype=torch.float32)
    ids, rows, factors = [], [], []
    for member, place in enumerate(stacked.places):
        for its_ids, its_rows, factor in gradients[place]:
            ids.append((member, its_ids))
            rows.append(with_rows(its_rows, upload))
            factors.append(factor)
    if len(set(factors)) > 1:
        rows, factors = list(map(scaled, rows, factors)), []
    return Gradients(stacked.stack.join(ids), rows, stacked.width, factors[0] if factors else 1)
