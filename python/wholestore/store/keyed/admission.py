"""Giving rows to the keys that have reached their owners. All ranks agree on who makes room."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from wholestore.bindings.key_ledger import REMOVE, TRAIN, WRITE, KeyGroup
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.errors import Explaining, InvalidValueError
from wholestore.exchange.keys import Announcement, KeyBatch, KeyRoute, arrived_keys
from wholestore.exchange.owners import Owners
from wholestore.store.ids import Arrived, PrepareWrite
from wholestore.store.keyed.holds import Hold, Holds
from wholestore.store.keyed.key_set import KeySet, changing
from wholestore.store.keyed.slots import group_of
from wholestore.store.source import Plan, afterwards
from wholestore.store.table import Table

_TABLES_GROWN_AT_ONCE = 32  # whose new segments are open files until the others have mapped them

_slots_of = operator.attrgetter("slots")


class Arrival(NamedTuple):
    """Keys of distinct tables."""

    key_sets: Sequence[KeySet]
    batch: Callable[[], KeyBatch]  # those that this rank owns, once they are here
    hold: Hold | None = None
    until_step: bool | Sequence[bool] = False  # whether an optimizer's step will follow


class Admission:
    """Of all the keys of one call. It is made inside the call's first vote, and takes one more."""

    def __init__(self, job: Job, vote: Vote, use: int) -> None:
        if job.runtime.capturing():
            raise InvalidValueError("a CUDA graph cannot hold a keyed table, whose index moves")
        self._job, self._operation, self._use = job, vote.operation, use
        self._holds = Holds.of(job)
        self._still_held = self._holds.ask(vote)
        self.changing: list[Arrival] = []
        self.reading: list[Arrival] = []  # whose keys are only held
        self._group: KeyGroup | None = None

    @classmethod
    def of(cls, job: Job, plan: Plan, use: int = TRAIN) -> Self:
        if not isinstance(admission := plan.once_ids_arrive, cls):
            plan.once_ids_arrive = admission = cls(job, plan.vote, use)
            plan.last_steps.append(admission.conclude)
        return admission

    @property
    def refuses(self) -> bool:
        """Whether any rank has left a key without a row, once it is settled."""
        return self._group is not None and self._group.refuses

    def __call__(self) -> None:
        self.settle()
        with self._job.channel.committed(self._operation), Explaining(self._operation):
            self.apply()

    def settle(self, prepare: Callable[[Vote], None] | None = None) -> None:
        """It takes all the memory, also through `prepare`, and changes no row."""
        job, operation = self._job, self._operation
        self._holds.release(self._still_held.value)
        with job.vote(operation) as vote:
            job.runtime.before_write()
            self._changing = [arrival.batch() for arrival in self.changing]
            self._reading = [arrival.batch() for arrival in self.reading]
            if not self.changing:
                return
            group, key_sets = self._survey()
            if job.size > 1:
                reports = vote.gather(group.own_reports())
            else:
                group.settle()
                group.take_memory()
            if prepare is not None:
                prepare(vote)
        if job.size > 1:
            untold = [key_sets[place] for place in group.hear(reports.value)]
            with Explaining(operation):
                lacks_memory = group.settle()
            _grow(operation, untold)
            if lacks_memory or (untold and prepare):
                with job.vote(operation) as vote:
                    group.take_memory()
                    if prepare is not None:
                        prepare(vote)
        self._group = group

    def apply(self, blank: object = None) -> None:
        """New rows are zeros in `blank`."""
        if self._group is not None:
            try:
                self._group.apply(blank)
            except BaseException:
                for key_set in _key_sets_of(self.changing):
                    key_set.recover()
                raise
            if self._group.bounded:
                self._hold(self.changing, self._changing, True)
        self._hold(self.reading, self._reading, False)

    def conclude(self) -> None:
        """Once every rank has answered."""
        if (group := self._group) is None:
            return
        if group.changes and self._job.size > 1:
            self._job.runtime.synchronize()  # so that other streams find the other ranks' keys
        if group.outgrown:
            warnings.warn(
                "wholestore: the lookups of one step use more keys than the capacity, "
                f"{group.outgrown}; those without a row read as zeros and are not trained",
                stacklevel=2,
            )

    def _survey(self) -> tuple[KeyGroup, Sequence[KeySet]]:
        job, runtime = self._job, self._job.runtime
        key_sets, _, _, until_step = self.changing[0]
        batch = self._changing[0]
        if len(self.changing) > 1:
            key_sets, batch, until_step = self._merged()
        stores, held = list(map(_slots_of, key_sets)), []
        group = group_of(runtime, stores, job.rank, job.size)
        if self._use != REMOVE and group.begin(until_step):
            held += self._holds.batches(runtime, stores)
        for arrival, read in zip(self.reading, self._reading, strict=True):
            held.append(read.renumbered(runtime, _places(arrival.key_sets, key_sets)))
        try:
            group.survey(batch, self._use, held)
        except BaseException:
            for store in stores:
                store.spare_anew()
            raise
        return group, key_sets

    def _merged(self) -> tuple[list[KeySet], KeyBatch, list[bool]]:
        runtime, key_sets = self._job.runtime, _key_sets_of(self.changing)
        until_step, batches = [False] * len(key_sets), []
        for arrival, batch in zip(self.changing, self._changing, strict=True):
            places, follows = _places(arrival.key_sets, key_sets), arrival.until_step
            for n, place in enumerate(places):
                until_step[place] |= follows if isinstance(follows, bool) else follows[n]
            batches.append(batch.renumbered(runtime, places))
        return key_sets, KeyBatch.joined(batches), until_step

    def _hold(self, arrivals: list[Arrival], batches: list[KeyBatch], spared: bool) -> None:
        for (key_sets, _, hold, _), batch in zip(arrivals, batches, strict=True):
            if hold is not None:
                self._holds.add(hold, list(map(_slots_of, key_sets)), batch, spared)


def _key_sets_of(arrivals: Sequence[Arrival]) -> list[KeySet]:
    return list(dict.fromkeys(key_set for arrival in arrivals for key_set in arrival.key_sets))


def _places(wanted: Sequence[KeySet], among: Sequence[KeySet]) -> list[int]:
    places = {key_set: place for place, key_set in enumerate(among)}
    return [places.get(key_set, -1) for key_set in wanted]


def _grow(operation: str, key_sets: Sequence[KeySet]) -> None:
    """Collective, for tables whose memory the other ranks map."""
    for first in range(0, len(key_sets), _TABLES_GROWN_AT_ONCE):
        with changing(operation, some := key_sets[first : first + _TABLES_GROWN_AT_ONCE]):
            for key_set in some:
                key_set.slots.reserve(key_set.slots.wanted)


def announce(plan: Plan, owners: Owners, batch: KeyBatch) -> Callable[[], KeyBatch]:
    """Sends keys to their owners, and asks for no rows. Returns what gives those that have come."""
    if owners.job.size == 1:
        return lambda: batch
    plan.fetches.append(announcement := Announcement(KeyRoute(owners, batch)))
    return functools.partial(arrived_keys, announcement)


def read_for_training(
    table: Table,
    keys: torch.Tensor,
    out: torch.Tensor,
    plan: Plan,
    hold: Hold,
    inserts: bool,
    until_step: bool,
) -> None:
    """A read of which the owners hear, so that they hold the keys, and if it `inserts`, add any."""
    key_set, admission = table.ids, Admission.of(table.job, plan)
    assert isinstance(key_set, KeySet)
    plan.vote.signature += f"{'inserting into' if inserts else 'training'} {table.name}; "
    if table.exchanges:
        batch = functools.partial(arrived_keys, table.at_owners.fetch(keys, out, 0, plan))
        arrival = Arrival([key_set], batch, hold, until_step)
    else:
        source, own = table.source, announce(plan, table.exchange.owners, KeyBatch(keys))
        afterwards(plan, lambda: source.read(keys, out, 0, None))
        arrival = Arrival([key_set], own, hold, until_step)
    (admission.changing if inserts else admission.reading).append(arrival)


def writer(key_set: KeySet, vote: Vote, blank: object) -> Callable[[Arrived, PrepareWrite], None]:
    """As `Ids.writer`. New keys get zeros in `blank`, to which an addition adds."""
    job, operation = key_set.job, vote.operation
    admission = Admission(job, vote, WRITE)

    def write(arrived: Arrived, prepare_write: PrepareWrite) -> None:
        prepared: list[tuple[Arrived, Plan]] = []

        def prepare(vote: Vote) -> None:
            by_slot = [(job.runtime.empty(keys.shape, torch.int64), rows) for keys, rows in arrived]
            prepared[:] = [(by_slot, plan := Plan(vote))]
            prepare_write(by_slot, plan)

        batches = [KeyBatch(keys) for keys, _ in arrived]
        admission.changing.append(Arrival([key_set], lambda: KeyBatch.joined(batches)))
        admission.settle(prepare)
        by_slot, plan = prepared.pop()
        with job.vote(operation):  # after which other ranks read these rows without asking
            admission.apply(blank)
            for (keys, _), (slots, _) in zip(arrived, by_slot, strict=True):
                key_set.slots.find(keys, slots)
            plan.start()()
            if job.size > 1:
                job.runtime.synchronize()

    return write


def set_capacity(table: Table, capacity: int | None) -> None:
    """Collective, while `moving_keys`. Keys that no longer fit are evicted as for new ones."""
    job, operation = table.job, "resize"
    with job.vote(operation) as vote:
        table.writable()
        capacity = None if capacity is None else whole_number("rows", capacity, 1)
        key_set = table.ids
        assert isinstance(key_set, KeySet)
        vote.signature, admission = f"{table.name}, {capacity}", Admission(job, vote, WRITE)
        slots, rules, before = key_set.slots, key_set.rules, key_set.usage
        usage = None if capacity is None else before or slots.new_usage()
        job.runtime.before_write()
        job.runtime.synchronize()
    admission.changing.append(Arrival([key_set], lambda: KeyBatch(slots.keys[:0])))
    try:
        slots.limit(capacity, usage)
        admission.settle()
    except BaseException:
        slots.limit(rules.capacity, before)
        raise
    key_set.rules = rules._replace(capacity=capacity)
    with job.publishing(operation):
        admission.apply()
