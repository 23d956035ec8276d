"""The kinds of object that a checkpoint or a server holds. Each is one class, listed in `KINDS`."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from wholestore.errors import InvalidValueError
from wholestore.graph.csc import EDGE_TABLES, Csc
from wholestore.graph.graph import Graph, topology_of
from wholestore.graph.hetero import HeteroGraph
from wholestore.graph.topology import NodeSet, Topology
from wholestore.memory.partition import Partition
from wholestore.nn.embedding import Embedding, TableModule
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.optimizers.combined import row_optimizers
from wholestore.nn.optimizers.row_optimizer import complete_state
from wholestore.persist.objects.optimizer_state import state_to_fill, watch_tables
from wholestore.persist.stored.values import GetArray, arrays_in, decode
from wholestore.persist.stored.well_formed import check_graph, require
from wholestore.table.front.whole_tensor import WholeTensor


class StoredArrays(Protocol):
    def shape(self, array: str) -> list[int]: ...
    def number(self, array: str, row: int) -> int:
        """Of an array of int64 in one dimension."""


class ObjectKind:
    """A plain value, unless a subclass says otherwise. A `node` is an encoded state."""

    name = "value"
    opens = True
    warm_starts = True  # whether `strict=False` may fill it with what does not quite fit
    loads_in_part = False  # whether it may then take some of its arrays without the others
    exact = True  # whether its state must come back with the same types
    stays_on_disk = True  # whether its tables can, if `open` is asked for that
    in_place: tuple[str, ...] = ("table", "tensor")  # the tags of the arrays that `load` fills
    alike: tuple[str, ...] = ()  # kinds whose arrays fill this one's, in order and by any name

    def takes(self, thing: object) -> bool:
        return True

    def state(self, thing: Any) -> Any:
        """What to save."""
        return thing

    def by_rank(self, thing: Any) -> bool:
        """Whether each rank's state is kept if they differ. Otherwise it is rank 0's."""
        return self is VALUE

    def prepare(self, thing: Any, node: Any) -> Any:
        """Collective. What `load` is to fill from that saved state, if not the object's `state`."""
        return None

    def turn(self, thing: Any) -> int | None:
        """When `load` passes the state to its `load_state_dict`, lowest first; None for never."""
        return None

    def make(self, state: Any) -> Any:
        """A new object over the arrays of a saved state."""
        return state

    def check(self, thing: Any) -> None:
        """Refuses an object that `open` made of arrays that do not fit together."""

    def open(self, name: str, node: Any, fetch: GetArray) -> dict[str, Any]:
        self.check(thing := self.make(decode(node, fetch)))
        return {name: thing}

    def row_ends(self, node: Any, stored: StoredArrays, rank: int, ranks: int) -> dict[str, int]:
        """Where a rank's rows end, for the tables that must not be divided evenly."""
        return {}

    def describe(self, node: Any, shape: Callable[[str], list[int]]) -> str | None:
        """What a listing says, if not the kind's name and the layout of its only array."""
        return None


class TableKind(ObjectKind):
    name, alike = "table", ("table", "embedding")

    def takes(self, thing: object) -> bool:
        return isinstance(thing, WholeTensor)


class EmbeddingKind(ObjectKind):
    name, alike, exact = "embedding", ("table", "embedding"), False

    def takes(self, thing: object) -> bool:
        return isinstance(thing, TableModule)

    def state(self, thing: TableModule) -> Any:
        state: dict[str, object] = {"weight": thing.table, "padding_idx": thing.padding_idx}
        if isinstance(thing, EmbeddingBag):
            state |= {"mode": thing.mode, "include_last_offset": thing.include_last_offset}
        limit = {"max_norm": thing.max_norm, "norm_type": thing.norm_type}
        return state if thing.max_norm is None else state | limit

    def make(self, state: Any) -> TableModule:
        options = {name: value for name, value in state.items() if name != "weight"}
        embedding = (EmbeddingBag if "mode" in state else Embedding)(state["weight"], **options)
        return embedding.requires_grad_(False) if embedding.table.frozen else embedding


class GraphKind(ObjectKind):
    name, stays_on_disk, warm_starts = "graph", False, False

    def takes(self, thing: object) -> bool:
        return isinstance(thing, Graph)

    def state(self, thing: Graph) -> Any:
        (nodes,), (edges,) = topology_of(thing)
        return edges.csc.tables() | nodes.tables()

    def make(self, state: Any) -> Graph:
        edges = dict(state)
        of_nodes = edges.pop("node_times", None), edges.pop("original_ids", None)
        return Graph(Topology.plain(Csc(**edges), *of_nodes))

    def check(self, thing: Graph) -> None:
        check_graph(topology_of(thing))

    def row_ends(self, node: Any, stored: StoredArrays, rank: int, ranks: int) -> dict[str, int]:
        return edge_ends(with_names(node), stored, rank, ranks)

    def describe(self, node: Any, shape: Callable[[str], list[int]]) -> str:
        parts = with_names(node)
        (offsets,), (edges,) = shape(parts["offsets"]), shape(parts["sources"])
        return f"graph of {offsets - 1:,} nodes and {edges:,} edges"


class HeteroGraphKind(ObjectKind):
    name, stays_on_disk, exact, warm_starts = "hetero_graph", False, False, False

    def takes(self, thing: object) -> bool:
        return isinstance(thing, HeteroGraph)

    def state(self, thing: HeteroGraph) -> Any:
        nodes, edges = topology_of(thing)
        ids = {s.name: s.original_ids for s in nodes if s.original_ids is not None}
        return {
            "num_nodes": thing.num_nodes,
            "node_times": thing.node_time,
            "edges": {s.name: s.csc.tables() for s in edges},
        } | ({"original_ids": ids} if ids else {})

    def prepare(self, thing: HeteroGraph, node: Any) -> Any:
        """Release 0.1 saved no ids with a graph, which then keeps its own."""
        saved = with_names(node)
        if not isinstance(saved, dict) or "original_ids" in saved:
            return None
        return {name: part for name, part in self.state(thing).items() if name != "original_ids"}

    def make(self, state: Any) -> HeteroGraph:
        counts, times = state["num_nodes"], state["node_times"]
        nodes = [NodeSet(name, count, times.get(name)) for name, count in counts.items()]
        edges = {name: Csc(**tables) for name, tables in state["edges"].items()}
        return HeteroGraph(
            Topology.of(nodes, edges).with_original_ids(state.get("original_ids", {}))
        )

    def check(self, thing: HeteroGraph) -> None:
        check_graph(topology_of(thing))

    def row_ends(self, node: Any, stored: StoredArrays, rank: int, ranks: int) -> dict[str, int]:
        ends: dict[str, int] = {}
        for parts in with_names(node)["edges"].values():
            ends |= edge_ends(parts, stored, rank, ranks)
        return ends

    def describe(self, node: Any, shape: Callable[[str], list[int]]) -> str:
        state = with_names(node)
        nodes = state["num_nodes"].values()
        edges = [shape(parts["sources"])[0] for parts in state["edges"].values()]
        return (
            f"graph of {sum(nodes):,} nodes in {len(nodes)} types and {sum(edges):,} edges in "
            f"{len(edges)}"
        )


class ModuleKind(ObjectKind):
    name, loads_in_part = "module", True

    def takes(self, thing: object) -> bool:
        return isinstance(thing, torch.nn.Module)

    def state(self, thing: Any) -> Any:
        return thing.state_dict()

    def turn(self, thing: Any) -> int:
        return 1

    def open(self, name: str, node: Any, fetch: GetArray) -> dict[str, Any]:
        return tables_in(node, fetch)


class StateKind(ObjectKind):
    name, opens = "state", False
    in_place = ("table",)  # torch's optimizers make their tensors only when they are loaded

    def takes(self, thing: object) -> bool:
        return callable(getattr(thing, "state_dict", None))

    def state(self, thing: Any) -> Any:
        watch_tables(thing)
        return thing.state_dict()

    def by_rank(self, thing: Any) -> bool:
        """An optimizer belongs with its module, which is rank 0's."""
        return not (isinstance(thing, torch.optim.Optimizer) or row_optimizers(thing))

    def prepare(self, thing: Any, node: Any) -> Any:
        for optimizer in row_optimizers(thing):
            complete_state(optimizer)
        return state_to_fill(thing, node) if isinstance(thing, torch.optim.Optimizer) else None

    def turn(self, thing: Any) -> int:
        """What nothing could check comes first, and a row optimizer right before its tables."""
        return 2 if row_optimizers(thing) else 0


VALUE = ObjectKind()

# An object is of the first kind that takes it.
KINDS = {
    kind.name: kind
    for kind in (
        TableKind(),
        EmbeddingKind(),
        GraphKind(),
        HeteroGraphKind(),
        ModuleKind(),
        StateKind(),
        VALUE,
    )
}


def kind_of(thing: object) -> ObjectKind:
    return next(kind for kind in KINDS.values() if kind.takes(thing))


def saved_kind(entry: Mapping[str, Any]) -> ObjectKind:
    if entry["kind"] not in KINDS:
        raise InvalidValueError(f"this release knows no {entry['kind']}; upgrade wholestore")
    return KINDS[entry["kind"]]


def tables_in(node: Any, fetch: GetArray) -> dict[str, Any]:
    """By their dotted names."""
    return {array: fetch(tag, array) for tag, array in arrays_in(node) if tag == "table"}


def with_names(node: Any) -> Any:
    """The state, with each array's name in its place."""
    return decode(node, lambda _, array: array)


def edge_ends(parts: dict[str, str], stored: StoredArrays, rank: int, ranks: int) -> dict[str, int]:
    """For the tables of a `Csc`: a node's edges belong to the rank that owns the node."""
    (rows,) = stored.shape(parts["offsets"])
    nodes = [min(node, rows - 1) for node in Partition.even(rows, ranks).range_of(rank)]
    start, end, edges = (stored.number(parts["offsets"], node) for node in (*nodes, rows - 1))
    arrays = [parts[name] for name in EDGE_TABLES if name in parts]
    fits = all(stored.shape(array) == [edges] for array in arrays)
    require(fits and 0 <= start <= end <= edges, f"{parts['offsets']} does not fit its edges")
    return dict.fromkeys(arrays, end)
