"""`convert` and `train` with features that are quantized, or stay on disk."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import wholestore as ws
from support.quantized import round_trip
from support.values import assert_same, everything
from wholestore.apps.cli.main import main
from wholestore.apps.training.dataset import planted_communities
from wholestore.apps.training.settings import Settings


def losses(comm, data, **changes):
    from wholestore.apps.training.trainer import GnnTrainer

    settings = Settings(data, "sage", "auto", "cpu", [5, 5], 64, 2, 0)
    report = GnnTrainer(comm, dataclasses.replace(settings, **changes)).run()
    assert report.memory_location == changes.get("memory_location", "cpu")
    return report.losses


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("features"), planted_communities(0, nodes=800)
    data.train_idx, data.val_idx, data.test_idx = np.arange(300).reshape(3, -1)
    np.savez(folder / "plain.npz", **vars(data))
    rounded = round_trip(torch.from_numpy(data.x), "int4").numpy()
    np.savez(folder / "rounded.npz", **vars(data) | {"x": rounded})
    data.x[700, 3] = np.nan
    np.savez(folder / "nan.npz", **vars(data))
    for name, *options in [("plain",), ("int4", "--quantize=int4")]:
        assert main(["convert", str(folder / "plain.npz"), str(folder / name), *options]) == 0
    return folder


@pytest.mark.backends("cpu")
def test_quantized_features_train_as_their_numbers_do(comm, folder):
    rounded = torch.from_numpy(np.load(folder / "rounded.npz")["x"])
    assert_same(everything(ws.open(comm, folder / "int4")["x"]), rounded)
    expected = losses(comm, folder / "rounded.npz")
    assert expected != losses(comm, folder / "plain.npz")
    for name in ("plain.npz", "plain", "int4"):
        assert losses(comm, folder / name, quantize="int4") == expected
    assert losses(comm, folder / "int4", memory_location="disk", cache_ratio=0.2) == expected


def test_features_on_disk_train_as_those_in_memory(comm, folder):
    expected = losses(comm, folder / "plain")
    for name, ratio in (("plain.npz", 0), ("plain", 0.2)):
        found = losses(comm, folder / name, memory_location="disk", cache_ratio=ratio)
        # A GPU adds a node's messages in no fixed order.
        assert found == pytest.approx(expected, abs=1e-3 * (comm.device.type == "cuda"), rel=0)


@pytest.mark.backends("cpu")
def test_options_that_cannot_hold_are_refused(comm, folder):
    disk = {"memory_location": "disk"}
    for data, changes, text in [
        (None, disk, "needs DATA"),
        ("plain", disk | {"quantize": "int8"}, "to `wholestore convert`"),
        ("plain", {"train_embedding": True, "quantize": "int8"}, "--quantize is for x"),
        ("int4", {"quantize": "int8"}, "int4 already"),
        ("nan.npz", disk, "not finite in row 700"),
        ("nan.npz", {"quantize": "fp8"}, "row 700 holds NaN"),
    ]:
        with pytest.raises(ws.InvalidValueError, match=text):
            losses(comm, data and folder / data, **changes)


def test_convert_refuses_what_it_cannot_quantize(folder, tmp_path, capsys):
    (tmp_path / "edges.csv").write_text("src,dst\n0,1\n")
    for source, text in [(tmp_path / "edges.csv", "there is none"), (folder / "nan.npz", "--fill")]:
        assert main(["convert", str(source), str(tmp_path / "out"), "--quantize=int8"]) == 1
        assert text in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_predict_reads_the_features_as_the_run_did(folder, tmp_path):
    def predictions(name, options, *memory):
        run, out = str(tmp_path / name), str(tmp_path / f"{name}.npy")
        train = ["train", str(folder / name), "--ranks=1", "--epochs=1", "--output", run]
        assert main([*train, *options]) == 0
        assert main(["predict", run, out, "--ranks=1", "--embeddings", *memory]) == 0
        return torch.from_numpy(np.load(out))

    from_disk = predictions("int4", [], "--memory-location=disk")
    assert_same(predictions("plain", ["--quantize=int4"]), from_disk)


def test_a_typed_graph_trains_from_quantized_features_on_disk(tmp_path, capsys):
    users = "".join(f"{user},{user % 7},{user % 2}\n" for user in range(40))
    orders = "".join(f"{order % 40},{order / 9}\n" for order in range(90))
    (tmp_path / "users.csv").write_text(f"id,age,plan\n{users}")
    (tmp_path / "orders.csv").write_text(f"user,price\n{orders}")
    (tmp_path / "shop.toml").write_text(
        '[tables.users]\nkey = "id"\n[tables.orders]\nlinks = { user = "users" }\n'
        '[target]\ntable = "users"\ncolumn = "plan"\n'
    )
    data, runs = str(tmp_path / "data"), []
    assert main(["convert", str(tmp_path / "shop.toml"), data, "--quantize=fp8"]) == 0
    assert main(["inspect", data]) == 0
    assert capsys.readouterr().out.count("table of float32 quantized to fp8") == 2
    for location in ("cpu", "disk"):
        options = ["--ranks=1", "--epochs=2", "--json", f"--memory-location={location}"]
        assert main(["train", data, *options]) == 0
        runs.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert (runs[1]["memory_location"], runs[1]["losses"]) == ("disk", runs[0]["losses"])
