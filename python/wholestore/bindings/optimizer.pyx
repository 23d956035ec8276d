"""Summing gradient rows, and updating shards with them."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.algorithm cimport lower_bound
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin, id_view
from wholestore.bindings.rows cimport PartitionView, TableView

from wholestore.bindings.constants import SUMMARY_FIRST_OWNER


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
    cdef core.Execution spare  # workspace that an update may use
    cdef readonly object memory

    def __init__(self, Backend backend, order, starts, summary, rows, int64_t width, float scale):
        self.memory = order, starts, summary
        self.groups.most_groups = starts.numel() - 1
        self.groups.order = <int32_t*>address(order)
        self.groups.starts = <int32_t*>address(starts)
        self.groups.summary = <int64_t*>address(summary)
        self.take(backend, rows, order.numel(), width, scale)

    @staticmethod
    def of_lone_rank(
        Backend backend, PartitionView partition, int64_t bound, ids, rows, width, scale, empty
    ):
        """Routes ids below `bound` itself, in one allocation, and leaves out negative ones.

        `empty(shape)` gives its `memory` of int64, which begins with the route's
        `shard_rows` and then its summary.
        """
        cdef GradientGroups self = GradientGroups.__new__(GradientGroups)
        cdef core.IdView wanted = id_view(ids)
        cdef int64_t count = wanted.count, summary = SUMMARY_FIRST_OWNER + 1
        cdef int64_t arrays = (count + summary + (3 * count + 2) // 2 + 31) // 32 * 32
        self.spare.workspace_bytes = route_workspace(backend, count, bound)
        self.memory = empty((arrays + self.spare.workspace_bytes // 8,))
        cdef core.Route route
        route.shard_rows = <int64_t*>address(self.memory)
        route.summary = route.shard_rows + count
        route.slots = <int32_t*>(route.summary + summary)
        route.order, route.starts = route.slots + count, route.slots + 2 * count
        self.spare.workspace = <core.byte*>(route.shard_rows + arrays)
        self.groups.most_groups, self.groups.summary = count, route.summary
        self.groups.order, self.groups.starts = route.order, route.starts
        self.take(backend, rows, count, width, scale)

        cdef core.Routing routing
        cdef core.Skips skips
        routing.partition, routing.rows, routing.own_end = partition.view, bound, bound
        skips.negative = True
        cdef Call call = self.begin_call()
        while call.pending():
            with nogil:
                call.needed = backend.native.route(routing, wanted, skips, route, call.execution)
        return self

    cdef Call begin_call(self):
        cdef Call call = begin(self.backend)
        call.execution.workspace = self.spare.workspace
        call.execution.workspace_bytes = self.spare.workspace_bytes
        return call

    cdef take(self, Backend backend, rows, int64_t ids, int64_t width, float scale):
        cdef core.GradientArray array
        self.backend = backend
        self.keep = rows = tuple(rows)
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
        self.groups.width, self.groups.scale = width, scale
        if width and self.groups.rows() != ids:
            raise ValueError(f"{ids} ids have {self.groups.rows()} gradient rows")

    def sum(self, out):
        """Writes each group's scaled sum to a row of `out`, as far as that has rows."""
        cdef core.GradientGroups groups = self.groups
        groups.most_groups = min(groups.most_groups, <int64_t>out.shape[0])
        cdef float* sums = <float*>address(out)
        cdef Call call = self.begin_call()
        while call.pending():
            with nogil:
                call.needed = self.backend.native.sum_gradients(groups, sums, call.execution)


cdef class Located:
    """Where the rows and the state of some targets lie. It keeps that memory alive."""

    cdef vector[core.TableUpdate] updates
    cdef vector[bint] moves  # from step to step
    cdef list shards, views

    def __init__(self, list targets):
        self.shards = [[t if t is None else t.shards for t in each.tables] for each in targets]
        self.views = []
        self.updates.resize(len(targets))
        for place, target in enumerate(targets):
            moves = target.tables[0].keyed or self.shards[place][0].paged
            self.moves.push_back(moves)
            self.updates[place].replay.step = <int64_t*>address_or_null(target.step_on_device)
            if not moves:
                self.find(place, &self.updates[place], self.views)

    cdef find(self, Py_ssize_t place, core.TableUpdate* table, list keep):
        own, mean, squares, steps, powers = self.shards[place]
        cdef TableView view = own.own.view
        keep.append(view)
        table.shard, table.update.first_row = view.view, own.first
        table.update.row_ids = <int64_t*>address_or_null(view.row_ids)
        table.update.mean = <float*>own_rows(mean, keep)
        table.update.squares = <float*>own_rows(squares, keep)
        table.update.row_steps = <int32_t*>own_rows(steps, keep)
        table.update.row_powers = <float*>own_rows(powers, keep)


cdef class UpdatePlan:
    """An optimizer's targets, as in nn/optimizers/rule.py. There may be hundreds of them."""

    cdef list targets, tables, fields, states
    cdef vector[Py_ssize_t] groups
    cdef Located located

    def __init__(self, list targets):
        self.targets, self.states = targets, [target.state for target in targets]
        self.tables = [table for target in targets for table in target.tables if table is not None]
        self.fields = list(map(vars, self.tables))  # which are faster to reach than attributes
        self.groups = [target.group for target in targets]

    def forget(self):
        """After a table has changed its parts."""
        self.located = None

    def begin(self, list rules, bint recorded=False):
        """Begins a write to every table, as `Table.writable` does, and raises what that raises.

        Each group has an UpdateRule. With `recorded`, a CUDA graph is being captured.
        """
        cdef StepTables step = StepTables.__new__(StepTables)
        step.plan, step.located = self, self.located
        if step.located is None:
            self.located = step.located = Located(self.targets)
        cdef dict fields
        cdef Py_ssize_t place
        for place, fields in enumerate(self.fields):
            if recorded or fields["why_frozen"]:
                self.tables[place].writable()
            else:
                fields["writes"] += 1
        step.keep = rules
        step.rules.resize(len(rules))
        step.settings.resize(len(rules))
        for index, rule in enumerate(rules):
            read_rule(rule, &step.rules[index], &step.settings[index])
        return step


cdef read_rule(rule, core.TableUpdate* table, core.Settings* settings):
    table.update.rule, table.update.decoupled = <core.Rule><int32_t>rule.kind, rule.decoupled
    table.replay.settings = <core.Settings*>address_or_null(rule.on_device)
    if rule.on_device is None:  # else a setting may be a tensor that must not be waited for
        settings.learning_rate, settings.rate_decay = rule.learning_rate, rule.rate_decay
        settings.weight_decay, settings.epsilon = rule.weight_decay, rule.epsilon
        settings.beta1, settings.beta2 = rule.beta1, rule.beta2


cdef class StepTables:
    """The tables of one step, which a `close()` on another thread leaves in place."""

    cdef UpdatePlan plan
    cdef Located located
    cdef vector[core.TableUpdate] rules
    cdef vector[core.Settings] settings
    cdef object keep

    def prepare(self, GradientGroups gradients, shard_rows, places, first_rows, used, dict caches):
        """Allocates all that the update of one stack needs, and changes nothing.

        `shard_rows` gives each group's row of the stacked shard, and ascends if there are several
        tables. `places` are those of the stack's targets, whose rows begin at `first_rows`.
        `caches` has for some places a cache's rows and each group's slot there.
        """
        cdef PreparedUpdate update = PreparedUpdate.__new__(PreparedUpdate)
        cdef core.TableUpdate* table
        cdef Py_ssize_t place
        update.gradients, update.call = gradients, gradients.begin_call()
        update.rows = <int64_t*>address(shard_rows)
        update.keep = [self, shard_rows, caches]
        update.tables.reserve(len(places))
        for place, first in zip(places, first_rows):
            update.tables.push_back(self.located.updates.at(place))
            table = &update.tables.back()
            table.first_stacked_row = first
            if self.located.moves[place]:
                self.located.find(place, table, update.keep)
            self.follow_rule(place, used[place], table)
            if caches and (cached := caches.get(place)) is not None:
                table.update.cache_rows = (<TableView?>cached[0]).view.base
                table.update.cache_slots = <int32_t*>address(cached[1])
        cdef size_t needed = update_workspace(gradients.backend, update.tables, gradients.groups)
        if needed > gradients.spare.workspace_bytes:
            update.call.lend(needed)
        return update

    def count_step(self, used):
        """Of the tables that had a gradient, unless the GPU counts."""
        cdef Py_ssize_t place
        for place, state in enumerate(self.plan.states):
            if used[place] and self.rules[self.plan.groups[place]].replay.settings == NULL:
                state["step"] += 1

    cdef follow_rule(self, Py_ssize_t place, bint used, core.TableUpdate* table):
        cdef Py_ssize_t group = self.plan.groups[place]
        cdef core.TableUpdate* rule = &self.rules[group]
        table.update.rule, table.update.decoupled = rule.update.rule, rule.update.decoupled
        table.replay.settings, table.update.step = rule.replay.settings, used
        if table.replay.settings == NULL:
            table.update.step += <int64_t>int(self.plan.states[place]["step"])
            table.update.apply(self.settings[group])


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


cdef size_t route_workspace(Backend backend, int64_t ids, int64_t rows) except? 0:
    cdef core.Routing routing
    cdef core.IdView wanted
    cdef core.Skips skips
    cdef core.Route route
    cdef core.Execution nothing_lent
    routing.rows, wanted.count = rows, max(ids, 1)
    return backend.native.route(routing, wanted, skips, route, nothing_lent)


def count_before(shard_rows, int64_t size, bounds, counts):
    """On the host. Adds to `counts` how many of a lone rank's first rows lie below each bound."""
    cdef uint64_t* rows = <uint64_t*>address(shard_rows)  # so that absent ones are the greatest
    cdef uint64_t* ends = <uint64_t*>address(bounds)
    cdef int64_t* totals = <int64_t*>address(counts)
    cdef uint64_t* found = rows
    cdef int64_t index
    for index in range(<int64_t>bounds.numel()):
        found = lower_bound(found, rows + size, ends[index])
        totals[index] += found - rows


def owners_workspace(Backend backend, int64_t ids, int64_t rows, int64_t width, int64_t tables):
    """The bytes for routing so many ids below `rows`, and for an update from two plain arrays."""
    cdef core.GradientArray array
    cdef core.GradientGroups groups
    cdef vector[core.TableUpdate] updates
    updates.resize(tables)
    array.count = groups.most_groups = ids
    array.unit = groups.width = width
    groups.arrays = span[core.GradientArray](&array, 1)
    return route_workspace(backend, ids, rows) + update_workspace(backend, updates, groups)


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
