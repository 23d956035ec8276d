"""A task's data in the store: from a server, a converted folder or an .npz file, or generated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.conversion.folder import SPLITS, Conversion, names_in, read_conversion
from wholestore.apps.training import dataset, fingerprint
from wholestore.apps.training.settings import Settings
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.graph.graph import topology_of
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.whole_tensor import table_of

_HELD_OUT = ("val_edges", "test_edges")
_CHECKED_BYTES = 2**20  # at a time; malloc would keep larger temporaries for the whole run

_HOW_TO_GET = {
    "x": "convert it with --features, or train with --train-embedding",
    "y": "convert it with --labels or a [target], or train with --task link",
}


class Supervision(NamedTuple):
    y: ws.WholeTensor
    splits: Sequence[np.ndarray]
    kind: str  # "classes", "numbers" or "labels"
    outputs: int  # that a model needs


class TaskData(NamedTuple):
    """A plain graph's one node type is None."""

    graph: ws.Graph | ws.HeteroGraph
    features: dict[Any, ws.WholeTensor]  # of the node types that have any
    conversion: Conversion
    fingerprint: dict[str, str]  # empty unless it was asked for
    labels: Supervision | None
    held_out: Sequence[dict[str, ws.WholeTensor]]  # edges for validation and testing, by name

    @property
    def target(self) -> Any:
        """The type of the labelled nodes, or the name of the edges to predict."""
        return self.conversion.target.get("table")

    @property
    def counts(self) -> dict[Any, int]:
        return {nodes.name: nodes.size for nodes in topology_of(self.graph).nodes}


def load(comm: ws.Communicator, settings: Settings, *, labelled: bool, digests: bool) -> TaskData:
    """Collective."""
    job, path = job_of(comm, "train"), settings.data
    wanted = ["x"] * (not settings.train_embedding) + ["y", *SPLITS] * labelled
    with job.vote("reading the data"):
        _check_options_of_x(settings)
    folder = path if path is not None and path.is_dir() else None
    fetch = _attach if settings.attach is not None else _open if folder else _read
    found = fetch(comm, settings, wanted)
    conversion = read_conversion(comm, folder, found["graph"])
    digested = {}
    if digests and path is not None and folder is None:
        digested = fingerprint.of_file(comm, path)
    elif digests:
        named = {"ids": conversion.ids, "classes": conversion.classes, "encoding": conversion.form}
        digested = fingerprint.of_objects(comm, found | named)

    held_out = [found[name] for name in _HELD_OUT if name in found]
    data = TaskData(found["graph"], {}, conversion, digested, None, held_out)
    x = found.pop("x", {})
    x = x if isinstance(x, dict) else {None: x}
    for kind in list(x):
        with job.vote("reading the data"), naming(settings.source):
            _check_features(x[kind], data.counts[kind])
        data.features[kind] = _quantized(x.pop(kind), settings)
    return data._replace(labels=_supervision(comm, settings, data, found)) if labelled else data


def _supervision(
    comm: ws.Communicator, settings: Settings, data: TaskData, found: dict[str, Any]
) -> Supervision:
    job, y, nodes = job_of(comm, "train"), found["y"], data.counts[data.target]
    with job.vote("reading the data"), naming(settings.source):
        dataset.check_label_shape(y.shape, nodes)
        splits = [dataset.check_split(name, np.asarray(found[name]), nodes) for name in SPLITS]
        width = y.shape[1:].numel()
        stated = "labels" if width > 1 else data.conversion.target.get("kind")
        if stated and settings.y_kind not in (None, stated):
            raise ws.InvalidValueError(f"its y holds {stated}; drop --y-kind")
    kind, classes = stated or settings.y_kind or "classes", len(data.conversion.classes or ())
    step = rows_per_chunk(8 * width)
    for name, split in zip(SPLITS, splits, strict=True):
        for ids in np.split(split, range(step, len(split), step)):
            labels = y.gather(ids).view(-1, width).cpu().double().numpy()
            with job.vote("reading the data"), naming(settings.source):
                dataset.check_labels(name, ids, labels, kind, nodes)
            classes = max(classes, int(labels.max()) + 1)
    return Supervision(y, splits, kind, classes if kind == "classes" else width)


def _check_options_of_x(settings: Settings) -> None:
    unread = "is for x, which --train-embedding does not read"
    if settings.train_embedding and settings.quantize:
        raise ws.InvalidValueError(f"--quantize {unread}")
    if settings.x_on_disk and (settings.train_embedding or settings.data is None):
        cause = unread if settings.train_embedding else "needs DATA, in whose files x stays"
        raise ws.InvalidValueError(f"--memory-location disk {cause}")


def _quantized(x: ws.WholeTensor, settings: Settings) -> ws.WholeTensor:
    """Collective."""
    format = table_of(x, "x").codec.name
    if settings.quantize in (None, format):
        return x
    if format is not None:
        raise ws.InvalidValueError(f"{settings.source}: x is {format} already; drop --quantize")
    if settings.x_on_disk:
        raise ws.InvalidValueError(
            "x on disk stays as it is stored; pass --quantize to `wholestore convert` instead"
        )
    return x.quantize(settings.quantize)


def _attach(comm: ws.Communicator, settings: Settings, wanted: list[str]) -> dict[str, Any]:
    assert settings.attach is not None
    found = ws.attach(comm, settings.attach, names=["graph", *wanted])
    for name, thing in found.items():
        kind = ws.Graph if name == "graph" else ws.WholeTensor
        if name in SPLITS:
            found[name] = thing[:].cpu() if isinstance(thing, ws.WholeTensor) else thing
        elif not isinstance(thing, kind):
            raise ws.InvalidTypeError(
                f"{settings.attach}: {name} must be a {kind.__name__}, not a {type(thing).__name__}"
            )
    return found


def _open(comm: ws.Communicator, settings: Settings, wanted: list[str]) -> dict[str, Any]:
    path = settings.data
    assert path is not None
    with job_of(comm, "train").vote("reading the data"):
        if not (held := names_in(path)):
            raise ws.InvalidValueError(f"{path} is a folder that `wholestore convert` has not made")
        for name in (name for name in ("graph", *wanted) if name not in held):
            hint = _HOW_TO_GET.get(name, "make it with `wholestore convert`")
            raise ws.InvalidValueError(f"{path} has no {name}; {hint}")
    names, x = ["graph", *wanted, *(name for name in _HELD_OUT if name in held)], {}
    if settings.x_on_disk:
        names.remove("x")
        x = ws.open(comm, path, names="x", memory_location="disk")
    return ws.open(comm, path, names=names, **settings.memory) | x


def _read(comm: ws.Communicator, settings: Settings, wanted: list[str]) -> dict[str, Any]:
    path, memory = settings.data, settings.memory
    nodes: int | None
    with job_of(comm, "train").vote("reading the data"):
        if path is None:
            found = vars(dataset.planted_communities(settings.seed))
            nodes = len(found["y"])
        else:
            found, nodes = dataset.read_arrays(path, wanted)
    graph = ws.Graph.from_edges(comm, *found["edge_index"], num_nodes=nodes, **memory)
    found = {"graph": graph} | {name: found[name] for name in wanted if name in found}
    if "y" in wanted:
        found["y"] = ws.from_tensor(comm, found["y"], **memory)
    if "x" in wanted and path is None:
        found["x"] = ws.from_tensor(comm, found["x"], **memory)
    elif settings.x_on_disk and path is not None:
        found["x"] = ws.from_files(comm, path, key="x", memory_location="disk")
    elif "x" in wanted and path is not None:
        options = {"dtype": torch.float32, "quantize": settings.quantize, **memory}
        found["x"] = ws.from_files(comm, path, key="x", **options)
    return found


def _check_features(x: ws.WholeTensor, nodes: int) -> None:
    dataset.check_feature_shape(x.shape, nodes)
    table = table_of(x, "x")
    if not table.row.dtype.is_floating_point:  # integers and codes are all finite
        return
    step = rows_per_chunk(table.row.size, _CHECKED_BYTES)
    for ids, rows in table.blocks(step):
        if len(bad := rows.isfinite().all(1).logical_not().nonzero()):
            raise ws.InvalidValueError(f"x is not finite in row {int(ids[int(bad[0])])}")
