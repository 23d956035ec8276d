from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.span cimport span

from wholestore.bindings.backend cimport address_or_null, id_view
from wholestore.bindings.core cimport Element, Execution, IdView, byte, raise_error


cdef extern from "common/key_store.hpp" namespace "wholestore" nogil:
    cdef cppclass KeyBucket:
        pass

    const int kBucketEntries "wholestore::KeyBucket::kEntries"
    const int kUseBits "wholestore::KeyUsage::kUseBits"
    const int kScoreBits "wholestore::KeyChange::kScoreBits"

    cdef cppclass KeyIndex:
        KeyBucket* buckets
        int64_t size

    cdef cppclass KeyBatch:
        IdView keys
        const int32_t* places
        const int32_t* members
        bool trained_only, paired

    cdef cppclass KeyShard:
        KeyIndex index
        int64_t first_slot, has_padding, padding

    cdef cppclass KeyFinding:
        const KeyShard* shards
        int64_t ranks
        KeyBatch batch
        int64_t* slots

    cdef cppclass KeyNumbering:
        KeyBatch batch
        int64_t ranks, tables, bits
        int64_t* ids

    cdef cppclass KeyListing:
        KeyNumbering numbering
        const int32_t* order
        const int32_t* starts
        const int64_t* distinct
        int64_t* out
        unsigned long long* counts

    cdef cppclass KeyColumn:
        byte* rows
        int64_t row_bytes
        Element element
        float deviation
        uint64_t pattern

    cdef cppclass KeyStore:
        KeyShard shard
        int64_t* keys
        int64_t* usage
        int64_t count, clock, spared_from, step_began, admit_after
        uint64_t seed, sample_step
        int32_t waiting, first_column, columns
        bool by_uses
        int64_t first_added, added, first_dropped, dropped, evicted, sample_start, first_aged

    cdef enum class KeyUse(int32_t):
        train, write, hold, remove

    cdef enum Counter "wholestore::KeySurvey::Counter":
        kUses "wholestore::KeySurvey::kUses"
        kSpared "wholestore::KeySurvey::kSpared"
        kToAdd "wholestore::KeySurvey::kToAdd"
        kToDrop "wholestore::KeySurvey::kToDrop"
        kTooRare "wholestore::KeySurvey::kTooRare"
        kCounters "wholestore::KeySurvey::kCounters"

    cdef cppclass KeySurvey:
        const KeyStore* stores
        int64_t store_count, stripes
        KeyBatch batch
        KeyUse use
        int64_t* items
        uint32_t* lists
        bool keys_wait
        unsigned long long* tallies

    cdef cppclass StoreSpans:
        const int64_t* firsts
        int64_t stores, total

    cdef cppclass KeyChange:
        const KeyStore* stores
        const KeyColumn* columns
        const int64_t* items
        const uint32_t* lists
        int64_t item_count
        StoreSpans aged, sampled, added, gaps, tails
        int64_t* keys

    void share_out(int64_t, span[int64_t], span[int64_t]) except +raise_error
    uint64_t mix(uint64_t)


cdef extern from "common/backend.hpp" nogil:
    # The backend's calls on keys, which no other module needs.
    cdef cppclass Keying "wholestore::Backend":
        void find_keys(KeyFinding&, Execution&) except +raise_error
        void index_keys(KeyIndex&, span[int64_t], int64_t, Execution&) except +raise_error
        size_t number_keys(KeyNumbering&, Execution&) except +raise_error
        void list_keys(KeyListing&, Execution&) except +raise_error
        size_t survey_keys(KeySurvey&, Execution&) except +raise_error
        size_t change_keys(KeyChange&, Execution&) except +raise_error


cdef inline KeyBatch batch_of(batch) except *:
    cdef KeyBatch native
    keys, places, members, trained_only, paired = batch
    native.keys, native.trained_only = id_view(keys), trained_only
    native.paired, native.keys.count = paired, native.keys.count >> <bint>paired
    native.places = <int32_t*>address_or_null(places)
    native.members = <int32_t*>address_or_null(members)
    return native
