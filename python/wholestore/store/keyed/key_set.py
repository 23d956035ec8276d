"""Keys that come and go, which a table and its optimizer's state share."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from wholestore.bindings.keys import SLOTS_OF_RANK
from wholestore.bindings.rows import fill_normal
from wholestore.checks import MAX_IDS
from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome, Vote
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import BackendError, InvalidTypeError, InvalidValueError
from wholestore.exchange.keys import KeyExchange, KeyOwners
from wholestore.exchange.ways import Exchange
from wholestore.memory.neighbours import SharedRows, share_growth
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement, choose_placement
from wholestore.memory.row_format import BYTES, RowFormat, element_of
from wholestore.memory.rows import NEGATIVE, Rows
from wholestore.store.cache import Cache
from wholestore.store.ids import Arrived, Ids, Listing, PrepareWrite
from wholestore.store.keyed.directory import Directory, Index
from wholestore.store.keyed.holds import Holds
from wholestore.store.keyed.keys import FixedKeys, KeyRules, Keys
from wholestore.store.keyed.shards import GrowingShards
from wholestore.store.keyed.slots import Column, Initial, KeySlots, zeros
from wholestore.store.keyed.usage import Usage, Waiting
from wholestore.store.shards import Shards

Told = list[Outcome[list[int]]]


def choose_keyed_placement(job: Job, operation: str, memory_type: str, location: str) -> Placement:
    """Collective. "chunked" if the ranks can map each other's rows and index, and may."""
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
        super().__init__(job, rules, seed)
        self._shared = mapped and (job.size > 1 or not on_gpu)  # with ranks, or with workers
        self.slots = KeySlots(runtime, MAX_IDS, self._shared)
        self.usage = None if rules.capacity is None else Usage(self.slots, rules.evict)
        self.waiting = Waiting(runtime) if rules.admit_after > 1 else None
        self.partition = self.waiting_partition = Partition.even(0, job.size)
        self.counts_known = True  # unless a change was interrupted, until the next one
        self.holds = Holds()
        self.step_began: int | None = None  # the clock of the first lookup that awaits a step
        self._indexes = SharedRows(job, "device", self.slots.buckets) if self._shared else None
        self._of_ranks: Directory | None = None  # where there are several, and they are mapped
        self._shards: weakref.WeakSet[GrowingShards] = weakref.WeakSet()
        self._rows: Callable[[], GrowingShards | None] = lambda: None  # the table's own
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._moves_seen = self._changes_told = 0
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
                copy.usage.column.tensor[: len(own)] = keys.usage.column.tensor[: len(own)]
                copy.clock, copy.uses_since_aging = keys.clock, keys.uses_since_aging
        return copy, placement

    # As `Ids`.

    @property
    def count(self) -> int:
        return self.partition.rows

    def directory(self) -> Directory:
        self.check_usable()
        return self._of_ranks or self.slots.directory

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        slots = self.directory().find(ids)
        if self._of_ranks is None and self.job.rank > 0:
            return torch.where(slots < 0, slots, slots + self.job.rank * SLOTS_OF_RANK)
        return slots

    def exchange(self, shards: Shards) -> Exchange:
        weak = weakref.proxy(self)  # steps remember an exchange, and must not keep the keys
        return KeyExchange(KeyOwners(self.job, shards.meter), lambda k: weak.trained_slots(k))

    def watch(self, cache: Cache) -> None:
        self._caches.add(cache)

    def serve(self, ids: torch.Tensor, read: Callable[[torch.Tensor, int], None]) -> None:
        with self.job.key_lock("gather"):
            read(self.slots.find(ids, ids), NEGATIVE)

    def writer(self, vote: Vote, shards: Shards) -> Callable[[Arrived, PrepareWrite], None]:
        from wholestore.store.keyed.admission import writer  # which works on this class

        assert isinstance(shards, GrowingShards)
        return writer(self, vote, shards.column)

    def allocate(
        self, operation: str, placement: Placement, row: RowFormat, value: float | None
    ) -> Shards:
        initial: Initial = (lambda rows, _: rows.fill_(value)) if value else zeros
        if value is None:
            initial = self._normal_rows(row)
        else:  # only the table's own rows are mapped
            placement = Placement("distributed", placement.location)
        with changing(operation, [self]):
            shared = self._shared and value is None
            column = self.slots.column(placement.location, row, initial, shared)
            if value:
                self.slots.reset(column)
            self._shards.add(shards := GrowingShards(self.job, placement, column))
            if value is None:
                self._rows = weakref.ref(shards)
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

    def tick(self, until_step: bool) -> int:
        """Begins a call. Returns the clock at which its optimizer's step began."""
        self.clock += 1
        if until_step and self.step_began is None:
            self.step_began = self.clock
        return self.step_began if until_step and self.step_began else self.clock

    def end_step(self) -> None:
        self.step_began, self.steps = None, self.steps + 1

    def forget(self) -> None:
        """The ranks were out of step, and have dropped their gradients."""
        self.holds, self.step_began = Holds(), None

    def drop(self, slots: torch.Tensor) -> None:
        """Inside `changing`, for distinct slots."""
        if self.usage is not None:
            self.holds.note_dropped(self.usage, slots)
        self.slots.drop(slots)

    def reseed(self, seed: int, column: Column) -> None:
        """Every key gets the row of a new one, and the padding key zeros."""
        self.seed = seed
        self.slots.reset(column)
        if self.padding is not None:
            slot = self.slots.find(self.slots.keys.new_tensor([self.padding]))
            column.reset(slot := slot[slot >= 0], slot, zeros, column.buffer(1))

    def trained_slots(self, keys: torch.Tensor) -> tuple[torch.Tensor, int]:
        """And the number of slots."""
        slots = self.slots.find(keys)
        if self.padding is not None:
            slots.masked_fill_(keys.long() == self.padding, -1)
        return slots, self.slots.count

    def _normal_rows(self, row: RowFormat) -> Initial:
        """Those that `create_embedding` gives for the same seed and ids."""
        if not (row.dtype.is_floating_point or row.dtype.is_complex) or row.size == 0:
            return zeros
        deviation = (math.prod(row.shape) * (2 if row.dtype.is_complex else 1)) ** -0.5
        return functools.partial(self._fill_normal, deviation)

    def _fill_normal(self, deviation: float, rows: torch.Tensor, keys: torch.Tensor) -> None:
        runtime, narrow = self.job.runtime, element_of(rows.dtype) == BYTES
        floats = runtime.empty(rows.shape, torch.float32) if narrow else rows
        view = Rows.of(runtime, floats).view
        view.row_ids = keys
        fill_normal(runtime.backend, view, self.seed, 0, deviation)
        if narrow:
            rows.copy_(floats)

    # Telling the other ranks of a change.

    def tell(self, vote: Vote) -> Told:
        slots, size, has_peers = self.slots, self.job.size, self._shared and self.job.size > 1
        if has_peers and slots.changes != self._changes_told:
            self.job.runtime.synchronize()  # they read without asking, once the vote is over
        has_grown = has_peers and any(rows and rows.own.unshared for rows in self._mapped())
        told = [vote.greatest(has_grown, slots.changes != self._changes_told)]
        told += (
            vote.send_counts([slots.count] * size),
            vote.send_counts([slots.index.buckets] * size),
        )
        if self.waiting is not None:
            told.append(vote.send_counts([self.waiting.slots.count] * size))
        return told

    def adopt(self, operation: str, told: Told) -> None:
        """Collective, after the vote."""
        news, held, buckets, *waiting = told
        has_grown, has_changed = news.value
        for counts in waiting:
            self.waiting_partition = Partition.from_counts(counts.value)
        if not (has_grown or has_changed) and self.counts_known:
            return
        if has_grown:
            share_growth(self.job, operation, self._mapped())
        if self._indexes is not None and self.job.size > 1:
            known = self._of_ranks and [index.buckets for index in self._of_ranks.indexes]
            if has_grown or buckets.value != known:
                indexes = list(map(Index, self._indexes.blocks(), buckets.value))
                self._of_ranks = Directory(self.job.runtime, indexes)
                self.job.runtime.synchronize()  # for other streams
        self._follow(Partition.from_counts(held.value))
        self.counts_known, self._changes_told = True, self.slots.changes

    def recover(self) -> None:
        """After a change that has failed, this rank's records agree with its slots again."""
        self.counts_known = self.job.size == 1
        if self.waiting is not None:
            self.waiting.usage.forget_candidates()
            self.waiting_partition = self._with_own(self.waiting_partition, self.waiting.slots)
        if self.usage is not None:
            self.usage.forget_candidates()
        self.holds.count_again()
        self._follow(self._with_own(self.partition, self.slots))

    def _mapped(self) -> list[SharedRows | None]:
        rows = self._rows()
        return [self._indexes, rows.shared if rows else None]

    def _with_own(self, partition: Partition, slots: KeySlots) -> Partition:
        counts = partition.counts
        counts[self.job.rank] = slots.count
        return Partition.from_counts(counts)

    def _follow(self, partition: Partition) -> None:
        self.partition, keys = partition, self.slots.keys
        for shards in self._shards:
            shards.follow()
            shards.own.view.row_ids = keys
        self.changes, self._ascending = self.changes + 1, {}
        if self.job.size > 1 or self.slots.moves != self._moves_seen:
            for cache in self._caches:
                cache.expire()
        self._moves_seen = self.slots.moves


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
