"""An epoch of `train`, beside DGL's blocks and PyG with `trim_to_layer`, in processor time.

The graph has ogbn-products' shape, and the model three GraphSAGE layers of 64. An epoch is four
batches of 1,024 seeds with fanouts 15, 10, 5.
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, speedup
from benchmarks.sampling.peer_sampler import CLASSES
from benchmarks.sampling.peers import costs_in_turns, start, start_peers
from benchmarks.sampling.samplers import FANOUTS, products

TARGETS = {"pyg": 1, "dgl": 1}

# With one node to validate and one to test, a run is little but its epoch.
_TRAIN = """
import json, pathlib, sys, time, torch, wholestore as ws
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.trainer import GnnTrainer

torch.set_num_threads(1)
with ws.init(device="cpu") as comm:
    folder, fanouts = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
    trainer = GnnTrainer(comm, Settings(folder, "sage", "auto", "cpu", fanouts, 1024, 1, 0))
    for _ in sys.stdin:
        start = time.process_time()
        trainer.run()
        print(json.dumps([0, time.process_time() - start]), flush=True)
"""


def run(scale: Scale) -> Iterator[Result]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with ws.init(device="cpu") as comm:
            graph, x = products(comm, scale, folder)
            seeds = np.random.default_rng(2).choice(
                len(x), 4096 // (8 if scale.quick else 1), False
            )
            y = ws.from_tensor(comm, torch.arange(len(x)) % CLASSES)
            splits = {"train_idx": seeds, "val_idx": seeds[:1], "test_idx": seeds[:1]}
            ws.save(saved := Path(folder, "saved"), {"graph": graph, "x": x, "y": y, **splits})

        command = [sys.executable, "-c", _TRAIN, saved, str(FANOUTS)]
        contenders = {"ours": start(stack, command)}
        contenders |= start_peers(stack, "peer_sampler.py", folder, "pyg", "dgl")
        given = FANOUTS, seeds.tolist(), "train"
        costs = costs_in_turns(contenders, lambda: given, min(scale.rounds, 3), by_edge=False)
    yield Result("ms for an epoch", 1e3 * statistics.median(costs["ours"]), None, "")
    for peer in list(contenders)[1:]:
        yield speedup(f"an epoch, over {peer}", costs, "ours", peer, TARGETS[peer])
