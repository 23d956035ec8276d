"""Lookup, backward and step for 100,000 ids of a table of 2M rows of 128 floats."""

from collections.abc import Callable, Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, speedup, take_turns

WIDTH, RATE, EPSILON = 128, 0.01, 1e-8

Step = Callable[[torch.Tensor], object]


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        yield from _compare(comm, scale, "Adam", {"uniform": 10, "Zipf": 6})
        yield from _compare(comm, scale, "Adagrad", {"uniform": 2.75, "Zipf": 2.75})
        yield from _compare(comm, scale, "RowwiseAdagrad", {"uniform": 1.8, "Zipf": 1.8})


def training_step(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, gradient: torch.Tensor
) -> Step:
    def step(ids: torch.Tensor) -> None:
        module(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def sparse_adam(start: torch.Tensor, gradient: torch.Tensor) -> tuple[Step, torch.Tensor]:
    """The step, and the weights that it changes."""
    plain = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(plain.parameters(), RATE, eps=EPSILON)
    return training_step(plain, optimizer, gradient), plain.weight.detach()


def _fbgemm(start: torch.Tensor, gradient: torch.Tensor, name: str) -> tuple[Step, torch.Tensor]:
    """With sums over bags of one id, which is faster than its unpooled mode."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    kinds = {
        "Adagrad": ops.OptimType.EXACT_ADAGRAD,
        "RowwiseAdagrad": ops.OptimType.EXACT_ROWWISE_ADAGRAD,
    }
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*start.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=kinds[name],
        learning_rate=RATE,
        eps=EPSILON,
        pooling_mode=ops.PoolingMode.SUM,
    )
    offsets = torch.arange(len(gradient) + 1)
    weights = table.split_embedding_weights()[0].copy_(start)
    return lambda ids: table(ids, offsets).backward(gradient), weights


def _compare(
    comm: ws.Communicator, scale: Scale, name: str, targets: dict[str, float]
) -> Iterator[Result]:
    rows, count = scale.of(2_000_000), scale.of(100_000)
    # Of one sign, or a sum of duplicates near zero would make the order of its terms show.
    gradient = torch.rand(count, WIDTH)
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [rows, WIDTH])
    ours = training_step(embedding, getattr(ws.optim, name)(embedding, RATE, eps=EPSILON), gradient)
    start, peer = embedding.weight.local(), "SparseAdam" if name == "Adam" else "FBGEMM"
    theirs, weights = (
        sparse_adam(start, gradient) if name == "Adam" else _fbgemm(start, gradient, name)
    )

    ids = id_source("uniform", rows, count, seed=1)()
    for step in (ours, theirs):
        step(ids)
    torch.testing.assert_close(embedding.gather(ids), weights[ids], atol=1e-5, rtol=0)
    for kind, target in targets.items():
        seconds = take_turns(
            {"ours": ours, peer: theirs}, id_source(kind, rows, count), scale.rounds
        )
        yield speedup(f"{name}, {kind}, over {peer}", seconds, "ours", peer, target)
    embedding.weight.close()
