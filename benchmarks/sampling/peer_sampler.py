"""pyg-lib or DGL, in its own environment. It works once for each line that it reads.

Arguments: the peer and a folder of arrays. A line in holds the fanouts, the seeds and the work:
"walks" for one from each seed, with the length, p and q in place of the fanouts,
"uniform" or "weighted" for one sample, "epoch" for its own loader over the seeds, with features,
or "train" for that with a step of three GraphSAGE layers on each batch.
A line out holds the edges sampled and the seconds taken.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

BATCH_SIZE, HIDDEN, CLASSES = 1024, 64, 47

Work = Callable[[list[int], torch.Tensor, str], int]


def stepper(model: torch.nn.Module) -> Callable[[torch.Tensor], None]:
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)

    def step(scores: torch.Tensor) -> None:
        torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)) % CLASSES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pyg(
    offsets: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor, x: torch.Tensor
) -> Work:
    import pyg_lib
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import GraphSAGE
    from torch_geometric.sampler import NeighborSampler

    data = Data(x=x, edge_index=torch.stack([sources, torch.repeat_interleave(offsets.diff())]))
    step = stepper(model := GraphSAGE(x.shape[1], HIDDEN, 3, CLASSES, dropout=0.5))

    def train(batch: Data) -> int:
        trimming = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        step(model(batch.x, batch.edge_index, **trimming)[: batch.batch_size])
        return int(batch.num_edges)

    @functools.cache
    def sampler(*fanouts: int) -> NeighborSampler:
        return NeighborSampler(data, list(fanouts), is_sorted=True)

    def work(fanouts: list[int], seeds: torch.Tensor, kind: str) -> int:
        if kind == "walks":
            return int(pyg_lib.sampler.random_walk(offsets, sources, seeds, *fanouts).numel())
        if kind in ("epoch", "train"):
            options = {"batch_size": BATCH_SIZE, "neighbor_sampler": sampler(*fanouts)}
            loader = NeighborLoader(data, fanouts, seeds, shuffle=True, **options)
            if kind == "train":
                return sum(map(train, loader))
            return sum(batch.edge_index.shape[1] for batch in loader if batch.x is not None)
        weight = weights if kind == "weighted" else None
        rows = pyg_lib.sampler.neighbor_sample(
            offsets, sources, seeds, fanouts, csc=True, edge_weight=weight, return_edge_id=False
        )
        return len(rows[0])

    return work


def dgl(
    offsets: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor, x: torch.Tensor
) -> Work:
    import dgl

    graph = dgl.graph(("csc", (offsets, sources, [])))
    graph.edata["weight"], graph.ndata["x"] = weights, x
    widths = (x.shape[1], HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES)
    step = stepper(layers := torch.nn.ModuleList(dgl.nn.SAGEConv(*w, "mean") for w in widths))

    def train(blocks: list[dgl.DGLGraph]) -> int:
        rows = layers[0](blocks[0], blocks[0].srcdata["x"])
        for layer, block in zip(layers[1:], blocks[1:], strict=True):
            rows = layer(block, torch.nn.functional.dropout(rows.relu()))
        step(rows)
        return sum(block.num_edges() for block in blocks)

    @functools.cache  # DGL walks along out-edges
    def forwards() -> dgl.DGLGraph:
        return dgl.graph(("csr", (offsets, sources, [])))

    @functools.cache  # a sampler keeps a map of the nodes between calls
    def sampler(weighted: bool, *fanouts: int) -> dgl.dataloading.NeighborSampler:
        return dgl.dataloading.NeighborSampler(fanouts[::-1], prob="weight" if weighted else None)

    def work(fanouts: list[int], seeds: torch.Tensor, kind: str) -> int:
        if kind == "walks":
            length, p, q = fanouts
            if p == q == 1:
                return int(dgl.sampling.random_walk(forwards(), seeds, length=length)[0].numel())
            return int(dgl.sampling.node2vec_random_walk(forwards(), seeds, p, q, length).numel())
        chosen = sampler(kind == "weighted", *fanouts)
        if kind in ("epoch", "train"):
            loader = dgl.dataloading.DataLoader(
                graph, seeds, chosen, batch_size=BATCH_SIZE, shuffle=True
            )
            if kind == "train":
                return sum(train(blocks) for _, _, blocks in loader)
            # Reading a block's features is what fetches them.
            batches = (blocks for _, _, blocks in loader if blocks[0].srcdata["x"] is not None)
            return sum(block.num_edges() for blocks in batches for block in blocks)
        return sum(block.num_edges() for block in chosen.sample_blocks(graph, seeds)[2])

    return work


def main(peer: str, folder: str) -> None:
    torch.set_num_threads(1)
    names = ("offsets", "sources", "weights", "x")
    arrays = (torch.from_numpy(np.load(Path(folder, f"{name}.npy"))) for name in names)
    work = {"pyg": pyg, "dgl": dgl}[peer](*arrays)
    for line in sys.stdin:
        fanouts, seeds, kind = json.loads(line)
        seeds, start = torch.tensor(seeds), time.process_time()
        edges = work(fanouts, seeds, kind)
        print(json.dumps([edges, time.process_time() - start]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
