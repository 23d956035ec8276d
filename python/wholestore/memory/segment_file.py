"""Keeping a host segment open, so that a worker process can open it too."""

import os
import weakref
from typing import NamedTuple, Self

from wholestore.errors import ClosedError


class SegmentPath(NamedTuple):
    process: int
    descriptor: int
    inode: int

    def open(self) -> int:
        """Linux lets only the same user do this."""
        cause = "it is another file by now"
        try:
            path = f"/proc/{self.process}/fd/{self.descriptor}"
            if os.readlink(path).startswith("/memfd:"):
                descriptor = os.open(path, os.O_RDWR)
                if os.fstat(descriptor).st_ino == self.inode:
                    return descriptor
                os.close(descriptor)
        except OSError as error:
            cause = error.strerror or ""
        raise ClosedError(
            f"a worker cannot open the rows that process {self.process} holds ({cause}); every "
            "rank must keep the table open until the workers have started"
        )


class SegmentFile:
    def __init__(self, descriptor: int) -> None:
        own = os.dup(descriptor)
        weakref.finalize(self, os.close, own)
        self.path = SegmentPath(os.getpid(), own, os.fstat(own).st_ino)

    @classmethod
    def adopt(cls, descriptor: int) -> Self:
        """Closes the descriptor."""
        try:
            return cls(descriptor)
        finally:
            os.close(descriptor)

    def fileno(self) -> int:
        return self.path.descriptor
