"""Lookups that pool bags of ids as they read them. pooling.hpp describes the arrays."""

from cpython.ref cimport PyObject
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


cdef extern from "tensor_fields.hpp" namespace "wholestore":
    cdef cppclass TensorFields:
        TensorFields()
        TensorFields(PyObject*, PyObject*, int)
        int read_ids(PyObject*, core.IdView&, const int64_t*&)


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

    def pack(self, FeatureParts parts, dict its_weights, ids, offsets, weights, firsts):
        """Joins the parts, and the weights of some features, in these arrays.

        `firsts` gets the features' first bags, and then their first cells.
        """
        cdef PackedArrays arrays
        cdef int64_t first_cell = 0
        cdef size_t index
        cdef bint wide = weights is not None and weights.element_size() == 8
        for index in range(self.features.size()):
            parts.native.at(index).first_cell, parts.native[index].bags.wide_weights = first_cell, wide
            first_cell += parts.native[index].bags.count * self.features[index].cells
        for index, given in its_weights.items():
            parts.native[index].bags.weights = address(given)
        arrays.ids, arrays.offsets = <int64_t*>address(ids), <int64_t*>address(offsets)
        arrays.weights, arrays.first_bags = address_or_null(weights), <int64_t*>address(firsts)
        arrays.first_cells = arrays.first_bags + self.features.size()
        cdef Call call = begin(self.backend)
        with nogil:
            (<Pooler*>self.backend.native).pack_bags(parts.native, arrays, call.execution)


cdef class FeatureParts:
    """The bags of each feature, as a dict gives them. `check(place)` gives a feature's Bags.

    It is spared for plain tensors of ids and offsets on the GPU of that ordinal, or for -1 the host.
    A feature with a row for each id has None among the `has_last_offsets`.
    """

    cdef vector[FeatureBags] native
    cdef list keep
    cdef readonly list counts, first_ids, first_bags  # the last two end in the sum
    cdef readonly dict shapes  # of the results that have other than one dimension of bags
    cdef readonly dict weights  # of the features that have some

    def __init__(self, list inputs, has_last_offsets, check, tensor_type, int ordinal):
        capsule = tensor_type.__dlpack_c_exchange_api__
        cdef TensorFields fields = TensorFields(<PyObject*>tensor_type, <PyObject*>capsule, ordinal)
        cdef FeatureBags* made
        cdef int64_t first_id = 0, first_bag = 0
        cdef Py_ssize_t place = 0
        self.native.resize(len(inputs))
        self.keep, self.shapes, self.weights = [inputs], {}, {}
        self.counts, self.first_ids, self.first_bags = [], [0], [0]
        for has_last in has_last_offsets:
            made = &self.native.at(place)
            if not self.read(fields, place, inputs[place], has_last, &made.bags):
                self.take(place, check(place), &made.bags)
            made.first_id, made.first_bag = first_id, first_bag
            first_id += made.bags.ids.count
            first_bag += made.bags.count
            self.counts.append(made.bags.count)
            self.first_ids.append(first_id)
            self.first_bags.append(first_bag)
            place += 1

    cdef bint read(self, TensorFields& fields, place, given, has_last, Bags* bags) except -1:
        cdef const int64_t* shape = NULL
        cdef int dims
        if type(given) is tuple:
            if has_last is None or len(<tuple>given) != 2:
                return False
            ids, offsets = <tuple>given
            if fields.read_ids(<PyObject*>ids, bags.ids, shape) != 1:
                return False
            if fields.read_ids(<PyObject*>offsets, bags.offsets, shape) != 1:
                return False
            bags.count = bags.offsets.count - bool_of(has_last)
            return bags.count > 0
        dims = fields.read_ids(<PyObject*>given, bags.ids, shape)
        if has_last is None and dims >= 0:
            bags.count, bags.size = bags.ids.count, 1
            if dims != 1:
                self.shapes[place] = given.shape
            return True
        if dims == 2:
            bags.count, bags.size = shape[0], shape[1]
        return dims == 2

    cdef take(self, place, checked, Bags* bags):
        ids, shape, size, offsets, weights = checked
        cdef int64_t count = 1
        for extent in shape:
            count *= extent
        bags[0] = bags_of(ids, offsets, count, size, None)
        self.keep.append(checked)
        if len(shape) != 1:
            self.shapes[place] = shape
        if weights is not None:
            self.weights[place] = weights


def plain_batch(ids, offsets, int64_t features, int64_t most, tensor_type, int ordinal):
    """The bags of each feature, or 0 unless these are packed ids as FeatureParts spares them."""
    capsule = tensor_type.__dlpack_c_exchange_api__
    cdef TensorFields fields = TensorFields(<PyObject*>tensor_type, <PyObject*>capsule, ordinal)
    cdef const int64_t* shape = NULL
    cdef core.IdView view
    if fields.read_ids(<PyObject*>ids, view, shape) != 1 or view.count > most:
        return 0
    if fields.read_ids(<PyObject*>offsets, view, shape) != 1 or not 0 < view.count <= most:
        return 0
    return 0 if (view.count - 1) % features else (view.count - 1) // features


cdef inline int bool_of(bint value) noexcept:
    return value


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
