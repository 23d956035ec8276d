"""Operations on the rows of a table."""

from contextlib import suppress

from cpython.exc cimport PyErr_CheckSignals, PyErr_Occurred
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.memory cimport unique_ptr
from libcpp.vector cimport vector

from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin, id_view
from wholestore.bindings.core cimport raise_error

from wholestore.errors import DeadlineError


cdef extern from *:
    """
    // Runs the handlers of signals, and leaves their exception set.
    static bool handler_has_raised() {
      const PyGILState_STATE state = PyGILState_Ensure();
      const bool raised = PyErr_CheckSignals() != 0;
      PyGILState_Release(state);
      return raised;
    }
    """
    bool handler_has_raised() noexcept nogil


cdef extern from "<chrono>" namespace "std::chrono" nogil:
    cdef cppclass nanoseconds:
        nanoseconds()
        nanoseconds(int64_t)


cdef extern from "cpu/claimed_writes.hpp" namespace "wholestore::cpu" nogil:
    cdef cppclass Range "wholestore::cpu::RowClaims::Range":
        pass

    cdef cppclass NativeClaims "wholestore::cpu::RowClaims":
        NativeClaims(int, bint) except +raise_error
        @staticmethod
        int64_t size()
        @staticmethod
        Range range_of(uint32_t, int64_t, int64_t)
        int claim(Range, nanoseconds)
        void release(int)

    cdef cppclass NativeTurns "wholestore::cpu::Turns":
        NativeClaims* claims
        uint32_t table
        int64_t first_id
        int ranks
        nanoseconds limit
        bool (*is_interrupted)() noexcept

    bint scatter_in_turns(
        core.TableView, core.IdView, core.DenseRows, core.Execution, NativeTurns
    ) except +raise_error
    bint add_in_turns(
        core.TableView, core.IdView, core.byte*, core.Execution, NativeTurns
    ) except +raise_error


CLAIMS_BYTES = NativeClaims.size()


cdef class PartitionView:
    """`shard_rows` is the size of equal shards, or 0 where only `starts` describes them."""

    def __init__(self, starts, uint64_t shard_rows):
        self.starts = starts
        self.view.starts = <int64_t*>address(starts)
        self.view.shards = starts.numel() - 1
        if shard_rows:
            self.view.shard_rows = core.Divider64(shard_rows)


cdef class TableView:
    """Rows from `base` on, or in shards at `origins`. `keep` holds their memory.

    Set `on_host` where they lie in host memory, which a GPU reads in another way than its own.
    Set `row_ids` to the rows' keys, where random numbers are to depend on those.
    """

    def __init__(
        self,
        int64_t rows,
        int64_t row_bytes,
        int32_t element,
        keep,
        uintptr_t base,
        origins=None,
        PartitionView partition=None,
    ):
        self.keep = (keep, origins, partition)
        self.view.rows = rows
        self.view.row_bytes = row_bytes
        self.view.element = <core.Element>element
        self.view.base = <core.byte*>base
        if origins is not None:
            self.view.origins = <uintptr_t*>address(origins)
            self.view.partition = partition.view

    @property
    def address(self):
        return <uintptr_t>&self.view

    def __bytes__(self):
        return (<char*>&self.view)[:sizeof(self.view)]

    def count_in(self, counters, int64_t own_first, int64_t own_end):
        """Makes gather and scatter count their rows. `counters` is laid out as for a Tally."""
        self.counters = counters
        self.tally.counters = <unsigned long long*>address(counters)
        self.tally.own_first, self.tally.own_end = own_first, own_end


cdef class RowClaims:
    """In the first CLAIMS_BYTES of a file. row_claims.hpp describes them."""

    cdef unique_ptr[NativeClaims] native

    def __init__(self, int descriptor, bint creates):
        self.native.reset(new NativeClaims(descriptor, creates))


cdef class Turns:
    """How writes to a table's rows, from `first_id` on, take turns with other processes."""

    cdef NativeTurns native
    cdef RowClaims claims
    cdef double timeout

    def __init__(
        self, RowClaims claims, uint32_t table, int64_t first_id, int ranks, double timeout
    ):
        self.claims, self.timeout = claims, timeout
        self.native.claims, self.native.table = claims.native.get(), table
        self.native.first_id, self.native.ranks = first_id, ranks
        self.native.limit = nanoseconds(<int64_t>(min(timeout, 1e9) * 1e9))
        self.native.is_interrupted = handler_has_raised

    def with_rows(self, work, uint32_t part=0, uint32_t parts=1):
        """Calls `work` under a claim of the whole table, or of one of so many parts of it."""
        cdef Range rows = NativeClaims.range_of(self.native.table, part, parts)
        cdef int seat = -1
        cdef double waited = 0
        while True:
            with nogil:
                seat = self.native.claims.claim(rows, nanoseconds(50_000_000))
            if seat >= 0:
                break
            PyErr_CheckSignals()
            waited += 0.05
            if waited > self.timeout:
                raise self.overdue("")
        try:
            work()
        finally:
            self.native.claims.release(seat)

    cdef int give_up(self, str outcome) except -1:
        """After a write that did not end its wait."""
        if PyErr_Occurred():
            return -1
        raise self.overdue(outcome)

    cdef overdue(self, str outcome):
        return DeadlineError(
            f"another process has been writing to the table for {self.timeout:g} s, and may be "
            f"suspended{outcome}"
        )


cdef core.Skips skips_of(int flags) noexcept nogil:
    cdef core.Skips skips
    skips.negative, skips.absent = flags & core.kSkipNegative, flags & core.kSkipAbsent
    return skips


cdef Call begin_on(Backend backend, TableView table):
    cdef Call call = begin(backend)
    call.execution.tally = table.tally
    call.execution.table_on_host = table.on_host
    return call


cdef core.DenseRows dense_rows(tensor, int32_t element) except *:
    cdef core.DenseRows rows
    rows.data = <core.byte*>address(tensor)
    rows.element = <core.Element>element
    return rows


cdef Call begin_gather(Backend backend, TableView table, int64_t ids):
    cdef Call call = begin_on(backend, table)
    cdef size_t helpful = backend.native.gather_workspace(table.view, ids, call.execution)
    if helpful:
        # An owner must answer an exchange without it, and RMM has none for a CUDA graph.
        with suppress(MemoryError, RuntimeError):
            call.lend(helpful)
    return call


def gather(Backend backend, TableView table, ids, out, int32_t element, int skips):
    cdef core.IdView wanted = id_view(ids)
    cdef core.DenseRows rows = dense_rows(out, element)
    cdef Call call = begin_gather(backend, table, wanted.count)
    with nogil:
        backend.native.gather(table.view, wanted, rows, skips_of(skips), call.execution)


def coded_bytes(int32_t codec, int64_t width):
    return core.coded_bytes(<core.Codec>codec, width)


def gather_decoded(
    Backend backend, TableView table, int32_t codec, int64_t width, ids, out, bint skip_negative
):
    """`table` holds quantized rows of `width` numbers, and `out` is float32."""
    cdef core.CodedTable coded
    coded.rows, coded.codec, coded.width = table.view, <core.Codec>codec, width
    cdef core.IdView wanted = id_view(ids)
    cdef float* numbers = <float*>address(out)
    cdef Call call = begin_gather(backend, table, wanted.count)
    with nogil:
        backend.native.gather_decoded(coded, wanted, numbers, skip_negative, call.execution)


def write_workspace(Backend backend, TableView table, ids, bint adds):
    """What `scatter` or `scatter_add` would allocate for so many ids, if anything."""
    cdef core.IdView targets = id_view(ids)
    cdef core.DenseRows rows
    if backend.current_stream is None or targets.count == 0 or table.view.row_bytes == 0:
        return None
    # A GPU always needs some, and so only measures it here.
    cdef Call call = begin_on(backend, table)
    if adds:
        return backend.allocate(
            backend.native.scatter_add(table.view, targets, NULL, call.execution)
        )
    return backend.allocate(
        backend.native.scatter(table.view, targets, rows, False, call.execution)
    )


def scatter(
    Backend backend,
    TableView table,
    ids,
    values,
    int32_t element,
    bint assume_unique,
    Turns turns=None,
    workspace=None,
    uint32_t part=0,
    uint32_t parts=1,
):
    """Only the CPU takes `turns`. Only a GPU keeps to a `part`, as in `Turns.with_rows`."""
    cdef core.IdView targets = id_view(ids)
    cdef core.DenseRows rows = dense_rows(values, element)
    cdef Call call
    cdef bint complete
    if turns is not None:
        call = begin_on(backend, table)
        with nogil:
            complete = scatter_in_turns(table.view, targets, rows, call.execution, turns.native)
        if not complete:
            turns.give_up("; some of this call's rows may have been written")
        return
    with backend.writing():
        call = begin_on(backend, table)
        call.execution.part.number, call.execution.part.parts = part, parts
        borrow(call, workspace)
        while call.pending():
            with nogil:
                call.needed = backend.native.scatter(
                    table.view, targets, rows, assume_unique, call.execution
                )


def scatter_add(Backend backend, TableView table, ids, values, Turns turns=None, workspace=None):
    cdef core.IdView targets = id_view(ids)
    cdef core.byte* rows = <core.byte*>address(values)
    cdef Call call
    cdef bint complete
    if turns is not None:
        call = begin_on(backend, table)
        with nogil:
            complete = add_in_turns(table.view, targets, rows, call.execution, turns.native)
        if not complete:
            turns.give_up("; some of this call's rows may have been added")
        return
    with backend.writing():
        call = begin_on(backend, table)
        borrow(call, workspace)
        while call.pending():
            with nogil:
                call.needed = backend.native.scatter_add(table.view, targets, rows, call.execution)


cdef borrow(Call call, workspace):
    if workspace is not None:
        call.execution.workspace = <core.byte*>address(workspace)
        call.execution.workspace_bytes = workspace.numel()


def route(
    Backend backend,
    PartitionView partition,
    int64_t rows,
    tuple own,
    ids,
    int skips,
    shard_rows,
    slots,
    order,
    starts,
    summary,
):
    cdef core.Routing routing
    routing.partition = partition.view
    routing.rows = rows
    routing.own_first, routing.own_end = own
    cdef core.Route result
    result.shard_rows = <int64_t*>address(shard_rows)
    result.slots = <int32_t*>address(slots)
    result.order = <int32_t*>address(order)
    result.starts = <int32_t*>address(starts)
    result.summary = <int64_t*>address(summary)
    cdef core.IdView wanted = id_view(ids)
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = backend.native.route(
                routing, wanted, skips_of(skips), result, call.execution
            )


def stack_ids(Backend backend, lookups, out):
    """Each lookup is (ids, its table's partition, shifts), as in StackedLookup. `out` is int64."""
    cdef vector[core.StackedLookup] stacked
    cdef core.StackedLookup lookup
    cdef PartitionView partition
    cdef int64_t count = 0
    lookups = tuple(lookups)
    for ids, partition, shifts in lookups:
        lookup.ids = id_view(ids)
        lookup.partition = partition.view
        lookup.shifts = <int64_t*>address(shifts)
        stacked.push_back(lookup)
        count += lookup.ids.count
    if count != out.numel():
        raise ValueError(f"{count} ids do not fill {out.numel()} places")
    cdef int64_t* target = <int64_t*>address(out)
    cdef Call call = begin(backend)
    with nogil:
        backend.native.stack_ids(stacked, target, call.execution)


def fill_normal(Backend backend, TableView table, uint64_t seed, int64_t first_row, float deviation):
    cdef core.NormalRows normal
    normal.seed = seed
    normal.first_row = first_row
    normal.deviation = deviation
    normal.row_ids = <int64_t*>address_or_null(table.row_ids)
    cdef Call call
    with backend.writing():
        call = begin(backend)
        with nogil:
            backend.native.fill_normal(table.view, normal, call.execution)


def raise_bad_id(int64_t id, int64_t rows):
    core.throw_bad_id(id, rows)
