"""What `train` learns from, and the scores that it reports, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import wholestore as ws
from support.commands import arrays, columns, files, predict, train
from wholestore.apps.training import ranking
from wholestore.apps.training.activity import Activity
from wholestore.apps.training.scaling import measure_columns
from wholestore.apps.training.scores import Scores
from wholestore.graph.graph import topology_of

pytestmark = pytest.mark.backends("cpu", "simulated")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 3)).astype(np.float32)
EDGES = RANDOM.integers(300, size=(2, 600))


def auc(values, labels):
    return (np.sign(values[labels == 1, None] - values[labels == 0]).mean() + 1) / 2


def test_scores_are_summed_over_the_ranks(comm):
    random = np.random.default_rng(0)
    values, labels = random.integers(-9, 9, 200) / 4, random.integers(2, size=200)
    scores, own = Scores(comm), slice(comm.rank, None, comm.size)
    scores.add("accuracy", labels[own].sum(), len(labels[own]))
    scores.add_binary(*(torch.tensor(a[own], device=comm.device) for a in (values, labels)))
    assert scores.result() == pytest.approx({"accuracy": labels.mean(), "auc": auc(values, labels)})


def by_sorting(matrix, asked, known):
    reciprocals, recalls, precisions = [], [], []
    for source, row in enumerate(matrix):
        hidden = {target for its, target in known if its == source} | {source}
        if wanted := {target for its, target in asked if its == source} - hidden:
            order = [target for target in np.argsort(-row) if target not in hidden]
            places = [place for place, target in enumerate(order, 1) if target in wanted]
            reciprocals += [1 / (place - better) for better, place in enumerate(places)]
            top = [k / place for k, place in enumerate(places, 1) if place <= 10]
            recalls.append(len(top) / len(wanted))
            precisions.append(sum(top) / min(len(wanted), 10))
    found = {"mrr": reciprocals, "recall_at_10": recalls, "map_at_10": precisions}
    return {name: np.mean(values) for name, values in found.items()}


def ranked(comm, matrix, asked, known):
    own = [torch.from_numpy(links[comm.rank :: comm.size]) for links in (asked, known)]
    judge, scores = ranking.Ranking(comm, own[0], own[1:], len(matrix), True), Scores(comm)
    part = torch.from_numpy(matrix)[judge.sources][:, judge.candidates].to(comm.device)
    judge.judge(lambda some: part[some].clone(), scores)
    return scores.result(), judge


def test_links_are_ranked_against_all_candidates_but_their_sources_other_links(comm):
    random = np.random.default_rng(0)
    matrix, asked, known = random.normal(size=(40, 40)), *random.integers(40, size=(2, 300, 2))
    asked[:30, 0] = 7  # more than ten links
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_SCORES_AT_ONCE", 200)
        found, judge = ranked(comm, matrix, asked, known)
        assert found == pytest.approx(by_sorting(matrix, asked, known))
        assert "against all 40 candidates" in judge.description
        assert ranked(comm, 0 * matrix, asked, known)[0]["recall_at_10"] < 0.05  # ties win nothing

        patch.setattr(ranking, "MOST_CANDIDATES", 10)
        patch.setattr(ranking, "MOST_LINKS", 20)
        found, judge = ranked(comm, matrix, asked, known)
    assert judge.description.count("a fixed sample") == 2
    asked = asked[np.isin(asked[:, 0], judge.sources)]
    matrix[:, ~np.isin(np.arange(40), judge.candidates)] = -np.inf
    assert found == pytest.approx(by_sorting(matrix, asked, known))


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_activity_counts_the_edges_up_to_a_seeds_time(comm, memory_type):
    random, kind, windows = np.random.default_rng(0), ("user", "buys", "item"), [50, 7, 1]
    ends, times = random.integers(9, size=(2, 200)), random.integers(-20, 40, 200)
    options = {"num_nodes": {"user": 9, "item": 10}, "memory_type": memory_type}
    graph = ws.HeteroGraph.from_edges(comm, {kind: ends}, edge_time={kind: times}, **options)
    activity = Activity(topology_of(graph), [kind], windows)
    items, now = np.arange(31) % 10, random.integers(-25, 45, 31)
    sampler = ws.NeighborSampler(graph, [2], temporal="last")
    for batch in ws.NodeLoader(sampler, ("item", items), seed_time=now, global_batch_size=30):
        ages = [now[i] - times[ends[1] == items[i]] for i in batch.input_id.tolist()]
        counts = [[((its >= 0) & (its < window)).sum() for window in windows] for its in ages]
        found = (2 * activity.of(batch)["item"].cpu()).expm1()
        np.testing.assert_allclose(found, np.reshape(counts, (-1, 3)), atol=1e-4)


def test_columns_are_measured_on_the_given_nodes_alone(comm):
    x = np.stack([1e6 + 5 * X[:, 0], 900 * (X[:, 1] > 1), 0 * X[:, 0], 7 + 0 * X[:, 0]], 1)
    x[200:] = 1e9
    centres, scales = measure_columns(comm, ws.from_tensor(comm, x), np.arange(200))
    assert centres == pytest.approx([x[:200, 0].mean(), 0, 0, 0])
    assert scales == pytest.approx([x[:200, 0].std(), 900, 1, 7])
    assert measure_columns(comm, ws.from_tensor(comm, X), np.arange(200)) == []


def test_a_bag_of_words_is_scaled_as_a_whole(comm):
    words = np.tile(np.eye(5, dtype=np.float32), (4, 9)) * np.resize([1, 2, 2, 2, 4], 45)
    words = np.hstack([words, np.zeros((20, 1))])  # one that no training node has
    x = ws.from_tensor(comm, np.hstack([30 * words, 1e6 * words[:, :1]]))
    centres, scales = measure_columns(comm, x, np.arange(20))
    assert (centres, scales) == ([0] * 47, pytest.approx([60 * 9**0.5] * 46 + [1e6]))
    assert measure_columns(comm, ws.from_tensor(comm, words / 20), np.arange(20)) == []


def test_columns_of_any_scale_train_and_predict_alike(comm, tmp_path):
    found, y = [], (X[:, 0] > 0) * 1
    for name, x in ("a", X * [1e-4, 1e5, 1] + [0, 0, 2020]), ("b", X * 10):
        settings = arrays(comm, tmp_path / f"{name}.npz", x=x, y=y, edge_index=EDGES)
        report, _ = train(comm, settings := replace(settings, output=tmp_path / name), epochs=8)
        assert (predict(comm, settings, "p.npy") == y)[240:].mean() == report.test_accuracy > 0.85
        found.append(report.losses)
    assert found[0] == pytest.approx(found[1], rel=0.01)


def test_two_classes_are_judged_by_auc_beside_the_commonest(comm, tmp_path):
    y = (X[:, 0] > 1) * 1
    report, _ = train(comm, arrays(comm, tmp_path / "d.npz", x=X, y=y, edge_index=EDGES))
    assert (report.chosen_by, report.validation["auc"]) == ("auc", max(report.validation_scores))
    assert report.baseline_test == pytest.approx({"auc": 0.5, "accuracy": 1 - y[240:].mean()})
    assert "the commonest class gets 0.500 (validation 0.500)" in report.lines()[1]


def test_numbers_are_predicted_in_their_own_unit(comm, tmp_path):
    y = 5e4 + 3e3 * X[:, 0]
    settings = arrays(comm, tmp_path / "d.npz", x=X, y=y, edge_index=EDGES)
    with pytest.raises(ValueError, match="need --y-kind numbers"):
        train(comm, settings)
    report, _ = train(comm, settings, y_kind="numbers", epochs=10)
    errors = np.abs(columns(predict(comm, settings, "p.parquet"))["prediction"] - y)
    assert report.test == pytest.approx({"mae": errors[240:].mean()}, rel=1e-4)
    assert report.validation["mae"] == min(report.validation_scores)
    by_median = np.abs(y[240:] - np.sort(y[:180])[89]).mean()
    assert report.baseline_test["mae"] == pytest.approx(by_median, rel=1e-4)
    assert report.test["mae"] < by_median / 3


def test_several_labels_are_predicted_at_once(comm, tmp_path):
    y = (X > [-1, 0, 1]) * 1
    settings = arrays(comm, tmp_path / "d.npz", x=X, y=y, edge_index=EDGES)
    report, _ = train(comm, settings, epochs=10)
    chances, truth = predict(comm, settings, "p.npy"), y[240:].flatten()
    for scores, guessed in (
        (report.test, chances[240:].flatten()),
        (report.baseline_test, np.tile((y[:180].sum(0) + 0.5) / 181, 60)),
    ):
        f1 = 2 * truth[guessed > 0.5].sum() / (truth.sum() + (guessed > 0.5).sum())
        assert scores == pytest.approx({"auc": auc(guessed, truth), "f1": f1}, abs=1e-3)
    assert report.test["auc"] > 0.95 > report.baseline_test["auc"]
    table = columns(predict(comm, settings, "p.parquet"))
    assert (table["node"][:4], table["label"][:4]) == ([0, 0, 0, 1], [0, 1, 2, 0])
    assert table["confidence"] == chances.flatten().tolist()


WEIGHTS = RANDOM.integers(4, size=600)


@pytest.fixture
def weighted(tmp_path):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", np.arange(300) % 3)
    edges = [["src", "dst", "w"], *zip(*EDGES, WEIGHTS, strict=True)]
    options = "--weight=w", "--features", tmp_path / "x.npy", "--labels", tmp_path / "y.npy"
    return files(None, tmp_path, "e", *options, e=edges)


@pytest.mark.parametrize("kind", ["sage", "gcn"])
def test_an_edge_of_weight_n_counts_as_n_edges(comm, weighted, kind):
    data = ws.open(comm, weighted.data)
    splits = {name: data[name].numpy() for name in ("train_idx", "val_idx", "test_idx")}
    same = {"x": X, "y": np.arange(300) % 3, "edge_index": EDGES.repeat(WEIGHTS, 1), **splits}
    repeated = arrays(comm, weighted.data.parent / "d.npz", **same)
    both = weighted, replace(repeated, output=weighted.data.parent / "other")
    losses = [train(comm, its, model=kind, dropout=0.0, epochs=2)[0].losses for its in both]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    np.testing.assert_allclose(*(predict(comm, its, "e.npy", True) for its in both), atol=1e-3)


def test_the_split_of_links_keeps_the_weights(comm, weighted):
    from wholestore.apps.training.trainer import GnnTrainer

    network = GnnTrainer(comm, replace(weighted, task="link", output=None)).task.network
    batch = network.sampler.sample(torch.arange(300))
    _, weights = network.degrees_and_weights(batch, block := batch.blocks()[0])
    edges = zip(*batch.n_id[block.edge_index].tolist(), weights.tolist(), strict=True)
    assert len(weights) > 450
    assert set(edges) <= set(zip(*EDGES, WEIGHTS, strict=True))


@pytest.mark.backends("cpu")
def test_recent_popularity_knows_only_the_past(comm, tmp_path):
    """Each period has a hit of its own, which is bought from a little before its start."""
    hit = [0 if time < 80 else 1 if time < 89 else 2 for time in range(100)]
    hit[85:89] = [3] * 4  # nobody has bought it before validation
    rows = [["user", "item", "at"], *([f"u{t}", f"i{hit[t]}", t] for t in range(100))]
    settings = files(
        comm, tmp_path, "e", "--typed", "--columns", "user", "item", "--time=at", e=rows
    )
    report, _ = train(comm, settings, task="link", fanouts=[], epochs=1, hidden=4)
    # Before validation's five steps, only item 1 was bought. Before the test's ten: 3, 1 and 2.
    assert report.baseline_validation["mrr"] == pytest.approx(1 / 3)
    assert report.baseline_test["mrr"] == pytest.approx(1 / 3)
    assert report.baseline == "recent popularity"
    assert report.ranked.startswith("all 10 new links against all 4 candidates")


@pytest.mark.backends("cpu")
def test_links_that_only_repeat_are_judged_by_auc(comm, tmp_path):
    rows = [["user", "item", "at"], *([f"u{t % 5}", f"i{t % 5}", t] for t in range(100))]
    settings = files(comm, tmp_path, "e", "--typed", "--time=at", e=rows)
    report, _ = train(comm, settings, task="link", fanouts=[], epochs=1, hidden=4)
    assert (report.chosen_by, sorted(report.test)) == ("auc", ["accuracy", "auc"])
