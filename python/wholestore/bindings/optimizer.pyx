"""Summing gradient rows, and updating shards with them."""

from libc.stdint cimport int32_t, int64_t
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin
from wholestore.bindings.rows cimport TableView


cdef class GradientGroups:
    """The rows of contiguous float32 tensors, numbered consecutively and grouped by a route.

    A lookup's come as a tuple with the fields of a GradientArray but the count. `width` is that of
    a plain tensor's rows, and at least that of any others.
    If the route met a bad id, `sum` and an update write nothing. The CPU raises, and a GPU defers.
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
            if not isinstance(part, tuple):
                part = part, width, None, None, None
            tensor, array.unit, cell_of, factors, winners = part
            array.rows = <float*>address(tensor)
            array.count = tensor.numel() // array.unit if cell_of is None else cell_of.numel()
            array.cell_of = <int32_t*>address_or_null(cell_of)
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


cdef class StepTables:
    """The tables of one step. The loops over them are compiled, since there may be hundreds.

    Each target is a Target, and each rule an UpdateRule, of embedding/rule.py. Making this begins
    a write to every table, as `Table.writable` does, and raises what that raises. With `recorded`,
    a CUDA graph is being captured.
    """

    cdef list targets, rules
    cdef list shards  # of each target's five tables, which a `close()` on another thread leaves us
    cdef vector[core.Settings] settings

    def __init__(self, list targets, list rules, bint recorded=False):
        cdef core.Settings settings
        self.targets, self.rules, self.shards = targets, rules, []
        for rule in rules:
            if rule.on_device is None:  # else a setting may be a tensor that must not be waited for
                settings.learning_rate, settings.rate_decay = rule.learning_rate, rule.rate_decay
                settings.weight_decay, settings.epsilon = rule.weight_decay, rule.epsilon
                settings.beta1, settings.beta2 = rule.beta1, rule.beta2
            self.settings.push_back(settings)
        for target in targets:
            for table in <tuple>target.tables:
                if table is None:
                    self.shards.append(None)
                elif recorded or table.why_frozen:
                    self.shards.append(table.writable())
                else:
                    self.shards.append(table.shards)
                    table.writes += 1

    def prepare(self, GradientGroups gradients, shard_rows, places, first_rows, used, dict caches):
        """Allocates all that the update of one stack needs, and changes nothing.

        `shard_rows` gives each group's row of the stacked shard, and ascends if there are several
        tables. `places` are those of the stack's targets, whose rows begin at `first_rows`.
        `caches` has for some places a cache's rows and each group's slot there.
        """
        cdef PreparedUpdate update = PreparedUpdate.__new__(PreparedUpdate)
        cdef core.TableUpdate table
        update.gradients, update.call = gradients, begin(gradients.backend)
        update.rows = <int64_t*>address(shard_rows)
        update.keep = [self, shard_rows, caches]
        for place, first in zip(places, first_rows):
            table = self.table_update(place, used[place], update.keep)
            table.first_stacked_row = first
            if caches and (cached := caches.get(place)) is not None:
                table.update.cache_rows = (<TableView?>cached[0]).view.base
                table.update.cache_slots = <int32_t*>address(cached[1])
            update.tables.push_back(table)
        if needed := update_workspace(gradients.backend, update.tables, gradients.groups):
            update.call.lend(needed)
        return update

    def count_step(self, used):
        """Of the tables that had a gradient, unless the GPU counts."""
        for target, is_used in zip(self.targets, used):
            if is_used and self.rules[target.group].on_device is None:
                target.state["step"] += 1

    cdef core.TableUpdate table_update(self, Py_ssize_t place, bint used, list keep) except *:
        cdef core.TableUpdate table
        cdef core.Update* update = &table.update
        target, shards = self.targets[place], self.shards[5 * place]
        cdef Py_ssize_t group = target.group
        rule = self.rules[group]
        cdef TableView view = shards.own.view
        keep.append(view)
        table.shard, update.first_row = view.view, shards.first
        update.row_ids = <int64_t*>address_or_null(view.row_ids)
        update.rule, update.decoupled = <core.Rule><int32_t>rule.kind, rule.decoupled
        update.mean = <float*>own_rows(self.shards[5 * place + 1], keep)
        update.squares = <float*>own_rows(self.shards[5 * place + 2], keep)
        update.row_steps = <int32_t*>own_rows(self.shards[5 * place + 3], keep)
        update.row_powers = <float*>own_rows(self.shards[5 * place + 4], keep)
        table.replay.step = <int64_t*>address_or_null(target.step_on_device)
        table.replay.settings = <core.Settings*>address_or_null(rule.on_device)
        update.step = used
        if table.replay.settings == NULL:
            update.step += <int64_t>int(target.state["step"])
            update.apply(self.settings[group])
        return table


cdef void* own_rows(shards, list keep) except? NULL:
    if shards is None:
        return NULL
    cdef TableView view = shards.own.view
    keep.append(view)
    return view.view.base


cdef size_t update_workspace(
    Backend backend, vector[core.TableUpdate]& tables, core.GradientGroups groups
) except? 0:
    cdef core.Execution nothing_lent
    groups.summary = NULL
    return backend.native.update_rows(tables, groups, NULL, nothing_lent)


def owners_workspace(Backend backend, int64_t ids, int64_t rows, int64_t width, int64_t tables):
    """The bytes for routing so many ids below `rows`, and for an update from two plain arrays."""
    cdef core.Routing routing
    cdef core.IdView wanted
    cdef core.Skips skips
    cdef core.Route route
    cdef core.Execution nothing_lent
    routing.rows, wanted.count = rows, max(ids, 1)
    cdef core.GradientArray array
    cdef core.GradientGroups groups
    cdef vector[core.TableUpdate] updates
    updates.resize(tables)
    array.count = groups.most_groups = ids
    array.unit = groups.width = width
    groups.arrays = span[core.GradientArray](&array, 1)
    routes = backend.native.route(routing, wanted, skips, route, nothing_lent)
    return routes + update_workspace(backend, updates, groups)


def with_allocator(Backend backend, allocate):
    """The same backend, which takes its workspace from `allocate`."""
    cdef Backend other = Backend(allocate, backend.thread_count)
    other.native, other.current_stream = backend.native, backend.current_stream
    return other


cdef class PreparedUpdate:
    cdef GradientGroups gradients
    cdef vector[core.TableUpdate] tables
    cdef int64_t* rows
    cdef Call call
    cdef list keep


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
