"""`train` on 4 GiB of features on disk in a cgroup of 1 GiB, beside the same run in memory.

1M nodes have 1,024 floats each. An epoch is 8 batches of 256 seeds with fanouts 10, 5.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import wholestore as ws
from benchmarks.cgroups import memory_cgroup
from benchmarks.measure import Result, Scale
from wholestore.apps.conversion.folder import SPLITS
from wholestore.apps.training.dataset import planted_communities

CAP, WIDTH = 2**30, 1024


def run(scale: Scale) -> Iterator[Result]:
    # Not in the usual temporary folder, which may lie in memory.
    with memory_cgroup(CAP) as cgroup, tempfile.TemporaryDirectory(dir=".") as folder:
        if cgroup is None:
            print("  skipped: this process may not make a memory cgroup")
            return
        _save_data(Path(folder), nodes=8000 if scale.quick else 2**20)
        command = [sys.executable, "-m", "wholestore", "train", folder, "--ranks=1", "--json"]
        command += ["--fanouts=10,5", "--batch-size=256", f"--epochs={1 if scale.quick else 5}"]
        capped = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]
        disk = _report([*capped, *command, "--memory-location=disk", "--cache-ratio=0.04"])
        memory = _report(command)
    accuracies = f"{disk['test_accuracy']:.1%} against {memory['test_accuracy']:.1%}"
    ratio = disk["test_accuracy"] / memory["test_accuracy"]
    yield Result("accuracy from disk, over that in memory", ratio, 1, accuracies)
    times = " against ".join(f"{1e3 * report['epoch_seconds']:.0f}" for report in (disk, memory))
    detail = f"{times} ms, with {disk['cache_hit_rate']:.0%} from the cache"
    speed = memory["epoch_seconds"] / disk["epoch_seconds"]
    yield Result("speed from disk, over that in memory", speed, None, detail)


def _save_data(folder: Path, nodes: int) -> None:
    data = planted_communities(0, nodes)
    with ws.init(device="cpu") as comm:
        x = ws.create_tensor(comm, "distributed", "cpu", torch.float32, [nodes, WIDTH])
        x.local()[:, : data.x.shape[1]] = torch.from_numpy(data.x)
        graph = ws.Graph.from_edges(comm, *data.edge_index, num_nodes=nodes)
        splits = {name: getattr(data, name) for name in SPLITS}
        ws.save(folder, {"graph": graph, "x": x, "y": ws.from_tensor(comm, data.y), **splits})


def _report(command: list[str]) -> Any:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"status {done.returncode}: {done.stderr[-2000:]}"
    return json.loads(done.stdout.splitlines()[-1])
