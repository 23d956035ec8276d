"""Checkpoints of quantized tables, and of tables on disk."""

import json

import numpy as np
import pytest
import torch

import wholestore as ws
from support.quantized import round_trip
from support.values import assert_same, everything, random_rows

FULL = random_rows(301, 3, 21)


def decoded(name):
    return round_trip(FULL.flatten(1), name).view(FULL.shape)


@pytest.mark.parametrize("name", ["int8", "int4", "fp8"])
def test_a_quantized_table_is_saved_small_and_opens_anywhere(comm, tmp_path, name):
    location = "cuda" if comm.device.type == "cuda" else "cpu"
    small = ws.from_tensor(comm, FULL, memory_location=location).quantize(name)
    ws.save(tmp_path, {"x": small}, wait=False).wait()
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["version"] == 3
    assert sum(file["bytes"] for file in manifest["files"].values()) < 0.3 * FULL.nbytes
    for kind, where in [("distributed", location), ("continuous", "cpu"), ("auto", "disk")]:
        (opened,) = ws.open(comm, tmp_path, memory_type=kind, memory_location=where).values()
        assert opened.frozen
        assert name in repr(opened)
        assert_same(everything(opened), decoded(name))
    opened.set_cache_policy(ws.CachePolicy(rows=64))
    for table in (opened, opened, opened.clone()):
        assert_same(everything(table), decoded(name))
    if name == "int8":
        ws.save(tmp_path / "flat", {"x": ws.from_tensor(comm, FULL.flatten(1)).quantize(name)})
        (flat,) = ws.open(comm, tmp_path / "flat", memory_location="disk").values()
        bags = ws.EmbeddingBag(flat, mode="sum").requires_grad_(False)
        assert_same(
            bags(torch.tensor([[3, 300]]))[0].cpu(), decoded(name)[[3, 300]].sum(0).flatten()
        )
    plain = ws.create_tensor(comm, "auto", location, torch.float32, FULL.shape)
    ws.load(tmp_path, {"x": plain})
    assert_same(everything(plain), decoded(name))


@pytest.mark.parametrize("form", ["is quantized", "lies on disk"])
def test_a_model_with_a_read_only_table_resumes_if_that_has_the_saved_rows(comm, tmp_path, form):
    def model_of(rows, name):
        if comm.rank == 0:
            np.save(tmp_path / name, rows.flatten(1).numpy())
        comm.barrier()
        options = {"memory_location": "disk"} if "disk" in form else {"quantize": "int8"}
        table = ws.from_files(comm, tmp_path / name, **options)
        return torch.nn.Sequential(
            ws.Embedding(table).requires_grad_(False), torch.nn.Linear(63, 1)
        )

    last_differs = torch.cat([FULL[:-1], FULL[:1]])
    first, same, other = map(model_of, (FULL, FULL, last_differs), ("a.npy", "b.npy", "c.npy"))
    for options in ({}, {"wait": False, "incremental": True}):
        ws.save(tmp_path / "saved", {"model": first}, **options)
    bias = other[1].bias.clone()
    with pytest.raises(ValueError, match=f"model.0.weight {form}.*not hold the rows.*ws.open"):
        ws.load(tmp_path / "saved", {"model": other})
    assert_same(other[1].bias, bias)
    ws.load(tmp_path / "saved", {"model": same})
    assert_same(same[1].bias, first[1].bias)
    opened = ws.open(comm, tmp_path / "saved")["model.0.weight"]
    assert_same(everything(opened), everything(first[0].weight))

    plain = {**first.state_dict(), "0.weight": everything(first[0].weight).cpu()}
    for state in plain, first.state_dict():
        same.load_state_dict(state)
        with pytest.raises(ValueError, match=f"0.weight {form}.*not hold these rows"):
            other.load_state_dict(state)


def test_an_optimizer_over_a_model_leaves_its_frozen_read_only_table_out(comm):
    features = ws.Embedding(ws.from_tensor(comm, FULL).quantize("int8"))
    trained = ws.Embedding(ws.from_tensor(comm, torch.ones(3, 2)))
    model = torch.nn.ModuleList([features, trained])
    with pytest.raises(ValueError, match="is quantized"):
        ws.optim.SGD(model, lr=1)
    features.requires_grad_(False)
    optimizer = ws.optim.SGD(model, lr=1)
    (features([0]).sum() + trained([1]).sum()).backward()
    optimizer.step()
    assert everything(trained.weight)[:, 0].tolist() == [1, 0, 1]
