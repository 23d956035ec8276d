"""Saves of only the rows that changed."""

import contextlib
import io
import json
import os
import random
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import wholestore as ws
from support.chains import save_uncompacted
from support.values import assert_same, everything, random_bits, random_ids, random_rows
from wholestore.apps.cli.main import main
from wholestore.bindings.row_hashes import hash_rows, hash_rows_on_gpu
from wholestore.comm.communicator import job_of
from wholestore.persist.stored.data_files import DataFiles
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.parts import ArrayInParts
from wholestore.persist.writing import incremental, own_rows, part_writer


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def saves_in(path):
    """The length of the chain."""
    return len({file.partition("/")[0] for file in manifest_of(path)["files"]})


def files_in(path):
    return {file: file.stat().st_size for file in path.glob("*/*")}


def bytes_written(comm, path, things, **options):
    before = files_in(path)
    comm.barrier()
    if saving := ws.save(path, things, **options):
        saving.wait()
    new = [size for file, size in files_in(path).items() if file not in before]
    return sum(new) + (path / "manifest.json").stat().st_size


def saved_rows(comm, path, name="table", **options):
    return everything(ws.open(comm, path, names=name, **options)[name])


@pytest.mark.parametrize("width", [1, 7, 8, 20, 64])
def test_any_flipped_bit_or_swap_of_words_changes_a_hash(width):
    row = random_bits((1, width), torch.uint8)
    flips = torch.from_numpy(np.packbits(np.eye(8 * width, dtype=np.uint8), 1))
    rows = torch.cat([row, row ^ flips, row.roll(8, 1)[: width > 8], row])
    hashes = torch.empty(len(rows), dtype=torch.int64)
    hash_rows(rows, 5, hashes)
    assert hashes[0] == hashes[-1]
    assert len(hashes.unique()) == len(rows) - 1


@pytest.mark.ranks(1)
@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("width", [1, 7, 12, 21, 64])
def test_a_gpu_gives_the_hashes_of_the_cpu(comm, width):
    rows, expected = random_bits((300, width), torch.uint8), torch.empty(300, dtype=torch.int64)
    hash_rows(rows, 5, expected, 2)
    hashes = torch.empty_like(expected, device=comm.device)
    hash_rows_on_gpu(job_of(comm, "test").runtime.backend, rows.to(comm.device), 5, hashes)
    assert_same(hashes, expected)


@pytest.mark.parametrize("compacts", [False, True])
def test_a_background_save_copies_only_the_changed_rows(comm, tmp_path, compacts):
    location = "cuda" if comm.device.type == "cuda" else "cpu"
    table = ws.from_tensor(comm, random_rows(2000, 32), memory_location=location)
    save_uncompacted(tmp_path, {"table": table})
    table[torch.arange(0, 2000, 50)] = 1.0
    comm.barrier()
    expected = everything(table)
    with (
        mock.patch.object(own_rows, "host_empty", wraps=own_rows.host_empty) as copies,
        mock.patch.object(incremental, "worth_reusing", return_value=[] if compacts else ["table"]),
    ):
        saving = ws.save(tmp_path, {"table": table}, wait=False, incremental=True)
        table.local().zero_()
        saving.wait()
    assert sum(call.args[0][0] for call in copies.call_args_list) == 40 // comm.size
    assert saves_in(tmp_path) == 2 - compacts
    assert_same(saved_rows(comm, tmp_path), expected)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_decayed_rows_are_not_carried_into_a_compacted_save(comm, tmp_path):
    table = ws.from_tensor(comm, random_rows(2000, 32))
    with (
        mock.patch.object(incremental, "_stamp", return_value=(0, 0)),
        mock.patch.object(incremental, "worth_reusing", return_value=[]),
    ):
        ws.save(tmp_path, {"table": table}, incremental=True)
        with next(iter(files_in(tmp_path))).open("r+b") as file:
            os.pwrite(file.fileno(), b"decay", 100_000)
        with pytest.raises(ValueError, match="are damaged; save again"):
            ws.save(tmp_path, {"table": table}, wait=False, incremental=True).wait()
        ws.save(tmp_path, {"table": table}, wait=False, incremental=True).wait()
    assert_same(saved_rows(comm, tmp_path), everything(table))


@pytest.mark.parametrize("wait", [True, False])
def test_a_step_on_one_percent_of_the_rows_writes_under_three(comm, tmp_path, wait):
    location = "cuda" if comm.device.type == "cuda" else "cpu"
    embedding = ws.create_embedding(comm, "auto", location, torch.float32, [8000, 64], seed=1)
    optimizer = ws.optim.Adam(embedding, lr=0.1, per_row_step=True)
    things = {"embedding": embedding, "optimizer": optimizer}

    def step(seed):
        embedding(random_ids(8000, 80, seed)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        (state,) = optimizer.state.values()
        return [embedding.weight, state["exp_avg"], state["exp_avg_sq"], state["row_step"]]

    step(0)
    whole = bytes_written(comm, tmp_path, things)
    assert saves_in(tmp_path) == 1
    expected = [everything(table) for table in step(1)]
    assert bytes_written(comm, tmp_path, things, incremental=True, wait=wait) < 0.03 * whole
    assert saves_in(tmp_path) == 2
    tables = step(2)
    ws.load(tmp_path, things)
    for table, rows in zip(tables, expected, strict=True):
        assert_same(everything(table), rows)


@pytest.mark.backends("cpu")
def test_writes_through_a_view_are_found_without_reading_the_files(comm, tmp_path):
    table = ws.from_tensor(comm, random_rows(1000, 8))
    view = table.local().numpy()
    ws.save(tmp_path, {"table": table}, incremental=True)
    assert saves_in(tmp_path) == 1
    view[[3, 77], 5] = -0.0
    with (
        mock.patch.object(ArrayInParts, "read_stored", side_effect=AssertionError),
        mock.patch.object(DataFiles, "verify", side_effect=AssertionError),
    ):
        for _ in range(2):
            save_uncompacted(tmp_path, {"table": table})
    changes = manifest_of(tmp_path)["arrays"]["table"]["changes"]
    assert [change["count"] for change in changes] == [2] * comm.size
    assert_same(saved_rows(comm, tmp_path), everything(table))


@pytest.mark.ranks(3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_drawn_histories_load_as_plain_tensors_have_them(comm, tmp_path, dtype):
    """Shards change, grow and shrink, rows change hands, and other jobs save in between."""
    draw, pair, shape = random.Random(str(dtype)), comm.split(comm.rank // 2), (2, 9)
    shards, longest = [random_bits((100, *shape), dtype, rank) for rank in range(3)], 0
    dense = random_rows(30, 50).T
    with mock.patch.object(part_writer, "FILE_BYTES", 2000):
        for step in range(1, 13):
            action, rank = draw.choice(["write", "write", "resize", "divide", "other"]), step % 3
            fresh = random_bits((120, *shape), dtype, seed=10 + step)
            for shard in shards:
                for row in draw.sample(range(len(shard)), 2):
                    shard[row] = fresh[row % 120]
            if action == "resize":
                shards[rank] = torch.cat([shards[rank], fresh])[
                    : len(shards[rank]) + draw.randint(-9, 9)
                ]
            if action == "divide":
                shards = list(torch.cat(shards).tensor_split([90 + step, 205 - step]))
            full, dense[step] = torch.cat(shards), step
            if action == "other" and comm.rank < 2:
                things = {"table": ws.from_tensor(pair, full), "dense": dense}
                save_uncompacted(tmp_path, things, comm=pair)
            elif action != "other":
                things = {"table": ws.from_local(comm, shards[comm.rank]), "dense": dense}
                save_uncompacted(tmp_path, things)
            comm.barrier()
            for location in ("cpu", "disk"):
                assert_same(saved_rows(comm, tmp_path, memory_location=location), full)
            assert_same(ws.load(tmp_path)["dense"], dense)
            longest = max(longest, len(manifest_of(tmp_path)["arrays"]["table"].get("changes", ())))
            comm.barrier()
    assert longest > 6


@pytest.mark.backends("cpu")
def test_rows_that_only_move_along_are_not_written_again(comm, tmp_path):
    own = random_rows(4040, 384, seed=comm.rank)
    whole = bytes_written(comm, tmp_path, {"table": ws.from_local(comm, own[:4000])})
    for count in (4020, 4040, 4010):
        table = ws.from_local(comm, own[:count])
        assert bytes_written(comm, tmp_path, {"table": table}, incremental=True) < 0.03 * whole
        assert_same(saved_rows(comm, tmp_path), everything(table))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("share", [0.001, 0.1])
def test_the_chain_is_compacted_and_leaves_no_file_behind(comm, tmp_path, share):
    table, lengths = ws.from_tensor(comm, random_rows(4000, 512)), []
    for step in range(14):
        table[random_ids(4000, int(4000 * share), step)] = step
        ws.save(tmp_path, {"table": table, "bias": torch.full((9,), step)}, incremental=True)
        manifest = manifest_of(tmp_path)
        assert {tmp_path / file for file in manifest["files"]} == files_in(tmp_path).keys()
        assert sum(files_in(tmp_path).values()) < 1.4 * 4000 * 2048
        lengths.append(saves_in(tmp_path))
    assert 2 <= lengths.count(1) <= 5
    assert_same(saved_rows(comm, tmp_path), everything(table))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("damage", ["overwrite", "remove", "manifest"])
def test_nothing_is_built_on_a_damaged_checkpoint(comm, tmp_path, damage):
    table = ws.from_tensor(comm, random_rows(1000, 8))
    for step in range(2):
        table.local()[0] = step
        ws.save(tmp_path, {"table": table}, incremental=True)
    path = tmp_path / manifest_of(tmp_path)["arrays"]["table"]["changes"][-1]["file"]
    comm.barrier()
    if comm.rank == 0:
        {
            "overwrite": lambda: path.write_bytes(path.read_bytes()[:-1] + b"\x55"),
            "remove": path.unlink,
            "manifest": lambda: os.truncate(tmp_path / "manifest.json", 100),
        }[damage]()
    comm.barrier()
    with pytest.raises(ws.WholeStoreError, match=r"damaged|No such file"):
        ws.load(tmp_path, {"table": table})
    ws.save(tmp_path, {"table": table}, incremental=True)
    assert_same(saved_rows(comm, tmp_path), everything(table))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_reader_keeps_every_file_of_its_chain_and_other_programs_read_it(comm, tmp_path):
    table, path = ws.from_tensor(comm, random_rows(1000, 8)), tmp_path / "saved"
    for step in range(3):
        table[[step, 500]] = step
        save_uncompacted(path, {"table": table, "bias": torch.full((9,), step)})

    def tensor(piece, key):
        return safetensors.torch.load_file(path / piece["file"])[piece[key]]

    entry = manifest_of(path)["arrays"]["table"]
    rows = torch.cat([tensor(part, "key") for part in entry["parts"]])
    for change in entry["changes"]:
        rows[change["origin"] + tensor(change, "ids")] = tensor(change, "key")
    assert_same(rows, everything(table))
    assert main(["export", str(path), "table", str(tmp_path / "out.npy")]) == 0
    assert_same(torch.from_numpy(np.load(tmp_path / "out.npy")), rows)
    with contextlib.redirect_stdout(io.StringIO()) as listing:
        assert main(["inspect", str(path)]) == 0
    assert "with 4 changes of rows" in listing.getvalue()
    with Manifest.read(path) as held:
        save_uncompacted(path, {"table": table, "bias": torch.zeros(9)})
        ws.save(path, {})
        for file in held.files:
            held.data.verify(file)
    ws.save(path, {})
    assert not files_in(path)
