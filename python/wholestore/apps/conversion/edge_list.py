"""An edge list with its features, labels and split, as the objects of a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from wholestore.apps.conversion.bundle import Bundle
from wholestore.apps.conversion.by_node import Nodes, add_nodes, refuse_two_spellings
from wholestore.apps.conversion.folder import SPLITS, Conversion
from wholestore.apps.conversion.node_files import NodeFile, NodeRows, read_rows
from wholestore.apps.conversion.report import Report, from_all, with_flags
from wholestore.apps.conversion.splits import (
    DEFAULT_SHARES,
    Part,
    count_splits,
    random_split,
    read_split,
)
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.roles.nodes import NodeOptions
from wholestore.formats.tables.table import Column, Kind
from wholestore.graph.from_file import ReadEdges, read_edges
from wholestore.graph.graph import Graph
from wholestore.memory.placement import choose_placement
from wholestore.persist.from_files import from_files
from wholestore.table.front.whole_tensor import WholeTensor


@dataclass(frozen=True)
class Request:
    edges: Path
    edge_options: EdgeOptions
    undirected: bool
    files: dict[str, NodeFile]  # of x and y
    fill: float | None
    marks: Sequence[str] | None  # for no label
    kind: str | None  # of the labels
    shares: Sequence[float] | None
    split: Sequence[Part] | None
    seed: int


def read_edge_list(
    comm: Communicator, request: Request, report: Report, like: Conversion | None = None
) -> dict[str, Any]:
    """Collective. `like` is a run's, to encode alike."""
    # These import pyarrow.
    from wholestore.apps.conversion.labels import LabelOptions
    from wholestore.apps.conversion.node_values import features_by_node, labels_by_node

    with job_of(comm, "convert").vote("convert"):
        bundle = Bundle(request.edges)
        attributes = bundle.find("edge_attr")
    request = _completed(comm, request, bundle)
    options, lone = request.edge_options, 0
    if options.relabel:
        edges = _read_edges(comm, request.edges, options)
        id_kind = Nodes(0, edges.original_ids).id_kind
        files = {name: _read(comm, request, name, id_kind) for name in request.files}
        lone = add_nodes(comm, edges, files.values(), options.relabel == "text")
        if options.relabel != "text":
            refuse_two_spellings(comm, Nodes(0, edges.original_ids))
    else:
        files = {name: _read(comm, request, name, Kind.INTEGER) for name in request.files}
        edges = _read_counted_edges(comm, request, files)
    with with_flags():
        graph = Graph(edges.build(request.undirected))
    report.describe("Edges", request.edges, edges.summary)
    without = f", of which {lone:,} have no edge" * bool(lone)
    report.count(f"{edges.count:,} edges, {graph.num_nodes:,} nodes{without}")

    objects: dict[str, Any] = {"graph": graph}
    nodes, count = Nodes(graph.num_nodes, edges.original_ids), edges.count
    del edges
    for name, rows in files.items():
        report.describe({"x": "Features", "y": "Labels"}[name], rows.path, rows.summary)
        with with_flags(f"{name}-"):
            if name == "x":
                objects["x"] = features_by_node(comm, rows, nodes, request.fill, report)
            else:
                # Beside the edges, as in PyG's Data, integers are classes by convention.
                in_bundle = rows.path == request.edges and request.kind is None
                asked = LabelOptions(request.kind, request.marks, None, True, in_bundle)
                objects |= labels_by_node(comm, rows, nodes, asked.like(like), report)
    objects |= _split(comm, request, nodes, objects.get("y"), like, report)
    titles = {name: rows.titles for name, rows in files.items() if rows.titles}
    weighted = options.weight is not None
    objects["recipe"] = plain_recipe(objects.get("x"), request.undirected, weighted, titles)
    if attributes is not None and attributes[1] == count:
        objects["edge_attr"] = from_files(comm, request.edges, key=attributes[0])
    elif attributes is not None:
        bundle.leave_out(attributes[0], "has no row for each edge")
    report.warnings += bundle.warnings
    return objects


def plain_recipe(
    x: WholeTensor | None, undirected: bool, weighted: bool, titles: dict[str, list[Column]]
) -> dict[str, Any]:
    """`titles` are those of the columns of x and y, where they came from tables."""
    names = [title for title in titles.get("x", []) if isinstance(title, str)]
    form = {
        "--undirected": undirected,
        "--weight": weighted,
        "the shape of a node's features": None if x is None else list(x.shape[1:]),
        "the features' names": names or None,
    }
    return {"form": form, "columns": titles}


def _completed(comm: Communicator, request: Request, bundle: Bundle) -> Request:
    """What the user did not give comes from the file of the edges, if that has it."""
    files, options, split = dict(request.files), request.edge_options, request.split
    nodes = bundle.num_nodes if options.num_nodes is None else options.num_nodes
    options = options if options.relabel else replace(options, num_nodes=nodes)
    with job_of(comm, "convert").vote("convert"):
        held = {name: found for name in "xy" if name not in files and (found := bundle.find(name))}
        if split is None and request.shares is None:
            split = bundle.split()
        elif split is not None and len(split) == 1:
            split = Bundle(split[0].path).split() or split
    least = _least_rows(comm, request.edges, options) if held else 0
    for name, (key, rows) in held.items():
        if rows >= least and nodes in (None, rows):
            files[name], nodes = NodeFile(request.edges, NodeOptions(key=key)), rows
        else:
            bundle.leave_out(key, f"has {rows:,} rows, not one for each node")
    return replace(request, edge_options=options, files=dict(sorted(files.items())), split=split)


def _least_rows(comm: Communicator, path: Path, options: EdgeOptions) -> float:
    """That an array needs to have one for each id."""
    edges = _read_edges(comm, path, options)
    if (ids := edges.original_ids) is None or not len(ids):
        return edges.least_nodes
    lowest, highest = Nodes(len(ids), ids).ids_of(np.array([0, len(ids) - 1]))
    return math.inf if isinstance(highest, str) or int(lowest) < 0 else highest + 1


def _read(
    comm: Communicator, request: Request, name: str, id_kind: Kind, header: bool | None = None
) -> NodeRows:
    file = request.files[name]
    if header is not None:
        file = replace(
            file, options=replace(file.options, text=replace(file.options.text, header=header))
        )
    with with_flags(f"{name}-"):
        return read_rows(comm, file, name == "y", id_kind)


def _read_edges(comm: Communicator, path: Path, options: EdgeOptions) -> ReadEdges:
    job = job_of(comm, "convert")
    with with_flags():
        return read_edges(job, choose_placement(job, "convert", "auto", "cpu"), path, options)


def _read_counted_edges(
    comm: Communicator, request: Request, files: dict[str, NodeRows]
) -> ReadEdges:
    """The last nodes may have no edge, so a file with a row for each tells how many there are."""
    options = request.edge_options
    complete = [
        n for n, rows in files.items() if rows.ids is None or (n == "x" and request.fill is None)
    ]
    if options.num_nodes is not None or not complete:
        edges = _read_edges(comm, request.edges, options)
        if options.num_nodes is None and "x" in files and (ids := files["x"].ids) is not None:
            described = max(from_all(comm, int(ids.max(initial=-1)) + 1))
            edges.num_nodes = max(edges.num_nodes or 0, edges.least_nodes, described)
        return edges

    name, rows = complete[0], files[complete[0]]
    count = rows.count
    most = count + (rows.may_be_header and bool(rows.has_header))
    edges = _read_edges(comm, request.edges, replace(options, num_nodes=most))
    if edges.least_nodes > count:
        files[name] = _read(comm, request, name, Kind.INTEGER, header=False)
    elif rows.may_be_header and not rows.has_header and edges.least_nodes < count:
        raise InvalidValueError(
            f"{rows.path}: its first row may be a header, as the last node has no edge; pass "
            f"--{name}-header or --no-{name}-header"
        )
    edges.num_nodes = max(count, edges.least_nodes)
    return edges


def _split(
    comm: Communicator,
    request: Request,
    nodes: Nodes,
    y: Any,
    like: Conversion | None,
    report: Report,
) -> dict[str, Any]:
    if request.split is not None:
        with with_flags("split-"):
            splits = read_split(comm, request.split, nodes, y, report)
        source = ", ".join(f"{part.key or part.path}" for part in request.split)
    elif y is not None:
        splits = random_split(comm, y, request.shares or DEFAULT_SHARES, request.seed)
        source = f"at random, with the seed {request.seed}"
    else:
        return {}
    if request.split is not None and not len(splits[0]) and like is None:
        raise InvalidValueError(f"{request.split[0].path}: it gives no node for training")
    report.lines.append(f"Split: {source}")
    count_splits(splits, report)
    return dict(zip(SPLITS, splits, strict=True))
