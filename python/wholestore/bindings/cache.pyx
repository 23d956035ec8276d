"""A cache's bookkeeping. cache.hpp describes it."""

from libc.stdint cimport int32_t, int64_t, uint8_t

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, begin, id_view
from wholestore.bindings.rows cimport TableView


cdef class CacheView:
    """`entries` has a row for each set. Hits and misses are counted in `counters`."""

    cdef Backend backend
    cdef core.CacheView view
    cdef core.Tally tally
    cdef object keep

    def __init__(
        self, Backend backend, entries, sketch, TableView rows, int64_t table_rows, near, counters
    ):
        self.backend = backend
        self.keep = (entries, sketch, rows, near, counters)
        self.view.sets, self.view.ways = entries.shape
        self.view.entries = <unsigned long long*>address(entries)
        self.view.sketch = <uint8_t*>address(sketch)
        self.view.rows = rows.view
        self.view.table_rows = table_rows
        self.view.near_bounds = <int64_t*>address(near)
        self.view.near_bound_count = near.numel()
        self.tally.counters = <unsigned long long*>address(counters)

    @property
    def stamp(self):
        return self.view.stamp

    @stamp.setter
    def stamp(self, int stamp):
        self.view.stamp = stamp

    def probe(self, ids, slots, misses, wanted, bint for_write):
        cdef core.CacheProbe probe = probe_of(ids, misses, wanted)
        probe.slots = <int32_t*>address(slots)
        probe.for_write = for_write
        cdef Call call = begin(self.backend)
        call.execution.tally = self.tally
        with nogil:
            self.backend.native.probe_cache(self.view, probe, call.execution)

    def fill(self, misses, wanted, rows, int uses):
        cdef core.CacheProbe probe = probe_of(misses, misses, wanted)
        cdef core.byte* values = <core.byte*>address(rows)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.fill_cache(self.view, probe, values, uses, call.execution)

    def age(self, bint halve, bint expire):
        cdef core.Ageing ageing
        ageing.halve, ageing.expire = halve, expire
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.age_cache(self.view, ageing, call.execution)


cdef core.CacheProbe probe_of(ids, misses, wanted) except *:
    cdef core.CacheProbe probe
    probe.ids = id_view(ids)
    probe.misses = <int64_t*>address(misses)
    probe.wanted = <int32_t*>address(wanted)
    return probe
