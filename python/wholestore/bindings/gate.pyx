"""What keeps a lookup from seeing half of a load, without making lookups wait for each other.

It is compiled because every lookup passes it, and so that Ctrl-C cannot leave it half entered. The
GIL guards all of its state.
"""

import os
import threading

from libcpp.pair cimport pair
from libcpp.vector cimport vector

from wholestore.errors import BackendError, DeadlineError

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident()

cdef vector[pair[size_t, size_t]] readers  # each one's gate, which its block keeps, and its thread
cdef list closings = []


cdef class Gate:
    """`Gate()` is one table's, and `Gate(*gates)` stands for several. Blocks may nest.

    `with gate:` waits while another thread has closed any of them.
    """

    cdef frozenset tables

    def __cinit__(self, *gates):
        tables = [table for gate in gates for table in (<Gate?>gate).tables]
        self.tables = frozenset(tables or [object()])

    def __enter__(self):
        cdef size_t thread = PyThread_get_thread_ident()
        cdef Closing closing
        while closings:
            closing = in_the_way(self, thread)
            if closing is None:
                break
            with closing.ended:
                pass
        readers.push_back(pair[size_t, size_t](<size_t><void*>self, thread))

    def __exit__(self, kind, error, traceback):
        cdef size_t thread = PyThread_get_thread_ident(), place = readers.size()
        cdef Closing closing
        while place > 0:
            place -= 1
            if readers[place].first == <size_t><void*>self and readers[place].second == thread:
                readers.erase(readers.begin() + place)
                break
        for closing in closings:
            closing.note_leaving()

    def closed(self, str operation, double timeout):
        """A block that begins once all readers have left, and in which only this thread reads."""
        cdef Closing closing = Closing.__new__(Closing)
        closing.tables, closing.operation, closing.timeout = self.tables, operation, timeout
        return closing


cdef class Closing:
    cdef frozenset tables
    cdef str operation
    cdef double timeout
    cdef size_t thread
    cdef object emptied, ended  # locks, which are released when that has come about
    cdef bint awaits_readers

    def __enter__(self):
        self.thread = PyThread_get_thread_ident()
        if self.has_reader(self.thread):
            raise BackendError(
                f"{self.operation}: it cannot be called in the middle of a lookup in its tables, "
                "as from a signal handler"
            )
        self.emptied, self.ended = threading.Lock(), threading.Lock()
        self.emptied.acquire()
        self.ended.acquire()
        closings.append(self)
        try:
            self.awaits_readers = self.has_reader(0)
            if self.awaits_readers and not self.emptied.acquire(True, self.timeout):
                raise DeadlineError(
                    f"{self.operation}: another thread has been reading its tables for "
                    f"{self.timeout:g} s"
                )
        except BaseException:
            self.end()
            raise

    def __exit__(self, kind, error, traceback):
        self.end()

    cdef end(self):
        if self in closings:  # unless this process was forked meanwhile
            closings.remove(self)
        self.ended.release()

    cdef bint has_reader(self, size_t thread) except -1:
        """On that thread, or with 0 on any."""
        for reader in readers:
            if thread == 0 or reader.second == thread:
                if not self.tables.isdisjoint((<Gate><void*>reader.first).tables):
                    return True
        return False

    cdef note_leaving(self):
        if self.awaits_readers and not self.has_reader(0):
            self.awaits_readers = False
            self.emptied.release()


cdef Closing in_the_way(Gate gate, size_t thread):
    """A thread that is inside already goes on, since it is being waited for."""
    cdef Closing closing
    for closing in closings:
        if closing.thread != thread and not closing.tables.isdisjoint(gate.tables):
            if not closing.has_reader(thread):
                return closing
    return None


def _after_fork():
    readers.clear()
    closings.clear()


os.register_at_fork(after_in_child=_after_fork)
