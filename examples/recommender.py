"""Matrix factorisation, with the user and item tables sharded over the ranks.

torchrun --standalone --nproc-per-node 2 examples/recommender.py CHECKPOINT_DIR

A second run, on any number of ranks, goes on from the checkpoint.
"""

import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws

USERS, ITEMS, WIDTH, BATCH, STEPS = 5000, 1000, 16, 4096, 200


class Recommender(torch.nn.Module):
    def __init__(self, comm: ws.Communicator) -> None:
        super().__init__()
        self.users = ws.create_embedding(comm, "auto", "cpu", torch.float32, [USERS, WIDTH])
        self.items = ws.create_embedding(comm, "auto", "cpu", torch.float32, [ITEMS, WIDTH])
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        ratings: torch.Tensor = (self.users(users) * self.items(items)).sum(1) + self.mean
        return ratings


def made_up_ratings(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    users, items = (torch.randint(count, (BATCH,), device=device) for count in (USERS, ITEMS))
    return users, items, 3 + torch.cos(users - items)


def main(checkpoint: Path) -> None:
    with ws.init() as comm:
        model = Recommender(comm).to(comm.device)
        parallel = DistributedDataParallel(model, process_group=comm.group)
        dense = torch.optim.Adam(model.parameters(), lr=0.1)
        rows = ws.optim.Adam([model.users, model.items], lr=0.02)
        state = {"model": model, "dense": dense, "rows": rows}
        first = ws.load(checkpoint, state)["step"] if (checkpoint / "manifest.json").exists() else 0

        for step in range(first, first + STEPS):
            torch.manual_seed(step * comm.size + comm.rank)
            users, items, ratings = made_up_ratings(comm.device)
            loss = (parallel(users, items) - ratings).square().mean()
            model.zero_grad()
            loss.backward()
            dense.step()
            rows.step()
            if comm.rank == 0 and (step == first or (step + 1) % 50 == 0):
                print(f"step {step + 1}: squared error {loss.item():.4f}")
        ws.save(checkpoint, {**state, "step": first + STEPS})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
