"""GraphSAGE on a generated graph of Reddit's shape, held once for any number of ranks.

torchrun --nproc-per-node 2 examples/reddit_shape.py
"""

import argparse
import ctypes
import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE

import wholestore as ws
from wholestore.integrations import pyg

NODES, EDGES, FEATURES, CLASSES = 232_965, 114_615_892, 602, 41


def make_graph(comm: ws.Communicator, nodes: int, edges: int) -> ws.Graph:
    """Each rank makes only its share. Four in five edges join nodes of one class."""
    count = len(range(comm.rank, edges // 2, comm.size))
    src, dst = torch.randint(nodes // CLASSES * CLASSES, (2, count), dtype=torch.int32)
    for sources, targets in zip(src.split(2**20), dst.split(2**20), strict=True):
        targets += (sources % CLASSES - targets % CLASSES) * (torch.rand(len(sources)) < 0.8)
    return ws.Graph.from_local_edges(comm, src, dst, num_nodes=nodes, undirected=True)


def make_features(comm: ws.Communicator, nodes: int) -> tuple[ws.WholeTensor, ws.WholeTensor]:
    x = ws.create_tensor(comm, "auto", "cpu", torch.float32, [nodes, FEATURES])
    classes = torch.arange(*x.row_range) % CLASSES
    x.local().normal_()[torch.arange(len(classes)), classes] += 2
    return x, ws.from_local(comm, classes)  # which ends in a barrier


def held_megabytes(comm: ws.Communicator) -> float:
    """Of all ranks together, without program code. A page that several of them map counts once."""
    ctypes.CDLL(None).malloc_trim(0)  # or the freed edge lists would count
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    kinds = ("Pss_Anon:", "Pss_Shmem:")
    total = torch.tensor(sum(int(line.split()[1]) for line in lines if line.startswith(kinds)))
    dist.all_reduce(total, group=comm.group)
    return int(total) * 1024 / 1e6


def main(comm: ws.Communicator, scale: float, steps: int) -> None:
    torch.manual_seed(comm.rank)
    before, nodes = held_megabytes(comm), int(NODES * scale)
    features, graphs = pyg.FeatureStore(comm), pyg.GraphStore(comm)
    graphs.put_graph(make_graph(comm, nodes, int(EDGES * scale)))
    features[None, "x", None], features[None, "y", None] = make_features(comm, nodes)
    held = held_megabytes(comm) - before
    if comm.rank == 0:
        print(f"{graphs.graph()} and its features take {held:.0f} MB on {comm.size} ranks")

    loader = pyg.NeighborLoader((features, graphs), [25, 10], batch_size=128, shuffle=True)
    model = DistributedDataParallel(GraphSAGE(FEATURES, 64, 2, CLASSES).to(comm.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, batch in enumerate(itertools.islice(loader, steps), 1):
        scores = model(batch.x, batch.edge_index)[: batch.batch_size]
        loss = cross_entropy(scores, batch.y[: batch.batch_size])
        optimizer.zero_grad()
        (loss * batch.loss_weight).backward()
        optimizer.step()
        if comm.rank == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1, help="of the nodes and the edges")
    parser.add_argument("--steps", type=int, default=30)
    with ws.init() as world:
        main(world, **vars(parser.parse_args()))
