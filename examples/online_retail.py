"""What will a customer buy next? A GNN ranks the items from each customer's latest purchases.

torchrun --nproc-per-node 2 examples/online_retail.py FOLDER
python examples/online_retail.py FOLDER --plain    # on PyG's own loaders, which need pyg-lib

FOLDER has purchases.csv.gz. Purchases before November 2011 train, and the later ones test.
docs/datasets.md says where the file comes from.
"""

import csv
import datetime
import gzip
import sys
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv

BUYS, BOUGHT = ("customer", "buys", "item"), ("item", "rev_buys", "customer")
WIDTH, BATCH_SIZE, TOP = 32, 2048, 20
SAMPLING: dict[str, Any] = {
    "num_neighbors": {BOUGHT: [10], BUYS: [0]},
    "time_attr": "time",
    "temporal_strategy": "last",
}


def minute(time: str) -> int:
    return int(datetime.datetime.fromisoformat(f"{time}Z").timestamp()) // 60


def read_purchases(folder: Path) -> HeteroData:
    """An edge for the first time that a customer bought an item."""
    customers: dict[str, int] = {}
    items: dict[str, int] = {}
    firsts: dict[tuple[int, int], str] = {}
    with gzip.open(folder / "purchases.csv.gz", "rt", encoding="utf-8") as lines:
        for row in csv.DictReader(lines):
            if int(row["quantity"]) > 0:
                customer = customers.setdefault(row["customer"], len(customers))
                firsts.setdefault(
                    (customer, items.setdefault(row["item"], len(items))), row["time"]
                )
    data, times = HeteroData(), torch.tensor(list(map(minute, firsts.values())))
    data["customer"].num_nodes, data["item"].num_nodes = len(customers), len(items)
    edges = torch.tensor(list(firsts)).T.contiguous()
    data[BUYS].update({"edge_index": edges, "time": times})
    data[BOUGHT].update({"edge_index": edges.flip(0), "time": times})
    return data


class Model(torch.nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.items = torch.nn.Parameter(0.1 * torch.randn(items, WIDTH))
        self.layer = SAGEConv(WIDTH, WIDTH, root_weight=False)

    def forward(self, batch: HeteroData) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of the batch's customers, and of its items."""
        items = self.items[batch["item"].n_id]
        size = len(items), len(batch["customer"].n_id)
        return self.layer((items, None), batch[BOUGHT].edge_index, size), items


def main(comm: Any, folder: Path, seed: int = 0, epochs: int = 3) -> float:
    """The part of the test purchases that are among their customer's top 20 new items.

    Without a communicator, it all runs in plain PyG.
    """
    torch.manual_seed(seed)
    data, now = read_purchases(folder), minute("2011-11-01 00:00")
    edges, times = data[BUYS].edge_index, data[BUYS].time
    past, device = times < now, "cpu" if comm is None else comm.device
    model = Model(data["item"].num_nodes).to(device)
    bought = torch.zeros(2, data["customer"].num_nodes, len(model.items), dtype=torch.bool)
    bought[(~past).long(), edges[0], edges[1]] = True
    if comm is None:
        from torch_geometric import loader as loaders

        parallel: torch.nn.Module = model
        options = {"batch_size": BATCH_SIZE, **SAMPLING}
    else:
        from wholestore.integrations import pyg as loaders

        data, parallel = (
            loaders.from_data(comm, data),
            torch.nn.parallel.DistributedDataParallel(model),
        )
        options = {"global_batch_size": BATCH_SIZE, **SAMPLING}

    loader = loaders.LinkNeighborLoader(
        data,
        edge_label_index=(BUYS, edges[:, past]),
        edge_label_time=times[past] - 1,  # a purchase must not see itself
        neg_sampling="triplet",
        shuffle=True,
        **options,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        for batch in loader:
            customers, items = parallel(batch)
            gap = items[batch["item"].dst_pos_index] - items[batch["item"].dst_neg_index]
            margins = (customers[batch["customer"].src_index] * gap).sum(1)
            optimizer.zero_grad()
            loss = torch.nn.functional.softplus(-margins).mean()
            (loss * getattr(batch, "loss_weight", 1)).backward()
            optimizer.step()

    hits, eve = torch.zeros((), device=device), torch.full((bought.shape[1],), now - 1)
    with torch.no_grad():
        for batch in loaders.NeighborLoader(
            data, input_nodes="customer", input_time=eve, **options
        ):
            before, after = bought[:, batch["customer"].input_id.cpu()].to(device)
            scores = (model(batch)[0] @ model.items.T).masked_fill(before, -torch.inf)
            hits += after.gather(1, scores.topk(TOP).indices).sum()
    if comm is not None:
        torch.distributed.all_reduce(hits, group=comm.group)
    return float(hits) / int((~past).sum())


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1], "purchases.csv.gz").is_file():
        sys.exit(__doc__)
    if sys.argv[2:] == ["--plain"]:
        recall = main(None, Path(sys.argv[1]))
    else:
        import wholestore as ws

        with ws.init() as world:
            recall = main(world, Path(sys.argv[1]))
    print(f"recall at {TOP}: {recall:.4f}")
