"""Native memory, and its export to torch."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from libc.stdint cimport int64_t, uintptr_t
from libcpp.memory cimport make_shared, shared_ptr, static_pointer_cast

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Gpu


cdef void free_unclaimed(object capsule) noexcept:
    cdef core.ExportedBytes* exported
    # An importer renames the capsule, and from then on calls the deleter itself.
    if PyCapsule_IsValid(capsule, "dltensor"):
        exported = <core.ExportedBytes*>PyCapsule_GetPointer(capsule, "dltensor")
        del exported


cdef class Memory:
    """Memory that lives until this object and every export of it are gone."""

    cdef shared_ptr[void] owner
    cdef readonly uintptr_t address

    def __dealloc__(self):
        with nogil:
            self.owner.reset()

    @property
    def exported(self):
        return self.owner.use_count() > 1

    def export(self, size_t offset, int64_t size, int gpu):
        """A DLPack capsule of bytes. `gpu` is a device ordinal, or -1 for the host."""
        cdef void* start = <void*>(self.address + offset)
        cdef core.ExportedBytes* exported = new core.ExportedBytes(self.owner, start, size, gpu)
        return PyCapsule_New(exported, "dltensor", free_unclaimed)


cdef class Borrowed(Memory):
    """Counts the exports of memory that something else owns."""

    def __init__(self, uintptr_t address):
        self.owner = static_pointer_cast[void, char](make_shared[char]())
        self.address = address


cdef class Region(Memory):
    """An address range for segments, on a GPU or on the host."""

    cdef core.Region* native
    cdef readonly size_t created_end  # of the last segment that `create_segment` made

    def __init__(self, Gpu gpu, size_t size):
        cdef core.SegmentDriver* driver = &core.host_segments()
        if gpu is not None:
            driver = gpu.gpu
        with nogil:
            self.native = new core.Region(driver[0], size)
        self.owner = static_pointer_cast[void, core.Region](shared_ptr[core.Region](self.native))
        self.address = <uintptr_t>self.native.data()

    def create_segment(self, size_t offset, size_t size):
        cdef int descriptor
        with nogil:
            descriptor = self.native.create_segment(offset, size)
        self.created_end = offset + size
        return descriptor

    def import_segment(self, size_t offset, size_t size, int descriptor):
        with nogil:
            self.native.import_segment(offset, size, descriptor)

    def pin(self, Gpu gpu not None, bint read_only=False, size_t size=0):
        cdef core.byte* seen_by_gpu
        with nogil:
            seen_by_gpu = self.native.pin(gpu.gpu[0], read_only, size)
        return <uintptr_t>seen_by_gpu


def commit(int descriptor, size_t offset, uintptr_t address, size_t size, int threads):
    with nogil:
        core.commit(descriptor, offset, <core.byte*>address, size, threads)


cdef Memory wrap(shared_ptr[void] buffer):
    if not buffer:
        return None
    cdef Memory memory = Memory.__new__(Memory)
    memory.owner = buffer
    memory.address = <uintptr_t>buffer.get()
    return memory


def reuse_buffer(size_t size):
    return wrap(core.reuse_buffer(size))


def new_buffer(size_t size):
    return wrap(core.new_buffer(size))


def limit_idle_buffers(size_t size):
    with nogil:
        core.limit_idle_buffers(size)


def trim_buffers():
    with nogil:
        core.trim_buffers()
