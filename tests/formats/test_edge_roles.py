"""Files that could be read in another way: each gives the right edges, or names an option."""

import bz2
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch

import wholestore as ws
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.edges.read import open_edges
from wholestore.formats.text import lines

RELABEL = {"relabel": True}
ENDS = {"columns": (0, 1)}
RING = [(5, 6), (6, 7), (7, 5)]
PATH = [(0, 1), (1, 2)]
MATRIX = "0 1 1\n0 0 1\n1 0 0"
MATRIX_EDGES = [(0, 1), (0, 2), (1, 2), (2, 0)]
ACCENTS = [("Zoë", "€uro"), ("€uro", "Zoë")]


def saved(save, *arguments):
    save(stream := io.BytesIO(), *arguments)
    return stream.getvalue()


def sparse(kind):
    matrix = scipy.sparse.coo_array(([0.5, 2], ([0, 1], [1, 2])), (5, 5))
    return saved(scipy.sparse.save_npz, matrix.asformat(kind))


def read(path, content=None, parts=2, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    file = open_edges(path, EdgeOptions(**options).checked())
    blocks = [block.ends for part in range(parts) for block in file.read(part, parts)]
    blocks = [np.char.decode(ends) if ends.dtype.kind == "S" else ends for ends in blocks]
    return [tuple(edge) for ends in blocks for edge in ends.T.tolist()], file


CLEAR = {
    "index of pandas, with tabs": ("\tsrc\tdst\n0\t5\t6\n2\t6\t7\n3\t7\t5", {}, RING),
    "the same, from 0": ("\ta\tb\n0\t5\t6\n1\t6\t7\n2\t7\t5", {}, RING),
    "row names of R": ('"a" "b"\n"1" 5 6\n"3" 6 7\n"4" 7 5\n', {}, RING),
    "names with spaces": ("target id\tsource id\n6\t5\n7\t6\n5\t7", {}, RING),
    "a word among numbers": ("a,b,c\n0,1,x\n1,2,3", {"header": True, "columns": (0, 1)}, PATH),
    "a gap first": ("from,to,w\na,b,NA\nc,d,1\nd,c,2", RELABEL, [*map(tuple, ("ab", "cd", "dc"))]),
    "a row of units": ("dst,src\n-,-\n6,5\n7,6\n5,7", {}, RING),
    "triples": ("5\tlikes\t6\n6\tknows\t7\n7\tlikes\t5", {}, RING),
    "triples, relabelled": ("5\tlikes\t6\n6\tknows\t7\n7\tlikes\t5", RELABEL, RING),
    "triples of words": ("a r b\nb r c\n", RELABEL, [("a", "b"), ("b", "c")]),
    "ratings of words": ("5,ann,3\n6,bob,4\n", RELABEL, [("5", "ann"), ("6", "bob")]),
    "numbered names": ("gene1,gene2\na,b\n", RELABEL, [("a", "b")]),
    "numbered ids": ("n1,n2\nn2,n3\n", RELABEL, [("n1", "n2"), ("n2", "n3")]),
    "a hash in names": (
        "src,dst\nAnn,Issue # 4\nBob,Issue # 5",
        RELABEL,
        [("Ann", "Issue # 4"), ("Bob", "Issue # 5")],
    ),
    "a remark after a number": ("0,1 # first, of two\n1,2\n", {}, PATH),
    "start and end": ("road,end,start\n9,1,0\n8,2,1", {}, PATH),
    "ids of two kinds, apart": ("user,item\n0,2\n1,3", {}, [(0, 2), (1, 3)]),
    "colons in names": ("a::b a::c\na::c a::b", RELABEL, [("a::b", "a::c"), ("a::c", "a::b")]),
    "ratings": (
        "1::190::5::978300760\n" * 2 + "1::11::3::978300761",
        {},
        [(1, 190)] * 2 + [(1, 11)],
    ),
    "two roles of one kind": ("sender,receiver\n0,1\n1,2", {}, PATH),
    "fewer names than fields": ("dst,src,rest\n1,0,.5,.5\n2,1,.5,.5", {}, PATH),
    "units under a few": ("dst,src,w,on\n,,$,\n1,0,.5,x\n2,1,.5,x", {}, PATH),
    "a last column that is mostly empty": ("from,to,c\na,b,\n", RELABEL, [("a", "b")]),
    "the same, under a title": ("Ours\nfrom,to,c\na,b,\na,b,\n", RELABEL, [("a", "b")] * 2),
    "years as names": ("dst,src,2020\n1,0,7\n2,1,8", {}, PATH),
    "a mark inside ids": (
        "from,to\na,b?q=1;r=2\nc,b?q=2;r=2\n",
        RELABEL,
        [("a", "b?q=1;r=2"), ("c", "b?q=2;r=2")],
    ),
    "a space before quotes": ('from, to\n"a, b", "c, d"\n', RELABEL, [("a, b", "c, d")]),
    "a space after commas": ("Edges of May\n0, 1\n1, 2\n", {}, PATH),
    "a space in times": ("Edges\n0,1,2020-01-11 10:00\n1,2,2020-01-20 10:00\n", {}, PATH),
    "commas between tabs": ("from\tto\nA, b\tC, d\n", RELABEL, [("A, b", "C, d")]),
    "decimal commas between spaces": ("0 1 0,5\n1 2 0,25\n", {}, PATH),
    "a gap in the first row": (
        "a,b,\nb,c,x\nb,c,x\n",
        RELABEL | ENDS,
        [*map(tuple, ("ab", "bc", "bc"))],
    ),
    "tabs and spaces": ("0\t1\n1 2\n2\t0\n", {}, [*PATH, (2, 0)]),
    "another separator": ("0~1\n1~2", {"separator": "~"}, PATH),
    "numbers in a title": ("3 2\n0 1\n1 2", {"skip_rows": 1}, PATH),
    "two very long rows": (
        saved(np.savetxt, np.ones((2, 40_000)), "%d"),
        {"layout": "columns"},
        [(1, 1)] * 40_000,
    ),
    "two colons": ("0::1::0.5\n1::2::0.5\n", {}, PATH),
    "a cell of two lines": ('src,dst,note\n0,1,"a\n7,7,b"\n1,2,c\n', {}, PATH),
    "inches": ('src,dst,note\n0,1,5" pipe\n1,2,c\n', {}, PATH),
    "bzip2": (bz2.compress(b"0 1\n1 2\n"), {}, PATH),
    "zstd": (pa.compress(b"0 1\n1 2\n", "zstd", asbytes=True), {}, PATH),
    "Windows-1252": ("Zoë,€uro\n€uro,Zoë\n".encode("cp1252"), RELABEL, ACCENTS),
    "UTF-16, high byte first": ("\ufeffZoë,€uro\n€uro,Zoë".encode("utf-16-be"), RELABEL, ACCENTS),
    "two rows": ("5 6 7\n6 7 5", {"layout": "columns"}, RING),
    "a matrix": (MATRIX, {"layout": "matrix"}, MATRIX_EDGES),
    "a list that is like a matrix": (MATRIX, {"columns": (0, 1)}, [(0, 1), (0, 0), (1, 0)]),
    "a matrix in npy": (
        saved(np.save, np.loadtxt(io.StringIO(MATRIX))),
        {"layout": "matrix"},
        MATRIX_EDGES,
    ),
    "2 x 2": (saved(np.save, [[0, 1], [2, 3]]), {"layout": "columns"}, [(0, 2), (1, 3)]),
    "a saved tensor": (saved(lambda file: torch.save(torch.tensor(RING).T, file)), {}, RING),
}


@pytest.mark.parametrize("name", CLEAR)
def test_clear_files_are_read_without_a_word(tmp_path, name):
    content, options, edges = CLEAR[name]
    assert read(tmp_path / "edges", content, **options)[0] == edges


LATE = ("from,to\n" + "ann,bob\n" * 140_000 + "ann,José\n").encode("cp1252")
DOUBTFUL = [
    ("0,5,6\n2,6,7\n3,7,5", {}, {"columns": (0, 1)}, [(0, 5), (2, 6), (3, 7)]),
    ("5\t0\t6\n6\t1\t7\n7\t0\t5", {}, {"columns": (0, 1)}, [(5, 0), (6, 1), (7, 0)]),
    ("0 1 2 3\n1 2 3 0", {}, {"layout": "columns"}, [*PATH, (2, 3), (3, 0)]),
    ("0 2 0\n0 0 3\n0 0 0", {}, {"layout": "matrix"}, PATH),
    ("gene1,gene2\ngene7,gene8", RELABEL, {"header": True}, [("gene7", "gene8")]),
    ("item,user\n0,1\n2,3", {}, {"columns": ("user", "item")}, [(1, 0), (3, 2)]),
    ("user,item\n0,0\n0,1", {}, {"columns": ("user", "item")}, [(0, 0), (0, 1)]),
    ("author,paper\n0,1\n1,2", {}, {"columns": ("author", "paper")}, PATH),
    ("a,b,from,to\n7,8,0,1\n8,9,1,2", {}, {"columns": ("a", "b")}, [(7, 8), (8, 9)]),
    ("day,a_id,b_id,price\n1,0,1,.5\n1,1,2,.5", {}, {"columns": ("a_id", "b_id")}, PATH),
    ("name\nAl Ray\nAl Lee", RELABEL, {"header": False}, [("Al", "Ray"), ("Al", "Lee")]),
    ("target node source node\n0 1\n1 2", {}, {"header": False}, PATH),
    ("On 3 May,2024\n\n00,01\n01,02", RELABEL, {"skip_rows": 1}, [("00", "01"), ("01", "02")]),
    ("by,Ann\na,b\n0,1\n1,2", {}, {"skip_rows": 1}, PATH),
    ("a|x,b\nb,a|x\n", RELABEL, {"separator": ","}, [("a|x", "b"), ("b", "a|x")]),
    (LATE, RELABEL, {"encoding": "windows-1252"}, [("ann", "bob")] * 140_000 + [("ann", "José")]),
    ("0,1\n1,2".encode("utf-16-le"), {}, {"encoding": "utf-16-le"}, PATH),
    (
        saved(scipy.sparse.save_npz, scipy.sparse.eye_array(2, 3, k=1)),
        {},
        {"layout": "matrix"},
        PATH,
    ),
]


@pytest.mark.parametrize("case", range(len(DOUBTFUL)))
def test_two_readings_are_refused_with_an_option_that_works(tmp_path, case):
    content, options, advice, edges = DOUBTFUL[case]
    ((name, value),) = advice.items()
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r}")):
        read(tmp_path / "edges", content, parts=1, **options)
    assert read(tmp_path / "edges", **options, **advice)[0] == edges


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MATRIX, "layout='matrix'"),
        (saved(np.savetxt, np.arange(60).reshape(2, 30)), "layout='columns'"),
        (saved(np.save, np.eye(30)), "layout='matrix'"),
        ("author,paper,start,end\n0,1,2001,2004\n1,2,2002,2005", r"times.*\('author', 'paper'\)"),
        ('src,dst,c\n0,1,"x\n1,2,"y\n2,3,z\n', "line 2.*quote"),
        ("0,1\n0x1,2\n", "line 2: '0x1' is not an integer"),
        (("1," * 2**15 + "1\n") * 2, "line 1: it has 32,769 columns, and the limit is 32,768"),
    ],
    ids=range(7),
)
def test_what_is_surely_no_such_list_is_refused(tmp_path, content, message):
    with pytest.raises(ws.WholeStoreError, match=message):
        read(tmp_path / "edges", content)


def test_cells_of_several_lines_may_lie_across_blocks(tmp_path, monkeypatch):
    rows = "".join(f'{i},{i + 1},"a\n{i},0,""b""\n"\n' for i in range(60))
    monkeypatch.setattr(lines, "BLOCK_BYTES", 50)
    found, _ = read(tmp_path / "edges", "src,dst,note\n" + rows, parts=3)
    assert found == [(i, i + 1) for i in range(60)]


def test_folders_and_globs_of_parts(tmp_path):
    for folder in ("text", "headless", "parquet"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "_SUCCESS").touch()
        (tmp_path / folder / ".part-0.crc").write_bytes(b"crc\0")
    (tmp_path / "text/part-0.csv").touch()
    for i in range(1, 12):
        (tmp_path / f"text/part-{i}.csv").write_text(f"dst,src\n{i + 1},{i}\n")
        (tmp_path / f"headless/x{i}").write_text("dst,src\n" * (i == 1) + f"{i + 1},{i}\n")
        pq.write_table(pa.table({"dst": [i + 1], "src": [i]}), tmp_path / f"parquet/p{i}.parquet")
    for path in ("text", "text/part-*.csv", "text/*", "headless", "parquet", "parquet/*"):
        for parts in (1, 4):
            assert read(tmp_path / path, parts=parts)[0] == [(i, i + 1) for i in range(1, 12)]
    for content, message in (("src,dst\n1,2", ": its columns are"), ("dst,src\n1,x", ", line 2")):
        (tmp_path / "text/part-7.csv").write_text(content)
        with pytest.raises(ValueError, match=f"text: part-7.csv{message}"):
            read(tmp_path / "text")


@pytest.mark.backends("cpu")
def test_matrices_tell_their_number_of_nodes(comm, tmp_path):
    entries = " matrix coordinate real {}\n% remark\n5 5 2\n{}"
    general = entries.format("general", "1 2 0.5\n2 3 2")
    for content, edges in [
        *((sparse(kind), PATH) for kind in ("coo", "csr", "csc")),
        *((mark + general, PATH) for mark in ("%%MatrixMarket", "%MatrixMarket", "%%matrixmarket")),
        (
            "%%MatrixMarket" + entries.format("symmetric", "2 1 0.5\n3 2 2"),
            [(0, 1), (1, 0), (1, 2), (2, 1)],
        ),
    ]:
        path = tmp_path / str(comm.rank)
        assert sorted(read(path, content)[0]) == edges
        graph = ws.Graph.from_file(comm, path, weight="data")
        assert (graph.num_nodes, graph.num_edges) == (5, len(edges))


@pytest.mark.backends("cpu")
def test_from_file_takes_the_options_of_text(comm, tmp_path):
    (path := tmp_path / str(comm.rank)).write_bytes("1~2~3\n東~西\n西~東".encode("shift-jis"))
    options = {"separator": "~", "encoding": "shift-jis", "skip_rows": 1}
    graph = ws.Graph.from_file(comm, path, relabel=True, **options)
    assert (graph.num_edges, graph.original_ids([0, 1]).tolist()) == (2, ["東", "西"])
