"""The folder of an OGB node-property data set, as the objects of a checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.conversion.by_node import NodeIds
from wholestore.apps.conversion.edge_list import plain_recipe
from wholestore.apps.conversion.folder import SPLITS
from wholestore.apps.conversion.node_files import NodeRows, read_plain
from wholestore.apps.conversion.report import ConversionReport
from wholestore.comm.communicator import job_of
from wholestore.formats.edges.options import EdgeOptions
from wholestore.formats.numpy_files import npz_keys
from wholestore.formats.source import naming
from wholestore.graph.csc import check_nodes
from wholestore.graph.from_file import read_edges
from wholestore.memory.placement import choose_placement

# OGB's loader adds the reverse edges of ogbn-products and ogbn-proteins, which have these splits.
_UNDIRECTED = ("sales_ranking", "species")


def is_ogb(folder: Path) -> bool:
    return (folder / "raw").is_dir() or (folder / "split").is_dir()


def read_ogb(comm: ws.Communicator, folder: Path, undirected: bool | None) -> dict[str, Any]:
    # These import pyarrow.
    from wholestore.apps.conversion.labels import LabelOptions
    from wholestore.apps.conversion.node_values import labels_by_node

    job, raw = job_of(comm, "convert"), folder / "raw"
    with job.vote("convert"), naming(folder):
        split = _find_split(folder)
        keys = npz_keys(raw / "data.npz") if (raw / "data.npz").exists() else None
    undirected = split.name in _UNDIRECTED if undirected is None else undirected

    tables: dict[str, ws.WholeTensor] = {}
    if keys is None:
        nodes = int(read_plain(comm, _csv(raw, "num-node-list"), np.int64)[:].sum())
        for name, stem in {"x": "node-feat", "edge_attr": "edge-feat", "y": "node-label"}.items():
            if _csv(raw, stem).exists():
                tables[name] = read_plain(comm, _csv(raw, stem), np.float32)
        edges, header = _csv(raw, "edge"), False
    else:
        edges, header = raw / "data.npz", None
        nodes = int(ws.from_files(comm, edges, key="num_nodes_list")[:].sum())
        for name, key in {"x": "node_feat", "edge_attr": "edge_feat"}.items():
            if key in keys:
                tables[name] = ws.from_files(comm, edges, key=key)
        tables["y"] = ws.from_files(comm, raw / "node-label.npz", key="node_label")
    placement = choose_placement(job, "convert", "auto", "cpu")
    read = read_edges(job, placement, edges, EdgeOptions(header=header, num_nodes=nodes))
    graph = ws.Graph(read.build(undirected))
    splits = [
        read_plain(comm, _csv(split, stem), np.int64)[:].flatten()
        for stem in ("train", "valid", "test")
    ]

    with job.vote("convert"), naming(folder):
        for name, table in tables.items():
            rows = read.count if name == "edge_attr" else nodes
            if len(table) != rows:
                raise ws.InvalidValueError(f"{name} has {len(table)} rows, and should have {rows}")
        check_nodes("the split", torch.cat(splits), nodes)
    objects: dict[str, Any] = {"graph": graph, **tables, **dict(zip(SPLITS, splits, strict=True))}
    if "y" in tables:
        labels = NodeRows(folder, "", nodes, tables["y"])
        options = LabelOptions(own_numbers=True, integers_are_classes=True)
        objects |= labels_by_node(comm, labels, NodeIds(nodes, None), options, ConversionReport())
    return objects | {"recipe": plain_recipe(tables.get("x"), undirected, False, {})}


def _find_split(folder: Path) -> Path:
    if (folder / "raw/relations").exists():
        raise ws.InvalidValueError(
            "it is a heterogeneous graph, and only one edge type can be taken"
        )
    splits = sorted(path for path in folder.glob("split/*") if path.is_dir())
    if not (folder / "raw").is_dir() or len(splits) != 1:
        raise ws.InvalidValueError(
            "an OGB folder holds raw/, and one split such as split/time/; for an edge list, name "
            "its file"
        )
    return splits[0]


def _csv(folder: Path, stem: str) -> Path:
    unpacked = folder / f"{stem}.csv"
    return unpacked if unpacked.exists() else folder / f"{stem}.csv.gz"
