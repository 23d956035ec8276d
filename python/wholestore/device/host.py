"""Host temporaries from recycled buffers, and copies into them."""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from wholestore.bindings import memory
from wholestore.device.limits import host_memory_size, require_host_memory
from wholestore.errors import OutOfMemoryError

CPU = torch.device("cpu")

_SMALLEST_POOLED = 128 * 2**10  # malloc recycles smaller blocks itself
_SMALLEST_CHECKED = 32 * 2**20
_MOST_IDLE = 4 * 2**30  # for one rank
_IDLE_SHARE = 1 / 8  # of a host's memory, for all its ranks
_INTEGERS = {1: torch.uint8, 2: torch.int16}
_PINNED_BYTES = 16 * 2**20
_PINNED_BUFFERS = 6  # one thread's memcpy is several times slower than the link


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED:
        return torch.empty(size=shape, dtype=dtype, device=CPU)  # by name, which parses faster
    buffer = memory.reuse_buffer(size)
    if buffer is None:
        if size >= _SMALLEST_CHECKED:
            make_room(size)
        buffer = memory.new_buffer(size)
    raw = export(buffer, 0, size, CPU)
    return raw if dtype is torch.uint8 and len(shape) == 1 else typed(raw, shape, dtype)


def share_idle_buffers(ranks: int) -> None:
    """Keeps this process to its share, since a rank that runs short can free only its own."""
    size = host_memory_size()
    share = _MOST_IDLE if size is None else int(size * _IDLE_SHARE / ranks)
    memory.limit_idle_buffers(min(share, _MOST_IDLE))


share_idle_buffers(1)  # until `init` knows better, and for a worker process that never calls it


def make_room(size: int) -> None:
    """Raises unless the host can give `size` more bytes."""
    try:
        require_host_memory(size)
    except OutOfMemoryError:
        memory.trim_buffers()
        require_host_memory(size)


def export(source: memory.Memory, offset: int, size: int, device: torch.device) -> torch.Tensor:
    """Bytes of native memory, as a tensor whose storage keeps that memory alive."""
    return torch.from_dlpack(source.export(offset, size, -1 if device == CPU else device.index))


def typed(raw: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The storage of `raw` as a tensor that autograd does not take for a view."""
    result = torch.empty(0, dtype=dtype, device=raw.device)
    result.set_(raw.untyped_storage(), 0, tuple(shape))  # type: ignore[call-overload]
    return result


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's bytes, in one dimension."""
    # A dimension of size one may have any stride, which `view(dtype)` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_into(
    target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """`copy_`, also for the dtypes that torch can hold but has no kernels for."""
    plain = _INTEGERS.get(source.dtype.itemsize) if source.dtype == target.dtype else None
    if plain is None:
        return target.copy_(source, non_blocking)
    target.view(plain).copy_(source.view(plain), non_blocking)
    return target


def to_host(tensor: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
    """A contiguous copy, in `target` if that is given.

    A GPU fills a few pinned buffers in turn, and threads empty them meanwhile. Pinning the whole
    copy would take longer than making it, and torch would keep that memory for good.
    """
    target = host_empty(tensor.shape, tensor.dtype) if target is None else target
    if not (tensor.is_cuda and tensor.is_contiguous() and tensor.numel()):
        return copy_into(target, tensor)
    stream, size = torch.cuda.current_stream(tensor.device), min(tensor.nbytes, _PINNED_BYTES)
    emptying: deque[tuple[torch.Tensor, Future[None]]] = deque()
    with ThreadPoolExecutor(_PINNED_BUFFERS, "wholestore") as threads:
        for source, part in zip(*(as_bytes(t).split(size) for t in (tensor, target)), strict=True):
            if len(emptying) < _PINNED_BUFFERS:
                buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
            else:
                buffer, emptied = emptying.popleft()
                emptied.result()
            filled = buffer[: len(source)].copy_(source, non_blocking=True)
            stream.synchronize()
            emptying.append((buffer, threads.submit(np.copyto, part.numpy(), filled.numpy())))
    for _, emptied in emptying:
        emptied.result()
    return target
