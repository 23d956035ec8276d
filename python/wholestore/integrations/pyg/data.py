"""Moving PyG's Data into the stores, and a batch back into a Data."""

from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from wholestore.comm.communicator import Communicator, collective, init
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.integrations.pyg.feature_store import (
    EDGES,
    FeatureStore,
    Kept,
    edge_stores,
    kept_values,
)
from wholestore.integrations.pyg.graph_store import GraphStore
from wholestore.sampling.batch_maker import BatchMaker, Sample

# Before a table's name in a batch, so that it may have that of a field, as PyG allows.
_TABLE = "table:"


@collective("from_data")
def from_data(
    comm: Communicator, data: Any, *, memory_type: str = "auto", memory_location: str = "cpu"
) -> tuple[FeatureStore, GraphStore]:
    """Moves the edges, and the node and edge features, of PyG's data into stores.

    Collective. What is no dense array, such as a list of names or a sparse tensor, stays whole on
    every rank, for the loaders of this module.

    Args:
        comm: The ranks that hold the stores.
        data: A `Data` or a `HeteroData`. Every rank passes the same, and may drop it afterwards.
        memory_type: That of the tables and graphs.
        memory_location: "cpu" or "cuda".

    Returns:
        The stores, which the loaders take as their `data`.

    Raises:
        InvalidTypeError: `data` is neither.
        InvalidValueError: It has an adjacency matrix in place of `edge_index`.

    Example:
        >>> from torch_geometric.data import Data
        >>> from wholestore.integrations.pyg import from_data
        >>> data = Data(torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]]))
        >>> features, graphs = from_data(comm, data)
    """
    if not isinstance(data, pyg.Data | pyg.HeteroData):
        raise InvalidTypeError(f"from_data: data must be a PyG Data, not {type(data).__name__}")
    features = FeatureStore(comm, memory_type=memory_type, memory_location=memory_location)
    graphs = GraphStore(comm, memory_type=memory_type, memory_location=memory_location)
    typed = isinstance(data, pyg.HeteroData)
    for kind, store in edge_stores(data):
        if "edge_index" not in store and ("adj_t" in store or "adj" in store):
            raise InvalidValueError("from_data: the data has no edge_index; drop ToSparseTensor")
        edges = store.get("edge_index", torch.empty(2, 0, dtype=torch.int64))
        graphs.put_edge_index(tuple(edges), kind, "coo", size=store.size())

    kept, stores = kept_values(features), [(None, data.stores[0])]
    if typed:
        stores += data.node_items() + data.edge_items()
    for kind, store in stores:
        is_global = typed and kind is None
        if isinstance(kind, str):
            kept[kind, "num_nodes"] = Kept(store.num_nodes or 0)
        for name, value in store.items():
            if name in ("edge_index", "num_nodes"):
                continue
            of_nodes = not is_global and store.is_node_attr(name)
            if is_global or not (of_nodes or store.is_edge_attr(name)):
                kept[kind, name] = Kept(value)
                continue
            group = kind or (None if of_nodes else EDGES)
            if isinstance(value, torch.Tensor) and value.layout != torch.strided:
                kept[group, name] = Kept(value.to_sparse_coo(), 0)  # which alone can be indexed
                continue
            dimension = data.__cat_dim__(name, value, store) if _has_numbers(value) else 0
            if _has_numbers(value) and dimension == 0:
                features.put_tensor(value, group, name, None)
            else:
                kept[group, name] = Kept(value, dimension)
    return features, graphs


def as_stores(operation: str, data: Any) -> tuple[FeatureStore, GraphStore]:
    """Collective if it has to copy: a Data, a HeteroData, or a store that is not ours."""
    if isinstance(data, pyg.Data | pyg.HeteroData):
        return from_data(init(), data)
    kinds = pyg.FeatureStore, pyg.GraphStore
    if not isinstance(data, tuple) or len(data) != 2 or not all(map(isinstance, data, kinds)):
        raise InvalidTypeError(
            f"{operation}: data must be a Data, a HeteroData or what from_data() returns, not "
            f"{type(data).__name__}"
        )
    features, graphs = data
    if not isinstance(features, FeatureStore):
        features = FeatureStore(init())
        for attr in data[0].get_all_tensor_attrs():
            key = attr.group_name, attr.attr_name, None
            features.put_tensor(data[0].get_tensor(*key), *key)
    if not isinstance(graphs, GraphStore):
        graphs = GraphStore(init())
        for attr in data[1].get_all_edge_attrs():
            graphs.put_edge_index(tuple(data[1].get_edge_index(attr)), attr)
    return features, graphs


def loader_tables(features: FeatureStore, maker: BatchMaker) -> dict[str, Any]:
    """The arguments with which a wholestore loader fetches the store's tables."""

    def named(group: Any) -> dict[str, Any]:
        return {_TABLE + name: table for name, table in features.tables(group).items()}

    nodes, edges = maker.topology
    with_ids = [s.name for kind, s in enumerate(edges) if maker.has_edge_ids(kind)]
    return {
        "features": {s.name: named(s.name) for s in nodes},
        "edge_features": {name: named(name or EDGES) for name in with_ids},
    }


def as_data(sample: Sample, maker: BatchMaker, features: FeatureStore) -> Any:
    """The sample's `fields` are left for the caller to place, but for `loss_weight`."""
    data = pyg.HeteroData() if maker.topology.typed else pyg.Data()
    ids: dict[Any, Any] = {}
    (node_sets, edge_sets), (nodes, edges, _) = maker.topology, sample.subgraph
    by_hop = maker.plan.subgraph_type == "directional"

    def put(kind: Any, **fields: Any) -> None:
        store = store_of(data, kind)
        for name, value in fields.items():
            # As in PyG, the data's own n_id and e_id win over the batch's.
            if value is not None and not (name in ("n_id", "e_id") and name in store):
                store[name] = value

    for name, by_type in sample.features.items():
        for kind, rows in by_type.items():
            store_of(data, kind)[name.removeprefix(_TABLE)] = rows
    for node_set, (n_id, groups, counts) in zip(node_sets, nodes, strict=True):
        put(node_set.name, n_id=n_id, batch=groups, num_sampled_nodes=counts if by_hop else None)
        store_of(data, node_set.name).num_nodes, ids[node_set.name] = n_id.shape[0], n_id
    for edge_set, (ends, e_id, counts) in zip(edge_sets, edges, strict=True):
        put(edge_set.name, edge_index=ends, e_id=e_id, num_sampled_edges=counts if by_hop else None)
        ids[edge_set.name or EDGES] = e_id
    for (group, name), kept in kept_values(features).items():
        store = data if group in (None, EDGES) else data[group]
        if name not in store and (kept.dimension is None or ids.get(group) is not None):
            store[name] = kept.value if kept.dimension is None else _select(kept, ids[group])
    data.loss_weight = sample.fields["loss_weight"]
    return data


def store_of(data: Any, kind: Any) -> Any:
    return data if kind is None else data[kind]


def _has_numbers(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _select(kept: Kept, ids: torch.Tensor) -> Any:
    if isinstance(kept.value, torch.Tensor):
        return kept.value.index_select(kept.dimension or 0, ids.to(kept.value.device)).to(
            ids.device
        )
    if isinstance(kept.value, np.ndarray):
        return kept.value.take(ids.cpu().numpy(), kept.dimension)
    if isinstance(kept.value, list | tuple):
        return [kept.value[place] for place in ids.tolist()]
    return kept.value[ids.cpu()]
