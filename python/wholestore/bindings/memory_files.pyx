"""Files in memory, and their seals. conda's Python is built for a C library that has neither."""

from cpython.exc cimport PyErr_SetFromErrno


cdef extern from "<sys/mman.h>":
    int memfd_create(const char* name, unsigned flags)
    unsigned MFD_CLOEXEC, MFD_ALLOW_SEALING


cdef extern from "<fcntl.h>":
    int fcntl(int descriptor, int command, int argument)
    int F_ADD_SEALS, F_SEAL_SHRINK


cdef int SEAL_FUTURE_WRITE = 0x10  # Linux 5.1; older headers lack the name


cdef int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def create(str name):
    return checked(memfd_create(name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING))


def forbid_shrinking(int descriptor):
    checked(fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK))


def forbid_writing(int descriptor):
    """From now on the kernel refuses every write and every new writable mapping."""
    checked(fcntl(descriptor, F_ADD_SEALS, SEAL_FUTURE_WRITE))
