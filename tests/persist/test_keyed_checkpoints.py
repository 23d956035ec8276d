"""Saving keyed tables, and loading them on other numbers of ranks."""

import json

import numpy as np
import pytest
import torch

import wholestore as ws
from support.ranks import gathered, on_gpu
from support.values import assert_same, awkward_keys, random_ids, random_rows
from wholestore.apps.cli.main import main

KEYS = awkward_keys(3000)


def keyed(comm, width=4, **options):
    location = "cuda" if on_gpu(comm) else "cpu"
    return ws.create_keyed_tensor(comm, location, torch.float32, width, **options)


class Run:
    def __init__(self, comm, **options):
        self.comm, self.table = comm, keyed(comm, **options)
        self.model = torch.nn.ModuleDict({"rows": ws.Embedding(self.table)})
        self.optimizer = ws.optim.Adam(self.model, lr=0.1, per_row_step=True, reduce="sum")
        self.objects = {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        """The same whole batches on any number of ranks."""
        for step in steps:
            own = slice(self.comm.rank, None, self.comm.size)
            rows = self.model["rows"](KEYS[random_ids(150, 60, seed=step)][own])
            rows.backward(random_rows(60, 4, seed=step).round()[own].to(rows.device))
            self.optimizer.step()
        return self

    def contents(self):
        (state,) = self.optimizer.state.values()
        tables = self.table, state["exp_avg"], state["exp_avg_sq"], state["row_step"]
        columns = [table[KEYS].view(len(KEYS), -1).float().cpu() for table in tables]
        return torch.cat([self.table.contains(KEYS)[:, None].cpu(), *columns], 1)


def among(comm, ranks):
    """The first `ranks`, or None."""
    part = comm.split(int(comm.rank >= ranks))
    return part if comm.rank < ranks else None


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("before", "after"), [(3, 2), (1, 3)])
def test_training_goes_on_with_other_ranks(comm, tmp_path, before, after):
    expected = Run(comm, seed=1, admit_after=2).train(range(6)).contents()
    if part := among(comm, before):
        ws.save(tmp_path, Run(part, seed=1, admit_after=2).train(range(3)).objects, comm=part)
    if part := among(comm, after):
        run = Run(part, seed=2, admit_after=2).train(range(10, 13))
        for name, thing in reversed(run.objects.items()):
            ws.load(tmp_path, {name: thing}, comm=part)
        assert_same(run.train(range(3, 6)).contents(), expected)


@pytest.mark.ranks(3)
def test_a_full_table_loses_no_key_on_other_ranks(comm, tmp_path):
    if part := among(comm, 2):
        table = keyed(part, capacity=3000, evict="lfu")
        table.scatter(random_rows(3000, 4), KEYS)
        ws.Embedding(table)(KEYS[:1500])
        ws.save(tmp_path, {"t": ws.EmbeddingBag(table, padding_idx=-9)}, comm=part)
    comm.barrier()
    with pytest.MonkeyPatch.context() as patch:
        for module in "stored.keys", "stored.array":
            patch.setattr(f"wholestore.persist.{module}.rows_per_chunk", lambda _: 700)
        bag = ws.open(comm, tmp_path)["t"]
    assert (type(bag), bag.padding_idx, bag.weight.capacity) == (ws.EmbeddingBag, -9, 3000)
    assert_same(bag.weight[KEYS], random_rows(3000, 4))
    bag(torch.arange(100, 1100)[None])
    assert bag.weight.contains(KEYS[:1500]).all()
    assert len(bag.weight) == 3000


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_resumed_run_evicts_what_an_unbroken_one_does(comm, tmp_path, evict):
    run = Run(comm, capacity=90, evict=evict).train(range(4))
    ws.save(tmp_path, run.objects, wait=False)
    expected = run.train(range(4, 9)).contents()
    ws.load(tmp_path, (resumed := Run(comm, capacity=90, evict=evict)).objects)
    assert_same(resumed.train(range(4, 9)).contents(), expected)
    assert resumed.table.stats().evictions > 50


def test_loading_only_the_optimizer_removes_no_row(comm, tmp_path):
    run = Run(comm).train([0])
    ws.save(tmp_path, run.objects)
    saved, later = run.contents(), run.train([1, 2]).contents()
    ws.load(tmp_path, {"optimizer": run.optimizer})
    assert_same(run.contents(), torch.cat([later[:, :5], saved[:, 5:]], 1))


def test_an_increment_holds_little_more_than_the_changed_keys(comm, tmp_path):
    table, rows = keyed(comm, 256), random_rows(3000, 256)
    table.scatter(rows[:2950], KEYS[:2950])
    ws.save(tmp_path, {"t": table}, incremental=True)
    files = set(tmp_path.glob("*/*"))
    table.remove(KEYS[:20])
    table.scatter(rows[2950:], KEYS[2950:])
    ws.save(tmp_path, {"t": table}, incremental=True)
    assert sum(file.stat().st_size for file in {*tmp_path.glob("*/*")} - files) < rows.nbytes / 10
    opened = ws.open(comm, tmp_path)["t"]
    assert_same(opened[KEYS], torch.cat([torch.zeros(20, 256), rows[20:]]))
    assert len(opened) == 2980


def test_an_empty_table_empties_another(comm, tmp_path):
    ws.save(tmp_path, {"t": keyed(comm)})
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 3
    (table := keyed(comm, capacity=5, admit_after=2)).scatter(torch.ones(5, 4), KEYS[:5])
    ws.load(tmp_path, {"t": table})
    assert gathered(comm, (len(table), len(table.local_keys()))) == [(0, 0)] * comm.size


def test_what_does_not_fit_is_refused_before_anything_changes(comm, tmp_path):
    (table := keyed(comm)).scatter(random_rows(8, 4), KEYS[:8])
    plain = ws.from_tensor(comm, random_rows(8, 4))
    ws.save(tmp_path, {"keyed": table, "plain": plain})
    for objects, message in [
        ({"keyed": plain}, "saved as a keyed table"),
        ({"plain": table}, "saved as no keyed table"),
        ({"keyed": keyed(comm, capacity=7)}, "8 keys"),
        ({"keyed": keyed(comm, 5)}, "cannot fill"),
    ]:
        with pytest.raises(ws.InvalidValueError, match=message):
            ws.load(tmp_path, objects)
    assert_same(table[KEYS[:8]], random_rows(8, 4))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_an_export_has_the_keys_beside_the_rows(comm, tmp_path):
    (table := keyed(comm)).scatter(random_rows(8, 4), KEYS[:8])
    ws.save(tmp_path, {"t": table})
    for name in "t", "t:keys":
        assert not main(["export", str(tmp_path), name, str(tmp_path / f"{name}.npy")])
    assert_same(torch.from_numpy(np.load(tmp_path / "t:keys.npy")), KEYS[:8])
    assert_same(torch.from_numpy(np.load(tmp_path / "t.npy")), random_rows(8, 4))


def test_a_model_takes_its_own_state_dict_after_its_table_has_grown(comm):
    run = Run(comm).train([0])
    state = run.model.state_dict()
    expected = run.train([1]).contents()
    run.model.load_state_dict(state)
    assert_same(run.contents(), expected)


def test_a_table_under_two_names_opens_as_one(comm, tmp_path):
    for table in keyed(comm), ws.from_tensor(comm, torch.ones(3, 2)):
        ws.save(tmp_path, {"rows": ws.Embedding(table), "bags": ws.EmbeddingBag(table)})
        opened = ws.open(comm, tmp_path)
        assert opened["rows"].table is opened["bags"].table


@pytest.mark.parametrize("strict", [True, False])
def test_an_optimizer_brings_no_key_into_a_table_that_is_frozen_or_left_out(comm, tmp_path, strict):
    ws.save(tmp_path, Run(comm).train([0]).objects)
    run = Run(comm)
    if strict:
        run.table.freeze()
    ws.load(tmp_path, {"optimizer": run.optimizer}, strict=strict)
    assert len(run.table) == 0
