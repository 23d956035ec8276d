"""Keys that never come or go."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from wholestore.bindings.key_ledger import KeyLedger
from wholestore.checks import MAX_IDS
from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.exchange.fetch import Locator
from wholestore.exchange.keys import owners_of
from wholestore.memory.growing import GrowingRows
from wholestore.memory.neighbours import FileRange, open_in_worker
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.ids.directory import BUCKET, Directory, Index, buckets_for
from wholestore.table.ids.ids import Arrived, Ids, Listing, PrepareWrite
from wholestore.table.ids.keys import KeyRules, Keys
from wholestore.table.shards.in_memory import Shards


class FixedKeys(Keys):
    """Those of read-only rows, which every rank reaches: on disk, attached, or in a worker."""

    def __init__(
        self, job: Job, rules: KeyRules, seed: int, count: int, indexes: Sequence[Index]
    ) -> None:
        super().__init__(job, rules, seed, KeyLedger(job.size))
        self.count, self._directory = count, Directory(job.runtime, indexes)
        self.index_shards: Shards | None = None  # of an attached table, for its workers
        self._listing: Listing | None = None

    @classmethod
    def of(
        cls, job: Job, rules: KeyRules, seed: int, count: int, parts: Iterable[torch.Tensor]
    ) -> "FixedKeys":
        """The parts hold the keys in the order of their slots."""
        if count > MAX_IDS:
            raise InvalidValueError(f"a table on disk has at most {MAX_IDS} keys, not {count}")
        runtime, first = job.runtime, 0
        memory = GrowingRows(runtime, "device", BUCKET)
        memory.reserve(buckets_for(count))
        index = Index(memory.block, len(memory.tensor))
        for keys in parts:
            index.insert(runtime, runtime.upload(keys), first)
            first += len(keys)
        runtime.synchronize()
        return cls(job, rules, seed, count, [index])

    @classmethod
    def attached(
        cls, rules: KeyRules, seed: int, count: int, index: Callable[[Job], Shards], job: Job
    ) -> "FixedKeys":
        """`index` maps the buckets, as a table's rows."""
        shards = index(job)
        keys = cls(job, rules, seed, count, [Index(shards.blocks()[0], shards.slots.rows)])
        keys.index_shards = shards
        return keys

    @classmethod
    def of_ranks(
        cls,
        rules: KeyRules,
        seed: int,
        count: int,
        files: Sequence[FileRange | None],
        buckets: Sequence[int],
        job: Job,
    ) -> "FixedKeys":
        """In a worker."""
        return cls(job, rules, seed, count, list(map(Index, open_in_worker(job, files), buckets)))

    @functools.cached_property
    def partition(self) -> Partition:
        owners = owners_of(self.job, self._directory.entries()[0])
        return Partition.from_counts(owners.bincount(minlength=self.job.size).tolist())

    def directory(self) -> Directory:
        return self._directory

    def locator(self) -> Locator:
        raise AssertionError("no call goes to the owners")

    def writer(self, vote: Vote, shards: Shards) -> Callable[[Arrived, PrepareWrite], None]:
        raise AssertionError("no call goes to the owners")

    def allocate(
        self, operation: str, placement: Placement, row: RowFormat, value: float | None
    ) -> Shards:
        raise AssertionError("a read-only table has no optimizer")

    def for_worker(self, frozen: bool) -> Callable[[Job], Ids]:
        if self.index_shards is None:
            raise InvalidTypeError("a worker process cannot use a keyed table on disk")
        facts = self.rules, self.seed, self.count, self.index_shards.for_worker()
        return functools.partial(FixedKeys.attached, *facts)

    def _own(self) -> Listing:
        if self._listing is None:
            keys, slots = self._directory.entries()
            own = owners_of(self.job, keys) == self.job.rank
            slots, order = slots[own].sort()
            self._listing = Listing(len(slots), 0, slots, keys[own][order])
        return self._listing
