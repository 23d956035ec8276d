from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import TableView

class Hop:
    def __init__(
        self,
        backend: Backend,
        nodes: Tensor,
        ranges: Tensor,
        first_position: int,
        fanout: int,
        replace: bool,
        weights: TableView | None = None,
    ) -> None: ...
    def count_picks(self, offsets: Tensor) -> None: ...
    def pick_edges(
        self, seed: int, subsequence: int, offsets: Tensor, edges: Tensor, centres: Tensor
    ) -> None: ...

def relabel(
    backend: Backend,
    nodes: Tensor,
    known: int,
    graph_nodes: int,
    neighbours: Tensor,
    positions: Tensor,
    total: Tensor,
) -> None: ...
def induce(
    backend: Backend,
    nodes: Tensor,
    sets: Tensor,
    starts: Tensor,
    ranges: Tensor,
    sources: TableView,
    offsets: Tensor,
    edges: Tensor | None = None,
) -> None: ...
def draw_below(count: int, seed: int, subsequence: int, indices: Tensor) -> None: ...
def permute(count: int, seed: int, subsequence: int, first: int, out: Tensor) -> None: ...
