"""A rank that works on a GPU."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from wholestore import _torch, bindings
from wholestore.bindings.backend import Gpu
from wholestore.bindings.memory import Borrowed, Memory
from wholestore.device.cpu import Prefetcher, Result, Runtime
from wholestore.device.cuda_graphs import follow_captures
from wholestore.device.host import copy_into, export, typed
from wholestore.device.rmm import rmm_buffer, torch_uses_rmm
from wholestore.errors import BackendError, InvalidValueError

CUDA_LIBRARY = Path(bindings.__file__).with_name("libwholestore_cuda.so")


class CudaRuntime(Runtime):
    backend: Gpu
    library = CUDA_LIBRARY
    collectives = "nccl"  # the torch.distributed backend that takes this device's tensors

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.device = torch.device("cuda", ordinal)
        self.backend = Gpu(self.library, ordinal, self.scratch, self.stream)
        self._retained = RetainedMemory()
        self._prefetch_stream: torch.cuda.Stream | None = None
        follow_captures()

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def stream(self) -> int:
        return _torch.current_raw_stream(self.ordinal)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if torch_uses_rmm() and self.capturing():
            raise BackendError(
                "RMM's pool cannot keep memory for a CUDA graph; after use_rmm_pool(), capture "
                "only gather(out=...) and scatter(assume_unique=True)"
            )
        return torch.empty(size=shape, dtype=dtype, device=self.device)

    def total_bytes(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def staging(self, size: int) -> torch.Tensor:
        """Host bytes for a transfer that cannot start from the GPU."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def private_memory(self, size: int) -> Any:
        """Device memory that no other process maps. The result has a `ptr`."""
        with torch.cuda.device(self.device):
            return rmm_buffer(size)

    def bytes_for_any_stream(self, size: int) -> torch.Tensor:
        buffer = self.private_memory(size)
        memory = Borrowed(buffer.ptr)
        raw = export(memory, 0, size, self.device)
        self.retain([memory], buffer)
        return raw

    def constant(self, data: bytes) -> torch.Tensor:
        if self.capturing():
            raise InvalidValueError(
                "a CUDA graph cannot hold the first call on these tables; make it once before the "
                "capture"
            )
        return super().constant(data)  # whose copy from pageable memory the host waits for

    def order_after(self, earlier: Any) -> Any:
        current = torch.cuda.current_stream(self.device)
        if earlier is not None and earlier != current:
            current.wait_stream(earlier)
        return current

    def _copy(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.is_cpu:
            if self.capturing():
                raise InvalidValueError(f"a CUDA graph takes only ids and values on {self.device}")
            # A copy from the caller's own memory would have to be waited for.
            staged = typed(self.staging(tensor.nbytes), tensor.shape, tensor.dtype)
            tensor = copy_into(staged, tensor)
        return copy_into(self.empty(tensor.shape, dtype), tensor, non_blocking=True)

    def read_at(self, numbers: torch.Tensor, places: list[int]) -> list[int]:
        return numbers.take(self.upload(torch.tensor(places, device="cpu"))).tolist()

    def hand_back(self, *arguments: object) -> None:
        """DLPack makes our stream wait for CuPy's, but not CuPy's for ours."""
        cupy = sys.modules.get("cupy")
        if cupy is None or not any(isinstance(given, cupy.ndarray) for given in arguments):
            return
        theirs = cupy.cuda.get_current_stream(self.ordinal).ptr
        if theirs != self.stream():
            waiting = torch.cuda.default_stream(self.device)
            if theirs != 0:
                waiting = torch.cuda.ExternalStream(theirs, self.device)
            waiting.wait_stream(torch.cuda.current_stream(self.device))

    def keep_on_this_stream(
        self, finish: Callable[[], None], result: torch.Tensor
    ) -> Callable[[], None]:
        origin = torch.cuda.current_stream(self.device)

        def finish_on_origin() -> None:
            waiting = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(origin):
                finish()
            if waiting != origin:
                waiting.wait_stream(origin)
                result.record_stream(waiting)

        return finish_on_origin

    def start(self, work: Callable[[], None], result: torch.Tensor) -> Callable[[], None]:
        work()
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> None:
            waiting = torch.cuda.current_stream(self.device)
            waiting.wait_event(done)
            result.record_stream(waiting)

        return wait

    def prefetcher(self) -> Prefetcher:
        # RMM ignores `record_stream`, and would reuse a batch's memory while the model reads it.
        if torch_uses_rmm():
            return StreamPrefetcher(torch.cuda.current_stream(self.device))
        # Always the same one, since torch keeps freed memory apart by stream.
        if self._prefetch_stream is None:
            # With priority, the few blocks that read host memory need not wait for the model's.
            self._prefetch_stream = torch.cuda.Stream(self.device, priority=-1)
            self.backend.writing = functools.partial(in_order_with, self._prefetch_stream)
        return StreamPrefetcher(self._prefetch_stream)

    def before_write(self) -> None:
        if self._prefetch_stream is not None and not self.capturing():
            torch.cuda.current_stream(self.device).wait_stream(self._prefetch_stream)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def retain(self, memories: Sequence[Memory], companions: object) -> None:
        """Holds memory that kernels use, and whatever must live as long, for `release_dropped`."""
        self._retained.add(memories, companions)

    def release_dropped(self) -> None:
        if not self.capturing():
            self._retained.release_dropped(self.backend.synchronize)


class RetainedMemory:
    """Memory that a GPU may still be using after its last tensor has died.

    Freeing it then could pull it from under a running kernel, or wait for the GPU in the middle of
    a graph capture. So it is held here until a call that may wait.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Sequence[Memory], object]] = []
        self._lock = threading.Lock()

    def add(self, memories: Sequence[Memory], companions: object) -> None:
        """`companions` lives as long as the memory does."""
        with self._lock:
            self._entries.append((memories, companions))

    def release_dropped(self, wait_for_gpu: Callable[[], None]) -> None:
        with self._lock:
            used = [entry for entry in self._entries if any(m.exported for m in entry[0])]
            if len(used) < len(self._entries):
                wait_for_gpu()
                self._entries = used


class StreamPrefetcher(Prefetcher):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        stream.wait_stream(torch.cuda.current_stream(stream.device))

    def __call__(
        self, work: Callable[[], Result], parts: Callable[[Result], Iterable[object]]
    ) -> Callable[[], Result]:
        with torch.cuda.stream(self._stream):
            result = work()
        done = self._stream.record_event()

        def hand_over() -> Result:
            user = torch.cuda.current_stream(self._stream.device)
            user.wait_event(done)
            for part in parts(result):
                if isinstance(part, torch.Tensor) and part.is_cuda:
                    part.record_stream(user)
            return result

        return hand_over


@contextmanager
def in_order_with(stream: torch.cuda.Stream) -> Iterator[None]:
    """Gives the block's work a place in the order of both `stream` and the current one.

    Waits alone would not do, since another thread may add to `stream` between two of them.
    """
    current = torch.cuda.current_stream(stream.device)
    if current == stream or torch.cuda.is_current_stream_capturing():
        yield
        return
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)
