"""Reading rows from files, and checking them. disk.hpp and checksums.hpp describe it."""

from libc.stdint cimport int64_t, uint32_t
from libcpp cimport bool
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings.backend cimport address
from wholestore.bindings.core cimport byte, raise_error


cdef extern from "cpu/read_ring.hpp" namespace "wholestore::cpu" nogil:
    bool ring_works "wholestore::cpu::ReadRing(1).works"()


cdef extern from "cpu/checksums.hpp" namespace "wholestore::cpu" nogil:
    const int64_t kCheckedBlock
    void native_checksum_blocks "wholestore::cpu::checksum_blocks"(byte*, int64_t, uint32_t*)


cdef extern from "cpu/disk.hpp" namespace "wholestore::cpu" nogil:
    cdef cppclass FileRows:
        int descriptor
        int64_t block, offset, first_row, end_row, checked_bytes
        const uint32_t* checksums

    cdef cppclass DiskOutcome:
        int64_t reads, failed_file
        int error

    DiskOutcome read_rows(
        vector[FileRows]&, int64_t, span[int64_t], byte*, bool
    ) except +raise_error


CHECKED_BLOCK = kCheckedBlock


def checksum_blocks(const unsigned char[::1] data):
    """Four bytes for each block of the data."""
    checksums = bytearray(-(-len(data) // CHECKED_BLOCK) * 4)
    cdef char* out = checksums
    cdef const unsigned char* first = &data[0] if len(data) else NULL
    with nogil:
        native_checksum_blocks(<byte*>first, data.shape[0], <uint32_t*>out)
    return checksums


def has_io_uring():
    return ring_works()


cdef class Files:
    """Each file is (descriptor, block, offset, first_row, end_row). The caller keeps them open."""

    cdef vector[FileRows] files
    cdef int64_t row_bytes

    def __init__(self, files, int64_t row_bytes):
        cdef FileRows file
        self.row_bytes = row_bytes
        for file.descriptor, file.block, file.offset, file.first_row, file.end_row in files:
            self.files.push_back(file)

    def check_with(self, size_t index, checksums, int64_t checked_bytes):
        """The caller keeps the tensor alive, and fills it before that file is read."""
        self.files[index].checksums = <uint32_t*>address(checksums)
        self.files[index].checked_bytes = checked_bytes

    def read(self, ids, out, bint use_ring):
        """For host tensors. Gives the reads made, and a file that failed, or -1, with its errno."""
        cdef int64_t* first = <int64_t*>address(ids)
        cdef size_t count = ids.numel()
        cdef byte* rows = <byte*>address(out)
        cdef DiskOutcome outcome
        with nogil:
            outcome = read_rows(
                self.files, self.row_bytes, span[int64_t](first, count), rows, use_ring
            )
        return outcome.reads, outcome.failed_file, outcome.error
