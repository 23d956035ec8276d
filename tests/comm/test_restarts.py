import gc
import os
import random
import socket
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch

import wholestore as ws
from support.process import kilobytes, open_descriptors, python, segment_bytes
from support.ranks import on_gpu


def holdings():
    gc.collect()
    return {
        "descriptors": open_descriptors(),
        "threads": psutil.Process().num_threads() + threading.active_count(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "segments": segment_bytes() + segment_bytes("emulated-gpu"),
        "megabytes": kilobytes("/proc/self/status", "VmRSS") // 1024,
        "GPU megabytes": -(torch.cuda.mem_get_info()[0] >> 20) if torch.cuda.is_available() else 0,
    }


def test_a_hundred_cycles_hold_no_more_than_ten(comm):
    runtime, delays, earlier, held = comm._job.runtime, random.Random(comm.rank), [], []
    location = "cuda" if on_gpu(comm) else "cpu"
    for cycle in range(100):
        ws.finalize()
        if cycle in (9, 10, 11, 97, 98, 99):
            held.append(holdings())
        time.sleep(0.2 if cycle % 20 == 10 * comm.rank else 0.01 * delays.random())
        comm = ws.init(device=runtime)
        kind = ("continuous", "chunked", "distributed", "hierarchy")[cycle % 4]
        embedding = ws.create_embedding(
            comm, kind, location, torch.float32, [4096, 128], random_init=False
        )
        optimizer = ws.optim.Adam(embedding, lr=0.5)
        embedding([cycle]).sum().backward()
        optimizer.step()
        assert embedding.gather([cycle])[0, 0].item() == pytest.approx(-0.5, abs=1e-5)
        for old_comm, old_embedding, old_optimizer in earlier[-1:]:
            for use in (old_comm.barrier, old_optimizer.step, old_embedding.weight.local):
                with pytest.raises(ws.ClosedError):
                    use()
        earlier = [*earlier[-2:], (comm, embedding, optimizer)]  # older ones die in a live cycle
    # A leak of one descriptor, thread or mapping a cycle would add 88, and one of a table 176 MB.
    slack = {"descriptors": 0, "threads": 0, "segments": 0, "mappings": 30}
    for name in held[0]:
        early, late = (min(found[name] for found in part) for part in (held[:3], held[3:]))
        assert late <= early + slack.get(name, 20), (name, held)
    ws.finalize()


KEPT_OBJECTS = """
import os, socket, torch, torch.distributed as dist, wholestore as ws

for own_group in (True, False):
    if own_group:
        dist.init_process_group("gloo")
    comm = ws.init(device="cpu")
    graph = ws.Graph.from_edges(comm, torch.tensor([0, 1]), torch.tensor([1, 0]), num_nodes=2)
    kept = comm.node(), ws.from_tensor(comm, torch.ones(4, 2), memory_type="distributed"), graph
    ws.finalize()
    if own_group:
        dist.destroy_process_group()
    socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
"""


def test_what_is_kept_of_a_finalized_job_holds_no_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ended = python("-c", KEPT_OBJECTS, env=os.environ | place | {"RANK": "0", "WORLD_SIZE": "1"})
    assert ended.returncode == 0, ended.stderr


@pytest.mark.backends("cpu")
def test_ddp_never_drops_the_last_reference_to_a_finalized_group(comm):
    runtime, group = comm._job.runtime, weakref.ref(comm.group)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(comm.device))
    ws.finalize()
    del model, comm
    gc.collect()
    assert group() is not None
    ws.init(device=runtime)
    assert group() is None
    ws.finalize()
