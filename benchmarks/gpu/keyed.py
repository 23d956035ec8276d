"""Keyed tables of 16M rows of 64 floats on one GPU, 1M keys a call, beside a plain table.

HierarchicalKV's README gives 1,980M keys/s for `find` on an A100.
"""

from collections.abc import Iterator

import wholestore as ws
from benchmarks.measure import Result, Scale
from benchmarks.table.keyed import compare


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from compare(comm, scale, scale.of(16_000_000))
