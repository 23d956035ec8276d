"""Copying a tensor into ordinary host memory, at the speed of a copy into pinned memory."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from wholestore.device.host import CPU, as_bytes, copy_into, host_empty

_BUFFER_BYTES = 16 * 2**20
_BUFFERS = 6  # one thread's memcpy is several times slower than the link


def to_host(tensor: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
    """A contiguous copy, in `target` if that is given.

    A GPU fills a few pinned buffers in turn, and threads empty them meanwhile. Pinning the whole
    copy would take longer than making it, and torch would keep that memory for good.
    """
    target = host_empty(tensor.shape, tensor.dtype) if target is None else target
    if not (tensor.is_cuda and tensor.is_contiguous() and tensor.numel()):
        return copy_into(target, tensor)
    stream, size = torch.cuda.current_stream(tensor.device), min(tensor.nbytes, _BUFFER_BYTES)
    emptying: deque[tuple[torch.Tensor, Future[None]]] = deque()
    with ThreadPoolExecutor(_BUFFERS, "wholestore") as threads:
        for source, part in zip(*(as_bytes(t).split(size) for t in (tensor, target)), strict=True):
            if len(emptying) < _BUFFERS:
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
