"""Release 0.1 wrote these runs and folders, so they must never be made again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestore as ws
from support.commands import files, predict, train
from wholestore.apps.cli.main import make_parser
from wholestore.apps.cli.train import settings_of
from wholestore.apps.training.settings import Settings

pytestmark = pytest.mark.backends("cpu")

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNFINISHED = FIXTURES / "unfinished-runs-0.1"
DAY = 86_400


def copied(comm, folder, tmp_path):
    if comm.rank == 0:
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    comm.barrier()
    return tmp_path


def unfinished(comm, name, tmp_path, *more):
    """A run of two epochs, and what that release reported when it went on to four."""
    folder = copied(comm, UNFINISHED / name, tmp_path)
    then = json.loads((folder / "went-on.json").read_text())
    command = ["train", folder / "data", "--output", folder / "run", "--epochs=4"]
    return settings_of(
        make_parser().parse_args([*map(str, command), *then["options"], *more])
    ), then


def rewritten(comm, folder, into, change):
    objects = ws.open(comm, folder)
    ws.save(into, objects | change(objects), comm=comm)
    return into


@pytest.mark.backends("cpu", "simulated")
@pytest.mark.parametrize("name", ["plain", "tables", "links"])
def test_runs_predict_what_they_did(comm, tmp_path, name):
    folder = copied(comm, FIXTURES / "runs-0.1" / name, tmp_path)
    settings = Settings(None, "sage", "auto", "cpu", [], 1, 1, 0, output=folder / "run")
    out = predict(
        comm, settings, "now.csv", top=2 * (name == "links") or None, data=folder / "data"
    )
    now, then = (
        np.array(list(csv.reader(path.read_text().splitlines())))
        for path in (out, folder / "predicted.csv")
    )
    assert now[:, :2].tolist() == then[:, :2].tolist()
    np.testing.assert_allclose(now[1:, 2].astype(float), then[1:, 2].astype(float), atol=1e-5)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["embedding", "timed-tables"])
def test_runs_on_labels_end_as_that_release_ended_them(comm, tmp_path, name):
    settings, then = unfinished(comm, name, tmp_path, *["--all-known"] * (name == "timed-tables"))
    train(comm, settings, epochs=3)  # so that the last epoch starts from today's checkpoint
    report, _ = train(comm, settings)
    for key, value in report.as_json().items():
        assert key not in then or value == pytest.approx(then[key], abs=1e-5), key
    assert len(predict(comm, settings, "p.npy")) == {"embedding": 90, "timed-tables": 160}[name]


@pytest.mark.parametrize("name", ["plain-links", "timed-links"])
def test_runs_on_links_keep_their_loss_and_are_scored_as_today(comm, tmp_path, name):
    """Today's batches hide edges and follow times in other ways, so the losses are only close."""
    settings, then = unfinished(comm, name, tmp_path)
    finished, _ = train(comm, settings, epochs=2)
    assert (finished.losses, finished.chosen_by) == (then["losses"][:2], "auc")
    assert finished.validation.keys() == finished.baseline_validation.keys()
    report, _ = train(comm, settings)
    assert report.losses == pytest.approx(then["losses"], abs=0.03)
    assert report.validation["auc"] >= finished.validation["auc"]
    assert predict(comm, settings, "p.npy", top=2, data=settings.data).shape[1] == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda comm, old: {"train_idx": old["train_idx"][1:]}, "45 examples for training"),
        (
            lambda comm, old: {"y": ws.from_tensor(comm, torch.arange(90) % 3)},
            "its classes: 3, not 2",
        ),
        (lambda comm, old: {"y": ws.from_tensor(comm, 1 - old["y"][:])}, "accuracy of 81.5%"),
        (
            lambda comm, old: {
                "graph": ws.Graph.from_edges(comm, [0], [90]),
                "y": ws.from_tensor(comm, torch.arange(91) % 2),
            },
            "its sizes",
        ),
    ],
)
def test_a_run_refuses_other_data_as_far_as_it_can_tell(comm, tmp_path, change, cause):
    settings, _ = unfinished(comm, "embedding", tmp_path)
    other = rewritten(comm, settings.data, tmp_path / "other", lambda old: change(comm, old))
    with pytest.raises(ValueError, match=cause):
        train(comm, settings, data=other)
    assert len(train(comm, settings, epochs=3)[0].losses) == 3
    with pytest.raises(ValueError, match="this differs in"):  # since it has a fingerprint now
        train(comm, settings, data=other)


def test_a_run_refuses_other_settings_and_a_copy_of_data_that_is_still_there(comm, tmp_path):
    settings, _ = unfinished(comm, "embedding", tmp_path)
    with pytest.raises(ValueError, match="whose --hidden is 4, not 5"):
        train(comm, settings, hidden=5)
    for path in (settings.output / "best", settings.output / "latest"):
        there = {"data": str(UNFINISHED / "embedding/data")}
        rewritten(comm, path, path, lambda old: {"run": old["run"] | there})  # noqa: B023
    with pytest.raises(ValueError, match="embedding/data; choose another --output"):
        train(comm, settings)


def test_the_graph_of_a_typed_folder_has_its_ids(comm, tmp_path):
    folder = UNFINISHED / "timed-tables/data"
    graph = ws.open(comm, folder, names="graph")["graph"]
    assert graph.find_nodes([1159, 1000], "orders").tolist() == [159, 0]
    assert graph.original_ids([1, 0], "reasons").tolist() == ["fine", "broken"]
    ws.load(folder, {"graph": graph}, comm=comm)  # as from a user's checkpoint of that release
    assert graph.find_nodes(["u3"], "users").tolist() == [3]

    own = ws.HeteroGraph.from_edges(comm, {("a", "to", "a"): ([0], [1])})
    ws.save(tmp_path, {"graph": own, "x": {}, "ids": {"a": ws.from_tensor(comm, [5, 3])}})
    with pytest.raises(ValueError, match="keeps no ids"):
        ws.open(comm, tmp_path)["graph"].find_nodes([3], "a")


def migrated(comm, tmp_path, *options, source=UNFINISHED / "timed-tables/data"):
    return files(comm, tmp_path, source, *options, into="new")


def test_a_timed_folder_trains_only_without_what_gives_its_outcome_away(comm, tmp_path):
    """An order's label is a coin flip. Its link `reason` and its column `refund` follow from it."""
    old, _ = unfinished(comm, "timed-tables", tmp_path)
    for output in (None, old.output):
        with pytest.raises(ValueError, match=r"wholestore convert \S+ NEW"):
            train(comm, old, output=output)
    for wrong in ((), ("--known", "price")):
        with pytest.raises(ValueError, match="pass --known user reason"):
            migrated(comm, tmp_path, *wrong)
    scores = {}
    for known in ("user", "reason"):
        new = migrated(comm, tmp_path, "--known", known, "--delay", "3 days")
        report, _ = train(comm, old, data=new.data, output=None, hidden=16, epochs=6)
        scores[known] = report.test["auc"]
    assert scores["user"] < 0.7 < 0.95 < scores["reason"]


def test_a_migrated_folder_shows_outcomes_only_after_their_delay(comm, tmp_path):
    old = ws.open(comm, UNFINISHED / "timed-tables/data")
    times, x = old["graph"].node_time["orders"][:], old["x"]["orders"][:]
    new = ws.open(comm, migrated(comm, tmp_path, "--known", "user").data)
    assert [kind[1] for kind in new["graph"].edge_types] == ["user", "rev_user"]
    assert new["x"].keys() == old["x"].keys()
    assert new["x"]["orders"][:].equal(x[:, :1])  # the price
    assert all(new[name].equal(old[name]) for name in ("train_idx", "val_idx", "test_idx"))

    new = ws.open(comm, migrated(comm, tmp_path, "--known", "user", "--delay", "5 days").data)
    graph = new["graph"]
    assert graph.node_time["orders_outcomes"][:].equal(times + 5 * DAY)
    assert new["x"]["orders_outcomes"][:].equal(x)
    of_rows, of_outcomes = (
        sorted(torch.stack(graph.local_edges((kind, "user", "users"))[:2], 1).tolist())
        for kind in ("orders", "orders_outcomes")
    )
    assert of_rows == of_outcomes
    for earlier, later in (("train_idx", "val_idx"), ("val_idx", "test_idx")):
        assert times[new[earlier]].max() + 5 * DAY == times[new[later]].min()
    assert graph.find_nodes([1007], "orders").tolist() == [7]


def test_only_a_timed_folder_is_migrated_and_never_in_place(comm, tmp_path):
    with pytest.raises(ValueError, match='delay must be like "30 days"'):
        migrated(comm, tmp_path, "--known", "user", "--delay", "30")
    with pytest.raises(ValueError, match="no timed target"):
        migrated(comm, tmp_path, source=UNFINISHED / "timed-links/data")
    with pytest.raises(ValueError, match="choose another output"):
        migrated(comm, tmp_path, source=migrated(comm, tmp_path, "--known", "user").data)
    with pytest.raises(ValueError, match="takes no --known"):
        files(comm, tmp_path, "e", "--known", e=[[0, 1]])


def with_times(comm, tmp_path, **times):
    """The timed folder with other times, as that release would have stored them."""

    def change(old):
        graph = old["graph"]
        edges = {kind: graph.local_edges(kind)[:2] for kind in graph.edge_types}
        options = {"num_nodes": graph.num_nodes, "node_time": times}
        return {"graph": ws.HeteroGraph.from_local_edges(comm, edges, **options)}

    return rewritten(comm, UNFINISHED / "timed-tables/data", tmp_path / "old", change)


def test_times_that_could_show_the_future_are_moved_or_refused(comm, tmp_path):
    days, known = 20_000 + torch.arange(160), ("--known", "user")
    old = with_times(comm, tmp_path, orders=days * DAY + 3600, users=days[:8] * DAY)
    times = ws.open(comm, migrated(comm, tmp_path, *known, source=old).data)["graph"].node_time
    assert times["users"][:].equal(days[:8] * DAY + DAY - 1)
    assert times["orders"][:].equal(days * DAY + 3600)
    old = with_times(comm, tmp_path, orders=days * DAY, users=days[:8])
    with pytest.raises(ValueError, match="different units"):
        migrated(comm, tmp_path, *known, source=old)
    old = with_times(comm, tmp_path, orders=20240101 + days % 28)
    with pytest.raises(ValueError, match="look like dates"):
        migrated(comm, tmp_path, *known, "--delay=30", source=old)
