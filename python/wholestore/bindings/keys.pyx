"""Hash tables of 64-bit keys. keys.hpp describes them."""

from libc.stdint cimport int64_t, uintptr_t

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin, id_view

BUCKET_BYTES = sizeof(core.KeyBucket)
BUCKET_ENTRIES = core.kBucketEntries
SLOTS_OF_RANK = core.kSlotsOfRank


cdef class KeyIndex:
    """`size` buckets from `base` on, which begin as zeros. `keep` holds their memory."""

    cdef Backend backend
    cdef core.KeyIndex index
    cdef object keep

    def __init__(self, Backend backend, uintptr_t base, int64_t size, keep):
        self.backend, self.keep = backend, keep
        self.index.buckets, self.index.size = <core.KeyBucket*>base, size

    def find(self, keys, slots):
        """`slots` is int64, and may be `keys`."""
        cdef core.IdView wanted = id_view(keys)
        cdef int64_t* found = <int64_t*>address(slots)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.find_keys(self.index, wanted, found, call.execution)

    def insert(self, keys, slots):
        cdef core.IdView added = id_view(keys)
        cdef int64_t* places = <int64_t*>address_or_null(slots)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.insert_keys(self.index, added, places, call.execution)

    def erase(self, keys):
        cdef core.IdView erased = id_view(keys)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.erase_keys(self.index, erased, call.execution)


cdef class KeyDirectory:
    """`indexes` is int64, with the address and size of each rank's. `keep` holds their memory."""

    cdef Backend backend
    cdef core.KeyDirectory directory
    cdef object keep

    def __init__(self, Backend backend, indexes, keep):
        self.backend, self.keep = backend, (indexes, keep)
        self.directory.indexes = <core.KeyIndex*>address(indexes)
        self.directory.ranks = len(indexes)

    def find(self, keys, slots):
        cdef core.IdView wanted = id_view(keys)
        cdef int64_t* found = <int64_t*>address(slots)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.locate_keys(self.directory, wanted, found, call.execution)


def number_keys(Backend backend, keys, int64_t ranks, int64_t share, ids):
    cdef core.KeyNumbering numbering
    numbering.keys, numbering.ranks, numbering.share = id_view(keys), ranks, share
    numbering.ids = <int64_t*>address(ids)
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = backend.native.number_keys(numbering, call.execution)
