"""What else belongs in this basket? Keyed tables take the shop's own ids, and `topk` recommends.

torchrun --standalone --nproc-per-node 2 examples/baskets.py FOLDER

FOLDER has purchases.csv.gz, and is by default online_retail under the variable WHOLESTORE_DATA.
docs/datasets.md says where the file comes from. Baskets before November 2011 train. Of each later
one the model sees the first half, and is to name the second. Then the items are quantized to int8
and served, and another process attaches the tables and recommends alone.
"""

import argparse
import csv
import gzip
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch

import wholestore as ws

WIDTH, BATCH_SIZE, NEGATIVES, SHOWN, TOP = 64, 512, 512, 8, 20


class Basket(NamedTuple):
    customer: int
    items: list[int]


class Recalls(NamedTuple):
    """The part of the hidden items that are among 20 recommendations."""

    trained: float
    served: float
    popular: float


def read_baskets(folder: Path) -> tuple[list[Basket], list[Basket]]:
    """Those to train on, and those to test."""
    invoices = defaultdict[tuple[bool, str, str], list[str]](list)
    with gzip.open(folder / "purchases.csv.gz", "rt", encoding="utf-8") as lines:
        rows = csv.reader(lines)
        columns = map(next(rows).index, ("time", "invoice", "customer", "item", "quantity"))
        for time, invoice, customer, item, quantity in map(itemgetter(*columns), rows):
            if int(quantity) > 0:
                invoices[time >= "2011-11", invoice, customer].append(item)
    parts: tuple[list[Basket], list[Basket]] = [], []
    for (is_late, _, customer), items in invoices.items():
        # Any 64 bits are a key, so a text id needs no vocabulary.
        if len(keys := ws.hash_keys(dict.fromkeys(items)).tolist()) > 1:
            parts[is_late].append(Basket(int(customer), keys))
    return parts


class Model(torch.nn.Module):
    def __init__(self, customer: ws.WholeTensor, basket: ws.WholeTensor, items: ws.WholeTensor):
        super().__init__()
        self.context = ws.EmbeddingCollection(
            {"customer": ws.Embedding(customer), "basket": ws.EmbeddingBag(basket, mode="mean")}
        )
        self.items = ws.Embedding(items)

    def forward(self, baskets: list[Basket]) -> torch.Tensor:
        """A query for each basket. A customer or an item that training never saw adds zeros."""
        items = torch.tensor([item for basket in baskets for item in basket.items])
        offsets = [0, *accumulate(len(basket.items) for basket in baskets[:-1])]
        rows = self.context({"customer": [b.customer for b in baskets], "basket": (items, offsets)})
        queries: torch.Tensor = 0.3 * rows["customer"] + rows["basket"]
        return queries


def train(comm: ws.Communicator, model: Model, baskets: list[Basket], steps: int) -> None:
    """A basket's item is to score above random ones, given some of the basket's others."""
    optimizer, draws = ws.optim.Adagrad(model, lr=0.2), random.Random(comm.rank)
    catalog = sorted({item for basket in baskets for item in basket.items})
    for _ in range(steps):
        drawn = draws.choices(baskets, k=BATCH_SIZE)
        picks = [draws.sample(b.items, min(len(b.items), 1 + SHOWN)) for b in drawn]
        queries = model([Basket(b.customer, p[1:]) for b, p in zip(drawn, picks, strict=True)])
        rows = model.items([pick[0] for pick in picks] + draws.choices(catalog, k=NEGATIVES))
        right, wrong = (queries * rows[:BATCH_SIZE]).sum(1), queries @ rows[BATCH_SIZE:].T
        torch.nn.functional.softplus(wrong.logsumexp(1) - right).mean().backward()
        optimizer.step()


def first_halves(baskets: list[Basket]) -> list[Basket]:
    return [Basket(basket.customer, basket.items[: len(basket.items) // 2]) for basket in baskets]


def recall(baskets: list[Basket], recommended: list[list[int]]) -> float:
    hidden = [set(basket.items[len(basket.items) // 2 :]) for basket in baskets]
    found = sum(len(its & {*ours}) for its, ours in zip(hidden, recommended, strict=True))
    return found / sum(map(len, hidden))


@torch.no_grad()
def recall_of(model: Model, baskets: list[Basket]) -> float:
    """On one host, reading and searching keyed tables need no other rank."""
    shown = first_halves(baskets)
    seen = [basket.items for basket in shown]
    _, best = model.items.weight.topk(model(shown), TOP, exclude=seen, collective=False)
    return recall(baskets, best.tolist())


def recall_when_served(checkpoint: str, data: Path) -> float:
    """From two new processes, neither of which is a rank of this job."""
    alone = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
    name = f"baskets-{os.getpid()}"
    serve = [sys.executable, "-m", "wholestore", "serve", name, checkpoint]
    with subprocess.Popen(serve, env=alone, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            server.stdout.readline()  # which comes once it is ready
            attach = [sys.executable, __file__, str(data), "--attach", name]
            return float(subprocess.check_output(attach, env=alone))
        finally:
            server.terminate()


def main(comm: ws.Communicator, folder: Path, steps: int = 300) -> Recalls:
    torch.manual_seed(0)
    earlier, later = read_baskets(folder)
    tables: dict[str, ws.WholeTensor] = {
        name: ws.create_keyed_tensor(comm, comm.device.type, torch.float32, [WIDTH])
        for name in ("customer", "basket", "items")
    }
    train(comm, model := Model(**tables), earlier, steps)

    with tempfile.TemporaryDirectory() as own:
        shared: list[Any] = [own]
        torch.distributed.broadcast_object_list(shared, group=comm.group, group_src=0)
        ws.save(shared[0], tables | {"items": tables["items"].quantize("int8")})
        if comm.rank == 0:
            counts = Counter(item for basket in earlier for item in basket.items)
            popular = [item for item, _ in counts.most_common(400)]
            theirs = [[i for i in popular if i not in b.items][:TOP] for b in first_halves(later)]
            shared = [
                recall_of(model, later),
                recall_when_served(own, folder),
                recall(later, theirs),
            ]
        else:
            shared = [None] * 3
        torch.distributed.broadcast_object_list(shared, group=comm.group, group_src=0)
    return Recalls(*shared)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--attach", metavar="NAME", help="only recommend, from served tables")
    options = parser.parse_args()
    data = options.folder or Path(os.getenv("WHOLESTORE_DATA", ""), "online_retail")
    if not (data / "purchases.csv.gz").is_file():
        sys.exit(__doc__)
    with ws.init() as world:
        if options.attach:
            print(recall_of(Model(**ws.attach(world, options.attach)), read_baskets(data)[1]))
        else:
            recalls = main(world, data)
            if world.rank == 0:
                text = (
                    "recall at 20: {:.3f} by the model, {:.3f} served in int8, {:.3f} by popularity"
                )
                print(text.format(*recalls))
