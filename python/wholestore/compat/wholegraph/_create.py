"""The steps that making a tensor and making an embedding share."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch

import wholestore as ws
from wholestore.checks import one_of, whole_number
from wholestore.compat.wholegraph._checks import (
    MEMORY_TYPES,
    ArgumentError,
    check_dtype,
    check_kind,
    check_partition,
    checking,
)
from wholestore.compat.wholegraph.comm import (
    WholeMemoryCommunicator,
    job_behind,
    native_of,
    tables_of,
)
from wholestore.formats.open import PathLike
from wholestore.formats.wholegraph_parts import count_rows, open_parts


def creating(comm: WholeMemoryCommunicator) -> AbstractContextManager[None]:
    check_kind("comm", comm, WholeMemoryCommunicator)
    return checking(job_behind(comm), "create", True)


def check_sizes(sizes: Iterable[int]) -> list[int]:
    shape = [whole_number("each size", size) for size in sizes]
    if len(shape) not in (1, 2):
        raise ArgumentError(f"a tensor has one or two dimensions, not the sizes {shape}")
    return shape


def sizes_of(
    comm: WholeMemoryCommunicator,
    files: PathLike | Iterable[PathLike],
    dtype: torch.dtype,
    columns: int,
) -> tuple[list[PathLike], list[int]]:
    with creating(comm):
        row_shape = [columns] if whole_number("last_dim_size", columns) else []
        sources = open_parts(files, check_dtype(dtype), row_shape)
        if not sources:
            raise ws.InvalidValueError("the list of files is empty")
    return [source.path for source in sources], [count_rows(sources), *row_shape]


def create_table(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    location: str,
    dtype: torch.dtype,
    sizes: list[int],
    partition: Iterable[int] | None,
) -> ws.WholeTensor:
    with creating(comm):
        one_of("memory_type", memory_type, MEMORY_TYPES)
        check_dtype(dtype)
        counts = check_partition(partition)
    if (memory_type, location) == ("chunked", "cpu"):  # WholeGraph's has a global view
        memory_type = "continuous"
    table = ws.create_tensor(native_of(comm), memory_type, location, dtype, sizes, partition=counts)
    tables_of[comm].add(table)
    return table
