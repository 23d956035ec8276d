from torch import Tensor

from wholestore.bindings.backend import Backend

class Hop:
    def __init__(
        self,
        backend: Backend,
        nodes: Tensor,
        ranges: Tensor,
        first_position: int,
        fanout: int,
        replace: bool,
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
def count_edges(first_node: int, targets: Tensor, degrees: Tensor) -> None: ...
def place_edges(
    first_node: int,
    sources: Tensor,
    targets: Tensor,
    first_id: int,
    cursors: Tensor,
    columns: Tensor,
    edge_ids: Tensor,
) -> None: ...
def permute(count: int, seed: int, subsequence: int, first: int, out: Tensor) -> None: ...
