"""pyg-lib or DGL, in its own environment. It samples once for each line that it reads.

Arguments: the peer and a folder of arrays. A line in holds the fanouts, the seeds and whether to
weigh. A line out holds the edges sampled and the seconds taken.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

Sample = Callable[[list[int], torch.Tensor, bool], int]


def pyg(offsets: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor) -> Sample:
    import pyg_lib

    def sample(fanouts: list[int], seeds: torch.Tensor, weighted: bool) -> int:
        options = {"edge_weight": weights if weighted else None, "return_edge_id": False}
        rows = pyg_lib.sampler.neighbor_sample(
            offsets, sources, seeds, fanouts, csc=True, **options
        )
        return len(rows[0])

    return sample


def dgl(offsets: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor) -> Sample:
    import dgl

    graph = dgl.graph(("csc", (offsets, sources, [])))
    graph.edata["weight"] = weights

    def sample(fanouts: list[int], seeds: torch.Tensor, weighted: bool) -> int:
        key = (*fanouts, weighted)
        if key not in samplers:  # which keep a map of the nodes between calls
            prob = "weight" if weighted else None
            samplers[key] = dgl.dataloading.NeighborSampler(fanouts[::-1], prob=prob)
        return sum(block.num_edges() for block in samplers[key].sample_blocks(graph, seeds)[2])

    samplers: dict[tuple[int, ...], dgl.dataloading.NeighborSampler] = {}
    return sample


def main(peer: str, folder: str) -> None:
    torch.set_num_threads(1)
    names = ("offsets", "sources", "weights")
    arrays = (torch.from_numpy(np.load(Path(folder, f"{name}.npy"))) for name in names)
    sample = {"pyg": pyg, "dgl": dgl}[peer](*arrays)
    for line in sys.stdin:
        fanouts, seeds, weighted = json.loads(line)
        seeds, start = torch.tensor(seeds), time.perf_counter()
        edges = sample(fanouts, seeds, weighted)
        print(json.dumps([edges, time.perf_counter() - start]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
