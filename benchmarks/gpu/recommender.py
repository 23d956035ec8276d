"""On one GPU: 4,096 and 16 bags of 20 ids in each of 26 tables of 64 floats, and search."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import wholestore as ws
from benchmarks.gpu.turns import Call, seconds_per_call
from benchmarks.measure import Result, Scale, id_source, speedup
from benchmarks.nn.pooled import BAG, RATE, TABLES, WIDTH

# TorchRec's benchmarks have FBGEMM's fused tables train 13 to 23 times as fast as a loop of
# nn.EmbeddingBag, by SGD on a V100.
OVER_A_LOOP = 13

FORMS = [
    (torch.float32, "sum", False),
    (torch.float16, "sum", False),
    (torch.float32, "sum", True),
    (torch.float32, "max", False),
]


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        for bags in (scale.of(4096), 16):
            yield from _pooled(comm, scale, bags)
        for dtype, mode, weighted in FORMS:
            yield from _one_table(comm, scale, dtype, mode, weighted)
        yield from _search(comm, scale)


def _training(
    look_up: Callable[[torch.Tensor], Any], gradients: Any, optimizer: torch.optim.Optimizer
) -> Call:
    def step(ids: torch.Tensor) -> None:
        torch.autograd.backward(look_up(ids), gradients)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _captured(step: Call, ids: torch.Tensor) -> Call:
    """The step has run before. Each call copies its ids to where the graph reads them."""
    static = ids.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(static)

    def replay(new: torch.Tensor) -> None:
        static.copy_(new)
        graph.replay()

    return replay


def _pooled(comm: ws.Communicator, scale: Scale, bags: int) -> Iterator[Result]:
    rows, all_offsets = scale.of(200_000), torch.arange(TABLES * bags + 1, device=comm.device) * BAG
    offsets = all_offsets[:bags]
    gradients = [torch.rand(bags, WIDTH, device=comm.device)] * TABLES
    plain = [torch.nn.EmbeddingBag(rows, WIDTH, mode="sum") for _ in gradients]
    tables = [ws.from_tensor(comm, bag.weight.detach(), memory_location="cuda") for bag in plain]
    fused = ws.EmbeddingCollection(
        {str(n): ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(tables)}
    )
    loop = torch.nn.ModuleList(plain).to(comm.device)

    def packed(ids: torch.Tensor) -> Any:
        return fused(ids, all_offsets)

    def by_name(ids: torch.Tensor) -> list[torch.Tensor]:
        features = {str(n): (part, offsets) for n, part in enumerate(ids.chunk(TABLES))}
        return list(fused(features).values())

    def one_by_one(ids: torch.Tensor) -> list[torch.Tensor]:
        return [bag(part, offsets) for bag, part in zip(loop, ids.chunk(TABLES), strict=True)]

    lookups = {"packed": packed, "dict": by_name, "loop": one_by_one}
    optimizer, loops = ws.optim.SGD(fused, RATE), torch.optim.SGD(loop.parameters(), RATE)
    steps = {
        "packed": _training(packed, torch.cat(gradients, 1), optimizer),
        "dict": _training(by_name, gradients, optimizer),
    }
    ids = torch.randint(rows, (TABLES * bags * BAG,), device=comm.device)
    steps["packed"](ids)
    steps["captured"] = _captured(steps["packed"], ids)
    steps["dict"](ids)
    steps["captured"](ids)
    steps["loop"] = _training(one_by_one, gradients, loops)
    for _ in range(3):
        steps["loop"](ids)
    with torch.no_grad():
        torch.testing.assert_close(packed(ids), torch.cat(one_by_one(ids), 1), atol=1e-4, rtol=0)

    for kind in ("uniform", "Zipf"):
        draw = id_source(kind, rows, len(ids))
        batches = itertools.cycle([draw().to(comm.device) for _ in range(7)])
        with torch.no_grad():
            seconds = seconds_per_call(comm, scale, lookups, batches.__next__)
        size = f"{bags:,} bags, {kind}, over nn.EmbeddingBag"
        for form in ("packed", "dict"):
            yield speedup(f"{form} lookup, {size}", seconds, form, "loop", 1)
        seconds = seconds_per_call(comm, scale, steps, batches.__next__, calls=2)
        for form in ("packed", "captured", "dict"):
            yield speedup(f"{form} with SGD, {size}", seconds, form, "loop", OVER_A_LOOP)


def _one_table(
    comm: ws.Communicator, scale: Scale, dtype: torch.dtype, mode: str, weighted: bool
) -> Iterator[Result]:
    """As many rows and bags as the 26 have, so that the kernels' time shows and not the host's."""
    rows, bags = TABLES * scale.of(200_000), TABLES * scale.of(4096)
    start = torch.rand(rows, WIDTH, device=comm.device).to(dtype)
    plain = torch.nn.EmbeddingBag.from_pretrained(start, freeze=False, mode=mode)
    ours = ws.EmbeddingBag(ws.from_tensor(comm, start, memory_location="cuda"), mode=mode)
    weights = torch.rand(bags, BAG, device=comm.device) if weighted else None
    gradient = torch.rand(bags, WIDTH, device=comm.device).to(dtype)
    lookups: dict[str, Call] = {
        "ours": functools.partial(ours, per_sample_weights=weights),
        "torch": functools.partial(plain, per_sample_weights=weights),
    }
    steps: dict[str, Call] = {
        "ours": _training(lookups["ours"], gradient, ws.optim.SGD(ours, RATE)),
        "torch": _training(lookups["torch"], gradient, torch.optim.SGD(plain.parameters(), RATE)),
    }
    new_ids = functools.partial(torch.randint, rows, (bags, BAG), device=comm.device)
    form = f"{'weighted ' * weighted}{mode} of {str(dtype).removeprefix('torch.')}"
    with torch.no_grad():
        torch.testing.assert_close(lookups["ours"](ids := new_ids()), lookups["torch"](ids))
        seconds = seconds_per_call(comm, scale, lookups, new_ids)
    yield speedup(f"one table, {form}, over nn.EmbeddingBag", seconds, "ours", "torch", 1)
    seconds = seconds_per_call(comm, scale, steps, new_ids, calls=2)
    yield speedup("  with SGD", seconds, "ours", "torch", 1)
    ours.weight.close()


def _search(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    rows = torch.randn(scale.of(2_000_000), 128, device=comm.device)
    table = ws.from_tensor(comm, rows, memory_location="cuda")
    searches: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "ours": lambda queries: table.topk(queries, 10)[0],
        "torch": lambda queries: (queries @ rows.T).topk(10)[0],
    }
    new_queries = functools.partial(torch.randn, 256, 128, device=comm.device)
    queries = new_queries()
    torch.testing.assert_close(searches["ours"](queries), searches["torch"](queries))
    seconds = seconds_per_call(comm, scale, searches, new_queries, calls=1)
    yield speedup("topk, 256 queries, over torch", seconds, "ours", "torch", 1)
