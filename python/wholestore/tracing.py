"""Naming operations in torch's profiler and in Nsight."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import profiler

from wholestore import _torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Nsight gives the processes that it starts this variable, through which NVTX finds it.
_under_nsight = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None


def traced(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A range costs several microseconds, so there is one only while something is profiling."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            if not (_torch.is_profiling() or _under_nsight):
                return function(*arguments, **options)
            with _ranges(f"wholestore::{name}"):
                return function(*arguments, **options)

        return _torch.never_compiled(call)  # which could not follow a native call

    return decorate


@contextmanager
def _ranges(name: str) -> Iterator[None]:
    with ExitStack() as ranges:
        if _torch.is_profiling():
            ranges.enter_context(profiler.record_function(name))
        if _under_nsight:
            ranges.enter_context(torch.cuda.nvtx.range(name))
        yield
