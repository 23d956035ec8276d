"""Refusing an allocation that would not fit, before any rank makes it."""

import gc
from collections import Counter

import torch

from wholestore.bindings.memory import trim_buffers
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.device.limits import Allowance, host_allowances
from wholestore.errors import OutOfMemoryError


def require_memory(job: Job, operation: str, location: str, size: int) -> None:
    """Collective. `size` is this rank's share; ranks under one limit are counted together."""
    try:
        _require(job, operation, location, size, tidy=False)
    except OutOfMemoryError:
        _require(job, operation, location, size, tidy=True)


def _require(job: Job, operation: str, location: str, size: int, tidy: bool) -> None:
    with job.vote(operation):
        if tidy:
            gc.collect()  # a dropped table may be part of a reference cycle
            trim_buffers()
            torch.cuda.empty_cache()
        job.runtime.release_dropped()
    with job.vote(operation) as vote:
        reports = vote.share((size, _allowances(job, location)))
    asked: Counter[str] = Counter()
    for share, allowances in reports.value:
        asked.update({key: share for key, _, _ in allowances})
    # Every rank has the same reports, so all raise alike.
    for rank, (_, allowances) in enumerate(reports.value):
        for key, name, free in allowances:
            try:
                Allowance(key, name, free).require(asked[key])
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"{operation} failed on rank {rank}: {error}") from None


def _allowances(job: Job, location: str) -> list[Allowance]:
    if location == "cpu":
        return host_allowances()
    assert isinstance(job.runtime, CudaRuntime)
    gpu = job.runtime.backend
    return [Allowance(gpu.uuid(), f"GPU {job.runtime.ordinal}", gpu.free_bytes())]
