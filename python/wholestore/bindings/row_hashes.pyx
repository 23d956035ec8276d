"""A hash of each row. row_hashes.hpp describes it."""

from libc.stdint cimport int64_t, uint64_t

from wholestore.bindings.backend cimport Call, Gpu, address, begin
from wholestore.bindings.core cimport Execution, byte, raise_error


cdef extern from "common/backend.hpp" namespace "wholestore" nogil:
    cdef struct RowHashes:
        const byte* rows
        int64_t count
        int64_t row_bytes
        uint64_t seed
        uint64_t* hashes

    cdef cppclass HashingGpu "wholestore::Gpu":
        void hash_rows(RowHashes&, Execution&) except +raise_error


cdef extern from "cpu/row_hashes.hpp" namespace "wholestore::cpu" nogil:
    void hash_on_cpu "wholestore::cpu::hash_rows"(RowHashes&, int)


def hash_rows(rows, uint64_t seed, hashes, int threads=1):
    """For contiguous host tensors, with an int64 in `hashes` for each row."""
    cdef RowHashes job = job_for(rows, seed, hashes)
    with nogil:
        hash_on_cpu(job, threads)


def hash_rows_on_gpu(Gpu backend, rows, uint64_t seed, hashes):
    cdef RowHashes job = job_for(rows, seed, hashes)
    cdef Call call = begin(backend)
    with nogil:
        (<HashingGpu*>backend.gpu).hash_rows(job, call.execution)


cdef RowHashes job_for(rows, uint64_t seed, hashes) except *:
    cdef RowHashes job
    job.rows = <byte*>address(rows)
    job.count = len(rows)
    job.row_bytes = rows[:1].nbytes
    job.seed = seed
    job.hashes = <uint64_t*>address(hashes)
    return job
