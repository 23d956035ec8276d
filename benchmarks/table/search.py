"""The 10 best of 500,000 rows of 128 numbers, beside torch's product and `topk`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, speedup, take_turns, with_peak

K, WIDTH = 10, 128


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    rows = torch.randn(scale.of(500_000), WIDTH)
    with ws.init(device="cpu") as comm:
        table = ws.from_tensor(comm, rows)
        for metric, count in [("dot", 1), ("dot", 16), ("dot", 256), ("l2", 256)]:
            contenders: dict[str, Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]] = {
                "ours": partial(table.topk, k=K, metric=metric),
                "torch": partial(_plain, rows, metric),
            }
            new_queries = partial(torch.randn, count, WIDTH)
            queries = new_queries()
            (ours, our_peak), (theirs, their_peak) = (
                with_peak(partial(search, queries)) for search in contenders.values()
            )
            assert torch.allclose(ours[0], theirs[0], rtol=1e-4)
            seconds = take_turns(contenders, new_queries, min(scale.rounds, 3 if count > 16 else 9))
            work = f"topk by {metric}, {count} queries, over torch"
            result = speedup(work, seconds, "ours", "torch", 1)
            memory = f", and {our_peak / 2**20:,.0f} against {their_peak / 2**20:,.0f} MiB"
            yield result._replace(detail=result.detail + memory)


def _plain(
    rows: torch.Tensor, metric: str, queries: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if metric == "dot":
        return (queries @ rows.T).topk(K)
    distances, ids = torch.cdist(queries, rows).topk(K, largest=False)
    return distances.square(), ids
