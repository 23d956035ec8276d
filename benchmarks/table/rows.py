"""Casts, writes, small calls, threads and growth, on a 4 GiB host table of 128 columns."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import wholestore as ws
from benchmarks.measure import (
    Result,
    Scale,
    id_source,
    numbered_rows,
    on_huge_pages,
    slowdown,
    speedup,
    take_turns,
    with_peak,
)
from wholestore.bindings.memory import trim_buffers

WIDTH = 128


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        for dtype in (torch.float16, torch.bfloat16):
            yield _cast(comm, scale, dtype)
        plain = numbered_rows(on_huge_pages(scale.of(2**23), WIDTH))
        table = ws.from_tensor(comm, plain)
        for measure in (_small_calls, _two_threads, _growth, _writes):
            yield from measure(table, plain, scale)


def _cast(comm: ws.Communicator, scale: Scale, dtype: torch.dtype) -> Result:
    plain = torch.empty(scale.of(2**24), WIDTH, dtype=dtype)
    plain.copy_(torch.rand(len(plain), 1))
    table, new_ids = (
        ws.from_tensor(comm, plain),
        id_source("uniform", len(plain), scale.of(200_000)),
    )
    contenders = {
        "ours": lambda ids: table.gather(ids, dtype=torch.float32),
        "torch": lambda ids: plain.index_select(0, ids).float(),
    }
    assert contenders["ours"](ids := new_ids()).equal(contenders["torch"](ids))
    seconds = take_turns(contenders, new_ids, scale.rounds)
    return speedup(
        f"{str(dtype)[6:]} to float32, over index_select().float()", seconds, "ours", "torch", 5
    )


def _writes(table: ws.WholeTensor, plain: torch.Tensor, scale: Scale) -> Iterator[Result]:
    count = scale.of(200_000)
    values, new_ids = (
        on_huge_pages(count, WIDTH).random_(9),
        id_source("uniform", len(plain), count),
    )
    pairs: dict[str, tuple[Callable[..., object], Callable[..., object]]] = {
        "scatter, over index_copy_": (table.scatter, plain.index_copy_),
        "scatter_add, over index_add_": (table.scatter_add, plain.index_add_),
    }
    for work, (ours, theirs) in pairs.items():
        contenders: dict[str, Callable[[torch.Tensor], object]] = {
            "ours": functools.partial(ours, values),
            "torch": functools.partial(theirs, 0, source=values),
        }
        plain.copy_(table.local())
        ids = new_ids()
        for write in contenders.values():
            write(ids)
        assert table[ids].equal(plain[ids])
        yield speedup(work, take_turns(contenders, new_ids, scale.rounds), "ours", "torch", 1.5)


def _small_calls(table: ws.WholeTensor, plain: torch.Tensor, scale: Scale) -> Iterator[Result]:
    new_ids = id_source("uniform", len(plain), 32 * 1000)

    def ours(batches: tuple[torch.Tensor, ...]) -> None:
        for ids in batches:
            table.gather(ids)

    def theirs(batches: tuple[torch.Tensor, ...]) -> None:
        for ids in batches:
            plain.index_select(0, ids)

    seconds = take_turns({"ours": ours, "torch": theirs}, lambda: new_ids().split(32), scale.rounds)
    yield slowdown(
        "time of 1,000 gathers of 32 ids, over index_select", seconds, "ours", "torch", 3
    )


def _two_threads(table: ws.WholeTensor, plain: torch.Tensor, scale: Scale) -> Iterator[Result]:
    count = scale.of(200_000)
    source, target = plain.numpy(), on_huge_pages(count, WIDTH).numpy()

    def gather(threads: int, ids: torch.Tensor) -> torch.Tensor:
        torch.set_num_threads(threads)
        return table.gather(ids)

    def copy(threads: int, ids: torch.Tensor) -> None:
        rows = source[int(ids[0]) % (len(source) - count) :][:count]
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(rows, threads)))

    contenders = {
        f"{f.__name__} {n}": functools.partial(f, n) for f in (gather, copy) for n in (2, 1)
    }
    with ThreadPoolExecutor(2) as pool:
        seconds = take_turns(contenders, id_source("uniform", len(plain), count), scale.rounds)
    copies = speedup("memcpy on two threads, over one", seconds, "copy 2", "copy 1", None)
    yield copies
    target_gain = min(1.5, 0.9 * copies.ratio)
    yield speedup("gather on two threads, over one", seconds, "gather 2", "gather 1", target_gain)


def _growth(table: ws.WholeTensor, plain: torch.Tensor, scale: Scale) -> Iterator[Result]:
    count = scale.of(200_000)
    new_ids = id_source("uniform", len(plain), 10 * count)
    contenders = {"more": table.gather, "fewer": lambda ids: table.gather(ids[:count])}
    seconds = take_turns(contenders, new_ids, min(scale.rounds, 7))
    yield slowdown("time of a gather with ten times the ids", seconds, "more", "fewer", 12)
    peaks = []
    for gather in contenders.values():
        trim_buffers()
        peaks.append(max(1, with_peak(functools.partial(gather, new_ids()))[1]))
    yield Result("its memory", peaks[0] / peaks[1], 10, f"{peaks[0] / 1e6:.0f} MB", at_most=True)
