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
from wholestore.persist.stored.values import ARRAY_TAGS, decode
from wholestore.table.front.whole_tensor import read_local
from wholestore.table.ids.keys import MOST_USES, POLICIES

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


def check_key_rules(keyed: Mapping[str, Any]) -> None:
    if keyed["capacity"] is not None:
        whole_number("capacity", keyed["capacity"], 1)
    one_of("evict", keyed["evict"], POLICIES)
    whole_number("admit_after", keyed["admit_after"], 1, MOST_USES)
    seed_bits(keyed["seed"])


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
