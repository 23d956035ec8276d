"""Tables that lie in many tensors of a model's files, also as FP8 with their scales apart."""

import json

import pytest
import torch
from safetensors.torch import save_file

import wholestore as ws
from support.values import assert_same, everything, random_rows
from wholestore.formats.open import find_files
from wholestore.formats.parts import open_matching
from wholestore.persist.scales import rows_in_place
from wholestore.table.shards.file_rows import FileRows

COUNTS = [3, 0, 1, 2, 5, 1, 1, 2, 3, 1, 3, 1]  # 12 parts, so that 10 sorts before 2 as text
KEY, SCALE = "*.table.shard_*.weight", "*.table.*scale"
FACTORS = torch.rand(23, 4, generator=torch.Generator().manual_seed(0)) + 0.5


def codes():
    """Every one but NaN. It is no constant, since torch cannot pickle FP8 for the ranks."""
    every = torch.arange(256).to(torch.uint8)
    return every[every & 0x7F != 0x7F].repeat(2)[: 23 * 16].view(23, 16).view(torch.float8_e4m3fn)


def powers():
    return torch.arange(80, 172).to(torch.uint8).view(23, 4).view(torch.float8_e8m0fnu)


def parts(rows, name="weight"):
    split = enumerate(rows.split(COUNTS))
    return {f"layers.1.table.shard_{number}.{name}": part.clone() for number, part in split}


def write_model(comm, folder, tensors):
    """Deals the tensors to three files, so that neither their order nor the files' is the rows'."""
    if comm.rank == 0:
        tensors = {"head.weight": torch.ones(2, 2), **tensors}
        files = {name: f"model-{3 - i % 3}-of-3.safetensors" for i, name in enumerate(tensors)}
        for file in set(files.values()):
            save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    comm.barrier()


def one(scale):
    return {"layers.1.table.weight_scale": scale.clone()}


# The scales' tensors, and the factor of each number.
SCALES = {
    "single number": lambda: (one(torch.tensor(0.3)), torch.tensor(0.3)),
    "as transformers saves it": lambda: (one(FACTORS[0, :1].bfloat16()), FACTORS[0, 0].bfloat16()),
    "blocks": lambda: (one(FACTORS[0]), FACTORS[0].repeat_interleave(4)),
    "rows": lambda: (one(FACTORS[:, 0]), FACTORS[:, :1]),
    "e8m0 blocks of rows": lambda: (one(powers()), powers().float().repeat_interleave(4, 1)),
    "blocks of rows in parts": lambda: (parts(FACTORS, "scale"), FACTORS.repeat_interleave(4, 1)),
    "one for each part": lambda: (
        {f"layers.1.table.shard_{i}.scale": FACTORS[i, 0].clone() for i in range(12)},
        FACTORS[:12, :1].repeat_interleave(torch.tensor(COUNTS), 0),
    ),
}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("location", ["cpu", "disk"])
def test_tensors_are_joined_in_the_order_of_their_numbers(comm, tmp_path, location):
    write_model(comm, tmp_path, parts(full := random_rows(23, 6).bfloat16()))
    for paths in (tmp_path, tmp_path / "*.safetensors", tmp_path / "model.safetensors.index.json"):
        assert_same(everything(ws.from_files(comm, paths, key=KEY, memory_location=location)), full)


@pytest.mark.parametrize("name", SCALES)
def test_fp8_rows_are_their_codes_times_their_scales(comm, tmp_path, name):
    scales, factors = SCALES[name]()
    write_model(comm, tmp_path, parts(codes()) | scales)
    expected, ids = codes().float() * factors.float(), torch.tensor([22, 0, -1, 7, 7])
    for options in (
        {"memory_location": "disk"},
        {"memory_location": "disk", "cache_policy": ws.CachePolicy(ratio=1.0)},
        {"memory_type": "distributed", "cache_policy": ws.CachePolicy(ratio=1.0)},
        {},
    ):
        table = ws.from_files(comm, tmp_path, key=KEY, scale=SCALE, **options)
        for _ in range(2):
            assert_same(everything(table), expected)
            padded = table.gather(ids, skip_negative=True).cpu()
            assert torch.equal(padded, expected[ids] * (ids >= 0)[:, None])
    plain = ws.from_files(comm, tmp_path, key=KEY, scale=SCALE, dtype=torch.bfloat16)
    assert_same(everything(plain), expected.bfloat16())
    disk = ws.Disk(tmp_path / "rows", memory=2**16)
    for dtype in (None, torch.bfloat16):
        paged = ws.from_files(
            comm, tmp_path, key=KEY, scale=SCALE, memory_location=disk, dtype=dtype
        )
        assert_same(everything(paged), expected.to(dtype))
    coarser = ws.from_files(comm, tmp_path, key=KEY, scale=SCALE, quantize="int8")
    assert_same(everything(coarser), everything(table.quantize("int8")))
    on_disk = ws.from_files(comm, tmp_path, key=KEY, scale=SCALE, memory_location="disk")
    ws.save(tmp_path / "saved", {"table": on_disk})
    assert_same(everything(ws.open(comm, tmp_path / "saved")["table"]), expected)

    paths = find_files(tmp_path)
    described = rows_in_place(paths, open_matching(paths, KEY), SCALE).describe(lambda p: p.name)
    again = FileRows.from_description(json.loads(json.dumps(described)), tmp_path)
    again.read_numbers(torch.arange(23, device="cpu"), out := torch.empty(23, 16).bfloat16())
    assert_same(out, expected.bfloat16())


@pytest.mark.parametrize("memory_type", ["auto", "distributed"])
def test_a_scale_for_each_block_is_that_of_a_short_row(comm, memory_type):
    full = random_rows(9, 12) * torch.tensor([1e-3, 1, 1e3]).repeat_interleave(4)
    expected = everything(ws.from_tensor(comm, full.view(27, 4)).quantize("fp8")).view(9, 12)
    table = ws.from_tensor(comm, full, memory_type=memory_type).quantize("fp8/4")
    assert_same(everything(table), expected)
    bags = ws.EmbeddingBag(table, mode="sum").requires_grad_(False)
    pooled = bags(torch.tensor([[1, 8]], device=comm.device))
    torch.testing.assert_close(pooled.cpu(), expected[1:2] + expected[8:])
    with pytest.raises(ValueError, match="12 numbers cannot be cut into blocks of 5"):
        table.quantize("fp8/5")


def without(tensors, number):
    return {name: rows for name, rows in tensors.items() if f"shard_{number}." not in name}


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_what_would_give_wrong_rows_is_refused(comm, tmp_path):
    rows, scale, with_nan = parts(codes()), one(torch.ones(1)), codes().clone()
    with_nan.view(torch.uint8)[13, 5] = 0xFF
    second = {name.replace("layers.1", "layers.3"): part.clone() for name, part in rows.items()}
    for tensors, options, message in [
        (without(rows, 4), {}, "part 4 should come before .*shard_5"),
        (rows | second, {}, r"both layers\.\d.* and layers\.\d.* match"),
        (rows, {"key": "*.weight"}, "no parts of one table"),
        (rows, {"key": "*.shards_*"}, r"no array named \*.shards_\*; it holds"),
        (rows | {"layers.1.table.shard_01.weight": codes()}, {}, "part 1 is both"),
        (rows | scale, {"dtype": torch.float32}, "weight_scale; name their scale"),
        (parts(codes().float()) | scale, {"scale": SCALE}, "only rows of .*e4m3fn take a scale"),
        (rows | one(torch.ones(5, 4)), {"scale": SCALE}, r"shape \[5, 4\] do not fit 23 rows"),
        (rows | one(torch.ones(23, 5)), {"scale": SCALE}, "cannot be cut into 5 equal blocks"),
        (rows | one(powers().view(torch.uint8)), {"scale": SCALE}, "must be floating-point"),
        (rows | one(FACTORS / 0), {"scale": SCALE}, "row 0 or its scale holds NaN"),
        (rows, {"scale": float("nan")}, "scale nan holds NaN"),
        (parts(with_nan), {"scale": 2}, r"safetensors: row 13 or its scale holds NaN"),
        (
            {"a.table.shard_0.weight": codes()[:4].clone()} | one(FACTORS[0]),
            {"scale": SCALE},
            "those of the rows or of blocks",
        ),
    ]:
        write_model(comm, tmp_path, tensors)
        with pytest.raises(ws.InvalidValueError, match=message):
            ws.from_files(comm, tmp_path, **{"key": KEY, **options})

    write_model(comm, tmp_path, rows)
    (tmp_path / "model-2-of-3.safetensors").unlink()
    with pytest.raises(ws.FileError, match=r"model-2-of-3\.safetensors: No such file"):
        ws.from_files(comm, tmp_path, key=KEY)
    with pytest.raises(ws.InvalidValueError, match="part 0 should come before"):
        ws.from_files(comm, tmp_path / "*.safetensors", key=KEY)
    write_model(comm, tmp_path, without(rows, 0))
    table = ws.from_files(comm, tmp_path, key=KEY, scale=[1, 2])
    assert_same(everything(table), codes()[3:].float() * torch.tensor([1.0] * 8 + [2.0] * 8))
