"""PyG's FeatureStore over tables."""

from typing import Any

import torch
import torch_geometric.data as pyg

from wholestore.comm.communicator import Communicator, job_of
from wholestore.embedding.module import Embedding
from wholestore.errors import InvalidValueError
from wholestore.tensor.arguments import as_tensor
from wholestore.tensor.create import from_tensor
from wholestore.tensor.whole_tensor import WholeTensor

# The group of a homogeneous graph's edge features. Its nodes' group is None.
EDGES = (None, None, None)


class FeatureStore(pyg.FeatureStore):  # type: ignore[misc]
    """A table for each group and name. A group is None, a node type or an edge type.

    Putting a whole array is collective, and every rank passes the same one. A WholeTensor or an
    Embedding is taken as it is. Putting with an index writes those rows.
    """

    def __init__(
        self, comm: Communicator, *, memory_type: str = "auto", memory_location: str = "cpu"
    ) -> None:
        super().__init__()
        job_of(comm, "FeatureStore")
        self._comm, self._memory_type, self._memory_location = comm, memory_type, memory_location
        self._tables: dict[tuple[Any, str], WholeTensor | Embedding] = {}

    def tables(self, group: Any = None) -> dict[str, WholeTensor | Embedding]:
        """Those of one group, as a wholestore loader takes them."""
        return {name: table for (its, name), table in self._tables.items() if its == group}

    def add_edge_features(self, batch: Any) -> Any:
        """A `transform` for PyG's loaders, which fetch only node features from a store."""
        for store in batch.edge_stores:
            group = store._key or EDGES
            for name in self.tables(group):
                store[name] = self.get_tensor(group, name, store.e_id)
        return batch

    def get_all_tensor_attrs(self) -> list[Any]:
        # On a homogeneous graph, PyG would index all that is listed here by node.
        return [pyg.TensorAttr(*key) for key in self._tables if key[0] != EDGES]

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(self.put_tensor(tensor, *args, **kwargs))  # PyG's would remove the table first

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        if attr.index is not None:
            _rows_of(self._table(attr))[_ids(attr.index)] = tensor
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
        return table[index] if isinstance(table, WholeTensor) else table(table.weight._index(index))

    def _remove_tensor(self, attr: Any) -> bool:
        return self._tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        table = self._tables.get((attr.group_name, attr.attr_name))
        if table is None:
            return None
        rows = _rows_of(table)
        if attr.index is None:
            return tuple(rows.shape)
        return (*as_tensor("index", rows._index(_ids(attr.index))).shape, *rows.shape[1:])

    def _table(self, attr: Any) -> WholeTensor | Embedding:
        key = attr.group_name, attr.attr_name
        if key not in self._tables:
            raise _MissingError(f"the store has no {key}; it holds {list(self._tables)}")
        return self._tables[key]


class _MissingError(InvalidValueError, KeyError):
    """PyG's views expect a KeyError."""


def _rows_of(table: WholeTensor | Embedding) -> WholeTensor:
    return table.weight if isinstance(table, Embedding) else table


def _ids(index: Any) -> Any:
    """PyG takes masks too."""
    if getattr(index, "dtype", None) in (torch.bool, bool):
        return torch.as_tensor(index).nonzero()[:, 0]
    return index
