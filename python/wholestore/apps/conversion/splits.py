"""The nodes for training, validation and testing: drawn at random, or the user's own."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.conversion.by_node import NodeIds
from wholestore.apps.conversion.folder import has_label
from wholestore.apps.conversion.node_files import id_advice
from wholestore.apps.conversion.report import ConversionReport
from wholestore.comm.communicator import job_of
from wholestore.formats.node_table import open_node_table
from wholestore.formats.open import ReadOptions, find_files, open_array
from wholestore.formats.roles import column_names
from wholestore.formats.roles.node_ids import find_id
from wholestore.formats.roles.nodes import SPLIT_WORDS, NodeOptions, is_header
from wholestore.formats.source import naming, read_whole
from wholestore.formats.tables.fields import is_missing, is_truth
from wholestore.formats.tables.open import format_of_parts, open_table
from wholestore.formats.tables.table import CellType, ColumnRef, FileTable, TextOptions

USES = ("training", "validation", "testing")
DEFAULT_SHARES = (0.8, 0.1, 0.1)


class SplitFile(NamedTuple):
    """A file of ids, a mask, or a table with a column that names each node's part."""

    path: Path
    key: str | None = None
    text: TextOptions = TextOptions()
    id: ColumnRef | None = None


def random_split(
    comm: ws.Communicator, labels: ws.WholeTensor, shares: Sequence[float], seed: int
) -> list[torch.Tensor]:
    labelled = has_label(labels.local()).nonzero()[:, 0] + labels.row_range[0]
    return split_at_random(ws.from_local(comm, labelled)[:].numpy(), shares, seed)


def split_at_random(nodes: np.ndarray, shares: Sequence[float], seed: int) -> list[torch.Tensor]:
    ends = (np.cumsum(shares) * len(nodes)).round().astype(np.int64)
    parts = np.split(np.random.default_rng(seed).permutation(nodes), ends)[:-1]
    return [torch.from_numpy(np.sort(part)) for part in parts]


def count_splits(splits: Sequence[torch.Tensor], report: ConversionReport) -> None:
    report.count(", ".join(f"{len(s):,} for {use}" for use, s in zip(USES, splits, strict=True)))


def read_split(
    comm: ws.Communicator,
    parts: Sequence[SplitFile],
    nodes: NodeIds,
    y: ws.WholeTensor | None,
    report: ConversionReport,
) -> list[torch.Tensor]:
    """Collective. From three files, or one table. Each rank reads all of them."""
    job, kind = job_of(comm, "convert"), nodes.id_kind
    with job.vote("convert"):
        if len(parts) == 1:
            lists = _read_column(parts[0], kind, nodes.original_ids is not None)
        else:
            lists = [_read_list(part, kind, nodes.count) for part in parts]
    splits = []
    for use, ids, part in zip(USES, lists, itertools.cycle(parts), strict=False):
        found = nodes.find(ids)
        with job.vote("convert"), naming(part.path):
            if len(ids) and (found < 0).all():
                raise ws.InvalidValueError(
                    f"no id for {use} matches a node, such as {_first(ids)!r}"
                )
            if nodes.original_ids is None and (found < 0).any():
                raise ws.InvalidValueError(
                    f"it has the id {_first(ids[found < 0])}, but the nodes are 0 to "
                    f"{nodes.count - 1}"
                )
        found = found[found >= 0]
        found = found if y is None else found[has_label(y.gather(found)).numpy()]
        if dropped := len(ids) - len(found):
            cause = "have no label or are not in the graph, and were left out"
            report.warn(f"{part.path}: {dropped:,} of the nodes for {use} {cause}")
        splits.append(found)
    for (use, first), (other, second) in itertools.combinations(zip(USES, splits, strict=True), 2):
        if len(shared := np.intersect1d(first, second)):
            example = nodes.ids_of(shared[:1])[0]
            cause = f"{len(shared):,} nodes, such as {example!r}, are for both {use} and {other}"
            if use == USES[0]:
                raise ws.InvalidValueError(f"{cause}, which would make the scores too good")
            report.warn(cause)
    return [torch.from_numpy(split.astype(np.int64)) for split in splits]


def _read_list(part: SplitFile, kind: CellType, nodes: int) -> np.ndarray:
    paths = find_files(part.path)
    with naming(part.path):
        if format_of_parts(paths) in (None, "Parquet"):
            values = _read_ids(paths, part.text, kind)
        else:
            values = read_whole(open_array(paths[0], ReadOptions(part.key))).numpy()
            if values.shape[1:] not in ((), (1,)) or (values != values.astype(np.int64)).any():
                raise ws.InvalidValueError(
                    f"{part.key or 'its array'} must be a list of ids or one mask, not "
                    f"{values.dtype} of the shape {values.shape}; choose another with --split"
                )
            values = values.ravel()
        of_bits = values.dtype.kind != "S" and len(values) > 2 and np.isin(values, (0, 1)).all()
        if values.dtype == bool or of_bits:
            if len(values) < nodes:
                raise ws.InvalidValueError(f"its mask has {len(values)} values for {nodes} nodes")
            values = values.nonzero()[0]
    return np.asarray(values, "S" if kind is CellType.TEXT else np.int64)


def _read_ids(paths: list[Path], text: TextOptions, kind: CellType) -> np.ndarray:
    # A header that is taken for an id matches no node, and so gets a message.
    table = open_table(paths, text, lambda *_: True, kind is CellType.TEXT)
    first = (table.names or [""])[0]
    is_id = kind is CellType.TEXT and not is_header([first], [])
    if table.format == "text" and text.header is None and (is_truth(first) or is_id):
        table = open_table(paths, replace(text, header=False), words=True)
    column = find_id(table, True, False, None) or 0
    if table.sample and all(map(is_truth, table.column(column))):
        return _whole(table, {column: CellType.NUMBER})[0].astype(bool)
    return _whole(table, {column: kind})[0]


def _read_column(part: SplitFile, kind: CellType, relabel: bool) -> list[np.ndarray]:
    paths = find_files(part.path)
    with naming(part.path):
        if format_of_parts(paths) not in (None, "Parquet"):
            raise ws.InvalidValueError("one file for --split must be a table, or hold three arrays")
        options = NodeOptions(relabel=relabel, text=part.text, id=part.id)
        table, roles, _ = open_node_table(paths, options, kind is CellType.TEXT)
        column, ids = roles.split, roles.id
        if (
            column is None
            and table.width <= 2
            and not column_names.is_node_id(str(table.title(-1)))
        ):
            column = table.width - 1
        if column is None:
            raise ws.InvalidValueError("none of its columns holds train, val and test")
        ids = 0 if ids is None and table.width == 2 and column == 1 else ids
        words, *found = _whole(
            table, {column: CellType.TEXT} | ({} if ids is None else {ids: kind})
        )
        distinct, places = np.unique(words, return_inverse=True)
        uses = [word.decode(errors="replace").lower() for word in distinct.tolist()]
        if other := [use for use in uses if use not in SPLIT_WORDS and not is_missing(use)]:
            raise ws.InvalidValueError(f"{other[0]!r} is not train, val or test, nor empty")
    numbers = np.array([SPLIT_WORDS.get(use, -1) for use in uses], int)[places]
    every = (
        found[0] if found else np.arange(len(words)).astype("S" if kind is CellType.TEXT else int)
    )
    return [every[numbers == number] for number in range(3)]


def _whole(table: FileTable, kinds: dict[int, CellType]) -> list[np.ndarray]:
    advice = id_advice(list(kinds.values())[-1])
    blocks = [columns for columns, _ in table.read(kinds, 0, 1, advice)]
    return [np.concatenate([b[index] for b in blocks] or [np.empty(0, int)]) for index in kinds]


def _first(ids: np.ndarray) -> object:
    (value,) = ids[:1].tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value
