"""What a model may not see, the kinds of target, and new data that is encoded as a run's was."""

import calendar
import contextlib
import shlex
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wholestore as ws
from wholestore.apps.cli import convert as command
from wholestore.apps.cli.main import make_parser
from wholestore.apps.conversion import folder as conversions
from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.times import TimeOptions, as_times

pytestmark = [pytest.mark.backends("cpu")]

SCHEMA = """
[tables.visits]
time = "day"
links = { user = "users" }
[tables.orders]
time = "day"
links = { user = "users", reason = "reasons" }
[target]
table = "orders"
column = "back"
known = ["user", "price", "plan"]
validation_from = 2020-01-07
test_from = 2020-01-10
"""
VISITS = "day,user,pages\n2020-01-01,ann,1\n2020-01-02,bob,3\n2020-01-08,ann,90\n"
UNTIMED = '[tables.t]\nlinks = { c = "c" }\n[target]\ntable = "t"\n'


def orders(days=range(1, 13), labels=True):
    """Those for validation and testing have other prices and another plan."""
    rows = [["day", "user", "price", "plan", "reason", "refund", "back"]]
    for day in days:
        known = (
            ("ann", "bob")[day % 2],
            day % 2 * 2 + 99 * (day > 6),
            "ab"[day % 2] * (1 + day // 7),
        )
        rows.append([f"2020-01-{day:02}", *known, "late" * (day % 2), day, day % 2])
    return "".join(",".join(map(str, row[: None if labels else 4])) + "\n" for row in rows)


def convert(comm, folder, arguments, **files):
    """The folder's objects, and what was said. `s` is written as s.toml."""
    for name, content in files.items() if comm.rank == 0 else ():
        path = folder / ("s.toml" if name == "s" else name)
        path.write_text(content) if isinstance(content, str) else pq.write_table(content, path)
    comm.barrier()
    first, *rest = shlex.split(arguments)
    with contextlib.chdir(folder):
        given = vars(make_parser().parse_args(["convert", first, "out", *rest]))
        report = command._convert(comm, given)
    return ws.open(comm, folder / "out") | {"said": "\n".join(report.lines + report.warnings)}


def keep(comm, folder, found):
    """As `train` does."""
    conversion = conversions.read_conversion(comm, folder / "out", found["graph"])
    conversions.keep_conversion(comm, conversion, folder / "run")
    return conversions.kept_conversion(comm, folder / "run")


def seen_by(found, order):
    day = calendar.timegm((2020, 1, order + 1, 0, 0, 0))
    sampler = ws.NeighborSampler(found["graph"], [-1, -1], temporal="uniform")
    batch = sampler.sample(("orders", [order]), seed_time=[day - 1])
    return {kind: sorted(nodes.tolist()) for kind, nodes in batch.n_id.items()}


@pytest.mark.ranks(1, 2)
def test_a_timed_row_shows_only_what_is_known(comm, tmp_path):
    found = convert(comm, tmp_path, "s.toml", s=SCHEMA, orders=orders(), visits=VISITS)
    assert seen_by(found, 4) == {"visits": [1], "orders": [0, 2, 4], "users": [1]}
    assert "'refund', 'reason' are not in known" in found["said"]
    assert "times from 2020-01-01 to 2020-01-12" in found["said"]
    # The price in the training rows' deviations, and flags for their plans alone.
    x = found["x"]["orders"][:].tolist()
    assert (x[:2], x[6]) == ([[1, 0, 1], [-1, 1, 0]], [10, 0, 0])
    assert found["x"]["visits"][:].flatten().tolist() == [-1, 1, 10]

    for old, new, message in [
        ('"user", "price"', '"price"', r'known = \["price", "plan", "user", "reason"\]'),
        ("test_from", "delay = 3\ntest_from", 'delay must be like "30 days"'),
        ("2020-01-07", "20200107", "validation_from must be a date"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(comm, tmp_path, "s.toml", s=SCHEMA.replace(old, new))


@pytest.mark.ranks(1, 2)
def test_outcomes_are_seen_only_after_their_delay(comm, tmp_path):
    schema = SCHEMA + 'delay = "2 days"'
    found = convert(comm, tmp_path, "s.toml", s=schema, orders=orders(), visits=VISITS)
    seen = seen_by(found, 4)  # of 5 January; that of the 3rd is known on the 5th, and not before
    assert (seen["orders"], seen["orders_outcomes"], seen["reasons"]) == ([0, 2, 4], [0], [])
    assert found["x"]["orders_outcomes"][:][:, -1].sign().tolist() == [1, -1] * 6
    splits = [found[f"{use}_idx"].tolist() for use in ("train", "val", "test")]
    assert splits == [[0, 1, 2, 3, 4], [6, 7], [9, 10, 11]]
    by_shares = schema.split("validation_from")[0] + 'delay = "3 days"'
    found = convert(comm, tmp_path, "s.toml --split 0.66,0.17,0.17", s=by_shares)
    splits = [found[f"{use}_idx"].tolist() for use in ("train", "val", "test")]
    assert splits == [[0, 1, 2, 3], [6, 7], [10, 11]]


@pytest.mark.ranks(2)
def test_a_table_without_times_that_links_to_the_target_must_be_known(comm, tmp_path):
    schema = (
        '[tables.o]\nkey = "id"\ntime = "t"\n[tables.refunds]\nlinks = { id = "o" }\n'
        '[target]\ntable = "o"\ncolumn = "y"\n'
    )
    files = {"o": "id,t,y\n1,1,a\n2,2,b\n", "refunds": "id,sum\n2,5\n"}
    with pytest.raises(ValueError, match=r'known = \["refunds"\]'):
        convert(comm, tmp_path, "s.toml", s=schema, **files)
    found = convert(comm, tmp_path, "s.toml", s=schema + 'known = ["refunds"]')
    assert found["graph"].num_edges["refunds", "id", "o"] == 1


@pytest.mark.ranks(2)
def test_times_of_different_kinds_do_not_meet(comm, tmp_path):
    def times(first, second, setting=""):
        table = '[tables.{}]\ntime = "t"\nlinks = {{ c = "c" }}\n'
        schema = table.format("a") + table.format("b") + setting
        found = convert(
            comm, tmp_path, "s.toml", s=schema, a=f"c,t\n1,{first}\n", b=f"c,t\n1,{second}\n"
        )
        sampler = ws.NeighborSampler(found["graph"], [-1], temporal="uniform")
        noon = calendar.timegm((2024, 5, 1, 12, 0, 0))
        seen = (sampler.sample(("c", [0]), seed_time=[time]).n_id for time in (noon - 1, noon))
        return [len(nodes["b"]) for nodes in seen]

    noon, zoned = "2024-05-01 12:00", "2024-05-01T12:00:00Z"
    for first, second, setting in [
        (noon, "202405011200", "time_format = '%Y%m%d%H%M'"),
        (zoned, "1714564800000", "time_unit = 'ms'"),
        (zoned, noon, "time_zone = 'UTC'"),
        (zoned, "2024-05-01 14:00", "time_zone = 'Europe/Paris'"),
    ]:
        with pytest.raises(ValueError, match=f"times of a.*those of b.*{setting.split()[0]}"):
            times(first, second)
        assert times(first, second, setting) == [0, 1]
    with pytest.raises(ValueError, match="their units seem to differ"):
        times(1714564800, 1714564800000)
    for column, message in [
        ("1714564800\n1,1714564800000", "two units"),
        ("0.25\n1,0.5", "would lose their order"),
        (f"{noon}\n1,{zoned}", "dates with a zone"),
    ]:
        with pytest.raises(ValueError, match=message):
            times(column, noon)


@pytest.mark.ranks(2)
def test_a_row_with_only_a_date_is_not_seen_on_its_own_day(comm, tmp_path):
    at_nine = orders().replace("2020-01-08,", "2020-01-08T09:00,")
    found = convert(comm, tmp_path, "s.toml", s=SCHEMA, orders=at_nine, visits=VISITS)
    sampler = ws.NeighborSampler(found["graph"], [-1], temporal="uniform")
    for day, visits in ((8, [0]), (9, [0, 2])):
        time = calendar.timegm((2020, 1, day, 9, 0, 0))
        assert sorted(sampler.sample(("users", [0]), seed_time=[time]).n_id["visits"]) == visits


@pytest.mark.ranks(1, 2)
def test_numbers_that_may_be_dates_or_have_two_origins(comm, tmp_path):
    def seen(asked, events, delay=0, of_asked="", of_events=""):
        """How many events and outcomes the last prediction sees."""
        table = '[tables.{}]\ntime = "t"\nlinks = {{ c = "c" }}\n{}\n'
        schema = table.format("q", of_asked) + table.format("e", of_events)
        schema += f'[target]\ntable = "q"\ncolumn = "y"\nknown = ["c"]\ndelay = {delay}'
        q = "c,t,y\n" + "".join(f"1,{t},{'ab'[i % 2]}\n" for i, t in enumerate(asked))
        e = "c,t\n" + "".join(f"1,{t}\n" for t in events)
        graph = convert(comm, tmp_path, "s.toml", s=schema, q=q, e=e)["graph"]
        options = TimeOptions(**{k[5:]: v for k, v in tomllib.loads(of_asked).items()})
        (time,) = as_times(Cells(pa.array([str(asked[-1])]), str), options).values
        sampler = ws.NeighborSampler(graph, [-1], temporal="uniform")
        nodes = sampler.sample(("c", [0]), seed_time=[time - 1]).n_id
        return len(nodes["e"]), len(nodes["q_outcomes"])

    days, form, plain = [20200131, 20200201], "time_format='%Y%m%d'", "time_unit='plain'"
    for delay in (30, '"30 days"'):
        with pytest.raises(ValueError, match=f"look like dates.*{form}.*{plain}"):
            seen(days, days, delay)
    assert seen(days, days) == (1, 1)
    assert seen(days, days, '"30 days"', form, form) == (1, 0)
    assert seen(days, days, 30, plain, plain) == (1, 1)
    for events in ([202001], [202001311200], [20200100, 20200299]):
        with pytest.raises(ValueError, match=r"beside the numbers of.*time_format"):
            seen(days, events)
    assert seen([20200115, 20200215], [202001, 202002], 0, form, "time_format='%Y%m'") == (1, 1)

    serials, since_1970 = [43831, 43833], [18263, 18264, 18265]  # 1 and 3, and 2 to 4 January
    with pytest.raises(ValueError, match=f"different days.*time_unit='excel'.*{plain}"):
        seen(serials, since_1970)
    assert seen(serials, since_1970, 0, "time_unit='excel'", "time_unit='days'") == (1, 1)
    assert seen(serials, since_1970, 0, plain, plain) == (3, 1)

    asked = ["2020-01-01", "2020-01-02 15:00"]
    for midnight in ("", " 00:00:00"):
        events = [f"2020-01-0{day}{midnight}" for day in (1, 2, 2)] + ["2020-01-02 09:00:00"]
        assert seen(asked, events, '"1 day"') == (2, 0)
    assert seen(asked, ["2020-01-02", "2020-01-02 00:00", *["2020-01-02 09:00"] * 2]) == (3, 1)
    with pytest.raises(ValueError, match="either could come first"):
        seen(["2020-01-02", asked[1]], asked)


@pytest.mark.ranks(1, 2)
def test_kinds_of_target_are_told_alike_in_both_paths(comm, tmp_path):
    nan = float("nan")
    for values, refusal, kind, y, classes in [
        ("0.5 -1 NA 2", None, "numbers", [0.5, -1, nan, 2], None),
        ("3 0 7 3", "counts or classes", "numbers", [3, 0, 7, 3], None),
        ("042 0042 42 042", None, "classes", [1, 0, 2, 1], ["0042", "042", "42"]),
        ("1.0 DNF 2 1", "stands among numbers", "classes", [0, 2, 1, 0], ["1", "2", "DNF"]),
        ("Cat cat dog dog", "may be one class", "classes", [0, 1, 2, 2], ["Cat", "cat", "dog"]),
    ]:
        table = "c,v\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values.split()))
        files = {"t": table, "e": "0,1\n2,3\n", "s": UNTIMED + 'column = "v"\n'}
        for arguments, advice in (("s.toml", "kind="), ("e --labels t", "--y-kind")):
            if refusal:
                with pytest.raises(ValueError, match=f"{refusal}.*{advice}"):
                    convert(comm, tmp_path, arguments, **files)
                arguments += f" --y-kind {kind}" * (advice != "kind=")
            told = {"s": files["s"] + f"kind = '{kind}'" * bool(refusal)}
            found = convert(comm, tmp_path, arguments, **files | told)
            assert (found["target"]["kind"], found.get("classes")) == (kind, classes)
            np.testing.assert_array_equal(found["y"][:], y)
            assert sum(len(found[name]) for name in conversions.SPLITS) == 4 - ("NA" in values)


@pytest.mark.ranks(1, 2)
def test_several_labels(comm, tmp_path):
    files = {"t": "id,a,b\n1,0,1\n0,1,1\n2,,\n", "e": "0,1\n2,1\n"}
    with pytest.raises(ValueError, match="--y-kind labels"):
        convert(comm, tmp_path, "e --labels t", **files)
    schema = UNTIMED.replace("c = ", "id = ").replace("links", 'key = "id"\nlinks')
    files["s"] = schema + 'column = ["a", "b"]'
    for arguments in ("e --labels t --y-kind labels", "e --labels t --y-columns a b", "s.toml"):
        found = convert(comm, tmp_path, arguments, **files)
        assert (found["target"]["kind"], found["classes"]) == ("labels", ["a", "b"])
        np.testing.assert_array_equal(found["y"][:], [[1, 1], [0, 1], [np.nan, np.nan]])
    assert found["x"] == {}
    with pytest.raises(ValueError, match="line 3: the label 'b' must be 0 or 1, not ''"):
        convert(comm, tmp_path, "s.toml", t="id,a,b\n1,0,1\n0,1,\n")


@pytest.mark.ranks(1, 2)
def test_tables_like_a_run(comm, tmp_path):
    schema = SCHEMA + 'delay = "2 days"'
    old = convert(comm, tmp_path, "s.toml", s=schema, orders=orders(), visits=VISITS)
    trained, rows = keep(comm, tmp_path, old), old["x"]["orders"][:].tolist()
    visits = VISITS.replace("ann", "abe")
    for labels in (True, False):
        later = orders([11, 2, 1], labels)
        arguments = "s.toml --like run" + " --no-outcomes" * (not labels)
        new = convert(comm, tmp_path, arguments, orders=later, visits=visits)
        assert new["x"]["orders"][:].tolist() == [rows[10], rows[1], rows[0]]
        assert (new["classes"], "y" in new) == (["0", "1"], labels)
        assert new["graph"].edge_types == old["graph"].edge_types
        assert new["x"]["orders_outcomes"].shape == (
            3 * labels,
            old["x"]["orders_outcomes"].shape[1],
        )
        now = conversions.read_conversion(comm, tmp_path / "out")
        assert conversions.difference(trained, now) is None
        assert conversions.trained_nodes(trained, now, "users", np.arange(3)).tolist() == [-1, 0, 1]

    blank = {"day": ["2021-01-01"], "user": ["ann"], "price": [2], "plan": ["b"]}
    blank = pa.table(blank | dict.fromkeys(("reason", "refund", "back"), (None,)))
    for unlabelled in (later, blank):
        with pytest.raises(ValueError, match=r"keep the earlier rows.*--no-outcomes"):
            convert(comm, tmp_path, "s.toml --like run", orders=unlabelled)
    new = convert(comm, tmp_path, "s.toml --like run --no-outcomes", orders=blank)
    assert (new["x"]["orders"][:].tolist(), new["y"][:].tolist()) == (rows[:1], [-1])

    for factor in (1, 1000, 0.001):
        scaled = f"day,user,pages\n2020-01-01,ann,{factor}\n2020-01-02,bob,{3 * factor}\n"
        new = convert(comm, tmp_path, "s.toml --like run", orders=orders([1, 2]), visits=scaled)
        assert ("are far from the run's" in new["said"]) == (factor != 1)

    convert(comm, tmp_path, "s.toml", orders=orders().replace(",2,b", ",3,b"), visits=visits)
    now = conversions.read_conversion(comm, tmp_path / "out")
    assert "the features of orders" in conversions.difference(trained, now)
    for files, message in [
        ({"visits": VISITS.replace("pages", "clicks")}, "'pages' must name one of the columns"),
        ({"visits": "day,user,pages\n2020-01-01,ann,$3\n"}, "trained on numbers"),
        ({"visits": VISITS, "s": schema.replace("2 days", "1 day")}, "in its delay"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(comm, tmp_path, "s.toml --like run", **files)


@pytest.mark.ranks(2)
def test_tables_need_no_features_for_a_run_that_reads_none(comm, tmp_path):
    convert(comm, tmp_path, "s.toml", s=SCHEMA, orders=orders(), visits=VISITS)
    trained = conversions.read_conversion(comm, tmp_path / "out").without_features()
    conversions.keep_conversion(comm, trained, tmp_path / "run")
    bare = "day,user\n2020-02-01,ann\n"
    convert(comm, tmp_path, "s.toml --like run", orders=bare, visits=bare)
    now = conversions.read_conversion(comm, tmp_path / "out")
    assert conversions.difference(trained, now) is None


@pytest.mark.ranks(1, 2)
def test_lists_like_a_run(comm, tmp_path):
    files = {"e": "from,to\n5,7\n", "n": "id,f,g,label\n5,1,2,b\n7,3,4,c\n9,5,6,a\n"}
    old = convert(comm, tmp_path, "e --relabel --undirected --features n --labels n", **files)
    trained = keep(comm, tmp_path, old)
    files = {"e": "from,to\nx,7\n7,9\n", "n": "g,id,f,label\n4,7,3,c\n6,9,5,z\n8,x,7,\n"}
    for labels in ("", "--labels n"):
        new = convert(
            comm, tmp_path, f"e --text-ids --like run --features n --x-id id {labels}", **files
        )
        assert (new["x"][:].tolist(), new["graph"].num_edges) == ([[3, 4], [5, 6], [7, 8]], 4)
        assert new["classes"] == ["a", "b", "c"]
    assert (new["y"][:].tolist(), "such as 'z'" in new["said"]) == ([2, -1, -1], True)
    now = conversions.read_conversion(comm, tmp_path / "out", new["graph"])
    assert conversions.difference(trained, now) is None
    assert conversions.trained_nodes(trained, now, None, np.arange(3)).tolist() == [1, 2, -1]
    with pytest.raises(ValueError, match="differs from the run's data in --undirected"):
        convert(comm, tmp_path, "e --text-ids --like run --features n --x-id id --no-undirected")
    with pytest.raises(ValueError, match="does not say how its data was encoded"):
        convert(comm, tmp_path, "e --like out")

    triples = "head,relation,tail\n1,likes,2\n2,knows,1\n"
    old = convert(comm, tmp_path, "e --typed", e=triples)
    keep(comm, tmp_path, old)
    new = convert(comm, tmp_path, "e --like run", e=triples.replace("knows", "likes"))
    assert new["graph"].edge_types == old["graph"].edge_types
    with pytest.raises(ValueError, match="its types of edge"):
        convert(comm, tmp_path, "e --like run", e=triples.replace("knows", "owns"))


@pytest.mark.ranks(1, 2)
def test_ids_are_neither_merged_nor_respelled(comm, tmp_path):
    def ids(content, arguments="e --time t"):
        found = convert(comm, tmp_path, arguments, e=content)
        if "ids" not in found:
            return found["graph"].original_ids(range(found["graph"].num_nodes)).tolist()
        table = found["ids"]["node"]
        return conversions.ids_of_nodes(table, np.arange(len(table))).tolist()

    def text(*pairs):
        return "src,dst,t\n" + "".join(f"{a},{b},1\n" for a, b in pairs)

    big, key = 12345678901, b"\xff" + bytes(15)
    uuids = pa.array([key], pa.uuid())
    for content, wanted in [
        (text(("+49", "49"), ("049", "12E3")), ["+49", "049", "12E3", "49"]),
        (text((7, "8.0"), (8, "7.00")), [7, 8]),
        (text((2**63, 1)), ["1", str(2**63)]),
        (pa.table({"src": [big], "dst": [float(big)], "t": [1.0]}), [big]),
        (pa.table({"src": ["7"], "dst": [7.0], "t": [1]}), ["7"]),
        (
            pa.table({"src": uuids, "dst": uuids, "t": [1]}),
            ["ff000000-0000-0000-0000-000000000000"],
        ),
    ]:
        assert ids(content) == ids(content, "e --relabel") == wanted
    for content, message in [
        (text((1, 2), (3, 4), ("NULL", 5)), "line 4: 'NULL'.*--text-ids"),
        (text((1, 2), (3, 4), ("Total", 5)), "line 4: 'Total'.*--text-ids"),
        (text((1, 2), (3, 4), ("1.23457E+11", 5)), "line 4.*lost its last digits"),
        (pa.table({"src": [2.0**60], "dst": [1], "t": [1]}), "no exact integer"),
    ]:
        for arguments in ("e --time t", "e --relabel"):
            with pytest.raises(ValueError, match=message):
                ids(content, arguments)


@pytest.mark.ranks(2)
def test_a_name_that_looks_like_a_missing_value(comm, tmp_path):
    files = {"t": "c,y\nNA,None\nDE,Mild\nFR,Severe\nNA,Mild\n", "s": UNTIMED + 'column = "y"'}
    with pytest.raises(ValueError, match=r"'None' may be a class.*--no-label=''"):
        convert(comm, tmp_path, "s.toml", **files)
    with pytest.raises(ValueError, match=r"'NA' in 'c' may be a name.*missing = \[\]"):
        convert(comm, tmp_path, "s.toml --no-label=")
    for marks, countries in (("[]", 3), ('["NA"]', 2)):
        schema = files["s"].replace("[target]", f"missing = {marks}\n[target]")
        found = convert(comm, tmp_path, "s.toml", s=schema)
        assert (found["graph"].num_nodes["c"], len(found["classes"])) == (countries, 3)
    schema = UNTIMED + "column = 'y'\nyes = ['\\N']"
    found = convert(comm, tmp_path, "s.toml", s=schema, t="c,y\n1,1\n1,\\N\n2,\n")
    assert found["y"][:].tolist() == [0, 1, -1]
