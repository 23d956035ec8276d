"""The first part of a table: who owns an id, and which slot holds its row.

Slots are numbered across all ranks. Among them, and never among ids, -1 stands for no row.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

from wholestore.comm.job import Job
from wholestore.comm.vote import Vote
from wholestore.exchange.exchange import Exchange
from wholestore.exchange.fetch import Locator
from wholestore.exchange.owners import Owners
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.table.shards.in_memory import Shards
from wholestore.table.shards.paged.base import Base
from wholestore.table.sources.cache import Cache, Warmable
from wholestore.table.sources.source import CallPlan, RowSource

if TYPE_CHECKING:
    from wholestore.table.ids.slots import Follower


# Ids that have reached their owner, or their slots in its shard, each with its values.
Arrived = Sequence[tuple[torch.Tensor, torch.Tensor]]
PrepareWrite = Callable[[Arrived, CallPlan], None]


class Listing(NamedTuple):
    """Some of a table's ids, which have places from 0 on."""

    size: int
    first: int = 0  # the first slot, where they lie side by side
    slots: torch.Tensor | None = None  # where they do not
    keys: torch.Tensor | None = None  # where an id is not its slot

    def slots_at(self, places: torch.Tensor) -> torch.Tensor:
        return places + self.first if self.slots is None else self.slots[places]

    def ids_at(self, places: torch.Tensor) -> torch.Tensor:
        return self.slots_at(places) if self.keys is None else self.keys[places]

    def ids_in(self, start: int, stop: int) -> range | torch.Tensor:
        if self.keys is None:
            return range(self.first + start, self.first + stop)
        return self.keys[start:stop]

    def places_of(self, ids: torch.Tensor) -> torch.Tensor:
        """In a listing whose ids ascend, and has some. One that it lacks gets a negative place."""
        if self.keys is None:
            return ids - self.first
        places = torch.searchsorted(self.keys, ids).clamp_(max=self.size - 1)
        return places.masked_fill_(self.keys[places] != ids, -1)


class Distinct(NamedTuple):
    """Each of a call's ids once, so that its row is read once."""

    ids: torch.Tensor
    places: torch.Tensor  # among those, of each id of the call
    skips: int  # with which a source reads them


class Dependent(Protocol):
    """Keeps something that it has prepared from a table's parts."""

    def forget(self) -> None: ...


class Ids(Protocol):
    keyed: bool  # whether any int64 is an id, and a write may add one
    lowest: int  # of the ids that are more than padding
    changes: int  # counts the calls that have added or removed some
    clock: int  # counts those that have noted their use

    @property
    def count(self) -> int: ...

    @property
    def partition(self) -> Partition:
        """How many each rank owns."""

    @property
    def slot_ranges(self) -> Partition:
        """The slots that each rank may come to fill."""

    @property
    def capacity(self) -> int | None:
        """The most that it may have, where ids come and go and are limited."""

    @property
    def bound(self) -> int | None:
        """The limit that kernels check, unless every int64 is an id."""

    @property
    def padding(self) -> int | None:
        """An id that all training leaves alone. Among numbered rows each lookup has its own."""

    def pad(self, padding_idx: int) -> int:
        """The id that a module's `padding_idx` stands for. It may become the `padding`."""

    def add_dependent(self, dependent: Dependent) -> None:
        """It is told to forget what it has prepared when rows or their index move in memory."""

    def takes_all(self, count: int) -> bool:
        """Whether a load of so many rows leaves it with just those."""

    def add_follower(self, follower: "Follower") -> None:
        """It hears of the ids that come and go."""

    def initial_rows(self, row: RowFormat) -> Base:
        """What a table's rows are until they are written."""

    def listing(self, whole: bool = False, ascending: bool = False) -> Listing:
        """This rank's ids, or on a mapped table all ranks'."""

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        """Of ids whose rows this rank reaches by itself."""

    def owners_of(self, ids: torch.Tensor) -> torch.Tensor: ...

    def may_exist(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether each is more than padding. It raises for one that is out of range."""

    def distinct(self, ids: torch.Tensor, owners: Owners, plan: CallPlan | None) -> Distinct:
        """Each of a call's flat ids once. The `owners` are those of the table's exchange."""

    def locating(self, by_slot: RowSource) -> RowSource:
        """A source by id, which needs no other rank."""

    def exchange(self, shards: Shards) -> Exchange: ...

    def caching(self, exchanged: RowSource, cache: Cache, row: RowFormat) -> Warmable:
        """Puts a cache in front of a source by id."""

    def watch(self, cache: Cache) -> None:
        """Expires it whenever rows change their slots."""

    def locator(self) -> Locator | None:
        """Inside a vote. What finds the slots of the ids that reach this rank, unless they are."""

    def writer(self, vote: Vote, shards: Shards) -> Callable[[Arrived, PrepareWrite], None]:
        """Inside a write's first vote. What it returns writes at all owners, or at none."""

    def end_step(self) -> None:
        """An optimizer has used up the gradients of the lookups so far."""

    def copy(self, operation: str, placement: Placement) -> tuple["Ids", Placement]:
        """Collective. The same ids for a new table, and the nearest placement that they allow."""

    def allocate(
        self, operation: str, placement: Placement, row: RowFormat, value: float | None
    ) -> Shards:
        """Collective. Memory for rows full of `value`, or with None a table's own, to be filled."""

    def for_worker(self, frozen: bool) -> Callable[[Job], "Ids"]:
        """What makes them in another process. It can be pickled."""
