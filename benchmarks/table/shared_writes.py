"""Two ranks write to one 1 GiB host table at once, beside the same loops without claims of rows."""

import functools
from collections.abc import Callable, Iterator

import torch

import wholestore as ws
from benchmarks.exchange.two_ranks import slowest_rank
from benchmarks.measure import Result, Scale, id_source, on_huge_pages, slowdown, take_turns
from wholestore.table.front.whole_tensor import table_of


def run(scale: Scale) -> Iterator[Result]:
    yield from ws.launch(_measure, 2, scale, device="cpu")[0]


def _measure(comm: ws.Communicator, scale: Scale) -> list[Result]:
    torch.set_num_threads(1)
    return [result for size in (4, 64, 256, 512) for result in _compare(comm, scale, size)]


def _compare(comm: ws.Communicator, scale: Scale, row_bytes: int) -> Iterator[Result]:
    rows, count = scale.of(2**30 // row_bytes), scale.of(100_000)
    table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [rows, row_bytes // 4])
    mapped, values = table_of(table, "table").shards.mapped, on_huge_pages(count, row_bytes // 4)
    mapped.take(torch.arange(0, rows, 4096 // row_bytes))  # so that each rank has every page mapped
    unclaimed: dict[str, Callable[[torch.Tensor], object]] = {
        "scatter": lambda ids: mapped.scatter(ids, values, assume_unique=False),
        "scatter_add": lambda ids: mapped.add(ids, values),
    }
    for name, bare in unclaimed.items():
        ours: Callable[[torch.Tensor], object] = functools.partial(getattr(table, name), values)
        contenders = {"ours": ours, "bare": bare}
        new_ids = id_source("uniform", rows, count, comm.rank)
        seconds = slowest_rank(take_turns(contenders, new_ids, scale.rounds, comm.barrier))
        work = f"{name}, {row_bytes}-byte rows, over one that claims none"
        yield slowdown(work, seconds, "ours", "bare", 1.05)
