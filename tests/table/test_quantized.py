"""Quantized rows, against torch's own formats."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

import wholestore as ws
from support.quantized import round_trip, torchs_bytes
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.memory.row_format import RowFormat
from wholestore.table.codecs import Coded, Quantized

FORMATS = ["int8", "int4", "fp8"]


def varied_rows(count, width):
    rows = random_rows(count, width) * 10 ** (random_rows(count, 1, seed=1).clamp(-3, 3) - 1)
    rows[::7], rows[1::7] = 3.3, 0
    rows[2::7] += 100
    return rows


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_bytes_are_torchs(comm, name):
    rows = varied_rows(5000, 64)
    assert_same(
        Quantized(name, (64,)).encode(rows.to(comm.device), range(len(rows))),
        torchs_bytes(name, rows),
    )


def test_quantized_rows_read_alike_in_every_memory_type(comm, place):
    full, ids = varied_rows(300, 24), random_ids(300, 200, seed=comm.rank).view(4, 50)
    table = ws.from_tensor(comm, full, **place.options)
    for name in FORMATS:
        small, expected = table.quantize(name), round_trip(full, name)
        assert (small.shape, small.dtype, small.frozen) == (full.shape, torch.float32, True)
        assert (small.memory_type, small.memory_location) == tuple(place)
        assert_same(small[ids], expected[ids])
        assert_same(small.gather_async(ids, dtype=torch.bfloat16).wait(), expected[ids].bfloat16())
        assert_same(small.clone()[ids], expected[ids])
        small.set_cache_policy(ws.CachePolicy(rows=64))
        small.warm(torch.arange(0, 300, 3))
        for _ in range(2):
            padded = small.gather(ids - 20, skip_negative=True)
            assert_same(padded, torch.where(ids[..., None] < 20, 0, expected[ids - 20]))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", FORMATS)
def test_any_width_and_any_number_of_ids(comm, name):
    for width, count in [(1, 50), (3, 20_000), (4, 50), (8, 20_000), (13, 0), (5001, 9), (4200, 9)]:
        full, ids = varied_rows(40, width), random_ids(40, count, seed=0).int()
        assert_same(ws.from_tensor(comm, full).quantize(name)[ids], round_trip(full, name)[ids])


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("width", [5, 128, 777])
def test_a_large_result_is_right_on_several_threads(comm, name, width):
    full, ids = varied_rows(500, width), random_ids(501, 2**21 // width, seed=0) - 1
    small, threads = ws.from_tensor(comm, full).quantize(name), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        rows = small.gather(ids, skip_negative=True)
    finally:
        torch.set_num_threads(threads)
    assert_same(rows, torch.where(ids[:, None] < 0, 0, round_trip(full, name)[ids]))


@pytest.mark.ranks(1)
def test_every_fp8_code_is_read_as_torch_reads_it(comm):
    numbers = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    assert_same(ws.from_tensor(comm, numbers[None]).quantize("fp8")[0], numbers)


@pytest.mark.ranks(2)
def test_rows_cross_between_ranks_in_their_small_form(comm):
    table = ws.from_tensor(comm, random_rows(10, 4, 8).half(), memory_type="distributed")
    for name, size in [("int8", 40), ("int4", 20), ("fp8", 36)]:
        small = table.quantize(name)
        torch.testing.assert_close(everything(small), everything(table).float(), atol=0.3, rtol=0)
        assert small.stats().same_host_bytes == 5 * (size + 8)
        assert f"quantized to {name}" in repr(small)


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_loaders_embeddings_and_searches_see_the_numbers(comm, memory_type):
    full = varied_rows(100, 8)
    small = ws.from_tensor(comm, full, memory_type=memory_type).quantize("int8")
    expected, graph = (
        round_trip(full, "int8"),
        ws.Graph.from_edges(comm, *random_ids(100, 800, seed=0).view(2, -1)),
    )
    loader = ws.NodeLoader(
        ws.NeighborSampler(graph, [2]), torch.arange(40), batch_size=10, features={"x": small}
    )
    for batch in loader:
        assert_same(batch.x, expected[batch.n_id.cpu()])
    embedding = ws.Embedding(small).requires_grad_(False)
    assert_same(embedding(torch.arange(100)), expected)
    found = small.topk(full[:9], 5, metric="l2")
    for ours, plain in zip(
        found, ws.from_tensor(comm, expected).topk(full[:9], 5, metric="l2"), strict=True
    ):
        assert_same(ours, plain)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_decodes_too(comm, start):
    full = varied_rows(6, 8)
    small = ws.from_tensor(comm, full).quantize("int4")
    (rows,) = torch.utils.data.DataLoader(small, 6, num_workers=1, multiprocessing_context=start)
    assert_same(rows, round_trip(full, "int4"))


@pytest.mark.parametrize("name", FORMATS)
def test_files_are_quantized_as_they_are_read(comm, name, tmp_path):
    full, paths = varied_rows(101, 10), [tmp_path / "a.npy", tmp_path / "b.npz"]
    if comm.rank == 0:
        np.save(paths[0], full[:30].numpy())
        np.savez_compressed(paths[1], x=full[30:].numpy())
    comm.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wholestore.persist.from_files.rows_per_chunk", lambda _: 1)
        small = ws.from_files(comm, paths, quantize=name, cache_policy=ws.CachePolicy(rows=8))
    assert_same(everything(small), round_trip(full, name))


@pytest.mark.parametrize(
    ("names", "values", "text"),
    [
        (FORMATS, [1, torch.nan], "row 7 holds NaN or an infinity"),
        (FORMATS, [-torch.inf, 1], "row 7 holds NaN or an infinity"),
        (FORMATS, [0, 1e39], r"row 7 runs from 0 to 1e\+39, which \w+ cannot hold"),
        (["int8"], [-3e38, 3e38], "row 7 runs from"),
        (["int4"], [-1e5, 0], "row 7 runs from -100000 to 0"),
        (["int4"], [0, 1e6], "row 7 runs from"),
    ],
)
@pytest.mark.ranks(2)
def test_a_row_that_does_not_fit_is_named_on_every_rank(comm, names, values, text):
    full = torch.ones(10, 2, dtype=torch.float64)
    full[7] = torch.tensor(values, dtype=torch.float64)
    table = ws.from_tensor(comm, full)
    for name in names:
        with pytest.raises(ws.InvalidValueError, match=f"quantize failed on rank 1: {text}"):
            table.quantize(name)


@pytest.mark.ranks(2)
def test_what_a_quantized_table_cannot_do_is_refused(comm):
    table = ws.from_tensor(comm, random_rows(10, 4), memory_type="continuous")
    small = table.quantize("int8")
    for call, error, text in [
        (lambda: small.scatter(torch.ones(1, 4), [0]), ValueError, "is quantized"),
        (lambda: ws.optim.SGD(ws.Embedding(small), lr=1), ValueError, "is quantized"),
        (small.local, ValueError, "no rows of numbers to view"),
        (small.view, ValueError, "no rows of numbers to view"),
        (lambda: ws.TableView(small), ValueError, "quantized"),
        (lambda: table.quantize("int2"), ValueError, "int8"),
        (lambda: table.quantize(FORMATS[comm.rank]), ws.MismatchError, "int8.*int4"),
        (lambda: ws.from_tensor(comm, [[1]]).quantize("int8"), TypeError, "floating-point"),
        (lambda: ws.from_tensor(comm, [[]]).quantize("int8"), ValueError, "nothing to quantize"),
    ]:
        with pytest.raises(error, match=text):
            call()

    def read_past_the_end():
        small[[10]]
        comm.barrier()

    with pytest.raises(IndexError, match="id 10 "):
        read_past_the_end()


@pytest.mark.ranks(1, 2)
def test_a_new_codec_is_one_class_and_one_entry(comm, tmp_path):
    @dataclass(frozen=True)
    class Halves(Coded):
        shape: tuple[int, ...]
        name = "halves"

        @property
        def stored(self):
            return RowFormat(torch.uint8, (2 * self.shape[0],))

        def encode(self, rows, ids):
            return rows.half().view(torch.uint8)

        def decode(self, stored, ids, out, skips=0):
            raw = stored.runtime.empty((*ids.shape, *self.stored.shape), torch.uint8).zero_()
            stored.gather(ids, raw, skips)
            out.copy_(raw.view(torch.float16).view(out.shape))

    rows = torch.arange(40.0).view(10, 4) / 3
    rounded = rows.half().float()
    with mock.patch.dict("wholestore.table.codecs.CODECS", halves=Halves):
        ws.save(tmp_path / "saved", {"table": ws.from_tensor(comm, rows).quantize("halves")})
        table, plain = ws.open(comm, tmp_path / "saved")["table"], ws.from_tensor(comm, 0 * rows)
        ws.load(tmp_path / "saved", {"table": plain})
    assert torch.equal(table[:].cpu(), rounded)
    assert torch.equal(plain[:].cpu(), rounded)
    bag = ws.EmbeddingBag.from_pretrained(table, mode="sum")
    torch.testing.assert_close(bag([1, 7, 7], [0]).cpu(), rounded[[1, 7, 7]].sum(0, keepdim=True))
