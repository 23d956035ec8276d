"""Lookup, backward and Adam step for 1M ids of a table of 4M rows of 128 floats, on one GPU."""

from collections.abc import Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, speedup, take_turns
from benchmarks.training import RATE, WIDTH, Step, sparse_adam, training_step


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from compare(comm, scale)


def compare(comm: ws.Communicator, scale: Scale) -> Iterator[Result]:
    rows, count = scale.of(4_000_000), scale.of(1_000_000)
    gradient = torch.rand(count, WIDTH, device=comm.device)
    embedding = ws.create_embedding(comm, "auto", "cuda", torch.float32, [rows, WIDTH])

    def awaited(step: Step) -> Step:
        def run_and_wait(ids: torch.Tensor) -> None:
            step(ids)
            comm.barrier()

        return run_and_wait

    contenders = {
        "ours": awaited(training_step(embedding, ws.optim.Adam(embedding, RATE), gradient)),
        "torch": awaited(sparse_adam(embedding.weight.local(), gradient)[0]),
    }
    for kind in ("uniform", "Zipf"):
        draw = id_source(kind, rows, count)
        batches = iter([draw().to(comm.device) for _ in range(2 * (scale.rounds + 2))])
        seconds = take_turns(contenders, batches.__next__, scale.rounds, comm.barrier)
        yield speedup(f"Adam, {kind}, over SparseAdam", seconds, "ours", "torch", None)
