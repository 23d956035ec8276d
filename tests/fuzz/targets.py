"""The parsers that are ours. On any bytes, each gives right rows or raises an error of ours."""

import contextlib
import io
import json
import os
import socket
import threading
import warnings
from collections import defaultdict

import numpy as np
import safetensors.torch
import torch

import wholestore as ws
from wholestore.apps.cli import inspect, serve
from wholestore.persist.stored.manifest import Manifest
from wholestore.sharing.server import Server

REFUSAL = contextlib.suppress(ws.WholeStoreError)


def save_sample(comm, folder, **others):
    """Most kinds, and changes of rows. No float is 0, so a row that was never read shows."""
    rows = torch.arange(1.0, 401).view(100, 4)
    table = ws.from_tensor(comm, rows)
    objects = {
        "table": table,
        "small": table.quantize("fp8"),
        "emb": ws.Embedding(ws.from_tensor(comm, rows[:3])),
        "graph": ws.Graph.from_edges(comm, [0, 1, 2, 2], [1, 2, 0, 1], weight=[1.0, 2, 3, 4]),
        "value": {"dense": rows[0], "more": (b"x", {1}, float("inf"), np.ones(2))},
        "typed": [
            2**70,
            1j,
            "\ud83d",
            np.int8(1),
            np.ones(1, ">i2"),
            defaultdict(list),
            torch.Size([1]),
        ],
        **others,
    }
    ws.save(folder, objects, incremental=True)
    table[[7]] = rows[:1]
    ws.save(folder, objects, incremental=True)


def use(thing, may_be_zero=False):
    if isinstance(thing, dict | list):
        for value in thing.values() if isinstance(thing, dict) else thing:
            use(value, may_be_zero)
    elif isinstance(thing, ws.Graph):
        ws.NeighborSampler(thing, [2, -1]).sample(torch.arange(min(thing.num_nodes, 100)))
    elif isinstance(thing, ws.Embedding | ws.EmbeddingBag):
        use(thing.weight, may_be_zero)
    elif isinstance(thing, ws.KeyedTensor):
        use(thing.gather(thing.local_keys()))
    elif isinstance(thing, ws.WholeTensor):
        use([thing[:100], thing[-1:]], may_be_zero)
    elif isinstance(thing, torch.Tensor) and thing.dtype == torch.float32:
        assert may_be_zero or thing.all(), "rows that the files do not hold"


class Manifests:
    """The checksum is made to fit, as another program that writes manifests would."""

    is_json = True

    def __init__(self, comm, folder, cleanup):
        self.comm, self.path = comm, folder / "manifest.json"
        keyed = ws.create_keyed_tensor(comm, "cpu", torch.float32, [2], capacity=8)
        keyed.scatter(torch.ones(3, 2), [5, -1, 2**40])
        save_sample(comm, folder, keyed=keyed)
        self.seeds = [self.path.read_bytes()]

    def __call__(self, data):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            document = json.loads(data)
            contents = (document[key] for key in ("objects", "arrays", "files"))
            document["crc32"] = Manifest(self.path.parent, *contents).checksum()
            data = json.dumps(document).encode()
        self.path.write_bytes(data)
        with REFUSAL, contextlib.redirect_stdout(io.StringIO()):
            inspect.run(type("Options", (), {"path": self.path.parent}))
        for location in ("cpu", "disk"):
            with REFUSAL:
                use(ws.open(self.comm, self.path.parent, memory_location=location))


class Arrays:
    is_json = False

    def __init__(self, comm, folder, cleanup):
        self.comm, self.path, rows = comm, folder / "array", np.arange(6, dtype="f4").reshape(3, 2)
        self.seeds = [safetensors.torch.save({"x": torch.from_numpy(rows)})]
        for array in (rows, np.asfortranarray(rows), rows.astype(">i2"), rows[:, :0]):
            for save in (np.save, np.savez, np.savez_compressed):
                save(stream := io.BytesIO(), array)
                self.seeds.append(stream.getvalue())

    def __call__(self, data):
        self.path.write_bytes(data)
        with REFUSAL, warnings.catch_warnings(action="ignore"):
            table = ws.from_files(self.comm, self.path, progress=False)
            rows = table[:100]
            if data.startswith(b"\x93NUMPY") and data[6:8] in (b"\1\0", b"\2\0"):
                np.testing.assert_array_equal(rows.numpy(), np.load(self.path)[:100])


def start_server(comm, folder, cleanup):
    save_sample(comm, folder)
    name = f"fuzz-{os.getpid()}"
    server = cleanup.enter_context(Server(name))
    server.load(comm, [str(folder)])
    return name, server


class Greetings:
    """What a server tells a job."""

    is_json = True

    def __init__(self, comm, folder, cleanup):
        self.comm, (self.name, self.server) = comm, start_server(comm, folder, cleanup)
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        cleanup.callback(self.server.shutdown)
        self.seeds = [self.server.greeting]

    def __call__(self, data):
        self.server.greeting = data.replace(b"\n", b" ") + b"\n"
        serve._status(self.name)
        with REFUSAL:
            served = ws.attach(self.comm, self.name).values()
            # The server checks the rows of its graphs, and a job takes its word for them.
            use([thing for thing in served if not isinstance(thing, ws.Graph)], may_be_zero=True)


class Requests:
    """What a job asks of a server."""

    is_json = False

    def __init__(self, comm, folder, cleanup):
        _, self.server = start_server(comm, folder, cleanup)
        self.seeds = [b'"table"\n"graph.offsets"\n', b'["table"]\n']

    def __call__(self, data):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)
            theirs.settimeout(1)  # since the answers are read only afterwards
            self.server.finish_request(theirs, "")
            theirs.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: ours.recv(2**16), b""))


TARGETS = {"manifests": Manifests, "arrays": Arrays, "greetings": Greetings, "requests": Requests}
