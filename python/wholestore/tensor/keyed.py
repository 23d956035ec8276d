"""The table whose ids are any 64-bit keys, as users see it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import torch

from wholestore.checks import one_of, seed_bits, whole_number
from wholestore.comm.collective import collective
from wholestore.comm.communicator import Communicator, job_of
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.exchange.meter import TableStats
from wholestore.memory.placement import choose_placement
from wholestore.memory.row_format import RowFormat
from wholestore.store.contents import Contents
from wholestore.store.keyed.key_set import KeyRules, KeySet
from wholestore.store.keyed.membership import ask_owners
from wholestore.store.keyed.table import KeyedTable, normal_rows
from wholestore.store.keyed.usage import MOST_USES, POLICIES
from wholestore.tensor.arguments import ArrayLike, as_ids, signed_keys
from wholestore.tensor.create import check_shape, draw_seed
from wholestore.tensor.whole_tensor import WholeTensor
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
        cache_hits, cache_misses: 0, since a keyed table has no cache.
    """

    keys: int
    inserts: int
    evictions: int
    refusals: int


class KeyedTensor(WholeTensor):
    """A table with a row for each key that it has been given. `create_keyed_tensor` makes one.

    Any int64 or uint64 is a key, and two with the same bits are the same key. A key without a row
    reads as zeros. `scatter`, `scatter_add` and a lookup that takes a gradient insert keys.
    `len(t)` is the number of keys, and is not collective.
    """

    __slots__ = ()
    _table: KeyedTable

    @property
    def capacity(self) -> int | None:
        """The most keys that the whole table holds, if there is a limit."""
        return self._table.key_set.rules.capacity

    @traced("contains")
    def contains(self, keys: ArrayLike) -> torch.Tensor:
        """Collective. Whether each key has a row.

        Args:
            keys: This rank's, of any shape.

        Returns:
            A tensor of bool with that shape.
        """
        return self._ask("contains", keys, removes=False)

    @traced("remove")
    def remove(self, keys: ArrayLike) -> None:
        """Collective. Drops every rank's `keys`, with their optimizer state, if they have a row.

        Args:
            keys: This rank's, of any shape.

        Raises:
            InvalidValueError: If the table is frozen.
        """
        self._ask("remove", keys, removes=True)

    def local_keys(self) -> torch.Tensor:
        """A copy of this rank's keys as int64, in the order of the rows of `local()`."""
        with Explaining("local_keys"):
            return self._table.key_set.slots.keys.clone()

    def stats(self, *, reset: bool = False) -> KeyStats:
        """The counts since the table was made, or since the last `reset`. Not collective.

        Args:
            reset: Starts the counts again.
        """
        moved, events = super().stats(reset=reset), self._table.key_set.events
        stats = KeyStats(
            **asdict(moved),
            keys=len(self),
            inserts=events["inserts"],
            evictions=events["evictions"],
            refusals=events["too_rare"] + events["without_room"],
        )
        if reset:
            events.clear()
        return stats

    def view(self) -> NoReturn:
        """Raises InvalidTypeError, since each rank's rows lie apart."""
        raise _refusal("view", "use local() with local_keys(), or gather()")

    def clone(self) -> NoReturn:
        """Raises InvalidTypeError."""
        raise _refusal("clone", "scatter local() by local_keys() into a new one")

    def quantize(self, format: str) -> NoReturn:
        """Raises InvalidTypeError.

        Args:
            format: Is not read.
        """
        raise _refusal("quantize", "copy its rows with from_local(comm, t.local()) first")

    def set_cache_policy(self, policy: object) -> NoReturn:
        """Raises InvalidTypeError.

        Args:
            policy: Is not read.
        """
        raise _refusal("set_cache_policy", "it has no cache")

    def warm(self, ids: ArrayLike) -> NoReturn:
        """Raises InvalidTypeError.

        Args:
            ids: Is not read.
        """
        raise _refusal("warm", "it has no cache")

    def __contains__(self, key: object) -> NoReturn:
        raise _refusal("`in`", "call contains(keys) on every rank")

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        state = "closed" if self._table.closed else f"capacity={self.capacity}"
        return (
            f"KeyedTensor({len(self):,} keys, row_shape={tuple(self.shape[1:])}, "
            f"dtype={self.dtype}, on {self.memory_location}, {state}{', frozen' * self.frozen})"
        )

    def _index(self, index: Any) -> ArrayLike:
        if isinstance(index, slice):
            raise _refusal("a slice", "pass keys, such as local_keys()")
        return super()._index(index)

    def _prepare_gather(
        self, contents: Contents, ids: ArrayLike, out: ArrayLike, dtype: torch.dtype | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super()._prepare_gather(contents, signed_keys(ids), out, dtype)

    def _write(
        self, operation: str, values: ArrayLike, ids: ArrayLike, exchanges: bool, **options: bool
    ) -> None:
        super()._write(operation, values, signed_keys(ids), True, **options)

    def _ask(self, operation: str, keys: ArrayLike, removes: bool) -> torch.Tensor:
        table = self._table

        def check() -> torch.Tensor:
            if removes:
                table.writable()
            return as_ids(signed_keys(keys), table.runtime, "keys")

        held = ask_owners(table, operation, check, removes)
        table.runtime.hand_back(keys)
        return held


def _refusal(what: str, advice: str) -> InvalidTypeError:
    return InvalidTypeError(f"{what} does not apply to a keyed table; {advice}")


@collective("create_keyed_tensor")
def create_keyed_tensor(
    comm: Communicator,
    memory_location: str,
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
        memory_location: "cpu" or "cuda".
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
    return build_keyed(job, operation, memory_location, row, rules, seed)


def build_keyed(
    job: Job, operation: str, location: str, row: RowFormat, rules: KeyRules, seed: int
) -> KeyedTensor:
    """Collective."""
    choose_placement(job, operation, "distributed", location)
    with job.vote(operation):
        if isinstance(job.runtime, CudaRuntime) and not job.runtime.backend.shares_memory():
            raise InvalidValueError(
                f"a keyed table grows by mapping memory, which {job.runtime.device} cannot do; "
                "use init(device='cpu')"
            )
        key_set = KeySet(job, rules, seed)
    return KeyedTensor(
        KeyedTable.over(operation, key_set, location, row, normal_rows(key_set, row))
    )
