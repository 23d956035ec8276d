"""From files to predictions: saving a run, going on with it, and what `predict` writes."""

import csv
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import wholestore as ws
from support.commands import columns, files, predict, train
from wholestore.apps.cli.main import main
from wholestore.apps.prediction.writers import NodeResults, writing
from wholestore.apps.training.dataset import planted_communities

NODES = 400
NAMES = np.array(["=1+1", "007", "a,b", "-x", *(f"n{i:03}" for i in range(4, NODES))])
CLASSES = np.array(["@cat", "bird", "dog", "fish"])
DATA = planted_communities(0, NODES, len(CLASSES))


def plain(comm, folder):
    header = ["id", "label", *(f"f{i}" for i in range(64))]
    nodes = [header, *([NAMES[i], CLASSES[DATA.y[i]], *DATA.x[i]] for i in range(NODES))]
    edges = [["from", "to"], *NAMES[DATA.edge_index.T]]
    options = "--relabel", "--features", "n", "--labels", "n"
    return files(comm, folder, "e", *options, e=edges, n=nodes)


@pytest.fixture
def settings(tmp_path):
    return plain(None, tmp_path)


@torch.no_grad()
def by_plain_pyg(model):
    """The hidden layer and the output on the whole graph, in the order of the names."""
    x, edges = torch.from_numpy(DATA.x), torch.from_numpy(DATA.edge_index)
    if model.normalizes:
        edges = torch.cat([edges, torch.arange(NODES).expand(2, -1)], 1)
        scale = torch.bincount(edges[1]).rsqrt()
        hidden = model.layers[0](x, edges, scale[edges].prod(0)).relu()
        out = model.layers[1](hidden, edges, scale[edges].prod(0))
    else:
        out = model.layers[1](hidden := model.layers[0](x, edges).relu(), edges)
    return hidden[NAMES.argsort()], out[NAMES.argsort()]


@pytest.mark.backends("cpu", "simulated")
@pytest.mark.parametrize("kind", ["sage", "gcn"])
def test_predictions_are_exact_and_in_the_users_words(comm, settings, kind):
    hidden, out = by_plain_pyg(train(comm, settings, model=kind, fanouts=[3, 3], hidden=24)[1])
    data = ws.open(comm, settings.data)
    counts = data["y"][data["train_idx"]].cpu().bincount() + 0.5
    confidence, classes = (out + counts.log()).softmax(1).max(1)

    table = columns(predict(comm, settings, "p.parquet"))
    assert list(table) == ["node", "prediction", "confidence"]
    assert (table["node"], table["prediction"]) == (sorted(NAMES), CLASSES[classes].tolist())
    np.testing.assert_allclose(table["confidence"], confidence, atol=1e-5)
    assert predict(comm, settings, "p.npy").tolist() == classes.tolist()
    np.testing.assert_allclose(predict(comm, settings, "e.npy", True), hidden, atol=1e-5)

    rows = list(csv.reader(predict(comm, settings, "p.csv").open()))
    assert [row[0] for row in rows[:5]] == ["node", "'-x", "007", "'=1+1", "a,b"]
    assert {row[1] for row in rows[1:]} <= {"'@cat", *CLASSES[1:]}
    rows = list(csv.reader(predict(comm, settings, "e.csv", True).open()))
    assert rows[0][:2] == ["node", "embedding_0"]
    np.testing.assert_allclose(np.array(rows)[1:, 1:].astype(float), hidden, atol=1e-5)


def test_only_text_that_could_run_gets_an_apostrophe(tmp_path):
    kept, marked = ["-1", "-0.5", "a-b"], ["-1+2", "-1\n=2", " =1", "+49", "-"]
    with writing(tmp_path / "p.csv", 8) as write:
        write(NodeResults({"node": np.array(kept + marked)}, np.empty(0)))
    with (tmp_path / "p.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["node", *kept, *(f"'{t}" for t in marked)]


@pytest.mark.backends("cpu")
def test_shadow_predicts_as_it_validates(comm, tmp_path):
    settings = plain(comm, tmp_path)
    report, _ = train(comm, settings, sampler="shadow", epochs=1)
    data = ws.open(comm, settings.data)
    right = predict(comm, settings, "p.npy") == data["y"][:].numpy()
    assert right[data["test_idx"]].mean() == report.test_accuracy


@pytest.mark.backends("cpu", "simulated")
def test_the_best_new_links(comm, settings):
    report, model = train(comm, settings, task="link", epochs=1, batch_size=256)
    assert 0 < report.test["mrr"] < report.test["auc"]
    _, out = by_plain_pyg(model)
    scores, (sources, targets) = out @ out.T, NAMES.argsort().argsort()[DATA.edge_index]
    scores[sources, targets] = -torch.inf
    best = scores.fill_diagonal_(-torch.inf).topk(3).values + model.bias.detach()
    table = columns(predict(comm, settings, "top.parquet", top=3))
    assert table["node"] == np.sort(NAMES).repeat(3).tolist()
    np.testing.assert_allclose(table["confidence"], best.sigmoid().flatten(), atol=1e-5)
    chosen = torch.from_numpy(predict(comm, settings, "top.npy", top=3))
    torch.testing.assert_close(scores.gather(1, chosen) + model.bias, best, atol=1e-4, rtol=0)
    assert table["prediction"] == np.sort(NAMES)[chosen.flatten()].tolist()
    chosen = torch.from_numpy(predict(comm, settings, "top.npy", top=3, keep_existing=True))
    scores = (out @ out.T).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(scores.gather(1, chosen), scores.topk(3).values, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="pass --top K or --embeddings"):
        predict(comm, settings, "p.csv")


@pytest.mark.backends("cpu", "simulated")
def test_a_run_goes_on_as_if_it_had_never_stopped(comm, settings):
    settings = replace(settings, train_embedding=True, fanouts=[3, 3], epochs=5)
    whole, model = train(comm, settings, output=None)
    train(comm, settings, epochs=2)
    for _ in range(2):  # the second time, nothing is left to do
        resumed, its_model = train(comm, settings)
        assert (resumed.losses, resumed.test_accuracy) == (whole.losses, whole.test_accuracy)
        torch.testing.assert_close(its_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    for changes, message in (
        ({"hidden": 8}, "whose --hidden is 64, not 8"),
        ({"data": None}, "holds a run on"),
        ({"output": settings.data}, "no run"),
    ):
        with pytest.raises(ValueError, match=message):
            train(comm, settings, **changes)


@pytest.mark.backends("cpu")
def test_without_a_folder_the_best_rows_come_back_too(comm, tmp_path):
    from wholestore.apps.training.trainer import GnnTrainer

    settings = replace(plain(comm, tmp_path), train_embedding=True, fanouts=[3], output=None)
    longer = GnnTrainer(comm, replace(settings, epochs=12, learning_rate=0.3))
    best = longer.run().best_epoch
    assert best < 12
    shorter = GnnTrainer(comm, replace(settings, epochs=best, learning_rate=0.3))
    shorter.run()
    assert torch.equal(longer.task.x.weight[:], shorter.task.x.weight[:])


def test_the_same_command_resumes_after_a_kill(tmp_path, capsys):
    run, plot = tmp_path / "run", tmp_path / "run.svg"
    command = ["train", "--ranks=1", "--fanouts=2", "--epochs=12", f"--output={run}", "--json"]
    with subprocess.Popen([sys.executable, "-m", "wholestore", *command]) as process:
        while not (run / "latest/manifest.json").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert main([*command, f"--plot={plot}"]) == main(command[:-2] + command[-1:]) == 0
    resumed, whole = (json.loads(s) for s in capsys.readouterr().out.splitlines() if s[0] == "{")
    assert resumed["losses"] == pytest.approx(whole["losses"], rel=1e-4)
    assert "Validation accuracy" in plot.read_text()
    assert "The commonest class" in plot.read_text()
    assert main(["predict", str(run), str(tmp_path / "p.csv"), "--ranks=1"]) == 0
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 20_001
    for folder, name, message in ((tmp_path, "p.csv", "is no folder of"), (run, "p.x", "must end")):
        assert main(["predict", str(folder), str(tmp_path / name), "--ranks=1"]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.backends("cpu")
def test_links_train_until_validation_stops_rising(comm, tmp_path):
    changes = {"task": "link", "epochs": None, "fanouts": [3], "hidden": 8, "output": None}
    report, _ = train(comm, plain(comm, tmp_path), **changes)
    *earlier, _ = scores = report.validation_scores
    assert max(scores[-3:]) < max(scores[:-3]) + 1e-3  # an epoch has 34 to 50 steps
    assert len(earlier) == 3 or max(earlier[-3:]) >= max(earlier[:-3]) + 1e-3


def orders(habits):
    """If users have habits, their earlier orders tell an order's state. Its own row always does."""
    random = np.random.default_rng(0)
    users = random.integers(30, size=900)
    lost = users % 2 if habits else random.integers(2, size=900)
    rows = [["day", "user", "refund", "state"]]
    for day, (user, state) in enumerate(zip(users, lost, strict=True)):
        rows += [[day, f"u{user}", state, ["ok", "lost"][state]]] * (1 if habits else 2)
    return rows


SCHEMA = """
[tables.orders]
time = "day"
links = { user = "users" }
[target]
table = "orders"
column = "state"
"""


@pytest.fixture
def shops(tmp_path):
    def shop(name, habits, known):
        (tmp_path / name).mkdir()
        schema = {"s.toml": f"{SCHEMA}known = {['user', *known]}\ndelay = 0"}
        settings = files(None, tmp_path / name, "s.toml", orders=orders(habits), **schema)
        return replace(settings, fanouts=[4, 4], hidden=16, batch_size=128)

    return shop("a", False, []), shop("b", False, ["refund"]), shop("c", True, [])


@pytest.mark.backends("cpu", "simulated")
def test_a_timed_row_is_predicted_from_its_past_alone(comm, shops):
    by_chance, by_own_row, settings = shops
    assert train(comm, by_chance)[0].test["auc"] < 0.65
    assert train(comm, by_own_row)[0].test["auc"] > 0.95
    report, _ = train(comm, settings)
    assert report.test["auc"] > 0.95
    table = columns(predict(comm, settings, "p.parquet"))
    right = np.array(table["prediction"]) == np.array(orders(True))[1:, 3]
    assert (table["node"], right[-90:].mean()) == (list(range(900)), report.test_accuracy)


@pytest.mark.backends("cpu", "simulated")
@pytest.mark.parametrize("timed", [False, True])
def test_links_between_two_kinds_of_node(comm, tmp_path, timed):
    random = np.random.default_rng(0)
    users = random.integers(100, size=1500)
    items = random.integers(20, size=1500) * 4 + users % 4
    rows = [["user", "item", "at"], *zip(users + 1000, items, range(1500), strict=True)]
    options = ("--columns", "user", "item", *(("--time", "at") if timed else ()))
    settings = files(comm, tmp_path, "e", "--typed", *options, e=rows)
    changes = {"fanouts": [5], "epochs": 10, "hidden": 16, "batch_size": 128}
    assert train(comm, settings, task="link", **changes)[0].test["auc"] > 0.75
    table = columns(predict(comm, settings, "top.parquet", top=2))
    pairs = set(zip(table["node"], table["prediction"], strict=True))
    assert len(pairs) == 200
    assert not pairs & set(zip(users + 1000, items, strict=True))
    assert np.mean([user % 4 == item % 4 for user, item in pairs]) > 0.8


@pytest.mark.backends("cpu")
def test_typed_inference_is_exact(comm, tmp_path):
    schema = {"s.toml": SCHEMA.replace('time = "day"', 'features = ["day"]')}
    settings = files(comm, tmp_path, "s.toml", orders=orders(True)[:300], **schema)
    report, _ = train(comm, settings, hidden=16, epochs=2)
    data = ws.open(comm, settings.data)
    right = predict(comm, settings, "p.npy") == data["y"][:].numpy()
    for use, scores in (("val", report.validation), ("test", report.test)):
        assert right[data[f"{use}_idx"]].mean() == scores["accuracy"]
    assert predict(comm, settings, "e.npy", True).shape == (299, 16)


@pytest.mark.backends("cpu")
def test_a_folder_of_triples_keeps_its_split(comm, tmp_path):
    from wholestore.apps.training.trainer import GnnTrainer

    rows = [[f"e{i % 50}", "ab"[i % 3 == 0], f"e{i * i % 47}"] for i in range(300)]
    parts = {"train.csv": rows[:240], "valid.csv": rows[240:270], "test.csv": rows[270:]}
    settings = replace(files(comm, tmp_path, str(tmp_path), **parts), task="link", epochs=1)
    with pytest.raises(ValueError, match="--edge-type, among a, b"):
        train(comm, settings)
    trainer = GnnTrainer(comm, replace(settings, edge_type="b"))
    assert [loader.state_dict()["seed_count"] for loader in trainer.task.loaders] == [80, 10, 10]
    trainer.run()
    assert predict(comm, settings, "e.npy", True).shape == (50, 64)
