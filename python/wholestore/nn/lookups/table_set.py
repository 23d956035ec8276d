"""Looking up any number of weights, pooled or not: one exchange, one native call and one node."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch

from wholestore._torch import backward_pass
from wholestore.bindings.gate import Gate
from wholestore.comm.job import Job
from wholestore.device.cuda_graphs import keep_for_graph
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError, explained
from wholestore.nn.join.announced import announced
from wholestore.nn.lookups.bag_arguments import Given
from wholestore.nn.lookups.max_norm import renormed
from wholestore.nn.lookups.readers import Feature
from wholestore.nn.lookups.set_lookup import SetLookup, SetPlan, common_dtype
from wholestore.nn.weights.record import Record
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES, Trainable
from wholestore.table.front.arguments import refuse_tracers
from wholestore.table.gather import read_rows, read_together
from wholestore.table.ids.training_stage import TrainingMode, TrainingStage
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table

Check = Callable[[], Given]  # packed bags, for one result, or else each feature's, for one each
Gathers = Sequence[tuple[Table, torch.Tensor]]  # plain reads that share a lookup's exchange

# The few bytes of the plans in CUDA graphs, whose replays nothing announces or ends.
_read_by_graphs: set[torch.Tensor] = set()


class WeightUse(NamedTuple):
    """How a weight is looked up."""

    trained: Trainable
    padding: int | None
    max_norm: float | None
    norm_type: float
    inserts: bool  # keys, if it takes a gradient


class TableSet:
    """A feature for each use and mode. Features may share a table.

    Making one is local. It follows changes to its tables, and keeps them alive, but not their
    weights.
    """

    def __init__(self, uses: Sequence[WeightUse], modes: Sequence[str]) -> None:
        members = [(use.trained, use.inserts and use.trained.table.keyed) for use in uses]
        numbers = {member: number for number, member in enumerate(dict.fromkeys(members))}
        weights, self._inserts = zip(*numbers, strict=True)
        self.tables: tuple[Table, ...] = tuple(trained.table for trained in weights)
        self.features = tuple(
            Feature(numbers[member], mode, use.padding)
            for member, use, mode in zip(members, uses, modes, strict=True)
        )
        self.modes, self.runtime = list(modes), self.tables[0].runtime
        self.record: Record = weights[0].record if len(weights) == 1 else Record(weights)
        self._limited = {
            place: (use.trained.front, use.max_norm, use.norm_type)
            for place, use in enumerate(uses)
            if use.max_norm is not None
        }
        self._exchanging = [table for table in self.tables if table.exchanges]
        self._gate = Gate(*(table.gate for table in self.tables))
        # Held from finding keys' slots to reading those.
        jobs = sorted({table.job for table in self.tables if table.keyed}, key=id)
        self.keyed = bool(jobs)
        self._key_lock = jobs[0].key_lock if len(jobs) == 1 else functools.partial(_key_locks, jobs)
        # By whether `backward` repeats the lookup, with the record's count of refreshes.
        self._known_trainings: dict[bool, tuple[int, list[TrainingStage]]] = {}
        self._plan: SetPlan | None = None
        self._changes = 0
        for table in self.tables:
            table.dependents.add(self)

    @staticmethod
    def of_one(use: WeightUse, mode: str) -> "TableSet":
        known: dict[object, TableSet] = use.trained.lone_sets
        key = *use[1:], mode
        if (found := known.get(key)) is None:
            found = known[key] = TableSet([use], [mode])
        return found

    def uses(self) -> list[WeightUse]:
        """Those that it was made of, while their weights live."""
        members: list[Any] = self.record.members()
        made = []
        for place, (number, _, padding) in enumerate(self.features):
            _, *limit = self._limited.get(place, (None, None, 2.0))
            made.append(WeightUse._make((members[number], padding, *limit, self._inserts[number])))
        return made

    def forget(self) -> None:
        """One of the tables has changed its parts."""
        self._plan, self._changes, self._known_trainings = None, self._changes + 1, {}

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

    def inspect(self, check: Check) -> SetLookup:
        """What a lookup would get, without reading a row."""
        return SetLookup(self.plan(), check(), False)

    @announced("set")
    def look_up(self, operation: str, check: Check, gathers: Gathers = ()) -> list[torch.Tensor]:
        """The results, which take a gradient, and then the gathers'. Collective if a table is."""
        record = self.record
        trains = record.trains and torch.is_grad_enabled()
        results, lookup = self.forward(operation, check, trains, gathers)
        if not lookup.tracked:
            return results
        weights, lookup.given_weights = lookup.given_weights, None
        if (count := len(results) - len(gathers)) == 1:
            return [record.track(results[0], lookup, weights), *results[1:]]
        return [*record.track(tuple(results[:count]), lookup, weights), *results[count:]]

    def forward(
        self, operation: str, check: Check, trains: bool, gathers: Gathers = ()
    ) -> tuple[list[torch.Tensor], SetLookup]:
        """The same with no autograd. The lookup's `gradient` is then for `record.add`."""
        trainings = self._trainings() if trains and self.keyed else ()
        if self._limited:
            # New keys first get the rows that are to shrink.
            hold = self._read(operation, check, trains, trainings)[1].hold if trainings else None
            self._shrink(operation, check)
            results, lookup = self._read(operation, check, trains, (), gathers)
            lookup.hold = hold
        else:
            results, lookup = self._read(operation, check, trains, trainings, gathers)
        if (dtypes := self.record.lookup_dtypes) is not None:
            count = len(results) - len(gathers)
            results[:count] = self._cast(results[:count], dtypes)
        return results, lookup

    def refuse(self, operation: str, error: Exception) -> NoReturn:
        """In place of a lookup, so that the error reaches all ranks if that is collective."""
        trainings = self._trainings() if self.record.trains and torch.is_grad_enabled() else ()
        moving = [each.table for each in trainings if each.involves_owners]
        limited = [self.tables[self.features[place].table] for place in self._limited]
        self._raise_in_vote(operation, error, [*moving, *limited])

    def _read(
        self,
        operation: str,
        check: Check,
        trains: bool,
        trainings: Sequence[TrainingStage],
        gathers: Gathers = (),
    ) -> tuple[list[torch.Tensor], SetLookup]:
        if self._exchanging or trainings or gathers:
            return self._read_together(operation, check, trains, trainings, gathers)
        try:  # a `with` block would cost as much as pooling a few rows
            if self.keyed:
                with self._gate, self._key_lock(operation):
                    return self._read_alone(check, trains)
            with self._gate:
                return self._read_alone(check, trains)
        except Exception as error:
            raise explained(operation, error)  # noqa: B904

    def _read_alone(self, check: Check, trains: bool) -> tuple[list[torch.Tensor], SetLookup]:
        refuse_tracers()
        lookup = SetLookup(self.plan(), check(), trains)
        return lookup.pool([reader.locate(lookup, None) for reader in lookup.plan.readers]), lookup

    def _read_together(
        self,
        operation: str,
        check: Check,
        trains: bool,
        trainings: Sequence[TrainingStage],
        gathers: Gathers,
    ) -> tuple[list[torch.Tensor], SetLookup]:
        moving = [each.table for each in trainings if each.involves_owners]
        try:
            refuse_tracers()
            lookup = SetLookup(self.plan(), check(), trains)
        except Exception as error:
            exchanging = [table for table, _ in gathers if table.exchanges]
            self._raise_in_vote(operation, error, [*moving, *exchanging])
        readers, located, gathered, holds = lookup.plan.readers, {}, {}, []
        tables = [*(reader.table for reader in readers), *(table for table, _ in gathers)]

        def read(place: int, plan: CallPlan | None) -> None:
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

    def _raise_in_vote(self, operation: str, error: Exception, others: list[Table]) -> NoReturn:
        """In place of the vote that the other ranks are in, for these tables or the `others`."""
        voting = self._exchanging or others
        with (voting or self.tables)[0].job.vote_if(operation, bool(voting)):
            raise error

    def _trainings(self) -> Sequence[TrainingStage]:
        """One for each job that has keyed tables which may change."""
        known, repeated = self._known_trainings, backward_pass() >= 0
        if (found := known.get(repeated)) is None or found[0] != self.record.refreshes:
            members, by_job = self.record.members(), dict[Job, dict[int, TrainingMode]]()
            for number, _, padding in self.features:
                member, table = members[number], self.tables[number]
                if member and member.requires_grad and table.keyed and not table.frozen:
                    if padding is None and (key := table.ids.padding) is not None:
                        raise InvalidValueError(
                            "a keyed table leaves its padding key out of all training; give every "
                            f"module that trains it padding_idx={key}"
                        )
                    learning = TrainingMode(self._inserts[number], member.is_stepped())
                    by_job.setdefault(table.job, {})[number] = learning
            trainings = [TrainingStage(self.tables, each, repeated) for each in by_job.values()]
            found = known[repeated] = self.record.refreshes, trainings
        return found[1]

    def _shrink(self, operation: str, check: Check) -> None:
        """Under `max_norm` a lookup writes, in a call of its own."""
        for place, (front, max_norm, norm_type) in self._limited.items():
            table = self.tables[self.features[place].table]
            with table.job.section(operation):
                with table.job.vote(operation):
                    _, ids = self.inspect(check).ids_of(place)
                    if table.frozen:
                        raise InvalidValueError(
                            f"the table {table.why_frozen}, so max_norm cannot shrink the rows "
                            "that it pools; use a clone(), or leave max_norm out"
                        )
                renormed(front, ids, max_norm, norm_type)

    def _cast(
        self, results: list[torch.Tensor], dtypes: Sequence[torch.dtype | None]
    ) -> list[torch.Tensor]:
        if len(results) == len(self.features):
            pairs = zip(results, self.features, strict=True)
            return [rows.to(dtypes[feature.table] or rows.dtype) for rows, feature in pairs]
        wanted = (each or table.row.dtype for each, table in zip(dtypes, self.tables, strict=True))
        return [results[0].to(common_dtype(wanted))]


def check_poolable(name: str, dtype: torch.dtype) -> None:
    if dtype not in TRAINABLE_DTYPES:
        raise InvalidTypeError(f"{name} must hold floats of 16 bits or more, not {dtype}")


@contextmanager
def _key_locks(jobs: Sequence[Job], operation: str) -> Iterator[None]:
    with ExitStack() as locks:
        for job in jobs:
            locks.enter_context(job.key_lock(operation))
        yield
