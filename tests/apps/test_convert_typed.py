import calendar
import contextlib
import csv
import gzip
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import wholestore as ws
from support.values import shared_file
from wholestore.apps.cli import convert_typed
from wholestore.apps.cli.main import make_parser
from wholestore.apps.conversion.report import ConversionReport

pytestmark = [pytest.mark.backends("cpu")]

SHOP = {
    "users.csv": "id,name,age,plan\nzoe,Zoe,30,free\nann,Ann,50,paid\nbob,Bob,,free\n",
    "orders.csv": "day,user,item,price,state\n2020-01-03,ann,7.0,2,lost\n2020-01-01,zoe,9.0,4,ok\n"
    "2020-01-02T12:00:00.5,ann,,6,ok\n2020-01-04,eve,7.0,8,\n",
    "shop.toml": """
        [tables.users]
        key = "id"
        [tables.orders]
        time = "day"
        links = { user = "users", item = "items" }
        [target]
        table = "orders"
        column = "state"
        known = ["price", "user", "item"]
    """,
}


def convert(comm, folder, arguments, files=()):
    (folder := folder / str(comm.rank)).mkdir(exist_ok=True)
    for name, content in dict(files).items():
        (folder / name).write_text(content)
    path, *options = shlex.split(arguments)
    given = vars(make_parser().parse_args(["convert", path, "out", *options]))
    with contextlib.chdir(folder):
        assert convert_typed.is_wanted(given)
        return convert_typed.read(comm, given, report := ConversionReport()), report


def edges_by_id(comm, objects, kind):
    """In the file's order, and in the user's own ids."""
    own = torch.stack(objects["graph"].local_edges(kind), 1)
    rows = ws.from_local(comm, own)[:]
    ends = rows[rows[:, 2].argsort()].T[:2]
    ids = [
        objects["graph"].original_ids(nodes, name) if name in objects["ids"] else nodes
        for name, nodes in zip(kind[::2], ends, strict=True)
    ]
    return list(zip(ids[0].tolist(), ids[1].tolist(), strict=True))


@pytest.mark.ranks(1, 2)
def test_lists_of_two_kinds_and_triples(comm, tmp_path):
    found, _ = convert(comm, tmp_path, "e --typed", {"e": "user_id,item_id\n0,0\n0,1\n1,0"})
    assert found["graph"].num_nodes == {"user": 2, "item": 2}
    assert edges_by_id(comm, found, ("user", "to", "item")) == [(0, 0), (0, 1), (1, 0)]
    assert edges_by_id(comm, found, ("item", "rev_to", "user")) == [(0, 0), (1, 0), (0, 1)]
    for arguments, content, relation in (
        ("--typed", "5\tlikes\t6\n6\tknows\t7\n7\tlikes\t5", "likes"),
        ("--typed", "head,relation,tail\n5,likes,6\n6,knows,7\n7,likes,5", "likes"),
        ("--relation 1", "5\t0\t6\n6\t1\t7\n7\t0\t5", "0"),
    ):
        found, _ = convert(comm, tmp_path, f"e {arguments}", {"e": content})
        assert (found["graph"].num_nodes, len(found["graph"].edge_types)) == ({"node": 3}, 4)
        assert edges_by_id(comm, found, ("node", relation, "node")) == [(5, 6), (7, 5)]


def test_a_saved_graph_knows_its_keys_and_times(comm, tmp_path):
    found, _ = convert(comm, tmp_path, "shop.toml", SHOP)
    ws.save(tmp_path / "folder", {name: found[name] for name in ("graph", "ids")})
    graph = ws.open(comm, tmp_path / "folder", names=["graph"])["graph"]
    assert graph.find_nodes(["zoe", "bob"], "users").tolist() == [2, 1]
    assert graph.original_ids([1, 0], "items").tolist() == [9, 7]
    assert graph.node_time["orders"][:].equal(found["graph"].node_time["orders"][:])
    assert "users" not in graph.node_time
    with pytest.raises(IndexError, match="'kim'"):
        graph.find_nodes(["kim"], "users")
    with pytest.raises(IndexError, match="original_ids: nodes holds id -1"):
        graph.original_ids([0, -1], "users")
    with pytest.raises(ValueError, match="no ids for 'orders'"):
        graph.original_ids([0], "orders")
    with pytest.raises(ValueError, match="no node type 'user'"):
        graph.original_ids([0], "user")


@pytest.mark.ranks(2)
def test_dates_are_never_guessed(comm, tmp_path):
    files = {"e": "from,to,on\na,b,02/01/2020\nc,b,01/02/2020\n"}
    with pytest.raises(ValueError, match=r"line 2: the time '02/01/2020'.*--time-format %d/%m/%Y"):
        convert(comm, tmp_path, "e --time on", files)
    found, _ = convert(comm, tmp_path, "e --time on --time-format %d/%m/%Y", files)
    sampler = ws.NeighborSampler(found["graph"], [-1], temporal="uniform")
    batch = sampler.sample(("node", [1]), seed_time=[calendar.timegm((2020, 1, 2, 0, 0, 0))])
    assert batch.n_id["node"].tolist() == [1, 0]


@pytest.mark.ranks(1, 2)
def test_related_tables(comm, tmp_path):
    found, report = convert(comm, tmp_path, "shop.toml --split 0.34,0.33,0.33", SHOP)
    assert found["graph"].num_nodes == {"orders": 4, "users": 3, "items": 2}
    users = edges_by_id(comm, found, ("orders", "user", "users"))
    assert users == [(0, "ann"), (1, "zoe"), (2, "ann")]
    assert edges_by_id(comm, found, ("orders", "item", "items")) == [(0, 7), (1, 9), (3, 7)]
    assert "1 values of 'user', such as 'eve', are no key of users" in report.warnings[0]
    # The age in deviations, whether it is missing, and the one plan that repeats.
    assert found["x"]["users"][:].tolist() == [[1, 0, 0], [0, 1, 1], [-1, 0, 1]]
    assert "items" not in found["x"]
    assert (found["y"][:].tolist(), found["classes"]) == ([0, 1, 1, -1], ["lost", "ok"])
    assert [found[f"{use}_idx"].tolist() for use in ("train", "val", "test")] == [[1], [2], [0]]
    assert found["x"]["orders"][:].tolist() == [[-2], [0], [2], [4]]
    for price, last in (('"1,400.5"', 10), ("$3", 0)):
        changed = {"orders.csv": SHOP["orders.csv"].replace(",8,", f",{price},")}
        found, report = convert(comm, tmp_path, "shop.toml", SHOP | changed)
        assert found["x"]["orders"][:][-1].tolist() == [last]
    assert "'price' has values such as '$3', which count as words" in report.warnings[-1]


@pytest.mark.ranks(1)
def test_without_times_the_target_is_no_feature(comm, tmp_path):
    (tmp_path / "0").mkdir()
    table = pa.table({"id": [5, 3, 4], "boss": [None, 5, 5], "left": [True, False, True]})
    pq.write_table(table, tmp_path / "0/staff.parquet")
    schema = (
        '[tables.staff]\nkey="id"\nlinks={boss="staff"}\n[target]\ntable="staff"\ncolumn="left"'
    )
    found, _ = convert(comm, tmp_path, "s.TOML", {"s.TOML": f"{schema}\nyes=[true]"})
    assert edges_by_id(comm, found, ("staff", "boss", "staff")) == [(3, 5), (4, 5)]
    assert (found["y"][:].tolist(), found["x"]) == ([0, 1, 1], {})


@pytest.mark.ranks(2)
def test_gaps_in_the_first_rows_lose_none(comm, tmp_path):
    files = {"s.toml": '[tables.t]\nlinks = { c = "c" }'}
    for table in (
        "c,w\n1,\n2,\n3,4\n",
        "Ours,,\nc,w,2020\n1,DNF,\n2,,\n3,4,5\n",
        "c,w\na,\nb,\nc,x\n",
    ):
        found, _ = convert(comm, tmp_path, "s.toml", files | {"t.csv": table})
        assert found["graph"].num_nodes == {"t": 3, "c": 3}


@pytest.mark.ranks(2)
def test_mistakes_are_named(comm, tmp_path):
    for name, old, new, message in [
        ("shop.toml", 'key = "id"', "", "orders links to users, which has no key"),
        ("shop.toml", 'key = "id"', 'keys = "id"', "takes no 'keys'"),
        ("shop.toml", 'key = "id"', "key = id", "not TOML.*line 3"),
        ("shop.toml", 'key = "id"', 'key = "plan"', "only 2 different values in 3 rows"),
        ("shop.toml", 'key = "id"', 'key = "name"', "are no key of users, and no other is"),
        ("shop.toml", '"day"', '"date"', "'date' must name one of the columns"),
        ("shop.toml", '["price",', '["state",', "known has 'state', the target"),
        ("shop.toml", "known =", 'yes = ["late"]\nknown =', "none of the values"),
        ("shop.toml", "[tables.users]", "[tables.people]", "0 files in"),
        ("orders.csv", "2020-01-04", "", "line 5: the row has no time"),
        ("orders.csv", ",8,", ',"1,400",', "line 5: the mark in '1,400' may be for decimals or"),
        ("users.csv", "bob,", "Total,", "line 4: 'Total' may be a sum"),
        ("users.csv", "bob,", "\xe9,,,\ne\u0301,", "two forms of Unicode"),
        ("users.csv", "bob,", ",", "line 4: the column 'id' is empty"),
    ]:
        with pytest.raises(ws.WholeStoreError, match=message):
            convert(comm, tmp_path, "shop.toml", SHOP | {name: SHOP[name].replace(old, new)})


@pytest.mark.ranks(2)
def test_real_tables_convert_as_they_are(comm, tmp_path):
    def rows(name, **options):
        with gzip.open(shared_file(name), "rt", encoding="utf-8") as file:
            return list(csv.reader(file, **options))

    script, folder = Path(__file__).parents[2] / "examples/f1db_top3.py", tmp_path / str(comm.rank)
    subprocess.run([sys.executable, script, shared_file("f1db"), folder], check=True)
    found, report = convert(comm, tmp_path, "f1db.toml")
    results, counts = rows("f1db/results.csv.gz")[1:], found["graph"].num_nodes
    assert (sum(counts.values()) - 2 * counts["questions"], report.warnings) == (88_888, [])
    drivers = edges_by_id(comm, found, ("results", "driver_id", "drivers"))
    assert drivers == [(i, row[2]) for i, row in enumerate(results)]
    questions = found["graph"].original_ids(range(counts["questions"]), "questions")
    answers = dict(zip(questions, found["y"][:].tolist(), strict=True))
    assert (answers["1950-06-01 juan-manuel-fangio"], answers["1950-06-01 louis-rosier"]) == (1, 0)
    assert min(questions[found["test_idx"]]) > "2010" > max(questions[found["val_idx"]])

    found, _ = convert(comm, tmp_path, str(shared_file("codex_s")))
    graph = found["graph"]
    assert (graph.num_nodes, sum(graph.num_edges.values())) == ({"node": 2034}, 2 * 32_888)
    assert sum(map(len, found["val_edges"].values())) == 1827
    triples = rows("codex_s/train.tsv.gz", delimiter="\t")
    wanted = [(head, tail) for head, relation, tail in triples if relation == "P27"]
    assert edges_by_id(comm, found, ("node", "P27", "node")) == wanted

    purchases = shared_file("online_retail/purchases.csv.gz")
    found, _ = convert(comm, tmp_path, f"{purchases} --typed --columns customer item --time time")
    assert found["graph"].num_nodes == {"customer": 4372, "item": 3684}
    assert np.unique(list(found["graph"].num_edges.values())).tolist() == [406_829]
