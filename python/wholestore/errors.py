"""Every error that wholestore raises derives from WholeStoreError and the matching built-in."""

from types import TracebackType

import torch


class WholeStoreError(Exception):
    """The base of all wholestore errors."""


class InvalidIdError(WholeStoreError, IndexError):
    """An id lies outside its table or graph."""


class InvalidValueError(WholeStoreError, ValueError):
    """An argument or a file holds a value that cannot be used."""


class InvalidTypeError(WholeStoreError, TypeError):
    """An argument has a type or dtype that cannot be used."""


class OutOfMemoryError(WholeStoreError, MemoryError):
    """The host or a GPU lacks the memory."""


class FileError(WholeStoreError, OSError):
    """The system could not read or write a file."""


class ClosedError(WholeStoreError, RuntimeError):
    """The object was closed, or its communicator finalized."""


class MismatchError(WholeStoreError, ValueError, RuntimeError):
    """The ranks made different collective calls."""


class CommunicationError(WholeStoreError, RuntimeError):
    """A rank was lost. Collectives raise until `finalize()` and a new `init()`."""


class DeadlineError(CommunicationError, TimeoutError):
    """A rank did not answer in time."""


class BackendError(WholeStoreError, RuntimeError):
    """The system, CUDA or torch refused something."""


def class_for(error: BaseException) -> type[WholeStoreError]:
    """The class of ours that stands for an error from anywhere."""
    if isinstance(error, WholeStoreError):
        return type(error)
    # torch's CPU allocator, and RMM under torch, raise a plain RuntimeError.
    hinted = "allocate memory" in str(error) or "bad_alloc" in str(error)
    if hinted or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return OutOfMemoryError
    if isinstance(error, TypeError):
        return InvalidTypeError
    if isinstance(error, ValueError | OverflowError):
        return InvalidValueError
    return FileError if isinstance(error, OSError) and error.filename else BackendError


def explained(operation: str, error: Exception) -> WholeStoreError:
    """The error as one of ours, with the operation's name in front."""
    result = class_for(error)(f"{operation}: {error}")
    result.__cause__ = error.__cause__ if isinstance(error, WholeStoreError) else error
    result.__suppress_context__ = True
    return result


class Explaining:
    """Raises any error of its block through `explained`."""

    def __init__(self, operation: str) -> None:
        self.operation = operation

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            raise explained(self.operation, error).with_traceback(traceback)
