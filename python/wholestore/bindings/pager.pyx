"""Rows that are paged between memory and a log. row_pager.hpp and row_log.hpp describe it."""

from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memcpy
from libcpp cimport bool
from libcpp.map cimport map
from libcpp.memory cimport unique_ptr
from libcpp.span cimport span
from libcpp.string cimport string
from libcpp.utility cimport move
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport address, address_or_null, id_view
from wholestore.bindings.core cimport byte

import os

import numpy as np


cdef extern from *:
    """
    #include "cpu/run_file.hpp"
    #include "raise_error.hpp"

    static void raise_file_error() {
      try {
        throw;
      } catch (const wholestore::cpu::FileFailure& failure) {
        PyObject* errors = PyImport_ImportModule("wholestore.errors");
        PyObject* type = errors ? PyObject_GetAttrString(errors, "FileError") : nullptr;
        PyObject* message = type ? PyUnicode_DecodeFSDefault(failure.what()) : nullptr;
        if (message != nullptr) PyErr_SetObject(type, message);
        for (PyObject* object : {errors, type, message}) Py_XDECREF(object);
      } catch (...) {
        raise_error();
      }
    }
    """
    void raise_file_error()


cdef extern from "cpu/row_pager.hpp" namespace "wholestore::cpu" nogil:
    const int64_t kChecksumBytes
    const int64_t kBytesPerFrame "wholestore::cpu::RowPager::kBytesPerFrame"

    bool records_are_intact(const byte*, int64_t, span[int64_t])
    vector[int64_t] native_read_run_ids "wholestore::cpu::read_run_ids"(
        string, int64_t, int64_t
    ) except +raise_file_error

    cdef cppclass Field:
        int64_t tag, bytes

    cdef cppclass Run:
        vector[Field] fields
        int64_t records, live
        vector[uint8_t] live_bits

    cdef struct LogCounts:
        int64_t records_read, records_added, bytes_added, bytes_written

    cdef cppclass RowLog:
        void clean() except +raise_file_error
        void seal() except +raise_file_error
        void add_keepers(int)
        string path_of(int64_t)
        map[int64_t, Run] runs()
        vector[int64_t] ids_with(int64_t) except +raise_file_error
        LogCounts counts()

    cdef cppclass PagedColumn:
        Field field
        byte* frames
        const byte* initial

    cdef cppclass PagedSlots:
        core.IdView slots
        int64_t count, first_id
        core.Skips skips
        const int64_t* keys

    cdef cppclass RowPager:
        RowPager(string, int64_t, bool) except +raise_file_error
        void arrange(vector[PagedColumn], int64_t*, int64_t) except +raise_file_error
        vector[int64_t] hold(PagedSlots, int64_t*, bool) except +raise_file_error
        void release()
        int64_t load(vector[int64_t], bool) except +raise_file_error
        vector[int64_t] unwritten_ids, unwritten_frames
        void publish(bool)
        void write_back() except +raise_file_error
        void forget(span[int64_t])
        RowLog log


BYTES_PER_FRAME, CHECKSUM_BYTES = kBytesPerFrame, kChecksumBytes


cdef array_of(const vector[int64_t]& numbers):
    array = np.empty(numbers.size(), np.int64)
    cdef int64_t[::1] into = array
    if numbers.size():
        memcpy(&into[0], numbers.const_data(), 8 * numbers.size())
    return array


cdef span[int64_t] span_of(ids) except *:
    return span[int64_t](<int64_t*>address(ids), <size_t>ids.numel())


def read_run_ids(path, int64_t records, int64_t record_bytes):
    cdef string name = os.fsencode(path)
    cdef vector[int64_t] ids
    with nogil:
        ids = native_read_run_ids(name, records, record_bytes)
    return array_of(ids)


def are_intact(records, ids):
    """For contiguous host tensors: the bytes of a record in each row, and an int64 for each."""
    cdef const byte* first = <const byte*>address(records)
    cdef int64_t record_bytes = records.shape[1]
    cdef span[int64_t] their = span_of(ids)
    cdef bool intact
    with nogil:
        intact = records_are_intact(first, record_bytes, their)
    return intact


cdef class Pager:
    """Tensors are contiguous and on the host. All but slots are int64."""

    cdef unique_ptr[RowPager] owned
    cdef RowPager* pager
    cdef object kept

    def __init__(self, prefix, int64_t direct_block, bint use_ring):
        self.pager = new RowPager(os.fsencode(prefix), direct_block, use_ring)
        self.owned.reset(self.pager)

    def arrange(self, columns, uintptr_t ids, int64_t frames, keep):
        """Each column is (tag, bytes, address, initial row or None). `keep` owns the addresses."""
        cdef vector[PagedColumn] native
        cdef PagedColumn column
        cdef uintptr_t rows
        for column.field.tag, column.field.bytes, rows, initial in columns:
            column.frames, column.initial = <byte*>rows, <const byte*>address_or_null(initial)
            native.push_back(column)
        with nogil:
            self.pager.arrange(native, <int64_t*>ids, frames)
        self.kept = columns, keep

    def hold(self, slots, keys, int64_t first_id, int64_t count, int skips, frames, bint writes):
        """Returns the ids that are not resident, or None."""
        cdef PagedSlots wanted
        wanted.slots, wanted.count, wanted.first_id = id_view(slots), count, first_id
        wanted.keys = <int64_t*>address_or_null(keys)
        wanted.skips.negative = skips & core.kSkipNegative
        wanted.skips.absent = skips & core.kSkipAbsent
        cdef int64_t* into = <int64_t*>address(frames)
        cdef vector[int64_t] missing
        with nogil:
            missing = self.pager.hold(wanted, into, writes)
        return array_of(missing) if missing.size() else None

    def release(self):
        with nogil:
            self.pager.release()

    def load(self, const int64_t[::1] ids, bint needed):
        """Returns how many frames are needed if there are too few, or else 0."""
        cdef vector[int64_t] copy
        cdef int64_t too_many
        copy.assign(&ids[0], &ids[0] + len(ids))
        with nogil:
            too_many = self.pager.load(move(copy), needed)
        return too_many

    def unwritten(self):
        """Their ids, and their frames."""
        return array_of(self.pager.unwritten_ids), array_of(self.pager.unwritten_frames)

    def publish(self, bint needed):
        with nogil:
            self.pager.publish(needed)

    def write_back(self):
        with nogil:
            self.pager.write_back()

    def forget(self, ids):
        cdef span[int64_t] gone = span_of(ids)
        with nogil:
            self.pager.forget(gone)

    def clean(self):
        with nogil:
            self.pager.log.clean()

    def seal(self):
        """Returns each run that has a live record: (path, records, (tag, bytes)s, live bits)."""
        with nogil:
            self.pager.log.seal()
        cdef map[int64_t, Run] runs = self.pager.log.runs()
        found = []
        for entry in runs:
            if entry.second.live:
                fields = [(field.tag, field.bytes) for field in entry.second.fields]
                bits = (<char*>entry.second.live_bits.data())[: (entry.second.records + 7) // 8]
                path = os.fsdecode(self.pager.log.path_of(entry.first))
                found.append((path, entry.second.records, fields, bits))
        return found

    def add_keepers(self, int count):
        self.pager.log.add_keepers(count)

    def ids_with(self, int64_t tag):
        return array_of(self.pager.log.ids_with(tag))

    def counts(self):
        return self.pager.log.counts()
