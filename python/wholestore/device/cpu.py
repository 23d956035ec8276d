"""A rank that works on the CPU."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from wholestore.bindings.backend import Backend
from wholestore.device.host import CPU, copy_into, host_empty

Result = TypeVar("Result")


class Prefetcher:
    """Runs work ahead of the caller, from any thread. It sees the caller's writes up to now."""

    def __call__(
        self, work: Callable[[], Result], parts: Callable[[Result], Iterable[object]]
    ) -> Callable[[], Result]:
        """Returns what hands the result, with the tensors among its `parts`, to the caller."""
        result = work()
        return lambda: result


class Runtime:
    """What the rest of the package needs of a processor, as the CPU gives it."""

    device = CPU

    def __init__(self) -> None:
        self.backend = Backend(self.scratch, torch.get_num_threads)
        self._background: ThreadPoolExecutor | None = None
        self._last_task: Future[None] | None = None
        os.register_at_fork(after_in_child=self._forget_thread)

    def activate(self) -> None:
        """Makes this the device of the calling thread."""

    if TYPE_CHECKING:

        def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

    else:
        empty = staticmethod(host_empty)  # which spares a small call many frames

    def scratch(self, size: int) -> torch.Tensor:
        return self.empty((size,), torch.uint8)

    def bytes_for_any_stream(self, size: int) -> torch.Tensor:
        """Bytes that work on any stream may use for as long as the tensor lives."""
        return self.scratch(size)

    def constant(self, data: bytes) -> torch.Tensor:
        """A copy that work on any stream may read at once."""
        source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return self.bytes_for_any_stream(len(data)).copy_(source)

    def capturing(self) -> bool:
        """Whether work is being recorded for a CUDA graph."""
        return False

    def order_after(self, earlier: Any) -> Any:
        """Puts later work behind that of the call that returned `earlier`, if there was one."""
        return None

    def upload(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The tensor on this device, contiguous and of `dtype`. It is copied only if need be."""
        dtype = dtype or tensor.dtype
        if tensor.device == self.device and tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        return self._copy(tensor, dtype)

    def _copy(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return copy_into(self.empty(tensor.shape, dtype), tensor)

    def read_at(self, numbers: torch.Tensor, places: list[int]) -> list[int]:
        """A few elements of a vector. On a GPU the host waits for them."""
        return list(map(numbers.numpy().item, places))

    def hand_back(self, *arguments: object) -> None:
        """Follows a call with the caller's arrays, in case their library has streams of its own."""

    def keep_on_this_stream(
        self, finish: Callable[[], None], result: torch.Tensor
    ) -> Callable[[], None]:
        """Makes the last step toward `result` safe to take later, on any stream."""
        return finish

    def start(self, work: Callable[[], None], result: torch.Tensor) -> Callable[[], None]:
        """Starts one-sided work on `result`, and returns the function that waits for it."""
        if self._background is None:
            self._background = ThreadPoolExecutor(1, "wholestore")
        self._last_task = self._background.submit(work)
        return self._last_task.result

    def prefetcher(self) -> Prefetcher:
        return Prefetcher()

    def before_write(self) -> None:
        """Lets the reads that `start` began see the rows as they were."""
        task = self._last_task
        if task is not None:
            task.exception()  # whoever waits for the task gets its error

    def synchronize(self) -> None:
        """Waits for all the work that this thread has started."""
        self.before_write()

    def release_dropped(self) -> None:
        """Frees the memory of tables that nothing refers to any more."""

    def stop_thread(self) -> None:
        """Ends the runtime's thread. It can be used again afterwards."""
        if self._background is not None:
            self._background.shutdown()
        self._forget_thread()

    def _forget_thread(self) -> None:
        self._background = self._last_task = None
