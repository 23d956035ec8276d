"""The work that the kernels' launch parameters bear on, each beside a yardstick from torch."""

from collections.abc import Iterator

import wholestore as ws
from benchmarks.gpu import gather as gpu_gather
from benchmarks.gpu import training as gpu_training
from benchmarks.gpu import writes as gpu_writes
from benchmarks.measure import Result, Scale


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        for location, row_bytes in (("cuda", 16), ("cuda", 512), ("cuda", 4096), ("cpu", 512)):
            yield from gpu_gather.compare(comm, scale, None, "continuous", location, row_bytes)
        yield from gpu_writes.compare(comm, scale)
        yield from gpu_training.compare(comm, scale, None, "continuous")
