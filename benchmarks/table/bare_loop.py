"""The limit for random rows on this machine: the fastest of several loops that only copy."""

import ctypes
import functools
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.measure import take_turns

FORMS = 7  # of bare_loop.cpp, which differ in their prefetch hints and stores
LINES_AHEAD = (16, 32, 64, 128)
ROWS_AHEAD = 16  # tried as well, however long the rows are


def fastest_bare_loop(
    rows: torch.Tensor, out: torch.Tensor, new_ids: Callable[[], torch.Tensor]
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Chosen in rounds of its own, so that luck in the choice does not count in its time."""
    row_bytes = rows[0].nbytes
    loop = _compiled(row_bytes)

    def gather(form: int, ahead: int, ids: torch.Tensor) -> torch.Tensor:
        loop(form, rows.data_ptr(), ids.data_ptr(), len(ids), ahead, out.data_ptr())
        return out

    distances = {ROWS_AHEAD} | {max(1, lines // -(-row_bytes // 64)) for lines in LINES_AHEAD}
    loops = {
        f"{form}, {ahead}": functools.partial(gather, form, ahead)
        for form in range(FORMS)
        for ahead in distances
    }
    seconds = take_turns(loops, new_ids, 3)
    return loops[min(loops, key=lambda name: statistics.median(seconds[name]))]


def _compiled(row_bytes: int) -> Callable[..., None]:
    options = "-O2", "-std=c++20", "-march=native", "-shared", "-fPIC", f"-DROW_BYTES={row_bytes}"
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/bare_loop.so"
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", *options, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).bare_gather
    address, number = ctypes.c_void_p, ctypes.c_int64
    loop.argtypes, loop.restype = [ctypes.c_int, address, address, number, number, address], None
    return loop
