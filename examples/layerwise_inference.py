"""Exact evaluation across ranks: each layer is computed for all nodes, into a table.

torchrun --nproc-per-node 2 examples/layerwise_inference.py
"""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE

import wholestore as ws

NODES, CLASSES, UNLABELLED = 5001, 5, -1


def make_data() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same on every rank. Neighbours tend to share a class, and half the nodes hide theirs."""
    torch.manual_seed(0)
    y = torch.arange(NODES) % CLASSES
    x = torch.randn(NODES, 16) + 0.4 * torch.randn(CLASSES, 16)[y]
    src, dst = torch.randint(NODES // CLASSES * CLASSES, (2, 12 * NODES))
    dst += (y[src] - y[dst]) * (torch.rand(len(src)) < 0.6)
    return x, torch.stack([src, dst]), y.masked_fill(torch.rand(NODES) < 0.5, UNLABELLED)


def accuracy(comm: ws.Communicator, scores: ws.WholeTensor, labels: ws.WholeTensor) -> float:
    """Each rank counts its own rows, so no node is left out or counted twice."""
    own = labels.local()
    counts = torch.stack([(scores.local().argmax(1) == own).sum(), (own != UNLABELLED).sum()])
    dist.all_reduce(counts, group=comm.group)
    return int(counts[0]) / int(counts[1])


def main(comm: ws.Communicator, memory_type: str = "auto") -> None:
    x, edge_index, y = make_data()
    train = (y[:1000] != UNLABELLED).nonzero()[:, 0]
    held_out = y.index_fill(0, train, UNLABELLED)
    graph = ws.Graph.from_edges(comm, *edge_index, num_nodes=NODES, memory_type=memory_type)
    features, labels, test_labels = (
        ws.from_tensor(comm, full, memory_type=memory_type) for full in (x, y, held_out)
    )

    model = GraphSAGE(16, 32, 2, CLASSES).to(comm.device)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = ws.NodeLoader(
        ws.NeighborSampler(graph, [5, 5]),
        train,
        global_batch_size=128,
        features={"x": features},
        seed_features={"y": labels},
    )
    for _ in range(5):
        for batch in loader:
            loss = cross_entropy(parallel(batch.x, batch.edge_index)[: batch.batch_size], batch.y)
            optimizer.zero_grad()
            (loss * batch.loss_weight).backward()
            optimizer.step()

    scores = ws.infer_layerwise(graph, features, model.convs, activation=torch.relu)
    ours = accuracy(comm, scores, test_labels)

    # This graph is small enough to check against PyG on the whole of it.
    whole = model.eval()(x.to(comm.device), edge_index.to(comm.device)).detach()
    torch.testing.assert_close(scores[:], whole, atol=1e-4, rtol=1e-4)
    pygs = (whole.argmax(1).cpu() == held_out)[held_out != UNLABELLED].double().mean()
    if comm.rank == 0:
        print(f"accuracy {ours:.4f}, and by PyG on the whole graph {pygs:.4f}")


if __name__ == "__main__":
    with ws.init() as world:
        main(world)
