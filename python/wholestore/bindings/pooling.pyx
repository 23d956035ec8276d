"""Lookups that pool bags of ids as they read them. pooling.hpp describes the arrays."""

from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp cimport bool
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin, id_view
from wholestore.bindings.core cimport raise_error
from wholestore.bindings.rows cimport PartitionView, TableView


cdef extern from "common/backend.hpp" namespace "wholestore" nogil:
    cdef enum class Pooling(int32_t):
        none, sum, mean, max

    cdef cppclass Divider32 "wholestore::Divider<uint32_t>":
        Divider32()
        Divider32(uint32_t)

    cdef cppclass Bags:
        core.IdView ids, offsets
        int64_t count, size
        const void* weights
        bool wide_weights

    cdef cppclass Feature:
        core.TableView rows
        core.Tally tally
        int64_t id_bound, padding, width, cells, first_cell
        int32_t table, reader
        Pooling pooling
        bool has_padding

    const int64_t kKeys "wholestore::Feature::kKeys"

    cdef cppclass PackedBags:
        Bags bags
        int64_t feature_count, unit, sample_cells
        const Feature* features
        Feature only
        Divider32 batch
        const int64_t* first_bags
        const int64_t* first_cells

    cdef cppclass IdLabels:
        int64_t* ids
        int32_t* table_of
        int32_t* cell_of

    cdef cppclass FeatureBags:
        Bags bags
        int64_t first_id, first_bag, first_cell

    cdef cppclass PackedArrays:
        int64_t* ids
        int64_t* offsets
        int64_t* first_bags
        int64_t* first_cells
        void* weights

    cdef cppclass PooledLookup:
        PackedBags call
        int32_t reader
        int64_t first_bag, end_bag, first_slot
        core.Element element
        bool coded, buffered
        core.Codec codec
        core.TableView buffer
        core.IdView slots
        const int32_t* table_of
        core.DenseRows out
        int32_t* divisors
        int32_t* winners

    cdef cppclass StackedTable:
        core.PartitionView partition
        const int64_t* shifts

    cdef cppclass LabelledIds:
        const int64_t* ids
        const int32_t* table_of
        int64_t count
        const StackedTable* tables
        bool with_padding

    cdef cppclass Pooler "wholestore::Backend":
        void pack_bags(vector[FeatureBags]&, PackedArrays&, core.Execution&) except +raise_error
        void label_ids(PackedBags&, IdLabels&, core.Execution&) except +raise_error
        void pool(PooledLookup&, vector[Feature]&, core.Execution&) except +raise_error
        void stack_labelled_ids(LabelledIds&, int64_t*, core.Execution&) except +raise_error


MODES = {
    "none": <int>Pooling.none,
    "sum": <int>Pooling.sum,
    "mean": <int>Pooling.mean,
    "max": <int>Pooling.max,
}


cdef class FeaturePlan:
    """Each feature is (rows or None, id_bound or None for keys, padding, width, table, reader, mode).

    `upload` puts bytes where the processor reads them, and returns a tensor.
    """

    cdef Backend backend
    cdef vector[Feature] features
    cdef PackedBags shared
    cdef object keep

    def __init__(self, Backend backend, features, int64_t unit, upload):
        cdef Feature* made
        cdef TableView rows
        features = tuple(features)
        self.backend, self.keep, self.shared.unit = backend, features, unit
        self.features.resize(len(features))
        for index, (rows, id_bound, padding, width, table, reader, mode) in enumerate(features):
            made = &self.features[index]
            if rows is not None:
                made.rows, made.tally = rows.view, rows.tally
            made.id_bound = kKeys if id_bound is None else id_bound
            made.has_padding, made.padding = padding is not None, padding or 0
            made.width, made.cells, made.first_cell = width, width // unit, self.shared.sample_cells
            made.table, made.reader, made.pooling = table, reader, <Pooling><int32_t>MODES[mode]
            self.shared.sample_cells += made.cells
        self.shared.feature_count, self.shared.only = len(features), self.features[0]
        if len(features) > 1:
            uploaded = upload((<char*>self.features.data())[: len(features) * sizeof(Feature)])
            self.keep, self.shared.features = (features, uploaded), <Feature*>address(uploaded)

    def pack(self, parts, ids, offsets, weights, firsts):
        """Joins each feature's (ids, offsets, bags, bag size, weights) in these arrays.

        `firsts` gets the features' first bags, and then their first cells.
        """
        cdef vector[FeatureBags] native
        cdef FeatureBags* made
        cdef PackedArrays arrays
        cdef int64_t index = 0, first_id = 0, first_bag = 0, first_cell = 0
        cdef bint wide = weights is not None and weights.element_size() == 8
        native.resize(self.features.size())
        for part in parts:
            made = &native.at(index)
            made.bags = bags_of(part[0], part[1], part[2], part[3], part[4])
            made.bags.wide_weights = wide
            made.first_id, made.first_bag, made.first_cell = first_id, first_bag, first_cell
            first_id += made.bags.ids.count
            first_bag += made.bags.count
            first_cell += made.bags.count * self.features[index].cells
            index += 1
        arrays.ids, arrays.offsets = <int64_t*>address(ids), <int64_t*>address(offsets)
        arrays.weights, arrays.first_bags = address_or_null(weights), <int64_t*>address(firsts)
        arrays.first_cells = arrays.first_bags + index
        cdef Call call = begin(self.backend)
        with nogil:
            (<Pooler*>self.backend.native).pack_bags(native, arrays, call.execution)


cdef Bags bags_of(ids, offsets, int64_t count, int64_t size, weights) except *:
    cdef Bags bags
    bags.ids, bags.count, bags.size = id_view(ids), count, size
    if offsets is not None:
        bags.offsets = id_view(offsets)
    if weights is not None:
        bags.weights, bags.wide_weights = address(weights), weights.element_size() == 8
    return bags


cdef class PackedCall:
    """The bags of a plan's features: equally many of each, unless there are `firsts` from `pack`."""

    cdef FeaturePlan plan
    cdef PackedBags packed
    cdef object keep

    def __init__(self, FeaturePlan plan, ids, offsets, int64_t count, int64_t size, weights, firsts):
        self.plan, self.packed, self.keep = plan, plan.shared, (ids, offsets, weights, firsts)
        self.packed.bags = bags_of(ids, offsets, count, size, weights)
        if firsts is not None:
            self.packed.first_bags = <int64_t*>address(firsts)
            self.packed.first_cells = self.packed.first_bags + self.packed.feature_count
        elif count:
            self.packed.batch = Divider32(count // self.packed.feature_count)

    def label(self, ids, table_of, cell_of):
        cdef IdLabels labels
        labels.ids = <int64_t*>address_or_null(ids)
        labels.table_of, labels.cell_of = <int32_t*>address(table_of), <int32_t*>address(cell_of)
        cdef Call call = begin(self.plan.backend)
        with nogil:
            (<Pooler*>self.plan.backend.native).label_ids(self.packed, labels, call.execution)

    def pool(
        self,
        int32_t reader,
        int64_t first_bag,
        int64_t end_bag,
        int32_t element,
        codec,
        out,
        int32_t out_element,
        divisors,
        winners,
        TableView buffer=None,
        slots=None,
        int64_t first_slot=0,
        table_of=None,
    ):
        cdef PooledLookup lookup
        lookup.call, lookup.reader = self.packed, reader
        lookup.first_bag, lookup.end_bag = first_bag, end_bag
        lookup.element = <core.Element>element
        if codec is not None:
            lookup.coded, lookup.codec = True, <core.Codec><int32_t>codec
        if buffer is not None:
            lookup.buffered, lookup.buffer = True, buffer.view
        if slots is not None:
            lookup.slots, lookup.first_slot = id_view(slots), first_slot
        lookup.table_of = <int32_t*>address_or_null(table_of)
        lookup.out.data, lookup.out.element = <core.byte*>address(out), <core.Element>out_element
        lookup.divisors = <int32_t*>address_or_null(divisors)
        lookup.winners = <int32_t*>address_or_null(winners)
        cdef Call call = begin(self.plan.backend)
        with nogil:
            (<Pooler*>self.plan.backend.native).pool(lookup, self.plan.features, call.execution)


def stacked_tables(tables):
    """The bytes of a StackedTable for each (partition, shifts), and of an empty one for None."""
    cdef vector[StackedTable] native
    cdef PartitionView partition
    native.resize(len(tables))
    for index, table in enumerate(tables):
        if table is not None:
            partition, shifts = table
            native[index].partition = partition.view
            native[index].shifts = <int64_t*>address(shifts)
    return (<char*>native.data())[: native.size() * sizeof(StackedTable)]


def stack_labelled_ids(Backend backend, ids, table_of, tables, bint with_padding, out):
    """`tables` is a tensor with the bytes of `stacked_tables`."""
    cdef LabelledIds labelled
    labelled.ids, labelled.count = <int64_t*>address(ids), ids.numel()
    labelled.table_of, labelled.with_padding = <int32_t*>address(table_of), with_padding
    labelled.tables = <StackedTable*>address(tables)
    cdef int64_t* target = <int64_t*>address(out)
    cdef Call call = begin(backend)
    with nogil:
        (<Pooler*>backend.native).stack_labelled_ids(labelled, target, call.execution)


def pool(Backend backend, lookups):
    """Each lookup as a set of one."""
    cdef TableView table
    for each in lookups:
        table, coded, ids = each.table, each.codec is not None, each.ids
        width = each.codec.width if coded else each.rows.row.size // each.rows.row.dtype.itemsize
        padding = each.padding if each.padding >= 0 else None
        feature = table, each.id_bound, padding, width, 0, 0, each.mode
        plan = FeaturePlan(backend, [feature], width or 1, None)
        call = PackedCall(plan, ids, each.offsets, each.bags, each.bag_size, each.weights, None)
        element = <int32_t>(core.Element.f32 if coded else table.view.element)
        if each.sizes is not None:
            each.sizes.zero_()
        call.pool(
            0, 0, each.bags, element, each.codec.kind if coded else None, each.out, element,
            each.sizes, each.winners, None if each.slots is None else table, each.slots,
        )
        if each.trained_ids is not None:
            labels = ids.int().clone()
            call.label(each.trained_ids, labels, labels.clone() if each.bag_of is None else each.bag_of)
            each.trained_ids.masked_fill_(labels < 0, -1)
