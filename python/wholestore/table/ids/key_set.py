"""Keys that come and go, which a table and its optimizer's state share."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from wholestore.bindings.key_ledger import end_steps
from wholestore.bindings.keys import SLOTS_OF_RANK
from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome, Vote
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import as_bytes
from wholestore.errors import BackendError, InvalidTypeError, InvalidValueError
from wholestore.exchange.fetch import Locator
from wholestore.memory.neighbours import SharedRows, share_growth
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Place, Placement, choose_placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.ids.directory import Directory, Index
from wholestore.table.ids.fixed_keys import FixedKeys
from wholestore.table.ids.holds import Holds
from wholestore.table.ids.ids import Arrived, Ids, Listing, PrepareWrite
from wholestore.table.ids.keys import KeyRules, Keys, deviation_of
from wholestore.table.ids.slots import Follower, KeySlots, SlotColumn
from wholestore.table.shards.growing import GrowingShards
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.cache import Cache

if TYPE_CHECKING:
    from wholestore.table.table import Table

MOST_WAITING = 2**20

Told = Outcome[list[list[int]]]


def choose_keyed_placement(
    job: Job, operation: str, memory_type: str, location: str | Place
) -> Placement:
    """Collective. "chunked" if the ranks can map each other's rows and index, and may."""
    if isinstance(location, Place):
        return choose_placement(job, operation, memory_type, location)
    mapped = choose_placement(job, operation, "auto", location).mapped
    on_gpus = [peer.gpu is not None for peer in job.peers]
    if mapped and any(on_gpus):  # in whose memory the index lies
        mapped = all(on_gpus) and choose_placement(job, operation, "auto", "cuda").mapped
    mapped &= memory_type not in ("distributed", "hierarchy")
    return Placement("chunked" if mapped else "distributed", location)


class KeySet(Keys):
    """All but the slots and their usage is the same on every rank."""

    def __init__(self, job: Job, rules: KeyRules, seed: int, mapped: bool) -> None:
        """Inside a vote."""
        runtime, on_gpu = job.runtime, isinstance(job.runtime, CudaRuntime)
        if isinstance(runtime, CudaRuntime) and not runtime.backend.shares_memory():
            raise InvalidValueError(
                f"a keyed table grows by mapping memory, which {runtime.device} cannot do; "
                "use init(device='cpu')"
            )
        self._shared = mapped and (job.size > 1 or not on_gpu)  # with ranks, or with workers
        slots = self.slots = KeySlots(job, self._shared)
        super().__init__(job, rules, seed, slots)
        slots.admit_after, slots.by_uses = rules.admit_after, rules.evict == "lfu"
        slots.defers = self._shared and job.size > 1
        slots.after_growth = weakref.WeakMethod(self._follow)
        if rules.capacity is not None:
            slots.limit(rules.capacity, slots.new_usage())
        if rules.admit_after > 1:
            slots.waiting = waiting = KeySlots(job)
            waiting.limit(MOST_WAITING, waiting.new_usage())
        self.counts_known = True  # unless a change was interrupted, until the next one
        self.holds = Holds.of(job)
        self._indexes = SharedRows(job, "device", self.slots.buckets) if self._shared else None
        self._of_ranks: Directory | None = None  # where there are several, and they are mapped
        self._shards: weakref.WeakSet[GrowingShards] = weakref.WeakSet()
        self._rows: Callable[[], GrowingShards | None] = lambda: None  # the table's own
        self._changes_told = 0
        job.gradients.add(self)

    @classmethod
    def copy_of(cls, keys: Keys, operation: str, placement: Placement) -> tuple[Ids, Placement]:
        """Collective. The keys keep their usage. Those that wait for admission begin anew."""
        job = keys.job
        placement = choose_keyed_placement(
            job, operation, placement.memory_type, placement.location
        )
        with job.vote(operation):
            copy, own = cls(job, keys.rules, keys.seed, placement.mapped), keys.listing().keys
        with changing(operation, [copy]):
            assert own is not None
            copy.slots.add(own)
            if keys.usage is not None and copy.usage is not None:
                copy.usage.tensor[: len(own)] = keys.usage.tensor[: len(own)]
                copy.clock, copy.uses_since_aging = keys.clock, keys.uses_since_aging
        return copy, placement

    # As `Ids`.

    @property
    def count(self) -> int:
        return sum(self.slots.counts)

    @property
    def partition(self) -> Partition:
        return Partition.from_counts(self.slots.counts)

    @property
    def usage(self) -> SlotColumn | None:
        return self.slots.usage

    @property
    def waiting(self) -> KeySlots | None:
        return self.slots.waiting

    def add_follower(self, follower: Follower) -> None:
        self.slots.add_follower(follower)

    def directory(self) -> Directory:
        self.check_usable()
        return self._of_ranks or self.slots.directory

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        slots = self.directory().find(ids)
        if self._of_ranks is None and self.job.rank > 0:
            return torch.where(slots < 0, slots, slots + self.job.rank * SLOTS_OF_RANK)
        return slots

    def watch(self, cache: Cache) -> None:
        self.slots.watch(cache)

    def locator(self) -> Locator:
        self.slots.check_intact()
        return self.slots

    def writer(self, vote: Vote, shards: Shards) -> Callable[[Arrived, PrepareWrite], None]:
        from wholestore.table.ids.admission import writer  # which works on this class

        return writer(self, vote, shards.blank())

    def allocate(
        self, operation: str, placement: Placement, row: RowFormat, value: float | None
    ) -> Shards:
        if value is not None:  # only the table's own rows are mapped
            placement = Placement("distributed", placement.location)
        with changing(operation, [self]):
            job, shared = self.job, self._shared and value is None
            column = SlotColumn(job.runtime, placement.location, row, shared, job.size - 1)
            column.value, column.deviation = value or 0, deviation_of(row) if value is None else 0
            self.slots.add_column(column)
            if value:
                self.slots.reset(column)
            self._shards.add(shards := GrowingShards(self.job, placement, column, self.slots))
            if value is None:
                self._rows = weakref.ref(shards)
            self._follow()
        return shards

    def for_worker(self, frozen: bool) -> Callable[[Job], Ids]:
        cause = None if frozen else "its rows may move; freeze() it first"
        if isinstance(self.job.runtime, CudaRuntime):
            cause = "its index lies on a GPU; use no workers"
        elif self._indexes is None:
            cause = "reading it is collective; use no workers"
        if cause or self._indexes is None:
            raise InvalidTypeError(f"a worker process cannot use this keyed table, since {cause}")
        buckets = [index.buckets for index in self.directory().indexes]
        facts = self.rules, self.seed, self.count, self._indexes.for_worker(), buckets
        return functools.partial(FixedKeys.of_ranks, *facts)

    def _own(self) -> Listing:
        self.check_usable()
        return Listing(self.slots.count, self.job.rank * SLOTS_OF_RANK, None, self.slots.keys)

    def check_usable(self) -> None:
        self.slots.check_intact()
        if not self.counts_known:
            raise BackendError(
                "a change to the table's keys was interrupted; call remove([]) on every rank, so "
                "that the ranks count them again"
            )

    # Training.

    def end_step(self) -> None:
        end_steps([self.slots])

    def forget(self) -> None:
        """The ranks were out of step, and have dropped their gradients."""
        self.slots.step_began = 0

    def reseed(self, seed: int, shards: Shards) -> None:
        """Every key gets the row of a new one, and the padding key zeros."""
        self.seed = seed
        shards.renew()
        if self.padding is not None:
            slot = self.slots.find(self.slots.keys.new_tensor([self.padding]))
            zeros = self.job.runtime.empty((1, *shards.row.shape), shards.row.dtype)
            as_bytes(zeros).zero_()
            shards.store(slot := slot[slot >= 0], zeros[: len(slot)])

    # Telling the other ranks of a change.

    def tell(self, vote: Vote) -> Told:
        slots, has_changed = self.slots, self.slots.changes != self._changes_told
        if slots.defers:
            self.job.runtime.synchronize()  # they read without asking, once the vote is over
        has_grown = slots.defers and any(rows and rows.own.unshared for rows in self._mapped())
        waiting = 0 if slots.waiting is None else slots.waiting.count
        news = has_grown, has_changed or slots.untold
        return vote.gather([*news, slots.count, slots.index.buckets, waiting])

    def adopt(self, operation: str, told: Told) -> None:
        """Collective, after the vote."""
        (has_grown, has_changed, held, buckets, waiting), slots = told.value, self.slots
        slots.counts = held
        if slots.waiting is not None:
            slots.waiting.counts = waiting
        if any(has_grown):
            share_growth(self.job, operation, self._mapped())
        if self._indexes is not None and slots.defers:
            known = self._of_ranks and [index.buckets for index in self._of_ranks.indexes]
            if any(has_grown) or buckets != known:
                indexes = list(map(Index, self._indexes.blocks(), buckets))
                self._of_ranks = Directory(self.job.runtime, indexes)
                self._follow()
        if any(has_changed) and self.job.size > 1:
            slots.changes += 1
            slots.expire_caches()
        if not self.counts_known:
            self.tell_dependents()
        self.counts_known, slots.untold, self._changes_told = True, False, slots.changes

    def recover(self) -> None:
        """After a change that has failed, or was cut short before its end."""
        self.counts_known = self.job.size == 1
        self.slots.untold = not self.counts_known
        self.tell_dependents()
        self.slots.spare_anew()
        self.slots.expire_caches()

    def _mapped(self) -> list[SharedRows | None]:
        rows = self._rows()
        return [self._indexes, rows.shared if rows else None]

    def _follow(self) -> None:
        """After memory has grown."""
        for shards in self._shards:
            shards.follow(self.slots.index.room, self.slots.key_column.tensor)
        self.tell_dependents()


def key_set_of(table: "Table") -> KeySet:
    keys = table.ids
    assert isinstance(keys, KeySet)
    return keys


@contextmanager
def changing(operation: str, key_sets: Sequence[KeySet]) -> Iterator[Vote]:
    """A vote after which all ranks know each other's keys, even if it fails.

    The caller is `moving_keys`, unless nothing can read these yet or no key will move.
    """
    job = key_sets[0].job
    try:
        with job.vote(operation) as vote:
            job.runtime.before_write()
            yield vote
            told = [keys.tell(vote) for keys in key_sets]
    except BaseException as error:
        for keys in key_sets:
            keys.recover()
        if isinstance(error, Exception) and job.channel.failure is None:
            with job.vote("counting keys") as vote:
                told = [keys.tell(vote) for keys in key_sets]
            _adopt(operation, key_sets, told)
        raise
    _adopt(operation, key_sets, told)


def _adopt(operation: str, key_sets: Sequence[KeySet], told: Sequence[Told]) -> None:
    try:
        for keys, its in zip(key_sets, told, strict=True):
            keys.adopt(operation, its)
    except BaseException:
        for keys in key_sets:
            keys.recover()
        raise


@contextmanager
def rearranging(operation: str, keys: KeySet) -> Iterator[Vote]:
    """`changing`, for a call that has had no vote of its own before it."""
    with keys.job.moving_keys(operation):
        with keys.job.vote(operation):
            keys.job.runtime.before_write()
            keys.job.runtime.synchronize()
        with changing(operation, [keys]) as vote:
            yield vote
