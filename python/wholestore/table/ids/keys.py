"""Ids that are any int64, with an owner by their hash."""

import itertools
import math
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import torch

from wholestore.bindings.key_ledger import KeyLedger
from wholestore.bindings.keys import SLOTS_OF_RANK, USE_BITS
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError
from wholestore.exchange.exchange import Exchange
from wholestore.exchange.keys import KeyRouter, numbered, owners_of, refuse_skips
from wholestore.exchange.owners import Owners
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE, Rows
from wholestore.table.ids.directory import Directory
from wholestore.table.ids.ids import Dependent, Distinct, Ids, Listing
from wholestore.table.ids.slots import Follower, KeySlots, SlotColumn
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.cache import Cache, Warmable
from wholestore.table.sources.hashed import HashedSource
from wholestore.table.sources.source import CallPlan, ReadOnly, RowSource

if TYPE_CHECKING:
    from wholestore.table.table import Table


class KeyRules(NamedTuple):
    capacity: int | None
    evict: str
    admit_after: int


Value = TypeVar("Value")

POLICIES = ("lru", "lfu")
MOST_USES = 2**USE_BITS - 1
EVENTS = "inserts", "evictions", "too_rare", "without_room"

_layouts = itertools.count(1)


class _InLedger(Generic[Value]):
    """An attribute that native code reads or counts."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, keys: "Keys", owner: type) -> Value:
        value: Value = getattr(keys.ledger, self._name)
        return value

    def __set__(self, keys: "Keys", value: Value) -> None:
        setattr(keys.ledger, self._name, value)


class Keys:
    """What all keys have in common, as `Ids`."""

    keyed, lowest, bound = True, -(2**63), None
    frozen = False  # whether the table whose keys they are is
    repeated_by = -1  # the last `backward` that repeated a lookup
    changes = _InLedger[int]()
    seed = _InLedger[int]()
    steps = _InLedger[int]()  # of its optimizers
    clock = _InLedger[int]()  # counts the calls that use keys
    uses_since_aging = _InLedger[int]()  # on all ranks, under "lfu"

    def __init__(self, job: Job, rules: KeyRules, seed: int, ledger: KeyLedger) -> None:
        self.job, self.rules, self.ledger, self.seed = job, rules, ledger, seed
        self.layout = next(_layouts)
        self._dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self._ascending: dict[bool, tuple[int, Listing]] = {}  # with the `changes` until then

    @property
    def usage(self) -> SlotColumn | None:
        """With a capacity, for each own key the clock of its last use, above its count of uses."""
        return None

    @property
    def padding(self) -> int | None:
        """A key that training leaves alone."""
        return self.ledger.padding

    @padding.setter
    def padding(self, key: int | None) -> None:
        if key != self.ledger.padding:
            self.ledger.padding = key
            self.tell_dependents()

    @property
    def waiting(self) -> KeySlots | None:
        """This rank's keys that await admission, if any have to."""
        return None

    @property
    def slot_ranges(self) -> Partition:
        return slots_of_ranks(self.job)

    @property
    def capacity(self) -> int | None:
        return self.rules.capacity

    def pad(self, padding_idx: int) -> int:
        key = whole_number("padding_idx", padding_idx, -(2**63), 2**64 - 1)
        key -= (key >= 2**63) * 2**64
        if (known := self.padding) not in (None, key):
            raise InvalidValueError(f"a keyed table has one padding_idx, and this one's is {known}")
        self.padding = key
        return key

    def add_dependent(self, dependent: Dependent) -> None:
        self._dependents.add(dependent)

    def takes_all(self, count: int) -> bool:
        return count <= (self.capacity or count)

    def add_follower(self, follower: Follower) -> None:
        pass

    def initial_rows(self, row: RowFormat) -> Base:
        """A new key has the row that `create_embedding` would give that id."""
        deviation = deviation_of(row)
        return Base(seed=self.seed, deviation=deviation) if deviation else Base()

    @property
    def events(self) -> Counter[str]:
        return Counter({name: getattr(self.ledger, name) for name in EVENTS})

    def raise_capacity(self, capacity: int) -> None:
        """Of keys that have one. No key moves, so lookups may go on."""
        self.rules, self.ledger.capacity = self.rules._replace(capacity=capacity), capacity

    def clear_events(self) -> None:
        for name in EVENTS:
            setattr(self.ledger, name, 0)

    def tell_dependents(self) -> None:
        """After a change to anything that a call prepares: memory, rules or the padding key."""
        self.layout = next(_layouts)
        for dependent in list(self._dependents):
            dependent.forget()

    def directory(self) -> Directory:
        """Of the keys whose rows this rank reaches by itself, with their slots among all."""
        raise NotImplementedError

    def listing(self, whole: bool = False, ascending: bool = False) -> Listing:
        if not ascending:
            return self._all() if whole else self._own()
        if whole not in self._ascending or self._ascending[whole][0] != self.changes:
            self._ascending.pop(whole, None)  # first, so that it makes room
            listing = self.listing(whole)
            assert listing.keys is not None
            keys, places = listing.keys.sort()
            listing = Listing(len(keys), 0, listing.slots_at(places), keys)
            self._ascending[whole] = self.changes, listing
        return self._ascending[whole][1]

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        return self.directory().find(ids)

    def owners_of(self, ids: torch.Tensor) -> torch.Tensor:
        return owners_of(self.job, ids)

    def may_exist(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(ids, dtype=torch.bool)

    def distinct(self, ids: torch.Tensor, owners: Owners, plan: CallPlan | None) -> Distinct:
        runtime = self.job.runtime
        firsts = numbered(runtime, ids)
        positions = (firsts == torch.arange(len(ids), device=ids.device)).nonzero()[:, 0]
        places = torch.empty_like(firsts)
        places[positions] = torch.arange(len(positions), device=ids.device)
        return Distinct(ids[positions], Rows.of(runtime, places).take(firsts), 0)

    def locating(self, by_slot: RowSource) -> RowSource:
        return LocatedSource(self, by_slot)

    def exchange(self, shards: Shards) -> Exchange:
        router = KeyRouter(self.job, shards.meter)
        return Exchange(router.owners, router.route)

    def caching(self, exchanged: RowSource, cache: Cache, row: RowFormat) -> Warmable:
        return HashedSource(exchanged, cache, row)

    def watch(self, cache: Cache) -> None:
        pass

    def end_step(self) -> None:
        pass

    def copy(self, operation: str, placement: Placement) -> tuple[Ids, Placement]:
        from wholestore.table.ids.key_set import KeySet  # which derives from this class

        return KeySet.copy_of(self, operation, placement)

    def check_outside_graphs(self) -> None:
        if self.job.runtime.capturing():
            raise InvalidValueError("a CUDA graph cannot hold a keyed table, whose index moves")

    def _all(self) -> Listing:
        keys, slots = self.directory().entries()
        return Listing(len(keys), 0, slots, keys)

    def _own(self) -> Listing:
        raise NotImplementedError


class LocatedSource(ReadOnly):
    """A key without a row reads as zeros. Writes go through the owners, who insert keys."""

    def __init__(self, keys: Keys, by_slot: RowSource) -> None:
        self._keys, self.by_slot = keys, by_slot

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        keys = self._keys
        refuse_skips(skips)
        keys.check_outside_graphs()
        with keys.job.key_lock("gather"):
            self.by_slot.read(keys.directory().find(ids), out, NEGATIVE, None)


def keys_of(table: "Table") -> Keys:
    keys = table.ids
    assert isinstance(keys, Keys)
    return keys


def slots_of_ranks(job: Job) -> Partition:
    return Partition.even(job.size * SLOTS_OF_RANK, job.size)


def scores_of(numbers: torch.Tensor, policy: str) -> torch.Tensor:
    """From their `usage`. The keys with the lowest go first."""
    if policy == "lru":
        return numbers
    scores: torch.Tensor = (numbers & MOST_USES) << (63 - USE_BITS) | numbers >> USE_BITS
    return scores


def deviation_of(row: RowFormat) -> float:
    """That of the rows that `create_embedding` gives."""
    if not (row.dtype.is_floating_point or row.dtype.is_complex) or row.size == 0:
        return 0
    return float((math.prod(row.shape) * (2 if row.dtype.is_complex else 1)) ** -0.5)
