"""A lookup that takes a gradient, as the stage in front of a set's keyed tables."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from wholestore._torch import backward_pass
from wholestore.errors import InvalidValueError
from wholestore.exchange.fetch import Fetch
from wholestore.exchange.keys import Announcement, KeyBatch, Verdicts, arrived_keys
from wholestore.table.ids.admission import Admission, Arrival
from wholestore.table.ids.finder import Finder, KeyStage, members_on, router_for
from wholestore.table.ids.holds import Hold
from wholestore.table.ids.key_set import KeySet
from wholestore.table.ids.keys import Keys, keys_of
from wholestore.table.ids.membership import contains
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table

_steps_of, _is_closed = operator.attrgetter("ids.ledger.steps"), operator.attrgetter("closed")


class TrainingMode(NamedTuple):
    """How a keyed table of a set takes a gradient."""

    inserts: bool
    until_step: bool  # whether an optimizer's step will follow


class TrainingStage:
    """For the tables of one job that may change, by their numbers in a set. It is prepared once.

    A lookup that `backward` has `repeated`, for activation checkpointing, inserts nothing.
    """

    def __init__(
        self, tables: Sequence[Table], learning: Mapping[int, TrainingMode], repeated: bool
    ) -> None:
        self._tables = {number: tables[number] for number in sorted(learning)}
        self.table, self._all, self._repeated = tables[min(learning)], tables, repeated
        self._keys = keys = {number: keys_of(table) for number, table in self._tables.items()}
        self._distinct_keys = set[object](keys.values())
        inserting = [n for n, (inserts, _) in learning.items() if inserts]
        self._required = {n: tables[n] for n in inserting} if repeated else {}
        inserting = [] if repeated else inserting
        others = [n for n in learning if n not in inserting]
        held = [n for n in others if keys[n].rules.capacity is not None]
        self._evaluates = len(others) > len(self._required)
        self._may_refuse = any(
            keys[n].rules.capacity or keys[n].rules.admit_after > 1 for n in keys
        )
        exchanges = any(table.exchanges for table in self._tables.values())
        self.involves_owners = bool(inserting or held) or exchanges

        self._numbers, self._is_prepared = (inserting, held), False
        self._stepped = {keys[n] for n in inserting if learning[n].until_step}
        numbers = [table.number for table in self._tables.values()]
        self._signature = f"training {numbers}, inserting {inserting}; "

    def may_admit_to(self, table: Table) -> bool:
        """Whether its keys may get rows before the lookup reads them."""
        return self.involves_owners and table.ids in self._distinct_keys

    def begin(self, batch: KeyBatch, plan: CallPlan | None) -> Callable[[], Hold]:
        """After the set's readers, inside the vote if it `involves_owners`.

        What it returns is called once the plan is complete.
        """
        if not self._is_prepared:
            self._prepare()
        if self._repeated:
            for keys in self._keys.values():
                keys.repeated_by = backward_pass()
        hold, own, admission, verdicts = Hold(), batch._replace(members=self._members), None, None
        if self.involves_owners:
            assert plan is not None
            plan.vote.signature += self._signature
            admission, arrived = Admission.of(self.table.job, plan), lambda: batch
            if self._router is not None:
                fetch = self._carrier(own, plan, admission)
                arrived = functools.cache(functools.partial(arrived_keys, fetch))
                if self._may_refuse or self._evaluates:
                    verdicts = self._ask_for_verdicts(fetch, arrived, plan, admission)
            admission.changing = _with(self._inserting, arrived, hold, self._until_step)
            admission.reading = _with(self._held, arrived, hold, False)

        def conclude() -> Hold:
            refused = admission is not None and admission.refuses
            if self._evaluates or refused:
                lacking = verdicts.lacking if verdicts else self._lacking_here(own)
                # Until the next step, no other lookup admits a key that this one was refused.
                safe_at = None if self._evaluates else _steps(self._tables)
                hold.before_gradient = functools.partial(
                    _without_gradient, self._tables, batch, lacking, safe_at
                )
            if self._required:
                hold.before_gradient = functools.partial(
                    _require_rows, self._required, batch, hold.before_gradient
                )
            return hold

        return conclude

    def _prepare(self) -> None:
        """Not before the vote, since it takes memory."""
        self._inserting, self._held = map(self._arrival, self._numbers)
        self._until_step = [key_set in self._stepped for key_set in self._inserting[0]]
        self._members = self._map({number: number for number in self._tables})
        job, sends = self.table.job, self.involves_owners and self.table.job.size > 1
        self._router = router_for(self._all, job) if sends else None
        self._finder = Finder(job, len(self._all), sorted(self._tables), own=sends)
        self._is_prepared = True

    def _carrier(self, batch: KeyBatch, plan: CallPlan, admission: Admission) -> Fetch:
        """What brings the keys to their owners: a reader's fetch, if one has just these tables."""
        carrier = None
        for fetch in plan.fetches:
            if isinstance(fetch, Fetch) and isinstance(stage := fetch.locator, KeyStage):
                admission.preparing.append(stage.follow)
                carrier = fetch if stage.numbers == list(self._tables) else carrier
        if carrier is not None:
            return carrier
        assert self._router is not None
        plan.fetches.append(announcement := Announcement(self._router.route_batch(batch)))
        return announcement

    def _ask_for_verdicts(
        self, fetch: Fetch, arrived: Callable[[], KeyBatch], plan: CallPlan, admission: Admission
    ) -> Verdicts:
        def find(slots: torch.Tensor) -> bool:
            if wanted := self._evaluates or admission.refuses:
                self._finder.find(arrived(), slots)
            return wanted

        def prepare() -> None:
            self._finder.follow(list(self._keys.values()))
            verdicts.set_aside(arrived().size)

        plan.fetches.append(verdicts := Verdicts(fetch, find))
        admission.preparing.append(prepare)
        return verdicts

    def _lacking_here(self, batch: KeyBatch) -> Callable[[], torch.Tensor]:
        with self.table.job.key_lock("gather"):
            self._finder.follow(list(self._keys.values()))
            slots = self._finder.find(batch)
        return lambda: (slots < 0) & (batch.tables() >= 0)

    def _arrival(self, numbers: Sequence[int]) -> tuple[list[KeySet], torch.Tensor | None]:
        """Their distinct keys, and each number's place among those."""
        places: dict[Keys, int] = {}
        members = {n: places.setdefault(self._keys[n], len(places)) for n in numbers}
        return [keys for keys in places if isinstance(keys, KeySet)], self._map(members)

    def _map(self, members: Mapping[int, int]) -> torch.Tensor | None:
        if not members:
            return None
        return members_on(self.table.runtime, [members.get(n, -1) for n in range(len(self._all))])


def _with(
    tables: tuple[list[KeySet], torch.Tensor | None],
    arrived: Callable[[], KeyBatch],
    hold: Hold,
    until_step: bool | Sequence[bool],
) -> Arrival | None:
    key_sets, members = tables
    if not key_sets:
        return None
    batch = arrived if members is None else lambda: arrived()._replace(members=members)
    return Arrival(key_sets, batch, hold, until_step)


def _steps(tables: Mapping[int, Table]) -> int:
    return sum(map(_steps_of, tables.values()))


def _held_now(tables: Mapping[int, Table], batch: KeyBatch, wanted: bool) -> torch.Tensor:
    """Collective if a table is. Which of their keys have a row, or lack one, but for padding."""
    mask, numbers = torch.zeros_like(batch.keys, dtype=torch.bool), batch.tables()
    for number, table in tables.items():
        own = (numbers == number).nonzero()[:, 0]
        if (padding := keys_of(table).padding) is not None:
            own = own[batch.keys[own] != padding]
        mask[own] = contains(table, "backward", functools.partial(batch.keys.take, own)) == wanted
    return mask


def _without_gradient(
    tables: Mapping[int, Table],
    batch: KeyBatch,
    lacking: Callable[[], torch.Tensor],
    safe_at: int | None,
) -> torch.Tensor | None:
    """Keys that read as zeros take none, even if they have got a row since."""
    if any(map(_is_closed, tables.values())) or _steps(tables) == safe_at:
        return None
    mask, now = lacking(), backward_pass()
    if recomputed := {n: t for n, t in tables.items() if keys_of(t).repeated_by == now}:
        gained = mask & _held_now(recomputed, batch, True)
        with next(iter(tables.values())).job.vote("backward"):
            if gained.any():
                raise InvalidValueError(
                    "a checkpoint has recomputed a lookup with rows that its keys have got since; "
                    "call backward() before the next lookup, or look up outside the checkpoint"
                )
    return mask


def _require_rows(
    tables: Mapping[int, Table], batch: KeyBatch, then: Callable[[], torch.Tensor | None] | None
) -> torch.Tensor | None:
    """Collective. Only a reentrant checkpoint takes the gradient of the lookup that it repeats."""
    lacking = _held_now(tables, batch, False)
    with next(iter(tables.values())).job.vote("backward"):
        if lacking.any():
            raise InvalidValueError(
                "a reentrant checkpoint's first pass takes no gradient, and so inserted no keys; "
                "pass use_reentrant=False to torch.utils.checkpoint"
            )
    return then() if then else None
