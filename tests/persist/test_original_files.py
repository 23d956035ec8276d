"""The files of `from_files` in a checkpoint, which their user may overwrite."""

import errno
import json
import os
import shutil
import zlib
from unittest import mock

import numpy as np
import pytest

import wholestore as ws
from support.paged import small_disk
from support.ranks import gathered
from support.values import assert_same, everything, random_rows
from wholestore.apps.cli.main import main
from wholestore.persist.stored import originals
from wholestore.persist.stored.manifest import Manifest

pytestmark = pytest.mark.backends("cpu")

ROWS, SPAN_BYTES = random_rows(20_000, 16), 2**18
SPANS = 5


def on_rank_zero(comm, action, *arguments, **options):
    comm.barrier()
    if comm.rank == 0:
        action(*arguments, **options)
    comm.barrier()


def overwrite(path, row):
    """Between the sampled blocks."""
    np.load(path, mmap_mode="r+")[row] = 0
    os.utime(path)  # since a mapping may set the time late


def with_spans():
    return mock.patch.object(originals, "SPAN_BYTES", SPAN_BYTES)


def spans_read(comm, call, *arguments, **options):
    """By all ranks together."""
    with mock.patch.object(originals, "crc32_of", wraps=originals.crc32_of) as read:
        call(*arguments, **options)
    return sum(gathered(comm, read.call_count))


def table_from(comm, folder):
    on_rank_zero(comm, np.save, folder / "base.npy", ROWS.numpy())
    on_rank_zero(comm, os.utime, folder / "base.npy", ns=(0, 10**18))
    return ws.from_files(comm, folder / "base.npy", memory_location=small_disk(folder / "disk"))


@pytest.mark.ranks(1, 2)
def test_an_overwritten_original_is_refused_in_the_checkpoint_and_in_any_copy(comm, tmp_path):
    with with_spans():
        ws.save(saved := tmp_path / "saved", {"t": (table := table_from(comm, tmp_path))})
        on_rank_zero(comm, shutil.copytree, saved, tmp_path / "early", copy_function=shutil.copy)
        on_rank_zero(comm, overwrite, tmp_path / "base.npy", 5000)  # in the second rank's span
        for name, copy in ("new times", shutil.copy), ("same times", shutil.copy2):
            on_rank_zero(comm, shutil.copytree, saved, tmp_path / name, copy_function=copy)
        for name in "saved", "new times", "same times":
            for place in "cpu", "disk", small_disk(tmp_path / "other"):
                with pytest.raises(ws.InvalidValueError, match=r"shared-\w+: .*overwritten"):
                    ws.open(comm, tmp_path / name, memory_location=place)
            assert main(["inspect", str(tmp_path / name)]) == 1
        with pytest.raises(ws.FileError, match=r"base\.npy: it was changed"):
            ws.save(tmp_path / "early", {"t": table})
        assert_same(everything(ws.open(comm, tmp_path / "early")["t"]), ROWS)
        on_rank_zero(comm, np.save, tmp_path / "base.npy", ROWS.numpy())
        assert_same(everything(ws.open(comm, saved)["t"]), ROWS)


@pytest.mark.ranks(1, 2)
def test_an_original_is_read_by_its_first_save_and_by_each_copys_first_load(comm, tmp_path):
    saved, copy, opened = tmp_path / "saved", tmp_path / "copy", {}

    def open_on_a_disk(path):
        opened.update(ws.open(comm, path, memory_location=small_disk(tmp_path / "other")))

    with with_spans():
        things = {"t": (table := table_from(comm, tmp_path)), "again": table}
        assert [spans_read(comm, ws.save, saved, things) for _ in range(2)] == [SPANS, 0]
        content = (tmp_path / "base.npy").read_bytes()
        (entry,) = json.loads((saved / "manifest.json").read_text())["files"].values()
        starts = range(0, len(content), SPAN_BYTES)
        assert entry["span_crc32s"] == [zlib.crc32(content[i : i + SPAN_BYTES]) for i in starts]
        assert spans_read(comm, open_on_a_disk, saved) == 0

        on_rank_zero(comm, shutil.copytree, saved, copy)
        with mock.patch.dict(originals._checksums, clear=True):  # as in another job
            assert [spans_read(comm, open_on_a_disk, copy) for _ in range(2)] == [SPANS, 0]
            assert spans_read(comm, ws.save, copy, opened) == 0
        assert spans_read(comm, open_on_a_disk, copy) == 0
        on_rank_zero(comm, overwrite, next(copy.glob("*/shared-*")), 500)
        with pytest.raises(ws.InvalidValueError, match="overwritten"):
            open_on_a_disk(copy)


@pytest.mark.ranks(1)
def test_a_save_without_links_trusts_its_own_copy_until_that_changes(comm, tmp_path):
    saved, things = tmp_path / "saved", {"t": table_from(comm, tmp_path)}
    with mock.patch("os.link", side_effect=OSError(errno.EXDEV, "another device")):
        ws.save(saved, things)
        assert spans_read(comm, ws.open, comm, saved, memory_location="disk") == 0
        overwrite(next(saved.glob("*/shared-*")), 500)
        ws.save(saved, things)
    assert_same(everything(ws.open(comm, saved)["t"]), ROWS)


@pytest.mark.ranks(1)
def test_a_manifest_without_the_checksums_opens_unless_its_link_was_written_to(comm, tmp_path):
    ws.save(saved := tmp_path / "saved", {"t": table_from(comm, tmp_path)})
    with Manifest.read(saved) as manifest:
        for entry in manifest.files.values():
            del entry["span_crc32s"]
    (saved / "manifest.json").write_text(manifest.text())
    shutil.copytree(saved, tmp_path / "copy")
    overwrite(tmp_path / "base.npy", 500)
    assert_same(everything(ws.open(comm, tmp_path / "copy")["t"]), ROWS)
    with pytest.raises(ws.InvalidValueError, match="overwritten"):
        ws.open(comm, saved)
