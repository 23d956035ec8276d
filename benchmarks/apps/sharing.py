"""Four trials that train at once from one served copy of a graph and its features."""

import contextlib
import gc
import io
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import wholestore as ws
from benchmarks.measure import Result, Scale, proc_bytes
from wholestore.apps.conversion.folder import SPLITS
from wholestore.apps.training.settings import Settings
from wholestore.sharing.server import Server


def run(scale: Scale) -> Iterator[Result]:
    trials, name = 1 if scale.quick else 4, f"benchmark-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.npz"), Path(folder, "large.npz")
        _write(small, 10_000)
        _write(large, scale.of(2_000_000))
        before = _memory()
        with Server(name) as server:
            with ws.init(device="cpu") as comm:
                catalog = server.load(comm, [str(large)])
            threading.Thread(target=server.serve_forever, daemon=True).start()
            results = ws.launch(_trial, trials, name, small, os.getpid(), device="cpu")
            server.shutdown()
    growths, servers, seconds = zip(*results, strict=True)
    size = sum(map(catalog.size, catalog.arrays))
    extra = sum(growths) + servers[0] - before
    detail = f"{extra / 1e6:.0f} MB for {size / 1e6:.0f} MB"
    yield Result("memory beyond the processes, over the data", extra / size, 1.1, detail, True)
    yield Result("seconds to attach", max(seconds), 1, f"{1e3 * max(seconds):.1f} ms", True)


def _trial(
    everyone: ws.Communicator, name: str, small: Path, server: int
) -> tuple[int, int, float]:
    """This process's growth beyond a trial on a tiny graph, the server's size, and the attach."""
    from wholestore.apps.training.trainer import GnnTrainer

    def memory_after_training(data: Path | None, attach: str | None) -> tuple[int, int]:
        trainer = GnnTrainer(
            comm, Settings(data, "sage", "auto", "cpu", [5, 5], 64, 1, 0, attach=attach)
        )
        with contextlib.redirect_stderr(io.StringIO()):
            trainer.run()
        everyone.barrier()
        held = _memory(), _memory(server)
        everyone.barrier()
        return held

    comm = everyone.split(everyone.rank)
    start = time.perf_counter()
    ws.attach(comm, name)
    seconds = time.perf_counter() - start
    memory_after_training(small, None)
    gc.collect()
    alone = _memory()
    attached, servers = memory_after_training(None, name)
    return attached - alone, servers, seconds


def _memory(process: int | str = "self") -> int:
    """Shared pages count once over all processes. Libraries and cached files are left out."""
    pages = sum(proc_bytes(f"{process}/smaps_rollup", f"Pss_{kind}") for kind in ("Anon", "Shmem"))
    return pages + proc_bytes(f"{process}/status", "VmPTE")


def _write(path: Path, nodes: int) -> None:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {name: random.choice(nodes, 2000, replace=False) for name in SPLITS}
    arrays["x"] = random.random((nodes, 128), np.float32)
    arrays["y"] = random.integers(47, size=nodes)
    np.savez(
        path, edge_index=random.integers(nodes, size=(2, 10 * nodes), dtype=np.int32), **arrays
    )
