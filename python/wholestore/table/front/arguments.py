"""Turning what users pass as ids and rows into contiguous tensors on the rank's device."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wholestore._torch import is_recording
from wholestore.checks import MAX_IDS
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU
from wholestore.errors import InvalidIdError, InvalidTypeError, InvalidValueError
from wholestore.memory.row_format import check_cast, check_dtype

# A torch tensor, a NumPy or CuPy array, anything else that speaks DLPack, a list or a number.
ArrayLike = Any

_ID_DTYPES = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def refuse_tracers() -> None:
    if is_recording():
        raise InvalidTypeError(
            "torch.jit.trace and make_fx cannot record it; trace the layers after it, use "
            "torch.compile, or load ws.full_state_dict(model) into a model with nn.Embedding"
        )


def as_tensor(name: str, value: ArrayLike, list_dtype: torch.dtype | None = None) -> torch.Tensor:
    """Shares the value's memory where torch can describe it."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            raise InvalidTypeError(f"{name} must be a plain dense tensor that holds data")
        return value.detach().resolve_conj().resolve_neg()
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask") and np.any(value.mask):
            raise InvalidValueError(f"{name} has masked entries; choose their value with filled()")
        return _from_numpy(name, np.asarray(value))
    if hasattr(value, "__dlpack__"):
        # torch has no negative strides, and its importer ends the process when it meets one.
        if min(getattr(value, "strides", None) or (0,)) < 0:
            value = value.copy()
        return torch.from_dlpack(value)
    try:
        return torch.tensor(value, dtype=list_dtype, device=CPU)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(
            f"{name} must be a tensor, an array or a list of numbers, and this "
            f"{type(value).__name__} is not: {error}"
        ) from None


def check_ids(ids: ArrayLike, name: str = "ids") -> torch.Tensor:
    """The ids as a tensor, wherever they lie."""
    if isinstance(ids, int | list | tuple | range):
        ids = _ids_from_list(ids)
    tensor = as_tensor(name, ids)
    if tensor.dtype in (torch.bool, torch.uint8):
        raise InvalidTypeError(
            f"{name} of {tensor.dtype} would be a mask; pass `mask.nonzero()[:, 0]` instead"
        )
    if tensor.dtype not in _ID_DTYPES:
        raise InvalidTypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    return tensor


def as_ids(ids: ArrayLike, runtime: Runtime, name: str = "ids") -> torch.Tensor:
    ready = (
        type(ids) is torch.Tensor
        and ids.dtype in _ID_DTYPES
        and ids.device == runtime.device
        and ids.layout is torch.strided
        and ids.is_contiguous()
    )
    tensor: torch.Tensor = ids if ready else check_ids(ids, name)
    if tensor.numel() > MAX_IDS:
        raise InvalidValueError(
            f"a call takes at most {MAX_IDS} {name}, not {tensor.numel()}; split it"
        )
    return tensor if ready else runtime.upload(tensor)


def signed_keys(keys: ArrayLike) -> ArrayLike:
    """Unsigned keys as the int64 with their bits. Anything else is left for `as_ids` to check."""
    if isinstance(keys, torch.Tensor):
        if keys.dtype == torch.uint32:  # as many hashes are
            return keys.long()
        return keys.view(torch.int64) if keys.dtype == torch.uint64 else keys
    if isinstance(keys, list | tuple | range):
        return [signed_keys(key) for key in keys]
    if isinstance(keys, int):
        return keys - 2**64 if 2**63 <= keys < 2**64 else keys
    dtype = getattr(keys, "dtype", None)  # of NumPy or CuPy
    if dtype is None and hasattr(keys, "__dlpack__"):  # such as Arrow's arrays
        return signed_keys(as_tensor("keys", keys))
    unsigned = isinstance(dtype, np.dtype) and dtype.name in ("uint32", "uint64")
    return keys.astype(np.int64) if unsigned else keys


def as_values(
    values: ArrayLike, shape: Sequence[int], dtype: torch.dtype, runtime: Runtime, broadcast: bool
) -> torch.Tensor:
    """Rows for a table of `dtype`. They keep their own dtype, unless they come as a list."""
    if (
        type(values) is torch.Tensor
        and (values.dtype == dtype or (values.dtype in _FLOATS and dtype in _FLOATS))
        and values.layout is torch.strided
        and not (values.requires_grad or values.is_nested or dtype.is_complex or values.is_neg())
        and values.shape == shape
        and values.device == runtime.device
        and values.is_contiguous()
    ):
        return values
    if broadcast and isinstance(values, int | float):  # made on the device, so a graph can hold it
        tensor = torch.full((), values, dtype=dtype, device=runtime.device)
    else:
        tensor = as_tensor("values", values, dtype)
    if tensor.dtype != dtype:
        check_cast(tensor.dtype, dtype)
    if tensor.shape != tuple(shape):
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        expands = tensor.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)
        if tensor.shape == (0,) and 0 in shape:  # an empty list has no row shape to give
            tensor = tensor.reshape(shape)
        elif broadcast and expands:
            tensor = runtime.upload(tensor).expand(shape)
        else:
            raise InvalidValueError(
                f"values must have the shape {tuple(shape)}, one row for each id, "
                f"not {tuple(tensor.shape)}"
            )
    return runtime.upload(tensor)


def as_output(
    out: ArrayLike, shape: Sequence[int], dtype: torch.dtype | None, runtime: Runtime
) -> torch.Tensor:
    """The caller's own memory for a result."""
    if isinstance(out, torch.Tensor):
        tensor = out
    elif not hasattr(out, "__dlpack__"):
        raise InvalidTypeError(f"out must be a tensor or an array, not {type(out).__name__}")
    elif min(getattr(out, "strides", None) or (0,)) < 0:
        raise InvalidValueError("out must be contiguous")
    elif isinstance(out, np.ndarray) and not (out.flags.writeable and out.flags.aligned):
        raise InvalidValueError("out must be writable and aligned")
    else:
        tensor = torch.from_dlpack(out)
    if tensor.shape != tuple(shape) or tensor.device != runtime.device:
        raise InvalidValueError(
            f"out must have the shape {tuple(shape)} on {runtime.device}, "
            f"not {tuple(tensor.shape)} on {tensor.device}"
        )
    if dtype is not None and check_dtype(dtype) != tensor.dtype:
        raise InvalidTypeError(f"out is {tensor.dtype}, but dtype asks for {dtype}")
    plain = tensor.layout is torch.strided and not tensor.is_conj() and not tensor.is_neg()
    if not plain or not tensor.is_contiguous():
        raise InvalidValueError("out must be contiguous")
    if tensor.requires_grad:
        raise InvalidValueError("out must not require a gradient, since gather records none")
    return tensor


def _from_numpy(name: str, array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise InvalidTypeError(f"{name} must hold numbers, not {array.dtype}")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.aligned:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # about writes, and inputs are only read
        return torch.from_numpy(array)


def _ids_from_list(ids: Any) -> np.ndarray:
    try:
        array = np.array(ids)
    except ValueError:
        raise InvalidValueError("nested lists of ids must have equal lengths") from None
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind in "Ouf":
        for number in np.array(ids, object).flat:
            if isinstance(number, int) and not -(2**63) <= number < 2**63:
                raise InvalidIdError(f"id {number} is out of range for any table")
    return array
