"""Checkpoints across jobs, on damaged disks, and in other programs' hands."""

import json
import math
import os
import shutil
import stat
import sys
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.torch_version import TorchVersion

import wholestore as ws
from support.chains import save_uncompacted
from support.process import MemoryPeak, in_small_file_system
from support.training import train
from support.values import assert_same, everything, random_rows
from wholestore.apps.cli.main import main
from wholestore.table.codecs import FORMATS

FULL = random_rows(11, 3)
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v1"


def save_full(comm, path, scale=1):
    ws.save(path, {"table": ws.from_tensor(comm, FULL * scale), "scale": scale})


def load_full(comm, path, memory_type="auto"):
    table = ws.create_tensor(comm, memory_type, "cpu", torch.float32, FULL.shape)
    scale = ws.load(path, {"table": table})["scale"]
    assert_same(everything(table), FULL * scale)
    return scale


@pytest.fixture
def saved(pool, tmp_path):
    pool.run(save_full, "cpu", 3, path=tmp_path / "saved")
    return tmp_path / "saved"


def test_any_world_size_loads_the_same_bits(pool, saved):
    for ranks, memory_type in [(1, "continuous"), (2, "distributed"), (4, "chunked")]:
        assert pool.run(load_full, "cpu", ranks, path=saved, memory_type=memory_type) == [1] * ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_steps_and_two_on_another_world_size_equal_five(pool, tmp_path, dtype):
    def run(comm, steps, location="cpu", partition=None):
        embedding = ws.create_embedding(
            comm, "auto", location, dtype, [11, 3], seed=steps[0], partition=partition
        )
        things = {
            "embedding": embedding,
            "optimizer": ws.optim.Adam(embedding, lr=0.1, reduce="sum"),
        }
        if steps[0] > 0:
            ws.load(tmp_path, things)
        for step in steps:  # rank 0 has the whole batch, whatever the number of ranks
            if comm.rank == 0:
                train(comm, embedding, things["optimizer"], [step])
            else:
                things["optimizer"].step()
        ws.save(tmp_path, things)
        return everything(embedding.weight)

    (straight,) = pool.run(run, "cpu", 1, steps=range(5))
    pool.run(run, "cpu", 3, steps=range(3))
    resumed, _ = pool.run(run, "emulated", 2, steps=range(3, 5), location="cuda", partition=[2, 9])
    assert_same(resumed, straight)


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "damage", "text"),
    [
        ("*/rank1-*", lambda path: os.truncate(path, path.stat().st_size - 1), "bytes, but"),
        ("*/rank2-*", lambda path: flip_a_bit(path, -1), "checksum"),
        ("*/rank0-*", lambda path: flip_a_bit(path, 12), "checksum"),
        ("*/rank2-*", Path.unlink, "No such file"),
        ("manifest.json", lambda path: os.truncate(path, 100), "damaged or cut short"),
        ("manifest.json", lambda path: replace_text(path, '"float32"', '"int32"'), "checksum"),
        (
            "manifest.json",
            lambda path: replace_text(path, '"version": 3', '"version": 4'),
            "upgrade",
        ),
    ],
)
def test_damage_is_refused_by_name_before_a_table_changes(
    pool, saved, capsys, pattern, damage, text
):
    (path,) = saved.glob(pattern)
    damage(path)

    def refuse(comm):
        table = ws.create_tensor(comm, "auto", "cpu", torch.float32, FULL.shape)
        for call in (lambda: ws.load(saved, {"table": table}), lambda: ws.open(comm, saved)):
            with pytest.raises(ws.WholeStoreError, match=f"{path.name}.*{text}"):
                call()
        assert not everything(table).any()

    pool.run(refuse, "cpu", 2)
    assert (
        main(["inspect", str(saved)])
        == main(["export", str(saved), "table", str(saved / "out.npy")])
        == 1
    )
    assert capsys.readouterr().err.count(path.name) == 2
    assert not (saved / "out.npy").exists()
    pool.run(save_full, "cpu", 2, path=saved, scale=2)
    assert pool.run(load_full, "cpu", 1, path=saved) == [2]


SMALL_DISK = """
import os, sys, pytest, torch, wholestore as ws
comm, path = ws.init(device="cpu"), sys.argv[1]
table = ws.from_tensor(comm, torch.ones(14, 2**20))
ws.save(path, {"table": table, "step": 1})
table[:3] = 2
for options in ({}, {"incremental": True}, {"wait": False}):
    with pytest.raises(ws.FileError, match="safetensors.*No space left"):
        ws.save(path, {"table": table, "step": 2}, **options).wait()
print(ws.load(path, {"table": table}), len(os.listdir(path)))
"""


def test_a_disk_that_is_really_full(tmp_path):
    done = in_small_file_system(tmp_path, sys.executable, "-c", SMALL_DISK, tmp_path)
    assert done.stdout == "{'step': 1} 2\n", done.stderr


@pytest.mark.backends("cpu")
def test_ranks_that_see_different_folders_say_so(comm, tmp_path):
    save_full(comm, tmp_path / "0")
    for call in (save_full, load_full):
        with pytest.raises(ws.FileError, match=r"rank 1.*one file system"):
            call(comm, tmp_path / str(comm.rank))
    assert load_full(comm, tmp_path / "0") == 1


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_other_files_are_left_alone(comm, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for scale in (1, 2):
        save_full(comm, tmp_path, scale)
    with pytest.raises(ws.FileError, match="is a file"):
        save_full(comm, tmp_path / "notes.txt")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/manifest.json").write_text('{"name": "app"}')
    with pytest.raises(ws.FileError, match="another program's"):
        save_full(comm, tmp_path / "app")
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.backends("cpu")
def test_large_tables_take_little_extra_memory(comm, tmp_path):
    table = ws.create_tensor(comm, "distributed", "cpu", torch.int32, [180_000, 1024])
    numbers = torch.arange(*table.row_range, dtype=torch.int32)
    table.local().copy_(numbers[:, None])
    with MemoryPeak() as peak:
        ws.save(tmp_path, {"table": table, "again": table})
        table.local().zero_()
        ws.load(tmp_path, {"again": table})
    assert peak.extra < 256e6
    assert table.local()[:, -1].equal(numbers)
    comm.barrier()
    shutil.rmtree(tmp_path, ignore_errors=True)


def test_plain_safetensors_reads_a_table(saved):
    array = json.loads((saved / "manifest.json").read_text())["arrays"]["table"]
    pieces = [
        safetensors.torch.load_file(saved / part["file"])[part["key"]] for part in array["parts"]
    ]
    assert_same(torch.cat(pieces), FULL)


def test_inspect_and_export(tmp_path, capsys):
    assert main(["inspect", str(FIXTURE)]) == 0
    listing = capsys.readouterr().out
    for line in ("step: value = 7", "emb.weight: table of bfloat16, [5, 2]", "All checksums match"):
        assert line in listing
    assert main(["export", str(FIXTURE), "emb", str(tmp_path / "out.npy")]) == 0
    assert_same(
        torch.from_numpy(np.load(tmp_path / "out.npy")), torch.arange(10.0).view(5, 2) - 0.5
    )
    assert main(["export", str(FIXTURE), "nothing", str(tmp_path / "out.npy")]) == 1
    assert "it holds" in capsys.readouterr().err
    assert main(["export", str(FIXTURE), "emb", str(tmp_path / "manifest.json")]) == 1
    assert "must end in .npy" in capsys.readouterr().err


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_checkpoint_of_format_version_1_opens_whole(comm):
    """The fixture is never made again. Every release must read it as it is."""
    opened = ws.open(comm, FIXTURE)
    assert everything(opened["ids"]).tolist() == [2**53 + 1, -1, 0]
    assert everything(opened["fp8"]).float().tolist() == [[0.5], [-2.0]]
    assert (opened["step"], opened["notes"]) == (7, {1: (b"\0", float("inf"), {"é"}), "x": [None]})
    batch = ws.NeighborSampler(opened["graph"], [-1], edge_ids=True).sample([1])
    assert (batch.n_id.tolist(), batch.e_id.tolist()) == ([1, 0, 2], [0, 2])

    embedding, model = opened["emb"], torch.nn.BatchNorm1d(2)
    optimizer = ws.optim.Adam(embedding, per_row_step=True)
    ws.load(FIXTURE, {"model": model, "opt": optimizer})
    assert_same(everything(embedding.weight), (torch.arange(10.0).view(5, 2) - 0.5).bfloat16())
    assert (model.running_mean.tolist(), int(model.num_batches_tracked)) == ([0.5, 1.5], 1)
    (state,), (group,) = optimizer.state.values(), optimizer.param_groups
    assert (state["step"], group["lr"], group["betas"]) == (1, 0.5, (0.5, 0.75))
    for name, value in [("exp_avg", 1), ("exp_avg_sq", 1), ("row_step", 1)]:
        assert everything(state[name]).eq(value).all()


@pytest.mark.ranks(1, 3)
@pytest.mark.backends("cpu")
def test_a_checkpoint_of_format_version_2_opens_whole(comm):
    """Never made again either. Two ranks saved it three times, as its shards shrank and grew."""
    path, numbers = FIXTURE.with_name("checkpoint-v2"), torch.arange(1024.0).view(64, 16)
    rows = torch.cat([numbers[:30], numbers[32:], torch.full((1, 16), 9.0)])
    rows[[5, 35]], rows[[7, 37]] = -1, -3
    rows[[5, 35], 0] = -2
    for location in ("cpu", "disk"):
        opened = ws.open(comm, path, names=["table", *FORMATS], memory_location=location)
        assert_same(everything(opened["table"]), rows)
        assert everything(opened["int8"]).tolist() == [[0, 51, 255], [-17, 68, 238]]
        assert everything(opened["int4"]).tolist() == [[0, 3, 15], [-1, 4, 14]]
        assert everything(opened["fp8"]).tolist() == [[448, -2, 0.5], [1, -896, 0]]

    embedding = ws.open(comm, path, names="emb")["emb"]
    optimizer, keys = ws.optim.SGD(embedding, lr=1, momentum=0.9), [-(2**63), 2**63 - 1, -15, 14]
    assert ws.load(path, {"opt": optimizer})["step"] == 2
    (state,), keyed, held = optimizer.state.values(), embedding.weight, numbers[[0, 1, 2, 31]]
    held[2] -= 0.5 * (1 + 1.5 + 1.75)  # three steps with a gradient of 1
    assert_same(keyed[keys], held)
    assert state["momentum_buffer"][keys][:, 0].tolist() == [0, 0, 1.75, 0]
    assert (len(keyed), keyed.capacity) == (32, 100)
    embedding(torch.tensor([1000, 1001][: 2 * (comm.rank == 0)], dtype=torch.int64))
    assert keyed.contains([1000, 1001]).tolist() == [True, False]  # 1000 had come once before


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_checkpoint_of_format_version_3_opens_whole(comm):
    """Never made again either. Two ranks saved it twice."""
    path, rows = FIXTURE.with_name("checkpoint-v3"), torch.arange(4096.0).view(128, 32)
    rows[[5, 100]] = -1
    for location in ("cpu", "disk"):
        opened = ws.open(comm, path, names=["table", "int8"], memory_location=location)
        assert_same(everything(opened["table"]), rows)
        assert everything(opened["int8"]).tolist() == [[0, 51, 255], [-17, 68, 238]]
    keyed = ws.open(comm, path, names="keyed")["keyed"]
    assert keyed[[-(2**63), 7]].tolist() == [[1, 2], [3, 4]]

    values = ws.load(path, {"model": (model := torch.nn.BatchNorm1d(2))})
    assert model.running_mean.tolist() == [0.5, 1.5]
    scalars = [2**80, -math.inf, 1 - 2j, "\ud83d\ude00", b"a", bytearray(b"b"), np.float16(0.5)]
    scalars += [np.str_("c"), np.bytes_(b"d"), TorchVersion("2.13.0")]
    containers = [(1,), {2}, frozenset({3}), torch.Size([4]), Counter(a=5), OrderedDict(b=6)]
    containers += [defaultdict(list, c=[7])]
    arrays = [np.array(["2020-02"], "M8[M]"), torch.nn.Parameter(torch.ones(1))]
    arrays += [torch.ones(1, requires_grad=True)]
    assert ascii(values["plain"]) == ascii([scalars, containers, arrays])
    if comm.size == 2:
        assert (values["own"]["at"], values["own"]["rng"].tolist()) == (comm.rank, [comm.rank] * 3)
    else:
        with pytest.raises(KeyError, match="2 ranks"):
            values["own"]


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("version", [1, 2])
def test_incremental_saves_on_top_of_an_older_format(comm, tmp_path, version):
    path, name = tmp_path / "run", {1: "ids", 2: "table"}[version]
    if comm.rank == 0:
        shutil.copytree(FIXTURE.with_name(f"checkpoint-v{version}"), path)
    comm.barrier()
    things = ws.open(comm, path)
    for step in range(2):
        if comm.rank == 0:
            things[name][[0]] = step
        save_uncompacted(path, things)
        for location in ("cpu", "disk"):
            opened = ws.open(comm, path, names=name, memory_location=location)
            assert_same(everything(opened[name]), everything(things[name]))
        comm.barrier()
    assert ws.open(comm, path).keys() == things.keys()
    files = json.loads((path / "manifest.json").read_text())["files"]
    assert all("checksums" in entry for entry in files.values())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(("of_files", "of_folder"), [(0o600, 0o700), (0o444, 0o2775)])
def test_a_save_and_an_export_keep_permissions(comm, tmp_path, of_files, of_folder):
    def modes():
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}

    save_full(comm, tmp_path)
    comm.barrier()
    if comm.rank == 0:
        (tmp_path / "out.npy").touch()
        for path in tmp_path.rglob("*"):
            path.chmod(of_folder if path.is_dir() else of_files)
    save_full(comm, tmp_path, 2)
    if comm.rank == 0:
        assert main(["export", str(tmp_path), "table", str(tmp_path / "out.npy")]) == 0
        assert_same(torch.from_numpy(np.load(tmp_path / "out.npy")), 2 * FULL)
        assert modes() == {(False, of_files), (True, of_folder)}
