"""A GPU rank without a GPU: the CUDA backend in the emulator, with its tensors on the host."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

from wholestore.device.cpu import Prefetcher
from wholestore.device.cuda import CudaRuntime

_BUILT = Path(__file__).parents[2] / "build/emulator/cpp/tests/libwholestore_emulated.so"
LIBRARY = Path(os.environ.get("WHOLESTORE_EMULATOR", _BUILT))
DEVICE_BYTES = 4 * 2**30
# Each one's CUdevice_attribute, and its usual value.
_ATTRIBUTES = {"register": (99, True), "host_page_tables": (100, False), "read_only": (113, True)}


@functools.cache
def controls():
    """The functions of controls.hpp."""
    library = ctypes.CDLL(str(LIBRARY))
    library.emulator_count.restype = ctypes.c_int64
    return library


def count(what):
    return controls().emulator_count(what.encode())


def fail_next(function):
    controls().emulator_fail_next(function.encode())


@contextlib.contextmanager
def attributes(**values):
    """Changes what the devices support, for the block."""
    try:
        for name, value in values.items():
            controls().emulator_set_attribute(_ATTRIBUTES[name][0], value)
        yield
    finally:
        for number, default in _ATTRIBUTES.values():
            controls().emulator_set_attribute(number, default)


def dirty(shape, dtype):
    """Memory that holds no helpful zeros."""
    tensor = torch.empty(shape, dtype=dtype)
    ctypes.memset(tensor.data_ptr(), 0xA5, tensor.nbytes)
    return tensor


class PrivateBuffer:
    live = 0

    def __init__(self, size):
        self.bytes = dirty((size,), torch.uint8)
        self.ptr = self.bytes.data_ptr()
        PrivateBuffer.live += 1

    def __del__(self):
        PrivateBuffer.live -= 1


class EmulatedGpu(CudaRuntime):
    """Replaces only what calls into torch.cuda or RMM."""

    library = LIBRARY
    collectives = "gloo"

    def __init__(self, ordinal):
        super().__init__(ordinal)
        self.device = torch.device("cpu")

    def activate(self):
        pass

    def stream(self):
        return 0

    def capturing(self):
        return False

    def empty(self, shape, dtype):
        return dirty(shape, dtype)

    def total_bytes(self):
        return DEVICE_BYTES

    def staging(self, size):
        return dirty((size,), torch.uint8)

    def private_memory(self, size):
        if size > DEVICE_BYTES:
            raise MemoryError("std::bad_alloc: out_of_memory")
        return PrivateBuffer(size)

    def order_after(self, earlier):
        return None

    def keep_on_this_stream(self, finish, result):
        return finish

    def start(self, work, result):
        work()
        return lambda: None

    def prefetcher(self):
        return Prefetcher()

    def synchronize(self):
        pass


emulated_gpu = functools.cache(EmulatedGpu)
