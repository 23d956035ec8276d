"""node2vec on Cora: node embeddings from random walks, scored by a linear classifier.

torchrun --nproc-per-node 2 examples/node2vec.py cora.npz

The sizes are those of PyG's example. docs/datasets.md says where the file comes from.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid

import wholestore as ws

WIDTH, WALK_NODES, CONTEXT, WALKS_PER_NODE, BATCH_SIZE = 128, 20, 10, 10, 128


def context_scores(rows: torch.Tensor) -> torch.Tensor:
    """In each window of a walk, the products of its first node's row with the others'."""
    windows = WALK_NODES - CONTEXT + 1
    products = rows[:, :windows] @ rows.mT
    in_window = torch.ones(products.shape[1:], device=rows.device).triu(1).tril(CONTEXT - 1)
    return products[:, in_window.bool()]


def accuracy(rows: torch.Tensor, data: Mapping[str, torch.Tensor]) -> float:
    """Of logistic regression on the rows of the training nodes."""
    train, test, y = data["train_idx"], data["test_idx"], data["y"]
    model = torch.nn.Linear(WIDTH, int(y.max()) + 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = cross_entropy(model(rows[train]), y[train], reduction="sum")
        (value := value + model.weight.square().sum() / 2).backward()
        return value

    optimizer.step(loss)
    return float((model(rows[test]).argmax(1) == y[test]).float().mean())


def read(path: Path) -> dict[str, torch.Tensor]:
    names = "edge_index", "y", "train_idx", "test_idx"
    return {name: torch.from_numpy(np.load(path)[name]).long() for name in names}


def main(comm: ws.Communicator, path: Path, epochs: int = 15, seed: int = 0) -> float:
    data = read(path)
    graph = ws.Graph.from_edges(comm, *data["edge_index"])  # every node has an edge
    nodes = graph.num_nodes
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [nodes, WIDTH], seed=seed)
    torch.manual_seed(seed)
    embedding.reset_parameters()
    optimizer = ws.optim.Adam(embedding, lr=0.01)

    order = torch.Generator().manual_seed(seed)  # the same on all ranks, which share each batch
    torch.manual_seed(seed * comm.size + comm.rank)  # for walks and negatives, which must differ
    for _ in range(epochs):
        for batch in torch.randperm(nodes, generator=order).split(BATCH_SIZE):
            starts = batch[comm.rank :: comm.size].repeat(WALKS_PER_NODE)
            walks = graph.random_walks(starts, WALK_NODES - 1)
            strangers = torch.randint_like(walks, nodes)
            strangers[:, 0] = walks[:, 0]
            near, far = (context_scores(embedding(ids)) for ids in (walks, strangers))
            optimizer.zero_grad()
            (-logsigmoid(near).mean() - logsigmoid(-far).mean()).backward()
            optimizer.step()
    return accuracy(embedding.gather(torch.arange(nodes)).cpu(), data)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    with ws.init() as world:
        score = main(world, Path(sys.argv[1]))
        if world.rank == 0:
            print(f"test accuracy: {score:.3f}")
