"""wholestore's loaders, with the arguments and the batches of PyG's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch_geometric.sampler import NegativeSampling

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.topology import Topology, end_types, is_edge_type
from wholestore.integrations.pyg.data import as_data, as_stores, loader_tables, store_of
from wholestore.integrations.pyg.graph_store import all_edges, sampled_edges
from wholestore.integrations.pyg.sampler_setup import SamplerOptions, edge_type_named, make_sampler
from wholestore.loading.link_loader import LinkLoader
from wholestore.loading.loader import Loader
from wholestore.loading.negatives import Negatives
from wholestore.loading.node_loader import NodeLoader
from wholestore.sampling.batch_maker import Sample
from wholestore.sampling.sampler import maker_of
from wholestore.table.front.arguments import ArrayLike, as_tensor

# They concern PyG's worker processes, or its own copy of the graph.
_IGNORED = (
    *("num_workers", "persistent_workers", "pin_memory", "pin_memory_device", "prefetch_factor"),
    *("timeout", "worker_init_fn", "multiprocessing_context", "in_order", "filter_per_worker"),
    "is_sorted",
)
_REFUSED = {
    "sampler": "the loader splits and orders the seeds itself; pass them in that order",
    "batch_sampler": "the loader splits and orders the seeds itself; pass them in that order",
    "neighbor_sampler": "the loader makes its own; give yours to PyG's NodeLoader or LinkLoader",
    "transform_sampler_output": "features are fetched with the sample; use transform=",
    "custom_cls": "batches are Data or HeteroData; convert them in transform=",
}


class _Setup:
    """What both loaders make of PyG's arguments. It takes those that it uses out of `options`."""

    def __init__(
        self,
        operation: str,
        data: Any,
        fanouts: Any,
        options: dict[str, Any],
        link_type: Any = None,
    ) -> None:
        """`link_type` is that of the edges to predict, if the data need not have it."""
        for name in _IGNORED:
            options.pop(name, None)
        for name, reason in _REFUSED.items():
            if options.pop(name, None) is not None:
                raise InvalidValueError(f"{operation}: {name}= is not taken, since {reason}")
        if (generator := options.pop("generator", None)) is not None:
            options["seed"] = int(torch.randint(2**63 - 1, (), generator=generator))
        data = as_stores(operation, data)
        given = {name: options.pop(name) for name in SamplerOptions._fields if name in options}
        self.features, transform = data[0], options.pop("transform", None)
        self.transform = (lambda batch: batch) if transform is None else transform
        is_new = is_edge_type(link_type) and link_type not in sampled_edges(data[1])
        self._unsampled = link_type if is_new else None
        self.sampler = make_sampler(
            operation, data, fanouts, SamplerOptions(**given), unsampled=self._unsampled
        )
        self.maker = maker_of(self.sampler, operation)
        self.topology, self.tables = self.maker.topology, loader_tables(self.features, self.maker)

    def finish(self, sample: Sample, fields: list[tuple[Any, str, Any]]) -> Any:
        """`fields` are further ones, each with its type. One that is None is taken away."""
        data = as_data(sample, self.maker, self.features)
        for name in ("edge_index", "e_id", "num_sampled_edges") if self._unsampled else ():
            data[self._unsampled].pop(name, None)
        for kind, name, value in fields:
            setattr(store_of(data, kind), name, value)
        return data


class _YieldsData(Loader):
    _setup: _Setup

    @property
    def dataset(self) -> range:
        """As in PyG, the positions of the inputs. They are those of all ranks together."""
        return range(self._schedule.count)

    def enable_cpu_affinity(self, loader_cores: Any = None) -> AbstractContextManager[None]:
        """Does nothing, since there are no worker processes. `pin_cores` pins the ranks.

        Args:
            loader_cores: Ignored.
        """
        return nullcontext()

    def enable_multithreading(self, worker_threads: Any = None) -> AbstractContextManager[None]:
        """Does nothing, since there are no worker processes.

        Args:
            worker_threads: Ignored.
        """
        return nullcontext()

    def __iter__(self) -> Iterator[Any]:
        return map(self._setup.transform, super().__iter__())

    def __call__(self, index: ArrayLike) -> Any:
        """A new batch of chosen inputs, which leaves the epochs as they are.

        Collective if the graph or a feature is. Each rank passes an index of its own.

        Args:
            index: Positions among the input nodes or edges.

        Raises:
            InvalidIdError: A position is out of range.
        """
        return self._setup.transform(self._batch_of(index))


class NeighborLoader(_YieldsData, NodeLoader):
    """A wholestore `NodeLoader` with the arguments and the batches of PyG's `NeighborLoader`.

    Collective as a `NodeLoader` is.

    Args:
        data: What `from_data` returns. A `Data`, a `HeteroData` or a pair of other stores is
            copied.
        num_neighbors: A fanout for each hop, or such a list for each edge type.
        input_nodes: Ids or a mask, the same on every rank, and by default all nodes. On a typed
            graph, a node type, or a pair of that and ids.
        input_time: A time for each input node. It needs `time_attr`.
        batch_size: Seeds for each rank.
        shuffle: Whether each epoch has an order of its own.
        replace: Whether an edge may be drawn twice.
        weighted: Draws by the graph's weights, or else by the feature `edge_weight`.
        **options: PyG's other keywords, and `NodeLoader`'s.

    Raises:
        InvalidValueError: It was given one of PyG's samplers, or an attribute that the data lacks.

    Example:
        >>> from torch_geometric.data import Data
        >>> from wholestore.integrations.pyg import NeighborLoader, from_data
        >>> data = Data(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]]))
        >>> for batch in NeighborLoader(from_data(comm, data), [10, 10], batch_size=2):
        ...     own_rows = batch.x[: batch.batch_size]
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        *,
        input_time: ArrayLike = None,
        batch_size: int = 1,
        shuffle: bool = False,
        replace: bool = False,
        weighted: bool = False,
        **options: Any,
    ) -> None:
        if input_time is not None and options.get("time_attr") is None:
            raise InvalidValueError("NeighborLoader: input_time needs time_attr")
        options.update(replace=replace, weighted=weighted)
        self.data, self._setup = data, _Setup("NeighborLoader", data, num_neighbors, options)
        topology = self._setup.topology
        self._kind, seeds, masked = _input_nodes(topology, input_nodes)
        self._input_ids = options.pop("input_id", None)
        if masked and self._input_ids is None:  # PyG gives positions in the mask
            self._input_ids = seeds
        super().__init__(
            self._setup.sampler,
            {self._kind: seeds},
            seed_time=input_time,
            batch_size=batch_size,
            shuffle=shuffle,
            **self._setup.tables,
            **options,
        )

    def _hand_out(self, sample: Sample) -> Any:
        ids, times = sample.fields["input_id"], sample.fields.get("seed_time")
        if self._input_ids is not None:
            ids = self._input_ids[ids.to(self._input_ids.device)].to(ids.device)
        fields = {"input_id": ids, "seed_time": times, "batch_size": ids.shape[0]}
        return self._setup.finish(sample, [(self._kind, *field) for field in fields.items()])


def setup_of(loader: NeighborLoader) -> _Setup:
    return loader._setup  # noqa: SLF001


class LinkNeighborLoader(_YieldsData, LinkLoader):
    """A wholestore `LinkLoader` with the arguments and the batches of PyG's `LinkNeighborLoader`.

    Collective as a `NodeLoader` is.

    Args:
        data: What `from_data` returns. A `Data`, a `HeteroData` or a pair of other stores is
            copied.
        num_neighbors: A fanout for each hop, or such a list for each edge type.
        edge_label_index: The same 2 x E on every rank, and by default all edges. On a typed graph,
            an edge type, or a pair of that and edges. With edges, the data need not have the type.
        edge_label: One for each edge. As in PyG, labels that start at 0 are raised by 1 where 0
            stands for a negative.
        edge_label_time: A time for each edge. It goes together with `time_attr`.
        neg_sampling: What PyG takes, or a `Negatives`.
        neg_sampling_ratio: The amount of binary negatives, in place of `neg_sampling`.
        batch_size: Edges for each rank.
        shuffle: Whether each epoch has an order of its own.
        **options: PyG's other keywords, and `LinkLoader`'s. As in PyG, the edges to predict stay
            in the sample unless `exclude` is given.

    Raises:
        InvalidValueError: It was given one of PyG's samplers, or an attribute that the data lacks.

    Example:
        >>> from torch_geometric.data import Data
        >>> from wholestore.integrations.pyg import LinkNeighborLoader, from_data
        >>> stores = from_data(comm, Data(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])))
        >>> for batch in LinkNeighborLoader(stores, [10], neg_sampling="binary"):
        ...     pairs, labels = batch.edge_label_index, batch.edge_label
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: ArrayLike = None,
        edge_label_time: ArrayLike = None,
        *,
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        **options: Any,
    ) -> None:
        if (edge_label_time is None) != (options.get("time_attr") is None):
            raise InvalidValueError("LinkNeighborLoader: edge_label_time and time_attr go together")
        kind, edges = _split_type(edge_label_index)
        link_type = None if edges is None else kind
        self.data = data
        self._setup = _Setup("LinkNeighborLoader", data, num_neighbors, options, link_type)
        self._kind, edges = _input_edges(self._setup.topology, kind, edges)
        negatives = _negatives(neg_sampling, neg_sampling_ratio)
        if edge_label is not None and negatives.mode == "binary" and negatives.amount:
            edge_label = as_tensor("edge_label", edge_label)
            edge_label = edge_label + 1 if len(edge_label) and edge_label.min() == 0 else edge_label
        self._labelled = edge_label is not None or negatives.amount > 0
        options.setdefault("exclude", None)
        super().__init__(
            self._setup.sampler,
            (self._kind, edges),
            labels=edge_label,
            negatives=negatives,
            seed_time=edge_label_time,
            batch_size=batch_size,
            shuffle=shuffle,
            **self._setup.tables,
            **options,
        )

    def _hand_out(self, sample: Sample) -> Any:
        kind, (source, target) = self._kind, end_types(self._kind)
        given = sample.fields if self._labelled else sample.fields | {"edge_label": None}
        places = [(kind, name) for name in ("input_id", "edge_label_index", "edge_label_time")]
        if self._triplets:
            places += [(source, name) for name in ("src_index", "seed_time")]
            places += [(target, name) for name in ("dst_pos_index", "dst_neg_index", "seed_time")]
        else:
            places += [(kind, name) for name in ("edge_label", "is_negative")]
        return self._setup.finish(sample, [(its, name, given.get(name)) for its, name in places])


def _input_nodes(topology: Topology, given: Any) -> tuple[str | None, torch.Tensor, bool]:
    """Their type, their ids, and whether they came as a mask."""
    kind = None
    if isinstance(given, str):
        kind, given = given, None
    elif isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], str):
        kind, given = given
    elif topology.typed:
        example = topology.nodes[0].name
        raise InvalidTypeError(
            f"NeighborLoader: input_nodes needs a type, as in ({example!r}, ids)"
        )
    size = topology.nodes[topology.node_type(kind)].size
    seeds = as_tensor("input_nodes", torch.arange(size) if given is None else given)
    if seeds.dtype != torch.bool:
        return kind, seeds if seeds.numel() else seeds.long(), False
    if seeds.squeeze(-1).dim() > 1:
        raise InvalidValueError(
            f"NeighborLoader: the mask has the shape {tuple(seeds.shape)}; pick a split, as in "
            "train_mask[:, 0]"
        )
    return kind, seeds.nonzero()[:, 0], True


def _split_type(given: Any) -> tuple[Any, ArrayLike]:
    """The type and the edges of an `edge_label_index`. Either may be None."""
    kind = None
    if isinstance(given, list | tuple) and given and isinstance(given[0], str):
        kind, given = (given, None) if isinstance(given[-1], str) else given
    elif isinstance(given, list | tuple) and len(given) == 2:
        names = isinstance(given[0], list | tuple) and any(isinstance(p, str) for p in given[0])
        kind, given = given if names or given[0] is None else (None, given)
    return tuple(kind) if isinstance(kind, list) else kind, given


def _input_edges(topology: Topology, kind: Any, given: ArrayLike) -> tuple[Any, ArrayLike]:
    if kind is None and topology.typed:
        example = topology.edges[0].name
        raise InvalidTypeError(
            f"LinkNeighborLoader: edge_label_index needs a type, as in ({example}, edges)"
        )
    kind = edge_type_named(topology, kind)
    csc = topology.edges[topology.edge_type(kind)].csc
    return kind, all_edges(csc) if given is None else given


def _negatives(given: Any, ratio: float | None) -> Negatives:
    if isinstance(given, Negatives) and not ratio:
        return given
    if ratio or given is None:
        return Negatives(ratio or 0, mode="binary")
    pygs = NegativeSampling.cast(given)
    sources = pygs.src_weight if pygs.is_binary() else None
    return Negatives(
        pygs.amount, mode=pygs.mode.value, weight=pygs.dst_weight, source_weight=sources
    )
