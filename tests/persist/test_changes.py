"""`ws.changes`: its names, its marks and where it ends."""

import shutil

import pytest
import torch

import wholestore as ws
from support.chains import ROWS, ids_of, new_table, refresh, save_uncompacted


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("keyed", [True, False])
def test_changes_until_a_table_take_any_of_its_names_and_no_other(comm, tmp_path, keyed):
    things = {"cart": (table := new_table(comm, keyed)), "item": table}
    save_uncompacted(tmp_path, things := things | {"user": new_table(comm, keyed)})
    served = ws.open(comm, tmp_path)
    mark = ws.changes(tmp_path, "item", until=served["item"]).mark
    table[ids_of(table)[5:6]] = 1.0
    save_uncompacted(tmp_path, things)
    refresh(tmp_path, served)
    changes = ws.changes(tmp_path, "item", since=mark, until=served["item"])
    assert changes.written.tolist() == ids_of(table)[5:6].tolist()
    with pytest.raises(ValueError, match="was loaded from user, not item"):
        ws.changes(tmp_path, "item", since=mark, until=served["user"])


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_changes_end_where_a_table_does_and_outlast_one_compaction(comm, tmp_path):
    model = torch.nn.ModuleDict({"users": ws.Embedding(table := new_table(comm, False))})
    path = tmp_path / "run"
    ws.save(path, {"model": model, "step": 0})
    copy, first = ws.open(comm, path)["model.users.weight"], ws.changes(path, "model").mark
    assert ws.changes(path, "model", since=first).written.tolist() == []
    for row in 3, 4:
        table[[row]] = 1.0
        save_uncompacted(path, {"model": model, "step": 0})
        if row == 3:
            shutil.copytree(path, tmp_path / "moved")
            follower = torch.nn.ModuleDict({"users": ws.Embedding(copy)})
            refresh(path, {"model": follower})
    early = ws.changes(path, "model.users", since=first, until=copy)
    assert (early.written.tolist(), early.mark) == (
        [3],
        ws.changes(tmp_path / "moved", "model").mark,
    )
    late = ws.changes(path, "model.users.weight", since=early.mark)
    assert (late.written.tolist(), late.removed.tolist()) == ([4], [])
    table[torch.arange(0, ROWS, 2)] = 2.0
    ws.save(path, {"model": model, "step": 0}, incremental=True)
    assert ws.changes(path, "model", since=late.mark).written.tolist() == [*range(0, ROWS, 2)]
    assert ws.changes(path, "model", since=early.mark).written is None
    with pytest.raises(
        ValueError, match=r"'step' is not the name of one table.*model.users.weight"
    ):
        ws.changes(path, "step")
    with pytest.raises(TypeError, match="earlier mark, not a Changes"):
        ws.changes(path, "model", since=late)
    with pytest.raises(ValueError, match="was not loaded from"):
        ws.changes(path, "model", until=new_table(comm, False))
