from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, dtype

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import TableView

REQUEST_WORDS: int
WALKER_WORDS: int

class Relation:
    def __init__(
        self,
        offsets: TableView | None = None,
        sources: TableView | None = None,
        edge_ids: TableView | None = None,
        weights: TableView | None = None,
        times: TableView | None = None,
        first_node: int = 0,
        first_edge: int = 0,
        window: int = 0,
    ) -> None: ...
    @staticmethod
    def of_answers(rows: Tensor) -> Relation: ...
    def __bytes__(self) -> bytes: ...

class Frontier:
    def __init__(self, relation: Relation | None = None) -> None: ...
    def choosing(
        self,
        relation: int,
        fanout: int,
        state: tuple[int, int],
        replace: bool = False,
        weighted: bool = False,
        times: Tensor | None = None,
        latest: bool = False,
    ) -> Self: ...
    def over(
        self,
        nodes: Tensor,
        groups: Tensor | None = None,
        first: int = 0,
        positions: Tensor | None = None,
    ) -> Self: ...
    def within(self, ranges: Tensor, slots: Tensor | None = None, first_slot: int = 0) -> Self: ...
    def of_requests(self, requests: Tensor, count: int, relations: Tensor) -> Self: ...
    def __len__(self) -> int: ...

class SampleJob:
    def __init__(
        self,
        topology: Any,
        nodes: Sequence[tuple[Tensor, Tensor | None, list[int]]],
        groups: int,
        with_ids: bool,
        hidden: Mapping[int, Tensor],
    ) -> None: ...
    def add_step(self, hop: int, edge_list: int, frontier: Frontier, most: int) -> None: ...
    def add_hops(
        self, fanouts: Sequence[Sequence[int]], frontier_of: Callable[[int, int], Frontier]
    ) -> None: ...
    @property
    def most(self) -> list[int]: ...
    def make_room(self, room: list[int]) -> tuple[int, int, int]: ...
    def run(
        self,
        backend: Backend,
        node_words: Tensor,
        edge_words: Tensor,
        empty: Callable[[Sequence[int], dtype], Tensor],
    ) -> list[int] | None: ...
    def results(
        self, hops: int
    ) -> tuple[list[list[int]], list[int], list[list[int]], list[int]]: ...

def draw(
    backend: Backend,
    frontier: Frontier,
    rows: Tensor,
    offsets: Tensor,
    centres: Tensor | None = None,
) -> None: ...

class Walks:
    def __init__(
        self, relation: Relation, back: float, far: float, weighted: bool, seed: int
    ) -> None: ...
    def run(self, backend: Backend, starts: Tensor, out: Tensor) -> None: ...
    def set_up(self, backend: Backend, starts: Tensor, walkers: Tensor) -> None: ...
    def advance(self, backend: Backend, walkers: Tensor) -> None: ...

def address_requests(
    backend: Backend,
    parts: list[tuple[Frontier, int]],
    requests: Tensor,
    slots: Tensor,
    starts: Tensor,
) -> None: ...
def relabel(
    backend: Backend,
    known: Tensor,
    neighbours: Tensor,
    graph_nodes: int,
    nodes: Tensor,
    positions: Tensor,
    total: Tensor,
) -> None: ...
def induce(
    backend: Backend,
    nodes: Tensor,
    sets: Tensor,
    starts: Tensor,
    centre_sets: Tensor,
    ranges: Tensor,
    sources: TableView,
    offsets: Tensor,
    edges: Tensor | None = None,
) -> None: ...
