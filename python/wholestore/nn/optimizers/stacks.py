"""Which of an optimizer's tables a step treats as one, and which gradients go to each stack."""

import functools
import math
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from wholestore.errors import InvalidValueError
from wholestore.exchange.bag_push import BagPush
from wholestore.memory.write_locks import WorkersPause
from wholestore.table.call_gradient import CallGradient, join_small
from wholestore.table.stack import Stack, stacking
from wholestore.table.table import Table, pausing_workers

_LAYOUT = attrgetter("number", "caching.rows", "caching.at_owner", "exchange.owners.takes_bags")
_FEW_LOOKUPS = 16


class Stacked(NamedTuple):
    stack: Stack
    places: list[int]  # of its tables
    width: int  # the greatest
    scale: float  # of the sum over the ranks
    by_bags: bool  # whether their owners pool them, and get one gradient for each bag


class Stacks:
    """Tables of one job, prepared for their steps. It follows a table that is resized or cached."""

    all: list[Stacked]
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
        self._is_stale = True
        self.refresh()

    @functools.cached_property
    def pause(self) -> WorkersPause:
        return pausing_workers(self.job, "step", self.tables)

    def forget(self) -> None:
        """Whoever keeps it calls this when a table changes its parts."""
        self._is_stale = True
        vars(self).pop("pause", None)

    def refresh(self) -> None:
        """It raises for a table that is closed."""
        # Among several ranks a lookup may also have changed how the gradients travel.
        if self._is_stale or self.job.size > 1:
            if (layout := list(map(_LAYOUT, self.tables))) != self._layout:
                self._prepare()
            self._layout, self._is_stale = layout, False

    def divide(self, calls: list[CallGradient]) -> tuple[list[int], list[list[CallGradient]]]:
        """Whether the calls train each table, and those of them that each stack has a part in."""
        calls = list(join_small(calls)) if len(calls) > _FEW_LOOKUPS else calls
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
        self._index_of = {
            table: n for n, each in enumerate(self.all) for table in each.stack.tables
        }
        numbers = list(zip([table.number for table in tables], self._averaged, strict=True))
        self.signature = f"tables, and whether their gradients are averaged: {numbers}"
        self.keyed = [table for table in tables if table.keyed]
        self.in_memory = all(table.shards.in_memory for table in tables)
        self.mapped = any(not table.exchanges for table in tables)
        self.on_host = any(table.placement.location == "cpu" for table in tables)
        # No other rank writes these rows, so the barrier does not expire them.
        self.cached = {
            place
            for place, (_, at_owner, cache) in enumerate(table.caching for table in tables)
            if cache is not None and (at_owner or job.size == 1)
        }
        self.holds_rows = bool(self.cached) or not self.in_memory  # in a cache or in frames
        # Otherwise an owner needs memory that it cannot know before the first vote.
        self.reserves = (
            not self._for_sums
            and all(each.stack.reserves and not each.by_bags for each in self.all)
            and not any(table.caching.at_owner and table.caching.rows > 0 for table in tables)
        )

    def _stack(self) -> list[Stacked]:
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
            stack, width = Stack.of(tables[place] for place in places), widths[places[-1]]
            scale = 1 / self.job.size if average else 1
            stacks.append(Stacked(stack, places, width, scale, way is BagPush))
        return stacks
