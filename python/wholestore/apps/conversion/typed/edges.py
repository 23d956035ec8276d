"""The edges that a schema's links make, each with its reverse."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.report import ConversionReport
from wholestore.apps.conversion.typed.numbering import IdColumn, NodeNumbering
from wholestore.apps.conversion.typed.reading import TablePart
from wholestore.checks import MAX_EDGE_TYPES
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.formats.tables.cells import distinct, texts
from wholestore.formats.tables.table import ColumnRef
from wholestore.graph.topology import EdgeType


@dataclass
class EdgesByType:
    """This rank's, by type."""

    ends: dict[EdgeType, np.ndarray] = field(default_factory=dict)  # 2 x E
    times: dict[EdgeType, np.ndarray] = field(default_factory=dict)
    held_out: dict[str, dict[EdgeType, np.ndarray]] = field(default_factory=dict)
    # The pairs of node types whose relations a column names, and whether those have times.
    open: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, kind: EdgeType, ends: np.ndarray, times: np.ndarray | None) -> None:
        reverse = kind[2], f"rev_{kind[1]}", kind[0]
        for name, its_ends in ((kind, ends), (reverse, ends[::-1])):
            if name in self.ends:
                raise ws.InvalidValueError(f"two tables or columns give edges of the type {name}")
            self.ends[name] = its_ends
            self.times |= {} if times is None else {name: times}

    def arrange(self, kinds: Sequence[EdgeType]) -> None:
        """As a run's were, which has weights for each. One that is lacking here gets no edges."""
        kinds = [kind for kind in kinds if kind in self.ends or (kind[0], kind[2]) in self.open]
        for kind in (kind for kind in kinds if kind not in self.ends):
            self.times |= {kind: np.empty(0, np.int64)} if self.open[kind[0], kind[2]] else {}
        self.ends = {kind: np.empty((2, 0), np.int64) for kind in kinds} | self.ends


def make_edges(
    comm: ws.Communicator,
    parts: Sequence[TablePart],
    numbering: NodeNumbering,
    strict: bool,
    report: ConversionReport,
) -> EdgesByType:
    """Collective. With `strict`, a column of links must give some edge."""
    edges = EdgesByType()
    for place, part in enumerate(parts):
        spec, found = part.spec, []
        for column, kind in spec.links.items():
            found.append(numbering.find(kind, ids := numbering.links[place, column]))
            _check_links(comm, part, column, ids, found[-1], strict, report)
        if not spec.edges:
            for (column, kind), nodes in zip(spec.links.items(), found, strict=True):
                ends = np.stack([numbering.of_rows[spec.name], nodes])[:, nodes >= 0]
                edges.add((spec.name, str(column), kind), ends, None)
            continue
        (source, target), ends = spec.links.values(), np.stack(found)
        if spec.relation is not None:
            edges.open |= dict.fromkeys([(source, target), (target, source)], spec.time is not None)
        for name, rows in _by_relation(comm, part).items():
            rows = rows[(ends[:, rows] >= 0).all(0)]
            if spec.held_out is None:
                times = None if part.times is None else part.times.values[rows]
                edges.add((source, name, target), ends[:, rows], times)
            else:
                edges.held_out.setdefault(spec.held_out, {})[source, name, target] = ends[:, rows]
    return edges


def _by_relation(comm: ws.Communicator, part: TablePart) -> dict[str, np.ndarray]:
    if part.spec.relation is None:
        return {part.spec.name: np.arange(part.rows)}
    with job_of(comm, "convert").vote("convert"), naming(part.spec.file):
        cells = part[part.spec.relation]
        cells.refuse(cells.missing(()), lambda _: "the row has no relation")
        own, places = distinct(cells.words())
    names = from_all(comm, own[:MAX_EDGE_TYPES])
    relations = sorted({name for its in names for name in its})
    if 2 * len(relations) > MAX_EDGE_TYPES:
        raise ws.InvalidValueError(f"{part.spec.file}: it has over {MAX_EDGE_TYPES // 2} relations")
    return {r: np.flatnonzero(places == (own.index(r) if r in own else -1)) for r in relations}


def _check_links(
    comm: ws.Communicator,
    part: TablePart,
    column: ColumnRef,
    ids: IdColumn,
    nodes: np.ndarray,
    strict: bool,
    report: ConversionReport,
) -> None:
    strays = np.flatnonzero((nodes < 0) & ~ids.missing)
    examples = texts(ids.cells.take(strays[:1]).words())
    facts = from_all(comm, [len(strays), int((nodes >= 0).sum()), examples])
    if count := sum(its[0] for its in facts):
        example = next(its[2][0] for its in facts if its[2])
        cause = (
            f"{part.spec.file}: {count:,} values of {column!r}, such as {example!r}, are no key of "
            f"{part.spec.links[column]}"
        )
        if not any(its[1] for its in facts):
            raise ws.InvalidValueError(f"{cause}, and no other is")
        report.warn(f"{cause}, and give no edge")
    elif strict and not any(its[1] for its in facts):
        raise ws.InvalidValueError(f"{part.spec.file}: its column of links {column!r} is empty")
