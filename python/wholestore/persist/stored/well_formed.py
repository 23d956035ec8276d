"""Checks of what a manifest or a server describes, since a checksum only rules out accidents.

A value of the wrong type raises whatever Python does, which the callers explain.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wholestore.checks import one_of, seed_bits, whole_number
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.topology import Topology
from wholestore.memory.row_format import check_dtype
from wholestore.persist.stored.history import KINDS, tensors_in
from wholestore.persist.stored.logs import fits_its_files
from wholestore.persist.stored.values import ARRAY_TAGS, decode
from wholestore.table.front.whole_tensor import read_local
from wholestore.table.ids.usage import MOST_USES, POLICIES

_IDS, _INT64 = (torch.int32, torch.int64), (torch.int64,)
_GRAPH_DTYPES = {
    "offsets": _INT64,
    "sources": _IDS,
    "edge_ids": _IDS,
    "weights": (torch.float32,),
    "times": _INT64,
}


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InvalidValueError(f"it is malformed: {otherwise}")


def checked_size(array: str, dtype: str, shape: Sequence[int]) -> int:
    """In bytes. A dtype that this torch lacks counts as one, and is refused only if it is read."""
    known = vars(torch).get(dtype)
    require(isinstance(dtype, str) and isinstance(shape, list), f"{array} has no dtype or shape")
    sizes = [whole_number(f"a size of {array}", size, 0, 2**48) for size in shape]
    require(math.prod(filter(None, sizes)) < 2**60, f"{array} has the shape {sizes}")
    return math.prod(sizes) * (check_dtype(known).itemsize if isinstance(known, torch.dtype) else 1)


def check_objects(objects: Mapping[str, Any], shape_of: Callable[[str], Sequence[int]]) -> None:
    def fetch(tag: str, array: str) -> object:
        require(tag in ARRAY_TAGS, f"{tag!r} is no tag")
        require(shape_of(array) or tag != "table", f"the table {array} has no rows")
        return object()

    for name, entry in objects.items():
        for copy in (entry, *entry.get("other_ranks", ())):
            require(isinstance(copy["kind"], str), f"{name} has no kind")
            decode(copy["value"], fetch)


def check_arrays(arrays: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    """Every row must lie in one part, or it would be read as whatever the memory held."""
    sizes = {file: whole_number("a file's size", entry["bytes"]) for file, entry in files.items()}
    for file, entry in files.items():
        original = entry.get("original", [0, 0])
        require(list(map(type, original)) == [int, int], f"the original of {file} is {original}")
        if "checksums" in entry:
            whole_number(
                f"the place of {file}'s checksums", entry["checksums"]["offset"], 1, sizes[file]
            )
    for array, entry in arrays.items():
        size, rows = checked_size(array, entry["dtype"], entry["shape"]), [*entry["shape"], 1][0]
        parts, changes = entry["parts"], entry.get("changes", [])
        require(type(parts) is type(changes) is list, f"the parts of {array} are no list")
        for piece in (*parts, *changes):
            start, end = (whole_number(f"a row of {array}", row, 0, rows) for row in piece["rows"])
            origin = whole_number(f"an origin of {array}", piece.get("origin", start), -(2**48))
            require(piece["file"] in sizes, f"{array} lies in a file that it does not list")
            require(origin <= start < end, f"a part of {array} has the rows {start} to {end}")
        for change in changes:
            whole_number(f"a count of {array}", change["count"], 1)
            require({"ids", "origin"} <= change.keys(), f"a change of {array} has no ids")
        require(not any("ids" in part for part in parts), f"a part of {array} has ids")
        spans = sorted(part["rows"] for part in parts)
        joined = [0, *(end for _, end in spans)] == [*(start for start, _ in spans), rows]
        if "log" in entry:
            row_bytes = checked_size(array, entry["dtype"], entry["shape"][1:])
            require(fits_its_files(entry, row_bytes, files), f"{array} does not fit its files")
        else:
            require(
                joined or not (size or spans), f"the parts of {array} do not hold each row once"
            )
            held = sum(sizes[file] for file in {part["file"] for part in parts})
            require(size <= held, f"{array} is larger than its files")
        if (first := entry.get("same_as")) is not None:
            alike = all(arrays[first].get(f) == entry.get(f) for f in ("dtype", "shape", "codec"))
            require(alike, f"{array} is not the same as {first}")
        _check_history(array, entry, sizes)
        if "keyed" in entry:
            _check_keys(array, entry["keyed"], rows, arrays)


def _check_history(array: str, entry: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    for tensor in tensors_in(entry):
        require(
            tensor["file"] in sizes, f"the history of {array} lies in a file that is not listed"
        )
    for step in entry.get("history", ()):
        require(isinstance(step["since"], str), f"a step of {array} has no mark")
        for piece in (piece for kind in KINDS for piece in step[kind]):
            whole_number(f"a count of {array}", piece["count"], 1, sizes[piece["ids"]["file"]])
            if "keyed" in entry:
                savers = len(entry["keyed"]["held"]["counts"])
                whole_number(f"a rank of {array}", piece["rank"], 0, savers - 1)


def check_key_rules(keyed: Mapping[str, Any]) -> None:
    if keyed["capacity"] is not None:
        whole_number("capacity", keyed["capacity"], 1)
    one_of("evict", keyed["evict"], POLICIES)
    whole_number("admit_after", keyed["admit_after"], 1, MOST_USES)
    seed_bits(keyed["seed"])


def _check_keys(array: str, keyed: Mapping[str, Any], rows: int, arrays: Mapping[str, Any]) -> None:
    check_key_rules(keyed)
    whole_number("the clock", keyed["clock"])
    whole_number("the uses since aging", keyed.get("uses_since_aging", 0))
    for keys in [keyed[which] for which in ("held", "waiting") if which in keyed]:
        count = sum(whole_number("a count of keys", count) for count in keys["counts"])
        layouts = [(arrays[a]["dtype"], arrays[a]["shape"]) for a in keys["arrays"].values()]
        fits = "keys" in keys["arrays"] and all(found == ("int64", [count]) for found in layouts)
        require(fits, f"the keys of {array} are not as many as it counts")
    require(sum(keyed["held"]["counts"]) == rows, f"{array} has not a key for each row")


def check_graph(topology: Topology) -> None:
    """This rank's share. Kernels follow its offsets and sources without a check."""
    for nodes in topology.nodes:
        whole_number("a number of nodes", nodes.size)
        times = nodes.times
        fits = times is None or (times.shape, times.dtype) == ((nodes.size,), torch.int64)
        require(fits, "a graph's times are not one for each node")
    for _, source, target, csc in topology.edges:
        for name, table in csc.tables().items():
            fits = name not in _GRAPH_DTYPES or (
                table.ndim == 1 and table.dtype in _GRAPH_DTYPES[name]
            )
            require(fits, f"a graph's {name} are {list(table.shape)} of {table.dtype}")
        sources, degrees = read_local(csc.sources), csc.local_degrees()
        fits = csc.nodes == topology.nodes[target].size and int(degrees.sum()) == len(sources)
        require(fits and (degrees >= 0).all(), "a graph's offsets do not fit its edges")
        check_nodes("a graph's sources", sources, topology.nodes[source].size)
