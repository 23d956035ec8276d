import gzip
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wholestore as ws
from support.graphs import edges_of, sorted_edges, weights_of
from support.values import shared_file
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.edges.read import open_edges
from wholestore.formats.text import lines
from wholestore.graph.from_file import GrowingColumn
from wholestore.graph.graph import csc_of

EDGES = [(3, 1), (0, 12), (12, 3), (7, 7), (3, 1), (1000, 0)]
ARRAY = np.array(EDGES)


def text(row="{},{}", before="", after="", end="\n"):
    return (before + "".join(row.format(*edge) + "\n" for edge in EDGES) + after).replace("\n", end)


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def parquet(**columns):
    return saved(lambda stream: pq.write_table(pa.table(columns), stream, row_group_size=4))


def read(tmp_path, content, parts=1, **options):
    path = tmp_path / "edges"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    file = open_edges(path, EdgeOptions(**options).checked())
    blocks = [block for part in range(parts) for block in file.read(part, parts)]
    ends = [tuple(edge) for block in blocks for edge in block.ends.T.tolist()]
    return (ends, [w for b in blocks for w in b.weights.tolist()]) if "weight" in options else ends


SAME_EDGES = {
    "plain": text(),
    "no last newline": text().strip(),
    "header": text(before="id_1,id_2\n"),
    "header with the target first": text("{1},{0}", "Target,Source\n"),
    "title": text(before="Export of 3 May 2024\n\nsrc,dst\n"),
    "title of a spreadsheet": text(before="Edges,\n,\na,b\n", after=",\n,\n"),
    "title of two words": text("{} {}", "Edge list\nfrom to\n"),
    "title of many words": text("{} {}", "Who follows whom on the site\n"),
    "names of absent columns": text("{1} {0}", "dst src weight\n"),
    "title with an open quote": text(before='"Edges of May\n'),
    "open quote above quotes": text('"{}";"{}"', 'Export;"May\n"src";"dst"\n'),
    "open quote between spaces": text("{} {}", 'The graph "May, by day\n'),
    "separator hint": text("{};{}", "sep=;\n"),
    "comments": text("{}\t{}\n% more", "# Nodes: 5 Edges: 6\n# FromNodeId\tToNodeId\n", "# end"),
    "trailing comments": text("{} {}  # 1 2"),
    "mark and CRLF": text(before="\ufeff", end="\r\n"),
    "mark and header": text(before="\ufeffsrc,dst\n"),
    "CR": text(before="a,b\n", end="\r"),
    "UTF-16": text("{}\t{}", "a\tb\n", end="\r\n").encode("utf-16"),
    "Latin-1 title": text(before="Données\n").encode("latin-1"),
    "semicolons": text("{},0;{},0", "von;nach\n"),
    "bars": text("{}|{}"),
    "spaces": text("  {}   \t{} "),
    "padded": text(" {} , {} ,"),
    "blank rows": text("{},{}\n  \n", "\n"),
    "quotes": text('"{}","{}"', '"src","dst"\n'),
    "floats": text("{}.0,{:.2f}"),
    "three decimals": text("{:.3f},{:.3f}"),
    "savetxt": saved(np.savetxt, ARRAY),
    "exponents": text().replace("1000", "1e+03"),
    "index of pandas": ",0,1\n" + "".join(f"{i},{a},{b}\n" for i, (a, b) in enumerate(EDGES)),
    "other columns": text('"x, y",{},likes,{}', "note,head,relation,tail\n"),
    "times": text("{} {} 1700000000"),
    "networkx": text("{} {} {{}}"),
    "gzip": gzip.compress(text("{}\t{}", "# SNAP\n", end="\r\n").encode()),
    "npy": saved(np.save, ARRAY.astype(">u2")),
    "npy across": saved(np.save, np.ascontiguousarray(ARRAY.T)),
    "npy transposed": saved(np.save, ARRAY.T.astype(float)),
    "npy in Fortran order": saved(np.save, np.asfortranarray(ARRAY)),
    "npz of PyG": saved(np.savez_compressed, edge_index=ARRAY.T, x=np.ones(3)),
    "npz of two": saved(np.savez, dst=ARRAY[:, 1], src=ARRAY[:, 0].astype(np.int32)),
    "Parquet": parquet(time=range(6), target=ARRAY[:, 1], source=ARRAY[:, 0] * 1.0),
}


@pytest.mark.parametrize("name", SAME_EDGES)
def test_files_as_people_save_them(tmp_path, name):
    for parts in (1, 2, 7):
        assert read(tmp_path, SAME_EDGES[name], parts) == EDGES


def test_blocks_and_parts_may_end_anywhere(tmp_path, monkeypatch):
    rng = random.Random(0)
    edges = [(rng.randrange(10**6), rng.randrange(10)) for _ in range(300)]
    rows = "".join(f"{a},{b}\r\n" + rng.choice(["", "", "\r\n", "# é\n"]) for a, b in edges)
    for pack in (str.encode, lambda content: gzip.compress(content.encode())):
        for size, parts in ((1, 3), (17, 5), (500, 64)):
            monkeypatch.setattr(lines, "BLOCK_BYTES", size)
            assert read(tmp_path, pack(rows), parts) == edges
            with pytest.raises(ValueError, match=f"line {rows.count(chr(10)) + 1}: 'x'"):
                read(tmp_path, pack(rows + "1,x"), parts)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (text("{},{},0.5", "a,b,Weight\n"), {"weight": "weight"}),
        (text("{};{};0,5"), {"weight": 2}),
        (text("5e-1 {} {}", "# w a b\n"), {"weight": "w"}),
        (text("9,{1},.5,{0}"), {"weight": -2, "columns": (3, 1)}),
        (saved(np.save, np.c_[ARRAY, [0.5] * 6]), {"weight": 2}),
        (saved(np.savez, e=ARRAY.T, w=[0.5] * 6), {"weight": "w", "key": "e"}),
        (parquet(w=[0.5] * 6, a=ARRAY[:, 0], b=ARRAY[:, 1]), {"weight": "w"}),
    ],
    ids=range(7),
)
def test_weights(tmp_path, content, options):
    assert read(tmp_path, content, 2, **options) == (EDGES, [0.5] * 6)


RELABEL = {"relabel": True}
REFUSED = [
    (text(after="5\n"), {}, "line 7: '5' has 1 fields"),
    (text(after="(6 rows)\n"), {}, "line 7.*footer; delete that line"),
    (text(after="5,6,7\n"), {}, "line 7: '5,6,7' has 3 fields"),
    (text(after="5,\n"), {}, "line 7: an id is empty"),
    (text(before="5\n"), {}, "line 1"),
    (text(before="1O,2\n"), {}, "line 1: '1O' is not an integer"),
    (text(before="a,b\n", after="a,b\n"), {}, "line 8: 'a'"),
    (text(before="a,b\nnan,1\n"), {}, "line 2: 'nan'"),
    (text(before="a,b\n#REF!,1\n"), {}, "line 2: '#REF!'"),
    (text(after="3.5,1\n"), {}, "line 7: '3.5' is not an integer"),
    (text(after="nan,1\n"), {}, "line 7: 'nan'"),
    (text("{};{}", after="1.000;2\n"), {}, "line 7.*thousands"),
    (text(after="1.23457E+11,2\n"), RELABEL, "line 7.*lost its last digits"),
    (text(after='"1,2\n3,4"\n'), {}, "line 7.*quote"),
    (text(before='"1,2\n'), {}, "line 1.*quote"),
    ('from,to\n"ann,bob\ncat,dan\n', RELABEL, "line 2.*quote"),
    (text(after="\n# note\n-1,2\n"), {}, "line 9: the id -1 is negative"),
    (text(), {"num_nodes": 1000}, "line 6: the id 1000 is out of range"),
    (text(after=f"{2**62},1\n"), {}, "line 7.*relabel=True"),
    (text(after="9" * 20 + ",1\n"), {}, "line 7.*64 bits"),
    (text(after="x,1\n"), RELABEL, "line 7.*relabel='text'"),
    (text() * 100 + "007,1\n", RELABEL, "line 601.*leading zeros"),
    ("ann,bob\ncat,dan\n", {}, "line 2.*relabel=True"),
    ("ann,bob\ncat,dan\n", RELABEL, "line 1.*header=True or header=False"),
    ("from,to\na,b\n#tag,c\n", RELABEL, "line 3.*comment or a row"),
    ("from,to\n" + "a" * 1025 + ",b\n", RELABEL, "line 2.*1025 bytes"),
    ("0,5,6\n1,7,8\n2,9,9\n", {}, r"columns=\(1, 2\)"),
    (text("1,{},{}", "time,a,b\n"), {}, "choose with columns="),
    (text(), {"columns": ("a", "b")}, "no header"),
    (text("{},{},1", after="1,2,\n"), {"weight": 2}, "line 7: the weight is nan"),
    (text("{};{};1,250"), {"weight": 2}, "line 1.*decimals or thousands"),
    ("1\n2\n", {}, "line 1.*a source and a target"),
    ("%%MatrixMarket matrix\n3 3 1\n1 2 1\n", {}, "Matrix ?Market"),
    (gzip.compress(text().encode())[:-9], {}, "cut short"),
    (b"\x00\x01\x02", {}, "neither text"),
    (saved(np.save, [[0, 1], [2, 3]]), {}, "2 x 2"),
    (saved(np.save, ARRAY[0]), {}, r"\(2, E\)"),
    (saved(np.save, ARRAY / 2), {}, "edge 0: the id 1.5"),
    (saved(np.save, ARRAY.astype(np.float32) + 2**24), {}, "no exact integer in float32"),
    (saved(np.savez, src=[1], dst=[1, 2]), {}, "dst must have a value for each of 1 edges"),
    (parquet(a=[1, None], b=[1, 2]), {}, "null in row 1"),
    (parquet(a=["x"], b=["y"]), {}, "relabel=True"),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_malformed_or_ambiguous_is_refused(tmp_path, content, options, message):
    with pytest.raises(ws.WholeStoreError, match=f"edges: .*{message}"):
        read(tmp_path, content, 2, **options)


NAMES = [("Zoë", "New York"), ("007", "7"), ("a,b", "Zoë"), ("7", "#1")]
SPARSE = [(-(2**63), 5), (2**63 - 1, -3), (5, 2**40)]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("kind", ["chunked", "distributed"])
def test_relabel_keeps_the_map_back(comm, tmp_path, kind):
    many = [(f"user{i * i % 97}", f"user{i}") for i in range(500)]
    for content, edges in (
        ("from,to\n" + "".join(f'"{a}","{b}"\n' for a, b in NAMES), NAMES),
        (parquet(a=[a for a, _ in NAMES], b=[b for _, b in NAMES]), NAMES),
        ("".join(f"{a} {b}\n" for a, b in many), many),
        ("".join(f"{a} {b}\n" for a, b in SPARSE), SPARSE),
    ):
        path = tmp_path / f"{comm.rank}.edges"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        ws.save(tmp_path / "saved", {"g": ws.Graph.from_file(comm, path, relabel=True)})
        graph = ws.open(comm, tmp_path / "saved", memory_type=kind)["g"]
        ids = sorted({end for edge in edges for end in edge})
        assert graph.original_ids(range(graph.num_nodes)).tolist() == ids
        assert graph.find_nodes(ids[::-1]).tolist() == list(range(len(ids)))[::-1]
        src, dst = ([ids.index(end) for end in ends] for ends in zip(*edges, strict=True))
        assert edges_of(graph) == sorted_edges(src, dst)
    with pytest.raises(IndexError, match="no node has the id 6"):
        graph.find_nodes([5, 6])


@pytest.mark.backends("cpu")
def test_every_rank_gets_the_graph_or_the_error(comm, tmp_path):
    path = tmp_path / f"{comm.rank}.csv"
    path.write_text(text("{},{},2"))
    graph = ws.Graph.from_file(comm, path, weight=2, undirected=True)
    assert edges_of(graph) == sorted_edges(*ARRAY.T, undirected=True)
    assert weights_of(graph) == dict.fromkeys(range(6), 2)
    path.write_text(text(after=f"{10**13},1\n"))
    with pytest.raises(MemoryError, match=r"rank 1.*line 7.*relabel=True"):
        ws.Graph.from_file(comm, path)
    path.write_text("src,dst\n")
    with pytest.raises(ValueError, match="holds no edge"):
        ws.Graph.from_file(comm, path)
    assert ws.Graph.from_file(comm, path, num_nodes=3).num_edges == 0


def test_real_graphs(pool):
    git, routers = shared_file("git_edges.csv"), shared_file("as20graph.txt")

    def check(comm):
        graph = ws.Graph.from_file(comm, git, undirected=True)
        degrees = ws.NeighborSampler(graph, [-1]).one_hop(range(37_700)).offsets.diff()
        assert (graph.num_nodes, graph.num_edges, degrees.max()) == (37_700, 578_006, 9458)
        graph = ws.Graph.from_file(comm, routers, relabel=True)
        assert (graph.num_nodes, graph.num_edges) == (6474, 26_467)
        by_id = [edge[:2] for edge in sorted(edges_of(graph), key=lambda edge: edge[2])]
        assert (graph.original_ids(by_id) == np.loadtxt(routers, np.int64)).all()

    pool.run(check, "cpu", 3)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("undirected", [False, True])
def test_edges_are_released_only_once_they_are_placed(comm, tmp_path, undirected):
    ends = np.random.default_rng(0).integers(1000, size=(1_200_000, 3))
    np.save(path := tmp_path / f"{comm.rank}.npy", ends)
    read = ws.Graph.from_file(comm, path, weight=2, undirected=undirected)
    given = ws.Graph.from_edges(comm, *ends.T[:2], weight=ends[:, 2], undirected=undirected)
    for name, table in csc_of(read).tables().items():
        assert table.local().equal(csc_of(given).tables()[name].local())


def test_a_column_widens_for_a_late_large_id():
    column = GrowingColumn(np.int32)
    for values in ([5] * 3000, [], [2**31]):
        column.add(np.array(values, int))
    assert column.joined(column.dtype).tolist() == [5] * 3000 + [2**31]
