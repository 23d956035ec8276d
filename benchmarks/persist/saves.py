"""Background and incremental saves of a table of 1M rows of 128 floats, beside a plain save."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, numbered_rows, slowdown, take_turns
from wholestore.persist.stored.manifest import Manifest


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    rows, rounds = scale.of(2**20), min(scale.rounds, 3)
    # Not in the usual temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder, ws.init(device="cpu") as comm:

        def table_of(rows: int, width: int) -> ws.WholeTensor:
            return ws.from_tensor(comm, numbered_rows(torch.empty(rows, width)))

        yield from _saves(table_of(rows, 128), Path(folder, "saves"), rounds)
        for count, width, share in [(rows // 4, 128, 0.05), (rows, 4, 0.02), (5000, 128, 0.001)]:
            path = Path(folder, f"{count}-{width}")
            yield _slowest_load(table_of(count, width), path, share, scale.rounds)


def _change(table: ws.WholeTensor, share: float) -> None:
    ids = torch.randperm(len(table))[: max(1, int(share * len(table)))]
    table[ids] = table[ids] + 1


def _saves(table: ws.WholeTensor, path: Path, rounds: int) -> Iterator[Result]:
    things, pending = {"table": table}, list[ws.PendingSave]()

    def line_up() -> None:
        while pending:
            pending.pop().wait()
        _change(table, 0.01 / len(contenders))

    contenders = {
        "plain": lambda _: ws.save(path / "plain", things),
        "pause": lambda _: pending.append(ws.save(path / "plain", things, wait=False)),
        "incremental": lambda _: ws.save(path / "chain", things, incremental=True),
    }
    seconds = take_turns(contenders, lambda: None, rounds, line_up)
    yield slowdown(
        "the pause of a background save, over a plain save", seconds, "pause", "plain", 0.2
    )
    yield slowdown(
        "an incremental save's time after 1% changed", seconds, "incremental", "plain", None
    )

    ws.save(path / "plain", things)
    before = set((path / "plain").glob("*/*"))
    whole = sum(file.stat().st_size for file in before)
    _change(table, 0.01)
    ws.save(path / "plain", things, incremental=True)
    new = [path / "plain/manifest.json", *set((path / "plain").glob("*/*")) - before]
    share = 100 * sum(file.stat().st_size for file in new) / whole
    yield Result("its bytes, in % of a plain save's", share, 3, "", at_most=True)


def _slowest_load(table: ws.WholeTensor, path: Path, share: float, rounds: int) -> Result:
    """Of the chain just before it is compacted, in processor time, in which changes cost most."""
    things, length = {"table": table}, 0
    ws.save(path / "probe", things, incremental=True)
    ws.save(path / "chain", things, incremental=True)
    while True:
        _change(table, share)
        ws.save(path / "probe", things, incremental=True)
        if "changes" not in Manifest.read(path / "probe").arrays["table"]:
            break
        ws.save(path / "chain", things, incremental=True)
        length += 1
    seconds: dict[str, list[float]] = {"chain": [], "probe": []}
    for name in list(seconds) * rounds:
        start = time.process_time()
        ws.load(path / name, things)
        seconds[name].append(time.process_time() - start)
    work = f"loading {list(table.shape)} with {length} changes of {share:.1%}"
    return slowdown(work, seconds, "chain", "probe", 2)
