import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestore as ws
from support.graphs import edges_of, sorted_edges
from wholestore.apps.cli.main import main
from wholestore.apps.training.dataset import planted_communities


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def opened(path):
    with ws.init(device="cpu") as comm:
        objects = ws.open(comm, path)
        objects["graph"] = edges_of(objects["graph"])
        objects.pop("recipe", None)
        return {
            k: v[:].tolist() if isinstance(v, ws.WholeTensor | torch.Tensor) else v
            for k, v in objects.items()
        }


def test_a_converted_folder_trains(tmp_path, capsys, forked_ranks):
    data = planted_communities(0, nodes=8000)
    np.savetxt(tmp_path / "edges.csv", data.edge_index.T * 3, "%d", ",")
    np.save(tmp_path / "x.npy", data.x.repeat(3, 0).astype(np.float16))
    np.savetxt(tmp_path / "y.txt", np.c_[np.arange(8000) * 3, data.y][::-2], "%d")
    files = ("--features", tmp_path / "x.npy", "--labels", tmp_path / "y.txt")
    assert convert(tmp_path / "edges.csv", tmp_path / "out", *files, "--relabel", "--ranks=2") == 0
    assert (
        "24,000 nodes, 128,000 edges, x [24000, 64], y [24000], train_idx [3200]"
        in capsys.readouterr().out
    )
    for options, least in (
        (["--sampler=shadow", "--fanouts=8,3", "--epochs=3", "--batch-size=128"], 0.7),
        (["--task=link", "--fanouts=8", "--epochs=1", "--train-embedding"], 0.6),
    ):
        assert main(["train", str(tmp_path / "out"), "--ranks=1", "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["test_accuracy"] > least


def test_a_folder_of_the_first_release_opens_and_trains(capsys):
    """It is a ring of the even nodes and one of the odd, and the class is the first feature."""
    folder = Path(__file__).parents[1] / "fixtures/converted-v1"
    found = opened(folder)
    assert found["graph"] == sorted_edges(range(40), [*range(2, 40), 0, 1], undirected=True)
    assert found["x"] == [[node % 2 * 2 - 1, node / 8] for node in range(40)]
    assert (found["y"], found["classes"]) == ([0, 1] * 20, ["cat", "dog"])
    assert main(["train", str(folder), "--ranks=1", "--json", "--batch-size=4", "--epochs=5"]) == 0
    losses = json.loads(capsys.readouterr().out.splitlines()[-1])["losses"]
    assert losses[-1] < losses[0] / 2


def test_columns_of_labels_are_told_by_their_names(tmp_path, capsys):
    (tmp_path / "e").write_text("0,1\n1,2\n")
    files = (tmp_path / "e", tmp_path / "out", "--labels", tmp_path / "y")
    (tmp_path / "y").write_text("id,label,year\n0,1,2020\n1,0,2021\n2,1,2022\n")
    assert convert(*files) == 0
    assert opened(tmp_path / "out")["y"] == [1, 0, 1]
    (tmp_path / "y").write_text("label,id\n1,0\n2,1\n0,2\n")
    assert convert(*files) == 1
    assert "the ids must be the first column" in capsys.readouterr().err


def test_one_file_of_features_and_labels_keeps_them_apart(tmp_path, capsys):
    (tmp_path / "e").write_text("0,1\n")
    files = ("--features", tmp_path / "n", "--labels", tmp_path / "n")
    for content in ("id,f,label,g\n1,7,0,8\n0,5,1,6\n", "f,g,label\n5,6,1\n7,8,0\n"):
        (tmp_path / "n").write_text(content)
        assert convert(tmp_path / "e", tmp_path / "out", *files) == 0
        found = opened(tmp_path / "out")
        assert (found["x"], found["y"]) == ([[5, 6], [7, 8]], [1, 0])
    (tmp_path / "n").write_text("0,5,1\n1,7,0\n")
    assert convert(tmp_path / "e", tmp_path / "out", *files) == 1
    assert "names one column label" in capsys.readouterr().err


def test_another_checkpoint_is_not_replaced(tmp_path, capsys):
    (tmp_path / "e").write_text("0,1\n")
    with ws.init(device="cpu"):
        ws.save(tmp_path / "out", {"step": 7})
    assert convert(tmp_path / "e", tmp_path / "out") == 1
    assert "holds a checkpoint of ['step']" in capsys.readouterr().err
    with ws.init(device="cpu"):
        assert ws.load(tmp_path / "out") == {"step": 7}


def test_rows_find_their_nodes_by_name(tmp_path, capsys):
    (tmp_path / "e").write_text("from,to\nbob,ann\ncat,bob\n")
    (tmp_path / "x").write_text("id,f,g\ncat,5,6\nzed,0,0\nann,1,2\nbob,3,4\n")
    (tmp_path / "y").write_text("id,name,label\ncat,C,no\nann,A,yes\nbob,B,\n")
    files = ("--features", tmp_path / "x", "--labels", tmp_path / "y", "--split=0.5,0.5,0")
    assert convert(tmp_path / "e", tmp_path / "out", "--relabel", *files) == 0
    assert "4 nodes, of which 1 have no edge" in capsys.readouterr().out
    found = opened(tmp_path / "out")
    assert (found["x"], found["y"]) == ([[1, 2], [3, 4], [5, 6], [0, 0]], [1, -1, 0, -1])
    assert (found["graph"], found["classes"]) == (sorted_edges([1, 2], [0, 1]), ["no", "yes"])
    assert sorted(found["train_idx"] + found["val_idx"]) == [0, 2]


@pytest.mark.parametrize("binary", [False, True])
def test_an_ogb_folder(tmp_path, binary):
    def write(name, rows):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(tmp_path / f"{name}.csv.gz", "wt") as file:
            np.savetxt(file, rows, "%g", ",")

    edges, x, y = (
        np.array([[0, 1], [2, 0], [1, 2], [3, 3]]),
        np.arange(8).reshape(4, 2) / 2,
        [1, np.nan, 0, 2],
    )
    for name, nodes in {"train": [0], "valid": [2], "test": [3]}.items():
        write(f"split/{'time' if binary else 'sales_ranking'}/{name}", nodes)
    if binary:
        (tmp_path / "raw").mkdir()
        np.savez(tmp_path / "raw/data.npz", edge_index=edges.T, node_feat=x, num_nodes_list=[4])
        np.savez(tmp_path / "raw/node-label.npz", node_label=np.c_[y])
    else:
        for name, rows in {
            "edge": edges,
            "edge-feat": x,
            "node-feat": x,
            "node-label": y,
            "num-node-list": [4],
        }.items():
            write(f"raw/{name}", rows)
    assert convert(tmp_path, tmp_path / "out") == 0
    assert opened(tmp_path / "out") == {
        "graph": sorted_edges(*edges.T, undirected=not binary),
        "x": x.tolist(),
        **({} if binary else {"edge_attr": x.tolist()}),
        "y": [1, -1, 0, 2],
        "train_idx": [0],
        "val_idx": [2],
        "test_idx": [3],
        "target": {"kind": "classes"},
    }


@pytest.mark.parametrize(
    ("edges", "features", "text"),
    [
        ("0,1\n1,2\n", "1,2\n3,4\n", "line 2: the id 2 is out of range for 2 nodes"),
        ("0,1\n", "id,f\n0,1\n0,2\n", "it has 2 rows for the node 0"),
        ("0,1\n", "1,2\n3,x\n", "line 2: 'x' is not a number"),
        ("from,to\na,b\n", "1\n2\n", "pass --relabel"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(tmp_path, capsys, edges, features, text):
    (tmp_path / "e").write_text(edges)
    (tmp_path / "x").write_text(features)
    assert convert(tmp_path / "e", tmp_path / "out", "--features", tmp_path / "x") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line
    assert not (tmp_path / "out").exists()


def test_train_says_what_a_folder_lacks(tmp_path, capsys):
    (tmp_path / "e").write_text("0,1\n")
    assert convert(tmp_path / "e", tmp_path / "out") == 0
    assert main(["train", str(tmp_path / "out"), "--ranks=1"]) == 1
    assert "has no x; convert it with --features" in capsys.readouterr().err


def test_the_libraries_for_files_are_imported_on_first_use():
    lazy = {"pyarrow", "bs4", "clevercsv"}
    code = f"import sys, wholestore.apps.cli.main; print({lazy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
