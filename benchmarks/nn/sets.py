"""Packed tables of 64 floats a row with bags of one id, beside FBGEMM's and beside one table."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import wholestore as ws
from benchmarks.exchange.two_ranks import slowest_rank
from benchmarks.measure import Result, Scale, id_source, slowdown, speedup, take_turns
from benchmarks.nn.pooled import EPSILON, RATE, WIDTH, fbgemm_twin

BATCHES = 1, 16, 256, 4096
TABLES = {26: (100_000, 1.5), 200: (10_000, 1)}  # their rows, and the aim for training


def run(scale: Scale) -> Iterator[Result]:
    yield from ws.launch(_beside_fbgemm, 1, scale, device="cpu")[0]
    yield from ws.launch(_beside_one_table, 2, scale, device="cpu")[0]


class Packed:
    def __init__(self, tables: Sequence[ws.WholeTensor]) -> None:
        self.tables = tables
        bags = {str(n): ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(tables)}
        self.look_up = ws.EmbeddingCollection(bags)
        self.optimizer = ws.optim.Adagrad(self.look_up, RATE, eps=EPSILON)

    def train(self, offsets: torch.Tensor, gradient: torch.Tensor, ids: torch.Tensor) -> None:
        self.look_up(ids, offsets).backward(gradient)
        self.optimizer.step()


def _tables(comm: ws.Communicator, memory_type: str, count: int, rows: int) -> Packed:
    sizes = [rows, WIDTH]
    made = (
        ws.create_embedding(comm, memory_type, "cpu", torch.float32, sizes) for _ in range(count)
    )
    return Packed([embedding.table for embedding in made])


def _turns(
    scale: Scale,
    contenders: Mapping[str, Callable[[Any], object]],
    new: Callable[[], Any],
    ids: int,
) -> dict[str, list[float]]:
    """Short calls get more rounds."""
    return take_turns(contenders, new, scale.rounds * (1 if scale.quick or ids > 10_000 else 8))


def _beside_fbgemm(comm: ws.Communicator, scale: Scale) -> list[Result]:
    torch.set_num_threads(1)
    results = []
    for count, (all_rows, aim) in TABLES.items():
        ours = _tables(comm, "auto", count, rows := scale.of(all_rows))
        theirs = fbgemm_twin(ours.tables)
        for batch in BATCHES[:2] if scale.quick else BATCHES:
            new_ids = id_source("uniform", rows, count * batch)
            results += _over_fbgemm(scale, ours, theirs, new_ids, batch, aim)
            results += _dict_over_packed(scale, ours, new_ids, batch) if count == 26 else []
    return results


def _over_fbgemm(
    scale: Scale, ours: Packed, theirs: Any, new_ids: Callable[[], Any], batch: int, aim: float
) -> list[Result]:
    count = len(ours.tables)
    # Of one sign, or a sum of duplicates near zero would make the order of its terms show.
    offsets, gradient = torch.arange(count * batch + 1), torch.rand(batch, count * WIDTH)
    lookups: dict[str, Callable[[Any], Any]] = {
        "ours": lambda ids: ours.look_up(ids, offsets),
        "peer": lambda i: theirs(i, offsets),
    }
    training: dict[str, Callable[[Any], object]] = {
        "ours": functools.partial(ours.train, offsets, gradient),
        "peer": lambda ids: theirs(ids, offsets).backward(gradient),
    }
    if batch == 1:  # while both have the same rows
        ids = new_ids()
        for train in training.values():
            train(ids)
        torch.testing.assert_close(*(look_up(ids) for look_up in lookups.values()))
    with torch.no_grad():
        alone = _turns(scale, lookups, new_ids, count * batch)
    trained, size = _turns(scale, training, new_ids, count * batch), f"{count} x {batch:,} bags"
    return [
        speedup(f"lookup, {size}, over FBGEMM", alone, "ours", "peer", 1),
        speedup(f"with Adagrad, {size}, over FBGEMM", trained, "ours", "peer", aim),
    ]


def _dict_over_packed(
    scale: Scale, ours: Packed, new_ids: Callable[[], Any], batch: int
) -> list[Result]:
    names, starts = list(ours.look_up.keys()), torch.arange(batch)
    offsets, gradient = torch.arange(len(names) * batch + 1), torch.rand(batch, len(names) * WIDTH)
    gradients = [part.contiguous() for part in gradient.split(WIDTH, 1)]

    def new_input() -> tuple[torch.Tensor, dict[str, Any]]:
        parts = (ids := new_ids()).chunk(len(names))
        return ids, {name: (part, starts) for name, part in zip(names, parts, strict=True)}

    def train(given: Any) -> None:
        torch.autograd.backward(list(ours.look_up(given[1]).values()), gradients)
        ours.optimizer.step()

    lookups = {
        "dict": lambda x: ours.look_up(x[1]),
        "packed": lambda x: ours.look_up(x[0], offsets),
    }
    training = {"dict": train, "packed": lambda given: ours.train(offsets, gradient, given[0])}
    with torch.no_grad():
        alone = _turns(scale, lookups, new_input, len(offsets))
    trained, size = _turns(scale, training, new_input, len(offsets)), f"26 x {batch:,} bags"
    return [
        slowdown(f"dict lookup's time, {size}, over packed", alone, "dict", "packed", 3),
        slowdown(f"with Adagrad, dict's time, {size}, over packed", trained, "dict", "packed", 3),
    ]


def _beside_one_table(comm: ws.Communicator, scale: Scale) -> list[Result]:
    torch.set_num_threads(1)
    count, rows, results = 26, scale.of(100_000), []
    many, one = (
        _tables(comm, "distributed", count, rows),
        _tables(comm, "distributed", 1, count * rows),
    )
    for batch in BATCHES[:2] if scale.quick else BATCHES:
        offsets, gradient = torch.arange(count * batch + 1), torch.rand(batch, count * WIDTH)
        new_ids = id_source("uniform", rows, count * batch, comm.rank)
        firsts = torch.arange(count).repeat_interleave(batch) * rows
        contenders = {
            "many": lambda ids, o=offsets, g=gradient: many.train(o, g, ids[0]),
            "one": lambda ids, o=offsets, g=gradient: one.train(o, g.view(-1, WIDTH), ids[1]),
        }

        def new_input(new: Any = new_ids, firsts: torch.Tensor = firsts) -> Any:
            return (ids := new()), ids + firsts

        rounds = scale.rounds * (1 if scale.quick or batch > 256 else 8)
        seconds = slowest_rank(take_turns(contenders, new_input, rounds, comm.barrier))
        work = f"26 distributed tables' time, {batch:,} bags, over one's"
        results.append(slowdown(work, seconds, "many", "one", 1.5))
    return results
