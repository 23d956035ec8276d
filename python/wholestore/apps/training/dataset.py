"""The arrays of a task, from an .npz file or generated, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import wholestore as ws
from wholestore.checks import MAX_ROWS
from wholestore.formats.numpy_files import npz_keys
from wholestore.formats.open import ReadOptions, marked_format, open_source
from wholestore.formats.source import naming, read_whole


@dataclass
class Dataset:
    x: np.ndarray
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


def read_arrays(path: Path, names: list[str]) -> tuple[dict[str, Any], int | None]:
    """The arrays, and the number of nodes. x stays in the file, for each rank to read its own."""
    with naming(path):
        if marked_format(path) is None:
            raise ws.InvalidValueError(
                "it is not a .npy, .npz or other array file; to train on an edge list, run "
                "`wholestore convert` first"
            )
    arrays = {name: _read_array(path, name) for name in ("edge_index", *names) if name != "x"}
    counted = next((name for name in ("x", "y") if name in (*names, *npz_keys(path))), None)
    shape = open_source(path, ReadOptions(key=counted)).shape if counted else (None,)
    edges, nodes = arrays["edge_index"], shape[0]
    with naming(path):
        if edges.ndim != 2 or len(edges) != 2:
            raise ws.InvalidValueError(
                f"edge_index must have the shape (2, edges), not {edges.shape}"
            )
        arrays["edge_index"] = _node_ids("edge_index", edges, MAX_ROWS if nodes is None else nodes)
    return arrays, nodes


def check_feature_shape(shape: Sequence[int], nodes: int) -> None:
    if len(shape) != 2 or shape[1] == 0 or shape[0] != nodes:
        raise ws.InvalidValueError(f"x must have the shape (nodes, features), not {tuple(shape)}")


def check_label_shape(shape: Sequence[int], nodes: int) -> None:
    if len(shape) not in (1, 2) or 0 in shape or shape[0] != nodes:
        raise ws.InvalidValueError(
            f"y must have a label, or a row of them, for each of {nodes} nodes, not "
            f"the shape {tuple(shape)}"
        )


def check_split(name: str, split: np.ndarray, nodes: int) -> np.ndarray:
    if split.dtype == bool and split.shape == (nodes,):
        split = split.nonzero()[0]
    if split.ndim != 1 or len(split) == 0:
        raise ws.InvalidValueError(
            f"{name} must list at least one node, not have the shape {split.shape}"
        )
    return _node_ids(name, split, nodes)


def check_labels(name: str, ids: np.ndarray, labels: np.ndarray, kind: str, nodes: int) -> None:
    """`labels` has a row for each of `ids`, which are of the split `name`."""
    if kind == "classes":
        valid = (labels >= 0) & (labels < max(nodes, 2**16)) & (labels == labels.round())
        rule = "classes are numbered from 0, and other numbers need --y-kind numbers"
    elif kind == "labels":
        valid, rule = (labels == 0) | (labels == 1), "each of several labels is 0 or 1"
    else:
        valid, rule = np.isfinite(labels), "a number must be finite"
    for row, column in np.argwhere(~valid)[:1]:
        raise ws.InvalidValueError(
            f"y is {labels[row, column]:g} for node {ids[row]} of {name}; {rule}"
        )


def _read_array(path: Path, name: str) -> np.ndarray:
    source = open_source(path, ReadOptions(key=name))
    with naming(path):
        return read_whole(source).numpy()


def _node_ids(name: str, ids: np.ndarray, nodes: int) -> np.ndarray:
    if ids.dtype.kind not in "iu" and ids.size > 0:
        raise ws.InvalidValueError(f"{name} must hold integer node ids, not {ids.dtype}")
    for node in (ids.min(), ids.max()) if ids.size > 0 else ():
        if not 0 <= node < nodes:
            raise ws.InvalidIdError(f"{name} holds id {node}, but the nodes are 0 to {nodes - 1}")
    return ids.astype(np.int64, copy=False)
