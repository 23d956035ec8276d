"""An opened list of edges, in whatever format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from wholestore.formats.edges.options import EdgeBlock


@dataclass
class EdgeFile:
    read: Callable[[int, int], Iterator[EdgeBlock]]  # one of so many parts, in the file's order
    summary: str  # its format, and what was taken for what
    num_nodes: int | None = None  # where the file tells
