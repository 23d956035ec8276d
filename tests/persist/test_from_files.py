import io
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import wholestore as ws
from support.process import MemoryPeak, python
from support.values import assert_same, everything, random_rows
from wholestore.progress import ProgressBar

pytestmark = pytest.mark.backends("cpu")

FULL = random_rows(23, 6)


def npy(path, array):
    with open(path, "wb") as file:
        np.save(file, array)


def npz(save):
    def write(path, array):
        with open(path, "wb") as file:
            save(file, other=np.ones(3), x=array)

    return write


def list_column(array, kind=pa.list_):
    return pa.array(array.tolist(), kind(pa.float32()))


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=4)


def pt(path, array, **options):
    torch.save({"step": 1, "model": {"x": torch.from_numpy(array)}}, path, **options)


# How to write rows, and the options that read them.
FORMATS = {
    "npy": (npy, {}),
    "fortran": (lambda p, a: npy(p, np.asfortranarray(a)), {}),
    "big-endian": (lambda p, a: npy(p, a.astype(">f4")), {}),
    "npz": (npz(np.savez), {"key": "x"}),
    "compressed": (npz(np.savez_compressed), {"key": "x"}),
    "all-three": (
        lambda p, a: npz(np.savez_compressed)(p, np.asfortranarray(a, ">f4")),
        {"key": "x"},
    ),
    "safetensors": (lambda p, a: safetensors.torch.save_file({"x": torch.from_numpy(a)}, p), {}),
    "pt": (pt, {"key": "model.x"}),
    "pt-strided": (
        lambda p, a: torch.save(torch.nn.Parameter(torch.from_numpy(a.T.copy()).T), p),
        {},
    ),
    "pt-legacy": (lambda p, a: pt(p, a, _use_new_zipfile_serialization=False), {}),
    "parquet": (lambda p, a: parquet(p, **{f"c{i}": a[:, i] for i in range(6)}), {}),
    "parquet-list": (
        lambda p, a: parquet(p, id=np.arange(len(a)), x=list_column(a)),
        {"columns": "x"},
    ),
    "parquet-mixed": (
        lambda p, a: parquet(
            p,
            c=list_column(a[:, 3:], pa.large_list),
            b=a[:, 2],
            a=list_column(a[:, :2], lambda t: pa.list_(t, 2)),
        ),
        {"columns": ["a", "b", "c"]},
    ),
    "raw": (lambda p, a: a.tofile(p), {"file_dtype": torch.float32, "row_shape": [6]}),
    "raw-big-endian": (
        lambda p, a: a.astype(">f4").tofile(p),
        {"file_dtype": ">f4", "row_shape": 6},
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_table(comm, tmp_path, name):
    write, options = FORMATS[name]
    paths = [tmp_path / f"part{number}.data" for number in (1, 2, 9, 10)]
    for path, rows in zip(paths, FULL.split([3, 0, 19, 1]), strict=True):
        if comm.rank == 0:
            write(path, rows.numpy().copy())
    comm.barrier()
    assert_same(everything(ws.from_files(comm, str(tmp_path / "part*"), **options)), FULL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wholestore.formats.source.CHUNK_BYTES", 50)
        table = ws.from_files(
            comm, paths[::-1], dtype=torch.float16, partition=[2, 21, 0], **options
        )
    assert_same(everything(table), torch.cat([FULL[22:], FULL[3:22], FULL[:3]]).half())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", FORMATS)
def test_a_short_file_is_named(comm, tmp_path, name):
    (write, options), path = FORMATS[name], tmp_path / "short.data"
    if comm.rank == 0:
        write(path, FULL.numpy())
        os.truncate(path, path.stat().st_size - 30)
    comm.barrier()
    with pytest.raises(ws.InvalidValueError, match=r"short\.data: .*cut short"):
        ws.from_files(comm, path, **options)


@pytest.mark.ranks(1)
def test_other_dtypes_and_shapes(comm, tmp_path):
    path = tmp_path / "data"
    for array in (
        np.arange(24).reshape(4, 3, 2) + 2**53,
        np.arange(5) * 1j,
        np.arange(4) > 1,
        np.ones((0, 3), "f2"),
    ):
        for write in (npy, npz(np.savez_compressed)):
            write(path, np.asfortranarray(array, array.dtype.newbyteorder(">")))
            table = ws.from_files(comm, path, key=None if write is npy else "x")
            assert_same(table.local(), torch.from_numpy(array))
    safetensors.torch.save_file({"a": FULL, "b": FULL.bfloat16()}, path)
    assert_same(ws.from_files(comm, path, key="b").local(), FULL.bfloat16())
    parquet(path, y=[2**53 + 1, 0], z=[True, False])
    assert ws.from_files(comm, path, columns="y").local().tolist() == [2**53 + 1, 0]
    assert ws.from_files(comm, path, columns=["z"]).local().tolist() == [[True], [False]]


@pytest.mark.ranks(2)
def test_rank_zero_shows_progress(comm, tmp_path):
    npy(path := tmp_path / str(comm.rank), FULL[:20])
    shown = io.StringIO()

    def without_delay(**options):
        return ProgressBar(**{**options, "delay": 0, "file": shown})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wholestore.persist.from_files.ProgressBar", without_delay)
        ws.from_files(comm, path)
    assert ("240/240" in shown.getvalue()) == (comm.rank == 0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def two_arrays(path):
    with open(path, "wb") as file:
        np.save(file, FULL)
        np.save(file, FULL)


@pytest.mark.ranks(2)
def test_bad_files_are_named_with_the_cause(comm, tmp_path):
    path, trap = tmp_path / "bad.data", Trap(str(tmp_path / "unpickled"))
    for write, options, text in [
        (lambda: None, {}, "No such file"),
        (path.touch, {}, "empty"),
        (lambda: path.write_text("1,2\n3,4\n"), {}, "for raw binary, pass file_dtype="),
        (lambda: path.write_bytes(pickle.dumps(trap)), {}, "not a .npy"),
        (lambda: npy(path, np.array([trap])), {}, "never unpickled"),
        (lambda: torch.save({"x": trap}, path), {}, "not unpickled"),
        (lambda: npy(path, np.array(["a"])), {}, "dtype <U1"),
        (lambda: npy(path, np.float32(1)), {}, "no rows"),
        (lambda: two_arrays(path), {}, "several arrays"),
        (lambda: npy(path, FULL), {"file_dtype": "f4", "row_shape": 1}, "takes no file_dtype="),
        (lambda: npz(np.savez)(path, FULL), {}, "holds 'other', 'x'; choose one with key="),
        (lambda: npz(np.savez)(path, FULL), {"key": "y"}, "no array named y"),
        (lambda: FULL.numpy().tofile(path), {"file_dtype": "f4"}, "needs row_shape="),
        (lambda: parquet(path, x=[1.0] * 9 + [None]), {}, "'x' has a null in row 9"),
        (lambda: parquet(path, x=[[1.0]] * 9 + [None]), {}, "'x' has a null in row 9"),
        (lambda: parquet(path, x=[[1, 2]] * 6 + [[3, None]]), {}, "'x' has a null in row 6"),
        (
            lambda: parquet(path, x=[[1, 2], [3], [4, 5, 6]]),
            {},
            "1 values in row 1, but 2 in row 0",
        ),
        (lambda: parquet(path, x=["a"]), {}, "holds string"),
        (lambda: parquet(path, id=[1], x=[0.5]), {}, "differ in type.*columns="),
        (lambda: parquet(path, x=[0.5]), {"columns": ["y"]}, "'y' must name one of the columns"),
    ]:
        if comm.rank == 0:
            write()
        comm.barrier()
        with pytest.raises(ws.WholeStoreError, match=f"bad.data: .*{text}"):
            ws.from_files(comm, path, **options)
    assert not os.path.exists(trap.path)

    if comm.rank == 0:
        npy(tmp_path / "a1", FULL)
        npy(tmp_path / "a2", FULL[:, :5])
    comm.barrier()
    for paths, text in [
        ("a?", r"disagree: .*a2 .*\[5\].*a1 .*\[6\]"),
        ("z*", "no file matches"),
        ("", "pass a glob"),
    ]:
        with pytest.raises(ws.WholeStoreError, match=text):
            ws.from_files(comm, tmp_path / paths)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "name", ["npy", "fortran", "compressed", "safetensors", "pt", "parquet-list"]
)
def test_reading_takes_little_more_than_the_table(comm, tmp_path, name):
    (write, options), path = FORMATS[name], tmp_path / "large"
    rows = np.zeros((1_500_000, 64), np.float32)
    rows[:, -1] = np.arange(len(rows))
    if name == "parquet-list":
        pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 64)}), path)
    else:
        write(path, rows)
    with MemoryPeak() as peak:
        table = ws.from_files(comm, path, progress=False, **options)
    assert peak.extra - rows.nbytes < 256e6
    assert np.array_equal(table.local()[:, -1], rows[:, -1])
    shutil.rmtree(tmp_path)


@pytest.mark.ranks(1)
def test_orders_that_would_be_a_guess_are_refused(comm, tmp_path):
    parquet(tmp_path / "0", a=[1], b=[2])
    parquet(tmp_path / "1", b=[2], a=[1])
    with pytest.raises(ValueError, match=r"disagree.*'b'.*'a'.*'a'.*'b'"):
        ws.from_files(comm, tmp_path / "*")
    assert ws.from_files(comm, tmp_path / "*", columns=["a", "b"])[:].tolist() == [[1, 2]] * 2
    with pytest.raises(TypeError, match="any order"):
        ws.from_files(comm, tmp_path.glob("*"))


@pytest.mark.ranks(1)
def test_a_folder_of_parts(comm, tmp_path):
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-2.parquet.crc").write_bytes(b"crc")
    for part in (2, 10):
        parquet(tmp_path / f"part-{part}.parquet", x=[part])
    for path in (tmp_path, tmp_path / "*"):
        assert ws.from_files(comm, path)[:].tolist() == [[2], [10]]


@pytest.mark.ranks(1)
def test_the_shards_of_a_model_are_no_parts_of_one_table(comm, tmp_path):
    safetensors.torch.save_file({"users": torch.ones(2, 2)}, tmp_path / "model-1.safetensors")
    safetensors.torch.save_file({"items": torch.zeros(3, 2)}, tmp_path / "model-2.safetensors")
    with pytest.raises(ValueError, match="'users', 'items'; choose one with key="):
        ws.from_files(comm, tmp_path / "model-*")
    assert ws.from_files(comm, tmp_path / "model-*", key="users")[:].tolist() == [[1, 1]] * 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("memory_type", ["continuous", "chunked", "distributed"])
def test_rows_and_parts_may_straddle_huge_pages(comm, tmp_path, memory_type):
    full = torch.arange(3 * 1_600_000, dtype=torch.int32).view(-1, 3)
    for number, rows in enumerate(full.split([1, 800_000, 0, 799_999]) if comm.rank == 0 else ()):
        npy(tmp_path / f"{number}.npy", rows.numpy())
    comm.barrier()
    for partition in (None, [5, 7, 1_599_988], [1_599_990, 0, 10]):
        table = ws.from_files(comm, tmp_path, memory_type=memory_type, partition=partition)
        assert torch.equal(table.local(), full[slice(*table.row_range)])


def test_a_program_can_still_choose_its_start_method(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4))
    script = (
        "import multiprocessing, sys, wholestore as ws\n"
        "ws.from_files(ws.init(device='cpu'), sys.argv[1])\n"
        "print(multiprocessing.get_start_method(allow_none=True))"
    )
    done = python("-c", script, tmp_path / "x.npy")
    assert done.stdout == "None\n", done.stderr
