"""WholeGraph's rules for arguments, with errors of the built-in types that its callers catch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch

from wholestore import errors
from wholestore.checks import whole_number
from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError, WholeStoreError
from wholestore.table.front.arguments import ArrayLike, check_ids

MEMORY_TYPES = ("continuous", "chunked", "distributed", "hierarchy")
MEMORY_LOCATIONS = ("cpu", "cuda")
BACKENDS = ("nccl", "nvshmem")
DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)


class ArgumentError(InvalidValueError, AssertionError):
    """What WholeGraph checks with `assert`."""


class CastError(InvalidTypeError, RuntimeError):
    """A cast between a float and an integer."""


class NotOfferedError(WholeStoreError, NotImplementedError):
    """A name of WholeGraph's that wholestore does not offer."""


def left_out(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise NotOfferedError(f"wholestore leaves out WholeGraph's {name}; {advice}")

    refuse.__doc__ = f"""Left out: {advice}.

    Args:
        *arguments: Are not read.
        **options: The same.

    Raises:
        NotImplementedError: Always.
    """
    return refuse


@contextmanager
def checking(job: Job, operation: str, collective: bool) -> Iterator[None]:
    """Local work before a call. The other ranks of a collective call hear of a failure.

    They are by then in the agreement that opens the call, so success costs no message.
    """
    try:
        yield
    except Exception as error:
        if collective:
            kinds = errors.class_for(error).__mro__
            known = next(kind for kind in kinds if kind.__module__ == errors.__name__)
            with suppress(WholeStoreError), job.vote(operation):
                raise known(str(error)) from error
        raise errors.explained(operation, error) from error.__cause__


def check_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise InvalidValueError(
            f"WholeGraph's API takes the dtypes {list(DTYPES)}, not {dtype!r}; "
            "wholestore.create_tensor takes any"
        )
    return dtype


def check_cast(source: torch.dtype, target: torch.dtype) -> None:
    if check_dtype(source).is_floating_point != check_dtype(target).is_floating_point:
        raise CastError(f"{source} cannot become {target}; cast the rows with to()")


def check_partition(counts: Iterable[int] | None) -> list[int] | None:
    if counts is None:
        return None
    return [whole_number("each row count of a partition", count, 1) for count in counts]


def id_vector(ids: ArrayLike) -> torch.Tensor:
    vector = ids if type(ids) is torch.Tensor and ids.dtype == torch.int64 else check_ids(ids)
    if vector.dim() != 1:
        raise ArgumentError(f"ids must have one dimension, not the shape {tuple(vector.shape)}")
    return vector


def check_below(ids: torch.Tensor, rows: int) -> None:
    """For ids that will be translated, and so might land on another row."""
    if len(ids) > 0 and (largest := int(ids.max())) >= rows:
        raise errors.InvalidIdError(f"id {largest} is out of range for {rows} rows")


def check_kind(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidTypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
