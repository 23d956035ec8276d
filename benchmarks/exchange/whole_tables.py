"""Bytes between two hosts in a step over 26 tables with 4,096 bags of 20 ids, and TorchRec's."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

import wholestore as ws
from benchmarks.exchange.links import bytes_sent, on_hosts
from benchmarks.hosts import Host, UnavailableError, make_hosts
from benchmarks.measure import Result, Scale, id_source
from wholestore.launching.ranks import Ranks

TABLES, WIDTH, BAG = 26, 64, 20


def run(scale: Scale) -> Iterator[Result]:
    try:
        with make_hosts(2) as hosts, Ranks(2) as ranks:
            yield from ranks.run(on_hosts, _link_bytes, hosts, scale)[0]
    except UnavailableError as error:
        print(f"  skipped: {error}")


def _link_bytes(comm: ws.Communicator, hosts: list[Host], scale: Scale) -> list[Result]:
    import torchrec

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    rows, bags, names = scale.of(50_000), scale.of(4096), [f"f{n}" for n in range(TABLES)]
    configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, f"t{f}", feature_names=[f]) for f in names]
    ours, theirs = EmbeddingBagCollection(configs), _table_wise(configs, comm.size)
    optimizer, gradient = ws.optim.Adagrad(ours), torch.rand(bags, TABLES * WIDTH)
    ids = id_source("uniform", rows, TABLES * bags * BAG, comm.rank)()
    features = torchrec.KeyedJaggedTensor(names, ids, lengths=torch.full((TABLES * bags,), BAG))

    def train_ours() -> None:
        ours(features).values().backward(gradient)
        optimizer.step()

    def train_theirs() -> None:
        theirs(features).wait().values().backward(gradient)

    for _ in range(2):  # since the first step also connects
        sent, usual = (bytes_sent(comm, hosts, train) for train in (train_ours, train_theirs))
    detail = f"{sent / 1e6:.1f} against {usual / 1e6:.1f} MB"
    work = "link bytes, over TorchRec's table-wise plan"
    return [Result(work, sent / usual, 1.25, detail, at_most=True)]


def _table_wise(configs: list[Any], ranks: int) -> Any:
    import torchrec
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    warnings.simplefilter("ignore", FutureWarning)
    plain = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.Adagrad, plain.parameters(), {"lr": 0.01})
    places = {c.name: sharding_plan.table_wise(rank=n % ranks) for n, c in enumerate(configs)}
    plan = sharding_plan.construct_module_sharding_plan(
        plain, places, local_size=1, world_size=ranks, device_type="cpu"
    )
    return torchrec.distributed.DistributedModelParallel(
        plain, device=torch.device("cpu"), plan=ShardingPlan({"": plan})
    )
