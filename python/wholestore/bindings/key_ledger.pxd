from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from wholestore.bindings.keys cimport KeyColumn, KeyStore


cdef class KeyLedger:
    cdef KeyStore store
    cdef vector[KeyColumn] columns
    cdef vector[int64_t] counts_by_rank
    cdef list column_owners
    cdef object weak, __weakref__
    cdef readonly int64_t count, room, steps
    cdef int64_t holds, spared_from, spared
    cdef public KeyLedger waiting
    cdef public int64_t capacity, admit_after, clock, step_began, uses_since_aging, changes, moves
    cdef public int64_t inserts, evictions, too_rare, without_room
    cdef public uint64_t seed
    cdef public object padding
    cdef public int64_t wanted  # the room that it is to make once all ranks know, if it `defers`
    cdef public bint by_uses, watched, followed, defers, untold, damaged

    cpdef check_intact(self)
