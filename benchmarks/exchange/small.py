"""Small work on two ranks, where a call's cost shows. Tables have 100,000 rows of 64 floats."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import wholestore as ws
from benchmarks.measure import Result, Scale, slowdown, speedup, take_turns

ROWS, WIDTH, IDS, TABLES = 100_000, 64, 3328, 26


def run(scale: Scale) -> Iterator[Result]:
    yield from ws.launch(_measure, 2, scale, device="cpu")[0]


def _measure(comm: ws.Communicator, scale: Scale) -> list[Result]:
    torch.set_num_threads(1)
    barriers = {"ours": _times(50, comm.barrier), "gloo": _times(50, dist.barrier)}
    seconds = take_turns(barriers, lambda: None, scale.rounds, comm.barrier)
    results = [speedup("50 barriers, over gloo's own", seconds, "ours", "gloo", 5)]

    alone = comm.split(0 if comm.rank == 0 else None)
    for kind in ("chunked", "distributed"):
        results += _compare_steps(comm, alone, kind, scale)
    return results


def _compare_steps(
    comm: ws.Communicator, alone: ws.Communicator | None, kind: str, scale: Scale
) -> Iterator[Result]:
    rows = scale.of(ROWS)
    trainings = {
        "one": _Training(comm, kind, 1, rows),
        "many": _Training(comm, kind, TABLES, rows),
        # As many bytes as the many, so that it misses the processor's caches as often.
        "large": _Training(comm, kind, 1, TABLES * rows),
    }
    contenders: dict[str, Callable[[torch.Tensor], None]] = {
        "lone": _Training(alone, kind, 1, rows) if alone else lambda ids: None,
        **trainings,
    }
    new_ids = functools.partial(torch.randint, TABLES * rows, (IDS,))
    seconds = take_turns(contenders, new_ids, 10 * scale.rounds, comm.barrier)
    seconds |= {f"step of {name}": training.steps[2:] for name, training in trainings.items()}
    for work, ours, peer, most in [
        ("lookup to step: two ranks over one", "one", "lone", 2),
        (f"lookup to step: {TABLES} tables over one", "many", "one", None),
        (f"step: {TABLES} tables over one", "step of many", "step of one", 1.5),
        (f"step: {TABLES} tables over one as large", "step of many", "step of large", None),
    ]:
        yield slowdown(f"{kind}, {work}", seconds, ours, peer, most)


def _times(count: int, call: Callable[[], object]) -> Callable[[Any], object]:
    return lambda _: [call() for _ in range(count)]


class _Training:
    """Shares the ids out among its tables, and keeps the seconds of each step by itself."""

    def __init__(self, comm: ws.Communicator, kind: str, tables: int, rows: int) -> None:
        self._tables = [
            ws.create_embedding(comm, kind, "cpu", torch.float32, [rows, WIDTH])
            for _ in range(tables)
        ]
        self._optimizer = ws.optim.Adagrad(self._tables)
        self._gradients = torch.randn(IDS, WIDTH).chunk(tables)
        self._rows = rows
        self.steps: list[float] = []

    def __call__(self, ids: torch.Tensor) -> None:
        parts = (ids % self._rows).chunk(len(self._tables))
        rows = [table(part) for table, part in zip(self._tables, parts, strict=True)]
        torch.autograd.backward(rows, self._gradients)
        start = time.perf_counter()
        self._optimizer.step()
        self.steps.append(time.perf_counter() - start)
