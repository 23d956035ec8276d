"""Progress bars that leave `multiprocessing` alone."""

from tqdm.std import TqdmDefaultWriteLock, tqdm


class ProgressBar(tqdm):  # type: ignore[misc]
    """tqdm's own lock fixes the program's start method, and may be a file in /dev/shm."""


ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)
