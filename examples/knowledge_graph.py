"""ComplEx completes the triples of a knowledge graph, with its entities in a table.

torchrun --nproc-per-node 2 examples/knowledge_graph.py FOLDER
python examples/knowledge_graph.py FOLDER --plain    # the same model in plain torch

FOLDER has CoDEx's train.tsv.gz, valid.tsv.gz and test.tsv.gz. docs/datasets.md says where they
come from.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import wholestore as ws

WIDTH, BATCH_SIZE, NEGATIVES, RATE, PENALTY = 64, 2048, 256, 0.1, 0.01


def read_triples(folder: Path) -> list[torch.Tensor]:
    """Each split's rows of head, relation and tail. Each triple comes reversed too."""
    splits = [np.loadtxt(folder / f"{name}.tsv.gz", str) for name in ("train", "valid", "test")]
    names = np.concatenate(splits)
    entities, relations = np.unique(names[:, ::2]), np.unique(names[:, 1])
    numbered = []
    for split in splits:
        head, tail = entities.searchsorted(split[:, ::2].T)
        relation = 2 * relations.searchsorted(split[:, 1])
        both = np.hstack([[head, relation, tail], [tail, relation + 1, head]])
        numbered.append(torch.from_numpy(both).T)
    return numbered


class ComplEx(torch.nn.Module):
    """A row holds the real and imaginary parts of WIDTH numbers."""

    def __init__(self, entities: int, relations: int) -> None:
        super().__init__()
        self.entities = torch.nn.Embedding.from_pretrained(
            0.1 * torch.randn(entities, 2 * WIDTH), freeze=False
        )
        self.relations = torch.nn.Embedding.from_pretrained(
            0.1 * torch.randn(relations, 2 * WIDTH), freeze=False
        )

    def query(self, triples: torch.Tensor) -> torch.Tensor:
        """A vector whose product with an entity's row is that entity's score as the tail."""
        head, relation = self.entities(triples[:, 0]), self.relations(triples[:, 1])
        product = [torch.view_as_complex(rows.view(-1, WIDTH, 2)) for rows in (head, relation)]
        return torch.view_as_real(product[0] * product[1]).flatten(1)

    def forward(self, triples: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
        """The sum of the triples' losses."""
        query, tail = self.query(triples), self.entities(triples[:, 2])
        right = (query * tail).sum(1, keepdim=True)
        scores = torch.cat([right, query @ self.entities(negatives).T], 1)
        size = query.square().sum() + tail.square().sum()
        loss: torch.Tensor = PENALTY * size - scores.log_softmax(1)[:, 0].sum()
        return loss


@torch.no_grad()
def filtered_mrr(model: ComplEx, test: torch.Tensor, known: torch.Tensor, entities: int) -> float:
    """The mean reciprocal rank of each tail among the entities that make no known triple."""
    scores = (model.query(test) @ model.entities(torch.arange(entities)).T).cpu()
    right = scores.gather(1, test[:, 2:])
    questions, which = known[:, :2].unique(dim=0, return_inverse=True)
    is_answer = torch.zeros(len(questions), entities, dtype=torch.bool)
    is_answer[which, known[:, 2]] = True
    ranks = 1 + ((scores >= right) & ~is_answer[which[-len(test) :]]).sum(1)
    return float((1 / ranks).mean())


def main(comm: ws.Communicator | None, folder: Path, epochs: int = 10) -> float:
    """The filtered MRR of the test triples. Without a communicator, it runs in plain torch."""
    torch.manual_seed(0)
    train, _, test = splits = read_triples(folder)
    known = torch.cat(splits)
    entities, relations = (known.amax(0)[:2] + 1).tolist()
    model, (rank, size) = ComplEx(entities, relations), (comm.rank, comm.size) if comm else (0, 1)
    optimizer: torch.optim.Optimizer
    if comm is None:
        optimizer = torch.optim.Adagrad(model.parameters(), RATE, eps=1e-6)
    else:
        ws.shard_embeddings(comm, model)
        optimizer = ws.optim.Adagrad(model, RATE, eps=1e-6, reduce="sum")

    random = torch.Generator().manual_seed(0)  # so that all ranks draw the same batches
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train), generator=random)].split(BATCH_SIZE):
            negatives = torch.randint(entities, (NEGATIVES,), generator=random)
            optimizer.zero_grad()
            model(batch[rank::size], negatives).backward()
            optimizer.step()
    return filtered_mrr(model, test, known, entities)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1], "train.tsv.gz").is_file():
        sys.exit(__doc__)
    if sys.argv[2:] == ["--plain"]:
        mrr = main(None, Path(sys.argv[1]))
    else:
        with ws.init() as world:
            mrr = main(world, Path(sys.argv[1]))
    print(f"filtered MRR: {mrr:.4f}")
