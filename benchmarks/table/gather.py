"""200,000 random rows of a 4 GiB host table, beside torch, NumPy and a bare loop."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch

import wholestore as ws
from benchmarks.measure import (
    Result,
    Scale,
    id_source,
    numbered_rows,
    on_huge_pages,
    speedup,
    take_turns,
)
from benchmarks.table.bare_loop import fastest_bare_loop

# Each width, with its targets over plain `index_select` and over a copy of as many bytes.
WIDTHS = {
    16: (3.5, None),
    32: (None, None),
    64: (None, None),
    128: (3.5, None),
    256: (None, None),
    400: (6, 0.6),
    512: (6, 0.75),
    1024: (None, 0.8),
    4096: (6, 0.65),
}


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    usual, tuned = torch.empty(scale.of(2**30)), on_huge_pages(scale.of(2**30))
    with ws.init(device="cpu") as comm:
        for row_bytes in WIDTHS:
            shape = len(usual) // (row_bytes // 4), row_bytes // 4
            plain, huge = (rows[: shape[0] * shape[1]].view(shape) for rows in (usual, tuned))
            yield from _compare(comm, scale, plain.copy_(numbered_rows(huge)), huge)


def _compare(
    comm: ws.Communicator, scale: Scale, plain: torch.Tensor, huge: torch.Tensor
) -> Iterator[Result]:
    table, count, row_bytes = ws.from_tensor(comm, plain), scale.of(200_000), plain[0].nbytes
    out, new_ids = on_huge_pages(count, plain.shape[1]), id_source("uniform", len(plain), count)
    array, out_array = huge.numpy(), out.numpy()
    contenders: dict[str, Callable[[torch.Tensor], object]] = {
        "ours": table.gather,
        "usual": lambda ids: plain.index_select(0, ids),
        "torch": lambda ids: torch.index_select(huge, 0, ids, out=out),
        # The default mode would go through a buffer.
        "NumPy": lambda ids: array.take(ids.numpy(), 0, out_array, "clip"),
        "bare": fastest_bare_loop(table.local(), on_huge_pages(*out.shape), new_ids),
    }
    ids = new_ids()
    assert all(torch.as_tensor(gather(ids)).equal(plain[ids]) for gather in contenders.values())
    contenders["copy"] = lambda ids: np.copyto(
        out_array, array[int(ids[0]) % (len(array) - count) :][:count]
    )
    seconds = take_turns(contenders, new_ids, scale.rounds)
    best = min(("torch", "NumPy"), key=lambda name: statistics.median(seconds[name]))
    work, (over_usual, over_copy) = f"gather, {row_bytes}-byte rows, over", WIDTHS[row_bytes]
    yield speedup(f"{work} index_select", seconds, "ours", "usual", over_usual)
    yield speedup(f"{work} tuned {best}", seconds, "ours", best, 1.3)
    yield speedup(f"{work} the bare loop", seconds, "ours", "bare", 0.9)
    if over_copy:
        yield speedup(f"{work} memcpy", seconds, "ours", "copy", over_copy)
