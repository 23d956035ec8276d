"""One copy of the data for many jobs."""

import gc
import json
import mmap
import os
import secrets
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import wholestore as ws
from support import emulator
from support import typed_graphs as shops
from support.graphs import edges_of, skewed_edges, sorted_edges
from support.process import left_in_dev_shm, segment_bytes, table_descriptors
from support.quantized import round_trip
from support.ranks import gathered
from support.values import assert_same, random_rows
from wholestore.apps.cli.main import main
from wholestore.apps.training.dataset import planted_communities
from wholestore.apps.training.settings import Settings
from wholestore.sharing.address import address_of
from wholestore.sharing.client import connect
from wholestore.sharing.server import Server

EDGES = skewed_edges(100, 900)


def new_name():
    return f"test-{secrets.token_hex(6)}"


@contextmanager
def serving(*paths):
    """A server on a thread of this process, which spares the start of another."""
    with Server(name := new_name()) as server:
        with ws.init(device="cpu") as comm:
            server.load(comm, map(str, paths))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield name
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with ws.init(device="cpu") as comm:
        objects = {
            "x": ws.from_tensor(comm, random_rows(100, 5)),
            "empty": ws.from_tensor(comm, torch.ones(0, 3)),
            "emb": ws.Embedding(ws.from_tensor(comm, torch.eye(7).bfloat16()), padding_idx=2),
            "graph": ws.Graph.from_edges(comm, *EDGES, num_nodes=100, weight=torch.ones(900)),
            "plain": {"ids": np.arange(9), "scale": torch.tensor(0.5), "none": torch.ones(0)},
            "step": 7,
            "small": ws.from_tensor(comm, random_rows(100, 5)).quantize("int4"),
        }
        ws.save(folder, objects)
    with serving(folder) as name:
        yield name


@pytest.mark.ranks(1, 3)
def test_an_attached_job_reads_what_was_saved(comm, served, tmp_path):
    data = ws.attach(comm, served)
    assert_same(data["x"][:], random_rows(100, 5))
    assert_same(data["small"][:], round_trip(random_rows(100, 5), "int4"))
    assert_same(data["emb"]([3]), torch.eye(7).bfloat16()[3:4])
    assert (data["emb"].padding_idx, data["empty"].shape, data["step"]) == (2, (0, 3), 7)
    assert (data["plain"]["ids"].tolist(), data["plain"]["scale"]) == (list(range(9)), 0.5)
    assert edges_of(data["graph"]) == sorted_edges(*EDGES)
    assert sum(gathered(comm, data["graph"].local_edges()[2].tolist()), []) == [  # noqa: RUF017
        edge for _, _, edge in sorted_edges(*EDGES)
    ]
    sampler = ws.NeighborSampler(data["graph"], [3], weighted=True, edge_ids=True)
    w = ws.from_tensor(comm, torch.arange(900))
    for batch in ws.NodeLoader(
        sampler, range(9), features={"x": data["x"]}, edge_features={"w": w}
    ):
        assert_same(batch.x, random_rows(100, 5)[batch.n_id.cpu()])
    ws.save(tmp_path, {"x": data["x"], "graph": data["graph"], "emb": data["emb"]})
    assert edges_of(ws.open(comm, tmp_path)["graph"]) == sorted_edges(*EDGES)
    assert list(ws.attach(comm, served, names=["step", "x"])) == ["step", "x"]


def test_nothing_writes_to_the_served_copy(comm, served, tmp_path):
    data = ws.attach(comm, served)
    x, emb, row = data["x"], data["emb"], torch.ones(1, 5)
    ws.save(tmp_path, {"x": ws.from_tensor(comm, torch.ones(100, 5))})
    for write in (
        lambda: x.scatter(row, [0]),
        lambda: x.scatter_add(row, [0]),
        lambda: x.scatter_add(row, [0], collective=True),
        lambda: x.__setitem__(0, 1.0),
        x.local,
        x.view,
        lambda: ws.optim.SGD([ws.Embedding(x)], lr=1),
        lambda: ws.load(tmp_path, {"x": x}),
        lambda: emb.load_state_dict({"weight": torch.ones(7, 7)}),
    ):
        with pytest.raises(ws.WholeStoreError, match="attached"):
            write()
    data["plain"]["ids"][:] = -1  # which is this job's own copy
    again = ws.attach(comm, served)
    assert again["plain"]["ids"].tolist() == list(range(9))
    assert_same(again["x"][:], random_rows(100, 5))


def test_the_kernel_refuses_writes_through_a_descriptor(served):
    with connect(served, 10) as server, open(server.descriptor("x"), "r+b", 0) as file:
        assert "memfd:" in os.readlink(f"/proc/self/fd/{file.fileno()}")
        for write in (lambda: file.write(b"1"), file.truncate, lambda: mmap.mmap(file.fileno(), 8)):
            with pytest.raises(PermissionError):
                write()


@pytest.mark.backends("cpu")
def test_unknown_names_get_clear_errors_on_every_rank(comm, served):
    for error, text, name, options in [
        (ValueError, f"'{served}x' is not served on this host.*{served}", f"{served}x", {}),
        (ValueError, "rank 1: .* is not served", served + "x" * comm.rank, {}),
        (ValueError, "has no 'z'; it holds .'x'", served, {"names": ["z"]}),
        (ValueError, "1 to 64 letters", "a b", {}),
        (TypeError, "must be a string", Path(served), {}),
        (ws.MismatchError, "different calls", served, {"names": ["x"] * comm.rank}),
    ]:
        with pytest.raises(error, match=text):
            ws.attach(comm, name, **options)
    assert ws.attach(comm, served)["step"] == 7


def test_the_command_lists_servers_and_refuses_bad_requests(served, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.ones(3))
    with Server(loading := new_name()):
        assert main(["serve", "--list"]) == 0
    listing = capsys.readouterr().out
    assert f"{loading}: the server of '{loading}' is still loading\n" in listing
    assert f"in process {os.getpid()}\n  x: table of float32, [100, 5]\n" in listing
    assert "  small: table of float32, [100, 5], quantized to int4\n" in listing
    assert "  graph: graph of 100 nodes and 900 edges\n" in listing
    for text, arguments in [
        ("is taken", [served, "missing.npy"]),
        ("missing.npy: No such file", [loading, "missing.npy"]),
        ("both give 'x'; rename with KEY=", [loading, *[tmp_path / "x.npy"] * 2]),
        ("manifest.json", [loading, tmp_path]),
        ("needs a NAME and at least one PATH", [loading]),
    ]:
        assert main(["serve", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert text in line


def test_keyed_tables_are_served_with_their_index_and_reach_workers(tmp_path, capsys):
    with ws.init(device="cpu") as comm:
        table, empty = (ws.create_keyed_tensor(comm, "cpu", torch.float32, [2]) for _ in range(2))
        table.scatter(torch.ones(1, 2), [-5])
        ws.save(tmp_path, {"items": ws.EmbeddingBag(table, padding_idx=9), "empty": empty})
    with serving(tmp_path) as name, ws.init(device="cpu") as comm:
        assert main(["serve", "--list"]) == 0
        assert "  items: keyed embedding of float32, [1, 2]\n" in capsys.readouterr().out
        served = ws.attach(comm, name)
        assert served["items"]([[-5, 9, 3]]).tolist() == [[0.5, 0.5]]
        assert (len(served["empty"]), served["empty"][[1]].tolist()) == (0, [[0, 0]])
        assert served["empty"].topk(torch.ones(1, 2), 1, collective=False)[1].tolist() == [[-1]]
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn"}
        (rows,) = torch.utils.data.DataLoader(served["items"].weight, sampler=[[-5, 3]], **options)
        assert rows.tolist() == [[1, 1], [0, 0]]


@pytest.mark.backends("emulated")
def test_a_gpu_is_asked_whether_it_can_map_what_is_attached(comm, served):
    with emulator.attributes(read_only=comm.rank == 0):
        with pytest.raises(ws.BackendError, match="GPU 1 cannot map read-only host memory; load"):
            ws.attach(comm, served)
        assert ws.from_tensor(comm, torch.arange(4), memory_location="cpu")[[3]].item() == 3
    with emulator.attributes(register=False), pytest.raises(ws.BackendError, match="map host"):
        ws.attach(comm, served)
    with emulator.attributes(read_only=False, host_page_tables=True):
        assert_same(ws.attach(comm, served)["x"][:], random_rows(100, 5))


def test_attach_waits_for_a_server_that_is_still_loading(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    with Server(name := new_name()) as server, ws.init(device="cpu", timeout=0.2) as comm:
        with pytest.raises(TimeoutError, match=r"still loading after 0\.2 s"):
            ws.attach(comm, name)

        def load_and_answer():
            server.load(comm, [str(tmp_path / "x.npy")])
            server.handle_request()

        threading.Timer(0.1, load_and_answer).start()
        with connect(name, 60) as client:
            assert list(client.catalog.objects) == ["x"]


def test_every_kind_of_file_is_served_under_its_name(tmp_path):
    rows = random_rows(6, 2)
    for part in (0, 1):
        np.save(tmp_path / f"part{part}.npy", rows[3 * part :][:3])
    torch.save(rows, tmp_path / "one.pt")
    torch.save({"a": rows, "inner": {"b": rows}}, tmp_path / "many.pt")
    save_file({"a": rows, "c": rows.clone()}, tmp_path / "weights.safetensors")
    (tmp_path / "edges.csv").write_text("src,dst\n0,1\n2,1\n")
    paths = [f"x={tmp_path}/part*.npy", f"w={tmp_path}/weights.safetensors"]
    paths += [tmp_path / file for file in ("one.pt", "many.pt", "edges.csv")]
    with serving(*paths) as name, ws.init(device="cpu") as comm:
        data = ws.attach(comm, name)
        assert edges_of(data.pop("graph")) == [(0, 1, 0), (2, 1, 1)]
        assert list(data) == ["x", "w.a", "w.c", "one", "a", "inner.b"]
        for table in data.values():
            assert_same(table[:], rows)


STRANGER = """
import os, socket, sys
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as asking, socket.socket(socket.AF_UNIX) as squatting:
    asking.connect("\\0" + sys.argv[1])
    squatting.bind("\\0" + sys.argv[2])
    squatting.listen()
    print(socket.recv_fds(asking, 100, 1)[:2], flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process of another user")
def test_another_user_neither_gets_nor_gives_a_descriptor(served):
    squatted = new_name()
    command = [sys.executable, "-c", STRANGER, address_of(served)[1:], address_of(squatted)[1:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        assert stranger.stdout.readline() == b"(b'', [])\n"
        with ws.init(device="cpu") as comm, pytest.raises(ws.BackendError, match="another user"):
            ws.attach(comm, squatted)


def test_jobs_share_the_servers_pages_and_outlive_it(pool, tmp_path):
    def outlive(comm, name, process):
        def segments(process):
            lines = Path(f"/proc/{process}/maps").read_text().splitlines()
            return {tuple(line.split()[1:5:3]) for line in lines if "/memfd:wholestore" in line}

        gc.collect()
        comm.barrier()
        before, earlier = (segment_bytes(), table_descriptors()), segments("self")
        x = ws.attach(comm, name)["x"]
        ((_, inode),) = segments(process)
        assert segments("self") - earlier == {("r--s", inode)}
        comm.barrier()
        if comm.rank == 0:
            os.kill(process, 9)
            while Path(f"/proc/{process}/stat").read_text().split()[2] != "Z" or (
                len(os.listdir(f"/proc/{process}/task")) > 1
            ):
                os.sched_yield()
        comm.barrier()
        assert x[[0, 2**20 - 1]].tolist() == [0, 2**20 - 1]
        with pytest.raises(ValueError, match="not served"):
            ws.attach(comm, name)
        x.close()
        # With no mapping and no descriptor left, the kernel frees a memfd.
        assert (segment_bytes(), table_descriptors()) == before

    np.save(tmp_path / "x.npy", np.arange(2**20))
    name, shared_files = new_name(), os.listdir("/dev/shm")
    command = [sys.executable, "-m", "wholestore", "serve", name, tmp_path / "x.npy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ExitStack() as end:
        end.callback(server.kill)
        assert server.stdout.readline().startswith(f"Serving {name}: 8388608 bytes")
        assert not left_in_dev_shm(shared_files)
        pool.run(outlive, "mixed", 2, name=name, process=server.pid)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "data.npz"
    np.savez(path, **vars(planted_communities(0, nodes=8000)), note="left out", count=3)
    with serving(path) as name:
        yield path, name


@pytest.mark.parametrize("task", ["node", "link"])
def test_training_on_the_served_copy_gives_the_same_result(pool, dataset, task):
    def train(comm, data=None, attach=None):
        from wholestore.apps.training.trainer import GnnTrainer

        sizes = [3, 2], 500 if task == "node" else 30_000, 1, 0
        settings = Settings(data, "gcn", "auto", "cpu", *sizes, task=task, attach=attach)
        return GnnTrainer(comm, settings).run()

    own, _ = pool.run(train, "cpu", 2, data=dataset[0])
    shared, _ = pool.run(train, "cpu", 2, attach=dataset[1])
    assert (shared.test_accuracy, shared.memory_type) == (own.test_accuracy, "continuous")


def test_the_train_command_attaches(dataset, served, capsys):
    options = ["train", "--ranks=1", "--epochs=1", "--fanouts=2", "--json", "--attach"]
    assert main([*options, dataset[1]]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["memory_type"] == "continuous"
    for text, arguments in [
        ("has no 'y'", [served]),
        ("is not served", [new_name()]),
        ("either DATA or --attach", [served, "data.npz"]),
    ]:
        assert main([*options, *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert text in line


def test_a_typed_graph_with_times_is_served(pool, tmp_path):
    def sample(comm, name):
        options, fanouts = {"temporal": "last"}, dict.fromkeys(shops.EDGES, (2, 2))
        graph = ws.attach(comm, name)["graph"]
        sampler = ws.NeighborSampler(graph, fanouts, edge_ids=True, **options)
        batch = sampler.sample(seeds := {"item": [0, 1]}, seed_time=[4, 20])
        shops.check_search(batch, seeds, fanouts, [4, 20], shops.EDGE_TIME, **options)

    with ws.init(device="cpu") as comm:
        ws.save(tmp_path, {"graph": shops.shop(comm, edge_time=shops.EDGE_TIME)})
    with serving(tmp_path) as name:
        pool.run(sample, "cpu", 2, name=name)
