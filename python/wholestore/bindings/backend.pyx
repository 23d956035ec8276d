"""The CPU backend, the GPUs of the CUDA backend, and what a call borrows from Python."""

import os

from libcpp.string cimport string


cdef class NoWait:
    """As `nullcontext`, without its three Python calls."""

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        pass


cdef class Backend:
    """`allocate(bytes)` gives workspace, and `thread_count()` the threads that a call may use.

    Every call that writes to rows of a table runs inside `with writing()`.
    """

    def __init__(self, allocate, thread_count):
        self.native = &core.cpu_backend()
        self.allocate = allocate
        self.thread_count = thread_count
        self.writing = NoWait

    def raise_deferred(self):
        self.native.raise_deferred()


cdef class Gpu(Backend):
    def __init__(self, library, int ordinal, allocate, current_stream):
        cdef string path = os.fsencode(library)
        with nogil:
            self.gpu = &core.open_gpu(path, ordinal)
        self.native = self.gpu
        self.allocate = allocate
        self.current_stream = current_stream
        self.writing = NoWait

    def uuid(self):
        return self.gpu.uuid().decode()

    def shares_memory(self):
        return self.gpu.shares_memory()

    def can_map(self, str uuid):
        return self.gpu.can_map(uuid.encode())

    def free_bytes(self):
        return self.gpu.free_bytes()

    def granularity(self):
        return self.gpu.granularity()

    def synchronize(self):
        with nogil:
            self.gpu.synchronize()


cdef class Call:
    cdef bint pending(self) except -1:
        """Whether the operation is still to run: at first, and after it asked for workspace."""
        if not self.started:
            self.started = True
            return True
        if self.needed == 0:
            return False
        self.lend(self.needed)
        return True

    cdef lend(self, size_t size):
        self.workspace = self.allocate(size)
        self.execution.workspace = <core.byte*>address(self.workspace)
        self.execution.workspace_bytes = size


cdef Call begin(Backend backend):
    cdef Call call = Call.__new__(Call)
    call.allocate = backend.allocate
    if backend.current_stream is None:
        call.execution.threads = backend.thread_count()
    else:
        call.execution.stream = <void*><uintptr_t>backend.current_stream()
    return call


def instruction_set():
    return ("portable", "avx2", "avx512", "neon")[<int>core.best_instruction_set()]
