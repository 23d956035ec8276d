"""The host's time for calls of 16 ids, which is what they cost on a GPU, over plain torch's."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, slowdown, take_turns

ROWS, WIDTH, IDS = 1000, 16, 16

# The ratios of modules whose weight is no Parameter, which set the targets.
LOOKUP, PLAIN_LOOKUP, BAG, STEP = 3.8, 1.62, 1.32, 1.44

Call = Callable[[torch.Tensor], object]


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        start = torch.randn(ROWS, WIDTH)
        ours = _calls(ws.Embedding, ws.EmbeddingBag, ws.from_tensor(comm, start), ws.optim.Adagrad)
        theirs = _calls(torch.nn.Embedding, torch.nn.EmbeddingBag, start, torch.optim.Adagrad)
        theirs["a lookup through F.embedding"] = theirs["a lookup"]
        for work, most in {
            "a lookup": 1.5 * LOOKUP,
            "a lookup through F.embedding": 1.5 * LOOKUP,
            "a lookup with no gradient": 1.5 * PLAIN_LOOKUP,
            "a lookup of 4 bags": BAG,
            "lookup, backward and Adagrad's step": STEP,
        }.items():
            calls = {"ours": ours[work], "torch": theirs[work]}
            repeated = {name: _repeated(call, scale.of(400)) for name, call in calls.items()}
            seconds = take_turns(repeated, id_source("uniform", ROWS, IDS), scale.rounds)
            yield slowdown(f"{work}, over torch's", seconds, "ours", "torch", most)


def _calls(kind: Any, bag_kind: Any, rows: object, optimizer_kind: Any) -> dict[str, Call]:
    embedding, bag = (each.from_pretrained(rows, freeze=False) for each in (kind, bag_kind))
    frozen, gradient = kind.from_pretrained(rows), torch.ones(IDS, WIDTH)
    optimizer = optimizer_kind(embedding.parameters())

    def step(ids: torch.Tensor) -> None:
        embedding(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return {
        "a lookup": embedding,
        "a lookup through F.embedding": lambda ids: F.embedding(ids, embedding.weight),
        "a lookup with no gradient": frozen,
        "a lookup of 4 bags": lambda ids: bag(ids.view(4, -1)),
        "lookup, backward and Adagrad's step": step,
    }


def _repeated(call: Call, times: int) -> Call:
    def repeated(ids: torch.Tensor) -> None:
        for _ in range(times):
            call(ids)

    return repeated
