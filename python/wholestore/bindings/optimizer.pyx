"""Summing gradient rows, and updating a shard with them."""

from libc.stdint cimport int32_t, int64_t, uint64_t

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, begin
from wholestore.bindings.rows cimport TableView


cdef class GradientGroups:
    """The float32 rows of `first_rows` and then `other_rows`, grouped as a route describes."""

    cdef Backend backend
    cdef core.GradientGroups groups
    cdef object keep

    def __init__(self, Backend backend, order, starts, first_rows, other_rows, float scale):
        self.backend = backend
        self.keep = (order, starts, first_rows, other_rows)
        self.groups.count = starts.numel() - 1
        self.groups.order = <int32_t*>address(order)
        self.groups.starts = <int32_t*>address(starts)
        self.groups.split, self.groups.width = first_rows.shape
        self.groups.first_rows = <float*>address(first_rows)
        self.groups.other_rows = <float*>address(other_rows)
        self.groups.scale = scale

    def sum(self, out):
        cdef float* sums = <float*>address(out)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.sum_gradients(self.groups, sums, call.execution)

    def update(
        self, TableView shard, shard_rows, int64_t first_row, uint64_t noise_key, rule, cached
    ):
        """`rule` is an UpdateRule. `cached` is None, or a cache's rows and each group's slot."""
        cdef core.Update update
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
        update.shard_rows = <int64_t*>address(shard_rows)
        if cached is not None:
            update.cache_rows = <core.byte*>state_address(cached[0])
            update.cache_slots = <int32_t*>address(cached[1])
        update.noise_key = noise_key
        update.first_row = first_row
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.update_rows(shard.view, self.groups, update, call.execution)


cdef void* state_address(TableView state) noexcept:
    if state is None:
        return NULL
    return state.view.base
