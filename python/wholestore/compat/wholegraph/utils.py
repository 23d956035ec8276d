"""The names and sizes of part files, and torch's dtypes and our strings as the binding's values."""

import os

import torch

from wholestore.checks import one_of
from wholestore.compat.wholegraph._checks import MEMORY_LOCATIONS, MEMORY_TYPES, check_dtype
from wholestore.compat.wholegraph._enums import (
    WholeMemoryDataType,
    WholeMemoryMemoryLocation,
    WholeMemoryMemoryType,
)
from wholestore.errors import InvalidValueError
from wholestore.formats.wholegraph_parts import get_part_file_list, get_part_file_name

__all__ = ["get_part_file_list", "get_part_file_name"]

_DATA_TYPES = {
    torch.float32: WholeMemoryDataType.DtFloat,
    torch.float16: WholeMemoryDataType.DtHalf,
    torch.float64: WholeMemoryDataType.DtDouble,
    torch.bfloat16: WholeMemoryDataType.DtBF16,
    torch.int32: WholeMemoryDataType.DtInt,
    torch.int64: WholeMemoryDataType.DtInt64,
    torch.int16: WholeMemoryDataType.DtInt16,
    torch.int8: WholeMemoryDataType.DtInt8,
}


def torch_dtype_to_wholememory_dtype(torch_dtype: torch.dtype) -> WholeMemoryDataType:
    """The binding's value for a dtype.

    Args:
        torch_dtype: A float of 16 to 64 bits, or a signed integer.

    Raises:
        InvalidValueError: WholeGraph has no such dtype.
    """
    return _DATA_TYPES[check_dtype(torch_dtype)]


def wholememory_dtype_to_torch_dtype(wm_dtype: WholeMemoryDataType) -> torch.dtype:
    """The dtype for a value of the binding.

    Args:
        wm_dtype: A `WholeMemoryDataType`, or its number.

    Raises:
        InvalidValueError: It stands for no dtype.
    """
    for dtype, value in _DATA_TYPES.items():
        if value == wm_dtype:
            return dtype
    raise InvalidValueError(f"{wm_dtype!r} stands for no dtype; use DtFloat to DtInt8")


def str_to_wmb_wholememory_memory_type(str_wmb_type: str) -> WholeMemoryMemoryType:
    name = one_of("the memory type", str_wmb_type, MEMORY_TYPES)
    return WholeMemoryMemoryType[f"Mt{name.title()}"]


def str_to_wmb_wholememory_location(str_wmb_location: str) -> WholeMemoryMemoryLocation:
    on_host = one_of("the memory location", str_wmb_location, MEMORY_LOCATIONS) == "cpu"
    return WholeMemoryMemoryLocation.MlHost if on_host else WholeMemoryMemoryLocation.MlDevice


def get_file_size(filename: str | os.PathLike[str]) -> int:
    if not (os.path.isfile(filename) and os.access(filename, os.R_OK)):
        raise InvalidValueError(f"get_file_size: {filename} is no file that this user can read")
    return os.path.getsize(filename)
