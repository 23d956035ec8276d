"""Timing work that a GPU does after its calls have returned."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

import wholestore as ws
from benchmarks.measure import Scale, take_turns

Call = Callable[[torch.Tensor], object]

_MOST_LISTED = 8


def seconds_per_call(
    comm: ws.Communicator,
    scale: Scale,
    contenders: Mapping[str, Call],
    new_ids: Callable[[], torch.Tensor],
    calls: int = 10,
) -> dict[str, list[float]]:
    """By contender and round. Several calls to a timing hide the cost of waiting for the last."""
    calls = 1 if scale.quick else calls

    def run_all(call: Call, batches: Iterable[torch.Tensor]) -> None:
        for ids in batches:
            call(ids)
        comm.barrier()

    awaited = {name: functools.partial(run_all, call) for name, call in contenders.items()}
    seconds = take_turns(
        awaited, lambda: [new_ids() for _ in range(calls)], scale.rounds, comm.barrier
    )
    if scale.lists_kernels:
        for name, call in awaited.items():
            _list_kernels(name, functools.partial(call, [new_ids() for _ in range(calls)]), calls)
    return {name: [time / calls for time in times] for name, times in seconds.items()}


def _list_kernels(contender: str, run: Callable[[], None], calls: int) -> None:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
    kernels = [event for event in profiler.key_averages() if event.self_device_time_total > 0]
    kernels.sort(key=lambda event: -event.self_device_time_total)
    busy, launches = (
        sum(getattr(k, f) for k in kernels) for f in ("self_device_time_total", "count")
    )
    print(f"    {contender}: {busy / calls:.0f} µs on the GPU, in {launches / calls:.0f} launches")
    for kernel in kernels[:_MOST_LISTED]:
        name = re.sub(r"void |\w+::|\(anonymous namespace\)::", "", kernel.key)[:60]
        print(
            f"      {kernel.self_device_time_total / calls:8.1f} {kernel.count / calls:4.0f} {name}"
        )
