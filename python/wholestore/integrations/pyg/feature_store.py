"""PyG's FeatureStore over tables."""

from typing import Any, NamedTuple

import torch
import torch_geometric.data as pyg

from wholestore.checks import MAX_ROWS
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.nn.embedding import Embedding
from wholestore.table.front.arguments import as_tensor, check_ids
from wholestore.table.front.create import from_tensor
from wholestore.table.front.whole_tensor import WholeTensor

# The group of a homogeneous graph's edge features. Its nodes' group is None.
EDGES = (None, None, None)


class Kept(NamedTuple):
    """A value that is in no table. With a `dimension`, that has an entry for each node or edge."""

    value: Any
    dimension: int | None = None


class FeatureStore(pyg.FeatureStore):  # type: ignore[misc]
    """PyG's FeatureStore, with a table for each group and name.

    A group is None, a node type, an edge type, or `EDGES` for a homogeneous graph's edges.
    Collective to put a whole array, and every rank passes the same one. A WholeTensor or an
    Embedding is taken as it is. Putting with an index writes those rows, and is collective if it
    has to make their table.

    Args:
        comm: The ranks that hold the tables.
        memory_type: That of the tables that it makes.
        memory_location: "cpu" or "cuda".
    """

    def __init__(
        self, comm: Communicator, *, memory_type: str = "auto", memory_location: str = "cpu"
    ) -> None:
        super().__init__()
        job_of(comm, "FeatureStore")
        self._comm, self._memory_type, self._memory_location = comm, memory_type, memory_location
        self._tables: dict[tuple[Any, str], WholeTensor | Embedding] = {}
        self._kept: dict[tuple[Any, str], Kept] = {}

    def tables(self, group: Any = None) -> dict[str, WholeTensor | Embedding]:
        """The tables of one group.

        Args:
            group: None, a node type, an edge type or `EDGES`.

        Returns:
            A dict by name, as a wholestore loader's `features` takes it.
        """
        return {name: table for (its, name), table in self._tables.items() if its == group}

    def add_edge_features(self, batch: Any) -> Any:
        """A `transform` for PyG's loaders, which fetch only node features from a store.

        Collective if a table of the edges is.

        Args:
            batch: A `Data` or a `HeteroData` with `e_id`.

        Returns:
            The same batch, with the rows of its edges.
        """
        for kind, store in edge_stores(batch):
            group = kind or EDGES
            for name in self.tables(group):
                store[name] = self.get_tensor(group, name, store.e_id)
        return batch

    def get_all_tensor_attrs(self) -> list[Any]:
        # On a homogeneous graph, PyG would index all that is listed here by node.
        """A `TensorAttr` for each table, but for those of `EDGES`."""
        return [pyg.TensorAttr(*key) for key in self._tables if key[0] != EDGES]

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`, so the rows outside an index stay."""
        return bool(self.put_tensor(tensor, *args, **kwargs))  # PyG's would remove the table first

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        if attr.index is not None and (attr.group_name, attr.attr_name) not in self._tables:
            tensor = _spread(as_tensor("tensor", tensor), attr.index)
        elif attr.index is not None:
            rows_of(self._table(attr))[_ids(attr.index)] = tensor
            return True
        if not isinstance(tensor, WholeTensor | Embedding):
            tensor = from_tensor(
                self._comm,
                tensor,
                memory_type=self._memory_type,
                memory_location=self._memory_location,
            )
        self._tables[attr.group_name, attr.attr_name] = tensor
        return True

    def _get_tensor(self, attr: Any) -> torch.Tensor:
        table, index = self._table(attr), slice(None) if attr.index is None else _ids(attr.index)
        return (
            table[index] if isinstance(table, WholeTensor) else table(_listed(table.table, index))
        )

    def _remove_tensor(self, attr: Any) -> bool:
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        table = self._tables.get((attr.group_name, attr.attr_name))
        if table is None:
            return None
        rows = rows_of(table)
        if attr.index is None:
            return tuple(rows.shape)
        return (*check_ids(_listed(rows, _ids(attr.index))).shape, *rows.shape[1:])

    def _table(self, attr: Any) -> WholeTensor | Embedding:
        key = attr.group_name, attr.attr_name
        if key not in self._tables:
            raise _MissingError(f"the store has no {key}; it holds {list(self._tables)}")
        return self._tables[key]


class _MissingError(InvalidValueError, KeyError):
    """PyG's views expect a KeyError."""


def kept_values(store: FeatureStore) -> dict[tuple[Any, str], Kept]:
    """By group and name."""
    return store._kept  # noqa: SLF001


def node_counts(store: FeatureStore) -> dict[str, int]:
    """Of each node type that the store knows: as its Data had it, or else its fewest rows."""
    groups = (a.group_name for a in store.get_all_tensor_attrs() if isinstance(a.group_name, str))
    counts = {g: min(len(rows_of(t)) for t in store.tables(g).values()) for g in groups}
    kept = kept_values(store).items()
    return counts | {group: its.value for (group, name), its in kept if name == "num_nodes"}


def edge_stores(data: Any) -> list[tuple[Any, Any]]:
    """Of a Data or a HeteroData, each with its type."""
    return data.edge_items() if isinstance(data, pyg.HeteroData) else [(None, data.stores[0])]


def rows_of(table: WholeTensor | Embedding) -> WholeTensor:
    return table.table if isinstance(table, Embedding) else table


def _spread(rows: torch.Tensor, index: Any) -> torch.Tensor:
    """Up to the last of `index`, with zeros for the rows that it leaves out."""
    if isinstance(index, slice):
        index = range((index.start or 0) + len(rows) * (index.step or 1))[index]
    ids = check_ids(_ids(index), "index").to(rows.device)
    check_nodes("index", ids, MAX_ROWS)
    whole = rows.new_zeros((int(ids.max()) + 1 if ids.numel() else 0, *rows.shape[ids.dim() :]))
    return whole.index_put_((ids.long(),), rows)


def _listed(table: WholeTensor, index: Any) -> Any:
    return range(len(table))[index] if isinstance(index, slice) else index


def _ids(index: Any) -> Any:
    """PyG takes masks too."""
    if getattr(index, "dtype", None) in (torch.bool, bool):
        return torch.as_tensor(index).nonzero()[:, 0]
    return index
