"""Sorting edges by target. cpu/csc.hpp describes the steps."""

from libc.stdint cimport int64_t, uint16_t
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport address, id_view


cdef span[int64_t] counters(tensor) except *:
    return span[int64_t](<int64_t*>address(tensor), <size_t>tensor.numel())


cdef class Buckets:
    cdef core.Buckets native

    def __init__(self, int64_t share):
        self.native.share = share
        # Few enough buckets that the ends of all fit in the cache.
        self.native.shift = min(max(int(share).bit_length() - 9, 0), 16)
        self.native.per_rank = ((share - 1) >> self.native.shift) + 1

    @property
    def per_rank(self):
        return self.native.per_rank

    @property
    def nodes_each(self):
        return 1 << self.native.shift

    def count(self, targets, counts):
        cdef core.IdView ids = id_view(targets)
        cdef span[int64_t] out = counters(counts)
        with nogil:
            core.count_buckets(self.native, ids, out)


cdef class EdgeSorter:
    cdef core.Buckets buckets
    cdef int64_t first_node
    cdef core.EdgeColumns edges
    cdef object keep

    def __init__(self, Buckets buckets, int64_t first_node, low_bits, list columns):
        self.buckets, self.first_node, self.keep = buckets.native, first_node, (low_bits, columns)
        self.edges.columns.resize(len(columns))
        for index, column in enumerate(columns):
            self.edges.columns[index].data = address(column)
            self.edges.columns[index].wide = column.element_size() == 8
        self.edges.count = low_bits.numel()
        self.edges.low_bits = <uint16_t*>address(low_bits)

    def place(self, targets, list values, int64_t first_id, cursors):
        cdef core.IdView ids = id_view(targets)
        cdef span[int64_t] ends = counters(cursors)
        cdef vector[core.IdView] views = vector[core.IdView](self.edges.columns.size())
        for index in range(views.size()):
            if values[index] is not None:
                views[index] = id_view(values[index])
        with nogil:
            core.place_edges(self.buckets, self.first_node, ids, views, first_id, ends, self.edges)

    def sort(self, int64_t first, int64_t end, offsets, spare):
        cdef span[int64_t] starts = counters(offsets)
        cdef void* room = address(spare)
        with nogil:
            core.sort_bucket(self.edges, first, end, starts, room)
