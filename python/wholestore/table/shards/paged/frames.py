"""The host memory of resident rows, which the rank's processor reads and writes in place."""

import itertools
import mmap
import os
from collections.abc import Sequence

import torch

from wholestore.bindings.memory import Region
from wholestore.bindings.pager import BYTES_PER_FRAME
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, export, make_room, typed
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.memory.storage import commit_in_steps

_ALIGNMENT = 256


class Frames:
    """`count` ids, and as many rows of each format. The addresses are the host's."""

    def __init__(self, runtime: Runtime, count: int, formats: Sequence[RowFormat]) -> None:
        sizes = [8 * count, *(row.size * count for row in formats)]
        *offsets, end = [0, *itertools.accumulate(s + -s % _ALIGNMENT for s in sizes)]
        size = end + -end % mmap.PAGESIZE or mmap.PAGESIZE
        make_room(size)
        region = Region(None, size)
        descriptor = region.create_segment(0, size)
        try:
            commit_in_steps(descriptor, region.address, size)
        finally:
            os.close(descriptor)
        self.frame_bytes = BYTES_PER_FRAME + sum(row.size for row in formats)
        self.count, seen_at = count, region.address
        self.ids, *self.addresses = (region.address + offset for offset in offsets)
        ids = typed(export(region, 0, size, CPU), (count,), torch.int64)
        if isinstance(runtime, CudaRuntime):
            seen_at = region.pin(runtime.backend)
            runtime.retain([region], None)
            ids = typed(export(region, 0, size, runtime.device), (count,), torch.int64)
        self.rows = [
            Rows.at(runtime, row, count, seen_at + offset, ids)
            for row, offset in zip(formats, offsets[1:], strict=True)
        ]
        for rows in self.rows:
            rows.view.on_host, rows.view.row_ids = True, ids
