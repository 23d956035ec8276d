"""Looking up any number of weights, pooled or not, with one node for autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from wholestore._torch import backward_pass
from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.join.announced import announced
from wholestore.nn.lookups.bag_arguments import Given
from wholestore.nn.lookups.max_norm import renormed
from wholestore.nn.lookups.readers import Feature
from wholestore.nn.lookups.set_lookup import SetLookup
from wholestore.nn.lookups.table_set import TableSet
from wholestore.nn.padding import check_padding
from wholestore.nn.weights.record import Record
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES, Trainable
from wholestore.table.ids.training import Learning, Training
from wholestore.table.table import Table

Check = Callable[[], Given]


class WeightUse(NamedTuple):
    """How a weight is looked up."""

    trained: Trainable
    padding: int | None
    max_norm: float | None
    norm_type: float
    inserts: bool  # keys, if it takes a gradient


def check_poolable(name: str, dtype: torch.dtype) -> None:
    if dtype not in TRAINABLE_DTYPES:
        raise InvalidTypeError(f"{name} must hold floats of 16 bits or more, not {dtype}")


class WeightSet:
    """A feature for each use and mode. It keeps the tables alive, but not their weights."""

    def __init__(self, uses: Sequence[WeightUse], modes: Sequence[str]) -> None:
        members = [(use.trained, use.inserts and use.trained.table.keyed) for use in uses]
        numbers = {member: number for number, member in enumerate(dict.fromkeys(members))}
        weights = [trained for trained, _ in numbers]
        features = [
            Feature(numbers[member], mode, use.padding)
            for member, use, mode in zip(members, uses, modes, strict=True)
        ]
        self.tables = TableSet([trained.table for trained in weights], features)
        self.record = weights[0].record if len(weights) == 1 else Record(weights)
        self._inserts = [inserts for _, inserts in numbers]
        self._limited = {
            place: (use.trained.front, use.max_norm, use.norm_type)
            for place, use in enumerate(uses)
            if use.max_norm is not None
        }

    @announced("set")
    def look_up(
        self, operation: str, check: Check, gathers: Sequence[tuple[Table, torch.Tensor]] = ()
    ) -> list[torch.Tensor]:
        """As `TableSet.look_up`, with results that take a gradient."""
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
        self,
        operation: str,
        check: Check,
        trains: bool,
        gathers: Sequence[tuple[Table, torch.Tensor]] = (),
    ) -> tuple[list[torch.Tensor], SetLookup]:
        """With no autograd. The lookup's `gradient` is then for `record.add`."""
        trainings = self._trainings() if trains and self.tables.keyed else ()
        if self._limited and trainings:  # new keys first get the rows to shrink
            hold = self.tables.look_up(operation, check, trains, trainings)[1].hold
            self._shrink(operation, check)
            results, lookup = self.tables.look_up(operation, check, trains, (), gathers)
            lookup.hold = hold
        else:
            if self._limited:
                self._shrink(operation, check)
            results, lookup = self.tables.look_up(operation, check, trains, trainings, gathers)
        if (dtypes := self.record.lookup_dtypes) is not None:
            count = len(results) - len(gathers)
            results[:count] = self._cast(results[:count], dtypes)
        return results, lookup

    def uses(self) -> list[WeightUse]:
        """Those that it was made of, while their weights live."""
        members: list[Any] = self.record.members()
        made = []
        for place, (number, _, padding) in enumerate(self.tables.features):
            _, max_norm, norm_type = self._limited.get(place, (None, None, 2.0))
            made.append(
                WeightUse(members[number], padding, max_norm, norm_type, self._inserts[number])
            )
        return made

    def refuse(self, operation: str, error: Exception) -> NoReturn:
        """In place of a lookup, so that the error reaches all ranks if that is collective."""
        trains = self.record.trains and torch.is_grad_enabled() and self.tables.keyed
        trainings = self._trainings() if trains else ()
        voting = [each.table for each in trainings if each.involves_owners]
        limited = [self.tables.tables[self.tables.features[f].table] for f in self._limited]
        self.tables.refuse(operation, error, [*voting, *limited])

    def _trainings(self) -> Sequence[Training]:
        """One for each job that has keyed tables which may change."""
        known, repeated = self.tables.trainings, backward_pass() >= 0
        if (found := known.get(repeated)) is None or found[0] != self.record.refreshes:
            members, by_job = self.record.members(), dict[Job, dict[int, Learning]]()
            for number, _, padding in self.tables.features:
                member, table = members[number], self.tables.tables[number]
                if member and member.requires_grad and table.keyed and not table.frozen:
                    check_padding(table, padding)
                    learning = Learning(self._inserts[number], member.is_stepped())
                    by_job.setdefault(table.job, {})[number] = learning
            trainings = [Training(self.tables.tables, each, repeated) for each in by_job.values()]
            found = known[repeated] = self.record.refreshes, trainings
        return found[1]

    def _shrink(self, operation: str, check: Check) -> None:
        """Under `max_norm` a lookup writes, in a call of its own."""
        for place, (front, max_norm, norm_type) in self._limited.items():
            table = self.tables.tables[self.tables.features[place].table]
            with table.job.section(operation):
                with table.job.vote(operation):
                    _, ids = SetLookup(self.tables.plan(), check(), False).ids_of(place)
                    if table.frozen:
                        raise InvalidValueError(
                            f"the table {table.why_frozen}, so max_norm cannot shrink the rows "
                            "that it pools; use a clone(), or leave max_norm out"
                        )
                renormed(front, ids, max_norm, norm_type)

    def _cast(
        self, results: list[torch.Tensor], dtypes: Sequence[torch.dtype | None]
    ) -> list[torch.Tensor]:
        tables, features = self.tables.tables, self.tables.features
        if len(results) == len(features):
            pairs = zip(results, features, strict=True)
            return [rows.to(dtypes[feature.table] or rows.dtype) for rows, feature in pairs]
        wanted = {dtype or table.row.dtype for dtype, table in zip(dtypes, tables, strict=True)}
        precise = torch.float64 if torch.float64 in wanted else torch.float32
        return [results[0].to(wanted.pop() if len(wanted) == 1 else precise)]


def lone_set(use: WeightUse, mode: str) -> WeightSet:
    prepared, key = use.trained.lone_sets, (*use[1:], mode)
    if (found := prepared.get(key)) is None:
        found = prepared[key] = WeightSet([use], [mode])
    return found
