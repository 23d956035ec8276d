"""Summing gradient rows, and updating shards with them."""

from libc.stdint cimport int32_t, int64_t
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin
from wholestore.bindings.rows cimport TableView


cdef class GradientGroups:
    """The rows of contiguous float32 tensors, numbered consecutively and grouped by a route.

    A pooled lookup's come as a tuple with the fields of a GradientArray but the count.
    If the route met a bad id, `sum` and `update` write nothing. The CPU raises, and a GPU defers.
    """

    cdef Backend backend
    cdef core.GradientGroups groups
    cdef vector[core.GradientArray] arrays
    cdef object keep

    def __init__(self, Backend backend, order, starts, summary, rows, int64_t width, float scale):
        cdef core.GradientArray array
        self.backend = backend
        rows = tuple(rows)
        self.keep = (order, starts, summary, rows)
        for part in rows if width else ():
            tensor, bag_of, factors, winners = part if isinstance(part, tuple) else (part, *[None] * 3)
            array.rows = <float*>address(tensor)
            array.count = <int64_t>tensor.numel() // width if bag_of is None else bag_of.numel()
            array.bag_of = <int32_t*>address_or_null(bag_of)
            array.factors = <float*>address_or_null(factors)
            array.winners = <int32_t*>address_or_null(winners)
            if array.count:
                self.arrays.push_back(array)
        self.groups.arrays = span[core.GradientArray](self.arrays.data(), self.arrays.size())
        self.groups.width = width
        self.groups.most_groups = starts.numel() - 1
        self.groups.order = <int32_t*>address(order)
        self.groups.starts = <int32_t*>address(starts)
        self.groups.summary = <int64_t*>address(summary)
        self.groups.scale = scale
        if width and self.groups.rows() != order.numel():
            raise ValueError(f"{order.numel()} ids have {self.groups.rows()} gradient rows")

    def sum(self, out):
        """Writes each group's scaled sum to a row of `out`, as far as that has rows."""
        cdef core.GradientGroups groups = self.groups
        groups.most_groups = min(groups.most_groups, <int64_t>out.shape[0])
        cdef float* sums = <float*>address(out)
        cdef Call call = begin(self.backend)
        while call.pending():
            with nogil:
                call.needed = self.backend.native.sum_gradients(groups, sums, call.execution)

    def prepare_update(self, shard_rows, tables):
        """Allocates all that the update needs, and changes nothing.

        `shard_rows` gives each group's row of the stacked shard, and ascends.
        Each table is (shard, first_stacked_row, first_row, noise_key, rule, cached), in stacked
        order. `rule` is an UpdateRule. `cached` is None, or a cache's rows and each group's slot.
        """
        cdef PreparedUpdate update = PreparedUpdate.__new__(PreparedUpdate)
        update.gradients, update.call = self, begin(self.backend)
        update.rows = <int64_t*>address(shard_rows)
        # With neither tables nor workspace, the call only measures the latter.
        cdef Call probe = begin(self.backend)
        probe.execution.threads = 1
        cdef size_t needed = self.backend.native.update_rows(
            update.tables, self.groups, update.rows, probe.execution
        )
        if needed:
            update.call.lend(needed)
        tables = tuple(tables)
        update.keep = shard_rows, tables
        for table in tables:
            update.tables.push_back(table_update(table))
        return update


cdef class PreparedUpdate:
    cdef GradientGroups gradients
    cdef vector[core.TableUpdate] tables
    cdef int64_t* rows
    cdef Call call
    cdef object keep


def apply_updates(Backend backend, updates):
    """No Python runs between them, so Ctrl-C comes before all of them or after."""
    cdef PreparedUpdate update
    cdef Call call, now
    with backend.writing():
        now = begin(backend)
        for update in updates:
            call = update.call
            call.execution.stream = now.execution.stream
            while call.pending():
                with nogil:
                    call.needed = backend.native.update_rows(
                        update.tables, update.gradients.groups, update.rows, call.execution
                    )


cdef core.TableUpdate table_update(record) except *:
    cdef core.TableUpdate table
    cdef core.Update* update = &table.update
    shard, table.first_stacked_row, update.first_row, update.noise_key, rule, cached = record
    table.shard = (<TableView?>shard).view
    update.row_ids = <int64_t*>address_or_null((<TableView>shard).row_ids)
    update.rule = <core.Rule><int32_t>rule.kind
    update.learning_rate = rule.learning_rate
    update.weight_decay = rule.weight_decay
    update.shrink = rule.shrink
    update.epsilon = rule.epsilon
    update.beta1 = rule.beta1
    update.beta2 = rule.beta2
    update.mean = <float*>state_address(rule.mean)
    update.squares = <float*>state_address(rule.squares)
    update.row_steps = <int32_t*>state_address(rule.row_steps)
    update.row_powers = <float*>state_address(rule.row_powers)
    if cached is not None:
        update.cache_rows = <core.byte*>state_address(cached[0])
        update.cache_slots = <int32_t*>address(cached[1])
    return table


cdef void* state_address(TableView state) noexcept:
    if state is None:
        return NULL
    return state.view.base
