"""Will a driver fail to finish? A GNN over F1DB's tables sees only what came before the race.

torchrun --nproc-per-node 2 examples/f1db.py FOLDER
python examples/f1db.py FOLDER --plain    # the same on PyG's own loader, which needs pyg-lib

FOLDER has a .csv.gz for each table. Races of 1990 to 2004 train, and those from 2010 on test.
docs/datasets.md says where the tables come from.
"""

import argparse
import csv
import datetime
import gzip
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

PARENTS = {
    "driver": "drivers",
    "constructor": "constructors",
    "race": "races",
    "circuit": "circuits",
}
FACTS = ("results", "qualifying", "driver_standings", "constructor_standings")
NUMBERS = ("order", "position", "grid", "laps", "points")
WIDTH, FANOUTS, BATCH_SIZE = 16, [8, 1], 256


def day(date: str) -> int:
    return datetime.date.fromisoformat(date).toordinal()


def features(row: dict[str, str]) -> list[float]:
    texts = [row.get(name, "") for name in NUMBERS]
    numbers = [float(text) / 20 if text.replace(".", "").isdigit() else 0 for text in texts]
    return [*numbers, bool(row.get("reason_retired"))]


def read_graph(folder: Path) -> HeteroData:
    """A node for each row, and an edge each way for each foreign key."""
    data, tables = HeteroData(), {}
    for name in (*PARENTS.values(), *FACTS):
        with gzip.open(folder / f"{name}.csv.gz", "rt", encoding="utf-8") as lines:
            rows = tables[name] = list(csv.DictReader(lines))
        data[name].x = torch.tensor([features(row) for row in rows], dtype=torch.float32)
        if "date" in rows[0]:
            data[name].time = torch.tensor([day(row["date"]) for row in rows])
    for key, parent in PARENTS.items():
        places = {row[f"{key}_id"]: place for place, row in enumerate(tables[parent])}
        for name, rows in tables.items():
            if name != parent and f"{key}_id" in rows[0]:
                ends = [list(range(len(rows))), [places[row[f"{key}_id"]] for row in rows]]
                data[name, key, parent].edge_index = torch.tensor(ends)
                data[parent, f"rev_{key}", name].edge_index = torch.tensor(ends[::-1])
    return data


class Model(torch.nn.Module):
    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.encoders = torch.nn.ModuleDict(
            {kind: torch.nn.Linear(x.shape[1] + 1, WIDTH) for kind, x in data.x_dict.items()}
        )
        self.layers = torch.nn.ModuleList(
            HeteroConv({kind: SAGEConv(WIDTH, WIDTH) for kind in data.edge_types}) for _ in FANOUTS
        )
        self.head = torch.nn.Linear(WIDTH, 1)

    def forward(self, batch: HeteroData) -> torch.Tensor:
        x, now = {}, batch["drivers"].seed_time
        for kind, nodes in batch.node_items():
            days = now[nodes.batch] - nodes.time if "time" in nodes else 0 * nodes.n_id
            x[kind] = self.encoders[kind](torch.cat([nodes.x, days[:, None].log1p() / 5], 1))
        for layer in self.layers:
            x = {kind: rows.relu() for kind, rows in layer(x, batch.edge_index_dict).items()}
        return self.head(x["drivers"][: len(now)])[:, 0]  # type: ignore[no-any-return]


def area_under_roc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    others = scores[labels == 0].sort().values
    beaten = sum(torch.searchsorted(others, scores[labels == 1], right=r) for r in (False, True))
    return float(torch.as_tensor(beaten).double().mean()) / 2 / len(others)


def main(comm: Any, folder: Path, seed: int = 0, epochs: int = 2) -> float:
    """The test's AUROC. Without a communicator, it all runs in plain PyG."""
    torch.manual_seed(seed)
    data = read_graph(folder)
    drivers, times = data["results", "drivers"].edge_index[1], data["results"].time
    failed, device = data["results"].x[:, -1], "cpu" if comm is None else comm.device
    model: torch.nn.Module = Model(data).to(device)
    if comm is None:
        from torch_geometric.loader import NeighborLoader

        size = {"batch_size": BATCH_SIZE}
    else:
        from wholestore.integrations.pyg import NeighborLoader, from_data

        data, size = from_data(comm, data), {"global_batch_size": BATCH_SIZE}
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def split(first: str, end: str, **options: Any) -> tuple[Any, torch.Tensor]:
        chosen = (day(first) <= times) & (times < day(end))
        options |= {"time_attr": "time", "temporal_strategy": "last", **size}
        seeds, eve = ("drivers", drivers[chosen]), times[chosen] - 1  # a race must not see itself
        loader = NeighborLoader(data, FANOUTS, seeds, input_time=eve, **options)
        return loader, failed[chosen].to(device)

    loader, labels = split("1990-01-01", "2005-01-01", shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in loader:
            loss = binary_cross_entropy_with_logits(model(batch), labels[batch["drivers"].input_id])
            optimizer.zero_grad()
            (loss * getattr(batch, "loss_weight", 1)).backward()
            optimizer.step()

    loader, labels = split("2010-01-01", "2100-01-01")
    scores = torch.zeros_like(labels)
    with torch.no_grad():
        for batch in loader:
            scores[batch["drivers"].input_id] = model(batch)
    if comm is not None:
        torch.distributed.all_reduce(scores, group=comm.group)
    return area_under_roc(scores, labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.folder / "results.csv.gz").is_file():
        parser.error(f"{arguments.folder} has no results.csv.gz")
    if arguments.plain:
        print(f"test AUROC {main(None, arguments.folder):.3f}")
    else:
        import wholestore as ws

        with ws.init() as world:
            print(f"test AUROC {main(world, arguments.folder):.3f}")
