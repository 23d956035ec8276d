"""A run knows its data: on any other, going on and predicting are right or refused."""

from dataclasses import replace

import numpy as np
import pytest

import wholestore as ws
from support.commands import arrays, columns, files, predict, train
from wholestore.apps.training import fingerprint

pytestmark = pytest.mark.backends("cpu")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(61, 3)).astype(np.float32) * [1, 100, 1]
Y = (X[:60, 0] > 0) * 1
EDGES = RANDOM.integers(60, size=(2, 200))


def test_a_fingerprint_follows_the_contents_and_not_the_layout(pool, tmp_path):
    def digests(comm, memory_type, x=X, edges=EDGES):
        graph = ws.Graph.from_edges(comm, *edges, memory_type=memory_type)
        objects = {"graph": graph, "x": ws.from_tensor(comm, x, memory_type=memory_type), "y": Y}
        return fingerprint.of_objects(comm, objects) | fingerprint.of_file(comm, tmp_path / "file")

    (tmp_path / "file").write_bytes(bytes(2**20) + b"ab" * 2**19)
    (alone,) = pool.run(digests, "cpu", 1, memory_type="chunked")
    assert pool.run(digests, "cpu", 2, memory_type="distributed") == [alone] * 2
    (tmp_path / "file").write_bytes(b"ab" * 2**19 + bytes(2**20))
    changed = {"x": X[[1, 0, *range(2, 61)]], "edges": EDGES[::-1].copy()}
    (other,) = pool.run(digests, "cpu", 1, memory_type="chunked", **changed)
    assert [name for name in alone if alone[name] == other[name]] == ["y"]


def named(comm, folder, prefix, *options, into="data", more=()):
    edges = [["src", "dst"], *([f"{prefix}{end}" for end in edge] for edge in EDGES.T), *more]
    settings = files(comm, folder, "e", "--relabel", *options, into=into, e=edges)
    return replace(settings, task="link", train_embedding=True, hidden=8, epochs=1)


def test_a_run_goes_on_only_with_its_own_data_wherever_that_lies(comm, tmp_path):
    first, _ = train(comm, named(comm, tmp_path, "monday"))
    moved, _ = train(comm, named(comm, tmp_path, "monday", into="moved"), epochs=2)
    assert moved.losses[:1] == first.losses
    with pytest.raises(ValueError, match="as it was then, and this differs in graph, ids"):
        train(comm, settings := named(comm, tmp_path, "tuesday"))
    with pytest.raises(ValueError, match="none of the run's ids"):
        predict(comm, settings, "p.csv", top=1, data=settings.data)


def test_a_changed_file_is_refused(comm, tmp_path):
    train(comm, arrays(comm, tmp_path / "d.npz", x=X[:60], y=Y, edge_index=EDGES), epochs=1)
    with pytest.raises(ValueError, match="differs in file"):
        train(comm, arrays(comm, tmp_path / "d.npz", x=X[:60], y=1 - Y, edge_index=EDGES))


@pytest.mark.backends("cpu", "simulated")
def test_learned_rows_are_found_by_their_ids(comm, tmp_path):
    def embeddings(data):
        table = columns(predict(comm, settings, "e.parquet", True, data=data))
        return dict(zip(table["node"], table["embedding"], strict=True))

    train(comm, settings := named(comm, tmp_path, "n"))
    # The new nodes come first, so every number changes. No old node has them for a neighbour.
    later = named(comm, tmp_path, "n", "--like", settings.output, into="later", more=[["a", "b"]])
    old, new = embeddings(None), embeddings(later.data)
    assert list(new) == ["a", "b", *old]
    np.testing.assert_allclose([new[name] for name in old], list(old.values()), atol=1e-6)


def test_new_nodes_without_labels_are_scored_with_the_runs_scales(comm, tmp_path):
    train(comm, settings := arrays(comm, tmp_path / "d.npz", x=X[:60], y=Y, edge_index=EDGES))
    edges, x = np.hstack([EDGES, [[0], [60]]]), np.vstack([X[:60], [[1, 1e7, 1]]])
    later = arrays(comm, tmp_path / "later.npz", x=x, edge_index=edges)
    old, new = (predict(comm, settings, "e.npy", True, data=its) for its in (None, later.data))
    assert len(new) == 61
    np.testing.assert_allclose(new[:60], old, atol=1e-6)
    narrow = arrays(comm, tmp_path / "narrow.npz", x=x[:, :2], edge_index=edges)
    with pytest.raises(ValueError, match="in the number of features: 2, not 3"):
        predict(comm, settings, "p.csv", data=narrow.data)


def test_new_data_needs_features_only_if_the_run_reads_them(comm, tmp_path):
    nodes = [["id", "a", "label"], *zip(range(60), X[:, 0], Y, strict=False)]
    options = "e", "--features", "n", "--labels", "n"
    settings = files(comm, tmp_path, *options, e=EDGES.T.tolist(), n=nodes)
    settings = replace(settings, hidden=8, epochs=1)
    train(comm, settings)
    with pytest.raises(ValueError, match="give them with --features"):
        files(comm, tmp_path, tmp_path / "e", "--like", settings.output, into="later")
    train(comm, settings := replace(settings, train_embedding=True, output=tmp_path / "learned"))
    later = files(comm, tmp_path, tmp_path / "e", "--like", settings.output, into="later")
    old, new = (predict(comm, settings, "e.npy", True, data=its) for its in (None, later.data))
    np.testing.assert_allclose(new, old, atol=1e-6)


USERS = """
[tables.users]
key = "user"
links = { shop = "shops" }
[target]
table = "users"
column = "label"
"""


def test_tables_are_scored_as_the_run_encoded_them_or_not_at_all(comm, tmp_path):
    def export(gold, *options, count=200, labelled=True, into="data"):
        """The commoner plan has the first flag."""
        plans = [("gold", "stays") if i < gold else ("basic", "leaves") for i in range(count)]
        rows = [[f"u{i:03}", f"s{i % (count // 40)}", *its] for i, its in enumerate(plans)]
        rows = [row[: 3 + labelled] for row in [["user", "shop", "plan", "label"], *rows]]
        contents = {"s.toml": USERS, "users": rows}
        return files(comm, tmp_path, "s.toml", *options, into=into, **contents), plans

    settings, _ = export(70)
    assert train(comm, settings, hidden=16, batch_size=8)[0].test_accuracy == 1
    export(130)
    with pytest.raises(ValueError, match="convert --like"):
        predict(comm, settings, "p.csv")
    later, plans = export(150, "--like", settings.output, count=240, labelled=False, into="later")
    table = columns(predict(comm, settings, "p.parquet", data=later.data))
    assert table["prediction"] == [label for _, label in plans]
