"""The lock that keeps calls from interleaving, be they of two threads or of a signal handler.

It is compiled because Python runs handlers between the instructions of Python code. Ctrl-C could
leave a lock that is written in Python taken, with no `with` block to release it.
"""

import contextlib
import functools
import inspect
import os
import signal
import threading
import time
from types import FrameType

import torch

from wholestore.errors import BackendError, DeadlineError

cdef extern from "Python.h":
    void* PyEval_GetFrame()
    unsigned long PyThread_get_thread_ident()

# Code that is never a handler's own, and that often lies between two of our sections.
cdef tuple LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + "/",
    os.path.dirname(torch.__file__) + "/",
    contextlib.__file__,
)
cdef int GENERATOR = inspect.CO_GENERATOR
cdef double NAP_SECONDS = 0.1

cdef unsigned long main_thread = threading.main_thread().ident  # the only one that runs handlers
cdef Turn innermost = None  # of the main thread, in any section
cdef list leases = []  # that are held, on any thread
cdef long forks = 0


cdef class Section:
    """`with section(operation):` waits until no other thread is inside. Blocks may nest."""

    cdef object lock, queue
    cdef unsigned long owner
    cdef long depth, waiting, forks

    def __cinit__(self):
        self.reset()

    def __call__(self, str operation):
        cdef Turn turn = Turn.__new__(Turn)
        turn.section, turn.operation = self, operation
        return turn

    def lease(self, frame, str operation, double timeout):
        """A turn that is entered and left by calls inside `frame`, and may be left twice.

        Other code than ours runs in it, which might be waiting for another thread. So that thread
        waits only until the turn has lasted for `timeout`.
        """
        cdef Lease lease = Lease.__new__(Lease)
        lease.section, lease.operation = self, operation
        lease.runner, lease.timeout = frame, timeout
        return lease

    cdef reset(self):
        self.lock, self.queue = threading.Lock(), threading.Lock()
        self.owner, self.depth, self.waiting, self.forks = 0, 0, 0, forks

    cdef acquire(self, unsigned long thread, str operation):
        if self.forks != forks:  # the threads that held it were left behind
            self.reset()
        if self.owner != thread:
            if self.waiting or not self.lock.acquire(False):
                self.waiting += 1
                try:
                    with self.queue:  # or a thread in a tight loop would never let another in
                        self.wait(operation)
                finally:
                    self.waiting -= 1
            self.owner = thread
        self.depth += 1

    cdef wait(self, str operation):
        cdef Lease lease
        while not self.lock.acquire(True, NAP_SECONDS):
            for lease in leases:
                if lease.section is self and time.monotonic() > lease.deadline:
                    raise DeadlineError(
                        f"{operation}: another thread has been in the middle of {lease.operation} "
                        f"for {lease.timeout:g} s"
                    )

    cdef release(self):
        self.depth -= 1
        if self.depth == 0:
            self.owner = 0
            self.lock.release()


cdef class Turn:
    cdef Section section
    cdef str operation
    cdef object frame  # that stays on the stack throughout the block
    cdef Turn outer
    cdef long forks

    def __enter__(self):
        global innermost
        cdef unsigned long thread = PyThread_get_thread_ident()
        self.forks = forks
        if thread == main_thread:
            refuse_handler(self.operation)
            self.frame = self.frame_of_block()
            self.outer, innermost = innermost, self
        try:
            self.section.acquire(thread, self.operation)
        except BaseException:
            self.leave()
            raise

    def __exit__(self, kind, error, traceback):
        if self.forks == forks:
            self.leave()
            self.section.release()

    cdef frame_of_block(self):
        return lasting_frame()

    cdef leave(self):
        global innermost
        cdef Turn inner = innermost
        if inner is self:
            innermost = self.outer
        elif self.frame is not None:  # an interrupted generator ends its block late
            while inner is not None and inner.outer is not self:
                inner = inner.outer
            if inner is not None:
                inner.outer = self.outer
        self.frame = self.outer = None


cdef class Lease(Turn):
    cdef object runner
    cdef double timeout, deadline

    def __enter__(self):
        Turn.__enter__(self)
        self.deadline = time.monotonic() + self.timeout
        leases.append(self)

    def __exit__(self, kind, error, traceback):
        if self in leases:
            leases.remove(self)
            Turn.__exit__(self, kind, error, traceback)

    cdef frame_of_block(self):
        return self.runner


cpdef refuse_handler(str operation):
    """Raises in a signal handler that has interrupted a section.

    A handler runs on the thread that holds the section, as our own nested calls do. Only the stack
    tells them apart: the handler's frame lies between this call and the block that it interrupted.
    """
    if innermost is None or PyThread_get_thread_ident() != main_thread:
        return
    cdef Turn outermost = innermost
    frame, end = current_frame(), innermost.frame
    while frame is not None and frame is not end:
        if not (<str>frame.f_code.co_filename).startswith(LIBRARIES) and is_handler(frame):
            while outermost.outer is not None:
                outermost = outermost.outer
            raise BackendError(
                f"{operation}: a signal handler cannot call it in the middle of "
                f"{outermost.operation}, which goes on unharmed. To save when a signal comes, ask "
                "a ws.StopRequest between steps"
            )
        frame = frame.f_back


def main_thread_is_inside():
    return innermost is not None


cdef object current_frame():
    cdef void* frame = PyEval_GetFrame()
    return None if frame == NULL else <object>frame


cdef object lasting_frame():
    """A context manager's own frames leave the stack while its block runs."""
    frame = current_frame()
    while frame is not None:
        code = frame.f_code
        if not (<int>code.co_flags & GENERATOR or code.co_name in ("__enter__", "enter_context")):
            break
        frame = frame.f_back
    return frame


cdef bint is_handler(frame) except -1:
    """A handler may delete its arguments or uninstall itself, so either sign will do."""
    given = inspect.getargvalues(frame)
    values = [given.locals.get(name) for name in given.args]
    if isinstance(rest := given.locals.get(given.varargs), tuple):
        values += rest
    for number, interrupted in zip(values, values[1:]):
        if isinstance(number, int) and isinstance(interrupted, FrameType):
            return True
    for number in range(1, signal.NSIG):
        if code_of(signal.getsignal(number)) is frame.f_code:
            return True
    return False


cdef object code_of(handler):
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    function = inspect.unwrap(handler if inspect.isroutine(handler) else handler.__call__)
    return getattr(function, "__code__", None)


def _after_fork():
    global forks, innermost, main_thread
    forks, innermost, main_thread = forks + 1, None, PyThread_get_thread_ident()
    leases.clear()


os.register_at_fork(after_in_child=_after_fork)
