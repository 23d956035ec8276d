"""Features, labels and splits, as people save them."""

import contextlib
import io
import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import wholestore as ws
from support.values import shared_file
from wholestore.apps.cli.convert_options import edge_list_inputs
from wholestore.apps.cli.main import main, make_parser
from wholestore.apps.conversion.edge_list import read_edge_list
from wholestore.apps.conversion.report import ConversionReport

pytestmark = [pytest.mark.backends("cpu")]

X = [[0.5], [0.75], [0.25]]
WIDE = [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]
CORA = "7\t0\t1\tTheory\n31\t1\t0\tRules\n52\t1\t1\tTheory"
WORDS = "from,to\nbob,ann\ncy,bob\n"


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def parquet(index=None, **columns):
    about = {"pandas": json.dumps({"index_columns": [index]})} if index else None
    return saved(lambda stream: pq.write_table(pa.table(columns, metadata=about), stream))


def convert(comm, folder, arguments, edges="0,1\n1,2\n2,0", **files):
    """The objects as lists, with the warnings under "said". Files are named by their keywords."""
    (folder := folder / str(comm.rank)).mkdir(exist_ok=True)
    for name, content in {"e": edges, **files}.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    given = vars(make_parser().parse_args(["convert", "e", "out", *shlex.split(arguments)]))
    with contextlib.chdir(folder):
        objects = read_edge_list(comm, edge_list_inputs(given), report := ConversionReport())
    nodes = objects.pop("graph").num_nodes
    found = {k: v if isinstance(v, list | dict) else v[:].tolist() for k, v in objects.items()}
    return found | {"nodes": nodes, "said": "\n".join(report.warnings)}


def has(found, **wanted):
    return {name: found.get(name) for name in wanted} == wanted


@pytest.mark.ranks(1, 2)
def test_features(comm, tmp_path):
    shuffled = {"id": [2, 0, 1], "f": [0.25, 0.5, 0.75]}
    from_one = {"kind": "range", "name": "id", "start": 2, "stop": -1, "step": -1}
    for content, options, x in [
        ("0,1\n0.5,1.5\n2.5,3.5\n4.5,5.5", "", WIDE),
        ("0,1\n0.5,1.5\n2.5,3.5", "", [[0, 1], *WIDE[:2]]),
        ("id,0,1\n2,4.5,5.5\n0,.5,1.5\n1,2.5,3.5", "", WIDE),
        *(
            (f"{name},f\n2,0.25\n0,0.5\n1,0.75", "", X)
            for name in ("account_id", "AccountID", "accountid", "Customer Key", ":ID")
        ),
        ("f,account_id\n0.25,2\n0.5,0\n0.75,1", "", X),
        (",id,f\n0,2,0.25\n1,0,0.5\n2,1,0.75", "", X),
        ("valid,f\n5,2\n7,3\n9,4", "", [[5, 2], [7, 3], [9, 4]]),
        ("paid,f\n1,2\n0,3\n1,4", "", [[1, 2], [0, 3], [1, 4]]),
        ("id;f;set\n2;0,25;test\n0;0,5;train\n1;0,75;train", "", X),
        ("a,b\nTrue,1\nFalse,2\nTRUE,3", "", [[1, 1], [0, 2], [1, 3]]),
        (parquet(**shuffled), "", X),
        (parquet("id", f=shuffled["f"], id=shuffled["id"]), "", X),
        (parquet(from_one, f=[0.25, 0.75, 0.5]), "", X),
        (parquet(id=[1, 0, 2], f=[WIDE[1], WIDE[0], WIDE[2]]), "", WIDE),
        (parquet(f=WIDE), "--relabel", WIDE),
        ("3 2\n1 2.5 3.5\n0 0.5 1.5\n2 4.5 5.5", "--relabel", WIDE),
        ("3 2\n1 2.5 3.5\n0 0.5 1.5\n2 4.5 5.5", "", WIDE),
    ]:
        found = convert(comm, tmp_path, f"--features x {options}", x=content)
        assert has(found, x=x, said="", nodes=3), (content, found)
    for content in (
        "3 2\nbob 2.5 3.5\nann 0.5 1.5\ncy 4.5 5.5",
        parquet(who=["bob", "ann", "cy"], f=[WIDE[1], WIDE[0], WIDE[2]]),
    ):
        assert convert(comm, tmp_path, "--features x --relabel", WORDS, x=content)["x"] == WIDE


@pytest.mark.ranks(1, 2)
def test_labels(comm, tmp_path):
    for content, y, classes in [
        ("account_id,age,label\n2,30,1\n0,40,0\n1,50,0", [0, 0, 1], None),
        ("id,x,y,label\n0,5,6,1\n1,7,8,0\n2,9,9,1", [1, 0, 1], None),
        ("label,node\n1,2\n0,1\n1,0", [1, 0, 1], None),
        (parquet(id=[2, 0, 1], label=[1, 0, 0]), [0, 0, 1], None),
        (parquet("id", label=["b", None, "a"], id=[2, 0, 1]), [-1, 0, 1], ["a", "b"]),
        (parquet(a=[1, 0, 1], b=[0, 0, 1]), [[1, 0], [0, 0], [1, 1]], ["a", "b"]),
        *(
            (f"id,label\n0,cat\n1,{mark}\n2,dog", [0, -1, 1], ["cat", "dog"])
            for mark in ("-1", "-1.0", "?", "-", "NA", "")
        ),
        ("id,label\n0,+\n1,-\n2,+", [0, 1, 0], ["+", "-"]),
        ("id,label\n0,3\n1,?\n2,4", [3, -1, 4], None),
        ('label\n1\n""\n0', [1, -1, 0], None),
    ]:
        found = convert(comm, tmp_path, "--labels y", y=content)
        assert has(found, y=y, classes=classes, said=""), (content, found)
    found = convert(comm, tmp_path, "--relabel --features n --labels n", "31\t7\n7\t52", n=CORA)
    assert has(found, x=[[0, 1], [1, 0], [1, 1]], y=[1, 0, 1], classes=["Rules", "Theory"])


MIXED = parquet(n=[1, 1, 2], f=[0.5, 0.75, 0.25])
BOTH = saved(np.savez, x=X, y=[1, 0, 1])
GEPHI = "Id,Label,modularity_class\n0,Ann,1\n1,Bob,0\n2,Cy,1"
# The option, the file, whether it is refused, what is said, and what following that gives.
MESSAGES = [
    ("labels", "0\n1\n1\n0", True, "--y-header", "", {"y": [1, 1, 0]}),
    ("labels", "0\n1\n1\n0", True, "--no-y-header", "", {"y": [0, 1, 1, 0]}),
    ("features", "gene,f\n2,.25\n0,.5\n1,.75", True, "--x-id gene", "", {"x": X}),
    ("features", "2,.25\n0,.5\n1,.75", True, "--x-id 0", "", {"x": X}),
    ("features", "2,5\n0,6\n1,7", True, "--x-id none", "", {"x": [[2, 5], [0, 6], [1, 7]]}),
    ("features", "by,Al\nf,g\n.5,1.5\n2.5,3.5\n4.5,5.5", True, "--x-skip-rows 1", "", {"x": WIDE}),
    ("labels", GEPHI, True, "--y-column modularity_class", "", {"y": [1, 0, 1]}),
    ("labels", "id,a,b\n0,1,5\n1,0,5\n2,1,6", True, "--y-column b", "", {"y": [5, 5, 6]}),
    ("labels", "id,label\n0,1\n1,-1\n2,1", True, "--no-label=''", "", {"y": [1, 0, 1]}),
    ("labels", "id,label\n0,1\n1,-1\n2,1", True, "--no-label=-1", "", {"y": [0, -1, 0]}),
    ("labels", saved(np.save, [1.0, -1, 1]), True, "--no-label=''", "", {"classes": ["-1", "1"]}),
    ("labels", "0,1\n1,unknown\n2,2", True, "--no-label=unknown", "", {"y": [0, -1, 1]}),
    ("labels", "0,1\n1,unknown\n2,2", True, "--no-label=''", "", {"y": [0, 2, 1]}),
    ("features", "id,a\n0,1\n1,\n2,5", False, "--fill 0", "", {"x": [[1], [0], [5]]}),
    ("features", "id,a\n0,1\n1,2\n5,5", True, "--fill 0", "", {"nodes": 6}),
    ("features", "id,who,f\n0,A,.5\n1,B,.75\n2,C,.25", True, "--x-columns", "f", {"x": X}),
    ("features", "label,f\n1,.5\n0,.75\n1,.25", True, "--x-columns", "f", {"x": X}),
    ("features", BOTH, True, "--x-key", "x", {"x": X}),
    ("labels", BOTH, True, "--y-key", "y", {"y": [1, 0, 1]}),
    ("features", MIXED, True, "--x-columns", "f", {"x": X}),
    ("labels", "id,label\n10,1\n11,0\n12,0", True, "--y-id none", "", {"y": [1, 0, 0]}),
]


@pytest.mark.ranks(1, 2)
def test_the_option_that_a_message_names_works(comm, tmp_path):
    for option, content, refused, advice, value, wanted in MESSAGES:
        if refused:
            with pytest.raises(ws.WholeStoreError, match=advice):
                convert(comm, tmp_path, f"--{option} n", n=content)
        else:
            assert advice in convert(comm, tmp_path, f"--{option} n", n=content)["said"], content
        found = convert(comm, tmp_path, f"--{option} n {advice} {value}", n=content)
        assert has(found, **wanted, said=""), (content, found)
    said = convert(comm, tmp_path, "--features n", n="id,a,b\n0,1,2\n1,,4\n2,5,6")["said"]
    assert "line 3, column 'a'" in said


@pytest.mark.ranks(1, 2)
def test_relabel_keeps_nodes_without_an_edge(comm, tmp_path):
    files = {"x": "id,f\nbob,2\nann,1\ncy,3\nal,0\n", "y": "id,y\nzoë,a\nann,b\n"}
    arguments = "--relabel --features x --labels y --fill 9"
    found = convert(comm, tmp_path, arguments, WORDS, **files)
    assert has(found, x=[[0], [1], [2], [3], [9]], y=[-1, 1, -1, -1, 0], said="")
    for row, message in (("Total,6", "may be a sum"), ("zoe\u0308,4", "two forms of Unicode")):
        with pytest.raises(ValueError, match=f"{message}.*--text-ids"):
            convert(comm, tmp_path, arguments, WORDS, x=files["x"] + row)
        assert convert(comm, tmp_path, f"{arguments} --text-ids", WORDS)["nodes"] == 6


def test_a_lone_column_of_ids_gives_no_labels(comm, tmp_path):
    with pytest.raises(ValueError, match="only the column 'id'"):
        convert(comm, tmp_path, "--labels y", y="id\n2\n0\n1")
    assert has(convert(comm, tmp_path, "--labels y --y-column id", y="id\n2\n0\n1"), y=[2, 0, 1])


@pytest.mark.ranks(1, 2)
def test_the_users_own_split(comm, tmp_path):
    edges, y = "0,1\n2,3\n4,0", "1\n0\n1\n0\n1"
    split = {"train_idx": [0, 3], "val_idx": [1], "test_idx": [4], "said": ""}
    masks = {f"{n}_mask": np.isin(range(5), split[f"{n}_idx"]) for n in ("train", "val", "test")}
    for argument, files in [
        ("a,b,c", {"a": "0\n3\n", "b": "node\n1\n", "c": saved(np.save, [4])}),
        ("a,b,c", {"a": "1\n0\n0\n1\n0", "b": parquet(id=[1]), "c": "False\n" * 4 + "True"}),
        ("a", {"a": "id,split\n1,valid\n0,Train\n2,\n3,train\n4,test"}),
        ("a", {"a": "train\nval\nNA\ntrain\ntest"}),
        ("a", {"a": saved(np.savez, **masks)}),
    ]:
        found = convert(comm, tmp_path, f"--labels y --split {argument}", edges, y=y, **files)
        assert has(found, **split), (files, found)

    table = "name,f,label,split\ncy,1,a,test\nann,2,b,train\nbob,3,a,val\ndan,4,a,train"
    found = convert(comm, tmp_path, "--relabel --features n --labels n --split n", WORDS, n=table)
    assert has(found, x=[[2], [3], [1], [4]], train_idx=[0, 3], val_idx=[1], test_idx=[2])
    lists = {"a": "ann\ndan\n", "b": "id\nbob\n", "c": "cy\n"}
    found = convert(comm, tmp_path, "--relabel --split a,b,c", WORDS, **lists)
    assert has(found, train_idx=[0], val_idx=[1], test_idx=[2])
    assert "1 of the nodes for training have no label or are not in the graph" in found["said"]
    with pytest.raises(ValueError, match="such as 'bob', are for both training and validation"):
        convert(comm, tmp_path, "--relabel --split a,b,c", WORDS, a="ann\nbob\n")
    for content, message in (("0,train\n9,train", "the id 9"), ("0,train\n1,tset", "'tset'")):
        with pytest.raises(ValueError, match=message):
            convert(comm, tmp_path, "--split a", a=content)


@pytest.mark.ranks(2)
def test_a_saved_dict_of_pyg_keeps_everything(comm, tmp_path):
    from torch_geometric.data import Data

    masks = dict(zip(("train_mask", "val_mask", "test_mask"), torch.eye(3).bool(), strict=True))
    edges = torch.tensor([[0, 1], [1, 0]])
    data = Data(
        torch.tensor(X), edges, torch.tensor([[7.0], [8]]), torch.tensor([1, 0, 1]), **masks
    )
    found = convert(comm, tmp_path, "", saved(lambda f: torch.save(data.to_dict(), f)))
    assert has(found, x=X, y=[1, 0, 1], edge_attr=[[7], [8]], val_idx=[1], nodes=3)
    bare = Data(edge_index=edges, num_nodes=9).to_dict()
    assert convert(comm, tmp_path, "", saved(lambda file: torch.save(bare, file)))["nodes"] == 9
    with pytest.raises(ValueError, match=r"data\.to_dict\(\)"):
        convert(comm, tmp_path, "", saved(lambda file: torch.save(data, file)))


@pytest.mark.ranks(2)
def test_arrays_that_do_not_fit_the_graph_are_left_out(comm, tmp_path):
    edges = np.array([[0, 1, 2], [1, 2, 0]])
    others = {"y": [1], "edge_attr": [1, 2], "train_mask": [True] * 3}
    found = convert(comm, tmp_path, "", saved(np.savez, edge_index=edges, x=X, **others))
    assert has(found, x=X, y=None, edge_attr=None, train_idx=None)
    assert all(f"e: {name} " in found["said"] for name in others)
    found = convert(comm, tmp_path, "--relabel", saved(np.savez, edge_index=edges * 9, x=X))
    assert has(found, x=None, nodes=3)


@pytest.mark.ranks(2)
def test_a_whole_npz(comm, tmp_path):
    path = shared_file("cora.npz")
    found, arrays = convert(comm, tmp_path, "", path.read_bytes()), np.load(path)
    for name in ("x", "y", "train_idx", "val_idx", "test_idx"):
        assert np.array_equal(found[name], arrays[name])


def test_convert_says_what_it_read(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e").write_text("to,from,note\nbob,ann,x\ncy,bob,y\n")
    (tmp_path / "n").write_text("id,f,label\nann,1,a\nbob,2,\n")
    assert main(shlex.split("convert e out --relabel --features n --labels n --fill 0")) == 0
    said = capsys.readouterr().out
    for text in (
        "source: 'from'\n  target: 'to'\n  unused: 'note'\n  first row: 'bob', 'ann', 'x'",
        "2 edges, 3 nodes",
        "id: 'id'\n  features: 'f'",
        "1 nodes without features",
        "2 nodes without a label",
    ):
        assert text in said
