"""Batches of 1,024 seeds with fanouts 15, 10, 5, beside PyG and DGL, in processor time.

Samplers are compared in edges per second. An epoch is 8 batches, with 100 features a node.
Walks are 16,384 of 20 steps, where pyg-lib has no node2vec.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, power_law_edges, speedup
from benchmarks.sampling.peers import Contender, costs_in_turns, start_peers

FANOUTS = [15, 10, 5]
TARGETS = {
    "uniform": {"pyg": 10, "dgl": 6},
    "weighted": {"pyg": 3, "dgl": 3},
    "epoch": {"pyg": 6, "dgl": 4},
}


def products(comm: ws.Communicator, scale: Scale, folder: str) -> tuple[ws.Graph, ws.WholeTensor]:
    """A graph and features of ogbn-products' shape. The peers find their arrays in `folder`."""
    random = np.random.default_rng(1)
    nodes, edges = power_law_edges(scale)
    weights = 1 - random.random(edges.shape[1], np.float32)
    matrix = scipy.sparse.coo_array((weights, edges), (nodes, nodes)).tocsc()
    arrays = {"offsets": matrix.indptr, "sources": matrix.indices, "weights": matrix.data}
    arrays["x"] = random.random((nodes, 100), np.float32)
    for name, array in arrays.items():
        np.save(Path(folder, name), array if array.dtype.kind == "f" else array.astype(np.int64))
    graph = ws.Graph.from_csc(comm, matrix.indptr, matrix.indices, weight=matrix.data)
    return graph, ws.from_tensor(comm, arrays["x"])


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    random = np.random.default_rng(2)
    with ExitStack() as stack:
        comm = stack.enter_context(ws.init(device="cpu"))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        graph, x = products(comm, scale, folder)

        def ours(fanouts: list[int], seeds: list[int], kind: str) -> tuple[int, float]:
            ids, start = torch.tensor(seeds), time.process_time()
            if kind == "walks":
                length, p, q = fanouts
                edges = graph.random_walks(ids, length, p=p, q=q, weighted=False).numel()
                return edges, time.process_time() - start
            sampler = ws.NeighborSampler(graph, fanouts, seed=seeds[0], weighted=kind == "weighted")
            start = time.process_time()
            if kind == "epoch":  # prefetch would use a second thread
                loader = ws.NodeLoader(sampler, ids, features={"x": x}, prefetch=0)
                edges = sum(batch.num_edges for batch in loader)
            else:
                parts = ids.split(16 if kind == "small" else len(ids))
                edges = sum(sampler.sample(part).num_edges for part in parts)
            return edges, time.process_time() - start

        def new_seeds(count: int) -> list[int]:
            return list(map(int, random.choice(graph.num_nodes, count, replace=False)))

        sizes: dict[str, Contender] = {
            "16": lambda: ours(FANOUTS, new_seeds(1024), "small"),
            "1024": lambda: ours(FANOUTS, new_seeds(1024), "uniform"),
        }
        costs = costs_in_turns(sizes, tuple, scale.rounds, by_edge=True)
        yield speedup("batches of 16 seeds, over 1,024, by the edge", costs, "16", "1024", 0.5)

        contenders = {"ours": ours} | start_peers(stack, "peer_sampler.py", folder, "pyg", "dgl")
        for kind, targets in TARGETS.items():
            size, rounds = (8192, min(scale.rounds, 5)) if kind == "epoch" else (1024, scale.rounds)
            seeds = new_seeds(size)
            assert len({work([15], seeds, kind)[0] for work in contenders.values()}) == 1

            def arguments(size: int = size, kind: str = kind) -> tuple[object, ...]:
                return FANOUTS, new_seeds(size), kind

            costs = costs_in_turns(contenders, arguments, rounds, by_edge=kind != "epoch")
            unit = "an epoch" if kind == "epoch" else "a million edges"
            yield Result(f"{kind}, ms for {unit}", 1e3 * statistics.median(costs["ours"]), None, "")
            for peer in list(contenders)[1:]:
                yield speedup(f"{kind}, over {peer}", costs, "ours", peer, targets[peer])

        for p, q in ((1, 1), (0.25, 4), (4, 0.25)):
            able = {name: work for name, work in contenders.items() if name != "pyg" or p == q}

            def walks(law: tuple[float, ...] = (20, p, q)) -> tuple[object, ...]:
                return law, new_seeds(scale.of(16_384)), "walks"

            costs = costs_in_turns(able, walks, scale.rounds, by_edge=True)
            for peer in list(able)[1:]:
                yield speedup(f"walks with {p=}, {q=}, over {peer}", costs, "ours", peer, 5)
