"""Hash tables of 64-bit keys. keys.hpp describes them."""

from libc.stdint cimport uintptr_t

from wholestore.bindings.backend cimport Backend, Call, address, begin

BUCKET_BYTES = sizeof(KeyBucket)
BUCKET_ENTRIES = kBucketEntries
SLOTS_OF_RANK = 2**31
USE_BITS = kUseBits


def find_keys(Backend backend, shards, int64_t ranks, batch, slots):
    """`shards` is int64, with the fields of a KeyShard in each row. `slots` may be the keys."""
    cdef KeyFinding finding
    finding.shards, finding.ranks = <KeyShard*>address(shards), ranks
    finding.batch, finding.slots = batch_of(batch), <int64_t*>address(slots)
    cdef Call call = begin(backend)
    with nogil:
        (<Keying*>backend.native).find_keys(finding, call.execution)


def index_keys(Backend backend, uintptr_t buckets, int64_t size, keys, int64_t first_slot):
    """Gives distinct int64 keys the slots from `first_slot` on. The buckets begin as zeros."""
    cdef KeyIndex index
    index.buckets, index.size = <KeyBucket*>buckets, size
    cdef span[int64_t] added = span[int64_t](<int64_t*>address(keys), <size_t>len(keys))
    cdef Call call = begin(backend)
    with nogil:
        (<Keying*>backend.native).index_keys(index, added, first_slot, call.execution)


cdef class Numbering:
    """Writes the `ids` of a batch's keys."""

    cdef Backend backend
    cdef KeyNumbering native
    cdef object keep

    def __init__(self, Backend backend, batch, int64_t ranks, int64_t tables, int64_t bits, ids):
        self.backend, self.keep = backend, (batch, ids)
        self.native.batch, self.native.ids = batch_of(batch), <int64_t*>address(ids)
        self.native.ranks, self.native.tables, self.native.bits = ranks, tables, bits
        cdef Call call = begin(backend)
        while call.pending():
            with nogil:
                call.needed = (<Keying*>backend.native).number_keys(self.native, call.execution)

    def list_distinct(self, order, starts, summary, out, counts):
        """Takes the arrays of a route of those ids."""
        cdef KeyListing listing
        listing.numbering, listing.distinct = self.native, <int64_t*>address(summary)
        listing.order, listing.starts = <int32_t*>address(order), <int32_t*>address(starts)
        listing.out = <int64_t*>address(out)
        listing.counts = <unsigned long long*>address_or_null(counts)
        cdef Call call = begin(self.backend)
        with nogil:
            (<Keying*>self.backend.native).list_keys(listing, call.execution)
