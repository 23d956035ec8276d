"""Tables that are looked up together, in one exchange and one native call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import torch

from wholestore.bindings.gate import Gate
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.cuda_graphs import keep_for_graph
from wholestore.errors import Explaining, explained
from wholestore.nn.lookups.bag_arguments import Given
from wholestore.nn.lookups.readers import Feature
from wholestore.nn.lookups.set_lookup import SetLookup, SetPlan
from wholestore.table.front.arguments import refuse_tracers
from wholestore.table.gather import read_rows, read_together
from wholestore.table.ids.training import Training
from wholestore.table.sources.source import Plan
from wholestore.table.table import Table

# The few bytes of the plans in CUDA graphs, whose replays nothing announces or ends.
_read_by_graphs: set[torch.Tensor] = set()


class TableSet:
    """Features may share a table. Making one is local, and it follows changes to its tables."""

    def __init__(self, tables: Sequence[Table], features: Sequence[Feature]) -> None:
        self.tables, self.features = tuple(tables), tuple(features)
        self.modes = [feature.mode for feature in features]
        self._exchanging = next((table for table in tables if table.exchanges), None)
        self._gate = Gate(*(table.gate for table in tables))
        # Held from finding keys' slots to reading those.
        jobs = sorted({table.job for table in tables if table.keyed}, key=id)
        self.keyed = bool(jobs)
        self._key_lock = jobs[0].key_lock if len(jobs) == 1 else functools.partial(_key_locks, jobs)
        # For its owner, by whether `backward` repeats the lookup, until a table changes.
        self.trainings: dict[bool, tuple[int, list[Training]]] = {}
        self._plan: SetPlan | None = None
        self._changes = 0
        for table in tables:
            table.dependents.add(self)

    @property
    def runtime(self) -> Runtime:
        return self.tables[0].runtime

    def forget(self) -> None:
        self._plan, self._changes, self.trainings = None, self._changes + 1, {}

    def plan(self) -> SetPlan:
        """It raises if a table cannot be used."""
        if (plan := self._plan) is None:
            for table in self.tables:
                table.ids.add_dependent(self)
            changes, plan = self._changes, SetPlan(self.tables, self.features)
            if changes == self._changes:
                self._plan = plan
        if plan.runtime.capturing():
            keep_for_graph(self.tables)
            _read_by_graphs.update(plan.uploads)
        return plan

    def look_up(
        self,
        operation: str,
        check: Callable[[], Given],
        trains: bool,
        trainings: Sequence[Training] = (),
        gathers: Sequence[tuple[Table, torch.Tensor]] = (),
    ) -> tuple[list[torch.Tensor], SetLookup]:
        """Collective if any table is. It records nothing for autograd.

        `check` gives packed bags, for one result, or else each feature's, for one result each.
        `trainings` are for the keyed tables that take a gradient. The plain rows of `gathers`
        share the exchange, and follow the results.
        """
        if self._exchanging is None and not (trainings or gathers):
            try:  # a `with` block would cost as much as pooling a few rows
                if self.keyed:
                    with self._gate, self._key_lock(operation):
                        return self._look_up_alone(check, trains)
                with self._gate:
                    return self._look_up_alone(check, trains)
            except Exception as error:
                raise explained(operation, error)  # noqa: B904
        moving = [each.table for each in trainings if each.involves_owners]
        try:
            refuse_tracers()
            lookup = SetLookup(self.plan(), check(), trains)
        except Exception as error:
            self.refuse(operation, error, [*moving, *(t for t, _ in gathers if t.exchanges)])
        readers, located, gathered, holds = lookup.plan.readers, {}, {}, []
        tables = [*(reader.table for reader in readers), *(table for table, _ in gathers)]

        def read(place: int, plan: Plan | None) -> None:
            if place < len(readers):
                located[place] = readers[place].locate(lookup, plan)
            elif place < len(tables):
                gathered[place] = read_rows(*gathers[place - len(readers)], plan)
            else:
                holds.append(trainings[place - len(tables)].begin(lookup.keys(), plan))

        lookup.trainings = trainings
        read_together(operation, [*tables, *(each.table for each in trainings)], read, moving)
        del lookup.trainings  # since autograd may keep the lookup
        with Explaining(operation), self._gate, self._key_lock(operation):
            lookup.follow(self.plan())  # which raises if another thread's load has failed since
            lookup.hold = [conclude() for conclude in holds] or None
            results = lookup.pool([located[place] for place in range(len(readers))])
        return [*results, *(gathered[place] for place in sorted(gathered))], lookup

    def _look_up_alone(
        self, check: Callable[[], Given], trains: bool
    ) -> tuple[list[torch.Tensor], SetLookup]:
        refuse_tracers()
        lookup = SetLookup(self.plan(), check(), trains)
        return lookup.pool([reader.locate(lookup, None) for reader in lookup.plan.readers]), lookup

    def refuse(self, operation: str, error: Exception, others: Sequence[Table] = ()) -> NoReturn:
        """In place of the vote that the other ranks are in, for these tables or the `others`."""
        voting = self._exchanging or next(iter(others), None)
        with (voting or self.tables[0]).job.vote_if(operation, voting is not None):
            raise error


@contextmanager
def _key_locks(jobs: Sequence[Job], operation: str) -> Iterator[None]:
    with ExitStack() as locks:
        for job in jobs:
            locks.enter_context(job.key_lock(operation))
        yield
