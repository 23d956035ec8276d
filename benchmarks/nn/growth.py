"""Ten times the work, which must not take much more than ten times as long."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, slowdown, take_turns

# Something to do untimed before each call, and the call.
Case = tuple[Callable[[], object], Callable[[], object]]


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    tables, lookups = (2, 15) if scale.quick else (26, 3000)
    with ws.init(device="cpu") as comm, ExitStack() as folders:

        def loading(size: int) -> Case:
            return _loading(comm, size, folders.enter_context(tempfile.TemporaryDirectory()))

        cases: list[tuple[str, Callable[[int], Case], int]] = [
            ("load of ten times the embeddings", loading, tables),
            ("step over ten times the tables", lambda n: _training(comm, n, 1, _step), tables),
            ("step after ten times the lookups", lambda n: _training(comm, 1, n, _step), lookups),
            ("clipping of ten times the tables", lambda n: _training(comm, n, 1, _clip), tables),
            ("clipping of ten times the lookups", lambda n: _training(comm, 1, n, _clip), lookups),
        ]
        for work, make, size in cases:
            seconds = _time({"ten times": make(10 * size), "once": make(size)}, scale)
            yield slowdown(f"time of a {work}", seconds, "ten times", "once", 12)


def _time(cases: dict[str, Case], scale: Scale) -> dict[str, list[float]]:
    """`take_turns` goes through the cases in order, and asks for an input before each call."""
    preparations = itertools.cycle([prepare for prepare, _ in cases.values()])
    calls = {name: lambda _, call=call: call() for name, (_, call) in cases.items()}
    return take_turns(calls, lambda: next(preparations)(), min(scale.rounds, 5))


def _embeddings(comm: ws.Communicator, count: int) -> list[ws.Embedding]:
    sizes = [1000, 16]
    return [ws.create_embedding(comm, "auto", "cpu", torch.float32, sizes) for _ in range(count)]


def _loading(comm: ws.Communicator, tables: int, folder: str) -> Case:
    embeddings = _embeddings(comm, tables)
    objects: dict[str, Any] = {f"table{index}": each for index, each in enumerate(embeddings)}
    objects["optimizer"] = ws.optim.Adam(embeddings)
    ws.save(folder, objects)
    return lambda: None, lambda: ws.load(folder, objects)


def _step(embeddings: list[ws.Embedding], optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()


def _clip(embeddings: list[ws.Embedding], optimizer: torch.optim.Optimizer) -> None:
    ws.optim.clip_grad_norm_(embeddings, 1.0)


def _training(
    comm: ws.Communicator,
    tables: int,
    lookups: int,
    finish: Callable[[list[ws.Embedding], torch.optim.Optimizer], None],
) -> Case:
    embeddings, ids = _embeddings(comm, tables), torch.arange(4)
    optimizer = ws.optim.SGD(embeddings)

    def backward() -> None:
        optimizer.zero_grad()
        torch.stack([each(ids) for each in embeddings for _ in range(lookups)]).sum().backward()

    return backward, lambda: finish(embeddings, optimizer)
