"""Bringing the gradients of any number of tables to their owners, and updating the rows there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from wholestore.bindings.optimizer import GradientGroups, PreparedUpdate, StepTables, apply_updates
from wholestore.bindings.rows import TableView
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.errors import Explaining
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
from wholestore.nn.optimizers.stacks import Stacked, Stacks
from wholestore.table.call_gradient import CallGradient, refuse_captured_tools
from wholestore.table.table import Table

# By a table's place: its cache's rows, and where each touched row lies among those.
CachedRows = dict[int, tuple[TableView, torch.Tensor]]

_NO_CACHES: CachedRows = {}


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

    def _push(self, stacked: Stacked, calls: list[CallGradient]) -> Push:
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
            route, firsts, cuts = grouped.route, stacked.stack.first_rows, list[int]()
            slots = route.shard_rows[: route.distinct]
            if len(firsts) > 1:
                cuts = torch.searchsorted(slots, slots.new_tensor(firsts[1:])).tolist()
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
                slots, caches = grouped.route.shard_rows, _NO_CACHES
                if stacks.holds_rows:
                    slots, caches = _hold(stacks, stacked, slots, held)
                layout = stacked.places, stacked.stack.first_rows
                updates.append(tables.prepare(grouped.groups, slots, *layout, self.used, caches))
            return updates

        def write(updates: list[PreparedUpdate]) -> None:
            once_certain()
            tables.count_step(self.used)
            apply_updates(job.runtime.backend, updates)

        with stacks.pause:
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
    stacks: Stacks,
    calls: list[CallGradient],
    tables: StepTables,
    once_certain: Callable[[], None],
    held: ExitStack | None = None,
) -> None:
    """A `Reduction` and its `update` for a lone rank, which neither votes nor reads a count."""
    if stacks.holds_rows and held is None:  # only then, since it costs microseconds
        with ExitStack() as held:
            return update_alone(stacks, calls, tables, once_certain, held)
    job, runtime = stacks.job, stacks.job.runtime
    runtime.before_write()
    (used, by_stack), updates = stacks.divide(calls), []

    def empty(shape: Sequence[int]) -> torch.Tensor:
        return runtime.empty(shape, torch.int64)

    for stacked, its_calls in zip(stacks.all, by_stack, strict=True):
        stack, (rows, factor) = stacked.stack, _rows_of(runtime, its_calls)
        ids, owners = stack.join([call.trace for call in its_calls]), stack.exchange.owners
        groups = GradientGroups.of_lone_rank(
            runtime.backend, owners.view, owners.own[1], ids, rows, stacked.width, factor, empty
        )
        slots, count, caches = groups.memory, ids.numel(), _NO_CACHES
        stack.meter.count_alone(job, slots, count)
        if held is not None:
            slots, caches = _hold(stacks, stacked, slots[:count], held)
        updates.append(
            tables.prepare(groups, slots, stacked.places, stack.first_rows, used, caches)
        )
    once_certain()
    tables.count_step(used)
    return apply_updates(runtime.backend, updates)


def _hold(
    stacks: Stacks, stacked: Stacked, slots: torch.Tensor, held: ExitStack
) -> tuple[torch.Tensor, CachedRows]:
    """Where the rows of these slots lie until the update is over, and where their copies do."""
    caches = {}
    for place, first in zip(stacked.places, stacked.stack.first_rows, strict=True):
        table = stacks.tables[place]
        if place not in stacks.cached or (cache := table.caching.cache) is None:
            continue
        if cache.bypassed:
            cache.expire()
        elif table.shards.in_memory:
            caches[place] = cache.rows.view, held.enter_context(cache.writing(slots - first))
        else:  # which a CPU caches too, whose update fills no cache
            held.callback(cache.expire)
    # A table that is not in memory has a stack to itself.
    return held.enter_context(stacks.tables[stacked.places[0]].shards.resident(slots)), caches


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
