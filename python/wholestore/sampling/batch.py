"""A sampled subgraph, in PyG's conventions."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch

from wholestore.errors import InvalidTypeError
from wholestore.sampling.blocks import Block, blocks_of

AnyBatch = TypeVar("AnyBatch", bound="Batch")


class Batch:
    """A sampled subgraph, in PyG's conventions.

    As on PyG's `Data`, a field is an attribute, and also `batch[name]`. On a typed graph, each
    field of the nodes or the edges is a dict by type. Loaders add their features, `input_id` and
    `loss_weight`.

    Attributes:
        n_id: The seeds as given, and then the other nodes in order of first appearance.
        edge_index: 2 x E positions in `n_id`, of the neighbours and of the nodes that drew them.
        e_id: The edges' ids, if the sampler was made with `edge_ids=True`.
        batch_size: The number of seeds.
        num_sampled_nodes: The number of seeds, and of the new nodes of each hop.
        num_sampled_edges: The number of edges of each hop.
    """

    __slots__ = ("__dict__", "__weakref__", "_by_hop", "_by_target")

    def __init__(
        self,
        n_id: Any,
        edge_index: Any,
        e_id: Any,
        num_sampled_nodes: Any,
        num_sampled_edges: Any,
        *,
        by_hop: bool = True,
        by_target: bool = False,
    ) -> None:
        self.n_id = n_id
        self.edge_index = edge_index
        self.e_id = e_id
        self.batch_size: int = sum(counts[0] for counts in _of_each_type(num_sampled_nodes))
        self.num_sampled_nodes = num_sampled_nodes
        self.num_sampled_edges = num_sampled_edges
        self._by_hop, self._by_target = by_hop, by_target

    @property
    def num_nodes(self) -> int:
        """Of all types together."""
        return self._field_or("num_nodes", sum(map(len, _of_each_type(self.n_id))))

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self["num_nodes"] = count

    @property
    def num_edges(self) -> int:
        """Of all types together."""
        return self._field_or("num_edges", sum(e.shape[1] for e in _of_each_type(self.edge_index)))

    @num_edges.setter
    def num_edges(self, count: int) -> None:
        self["num_edges"] = count

    def blocks(self, *, dtype: torch.dtype = torch.float32) -> list[Block]:
        """What each layer of a model needs of the batch.

        Args:
            dtype: That of the ones in each `adj_t`.

        Returns:
            A block for each hop, the outermost first. With ShaDow, "induced" or "bidirectional",
            each is the whole subgraph.

        Example:
            >>> graph = ws.Graph.from_edges(comm, [1, 2, 3], [0, 0, 1])
            >>> ws.NeighborSampler(graph, [10, 10]).sample([0]).blocks()
            [Block(sources=4, targets=3, edges=3), Block(sources=3, targets=1, edges=2)]
        """
        counts = self.num_sampled_nodes, self.num_sampled_edges
        return blocks_of(self.edge_index, self.e_id, *counts, self._by_hop, self._by_target, dtype)

    def to(self, device: torch.device | str | int, *names: str, non_blocking: bool = False) -> Self:
        """Moves the batch's tensors in place. They start on the communicator's device.

        Args:
            device: Where to.
            *names: The fields to move, by default all.
            non_blocking: As for a tensor.

        Returns:
            The batch itself.

        Raises:
            InvalidTypeError: `device` is a dtype, which would spoil the ids.
        """
        if isinstance(device, torch.dtype):
            raise InvalidTypeError(
                f"a batch moves to a device, not to {device}, since its ids must stay integers; "
                f"cast a field instead, as in batch.x.to({device})"
            )
        return _apply(self, lambda tensor: tensor.to(device, non_blocking=non_blocking), names)

    def cpu(self, *names: str) -> Self:
        """Moves its tensors, or the named fields, to the host in place.

        Args:
            *names: The fields to move; by default all.
        """
        return _apply(self, torch.Tensor.cpu, names)

    def clone(self, *names: str) -> Self:
        """A batch with copies of the tensors, or of the named fields alone.

        Args:
            *names: The fields to copy; by default all.
        """
        return _apply(copy.copy(self), torch.Tensor.clone, names)

    def keys(self) -> list[str]:
        """The names of the fields that are not None."""
        return list(self._fields())

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not None."""
        return self._fields()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: object) -> None:
        vars(self)[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._fields()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._fields().items())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the batch has no {name!r}; it has {', '.join(vars(self))}")

    def __repr__(self) -> str:
        fields = (f"{name}={_map(lambda t: list(t.shape), value)}" for name, value in self)
        return f"Batch({', '.join(fields)})"

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def _field_or(self, name: str, count: int) -> int:
        return vars(self).get(name, count)  # type: ignore[no-any-return]


def _apply(
    batch: AnyBatch, change: Callable[[torch.Tensor], object], names: tuple[str, ...]
) -> AnyBatch:
    for name in names or list(vars(batch)):
        batch[name] = _map(change, batch[name])
    return batch


def _of_each_type(field: Any) -> Any:
    return field.values() if isinstance(field, dict) else (field,)


def _map(change: Callable[[torch.Tensor], object], field: Any) -> Any:
    if type(field) is dict:
        return {kind: _map(change, value) for kind, value in field.items()}
    return change(field) if isinstance(field, torch.Tensor) else field
