"""Training 26 keyed tables of 20,000 rows of 64 floats in one packed call, beside plain ones.

The keyed tables are full. Each bag has one id, and the optimizer is Adagrad.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, slowdown, take_turns
from benchmarks.table.keyed import PATTERNS

TABLES, WIDTH = 26, 64

Step = Callable[[torch.Tensor], None]

as_keys = PATTERNS["random"]


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        yield from _many_tables(comm, scale)
        yield from _large_tables(comm, scale)


def _many_tables(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    rows = max(scale.of(20_000), 500)
    plain = _trainer(
        [ws.create_tensor(comm, "auto", "cpu", torch.float32, [rows, WIDTH]) for _ in range(TABLES)]
    )
    keyed, evicting = (_trainer([_full(comm, rows) for _ in range(TABLES)]) for _ in range(2))
    for bags in (1, 16) if scale.quick else (1, 16, 256, 4096):
        calls = max(1, scale.of(400) // bags)

        def inputs(bags: int = bags, calls: int = calls) -> dict[str, list[torch.Tensor]]:
            ids = torch.randint(rows, (calls, TABLES * bags))
            new = torch.where(torch.rand(ids.shape) < 0.1, torch.randint(2**62, ids.shape), ids)
            return {"plain": list(ids), "keyed": list(as_keys(ids)), "new": list(as_keys(new))}

        steps = {"plain": plain, "keyed": keyed, "new": evicting}
        seconds = take_turns(
            {
                name: lambda given, n=name, s=step: [*map(s, given[n])]
                for name, step in steps.items()
            },
            inputs,
            scale.rounds,
        )
        seconds = {name: [each / calls for each in times] for name, times in seconds.items()}
        work = f"time with keys, over plain tables, {bags} bags"
        yield slowdown(work, seconds, "keyed", "plain", 2)
        yield slowdown("the same, with a tenth of new keys or more", seconds, "new", "plain", None)


def _large_tables(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    """Each step admits 128 keys for as many old ones, first sees 128 more, and removes one."""

    def churning(rows: int) -> Callable[[None], None]:
        table = _full(comm, rows, width=1, admit_after=2, evict="lfu")
        train, turns = _trainer([table]), itertools.count(2**40, 128)

        def steps(_: None) -> None:
            for first in itertools.islice(turns, 20):
                train(keys := as_keys(torch.arange(first, first + 256)))
                table.remove(keys[:1])

        return steps

    sizes = {"large": scale.of(2_000_000), "small": max(scale.of(20_000), 1000)}
    contenders = {name: churning(rows) for name, rows in sizes.items()}
    seconds = take_turns(contenders, lambda: None, scale.rounds)
    yield slowdown(
        "time of a step with 2M keys, over one with 20,000", seconds, "large", "small", 1.5
    )


def _full(comm: ws.Communicator, rows: int, width: int = WIDTH, **rules: Any) -> ws.KeyedTensor:
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, width, capacity=rows, **rules)
    table.scatter(torch.ones(rows, width), as_keys(torch.arange(rows)))
    return table


def _trainer(tables: list[ws.WholeTensor]) -> Step:
    bags = {f"t{n}": ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(tables)}
    collection = ws.EmbeddingCollection(bags)
    optimizer, known = ws.optim.Adagrad(collection), {}

    def step(ids: torch.Tensor) -> None:
        if len(ids) not in known:
            shape = len(ids) // len(tables), len(tables) * tables[0].shape[1]
            known[len(ids)] = torch.arange(len(ids) + 1), torch.ones(shape)
        offsets, gradient = known[len(ids)]
        collection(ids, offsets).backward(gradient)
        optimizer.step()

    return step
