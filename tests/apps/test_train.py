import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from support.process import python, torchrun
from support.ranks import Place
from support.values import shared_file
from wholestore.apps.cli.main import main
from wholestore.apps.training.dataset import planted_communities
from wholestore.apps.training.settings import Settings

# Plain PyG on the whole graph, as a mean of three seeds.
PLAIN_PYG = {
    ("cora", "sage"): 0.791,
    ("cora", "gcn"): 0.806,
    ("pubmed", "sage"): 0.762,
    ("pubmed", "gcn"): 0.781,
}


def train(comm, data, model, place, seed, epochs, learns=False):
    from wholestore.apps.training.trainer import GnnTrainer

    return GnnTrainer(
        comm, Settings(data, model, *place, [25, 10], 1024, epochs, seed, learns)
    ).run()


@pytest.fixture
def arrays():
    data = planted_communities(0, nodes=8000)
    few = {name: getattr(data, name)[:101] for name in ("train_idx", "val_idx", "test_idx")}
    return {**vars(data), **few}


@pytest.mark.parametrize(("name", "model"), PLAIN_PYG)
def test_accuracy_is_within_two_points_of_plain_pyg(pool, name, model):
    options = {"data": shared_file(f"{name}.npz"), "model": model, "place": Place("auto", "cpu")}
    runs = [pool.run(train, "cpu", 2, seed=seed, epochs=40, **options)[0] for seed in range(3)]
    assert statistics.mean(run.test_accuracy for run in runs) > PLAIN_PYG[name, model] - 0.02


def test_every_memory_type_trains_alike(comm, place, arrays, tmp_path):
    path = tmp_path / f"{comm.rank}.npz"
    np.savez(path, **arrays)
    reports = [train(comm, path, "gcn", where, 0, 3) for where in (place, ("chunked", "cpu"))]
    assert (reports[0].memory_type, reports[0].memory_location) == place
    # A GPU adds a node's messages in no fixed order.
    tolerance = 0.03 if comm.device.type == "cuda" else 0
    assert reports[0].test_accuracy == pytest.approx(reports[1].test_accuracy, abs=tolerance)


def test_the_command_starts_its_own_ranks():
    done = python(
        "-m",
        "wholestore",
        "train",
        "--ranks=2",
        "--epochs=6",
        "--batch-size=128",
        "--fanouts=10,5",
        "--json",
    )
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["ranks"] == 2
    assert report["test_accuracy"] > 0.8
    assert 0 < report["sample_seconds"] + report["gather_seconds"] < report["epoch_seconds"]
    said = [line.partition(":")[0] for line in done.stderr.splitlines() if "epoch" in line]
    assert said == [f"epoch {epoch}" for epoch in range(1, 7)]


def test_the_command_runs_under_torchrun_with_an_empty_last_batch(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    options = ("--epochs=2", "--batch-size=25", "--memory-type=distributed", "--json")
    done = torchrun(2, "-m", "wholestore", "train", tmp_path / "data.npz", *options)
    assert done.stdout.count('"test_accuracy"') == 1, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["memory_type"] == "distributed"


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("y", None, "has no array named y"),
        ("x", lambda x: x[:, 0], "x must have the shape (nodes, features)"),
        (
            "x",
            lambda x: np.where(np.arange(8000)[:, None] == 5, np.nan, x),
            "x is not finite in row 5",
        ),
        ("x", lambda x: x.astype(object), "the array x: it holds Python objects"),
        ("edge_index", lambda edges: edges.T, "edge_index must have the shape (2, edges)"),
        ("edge_index", lambda edges: edges + 1, "edge_index holds id 8000"),
        ("edge_index", lambda edges: edges / 2, "edge_index must hold integer node ids"),
        ("y", lambda y: y[1:], "y must have a label, or a row of them, for each of 8000 nodes"),
        ("y", lambda y: y - 1, "y is -1 for node"),
        ("test_idx", lambda ids: np.append(ids, 8000), "test_idx holds id 8000"),
        ("val_idx", lambda ids: ids[:0], "val_idx must list at least one node"),
    ],
)
def test_bad_data_gets_one_line(arrays, tmp_path, capsys, name, change, text):
    array = arrays.pop(name)
    np.savez(tmp_path / "data.npz", **arrays, **({name: change(array)} if change else {}))
    assert main(["train", str(tmp_path / "data.npz"), "--ranks=1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line
    assert "data.npz" in line


def test_unreadable_files_get_one_line_from_any_number_of_ranks(capfd):
    assert (
        main(["train", "missing.npz", "--ranks=2"]) == main(["train", __file__, "--ranks=1"]) == 1
    )
    missing, not_npz = capfd.readouterr().err.splitlines()
    assert "missing.npz: No such file" in missing
    assert f"{Path(__file__).name}: it is not a .npy, .npz" in not_npz


def test_doctor_tries_every_memory_type(capsys):
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for memory_type in ("continuous", "chunked", "distributed"):
        assert f"{memory_type} on cpu works" in lines
        verdicts = (f"{memory_type} on cuda works", f"{memory_type} on cuda no: ")
        assert any(line.startswith(verdicts) for line in lines)
    assert any(line.startswith("the host has") for line in lines)


def test_embeddings_are_learned_for_a_graph_without_features(pool, tmp_path):
    arrays = vars(planted_communities(0, nodes=8000))
    del arrays["x"]
    np.savez(tmp_path / "data.npz", **arrays)
    options = {"model": "sage", "place": Place("distributed", "cpu"), "seed": 0, "epochs": 25}
    report, _ = pool.run(train, "cpu", 2, data=tmp_path / "data.npz", learns=True, **options)
    assert report.test_accuracy > 0.8  # of eight classes


def test_the_recommender_learns_and_resumes_on_fewer_ranks(tmp_path):
    example = Path(__file__).parents[2] / "examples/recommender.py"
    first, second = torchrun(2, example, tmp_path), python(example, tmp_path)
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert float(first.stdout.split()[4]) > 5
    assert second.stdout.startswith("step 201:")
    assert float(second.stdout.split()[4]) < 0.05


@pytest.mark.parametrize(
    ("backend", "memory_type", "learns"),
    [("cpu", "distributed", False), ("mixed", "auto", False), ("emulated", "distributed", True)],
)
def test_a_cache_changes_no_result(pool, arrays, tmp_path, backend, memory_type, learns):
    def cached(comm, ratio):
        from wholestore.apps.training.trainer import GnnTrainer

        place, data = (memory_type, "cpu"), tmp_path / "data.npz"
        trainer = GnnTrainer(
            comm, Settings(data, "sage", *place, [4], 64, 1, 0, learns, cache_ratio=ratio)
        )
        report = trainer.run()
        assert trainer.task.x.weight.frozen != learns
        return report.cache_hit_rate, trainer.model.layers[0].lin_l.weight.detach().cpu()

    hubs = arrays["edge_index"][0] % 400 * 20  # all neighbours are among 5% of the nodes
    np.savez(tmp_path / "data.npz", **{**arrays, "edge_index": [hubs, arrays["edge_index"][1]]})
    (no_rate, plain), (rate, weights) = (pool.run(cached, backend, 2, ratio=r)[0] for r in (0, 0.2))
    assert no_rate is None
    assert rate > 0.6  # even in so few steps, since it was warmed
    np.testing.assert_allclose(weights, plain, rtol=0, atol=1e-6)
