"""Sums over 4,096 bags of 20 ids in each of 26 tables of 200,000 rows of 64 floats."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import wholestore as ws
from benchmarks.exchange.two_ranks import slowest_rank
from benchmarks.measure import Result, Scale, id_source, speedup, take_turns

TABLES, WIDTH, BAG, RATE, EPSILON = 26, 64, 20, 0.01, 1e-8


def run(scale: Scale) -> Iterator[Result]:
    yield from ws.launch(_beside_fbgemm, 1, scale, device="cpu")[0]
    yield from ws.launch(_beside_torchrec, 2, scale, device="cpu")[0]


class _Ours:
    def __init__(self, comm: ws.Communicator, rows: int, bags: int) -> None:
        self.tables = [
            ws.create_embedding(comm, "auto", "cpu", torch.float32, [rows, WIDTH]).table
            for _ in range(TABLES)
        ]
        self._module = ws.EmbeddingCollection(
            {str(n): ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(self.tables)}
        )
        self._optimizer = ws.optim.Adagrad(self._module, RATE, eps=EPSILON)
        self._offsets = torch.arange(bags) * BAG
        # Of one sign, or a sum of duplicates near zero would make the order of its terms show.
        self.gradient = torch.rand(bags, TABLES * WIDTH)
        self._gradients = [part.contiguous() for part in self.gradient.split(WIDTH, 1)]

    def look_up(self, ids: torch.Tensor) -> list[torch.Tensor]:
        features = {str(n): (part, self._offsets) for n, part in enumerate(ids.chunk(TABLES))}
        return list(self._module(features).values())

    def train(self, ids: torch.Tensor) -> None:
        torch.autograd.backward(self.look_up(ids), self._gradients)
        self._optimizer.step()


def _sizes(scale: Scale) -> tuple[int, int, int]:
    """The rows of a table, the bags of each, and the rounds."""
    torch.set_num_threads(1)
    return scale.of(200_000), scale.of(4096), min(scale.rounds, 5)


def fbgemm_twin(tables: Sequence[ws.WholeTensor]) -> Any:
    """With a copy of a lone rank's tables, sums and Adagrad."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    twin = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for table in tables],
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        eps=EPSILON,
        pooling_mode=ops.PoolingMode.SUM,
    )
    for weights, table in zip(twin.split_embedding_weights(), tables, strict=True):
        weights.copy_(table.local())
    return twin


def _beside_fbgemm(comm: ws.Communicator, scale: Scale) -> list[Result]:
    rows, bags, rounds = _sizes(scale)
    ours, offsets = _Ours(comm, rows, bags), torch.arange(TABLES * bags + 1) * BAG
    theirs = fbgemm_twin(ours.tables)
    training: dict[str, Callable[[torch.Tensor], object]] = {
        "ours": ours.train,
        "peer": lambda ids: theirs(ids, offsets).backward(ours.gradient),
    }
    ids, results = id_source("Zipf", rows, TABLES * bags * BAG, seed=1)(), []
    for train in training.values():
        train(ids)
    found, expected = torch.cat(ours.look_up(ids), 1), theirs(ids, offsets)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    lookups = {"ours": ours.look_up, "peer": lambda ids: theirs(ids, offsets)}
    for kind in ("uniform", "Zipf"):
        new_ids = id_source(kind, rows, TABLES * bags * BAG)
        with torch.no_grad():
            seconds = take_turns(lookups, new_ids, rounds)
        results.append(speedup(f"pooled lookup, {kind}, over FBGEMM", seconds, "ours", "peer", 1.1))
        seconds = take_turns(training, new_ids, rounds)
        results.append(speedup(f"with Adagrad, {kind}, over FBGEMM", seconds, "ours", "peer", 2))
    return results


def _beside_torchrec(comm: ws.Communicator, scale: Scale) -> list[Result]:
    import torchrec
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    warnings.simplefilter("ignore", FutureWarning)
    rows, bags, rounds = _sizes(scale)
    ours, names = _Ours(comm, rows, bags), [f"f{n}" for n in range(TABLES)]
    configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, f"t{f}", feature_names=[f]) for f in names]
    plain = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    settings = {"lr": RATE, "eps": EPSILON}
    apply_optimizer_in_backward(torch.optim.Adagrad, plain.parameters(), settings)
    theirs: Any = torchrec.distributed.DistributedModelParallel(plain, device=torch.device("cpu"))
    lengths, results = torch.full((TABLES * bags,), BAG), []

    def train(ids: torch.Tensor) -> None:
        features = torchrec.KeyedJaggedTensor(names, ids, lengths=lengths)
        theirs(features).wait().values().backward(ours.gradient)

    for kind in ("uniform", "Zipf"):
        new_ids = id_source(kind, rows, TABLES * bags * BAG, comm.rank)
        contenders = {"ours": ours.train, "peer": train}
        seconds = slowest_rank(take_turns(contenders, new_ids, rounds, comm.barrier))
        work = f"with Adagrad on two ranks, {kind}, over TorchRec"
        results.append(speedup(work, seconds, "ours", "peer", 2))
    return results
