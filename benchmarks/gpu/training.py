"""Lookup, backward and Adam step for 1M ids of a table of 4M rows of 128 floats, on one GPU."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

import wholestore as ws
from benchmarks.gpu.peer import WholeGraph, find_wholegraph
from benchmarks.gpu.turns import seconds_per_call
from benchmarks.measure import Result, Scale, id_source, speedup
from benchmarks.nn.training import RATE, WIDTH, Step, sparse_adam, training_step


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        yield from compare(comm, scale, find_wholegraph(comm), "continuous")


def compare(
    comm: ws.Communicator, scale: Scale, peer: WholeGraph | None, memory_type: str
) -> Iterator[Result]:
    rows, count = scale.of(4_000_000), scale.of(1_000_000)
    gradient = 1 + torch.rand(count, WIDTH, device=comm.device)
    embedding = ws.create_embedding(
        comm, memory_type, "cuda", torch.float32, [rows, WIDTH], random_init=False
    )
    with ExitStack() as stack:
        stack.callback(embedding.weight.close)
        steps = {"ours": training_step(embedding, ws.optim.Adam(embedding, RATE), gradient)}
        readers: list[Any] = [embedding.gather]
        if comm.size == 1:
            steps["SparseAdam"], weights = sparse_adam(embedding.weight.local(), gradient)
            readers.append(weights.__getitem__)
        if peer is not None:
            theirs = stack.enter_context(peer.embedding(memory_type, "cuda", rows, WIDTH))
            theirs.get_embedding_tensor().get_local_tensor()[0].zero_()
            steps["WholeGraph"] = _wholegraph_step(peer, theirs, gradient)
            readers.append(theirs.gather)

        ids = torch.randint(rows, (count,), device=comm.device)
        for (name, step), read in zip(steps.items(), readers, strict=True):
            comm.barrier()
            step(ids)
            comm.barrier()
            assert (read(ids) + RATE).abs().max() < 1e-5, name  # a first step moves by the rate

        for kind in ("uniform", "Zipf"):
            # Each batch moves gigabytes, so none is still cached when it comes round again.
            draw = id_source(kind, rows, count, seed=comm.rank)
            batches = itertools.cycle([draw().to(comm.device) for _ in range(7)])
            seconds = seconds_per_call(comm, scale, steps, batches.__next__, calls=1)
            for name in list(steps)[1:]:
                aim = 1.5 if name == "WholeGraph" and comm.size == 1 else None
                work = f"Adam, {memory_type}, {kind}, over {name}"
                yield speedup(work, seconds, "ours", name, aim)
            if len(steps) == 1:
                milliseconds = 1e3 * statistics.median(seconds["ours"])
                yield Result(f"Adam, {memory_type}, {kind}, ms", milliseconds, None, "")


def _wholegraph_step(peer: WholeGraph, embedding: Any, gradient: torch.Tensor) -> Step:
    optimizer = peer.api.create_wholememory_optimizer(embedding, "adam", {})
    module = peer.api.WholeMemoryEmbeddingModule(embedding)

    def step(ids: torch.Tensor) -> None:
        module(ids).backward(gradient)
        optimizer.step(RATE)

    return step
