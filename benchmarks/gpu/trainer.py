"""The speed of `wholestore train` on a graph of ogbn-products' shape, with one GPU."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, power_law_edges
from wholestore.apps.cli.ranks import run_on_mixed_ranks
from wholestore.apps.training.report import RunReport
from wholestore.apps.training.settings import Settings


def run(scale: Scale) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        with ws.init(device="cuda") as comm:
            settings = write(comm, scale, Path(folder))
            alone = train(comm, settings)
            yield from compare_placements(comm, settings, alone)
        mixed = run_on_mixed_ranks(train, 1, 1, shared_by_two(settings))
    assert mixed is not None
    detail = f"{_times(mixed, alone)}; the CPU took {mixed.shares[1]:.0%}; published: up to 1.41"
    gain = alone.epoch_seconds / mixed.epoch_seconds
    yield Result("with a CPU rank, over the GPU alone", gain, None, detail)


def write(comm: ws.Communicator, scale: Scale, folder: Path) -> Settings:
    nodes, edges = power_law_edges(scale)
    x = ws.create_tensor(comm, "auto", "cpu", torch.float32, [nodes, 100])
    x.local().uniform_()
    seeds = torch.randperm(nodes)
    objects = {
        "graph": ws.Graph.from_edges(comm, *edges, num_nodes=nodes, undirected=True),
        "x": x,
        "y": ws.from_tensor(comm, torch.arange(nodes) % 47),
        "train_idx": seeds[: scale.of(196_000)].clone(),
        "val_idx": seeds[-8:].clone(),
        "test_idx": seeds[-16:-8].clone(),
    }
    ws.save(folder, objects)
    return Settings(folder, "sage", "auto", "cpu", [15, 10, 5], 1024, 1, 0)


def shared_by_two(settings: Settings) -> Settings:
    """The same global batch."""
    return replace(settings, batch_size=settings.batch_size // 2, balance="dynamic")


def compare_placements(
    comm: ws.Communicator, settings: Settings, host: RunReport
) -> Iterator[Result]:
    cached = train(comm, replace(settings, cache_ratio=0.2))
    gpu = train(comm, replace(settings, memory_location="cuda"))
    for name, peer, target in (("none", host, 1.6), ("all on the GPU", gpu, 0.75)):
        speed = peer.epoch_seconds / cached.epoch_seconds
        yield Result(f"a 20% cache, over {name}", speed, target, _times(cached, peer))


def train(comm: ws.Communicator, settings: Settings) -> RunReport:
    """The second of two epochs."""
    from wholestore.apps.training.trainer import GnnTrainer

    trainer = GnnTrainer(comm, settings)
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.run()
        return trainer.run()


def _times(ours: RunReport, peer: RunReport) -> str:
    return f"{ours.epoch_seconds:.2f} against {peer.epoch_seconds:.2f} s an epoch"
