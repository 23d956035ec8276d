"""Bringing the gradients of any number of tables to their owners, and updating the rows there."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import torch

from wholestore.bindings.optimizer import GradientGroups, PreparedUpdate, StepTables, apply_updates
from wholestore.bindings.rows import TableView
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.errors import Explaining, InvalidValueError
from wholestore.exchange.bag_push import BagPush
from wholestore.exchange.push import (
    BagRows,
    GradientRows,
    Gradients,
    Push,
    deliver_pushes,
    prepare_pushes,
    scaled,
)
from wholestore.exchange.route import read_counts
from wholestore.nn.weights.merged_calls import FEW_LOOKUPS, joined
from wholestore.table.call_gradient import CallGradient, refuse_captured_tools
from wholestore.table.stack import Stack, stacking
from wholestore.table.table import Table

_LAYOUT = attrgetter("number", "caching.rows", "caching.at_owner", "exchange.owners.takes_bags")


class _Stacked(NamedTuple):
    stack: Stack
    places: list[int]  # of its tables
    members: dict[Table, int]  # their places in it
    width: int  # the greatest
    scale: float  # of the sum over the ranks
    by_bags: bool  # whether their owners pool them, and get one gradient for each bag


class Stacks:
    """Tables of one job, prepared for their steps. It follows a table that is resized or cached."""

    all: list[_Stacked]
    _index_of: dict[Table, int]
    _last: tuple[object, list[int], list[int]]

    def __init__(
        self, tables: Sequence[Table], averaged: Sequence[bool], for_sums: bool = False
    ) -> None:
        """A lone rank sends no rows, so it stacks all widths as one, unless it wants the sums."""
        self.tables, self.job, self._averaged = list(tables), tables[0].job, list(averaged)
        self._by_width = for_sums or self.job.size > 1
        self._for_sums = for_sums
        self._layout: Sequence[object] = []
        self.is_stale = True  # whoever keeps it sets this when a table changes its parts
        self.refresh()

    def refresh(self) -> None:
        """It raises for a table that is closed."""
        # Among several ranks a lookup may also have changed how the gradients travel.
        if self.is_stale or self.job.size > 1:
            if (layout := list(map(_LAYOUT, self.tables))) != self._layout:
                self._prepare()
            self._layout, self.is_stale = layout, False

    def divide(self, calls: list[CallGradient]) -> tuple[list[int], list[list[CallGradient]]]:
        """Whether the calls train each table, and those of them that each stack has a part in."""
        calls = list(joined(calls)) if len(calls) > FEW_LOOKUPS else calls
        known, used, sizes = self._last
        key = (calls[0].trace.tables, calls[0].trace.trained) if len(calls) == 1 else ()
        if key == known:  # as in most steps
            return used, [calls[:size] for size in sizes]
        trained: set[Table] = set()
        by_stack: list[list[CallGradient]] = [[] for _ in self.all]
        for call in calls:
            trained.update(tables := list(compress(call.trace.tables, call.trace.trained)))
            for index in set(map(self._index_of.get, tables)):
                if index is not None:
                    by_stack[index].append(call)
        used = list(map(int, map(trained.__contains__, self.tables)))
        if key and all(map(self._index_of.__contains__, key[0])):  # or it would keep others alive
            self._last = key, used, list(map(len, by_stack))
        return used, by_stack

    def _prepare(self) -> None:
        self._last = None, [], []
        tables, job = self.tables, self.job
        if job.runtime.capturing():
            raise InvalidValueError("take one step before capturing one, to prepare the tables")
        self.all = self._stack()
        self._index_of = {table: n for n, each in enumerate(self.all) for table in each.members}
        numbers = list(zip([table.number for table in tables], self._averaged, strict=True))
        self.signature = f"tables, and whether their gradients are averaged: {numbers}"
        self.keyed = [table for table in tables if table.keyed]
        self.paged = {place for place, table in enumerate(tables) if table.shards.paged}
        self.mapped = any(not table.exchanges for table in tables)
        self.on_host = any(table.placement.location == "cpu" for table in tables)
        # No other rank writes these rows, so the barrier does not expire them.
        self.cached = {
            place
            for place, (_, at_owner, cache) in enumerate(table.caching for table in tables)
            if cache is not None and (at_owner or job.size == 1)
        }
        # Otherwise an owner needs memory that it cannot know before the first vote.
        self.reserves = (
            not self._for_sums
            and all(each.stack.reserves and not each.by_bags for each in self.all)
            and not any(table.caching.at_owner and table.caching.rows > 0 for table in tables)
        )

    def _stack(self) -> list[_Stacked]:
        tables, alone = self.tables, self.job.size == 1
        widths = [math.prod(table.row.shape) for table in tables]
        alike: dict[tuple[int, bool, object], list[int]] = {}
        # A GPU updates neighbours of one width and dtype in one launch.
        for place in sorted(
            range(len(tables)),
            key=lambda n: (widths[n], str(tables[n].row.dtype), tables[n].number),
        ):
            table, width = tables[place], widths[place]
            way = BagPush if table.exchange.owners.takes_bags else stacking(table)
            kind = width if self._by_width else min(width, 1), alone or self._averaged[place], way
            alike.setdefault(kind, []).append(place)
        stacks = []
        for (_, average, way), places in alike.items():
            members = [tables[place] for place in places]
            stack = Stack.of(members)
            numbered, scale = dict(zip(members, itertools.count())), 1 / self.job.size
            width, scale = widths[places[-1]], scale if average else 1
            stacks.append(_Stacked(stack, places, numbered, width, scale, way is BagPush))
        return stacks


class Reduction:
    """Made inside a vote. `deliver` follows, and then `update` or `sums`.

    Hold the job's section throughout. Every rank's earlier reads of the tables are
    complete once the first vote is. The stacks are fresh, and the calls' other tables are left out.
    """

    def __init__(self, vote: Vote, stacks: Stacks, calls: Sequence[CallGradient]) -> None:
        self._operation, self._stacks = vote.operation, stacks
        vote.signature += stacks.signature
        stacks.job.runtime.before_write()
        self._used_here, by_stack = stacks.divide(list(calls))
        self._pushes = list(map(self._push, stacks.all, by_stack))
        prepare_pushes(vote, self._pushes)
        self._used = vote.greatest(*self._used_here) if stacks.job.size > 1 else None

    @property
    def used(self) -> list[int]:
        """Whether each table has a gradient on any rank."""
        return self._used_here if self._used is None else self._used.value

    def _push(self, stacked: _Stacked, calls: list[CallGradient]) -> Push:
        stack, traces = stacked.stack, [call.trace for call in calls]
        rows, factor = _rows_of(self._stacks.job.runtime, calls)
        if not stacked.by_bags:
            reserves = len(stacked.places) if self._stacks.reserves else 0
            return stack.push(traces, rows, stacked.width, factor, reserves)
        known, owners = traces[0].routes if len(traces) == 1 else {}, stack.bag_owners
        if (bags := known.get(owners)) is not None:
            ids = bags.bags.ids
        else:
            ids = known[stack].ids if stack in known else stack.join(traces)
        return BagPush(owners, Gradients(ids, rows, stacked.width, factor), bags)

    def deliver(self) -> None:
        self._pushes = deliver_pushes(self._operation, self._pushes)

    def sums(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each table the touched slots of this rank's shard, from 0 on, and a row for each."""
        pairs = list(zip(self._pushes, self._stacks.all, strict=True))
        arrived = [push.arrived(stacked.scale) for push, stacked in pairs]
        read_counts([grouped.route for grouped in arrived])
        by_place = {}
        for grouped, (_, stacked) in zip(arrived, pairs, strict=True):
            slots, firsts = (
                grouped.route.shard_rows[: grouped.route.distinct],
                stacked.stack.first_rows,
            )
            cuts = (
                torch.searchsorted(slots, slots.new_tensor(firsts[1:])).tolist()
                if firsts[1:]
                else []
            )
            parts = slots.tensor_split(cuts), grouped.sums().tensor_split(cuts)
            for place, first, its_slots, sums in zip(stacked.places, firsts, *parts, strict=True):
                by_place[place] = its_slots - first, sums
        return [by_place[place] for place in range(len(by_place))]

    def update(self, tables: StepTables, once_certain: Callable[[], None]) -> None:
        """Collective. Gives each touched row one update, or if any rank fails, none on any rank.

        All ranks then see the new rows. `once_certain` is called when nothing can fail any more.
        """
        stacks, operation = self._stacks, self._operation
        job = stacks.job

        def prepare(held: ExitStack) -> list[PreparedUpdate]:
            updates = []
            for push, stacked in zip(self._pushes, stacks.all, strict=True):
                grouped = push.arrived(stacked.scale)
                found = grouped.groups, grouped.route.shard_rows
                updates.append(_prepare(stacks, stacked, *found, tables, self.used, held))
            return updates

        def write(updates: list[PreparedUpdate]) -> None:
            once_certain()
            tables.count_step(self.used)
            apply_updates(job.runtime.backend, updates)

        with ExitStack() as held:
            if stacks.reserves:
                with job.channel.committed(operation), Explaining(operation):
                    write(prepare(held))
            else:
                with job.vote(operation):
                    updates = prepare(held)
                with job.channel.committed(operation), Explaining(operation):
                    write(updates)
        # Other ranks reach the rows of an exchanged table only in a later collective call.
        job.publish(operation, waits=stacks.mapped)


def update_alone(
    stacks: Stacks, calls: list[CallGradient], tables: StepTables, once_certain: Callable[[], None]
) -> None:
    """A `Reduction` and its `update` for a lone rank, which neither votes nor reads a count."""
    job, runtime = stacks.job, stacks.job.runtime
    runtime.before_write()
    (used, by_stack), updates = stacks.divide(calls), []

    def empty(shape: Sequence[int]) -> torch.Tensor:
        return runtime.empty(shape, torch.int64)

    with ExitStack() as held:
        for stacked, its_calls in zip(stacks.all, by_stack, strict=True):
            stack, (rows, factor) = stacked.stack, _rows_of(runtime, its_calls)
            ids, owners = stack.join([call.trace for call in its_calls]), stack.exchange.owners
            groups = GradientGroups.of_lone_rank(
                runtime.backend, owners.view, owners.own[1], ids, rows, stacked.width, factor, empty
            )
            slots, count = groups.memory, ids.numel()
            if stacks.cached or stacks.paged:  # since a view costs microseconds
                slots = slots[:count]
            stack.meter.count_alone(job, slots, count)
            updates.append(_prepare(stacks, stacked, groups, slots, tables, used, held))
        once_certain()
        tables.count_step(used)
        apply_updates(runtime.backend, updates)


def _rows_of(runtime: Runtime, calls: list[CallGradient]) -> tuple[list[GradientRows], float]:
    """And the factor that they lack. They are copied only if their dtype or factors call for it."""
    rows: list[GradientRows] = []
    alike = len(calls) < 2 or len({call.factor for call in calls}) == 1
    for call in calls:
        trace, numbers = call.trace, runtime.upload(call.rows, torch.float32)
        factors = None if trace.factors is None else runtime.upload(trace.factors, torch.float32)
        part = BagRows(numbers, trace.unit, trace.cell_of, factors, trace.winners)
        rows.append(part if alike else scaled(part, call.factor))
    return rows, calls[0].factor if calls and alike else 1


def _prepare(
    stacks: Stacks,
    stacked: _Stacked,
    groups: GradientGroups,
    shard_rows: torch.Tensor,
    tables: StepTables,
    used: list[int],
    held: ExitStack,
) -> PreparedUpdate:
    places, caches = (
        stacked.places,
        _cached(stacks, stacked, shard_rows, held) if stacks.cached else {},
    )
    if places[0] in stacks.paged:
        shard_rows = held.enter_context(stacks.tables[places[0]].shards.resident(shard_rows))
    return tables.prepare(groups, shard_rows, places, stacked.stack.first_rows, used, caches)


def _cached(
    stacks: Stacks, stacked: _Stacked, shard_rows: torch.Tensor, held: ExitStack
) -> dict[int, tuple[TableView, torch.Tensor]]:
    cached = {}
    for place, first in zip(stacked.places, stacked.stack.first_rows, strict=True):
        cache = stacks.tables[place].caching.cache
        if cache is None or place not in stacks.cached:
            continue
        if cache.bypassed:
            cache.expire()
        elif place in stacks.paged:  # which a CPU caches too, whose update fills no cache
            held.callback(cache.expire)
        else:
            cached[place] = cache.rows.view, held.enter_context(cache.writing(shard_rows - first))
    return cached


def sums_at_owners(
    operation: str, tables: Sequence[Table], calls: Sequence[CallGradient], averaged: Sequence[bool]
) -> list[tuple[torch.Tensor, torch.Tensor] | None]:
    """Collective, for tables of one job. For each, this rank's ids that have any gradient.

    Each has its sum, as a flat row of float32. A table without a call on any rank has None.
    """
    job = tables[0].job
    refuse_captured_tools(tables[0])
    with job.section(operation):
        with job.vote(operation) as vote:
            reduction = Reduction(vote, Stacks(tables, averaged, for_sums=True), calls)
        reduction.deliver()
        with job.vote(operation):
            found = zip(tables, reduction.used, reduction.sums(), strict=True)
            return [
                (table.ids.listing().ids_at(slots), sums) if used else None
                for table, used, (slots, sums) in found
            ]
