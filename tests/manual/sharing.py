"""Rank 0 serves under a name of its own, since "products" may be taken on this host."""

import secrets
import threading
from contextlib import ExitStack
from unittest import mock

import torch

import wholestore as ws
from support.ranks import gathered
from wholestore.sharing.server import Server

cleanup: ExitStack = globals()["cleanup"]
comm, attach = ws.init(), ws.attach
name, alone = gathered(comm, f"test-{secrets.token_hex(6)}")[0], comm.split(comm.rank)
cleanup.enter_context(mock.patch.object(ws, "attach", lambda comm, _: attach(comm, name)))
if comm.rank == 0:
    ids = torch.arange(10)
    graph, x = (
        ws.Graph.from_edges(alone, ids, ids.roll(1)),
        ws.from_tensor(alone, torch.ones(10, 4)),
    )
    ws.save("products", {"graph": graph, "x": x, "train_idx": ids}, comm=alone)
    server = cleanup.enter_context(Server(name))
    server.load(alone, ["products"])
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    cleanup.callback(server.shutdown)
