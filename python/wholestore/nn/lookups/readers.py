"""How the features of a set get at their rows. Those of one reader are pooled in one launch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

from wholestore.bindings.pooling import FeaturePlan, PackedCall
from wholestore.bindings.rows import TableView
from wholestore.exchange.bags import BagFetch, BagRoute
from wholestore.exchange.exchange import RelayedExchange
from wholestore.exchange.fetch import Fetch, Served
from wholestore.exchange.keys import KeyBatch
from wholestore.exchange.route import Route
from wholestore.memory.row_format import RowFormat, element_of
from wholestore.memory.rows import ABSENT, NEGATIVE, Rows
from wholestore.table.codecs import Plain
from wholestore.table.ids.finder import KeyStage, key_stage
from wholestore.table.ids.ranges import distinct_ids
from wholestore.table.sources.mapped import MappedSource
from wholestore.table.sources.source import CallPlan, afterwards
from wholestore.table.stack import Stack, stacking
from wholestore.table.table import Table

if TYPE_CHECKING:
    from wholestore.nn.lookups.set_lookup import SetLookup


class Feature(NamedTuple):
    """One way in which a set looks a table up."""

    table: int  # its place among the set's
    mode: str = "none"  # for a row for each id, or else how bags are pooled
    padding: int | None = None


class LocatedRows(NamedTuple):
    """Where the rows of a reader's ids lie. pooling.hpp describes the slots."""

    buffer: Rows | None = None  # unless they are read from the tables
    slots: torch.Tensor | None = None
    first_slot: int = 0
    summed: bool = False  # whether the owners have applied the weights
    table_of: torch.Tensor | None = None  # with slots in the tables


class Reader:
    """Pools straight from tables that this rank maps, which have one dtype and one codec."""

    def __init__(self, tables: Sequence[Table], features: Sequence[Feature], own: list[int]):
        """`own` are the places of its features, in order."""
        self.features, self.table = own, tables[features[own[0]].table]
        self.element = element_of(self.table.row.dtype)
        self.codec = self.table.codec  # of the rows that it finds
        self._numbers = sorted({features[place].table for place in own})
        self.stage = self._stage(tables)  # through which keys become slots

    def mapped(self, table: Table) -> TableView | None:
        return table.shards.mapped.view

    def locate(self, lookup: "SetLookup", plan: CallPlan | None) -> Callable[[], LocatedRows]:
        """Inside the vote, if there is one. The result is called once the plan is complete."""
        if self.stage is None:
            return LocatedRows
        return functools.partial(_slots_of, self.stage, lookup.keys())

    @contextmanager
    def again(self, lookup: "SetLookup", found: LocatedRows) -> Iterator[LocatedRows]:
        """For reading the same rows once more, during `backward`. Those of keys may have moved."""
        if self.stage is None or found.buffer is not None or found.slots is None:
            yield found
            return
        with self.table.job.key_lock("backward"):
            slots = self.stage.slots_of(lookup.keys())
            yield found._replace(slots=slots.masked_fill_(found.slots < 0, -1))

    def _stage(self, tables: Sequence[Table]) -> KeyStage | None:
        return key_stage(tables, self._numbers)


def _slots_of(stage: KeyStage, batch: KeyBatch) -> LocatedRows:
    return LocatedRows(None, stage.slots_of(batch), 0, False, batch.places)


class _Buffered(Reader):
    def mapped(self, table: Table) -> None:
        return None


class SourceReader(_Buffered):
    """For one feature of any source, such as a cache or a disk. It reads each distinct id once."""

    def __init__(self, tables: Sequence[Table], features: Sequence[Feature], own: list[int]):
        super().__init__(tables, features, own)
        self.codec = Plain(self.table.row)  # since a source decodes

    def locate(self, lookup: "SetLookup", plan: CallPlan | None) -> Callable[[], LocatedRows]:
        table, (first, ids) = self.table, lookup.ids_of(self.features[0])
        source, runtime = table.source, table.runtime
        distinct, slots, skips = table.ids.distinct(ids, table.exchange.owners, plan)
        buffer = runtime.empty((len(distinct), *table.row.shape), table.row.dtype)
        if not any(training.may_admit_to(table) for training in lookup.trainings):
            source.read(distinct, buffer, skips, plan)
        elif table.exchanges:  # a cache would answer before the owners have admitted any key
            table.at_owners.read(distinct, buffer, skips, plan)
        else:
            afterwards(plan, lambda: source.read(distinct, buffer, skips, None))
        return lambda: LocatedRows(Rows.of(runtime, buffer), slots, first)

    def _stage(self, tables: Sequence[Table]) -> None:
        """A source takes keys as they are."""


class StackReader(_Buffered):
    """One route and one fetch for tables that store the same rows at their owners."""

    def __init__(self, tables: Sequence[Table], features: Sequence[Feature], own: list[int]):
        super().__init__(tables, features, own)
        numbers, stored = self._numbers, self.table.codec.stored
        self._name = f"tables {[tables[number].number for number in numbers]}"
        if self.stage is not None:
            return
        self._stack = stack = Stack.of(tables[number] for number in numbers)
        self._map = stack.map_of(tables, [number in numbers for number in range(len(tables))])
        self._with_padding = any(
            features[place].mode == "none" and features[place].padding is not None for place in own
        )
        row = RowFormat(stored.dtype, (math.prod(stored.shape),))
        self._relayed, self._own = isinstance(stack.exchange, RelayedExchange), stack.own_rows(row)
        near = stack.host_rows(row) if self._relayed else self._own
        self._served = Served(self._own.gather, near, row)

    def locate(self, lookup: "SetLookup", plan: CallPlan | None) -> Callable[[], LocatedRows]:
        assert plan is not None
        plan.vote.signature += f"{self._name}; "
        runtime = self.table.runtime
        if self.stage is not None:
            plan.fetches.append(by_key := self.stage.fetch(lookup.keys()))
            return lambda: LocatedRows(Rows.of(runtime, by_key.rows), by_key.route.slots)
        stack, served, ids = self._stack, self._served, self._stacked(lookup)
        if self._relayed:  # which gives each id that it gets a row
            distinct, slots = distinct_ids(stack.exchange.owners, ids, NEGATIVE, plan)
            buffer = runtime.empty((len(distinct), *served.wire.shape), served.wire.dtype)
            plan.fetches.append(relayed := stack.exchange.fetch(served, distinct, buffer, ABSENT))
            plan.last_steps.append(lambda: relayed.expand(buffer))
            return lambda: LocatedRows(Rows.of(runtime, buffer), slots)
        route = Route(stack.exchange.owners, ids, NEGATIVE)
        plan.fetches.append(fetch := Fetch(route, served))
        if not self._with_padding:
            lookup.routes[stack] = route
        return lambda: LocatedRows(Rows.of(runtime, fetch.rows), route.slots)

    def _stacked(self, lookup: "SetLookup") -> torch.Tensor:
        ids, table_of, _ = lookup.labels()
        return self._stack.stacked(ids, table_of, self._map, self._with_padding)


class OwnerReader(StackReader):
    """For tables that one rank owns whole. It sums their bags, and sends one row for each."""

    _has_pooled = False

    def __init__(self, tables: Sequence[Table], features: Sequence[Feature], own: list[int]):
        super().__init__(tables, features, own)
        runtime, width = self.table.runtime, math.prod(self.table.row.shape)
        first, end = self._stack.exchange.owners.own
        feature = self._own.view, end - first, None, width, 0, 0, "sum"
        self._at_owner = FeaturePlan(runtime.backend, [feature], width or 1, runtime.constant)
        self._sum = RowFormat(self.table.row.dtype, (width,))

    def locate(self, lookup: "SetLookup", plan: CallPlan | None) -> Callable[[], LocatedRows]:
        assert plan is not None
        if lookup.weighs:  # whose gradient needs each id's row
            return super().locate(lookup, plan)
        weights, owners = lookup.weights, self._stack.bag_owners
        plan.vote.signature += f"{self._name}, {'bags' if weights is None else 'weighted bags'}; "
        route = BagRoute(owners, self._stacked(lookup), lookup.labels()[2], lookup.cells)
        plan.fetches.append(fetch := BagFetch(route, self._sum, weights, self._sum_bags))
        lookup.routes[owners] = route
        if not self._has_pooled:
            plan.last_steps.append(self._note_pooled)
        return lambda: LocatedRows(
            Rows.of(self.table.runtime, fetch.rows), fetch.slots, summed=True
        )

    def _note_pooled(self) -> None:
        """After the vote, so that all ranks do."""
        for owners in self._stack.owners:
            owners.takes_bags = self._has_pooled = True

    def _sum_bags(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        call = PackedCall(self._at_owner, ids, offsets, len(offsets), 0, weights, None)
        call.pool(0, 0, len(offsets), self.element, self.codec.kind, out, self.element, None, None)


def readers_of(tables: Sequence[Table], features: Sequence[Feature]) -> list[Reader]:
    modes: dict[Table, set[str]] = {}
    for feature in features:
        modes.setdefault(tables[feature.table], set()).add(feature.mode)
    groups: dict[tuple[type[Reader], object], list[int]] = {}
    for place, feature in enumerate(features):
        table = tables[feature.table]
        groups.setdefault(_reader_of(table, modes[table], place), []).append(place)
    return [reader(tables, features, own) for (reader, _), own in groups.items()]


def _reader_of(table: Table, modes: set[str], place: int) -> tuple[type[Reader], object]:
    """For the feature at that place, with what others must have in common to share it."""
    (rows, at_owner, cache), form = table.caching, (table.row.dtype, table.codec.name)
    is_cached = rows > 0 if table.exchanges else cache is not None and not at_owner
    if is_cached or not (table.codec.in_kernels and isinstance(table.shards.source, MappedSource)):
        return SourceReader, place
    if not table.exchanges:
        return Reader, (table.keyed and table.job, form)  # since one job's keys are found together
    stacked = table.job, stacking(table), math.prod(table.row.shape), form
    return OwnerReader if _sums_at_owner(table, modes) else StackReader, stacked


def _sums_at_owner(table: Table, modes: set[str]) -> bool:
    """A sum of 16 bits would be rounded, or overflow, before a mean divided it."""
    summed = {"sum", "mean"} if table.row.dtype.itemsize > 2 else {"sum"}
    is_whole = table.ids.bound in table.ids.slot_ranges.counts
    return is_whole and table.row.size > 0 and modes <= summed
