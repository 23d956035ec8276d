"""Loads that do not quite fit, and loads that are cut short."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.values import assert_same, everything, random_rows
from wholestore.persist.reading import filling


@contextmanager
def logged(comm):
    with mock.patch.object(logging.getLogger("wholestore"), "warning") as warning:
        yield lambda: " ".join(call.args[0] % call.args[1:] for call in warning.call_args_list)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("rows", [5, 30])
def test_a_model_takes_what_fits_and_says_what_it_left_out(comm, tmp_path, rows):
    def build(rows, dtype, outputs, extra):
        layers = {"body": torch.nn.Linear(2, 2), "head": torch.nn.Linear(2, outputs)}
        layers["rows"] = ws.Embedding(
            ws.from_tensor(comm, random_rows(rows, 2, seed=rows), dtype=dtype)
        )
        model = torch.nn.ModuleDict(layers | {extra: torch.nn.Linear(1, 1)})
        dense, sparse = torch.optim.Adam(model["head"].parameters()), ws.optim.Adagrad(model)
        return {"model": model, "dense": dense, "sparse": sparse}

    torch.manual_seed(0)
    old, new = build(20, torch.float32, 3, "gone"), build(rows, torch.float64, 4, "fresh")
    old["model"]["head"](old["model"]["rows"](range(20)).cpu()).sum().backward()
    old["dense"].step(), old["sparse"].step()
    ws.save(tmp_path, old | {"step": 7})
    model, kept = new["model"], min(rows, 20)
    head, before = model["head"].weight.clone(), everything(model["rows"].weight)
    with pytest.raises(ws.InvalidValueError, match="strict=False"):
        ws.load(tmp_path, new)
    with logged(comm) as text:
        assert ws.load(tmp_path, new | {"later": torch.nn.ReLU()}, strict=False) == {"step": 7}
    saved = everything(old["model"]["rows"].weight).double()
    assert_same(everything(model["rows"].weight), torch.cat([saved[:kept], before[kept:]]))
    sums = [
        everything(state["sum"]) for each in (old, new) for state in each["sparse"].state.values()
    ]
    assert_same(sums[1][:kept], sums[0][:kept])
    assert_same(model["body"].weight, old["model"]["body"].weight)
    assert_same(model["head"].weight, head)
    assert not new["dense"].state
    for word in (
        "gone",
        "fresh",
        "head.weight",
        "'dense'",
        "'later'",
        f"first {kept} rows",
        "cast",
    ):
        assert word in text() or comm.rank > 0


@pytest.mark.ranks(1, 2)
def test_a_smaller_capacity_takes_the_keys_that_were_used_last(comm, tmp_path):
    def build(capacity):
        table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 2, capacity=capacity)
        return {"rows": (embedding := ws.Embedding(table)), "opt": ws.optim.Adagrad(embedding)}

    old, new, recent = build(200), build(40), range(50, 60)
    for keys in range(200), recent:
        old["rows"](keys).sum().backward()
        old["opt"].step()
    ws.save(tmp_path, old)
    ws.load(tmp_path, new, strict=False)
    assert len(new["rows"].weight) == 40
    assert_same(new["rows"].gather(recent), old["rows"].gather(recent))
    assert next(iter(new["opt"].state.values()))["sum"][recent].eq(2).all()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("keyed", [False, True])
def test_a_table_whose_load_was_cut_short_refuses_use_until_the_next(comm, tmp_path, keyed):
    table = ws.from_tensor(comm, torch.zeros(10, 2))
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 2) if keyed else table
    table.scatter(torch.ones(10, 2), range(10))
    objects = {"rows": (embedding := ws.Embedding(table)), "opt": ws.optim.Adagrad(embedding)}
    ws.save(tmp_path, objects)
    error = KeyboardInterrupt if comm.size == 1 else ws.FileError
    with mock.patch.object(filling, "_fill", side_effect=error), pytest.raises(error):
        ws.load(tmp_path, objects)
    for call in lambda: table[[0]], lambda: embedding([0]), lambda: ws.save(tmp_path, objects):
        with pytest.raises(ws.BackendError, match="load it again"):
            call()
    ws.load(tmp_path, objects)
    assert table[range(10)].eq(1).all()


def test_a_cast_never_wraps_or_overflows(comm, tmp_path):
    saved = {"counts": torch.tensor([2**40 + 5]), "sizes": torch.tensor([1e6])}
    ws.save(tmp_path, {name: ws.from_tensor(comm, rows) for name, rows in saved.items()})
    counts, sizes = (
        ws.create_tensor(comm, "auto", "cpu", d, [1]) for d in (torch.int32, torch.half)
    )
    ws.load(tmp_path, {"counts": counts}, strict=False)
    with pytest.raises(ws.InvalidValueError, match="cannot hold"):
        ws.load(tmp_path, {"sizes": sizes}, strict=False)
    assert counts[0].item() == sizes[0].item() == 0
