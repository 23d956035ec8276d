"""An edge list with its features, labels and split, as the objects of a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.bundle import Bundle
from wholestore.apps.conversion.by_node import NodeIds, add_nodes, refuse_two_spellings
from wholestore.apps.conversion.folder import SPLITS, Conversion
from wholestore.apps.conversion.node_files import NodeFile, NodeRows, read_rows
from wholestore.apps.conversion.report import ConversionReport, with_flags
from wholestore.apps.conversion.splits import (
    DEFAULT_SHARES,
    SplitFile,
    count_splits,
    random_split,
    read_split,
)
from wholestore.comm.communicator import job_of
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.roles.nodes import NodeOptions
from wholestore.formats.tables.table import CellType, ColumnRef
from wholestore.graph.from_file import ReadEdges, read_edges
from wholestore.memory.placement import choose_placement


@dataclass(frozen=True)
class EdgeListInputs:
    edges: Path
    edge_options: EdgeOptions
    undirected: bool
    files: dict[str, NodeFile]  # of x and y
    fill: float | None
    marks: Sequence[str] | None  # for no label
    kind: str | None  # of the labels
    shares: Sequence[float] | None
    split: Sequence[SplitFile] | None
    seed: int


def read_edge_list(
    comm: ws.Communicator,
    inputs: EdgeListInputs,
    report: ConversionReport,
    like: Conversion | None = None,
) -> dict[str, Any]:
    """Collective. `like` is a run's, to encode alike."""
    # These import pyarrow.
    from wholestore.apps.conversion.labels import LabelOptions
    from wholestore.apps.conversion.node_values import features_by_node, labels_by_node

    with job_of(comm, "convert").vote("convert"):
        bundle = Bundle(inputs.edges)
        attributes = bundle.find("edge_attr")
    inputs = _completed(comm, inputs, bundle)
    options, lone = inputs.edge_options, 0
    if options.relabel:
        edges = _read_edges(comm, inputs.edges, options)
        id_kind = NodeIds(0, edges.original_ids).id_kind
        files = {name: _read(comm, inputs, name, id_kind) for name in inputs.files}
        lone = add_nodes(comm, edges, files.values(), options.relabel == "text")
        if options.relabel != "text":
            refuse_two_spellings(comm, NodeIds(0, edges.original_ids))
    else:
        files = {name: _read(comm, inputs, name, CellType.INTEGER) for name in inputs.files}
        edges = _read_counted_edges(comm, inputs, files)
    with with_flags():
        graph = ws.Graph(edges.build(inputs.undirected))
    report.describe("Edges", inputs.edges, edges.summary)
    without = f", of which {lone:,} have no edge" * bool(lone)
    report.count(f"{edges.count:,} edges, {graph.num_nodes:,} nodes{without}")

    objects: dict[str, Any] = {"graph": graph}
    nodes, count = NodeIds(graph.num_nodes, edges.original_ids), edges.count
    del edges
    for name, rows in files.items():
        report.describe({"x": "Features", "y": "Labels"}[name], rows.path, rows.summary)
        with with_flags(f"{name}-"):
            if name == "x":
                objects["x"] = features_by_node(comm, rows, nodes, inputs.fill, report)
            else:
                # Beside the edges, as in PyG's Data, integers are classes by convention.
                in_bundle = rows.path == inputs.edges and inputs.kind is None
                asked = LabelOptions(inputs.kind, inputs.marks, None, True, in_bundle)
                objects |= labels_by_node(comm, rows, nodes, asked.like(like), report)
    objects |= _split(comm, inputs, nodes, objects.get("y"), like, report)
    titles = {name: rows.titles for name, rows in files.items() if rows.titles}
    weighted = options.weight is not None
    objects["recipe"] = plain_recipe(objects.get("x"), inputs.undirected, weighted, titles)
    if attributes is not None and attributes[1] == count:
        objects["edge_attr"] = ws.from_files(comm, inputs.edges, key=attributes[0])
    elif attributes is not None:
        bundle.leave_out(attributes[0], "has no row for each edge")
    report.warnings += bundle.warnings
    return objects


def plain_recipe(
    x: ws.WholeTensor | None, undirected: bool, weighted: bool, titles: dict[str, list[ColumnRef]]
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


def _completed(comm: ws.Communicator, inputs: EdgeListInputs, bundle: Bundle) -> EdgeListInputs:
    """What the user did not give comes from the file of the edges, if that has it."""
    files, options, split = dict(inputs.files), inputs.edge_options, inputs.split
    nodes = bundle.num_nodes if options.num_nodes is None else options.num_nodes
    options = options if options.relabel else replace(options, num_nodes=nodes)
    with job_of(comm, "convert").vote("convert"):
        held = {name: found for name in "xy" if name not in files and (found := bundle.find(name))}
        if split is None and inputs.shares is None:
            split = bundle.split()
        elif split is not None and len(split) == 1:
            split = Bundle(split[0].path).split() or split
    least = _least_rows(comm, inputs.edges, options) if held else 0
    for name, (key, rows) in held.items():
        if rows >= least and nodes in (None, rows):
            files[name], nodes = NodeFile(inputs.edges, NodeOptions(key=key)), rows
        else:
            bundle.leave_out(key, f"has {rows:,} rows, not one for each node")
    return replace(inputs, edge_options=options, files=dict(sorted(files.items())), split=split)


def _least_rows(comm: ws.Communicator, path: Path, options: EdgeOptions) -> float:
    """That an array needs to have one for each id."""
    edges = _read_edges(comm, path, options)
    if (ids := edges.original_ids) is None or not len(ids):
        return edges.least_nodes
    lowest, highest = NodeIds(len(ids), ids).ids_of(np.array([0, len(ids) - 1]))
    return math.inf if isinstance(highest, str) or int(lowest) < 0 else highest + 1


def _read(
    comm: ws.Communicator,
    inputs: EdgeListInputs,
    name: str,
    id_kind: CellType,
    header: bool | None = None,
) -> NodeRows:
    file = inputs.files[name]
    if header is not None:
        file = replace(
            file, options=replace(file.options, text=replace(file.options.text, header=header))
        )
    with with_flags(f"{name}-"):
        return read_rows(comm, file, name == "y", id_kind)


def _read_edges(comm: ws.Communicator, path: Path, options: EdgeOptions) -> ReadEdges:
    job = job_of(comm, "convert")
    with with_flags():
        return read_edges(job, choose_placement(job, "convert", "auto", "cpu"), path, options)


def _read_counted_edges(
    comm: ws.Communicator, inputs: EdgeListInputs, files: dict[str, NodeRows]
) -> ReadEdges:
    """The last nodes may have no edge, so a file with a row for each tells how many there are."""
    options = inputs.edge_options
    complete = [
        n for n, rows in files.items() if rows.ids is None or (n == "x" and inputs.fill is None)
    ]
    if options.num_nodes is not None or not complete:
        edges = _read_edges(comm, inputs.edges, options)
        if options.num_nodes is None and "x" in files and (ids := files["x"].ids) is not None:
            described = max(from_all(comm, int(ids.max(initial=-1)) + 1))
            edges.num_nodes = max(edges.num_nodes or 0, edges.least_nodes, described)
        return edges

    name, rows = complete[0], files[complete[0]]
    count = rows.count
    most = count + (rows.may_be_header and bool(rows.has_header))
    edges = _read_edges(comm, inputs.edges, replace(options, num_nodes=most))
    if edges.least_nodes > count:
        files[name] = _read(comm, inputs, name, CellType.INTEGER, header=False)
    elif rows.may_be_header and not rows.has_header and edges.least_nodes < count:
        raise ws.InvalidValueError(
            f"{rows.path}: its first row may be a header, as the last node has no edge; pass "
            f"--{name}-header or --no-{name}-header"
        )
    edges.num_nodes = max(count, edges.least_nodes)
    return edges


def _split(
    comm: ws.Communicator,
    inputs: EdgeListInputs,
    nodes: NodeIds,
    y: Any,
    like: Conversion | None,
    report: ConversionReport,
) -> dict[str, Any]:
    if inputs.split is not None:
        with with_flags("split-"):
            splits = read_split(comm, inputs.split, nodes, y, report)
        source = ", ".join(f"{part.key or part.path}" for part in inputs.split)
    elif y is not None:
        splits = random_split(comm, y, inputs.shares or DEFAULT_SHARES, inputs.seed)
        source = f"at random, with the seed {inputs.seed}"
    else:
        return {}
    if inputs.split is not None and not len(splits[0]) and like is None:
        raise ws.InvalidValueError(f"{inputs.split[0].path}: it gives no node for training")
    report.lines.append(f"Split: {source}")
    count_splits(splits, report)
    return dict(zip(SPLITS, splits, strict=True))
