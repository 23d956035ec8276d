"""The table as users see it."""

from abc import ABCMeta
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, Self

import torch

from wholestore.device.cuda_graphs import keep_for_graph
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError, explained
from wholestore.exchange.meter import TableStats
from wholestore.memory.row_format import BYTES, check_cast, check_dtype, element_of
from wholestore.table.copies import copy_table, resize
from wholestore.table.front.arguments import ArrayLike, as_ids, as_output, as_values, refuse_tracers
from wholestore.table.front.cache_policy import CachePolicy, set_policy, warm
from wholestore.table.front.search import topk
from wholestore.table.sources.source import CallPlan, Write
from wholestore.table.table import Table
from wholestore.tracing import traced


class PendingGather:
    """A gather that is under way."""

    def __init__(self, finish: Callable[[], None], result: torch.Tensor) -> None:
        self._finish: Callable[[], None] | None = finish
        self._result = result

    def wait(self) -> torch.Tensor:
        """The rows. On a GPU the current stream waits for them, and the host does not."""
        if self._finish is not None:
            with Explaining("gather_async"):
                self._finish()
            self._finish = None
        return self._result


class WholeTensor(metaclass=ABCMeta):  # noqa: B024
    """Rows spread over the ranks of a job, which any rank reads and writes by global id.

    Make one with `create_tensor`, `from_tensor`, `from_local` or `from_files`. Once it is closed,
    whatever touches its rows raises `ClosedError`. An embedding's weight is an instance too.

    Example:
        >>> table = ws.from_tensor(comm, torch.arange(6.0).view(3, 2))
        >>> table[[2, 0]].tolist()
        [[4.0, 5.0], [0.0, 1.0]]
    """

    # Setting `requires_grad` or `data`, as on a Parameter, must not pass without effect.
    __slots__ = ("__weakref__", "_table")

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def shape(self) -> torch.Size:
        """The number of rows on all ranks, and then the shape of one."""
        return torch.Size((self._table.count, *self._table.row.shape))

    @property
    def dtype(self) -> torch.dtype:
        """That of the rows that `gather` gives by default."""
        return self._table.row.dtype

    @property
    def device(self) -> torch.device:
        """This rank's, where gathered rows arrive, whatever the `memory_location`."""
        return self._table.runtime.device

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    def dim(self) -> int:
        """The length of `shape`."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """The shape, or one entry of it.

        Args:
            dim: Which entry, if only one.
        """
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """The number of elements on all ranks."""
        return self.shape.numel()

    @property
    def memory_type(self) -> str:
        """The type in use, which is never "auto"."""
        return self._table.placement.memory_type

    @property
    def memory_location(self) -> str:
        """Where the rows lie: "cpu", "cuda" or "disk"."""
        return self._table.placement.location

    @property
    def collective(self) -> bool:
        """Whether every rank must take part in each gather and scatter."""
        return not self._table.placement.mapped

    @property
    def row_range(self) -> tuple[int, int]:
        """The first of this rank's rows, and their end."""
        return self._table.row_range

    def local(self) -> torch.Tensor:
        """This rank's rows, without a copy.

        Raises:
            InvalidValueError: The table is frozen, since a view could be written to.
        """
        with Explaining("local"):
            self._refuse_frozen()
            return self._table.own_rows()

    def view(self) -> torch.Tensor:
        """All rows of a continuous table, without a copy.

        Raises:
            InvalidValueError: The table has another memory type, or has no `local()`.
        """
        with Explaining("view"):
            self._refuse_frozen()
            return self._table.all_rows()

    @traced("gather")
    def gather(
        self,
        ids: ArrayLike,
        *,
        out: ArrayLike = None,
        dtype: torch.dtype | None = None,
        skip_negative: bool = False,
    ) -> torch.Tensor:
        """The rows of `ids`, on `device`, with the shape of the ids and then that of a row.

        Collective if the table is `collective`.

        Args:
            ids: int32 or int64, of any shape, from torch, NumPy, CuPy or a list.
            out: A contiguous tensor on `device` to fill and return.
            dtype: What to cast the rows to; by default that of `out`, or else the table's.
            skip_negative: A negative id gives a row of zeros.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
            InvalidTypeError: The ids are not integers, or there is no such cast.
        """
        if self._table.exchanges:
            return self._gather_collectively(ids, out, dtype, skip_negative).wait()
        self._table.job.raise_deferred()
        try:  # `with Explaining` would cost as much as gathering a few rows
            with self._table.gate:
                source = self._table.source
                wanted, result = self._prepare_gather(ids, out, dtype)
                source.read(wanted, result, bool(skip_negative), None)
            self._table.runtime.hand_back(ids, out)
        except Exception as error:
            raise explained("gather", error)  # noqa: B904
        return result if out is None else out

    @traced("gather_async")
    def gather_async(
        self,
        ids: ArrayLike,
        *,
        out: ArrayLike = None,
        dtype: torch.dtype | None = None,
        skip_negative: bool = False,
    ) -> PendingGather:
        """Starts a `gather`. It sees this rank's earlier scatters, and none of its later ones.

        Collective if the table is `collective`. It raises what `gather` does, here or at `wait()`.

        Args:
            ids: int32 or int64, of any shape, from torch, NumPy, CuPy or a list.
            out: A contiguous tensor on `device` to fill and return.
            dtype: What to cast the rows to; by default that of `out`, or else the table's.
            skip_negative: A negative id gives a row of zeros.
        """
        if self._table.exchanges:
            return self._gather_collectively(ids, out, dtype, skip_negative)
        with Explaining("gather_async"), self._table.gate:
            source, runtime = self._table.source, self._table.runtime
            wanted, result = self._prepare_gather(ids, out, dtype)
            # The caller may reuse its ids at once. On a GPU the stream keeps that in order.
            kept = wanted.clone() if wanted.is_cpu else wanted
            finish = self._start(
                lambda: source.read(kept, result, bool(skip_negative), None), result
            )
            runtime.hand_back(ids, out)
        return PendingGather(finish, result if out is None else out)

    @traced("scatter")
    def scatter(self, values: ArrayLike, ids: ArrayLike, *, assume_unique: bool = False) -> None:
        """Writes one row for each id. Other ranks see it after the next barrier.

        Collective if the table is `collective`. Otherwise ranks and workers take turns at each row,
        for which a GPU rank waits for its stream. A CUDA graph takes no turns.

        Args:
            values: The rows, which are cast to the table's dtype.
            ids: As for `gather`. Of equal ids, the last wins.
            assume_unique: Promises that no row is written twice, by this call or by another process
                before the next barrier. It spares a GPU the search for equal ids and the wait.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
            InvalidValueError: The values have the wrong shape, or the table is frozen.
        """
        self._write(
            "scatter", values, ids, self._table.writes_at_owners, assume_unique=assume_unique
        )

    @traced("scatter_add")
    def scatter_add(self, values: ArrayLike, ids: ArrayLike, *, collective: bool = False) -> None:
        """Adds one row for each id.

        Collective if the table is `collective`, or is an `auto` table of ranks on several GPUs.
        Otherwise ranks and workers take turns at each row, so that no addition is lost.

        Args:
            values: The rows to add.
            ids: As for `gather`. Equal ids add up.
            collective: Every rank calls, and each owner adds in rank order.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
            InvalidValueError: The values have the wrong shape, or the table is frozen, or it is
                `chunked` or `continuous` among several GPUs and the call is not `collective`.
        """
        table = self._table
        at_owners = table.writes_at_owners or (bool(collective) and table.job.size > 1)
        if not (at_owners or table.why_frozen or table.shards.locks.adds_one_sidedly):
            if not table.placement.automatic:
                raise InvalidValueError(
                    "scatter_add: ranks on different GPUs would lose each other's additions to a "
                    f"{self.memory_type} table; pass collective=True on every rank"
                )
            at_owners = True
        self._write("scatter_add", values, ids, at_owners)

    @traced("topk")
    def topk(
        self,
        queries: ArrayLike,
        k: int,
        *,
        metric: str = "dot",
        exclude: ArrayLike = None,
        collective: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 scores and the ids of each query's `k` best rows, the best first.

        Collective by default. Ties go to the lower id. Where fewer than `k` rows remain, the last
        ids are -1.

        Args:
            queries: This rank's own, one in each row. It may have none.
            k: How many rows to find for each.
            metric: "dot", "cosine" or "l2", whose score is the squared distance.
            exclude: Ids to leave out for each query: as lists, or as a matrix padded with
                negative ids.
            collective: With False, this rank searches all rows of a mapped table by itself.

        Raises:
            InvalidValueError: A query or a row is not finite.
            InvalidIdError: An excluded id lies past the table's end.

        Example:
            >>> table = ws.from_tensor(comm, torch.eye(3))
            >>> table.topk(torch.tensor([[1.0, 3.0, 2.0]]), 2)[1].tolist()
            [[1, 2]]
        """
        return topk(self._table, queries, k, metric, self._given(exclude), bool(collective))

    @property
    def frozen(self) -> bool:
        """Whether the table refuses writes."""
        return self._table.frozen

    def freeze(self) -> None:
        """Collective. Refuses all later writes, so that cached rows expire only with a load."""
        table = self._table
        with table.job.section("freeze"):
            with table.job.publishing("freeze") as vote:
                vote.signature, cache = table.name, table.caching.cache
                viewed = vote.greatest(table.views.any_alive())
            table.freeze(has_views=bool(viewed.value[0]))
            if cache is not None and not cache.frozen:
                cache.expire()
                cache.frozen = table.settled
        table.job.raise_deferred()

    @traced("quantize")
    def quantize(self, format: str) -> Self:
        """A frozen copy in fewer bytes, whose `gather` gives float32.

        Collective. The copy has this table's partition and placement, and no cache.

        Args:
            format: "int8", "int4" or "fp8", each with a scale for every row.

        Raises:
            InvalidValueError: A row holds NaN, an infinity or a range that the format cannot.
        """
        with self._table.job.section("quantize"):
            return type(self)(copy_table(self._table, "quantize", format))

    def set_cache_policy(self, policy: CachePolicy | None) -> None:
        """Collective. Replaces the table's cache with an empty one.

        Args:
            policy: The new cache's size, or None for no cache.

        Raises:
            OutOfMemoryError: The cache does not fit.
        """
        with self._table.job.section("set_cache_policy"):
            set_policy(self._table, "set_cache_policy", policy)

    @traced("warm")
    def warm(self, ids: ArrayLike) -> None:
        """Fills the cache from a ranking. Collective if the table is.

        Args:
            ids: The hottest first.

        Raises:
            InvalidIdError: An id is out of range.
        """
        with self._table.job.section("warm"):
            warm(self._table, self._given(ids))

    def stats(self, *, reset: bool = False) -> TableStats:
        """What this rank has moved since the table was made, or since the last `reset`.

        Args:
            reset: Starts the counts again, after reading them.
        """
        with Explaining("stats"):
            self._table.runtime.before_write()
            return self._table.shards.meter.read(reset)

    @traced("clone")
    def clone(self) -> Self:
        """Collective. A writable copy with the same partition and placement, and no cache.

        That of a quantized table holds float32, and that of a table on disk lies in host memory.
        """
        with self._table.job.section("clone"):
            return type(self)(copy_table(self._table, "clone", None))

    @traced("resize")
    def resize(self, rows: int) -> None:
        """Collective. Grows or cuts the table at its end, with the state of its optimizers.

        New rows are zeros, and have a new optimizer's state. The rows move to new memory, evenly
        divided among the ranks, so earlier views no longer show them. A cache starts empty.

        Args:
            rows: How many it has afterwards.

        Raises:
            InvalidValueError: The table is frozen or a worker process uses it, or a row to be cut
                has a gradient or is padding.
            OutOfMemoryError: The old rows and the new do not fit together. Nothing has changed.
        """
        table = self._table
        with table.job.section("resize"):
            cached = 0 if table.closed else table.caching.rows
            resize(table, rows)
            if cached:
                set_policy(table, "resize", CachePolicy(rows=cached))

    def close(self) -> None:
        """Lets go of the table on this rank. Its memory goes when no rank or view uses it."""
        self._table.close()
        self._table.runtime.release_dropped()

    def __len__(self) -> int:
        return self._table.count

    def __getitem__(self, ids: ArrayLike) -> torch.Tensor:
        return self.gather(self._index(ids))

    @traced("scatter")
    def __setitem__(self, ids: ArrayLike, values: ArrayLike) -> None:
        self._write(
            "scatter", values, self._index(ids), self._table.writes_at_owners, broadcast=True
        )

    def __iter__(self) -> NoReturn:
        raise InvalidTypeError("a WholeTensor is not iterable; use gather(), local() or view()")

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # as for a DataLoader's worker
            return type(self), (self._table,)
        raise InvalidTypeError(
            "a WholeTensor belongs to its job and cannot be pickled or copied; pass on rows from "
            "gather() instead"
        )

    def __repr__(self) -> str:
        table = self._table
        size = f"{len(self) * table.codec.stored.size / 2**20:,.1f} MiB, row_range={self.row_range}"
        return (
            f"WholeTensor(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"{self.memory_type} on {self.memory_location}, {self._state(size)})"
        )

    def _state(self, while_open: str) -> str:
        table = self._table
        if table.closed:
            return "closed"
        cached = vars(table).get("caching", (0,))[0]
        while_open += f", quantized to {table.codec.name}" * bool(table.codec.name)
        return while_open + f", cache of {cached} rows" * bool(cached) + ", frozen" * table.frozen

    def _given(self, ids: ArrayLike) -> ArrayLike:
        """What a user has passed, ready for `as_ids`."""
        return ids

    def _start(self, read: Callable[[], None], result: torch.Tensor) -> Callable[[], None]:
        return self._table.runtime.start(read, result)

    def _refuse_frozen(self) -> None:
        if cause := self._table.why_frozen:
            self._table.viewable()
            raise InvalidValueError(
                f"the table {cause}, and so is read-only, but torch has no read-only views; use "
                "gather(), or clone() for a copy to write to"
            )

    def _index(self, index: Any) -> ArrayLike:
        if isinstance(index, tuple):
            raise InvalidTypeError("a table is indexed by rows alone; write t[ids][:, columns]")
        if isinstance(index, slice):
            rows = range(len(self))[index]
            steps = torch.arange(len(rows), device=self._table.runtime.device)
            return rows.start + rows.step * steps
        return index

    def _prepare_gather(
        self, ids: ArrayLike, out: ArrayLike, dtype: torch.dtype | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        runtime, row = self._table.runtime, self._table.row
        refuse_tracers()
        if runtime.capturing():
            keep_for_graph([self._table])
        ids = as_ids(ids, runtime)
        shape = (*ids.shape, *row.shape)
        if out is None:
            result = runtime.empty(shape, row.dtype if dtype is None else check_dtype(dtype))
        else:
            result = as_output(out, shape, dtype, runtime)
            if self._table.shards.overlaps(result):
                raise InvalidValueError("out is a view of the table itself; pass other memory")
            if -ids.nbytes < ids.data_ptr() - result.data_ptr() < result.nbytes:
                ids = ids.clone()
            torch.autograd.graph.increment_version(result)
        if result.dtype != row.dtype:
            check_cast(row.dtype, result.dtype)
        return ids, result

    def _gather_collectively(
        self, ids: ArrayLike, out: ArrayLike, dtype: torch.dtype | None, skip_negative: bool
    ) -> PendingGather:
        table, runtime = self._table, self._table.runtime
        with table.job.section("gather"):
            with table.job.vote("gather") as vote:
                source, plan = table.source, CallPlan(vote)
                wanted, result = self._prepare_gather(ids, out, dtype)
                source.read(wanted, result, bool(skip_negative), plan)
                plan.prepare()
            complete = plan.start()

        def finish() -> None:
            complete()
            runtime.hand_back(out)

        return PendingGather(
            runtime.keep_on_this_stream(finish, result), result if out is None else out
        )

    def _write(
        self,
        operation: str,
        values: ArrayLike,
        ids: ArrayLike,
        at_owners: bool,
        *,
        assume_unique: bool = False,
        broadcast: bool = False,
    ) -> None:
        table, options = self._table, (operation == "scatter_add", assume_unique, broadcast)
        with table.job.section(operation):
            if at_owners:
                with table.job.moving_keys(operation, table.keyed):
                    with table.job.vote(operation) as vote:
                        write = self._prepare_write(values, ids, *options)
                        table.write_at_owners(write, plan := CallPlan(vote))
                    plan.start()()
            else:
                try:
                    write = self._prepare_write(values, ids, *options)
                    table.source.write(write, None)
                except Exception as error:
                    raise explained(operation, error)  # noqa: B904
        if table.views.any_alive():
            table.await_writes_to_host()
        table.runtime.hand_back(ids, values)

    def _prepare_write(
        self,
        values: ArrayLike,
        ids: ArrayLike,
        adds: bool,
        assume_unique: bool,
        broadcast: bool,
    ) -> Write:
        runtime, row, shards = self._table.runtime, self._table.row, self._table.writable()
        if adds and element_of(row.dtype) == BYTES:
            raise InvalidTypeError(f"there is no addition of {row.dtype}; use a wider dtype")
        ids = as_ids(self._given(ids), runtime)
        values = as_values(values, (*ids.shape, *row.shape), row.dtype, runtime, broadcast)
        runtime.before_write()
        ids = ids.clone() if shards.overlaps(ids) else ids
        values = values.clone() if shards.overlaps(values) else values
        return Write(ids, values, adds, assume_unique)


def table_of(tensor: object, name: str) -> Table:
    if not isinstance(tensor, WholeTensor):
        raise InvalidTypeError(f"{name} must be a WholeTensor, not {type(tensor).__name__}")
    return tensor._table  # noqa: SLF001


def read_local(tensor: WholeTensor) -> torch.Tensor:
    """`local()` of any table, for code that never writes to it or hands it out."""
    if (table := table_of(tensor, "table")).keyed:
        raise InvalidTypeError("this takes a table of numbered rows, and not a keyed table")
    return table.own_rows()
