"""A signal handler that knows the sender, which one that is written in Python is not told."""

from libc.signal cimport SIG_DFL, SIGTERM, signal
from libc.string cimport memset
from posix.signal cimport SA_RESTART, SA_SIGINFO, kill, sigaction, sigaction_t, siginfo_t
from posix.types cimport pid_t
from posix.unistd cimport _exit, getpid

cdef pid_t _worker = 0, _rank = 0
cdef bint _quietly = False


cdef void _handle(int number, siginfo_t* info, void* context) noexcept nogil:
    cdef bint dismissed = number == SIGTERM and info.si_pid == _rank
    cdef bint orphan = kill(_rank, 0) != 0
    if getpid() == _worker and info.si_pid != _worker and not dismissed and not orphan:
        return
    if dismissed and _quietly:
        _exit(0)
    signal(number, SIG_DFL)
    kill(getpid(), number)


def leave_to_rank(pid_t rank, numbers, bint quietly):
    """While the process `rank` lives, this one ignores the signals, but for a SIGTERM from it.

    That ends it, and `quietly` with status 0. Its own children take the signals as usual.
    """
    global _worker, _rank, _quietly
    cdef sigaction_t action
    _worker, _rank, _quietly = getpid(), rank, quietly
    memset(&action, 0, sizeof(action))
    action.sa_sigaction, action.sa_flags = _handle, SA_SIGINFO | SA_RESTART
    for number in numbers:
        sigaction(number, &action, NULL)
