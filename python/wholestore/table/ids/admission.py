"""Giving rows to the keys that have reached their owners. All ranks agree on who makes room."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from wholestore.bindings.key_group import REMOVE, TRAIN, WRITE, KeyGroup
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.errors import Explaining, InvalidValueError
from wholestore.exchange.exchange import Exchange
from wholestore.exchange.keys import Announcement, KeyBatch, arrived_keys
from wholestore.table.ids.holds import Hold, Holds
from wholestore.table.ids.ids import Arrived, PrepareWrite
from wholestore.table.ids.key_set import KeySet, changing, key_set_of
from wholestore.table.ids.slots import group_of
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table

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
        self.changing: Arrival | None = None
        self.reading: Arrival | None = None  # whose keys are only held
        self.preparing: list[Callable[[], None]] = []  # once the tables have grown, in a vote
        self._group: KeyGroup | None = None

    @classmethod
    def of(cls, job: Job, plan: CallPlan, use: int = TRAIN) -> Self:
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

    def settle(self) -> None:
        """It takes all the memory, and changes no row."""
        job, operation, changing = self._job, self._operation, self.changing
        self._holds.release(self._still_held.value)
        with job.vote(operation) as vote:
            job.runtime.before_write()
            self._read = self.reading and self.reading.batch()
            group = changing and self._survey(changing)
            if group and job.size > 1:
                reports = vote.gather(group.own_reports())
            elif group:
                group.settle()
                group.take_memory()
            self._prepare(vote)
        if changing and group and job.size > 1:
            untold = [changing.key_sets[place] for place in group.hear(reports.value)]
            with Explaining(operation):
                lacks_memory = group.settle()
            _grow(operation, untold)
            if lacks_memory or (untold and self.preparing):
                with job.vote(operation) as vote:
                    group.take_memory()
                    self._prepare(vote)
        self._group, self.preparing = group, []

    def apply(self, blank: object = None) -> None:
        """New rows are zeros in `blank`."""
        group, changing, reading = self._group, self.changing, self.reading
        if group and changing:
            try:
                group.apply(blank)
            except BaseException:
                for key_set in changing.key_sets:
                    key_set.recover()
                raise
            if group.bounded and changing.hold:
                self._holds.add(changing.hold, self._stores, self._batch, True)
        if reading and reading.hold and self._read:
            self._holds.add(reading.hold, list(map(_slots_of, reading.key_sets)), self._read, False)
        self.changing = self.reading = None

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

    def _prepare(self, vote: Vote) -> None:
        self.vote = vote
        for prepare in self.preparing:
            prepare()

    def _survey(self, arrival: Arrival) -> KeyGroup:
        job, runtime, held = self._job, self._job.runtime, list[KeyBatch]()
        self._stores, self._batch = list(map(_slots_of, arrival.key_sets)), arrival.batch()
        group = group_of(runtime, self._stores, job.rank, job.size)
        try:
            if self._use != REMOVE and group.begin(arrival.until_step):
                held += self._holds.batches(runtime, self._stores)
            if self.reading and self._read:  # as when a set has one table in both modes
                places = {key_set: place for place, key_set in enumerate(arrival.key_sets)}
                shared = [places.get(key_set, -1) for key_set in self.reading.key_sets]
                held += [self._read.renumbered(runtime, shared)] if max(shared) >= 0 else []
            group.survey(self._batch, self._use, held)
        except BaseException:
            for store in self._stores:
                store.spare_anew()
            raise
        return group


def _grow(operation: str, key_sets: Sequence[KeySet]) -> None:
    """Collective, for tables whose memory the other ranks map."""
    for first in range(0, len(key_sets), _TABLES_GROWN_AT_ONCE):
        with changing(operation, some := key_sets[first : first + _TABLES_GROWN_AT_ONCE]):
            for key_set in some:
                key_set.slots.reserve(key_set.slots.wanted)


def announce(plan: CallPlan, exchange: Exchange, keys: torch.Tensor) -> Callable[[], KeyBatch]:
    """Sends keys to their owners, and asks for no rows. Returns what gives those that have come."""
    if exchange.owners.job.size == 1:
        return lambda: KeyBatch(keys)
    plan.fetches.append(announcement := Announcement(exchange.route(keys)))
    return functools.partial(arrived_keys, announcement)


def writer(key_set: KeySet, vote: Vote, blank: object) -> Callable[[Arrived, PrepareWrite], None]:
    """As `Ids.writer`. New keys get zeros in `blank`, to which an addition adds."""
    job, operation = key_set.job, vote.operation
    admission = Admission(job, vote, WRITE)

    def write(arrived: Arrived, prepare_write: PrepareWrite) -> None:
        prepared: list[tuple[Arrived, CallPlan]] = []

        def prepare() -> None:
            by_slot = [(job.runtime.empty(keys.shape, torch.int64), rows) for keys, rows in arrived]
            prepared[:] = [(by_slot, plan := CallPlan(admission.vote))]
            prepare_write(by_slot, plan)

        batches = [KeyBatch(keys) for keys, _ in arrived]
        admission.changing = Arrival([key_set], lambda: KeyBatch.joined(batches))
        admission.preparing.append(prepare)
        admission.settle()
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
        key_set = key_set_of(table)
        vote.signature, admission = f"{table.name}, {capacity}", Admission(job, vote, WRITE)
        slots, rules, before = key_set.slots, key_set.rules, key_set.usage
        usage = None if capacity is None else before or slots.new_usage()
        job.runtime.before_write()
        job.runtime.synchronize()
    admission.changing = Arrival([key_set], lambda: KeyBatch(slots.keys[:0]))
    try:
        slots.limit(capacity, usage)
        admission.settle()
    except BaseException:
        slots.limit(rules.capacity, before)
        raise
    key_set.rules = rules._replace(capacity=capacity)
    key_set.tell_dependents()
    with job.publishing(operation):
        admission.apply()
