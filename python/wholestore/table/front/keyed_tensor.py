"""The table whose ids are any 64-bit keys, as users see it."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from wholestore.checks import one_of, seed_bits, whole_number
from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.comm.job import Job
from wholestore.errors import Explaining, InvalidTypeError
from wholestore.exchange.meter import TableStats
from wholestore.memory.placement import Place
from wholestore.table.codecs import Codec, Plain
from wholestore.table.front.arguments import ArrayLike, as_ids, signed_keys
from wholestore.table.front.create import check_shape, draw_seed
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.ids.admission import set_capacity
from wholestore.table.ids.key_set import KeySet, choose_keyed_placement
from wholestore.table.ids.keys import MOST_USES, POLICIES, KeyRules, keys_of
from wholestore.table.ids.membership import contains, remove
from wholestore.table.table import Table, allocate_shards
from wholestore.tracing import traced


@dataclass(frozen=True, kw_only=True)
class KeyStats(TableStats):
    """This rank's `TableStats`, and four counts for the whole table that all ranks share.

    Attributes:
        keys: How many the table holds.
        inserts: Keys that got a row.
        evictions: Keys that lost theirs to make room.
        refusals: Counts a key once for each training lookup that gave it no row, whether it was too
            rare or there was no room.
        local_rows, same_host_rows, remote_rows: As in `TableStats`.
        local_bytes, same_host_bytes, remote_bytes: As in `TableStats`.
        cache_hits, cache_misses: As in `TableStats`.
    """

    keys: int
    inserts: int
    evictions: int
    refusals: int


class KeyedTensor(WholeTensor):
    """A table with a row for each key that it has been given. `create_keyed_tensor` makes one.

    Any int64 or uint64 is a key, and two with the same bits are the same key. A key without a row
    reads as zeros. `scatter`, `scatter_add` and a lookup that takes a gradient insert keys.
    Those calls are collective even where reading is not. `len(t)` is the number of keys.
    """

    __slots__ = ()

    @property
    def capacity(self) -> int | None:
        """The most keys that the whole table holds, if there is a limit."""
        return keys_of(self._table).rules.capacity

    @traced("contains")
    def contains(self, keys: ArrayLike) -> torch.Tensor:
        """Whether each key has a row. Collective if the table is.

        Args:
            keys: This rank's, of any shape.

        Returns:
            A tensor of bool with that shape.
        """
        held = contains(self._table, "contains", lambda: self._checked(keys))
        self._table.runtime.hand_back(keys)
        return held

    @traced("remove")
    def remove(self, keys: ArrayLike) -> None:
        """Collective. Drops every rank's `keys`, with their optimizer state, if they have a row.

        Args:
            keys: This rank's, of any shape.

        Raises:
            InvalidValueError: If the table is frozen.
        """

        def check() -> torch.Tensor:
            self._table.writable()
            return self._checked(keys)

        remove(self._table, check)
        self._table.runtime.hand_back(keys)

    @traced("resize")
    def resize(self, rows: int | None) -> None:
        """Collective. Sets the capacity. Keys that no longer fit are evicted, by the table's rule.

        Args:
            rows: The most keys from now on, or None for no limit.

        Raises:
            InvalidValueError: The table is frozen, or more keys than that await their step.
        """
        job = self._table.job
        with job.section("resize"), job.moving_keys("resize"):
            set_capacity(self._table, rows)

    def freeze(self) -> None:
        """Collective. Refuses all later writes, and keeps the keys as they are."""
        super().freeze()
        keys = keys_of(self._table)
        keys.frozen |= not self._table.is_companion
        keys.tell_dependents()

    def local_keys(self) -> torch.Tensor:
        """A copy of this rank's keys as int64, in the order of the rows of `local()`."""
        with Explaining("local_keys"):
            keys = self._table.ids.listing().keys
            assert keys is not None
            return keys.clone()

    def stats(self, *, reset: bool = False) -> KeyStats:
        """The counts since the table was made, or since the last `reset`. Not collective.

        Args:
            reset: Starts the counts again.
        """
        moved, events = super().stats(reset=reset), keys_of(self._table).events
        stats = KeyStats(
            **asdict(moved),
            keys=len(self),
            inserts=events["inserts"],
            evictions=events["evictions"],
            refusals=events["too_rare"] + events["without_room"],
        )
        if reset:
            keys_of(self._table).clear_events()
        return stats

    def view(self) -> NoReturn:
        """Raises InvalidTypeError, since each rank's rows lie apart."""
        raise _refusal("view", "use local() with local_keys(), or gather()")

    def __contains__(self, key: object) -> NoReturn:
        raise _refusal("`in`", "call contains(keys)")

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        keys = vars(self._table).get("ids")
        return (
            f"KeyedTensor({len(self):,} keys, row_shape={tuple(self.shape[1:])}, "
            f"dtype={self.dtype}, on {self.memory_location}, "
            f"{self._state(f'capacity={keys and keys.rules.capacity}')})"
        )

    def _index(self, index: Any) -> ArrayLike:
        if isinstance(index, slice):
            raise _refusal("a slice", "pass keys, such as local_keys()")
        return super()._index(index)

    def _given(self, ids: ArrayLike) -> ArrayLike:
        return signed_keys(ids)

    def _checked(self, keys: ArrayLike) -> torch.Tensor:
        return as_ids(signed_keys(keys), self._table.runtime, "keys")

    def _prepare_gather(
        self, ids: ArrayLike, out: ArrayLike, dtype: torch.dtype | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super()._prepare_gather(signed_keys(ids), out, dtype)

    def _start(self, read: Callable[[], None], result: torch.Tensor) -> Callable[[], None]:
        """On this thread, since a call that moves keys waits for the runtime's."""
        read()
        return self._table.runtime.start(lambda: None, result)


def front_of(table: Table) -> WholeTensor:
    return (KeyedTensor if table.keyed else WholeTensor)(table)


def given_ids(tensor: WholeTensor, ids: ArrayLike) -> ArrayLike:
    """What a user has passed as its ids, ready for `as_ids`."""
    return tensor._given(ids)  # noqa: SLF001


def hash_keys(strings: Iterable[str | bytes]) -> torch.Tensor:
    """An int64 key for each string, which is the same in every process and release.

    It is the 8-byte BLAKE2b digest of the string's UTF-8, read as a signed big-endian number. Among
    a billion strings, the chance that any two share a key is 3%.

    Args:
        strings: A list, or an array from NumPy, pandas or Arrow. Bytes are hashed as they are.

    Returns:
        A tensor on the host, in one dimension.

    Raises:
        InvalidTypeError: An entry is missing or is no string, or `strings` is a single one.

    Example:
        >>> ws.hash_keys(["85123A", "71053", "85123A"]).unique().shape
        torch.Size([2])
    """
    digests = bytearray()
    with Explaining("hash_keys"):
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise InvalidTypeError(f"pass a list of strings, not one {type(strings).__name__}")
        for place, entry in enumerate(getattr(strings, "to_pylist", lambda: strings)()):
            if not isinstance(entry, str | bytes):
                raise InvalidTypeError(f"entry {place} is {entry!r}, and not a string")
            data = entry.encode() if isinstance(entry, str) else entry
            digests += hashlib.blake2b(data, digest_size=8).digest()
    return torch.from_numpy(np.frombuffer(digests, ">i8").astype(np.int64))


def _refusal(what: str, advice: str) -> InvalidTypeError:
    return InvalidTypeError(f"{what} does not apply to a keyed table; {advice}")


@collective("create_keyed_tensor")
def create_keyed_tensor(
    comm: Communicator,
    memory_location: str | Place,
    dtype: torch.dtype,
    row_shape: int | Iterable[int],
    *,
    capacity: int | None = None,
    evict: str = "lru",
    admit_after: int = 1,
    seed: int | None = None,
) -> KeyedTensor:
    """Collective. An empty table that takes any int64 or uint64 as an id, and grows as keys come.

    Args:
        comm: The ranks that share it. A key's owner comes from its hash.
        memory_location: "cpu", "cuda" or a `Disk`.
        dtype: Of the rows.
        row_shape: Such as `[64]`, or 64.
        capacity: The most keys in the whole table, or None for no limit.
        evict: "lru" evicts the keys that were used longest ago, and "lfu" those used least often.
        admit_after: Training inserts a key once this many steps look it up, and gives zeros before.
        seed: With the key, it decides a row that training inserts, which is normal with the
            variance 1/D. By default it is drawn from rank 0's torch generator.

    Returns:
        A table to gather from and scatter to, or to give to `Embedding` or `EmbeddingBag`.

    Raises:
        MismatchError: If the ranks' arguments differ.

    Example:
        >>> items = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [64]))
        >>> rows = items(torch.tensor([2**62, -7]))
    """
    operation = "create_keyed_tensor"
    job = job_of(comm, operation)
    with job.vote(operation) as vote:
        sizes = [0, *row_shape] if isinstance(row_shape, Iterable) else [0, row_shape]
        _, row = check_shape(job, dtype, sizes, None)
        rules = KeyRules(
            None if capacity is None else whole_number("capacity", capacity, 1),
            one_of("evict", evict, POLICIES),
            whole_number("admit_after", admit_after, 1, MOST_USES),
        )
        seed = None if seed is None else seed_bits(seed)
        vote.signature = f"{dtype}, {list(row.shape)}, {rules}, {seed=}"
        if seed is None:
            drawn = draw_seed(vote)
    seed = drawn.value[0] if seed is None else seed
    return build_keyed(job, operation, "auto", memory_location, Plain(row), rules, seed)


def build_keyed(
    job: Job,
    operation: str,
    memory_type: str,
    location: str | Place,
    codec: Codec,
    rules: KeyRules,
    seed: int,
) -> KeyedTensor:
    """Collective."""
    placement = choose_keyed_placement(job, operation, memory_type, location)
    with job.vote(operation):
        keys = KeySet(job, rules, seed, placement.mapped)
    shards = allocate_shards(job, operation, keys, placement, codec.stored)
    return KeyedTensor(Table(job, keys, shards, codec))
