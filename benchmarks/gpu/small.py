"""Calls of 32 ids on one GPU, whose time is the host's."""

import functools
from collections.abc import Iterator

import torch

import wholestore as ws
from benchmarks.gpu.turns import Call, seconds_per_call
from benchmarks.measure import Result, Scale, slowdown
from benchmarks.nn.training import RATE, WIDTH, sparse_adam, training_step

ROWS, COUNT = 100_000, 32


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        embedding = ws.create_embedding(comm, "auto", "cuda", torch.float32, [ROWS, WIDTH])
        table, plain = embedding.weight, embedding.weight.local().clone()
        gradient = torch.ones(COUNT, WIDTH, device=comm.device)
        new_ids = functools.partial(torch.randint, ROWS, (COUNT,), device=comm.device)
        assert table.gather(ids := new_ids()).equal(plain[ids])
        pairs: dict[str, tuple[Call, Call]] = {
            "a gather, over index_select": (table.gather, lambda ids: plain.index_select(0, ids)),
            "lookup, backward and Adam, over SparseAdam": (
                training_step(embedding, ws.optim.Adam(embedding, RATE), gradient),
                sparse_adam(plain, gradient)[0],
            ),
        }
        for work, (ours, theirs) in pairs.items():
            seconds = seconds_per_call(comm, scale, {"ours": ours, "torch": theirs}, new_ids, 100)
            yield slowdown(f"time of {work}", seconds, "ours", "torch", None)
