"""Damage that a checksum would show never reaches the user as numbers."""

import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestore as ws
from support.chains import save_uncompacted
from support.values import assert_same, everything, random_rows
from wholestore.bindings.disk import checksum_blocks
from wholestore.formats.open import ReadOptions, open_source
from wholestore.formats.source import read_whole
from wholestore.table.shards import disk_files


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


@pytest.mark.parametrize("portable", ["0", "1"])
def test_a_blocks_checksum_is_crc32c(monkeypatch, portable):
    monkeypatch.setenv("WHOLESTORE_PORTABLE", portable)
    assert checksum_blocks(b"123456789") == (0xE3069283).to_bytes(4, "little")
    data = random.Random(0).randbytes(2 * 4096 + 13)
    assert checksum_blocks(data) == b"".join(crc32c(data[at:][:4096]) for at in (0, 4096, 8192))
    assert checksum_blocks(b"") == b""


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("in_ring", [False, True])
def test_a_chain_on_disk_notices_a_flip_anywhere(comm, tmp_path, monkeypatch, in_ring):
    monkeypatch.setattr(disk_files, "USES_IO_URING", in_ring)
    table = ws.from_tensor(comm, random_rows(700, 13))
    for step in range(2):
        table[[3, 500]] = step
        save_uncompacted(tmp_path, {"table": table})
    files = json.loads((tmp_path / "manifest.json").read_text())["files"]
    assert len(files) == 2
    for file, entry in files.items():
        path, end = tmp_path / file, entry["checksums"]["offset"]
        for offset in {
            0,
            12,
            60,
            4095 % end,
            4096 % end,
            end - 1,
            end,
            *range(entry["bytes"] - 1, 0, -3001),
        }:
            flip(path, offset)
            with pytest.raises(ws.InvalidValueError, match=f"{file}: it is damaged"):
                everything(ws.open(comm, tmp_path, memory_location="disk")["table"])
            flip(path, offset)
    opened = ws.open(comm, tmp_path, memory_location="disk")["table"]
    assert_same(opened[::79], table[::79])


@pytest.mark.ranks(1)
def test_a_table_on_disk_reads_only_what_it_is_asked_for(comm, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    rows, path = random_rows(8192, 128), tmp_path / "saved"
    ws.save(path, {"table": ws.from_tensor(comm, rows)})
    flip(*path.glob("*/*"), 4096 + 5000 * 512)
    ws.open(comm, path, memory_location="disk")  # with all that it imports
    before = bytes_read()
    table = ws.open(comm, path, memory_location="disk")["table"]
    assert bytes_read() - before < rows.nbytes / 100
    assert_same(table[[0, 4999, 5008, 8191]], rows[[0, 4999, 5008, 8191]])
    table.set_cache_policy(ws.CachePolicy(rows=1024))
    for call in (*[lambda: table[[1, 5000]]] * 3, table.clone, lambda: ws.save(path, {"t": table})):
        with pytest.raises(ws.InvalidValueError, match="damaged"):
            call()


def damaged_zip(path, rows, save):
    """In the first of the array's bytes, which most readers of a part would not touch."""
    save(path, rows)
    flip(path, path.read_bytes().index(rows.numpy().tobytes()[:16]))


ZIPS = {
    "x.npz": lambda path, rows: np.savez(path, x=rows),
    "x.pt": lambda path, rows: torch.save({"x": rows}, path),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", ZIPS)
def test_every_reader_of_a_zip_file_checks_it(comm, tmp_path, name):
    edges, path = torch.arange(20_002).view(2, -1), tmp_path / name
    if comm.rank == 0:
        damaged_zip(path, edges, ZIPS[name])
        ZIPS[name](tmp_path / f"whole-{name}", edges)
    comm.barrier()
    assert_same(everything(ws.from_files(comm, tmp_path / f"whole-{name}")), edges)
    for call in (
        lambda: ws.from_files(comm, path),
        lambda: ws.from_files(comm, path, memory_location="disk" if name == "x.npz" else "cpu"),
        lambda: ws.Graph.from_file(comm, path),
        lambda: read_whole(open_source(path, ReadOptions()), 1, 2),
    ):
        with pytest.raises(ws.InvalidValueError, match="damaged: the checksum of"):
            call()


def test_a_part_of_a_compressed_array_is_checked_too(tmp_path):
    rows, path = random_rows(9000, 4), tmp_path / "x.npz"

    def barely_compressed(path, rows):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
            np.save(member := archive.open("x.npy", "w"), rows)
            member.close()

    damaged_zip(path, rows, barely_compressed)
    with pytest.raises(zipfile.BadZipFile, match="CRC"):
        read_whole(open_source(path, ReadOptions()), 0, 2)


def test_a_shape_that_was_damaged_to_no_rows_is_noticed(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.ones((1, 5000)))
    flip(path, path.read_bytes().index(b"1, 5000"))
    with pytest.raises(ws.InvalidValueError, match="damaged"):
        open_source(path, ReadOptions())


def test_a_pt_file_without_checksums_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(rows := random_rows(5, 2), tmp_path / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read_whole(open_source(tmp_path / "x.pt", ReadOptions())), rows)
