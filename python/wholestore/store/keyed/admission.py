"""Giving rows to the keys that have reached their owners. All ranks agree on who makes room."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from wholestore.checks import whole_number
from wholestore.comm.vote import Outcome, Vote
from wholestore.errors import InvalidValueError
from wholestore.exchange.keys import distinct
from wholestore.store.ids import Arrived, PrepareWrite
from wholestore.store.keyed.holds import Hold
from wholestore.store.keyed.key_set import KeySet, changing
from wholestore.store.keyed.slots import Column
from wholestore.store.keyed.usage import Usage
from wholestore.store.source import Plan, afterwards
from wholestore.store.table import Table

# Under "lfu", counts are halved after this many uses for each key of the capacity, or of this many.
_USES_IN_A_PERIOD, _LEAST_AGED = 10, 1000

Parts = Callable[[], Sequence[torch.Tensor]]  # the keys that this rank owns, once they are here


@dataclass
class _Lookups:
    """One call's, of one table."""

    parts: list[Parts] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)

    def keys(self) -> torch.Tensor:
        parts = [part.view(-1).long() for each in self.parts for part in each()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Admission:
    """Made inside a call's first vote. It is of lookups, unless a column is `written`."""

    def __init__(self, key_set: KeySet, vote: Vote, written: Column | None = None) -> None:
        key_set.check_outside_graphs()
        key_set.slots.check_intact()
        self.key_set, self._written = key_set, written
        self.inserting, self.reading = _Lookups(), _Lookups()
        self.until_step = False  # whether an optimizer's step will follow
        self._still_held = key_set.holds.ask(vote)
        self._held = key_set.count
        self._evicted = self._without_room = self._too_rare = 0

    def release(self) -> None:
        """After that vote."""
        self.key_set.holds.release(self._still_held.value)

    def find_read(self) -> None:
        self._read = distinct(self.key_set.job.runtime, self.reading.keys())

    def hold_read(self) -> None:
        """Once no rank can fail, since all must list the same lookups."""
        self.key_set.holds.add(self.reading.holds, self._read, False)

    def ask_for_room(self, vote: Vote) -> None:
        self._find_new()
        self._asked = self._tell(vote, len(self._new))
        self._evictable = self._tell(vote, self.key_set.slots.count - self.key_set.holds.spared)
        self._uses = self._tell(vote, len(self._keys))

    def prepare(self) -> None:
        """It takes all the memory, and changes no row."""
        key_set, usage = self.key_set, self.key_set.usage
        if usage is None:
            self._find_new()
            new, victims = self._new, self._new[:0]
        else:
            admitted, evicted = self._share_room()
            new = self._new[:admitted]
            victims = usage.victims(evicted, self._spared_from, key_set.holds.spared)
            usage.note_new(new, key_set.clock)
        self._change = key_set.slots.prepare(victims, new) if len(new) or len(victims) else None
        if key_set.waiting is not None and len(new):
            key_set.waiting.forget(new)

    def apply(self, vote: Vote) -> None:
        key_set = self.key_set
        if self._change is not None:
            key_set.slots.apply(self._change, self._written)
            key_set.holds.spared += len(self._change.added)
        self._all_too_rare = self._tell(vote, self._too_rare)

    def conclude(self) -> None:
        key_set, (capacity, policy, _) = self.key_set, self.key_set.rules
        events = key_set.events
        events["inserts"] += key_set.count - self._held + self._evicted
        events["evictions"] += self._evicted
        events["without_room"] += self._without_room
        events["too_rare"] += sum(self._all_too_rare.value)
        if key_set.usage is None or capacity is None:
            return
        if self.inserting.holds:
            key_set.holds.add(self.inserting.holds, self._keys, True)
        key_set.uses_since_aging += sum(self._uses.value) * (policy == "lfu")
        if key_set.uses_since_aging >= _USES_IN_A_PERIOD * max(capacity, _LEAST_AGED):
            key_set.uses_since_aging = 0
            key_set.usage.halve_counts()

    def _find_new(self) -> None:
        key_set, runtime, usage = self.key_set, self.key_set.job.runtime, self.key_set.usage
        keys, step_began = self.inserting.keys(), key_set.tick(self.until_step)
        if usage is None:
            new = keys[key_set.slots.find(keys) < 0]
            new = distinct(runtime, new) if len(new) else new
        else:
            self._spared_from = key_set.holds.spare(key_set.slots, usage, key_set.clock)
            slots = key_set.slots.find(keys := distinct(runtime, keys))
            key_set.holds.use(usage, slots[slots >= 0], key_set.clock)
            self._keys, new = keys, keys[slots < 0]
        if self._written is None and key_set.padding is not None:
            new = new[new != key_set.padding]
        if self._written is None and key_set.waiting is not None and len(new):
            seen = key_set.waiting.count(new, key_set.clock, step_began)
            new = new[seen >= key_set.rules.admit_after]
            self._too_rare = len(seen) - len(new)
        self._new = new

    def _share_room(self) -> tuple[int, int]:
        """How many keys this rank inserts, and how many it evicts."""
        capacity, rank = self.key_set.rules.capacity, self.key_set.job.rank
        assert capacity is not None
        asked, evictable = self._asked.value, self._evictable.value
        self._held = self.key_set.count
        room = capacity - self._held + sum(evictable)
        if room < 0:
            raise InvalidValueError(
                f"{capacity - room} keys await their gradients' step, which a capacity of "
                f"{capacity} cannot hold"
            )
        if self._written is not None and sum(asked) > room:
            raise InvalidValueError(
                f"{sum(asked)} keys are new, but a capacity of {capacity} has room for {room} "
                "beside those in use; nothing was written"
            )
        admitted = min(room, sum(asked))
        self._without_room = sum(asked) - admitted
        if self._without_room and not self.key_set.events["without_room"]:
            warnings.warn(
                f"wholestore: the lookups of one step use more keys than the capacity, {capacity}; "
                "those without a row read as zeros and are not trained",
                stacklevel=2,
            )
        self._evicted = max(0, self._held + admitted - capacity)
        return shares(admitted, asked)[rank], shares(self._evicted, evictable)[rank]

    def _tell(self, vote: Vote, number: int) -> Outcome[list[int]]:
        return vote.send_counts([number] * self.key_set.job.size)


def _ask_for_room(operation: str, admissions: Sequence[_Admission]) -> None:
    if not (bounded := [each for each in admissions if each.key_set.usage is not None]):
        return
    for admission in bounded:
        admission.release()
    if reading := [each for each in bounded if each.reading.parts]:
        with reading[0].key_set.job.vote(operation):
            for admission in reading:
                admission.find_read()
        for admission in reading:
            admission.hold_read()
    if inserting := [each for each in bounded if each.inserting.parts]:
        with changing(operation, [each.key_set for each in inserting]) as vote:
            for admission in inserting:
                admission.ask_for_room(vote)


class _Admissions(dict[KeySet, _Admission]):
    """Those of one call's lookups. They take one vote, or two if a table has a capacity."""

    def __init__(self, operation: str) -> None:
        self._operation = operation

    def __call__(self) -> None:
        _ask_for_room(self._operation, list(self.values()))
        if inserting := [each for each in self.values() if each.inserting.parts]:
            with changing(self._operation, [each.key_set for each in inserting]) as vote:
                for admission in inserting:
                    admission.prepare()
                    admission.apply(vote)
            for admission in inserting:
                admission.conclude()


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
    key_set = table.ids
    assert isinstance(key_set, KeySet)
    if not isinstance(plan.once_ids_arrive, _Admissions):
        plan.once_ids_arrive = _Admissions(plan.vote.operation)
    if key_set not in (admissions := plan.once_ids_arrive):
        admissions[key_set] = _Admission(key_set, plan.vote)
    admission = admissions[key_set]
    admission.until_step |= inserts and until_step
    lookups = admission.inserting if inserts else admission.reading
    lookups.holds.append(hold)
    plan.vote.signature += "inserting into " if inserts else "training "
    if table.job.size == 1:
        source = table.source
        lookups.parts.append(lambda: [keys])
        afterwards(plan, lambda: source.read(keys, out, 0, None))
    else:
        lookups.parts.append(table.at_owners.fetch(keys, out, 0, plan).arrived)


def writer(key_set: KeySet, vote: Vote, column: Column) -> Callable[[Arrived, PrepareWrite], None]:
    """As `Ids.writer`. New keys get zeros in the column, to which an addition adds."""
    admission, operation = _Admission(key_set, vote, column), vote.operation
    runtime = key_set.job.runtime

    def prepared(vote: Vote, arrived: Arrived, prepare: PrepareWrite) -> Callable[[Vote], None]:
        """It takes all the memory, so that no rank changes a row unless all can."""
        admission.prepare()
        by_slot = [(runtime.empty(keys.shape, torch.int64), rows) for keys, rows in arrived]
        prepare(by_slot, plan := Plan(vote))

        def carry_out(vote: Vote) -> None:
            admission.apply(vote)
            for (keys, _), (slots, _) in zip(arrived, by_slot, strict=True):
                key_set.slots.find(keys, slots)
            plan.start()()

        return carry_out

    def write(arrived: Arrived, prepare: PrepareWrite) -> None:
        admission.inserting.parts.append(lambda: [keys for keys, _ in arrived])
        _ask_for_room(operation, [admission])
        if key_set.job.size == 1:  # which need not hear that the others are ready
            with changing(operation, [key_set]) as vote:
                prepared(vote, arrived, prepare)(vote)
        else:
            with changing(operation, [key_set]) as vote:
                carry_out = prepared(vote, arrived, prepare)
            with changing(operation, [key_set]) as vote:
                carry_out(vote)
                runtime.synchronize()  # for those who read these rows without asking
        admission.conclude()

    return write


def set_capacity(table: Table, capacity: int | None) -> None:
    """Collective, while `moving_keys`. Keys that no longer fit are evicted as for new ones."""
    job, operation = table.job, "resize"
    with job.vote(operation) as vote:
        table.writable()
        capacity = None if capacity is None else whole_number("rows", capacity, 1)
        key_set = table.ids
        assert isinstance(key_set, KeySet)
        vote.signature, admission = f"{table.name}, {capacity}", _Admission(key_set, vote)
        usage = None if capacity is None else key_set.usage
        if capacity is not None and usage is None:
            usage = Usage(key_set.slots, key_set.rules.evict)
        job.runtime.before_write()
        job.runtime.synchronize()
    before = key_set.rules, key_set.usage
    key_set.rules, key_set.usage = key_set.rules._replace(capacity=capacity), usage
    if usage is None:
        key_set.forget()
        return
    admission.inserting.parts.append(lambda: [key_set.slots.keys[:0]])
    admissions = _Admissions(operation)
    admissions[key_set] = admission
    try:
        admissions()
    except BaseException:
        key_set.rules, key_set.usage = before
        raise


def shares(total: int, limits: list[int]) -> list[int]:
    """In proportion to the limits, whose sum is at least `total`."""
    parts = [divmod(total * limit, sum(limits) or 1) for limit in limits]
    found = [whole for whole, _ in parts]
    for rank in sorted(range(len(parts)), key=lambda r: -parts[r][1])[: total - sum(found)]:
        found[rank] += 1
    return found
