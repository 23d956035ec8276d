# Declarations of the C++ core.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.memory cimport shared_ptr
from libcpp.span cimport span
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "raise_error.hpp":
    void raise_error()


# The fields of Skips, as the flags that Python passes.
cdef enum:
    kSkipNegative = 1
    kSkipAbsent = 2


cdef extern from "common/backend.hpp" namespace "wholestore" nogil:
    ctypedef char byte "std::byte"

    cdef enum class Element(int32_t):
        bytes, boolean, i8, i16, i32, i64, f16, bf16, f32, f64

    cdef cppclass Divider64 "wholestore::Divider<uint64_t>":
        Divider64()
        Divider64(uint64_t)

    cdef cppclass PartitionView:
        int64_t shards
        const int64_t* starts
        Divider64 shard_rows

    cdef cppclass TableView:
        int64_t rows, row_bytes
        Element element
        byte* base
        const uintptr_t* origins
        PartitionView partition

    cdef enum class Codec(int32_t):
        int8, int4, fp8

    cdef cppclass CodedTable:
        TableView rows
        Codec codec
        int64_t width

    cdef cppclass IdView:
        const void* data
        int64_t count
        bool wide

    cdef cppclass DenseRows:
        byte* data
        Element element

    cdef cppclass Skips:
        bool negative, absent

    cdef cppclass Tally:
        unsigned long long* counters
        int64_t own_first, own_end

    cdef cppclass CacheView:
        int64_t sets, table_rows, near_bound_count
        int ways, stamp
        unsigned long long* entries
        uint8_t* sketch
        TableView rows
        const int64_t* near_bounds

    cdef cppclass CacheProbe:
        IdView ids
        int32_t* slots
        int64_t* misses
        int32_t* wanted
        bool for_write

    cdef cppclass Ageing:
        bool halve, expire

    cdef cppclass HashPart:
        uint32_t number, parts

    cdef cppclass Execution:
        void* stream
        int threads
        byte* workspace
        size_t workspace_bytes
        Tally tally
        bool table_on_host
        HashPart part

    cdef cppclass Routing:
        PartitionView partition
        int64_t rows, own_first, own_end

    cdef cppclass Route:
        int64_t* shard_rows
        int32_t* slots
        int32_t* order
        int32_t* starts
        int64_t* summary

    cdef cppclass StackedLookup:
        IdView ids
        PartitionView partition
        const int64_t* shifts

    cdef cppclass NormalRows:
        uint64_t seed
        int64_t first_row
        float deviation
        const int64_t* row_ids

    cdef cppclass GradientArray:
        const float* rows
        int64_t count, unit
        const int32_t* cell_of
        const float* factors
        const int32_t* winners

    cdef cppclass GradientGroups:
        span[GradientArray] arrays
        int64_t width, most_groups
        const int32_t* order
        const int32_t* starts
        const int64_t* summary
        float scale
        int64_t rows()

    cdef enum class Rule(int32_t):
        sgd, momentum, adagrad, rowwise_adagrad, rmsprop, adam

    cdef cppclass Settings:
        double learning_rate, rate_decay, weight_decay, epsilon, beta1, beta2

    cdef cppclass Update:
        Rule rule
        bint decoupled
        float* mean
        float* squares
        int32_t* row_steps
        float* row_powers
        byte* cache_rows
        const int32_t* cache_slots
        const int64_t* row_ids
        int64_t step, first_row
        void apply(const Settings&)

    cdef cppclass Replay:
        int64_t* step
        const Settings* settings

    cdef cppclass TableUpdate:
        TableView shard
        int64_t first_stacked_row
        Update update
        Replay replay

    cdef cppclass RandomState:
        uint64_t seed, subsequence

    cdef cppclass SegmentDriver:
        size_t granularity() except +raise_error

    cdef cppclass HostPinner:
        pass

    cdef cppclass Region:
        Region(SegmentDriver&, size_t) except +raise_error
        int create_segment(size_t, size_t) except +raise_error
        void import_segment(size_t, size_t, int) except +raise_error
        byte* pin(HostPinner&, bool, size_t) except +raise_error
        byte* data()

    cdef cppclass Backend:
        void gather(TableView&, IdView, DenseRows, Skips, Execution&) except +raise_error
        void gather_decoded(CodedTable&, IdView, float*, bool, Execution&) except +raise_error
        size_t gather_workspace(TableView&, int64_t, Execution&) except +raise_error
        size_t scatter(TableView&, IdView, DenseRows, bool, Execution&) except +raise_error
        size_t scatter_add(TableView&, IdView, const byte*, Execution&) except +raise_error
        size_t route(Routing&, IdView, Skips, Route&, Execution&) except +raise_error
        void stack_ids(vector[StackedLookup]&, int64_t*, Execution&) except +raise_error
        void fill_normal(TableView&, NormalRows, Execution&) except +raise_error
        void probe_cache(CacheView&, CacheProbe&, Execution&) except +raise_error
        void fill_cache(CacheView&, CacheProbe&, const byte*, int, Execution&) except +raise_error
        void age_cache(CacheView&, Ageing, Execution&) except +raise_error
        size_t sum_gradients(GradientGroups&, float*, Execution&) except +raise_error
        size_t update_rows(
            vector[TableUpdate]&, GradientGroups&, const int64_t*, Execution&
        ) except +raise_error
        void raise_deferred() except +raise_error

    cdef cppclass Gpu(Backend, SegmentDriver, HostPinner):
        string uuid() except +raise_error
        bool shares_memory() except +raise_error
        bool can_map(string) except +raise_error
        size_t free_bytes() except +raise_error
        void synchronize() except +raise_error

    const int64_t kAbsent
    const int kGradientChunk

    int64_t coded_bytes(Codec, int64_t)
    int64_t keyed_draw(RandomState, int64_t, uint64_t)
    Backend& cpu_backend()
    Gpu& open_gpu(string, int) except +raise_error
    void throw_bad_id(int64_t, int64_t) except +raise_error


cdef extern from "common/backend.hpp" namespace "wholestore::Route":
    const int kFirstOwner


cdef extern from "common/backend.hpp" namespace "wholestore::Tally":
    const int kStripes, kStripeWords, kCounters


cdef extern from "common/backend.hpp" namespace "wholestore::CacheView":
    const int kWays, kLastStamp, kSketchLine, kSketchLinesPerSet


cdef extern from "common/permutation.hpp" namespace "wholestore" nogil:
    cdef cppclass Permutation:
        Permutation(int64_t, RandomState)
        int64_t operator[](int64_t)


cdef extern from "common/dlpack.hpp" namespace "wholestore" nogil:
    cdef cppclass ExportedBytes:
        ExportedBytes(shared_ptr[void], void*, int64_t, int) except +raise_error


cdef extern from "cpu/simd.hpp" namespace "wholestore::cpu" nogil:
    cdef enum class InstructionSet:
        portable
        avx2
        avx512
        neon

    InstructionSet best_instruction_set()


cdef extern from "cpu/memory.hpp" namespace "wholestore::cpu" nogil:
    const size_t kHugePage
    SegmentDriver& host_segments()
    void commit(int, size_t, byte*, size_t, int) except +raise_error


cdef extern from "cpu/buffer_pool.hpp" namespace "wholestore::cpu" nogil:
    shared_ptr[void] reuse_buffer(size_t) except +raise_error
    shared_ptr[void] new_buffer(size_t) except +raise_error
    void limit_idle_buffers(size_t bytes)
    void trim_buffers()


cdef extern from "cpu/csc.hpp" namespace "wholestore::cpu" nogil:
    cdef cppclass Buckets:
        int64_t share, per_rank
        int shift

    cdef cppclass EdgeColumn "wholestore::cpu::EdgeColumns::Column":
        void* data
        bool wide

    cdef cppclass EdgeColumns:
        int64_t count
        uint16_t* low_bits
        vector[EdgeColumn] columns

    void count_buckets(Buckets, IdView, span[int64_t]) except +raise_error
    void place_edges(
        Buckets, int64_t, IdView, vector[IdView], int64_t, span[int64_t], EdgeColumns&
    ) except +raise_error
    void sort_bucket(EdgeColumns&, int64_t, int64_t, span[int64_t], void*) except +raise_error
