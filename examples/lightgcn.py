"""PyG's LightGCN under DDP, on made-up users who each buy from one of ten shelves.

torchrun --standalone --nproc-per-node 2 examples/lightgcn.py MODEL.pt

It is an ordinary script, but for the call of `shard_embeddings`. The file that it writes loads
without wholestore.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import LightGCN

import wholestore as ws

USERS, ITEMS, SHELVES, PURCHASES, BATCH, STEPS = 500, 200, 10, 4000, 256, 60


def made_up_purchases() -> torch.Tensor:
    """Pairs of nodes. The items are numbered after the users."""
    users, places = (
        torch.randint(USERS, (PURCHASES,)),
        torch.randint(ITEMS // SHELVES, (PURCHASES,)),
    )
    return torch.stack([users, USERS + SHELVES * places + users % SHELVES])


def main(path: str, device: torch.device) -> None:
    torch.manual_seed(0)
    purchases = made_up_purchases().to(device)
    edges = torch.cat([purchases, purchases.flip(0)], dim=1)
    model = LightGCN(USERS + ITEMS, embedding_dim=16, num_layers=2).to(device)
    ws.shard_embeddings(ws.init(), model)

    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        bought = purchases[:, torch.randint(PURCHASES, (BATCH,))]
        others = torch.stack([bought[0], USERS + torch.randint(ITEMS, (BATCH,), device=device)])
        pairs = torch.cat([bought, others], dim=1)
        loss = model.recommendation_loss(*parallel(edges, pairs).chunk(2), node_id=pairs.unique())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    users, items = torch.arange(USERS + ITEMS, device=device).split([USERS, ITEMS])
    with torch.no_grad():
        best = model.recommend(edges, src_index=users, dst_index=items, k=5)
    if dist.get_rank() == 0:
        right = (best - USERS) % SHELVES == users[:, None] % SHELVES
        print(f"{right.float().mean():.1%} of the recommendations are from the user's shelf")
        torch.save(model.state_dict(), path)


if __name__ == "__main__":
    if len(sys.argv) != 2 or "RANK" not in os.environ:
        sys.exit(__doc__)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main(sys.argv[1], torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    dist.destroy_process_group()
