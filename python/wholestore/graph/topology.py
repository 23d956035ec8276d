"""A plain or a typed graph in one form, so that sampling has one path for both.

A plain graph has one type of nodes and one of edges, whose name is None. Users pass and get its
values bare, and a typed graph's in dicts by type.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import Csc
from wholestore.table.front.whole_tensor import WholeTensor

EdgeType = tuple[str, str, str]
Value = TypeVar("Value")


class NodeSet(NamedTuple):
    """The nodes of one type. A plain graph's have no name."""

    name: str | None
    size: int
    times: WholeTensor | None = None
    original_ids: WholeTensor | None = None  # in rising order: int64, or text padded with zeros

    def tables(self) -> dict[str, WholeTensor]:
        """By the names under which they are saved."""
        named = {"original_ids": self.original_ids, "node_times": self.times}
        return {name: table for name, table in named.items() if table is not None}


class EdgeSet(NamedTuple):
    """The edges of one type. `source` and `target` are positions among the node sets."""

    name: EdgeType | None
    source: int
    target: int
    csc: Csc


class Topology(NamedTuple):
    nodes: tuple[NodeSet, ...]
    edges: tuple[EdgeSet, ...]

    @classmethod
    def plain(
        cls,
        csc: Csc,
        node_times: WholeTensor | None = None,
        original_ids: WholeTensor | None = None,
    ) -> "Topology":
        nodes = NodeSet(None, csc.nodes, node_times, original_ids)
        return cls((nodes,), (EdgeSet(None, 0, 0, csc),))

    @classmethod
    def of(cls, nodes: Iterable[NodeSet], edges: Mapping[Any, Csc]) -> "Topology":
        """`edges` is by name."""
        nodes = tuple(nodes)
        places = {node_set.name: place for place, node_set in enumerate(nodes)}
        edge_sets = (
            EdgeSet(name, places[source], places[target], csc)
            for name, csc in edges.items()
            for source, target in [end_types(name)]
        )
        return cls(nodes, tuple(edge_sets))

    @property
    def typed(self) -> bool:
        return self.nodes[0].name is not None

    @property
    def timed(self) -> bool:
        return any(s.csc.times is not None for s in self.edges) or any(
            s.times is not None for s in self.nodes
        )

    @property
    def job(self) -> Job:
        return self.edges[0].csc.job

    @property
    def runtime(self) -> Runtime:
        return self.edges[0].csc.runtime

    @property
    def collective(self) -> bool:
        return any(edges.csc.offsets.collective for edges in self.edges)

    def section(self, operation: str) -> AbstractContextManager[None, None]:
        return self.edges[0].csc.section(operation)

    def with_original_ids(self, by_type: Mapping[str, WholeTensor]) -> "Topology":
        nodes = (s._replace(original_ids=by_type.get(str(s.name))) for s in self.nodes)
        return self._replace(nodes=tuple(nodes))

    def node_type(self, name: object) -> int:
        return _position("node", [nodes.name for nodes in self.nodes], name)

    def edge_type(self, name: object) -> int:
        return _position("edge", [edges.name for edges in self.edges], name)

    def reverse_of(self, edge_type: int) -> int | None:
        """As in PyG: `rev_r` for `r` and back, else itself or the only opposite type."""
        if (named := self._named_reverse(edge_type)) is not None:
            return named
        if edge_type in (opposite := self._opposites(edge_type)):
            return edge_type
        return opposite[0] if len(opposite) == 1 else None

    def possible_reverses(self, edge_type: int) -> list[int]:
        """`rev_r` for `r` and back, else each opposite type that is not so named for another.

        A type within one node type may be symmetric, and so is always among them.
        """
        if (named := self._named_reverse(edge_type)) is not None:
            return [named, edge_type] if edge_type in self._opposites(edge_type) else [named]
        return [kind for kind in self._opposites(edge_type) if self._named_reverse(kind) is None]

    def with_reverses(self, operation: str, edge_type: int) -> list[tuple[int, bool]]:
        """Collective. Each type that may hold an edge of this one, and whether turned round."""
        reverses = self.possible_reverses(edge_type)
        holders = [(edge_type, False), *((kind, True) for kind in reverses)]
        if edge_type in reverses:  # it may be symmetric, and each edge back has reverses too
            others = [kind for kind in reverses if kind != edge_type]
            if others and self._named_reverse(edge_type) is None:
                others = self._mirrors(operation, edge_type, others)
            holders += [(kind, False) for kind in others]
        return holders

    def has_edge_times(self, edge_type: int) -> bool:
        """Times of their own, and not those of their sources."""
        edges = self.edges[edge_type]
        return edges.csc.times is not None and self.nodes[edges.source].times is None

    def by_node_type(self, values: Sequence[Value | None]) -> Any:
        """As users get them: a dict without the types that have none, or a plain graph's value."""
        return _for_users(self.nodes, values)

    def by_edge_type(self, values: Sequence[Value | None]) -> Any:
        return _for_users(self.edges, values)

    def _mirrors(self, operation: str, edge_type: int, others: list[int]) -> list[int]:
        """Those that hold just the type's reverses, or all of them if the type is symmetric."""
        csc = self.edges[edge_type].csc
        own, turned = csc.digests(operation)
        if own == turned:
            return others
        alike = (kind for kind in others if len(self.edges[kind].csc.sources) == len(csc.sources))
        return [kind for kind in alike if self.edges[kind].csc.digests(operation)[0] == turned]

    def _opposites(self, edge_type: int) -> list[int]:
        _, source, target, _ = self.edges[edge_type]
        return [k for k, s in enumerate(self.edges) if (s.source, s.target) == (target, source)]

    def _named_reverse(self, edge_type: int) -> int | None:
        if (own := self.edges[edge_type].name) is None:
            return None
        names = [edges.name for edges in self.edges]
        return next((names.index(name) for name in reverse_names(own) if name in names), None)


def wrapped(given: Any) -> Mapping[Any, Any]:
    """By type, from what users have."""
    return given if isinstance(given, Mapping) else {None: given}


def unwrapped(by_type: Mapping[Any, Any]) -> Any:
    """As users get it."""
    return by_type.get(None, by_type)


def end_types(name: EdgeType | None) -> tuple[Any, Any]:
    """The names of an edge type's source and target."""
    return (None, None) if name is None else name[::2]


def reverse_names(name: EdgeType) -> list[EdgeType]:
    """What PyG would call a type's reverse."""
    source, own, target = name
    others = f"rev_{own}", own.removeprefix("rev_")
    return [(target, other, source) for other in others if other != own]


def is_edge_type(name: object) -> bool:
    return isinstance(name, tuple) and len(name) == 3 and all(isinstance(p, str) for p in name)


def _position(kind: str, names: list[Any], name: object) -> int:
    if name is not None and not isinstance(name, str | tuple):
        raise InvalidValueError(f"a {type(name).__name__} names no {kind} type")
    if name not in names:
        known = "it has no types" if names == [None] else f"it has {', '.join(map(repr, names))}"
        raise InvalidValueError(f"the graph has no {kind} type {name!r}; {known}")
    return names.index(name)


def _for_users(sets: Sequence[NodeSet | EdgeSet], values: Sequence[object]) -> Any:
    if sets[0].name is None:
        return values[0]
    return {s.name: value for s, value in zip(sets, values, strict=True) if value is not None}
