"""An opened list of edges, in whatever format, and the checks of each block that is read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wholestore.errors import (
    InvalidIdError,
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
)
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.tables.table import as_integers

WEIGHT_RULE = "a weight is 0, or a positive number within the range of float32"
_BLOCK_EDGES = 2**20


class EdgeBlock(NamedTuple):
    ends: np.ndarray  # 2 x edges, of int64 or of bytes
    weights: np.ndarray  # float32, and empty unless they were asked for


@dataclass
class EdgeFile:
    read: Callable[[int, int], Iterator[EdgeBlock]]  # one of so many parts, in the file's order
    summary: str  # its format, and what was taken for what
    num_nodes: int | None = None  # where the file tells


def blocks_of(
    columns: Sequence[np.ndarray], first: int, options: EdgeOptions
) -> Iterator[EdgeBlock]:
    """From the sources, the targets and perhaps the weights of the edges from `first` on."""
    for done in range(0, len(columns[0]), _BLOCK_EDGES):
        sources, targets, *weights = (column[done : done + _BLOCK_EDGES] for column in columns)
        where = functools.partial(_edge_number, first + done)
        yield checked_block([sources, targets], weights[0] if weights else None, options, where)


def _edge_number(first: int, edge: int) -> str:
    return f"edge {first + edge}"


def checked_block(
    ends: Sequence[np.ndarray],
    weights: np.ndarray | None,
    options: EdgeOptions,
    where: Callable[[int], str],
) -> EdgeBlock:
    """`where` gives the line or row of one of the block's edges, of which there is at least one."""
    ends = [ids if ids.dtype.kind == "S" else as_integers(ids, where) for ids in ends]
    if options.relabel == "text" or any(ids.dtype.kind == "S" for ids in ends):
        ends = [ids.astype("S") for ids in ends]
    both = np.stack(ends)
    if both.dtype.kind == "S" and (empty := (both == b"").any(0)).any():
        raise InvalidValueError(f"{where(int(empty.argmax()))}: an id is empty")
    if not options.relabel:
        _check_range(both, options, where)
    return EdgeBlock(both, _as_weights(np.empty(0) if weights is None else weights, where))


def _check_range(ends: np.ndarray, options: EdgeOptions, where: Callable[[int], str]) -> None:
    limit = options.most_nodes if options.num_nodes is None else options.num_nodes
    if ends.min() >= 0 and ends.max() < limit:
        return
    edge, side = np.argwhere(((ends < 0) | (ends >= limit)).T)[0]
    place = f"{where(int(edge))}: the id {ends[side, edge]}"
    if ends[side, edge] < 0:
        raise InvalidIdError(f"{place} is negative; pass relabel=True to number the ids from 0")
    if options.num_nodes is not None:
        raise InvalidIdError(f"{place} is out of range for {limit} nodes; ids count from 0")
    raise OutOfMemoryError(
        f"{place} is so large that the offsets of as many nodes cannot fit in memory; pass "
        "relabel=True to number the ids densely"
    )


def _as_weights(given: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    if given.dtype.kind not in "biuf":
        raise InvalidTypeError(f"its weights are {given.dtype}, not real numbers")
    with np.errstate(over="ignore"):
        weights = given.astype(np.float32)
    if (edge := find_bad_weight(given, weights)) is not None:
        raise InvalidValueError(f"{where(edge)}: the weight is {given[edge]}; {WEIGHT_RULE}")
    return weights


def find_bad_weight(given: np.ndarray, stored: np.ndarray) -> int | None:
    valid = (given == 0) | ((stored > 0) & (stored < np.inf))
    return None if valid.all() else int(valid.argmin())
