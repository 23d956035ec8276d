"""The arrays of a node-classification task, from an .npz file or generated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wholestore.errors import InvalidIdError, InvalidValueError
from wholestore.io.formats import ReadOptions, open_source
from wholestore.io.source import naming, read_whole

_SPLITS = ("train_idx", "val_idx", "test_idx")


@dataclass
class Dataset:
    x: np.ndarray | None
    edge_index: np.ndarray
    y: np.ndarray
    train_idx: np.ndarray
    val_idx: np.ndarray
    test_idx: np.ndarray


def planted_communities(seed: int, nodes: int = 20_000, classes: int = 8) -> Dataset:
    """A graph whose features alone say little about a node's class, while its neighbours' do."""
    random = np.random.default_rng(seed)
    y = np.arange(nodes) % classes
    x = 0.1 * random.normal(size=(classes, 64))[y] + random.normal(size=(nodes, 64))
    sources = random.integers(nodes, size=8 * nodes)
    anywhere = random.integers(nodes, size=len(sources))
    same_class = anywhere // classes * classes + y[sources]
    targets = np.where(random.random(len(sources)) < 0.8, same_class, anywhere)
    edges = np.stack([np.concatenate([sources, targets]), np.concatenate([targets, sources])])
    train, validation, test, _ = np.split(random.permutation(nodes), [2000, 3000, 7000])
    return Dataset(x.astype(np.float32), edges, y, train, validation, test)


def read_dataset(path: Path, with_features: bool) -> Dataset:
    """Leaves the features in the file, for each rank to read its own."""
    arrays = {name: _read_array(path, name) for name in ("edge_index", "y", *_SPLITS)}
    shape = open_source(path, ReadOptions(key="x")).shape if with_features else None
    with naming(path):
        if shape is not None and (len(shape) != 2 or 0 in shape):
            raise InvalidValueError(f"x must have the shape (nodes, features), not {shape}")
        return _checked(Dataset(None, **arrays), shape[0] if shape else len(arrays["y"]))


def _read_array(path: Path, name: str) -> np.ndarray:
    source = open_source(path, ReadOptions(key=name))
    with naming(path):
        return read_whole(source).numpy()


def _checked(data: Dataset, nodes: int) -> Dataset:
    if data.edge_index.ndim != 2 or len(data.edge_index) != 2:
        raise InvalidValueError(
            f"edge_index must have the shape (2, edges), not {data.edge_index.shape}"
        )
    data.edge_index = _node_ids("edge_index", data.edge_index, nodes)
    if data.y.shape not in ((nodes,), (nodes, 1)) or data.y.dtype.kind not in "biuf":
        raise InvalidValueError(
            f"y must be one class for each of {nodes} nodes, not {_form(data.y)}"
        )

    labels = data.y.reshape(nodes)
    data.y = np.full(nodes, -1, np.int64)  # nodes outside the splits need no label
    for name in _SPLITS:
        split = getattr(data, name)
        if split.dtype == bool and split.shape == (nodes,):
            split = split.nonzero()[0]
        if split.ndim != 1 or len(split) == 0:
            raise InvalidValueError(
                f"{name} must list at least one node, not have the shape {split.shape}"
            )
        split = _node_ids(name, split, nodes)
        setattr(data, name, split)
        classes = labels[split].astype(np.float64)
        valid = (classes >= 0) & (classes < max(nodes, 2**16)) & (classes == classes.round())
        if not valid.all():
            node = split[valid.argmin()]
            raise InvalidValueError(
                f"y is {labels[node]} for node {node} of {name}; classes are numbered from 0"
            )
        data.y[split] = classes
    return data


def _node_ids(name: str, ids: np.ndarray, nodes: int) -> np.ndarray:
    if ids.dtype.kind not in "iu" and ids.size > 0:
        raise InvalidValueError(f"{name} must hold integer node ids, not {ids.dtype}")
    for node in (ids.min(), ids.max()) if ids.size > 0 else ():
        if not 0 <= node < nodes:
            raise InvalidIdError(f"{name} holds id {node}, but the nodes are 0 to {nodes - 1}")
    return ids.astype(np.int64, copy=False)


def _form(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {array.shape}"
