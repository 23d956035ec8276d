"""From training to serving: a two-tower model, a copy that follows its saves, and an export.

python examples/two_towers.py FOLDER

FOLDER has purchases.csv.gz, and is by default online_retail under the variable WHOLESTORE_DATA.
docs/datasets.md says where the file comes from. The example also needs faiss-cpu.

Two ranks train on the shop's baskets as they came, by raw ids and in tables too small for all of
them, and save as they go. This process follows the saves, keeps a FAISS index of the items in step,
and answers all the while. The trainer is killed in the middle of a save, and another resumes. Then
run_exported.py runs the model alone.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import torch
from baskets import TOP, Basket, first_halves, read_baskets, recall

import wholestore as ws

WIDTH, BATCH_SIZE, NEGATIVES, SHOWN, CANDIDATES = 64, 256, 256, 8, 100
CAPACITIES = {"customer": 2500, "history": 3000, "item": 3000}
NO_ITEM = 0  # pads a short history

Request = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # customers, their histories, and items


class Report(NamedTuple):
    saves: list[int]  # that the follower has loaded
    updates: int  # of its index in place, which is otherwise built anew
    index_is_in_step: bool
    answers: int
    answers_of_no_save: int
    recall: float
    popular_recall: float
    export_error: float


class TwoTowers(torch.nn.Module):
    def __init__(self, comm: ws.Communicator) -> None:
        super().__init__()
        customer, history, item = (
            ws.create_keyed_tensor(comm, "cpu", torch.float32, WIDTH, capacity=capacity, seed=seed)
            for seed, capacity in enumerate(CAPACITIES.values())
        )
        bag = ws.EmbeddingBag(history, mode="mean", padding_idx=NO_ITEM)
        self.tables = ws.EmbeddingCollection(
            {"customer": ws.Embedding(customer), "history": bag, "item": ws.Embedding(item)}
        )

    def forward(
        self, customers: torch.Tensor, histories: torch.Tensor, items: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Both towers' rows come from one call, and so from one save."""
        rows = self.tables({"customer": customers, "history": histories, "item": items})
        return 0.3 * rows["customer"] + rows["history"], rows["item"]


def request_for(baskets: list[Basket], items: list[int]) -> Request:
    histories = [(basket.items + [NO_ITEM] * SHOWN)[:SHOWN] for basket in baskets]
    customers = torch.tensor([basket.customer for basket in baskets])
    return customers, torch.tensor(histories), torch.tensor(items, dtype=torch.int64)


@torch.no_grad()
def digest(model: TwoTowers, probe: Request) -> int:
    """Of one answer, by which the follower can tell that it is that of a save."""
    return zlib.crc32(torch.cat(model(*probe)).cpu().numpy().tobytes())


def train(
    comm: ws.Communicator,
    run: Path,
    periods: list[list[Basket]],
    steps: int,
    probe: Request,
    killed_in: int | None,
) -> None:
    """A basket's item is to score above others of its time, given the rest of the basket."""
    model = TwoTowers(comm)
    things = {"model": model, "optimizer": (optimizer := ws.optim.Adagrad(model, lr=0.2))}
    done = ws.load(run, things)["period"] if (run / "manifest.json").exists() else 0
    for period in range(done + 1, len(periods) + 1):
        recent = [basket for baskets in periods[max(0, period - 3) : period] for basket in baskets]
        catalog = sorted({item for basket in recent for item in basket.items})
        draws = random.Random(f"{period} {comm.rank}")
        for _ in range(steps):
            drawn = draws.choices(recent, k=BATCH_SIZE)
            picks = [draws.sample(b.items, min(len(b.items), 1 + SHOWN)) for b in drawn]
            shown = [Basket(b.customer, pick[1:]) for b, pick in zip(drawn, picks, strict=True)]
            items = [pick[0] for pick in picks] + draws.choices(catalog, k=NEGATIVES)
            queries, rows = model(*request_for(shown, items))
            right, wrong = (queries * rows[:BATCH_SIZE]).sum(1), queries @ rows[BATCH_SIZE:].T
            torch.nn.functional.softplus(wrong.logsumexp(1) - right).mean().backward()
            optimizer.step()
        values = {"period": period, "digest": digest(model, probe)}
        ws.save(run, things | values, wait=False, incremental=True)
        if period == killed_in:
            os.kill(os.getpid(), signal.SIGKILL)


class Follower:
    """One thread calls `refresh`, and any number of others `recommend`."""

    def __init__(self, comm: ws.Communicator, run: Path) -> None:
        self.model, self._run = TwoTowers(comm).eval(), run
        self.items: Any = self.model.tables["item"].weight
        self.index: Any = faiss.IndexIDMap2(faiss.IndexFlatIP(WIDTH))
        self.updates = 0
        self._index_lock = threading.Lock()  # since FAISS cannot search while it changes
        self._mark: str | None = None

    def refresh(self) -> dict[str, Any]:
        """Returns the save's plain values."""
        values = ws.load(self._run, {"model": self.model})
        changes = ws.changes(self._run, "model.tables.item", since=self._mark, until=self.items)
        written = self.items.local_keys() if changes.written is None else changes.written
        rows = self.items.gather(written).cpu()
        with self._index_lock:
            if changes.removed is None:
                self.index.reset()
            elif changes.mark != self._mark:
                self.index.remove_ids(torch.cat([written, changes.removed]).numpy())
                self.updates += 1
            self.index.add_with_ids(rows.numpy(), written.cpu().numpy())
        self._mark = changes.mark
        return values

    @torch.no_grad()
    def recommend(self, baskets: list[Basket]) -> list[list[int]]:
        """The index only proposes, since it follows the tables a moment later."""
        customers, histories, none = request_for(baskets, [])
        queries = self.model(customers, histories, none)[0].cpu()
        with self._index_lock:
            proposed = torch.from_numpy(self.index.search(queries.numpy(), CANDIDATES)[1])
        queries, rows = self.model(customers, histories, proposed)
        order = (rows @ queries[:, :, None])[..., 0].argsort(descending=True).cpu()
        ranked = zip(baskets, proposed.gather(1, order).tolist(), strict=True)
        return [[item for item in items if item not in b.items][:TOP] for b, items in ranked]

    def index_is_in_step(self) -> bool:
        keys = faiss.vector_to_array(self.index.id_map)
        rows = torch.from_numpy(self.index.reconstruct_batch(keys))
        is_all = sorted(keys) == sorted(self.items.local_keys().tolist())
        return is_all and rows.equal(self.items.gather(keys).cpu())


def train_and_resume(run: Path, periods: list[list[Basket]], steps: int, probe: Request) -> None:
    try:
        ws.launch(train, 2, run, periods, steps, probe, len(periods) // 2 + 1)
    except ws.CommunicationError as error:
        print(f"the trainer was killed while saving: {error}")
    ws.launch(train, 2, run, periods, steps, probe, None)


def answer(follower: Follower, baskets: list[Basket], probe: Request, until: Future[None]) -> Any:
    """Counts the digests of its answers."""
    digests = Counter[int]()
    while not until.done():
        follower.recommend(random.sample(baskets, 4))
        digests[digest(follower.model, probe)] += 1
        time.sleep(0.03)
    return digests


def error_when_exported(model: TwoTowers, probe: Request, folder: Path) -> float:
    batch, items = torch.export.Dim("batch"), torch.export.Dim("items")
    shapes = {0: batch}, {0: batch}, {0: items}
    exported = torch.export.export(ws.unshard(model), probe, dynamic_shapes=shapes)
    torch.export.save(exported, folder / "model.pt2")
    torch.save(request := [part[:7].clone() for part in probe], folder / "request.pt")
    files = [folder / name for name in ("model.pt2", "request.pt", "result.pt")]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("run_exported.py"), *files], check=True
    )
    with torch.no_grad():
        return float((torch.cat(torch.load(files[2])) - torch.cat(model(*request))).abs().max())


def main(data: Path, saves: int = 40, steps: int = 15) -> Report:
    earlier, later = read_baskets(data)
    size = -(-len(earlier) // saves)
    periods = [earlier[start : start + size] for start in range(0, len(earlier), size)]
    popular = [item for item, _ in Counter(i for b in earlier for i in b.items).most_common(400)]
    shown, probe = first_halves(later), request_for(earlier[::100], popular)

    with tempfile.TemporaryDirectory() as temporary, ws.init(device="cpu") as comm:
        follower, loaded = Follower(comm, run := Path(temporary, "run")), {}
        with ThreadPoolExecutor(2) as threads:
            trainer, answers = threads.submit(train_and_resume, run, periods, steps, probe), None
            while True:
                is_last = trainer.done()
                if (run / "manifest.json").exists():
                    values = follower.refresh()
                    loaded[values["period"]] = values["digest"]
                    answers = answers or threads.submit(answer, follower, shown, probe, trainer)
                if is_last:
                    break
                time.sleep(0.1)
            trainer.result()
            digests = answers.result() if answers else Counter()
        return Report(
            list(loaded),
            follower.updates,
            follower.index_is_in_step(),
            digests.total(),
            sum(count for seen, count in digests.items() if seen not in loaded.values()),
            recall(later, follower.recommend(shown)),
            recall(later, [[i for i in popular if i not in b.items][:TOP] for b in shown]),
            error_when_exported(follower.model, probe, Path(temporary)),
        )


if __name__ == "__main__":
    shop = Path(*sys.argv[1:2] or (os.getenv("WHOLESTORE_DATA", ""), "online_retail"))
    if not (shop / "purchases.csv.gz").is_file():
        sys.exit(__doc__)
    report = main(shop)
    print(f"followed {len(report.saves)} saves, and updated the index {report.updates} times")
    print(f"the index holds the table's rows: {report.index_is_in_step}")
    print(f"{report.answers_of_no_save} of {report.answers} answers were not those of a save")
    print(f"recall at {TOP}: {report.recall:.3f}, and {report.popular_recall:.3f} by popularity")
    print(f"the exported model differs by at most {report.export_error:.1e}")
