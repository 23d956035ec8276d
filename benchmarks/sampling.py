"""Batches of 1,024 seeds with fanouts 15, 10, 5, in edges per second, beside pyg-lib and DGL."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, power_law_edges

PEERS = Path(__file__).parents[1] / "build/peers"
FANOUTS = [15, 10, 5]
TARGETS = {("pyg", False): 8, ("dgl", False): 5, ("pyg", True): 3, ("dgl", True): 3}

# Gives the edges sampled and the seconds taken.
Sample = Callable[[list[int], list[int], bool], tuple[int, float]]


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    random = np.random.default_rng(1)
    nodes, edges = power_law_edges(scale)
    weights = 1 - random.random(edges.shape[1], np.float32)
    matrix = scipy.sparse.coo_array((weights, edges), (nodes, nodes)).tocsc()
    arrays = {"offsets": matrix.indptr, "sources": matrix.indices, "weights": matrix.data}
    with ExitStack() as stack:
        comm = stack.enter_context(ws.init(device="cpu"))
        graph = ws.Graph.from_csc(comm, matrix.indptr, matrix.indices, weight=matrix.data)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name, array in arrays.items():
            np.save(Path(folder, name), array if name == "weights" else array.astype(np.int64))

        def ours(fanouts: list[int], seeds: list[int], weighted: bool) -> tuple[int, float]:
            sampler = ws.NeighborSampler(graph, fanouts, seed=seeds[0], weighted=weighted)
            ids, start = torch.tensor(seeds), time.perf_counter()
            return sampler.sample(ids).edge_index.shape[1], time.perf_counter() - start

        contenders: dict[str, Sample] = {"ours": ours}
        for peer in ("pyg", "dgl"):
            if (PEERS / peer).exists():
                contenders[peer] = _start(stack, peer, folder)
            else:
                print(f"  {peer} is not set up; run `make peers`")

        def new_seeds() -> list[int]:
            return random.choice(nodes, 1024, replace=False).tolist()  # type: ignore[no-any-return]

        for weighted in (False, True):
            seeds = new_seeds()
            assert len({sample([15], seeds, weighted)[0] for sample in contenders.values()}) == 1
            rates: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(2 + scale.rounds):
                for name, sample in contenders.items():
                    count, seconds = sample(FANOUTS, new_seeds(), weighted)
                    rates[name].append(count / seconds / 1e6)
            yield from _compare({name: found[2:] for name, found in rates.items()}, weighted)


def _compare(rates: dict[str, list[float]], weighted: bool) -> Iterator[Result]:
    kind, ours = "weighted" if weighted else "uniform", rates.pop("ours")
    yield Result(f"{kind}, million edges a second", statistics.median(ours), None, "")
    for peer, theirs in rates.items():
        ratio = statistics.median(fast / slow for fast, slow in zip(ours, theirs, strict=True))
        detail = f"{statistics.median(theirs):.3g} million edges a second"
        yield Result(f"{kind}, over {peer}", ratio, TARGETS[peer, weighted], detail)


def _start(stack: ExitStack, peer: str, folder: str) -> Sample:
    command = PEERS / peer / "bin/python", "-I", Path(__file__).with_name("peer_sampler.py")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "DGLBACKEND": "pytorch"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(
        subprocess.Popen([*command, peer, folder], env=environment, **pipes)  # type: ignore[call-overload]
    )

    def sample(fanouts: list[int], seeds: list[int], weighted: bool) -> tuple[int, float]:
        print(json.dumps([fanouts, seeds, weighted]), file=process.stdin, flush=True)
        count, seconds = json.loads(process.stdout.readline())
        return count, seconds

    return sample
