"""Putting a file's rows into the order of the graph's nodes."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.node_files import NodeRows
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.formats.tables.table import CellType
from wholestore.graph.from_file import ReadEdges
from wholestore.graph.original_ids import Renumbering, ids_of_nodes, search

TOTAL = "(?i:(grand )?total|sum):?"  # the last row of a spreadsheet


@dataclass(frozen=True)
class NodeIds:
    count: int
    original_ids: ws.WholeTensor | None

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Collective. The node of each id, or -1."""
        if self.original_ids is not None:
            return search(self.original_ids, ids)
        return np.where((ids >= 0) & (ids < self.count), ids, -1)

    def ids_of(self, nodes: np.ndarray) -> list[int | str]:
        """Collective."""
        ids = nodes if self.original_ids is None else ids_of_nodes(self.original_ids, nodes)
        return list(ids.tolist())

    @property
    def have_words(self) -> bool:
        return self.original_ids is not None and self.original_ids.dtype == torch.uint8

    @property
    def id_kind(self) -> CellType:
        """How to read another file's ids."""
        if self.original_ids is None:
            return CellType.INTEGER
        return CellType.TEXT if self.have_words else CellType.NAME


def add_nodes(
    comm: ws.Communicator, edges: ReadEdges, files: Iterable[NodeRows], text: bool
) -> int:
    """Collective. Numbers relabelled nodes anew, with those that only these files name.

    Returns how many those are. With `text`, the user has said that any string is an id.
    """
    job, old = job_of(comm, "convert"), edges.original_ids
    assert old is not None
    nodes, renumbering, more = NodeIds(len(old), old), Renumbering(), 0
    own = old.local().numpy()
    renumbering.add(own.view(f"S{own.shape[1]}")[:, 0] if nodes.have_words else own)
    for rows in files:
        ids = rows.ids
        if ids is None:
            with job.vote("convert"), naming(rows.path):
                _check_rows_are_ids(rows, nodes)
            ids = np.arange(*(rows.count * r // comm.size for r in (comm.rank, comm.rank + 1)))
        new = ids[nodes.find(ids) < 0]
        with job.vote("convert"), naming(rows.path):
            last = new[-1].decode(errors="replace") if len(new) and nodes.have_words else ""
            if not text and re.fullmatch(TOTAL, last):
                raise ws.InvalidValueError(why_no_node(last))
        count = sum(from_all(comm, len(new)))
        if count < rows.count:  # otherwise these are no ids, as `by_node` will say
            renumbering.add(new)
            more += count
    if not more:
        return 0
    (moved, *_), edges.original_ids = renumbering.finish(job, "convert", edges.placement)
    table = ws.from_local(comm, moved)
    sources, targets = (table.gather(ends) for ends in edges.own[:2])
    edges.own = edges.own._replace(sources=sources, targets=targets)
    edges.num_nodes = len(edges.original_ids)
    return edges.num_nodes - nodes.count


def why_no_node(total: str) -> str:
    return (
        f"{total!r} may be a sum of the other rows; remove it, or if it is an id, pass --text-ids"
    )


def refuse_two_spellings(comm: ws.Communicator, nodes: NodeIds) -> None:
    """Collective. Some programs save an accent apart from its letter, which splits a node."""
    if nodes.original_ids is None or not nodes.have_words:
        return
    own = nodes.original_ids.local().numpy()
    names = own[(own > 127).any(1)].view(f"S{own.shape[1]}")[:, 0]
    texts = (name.decode(errors="surrogateescape") for name in names.tolist())
    joined = [
        unicodedata.normalize("NFC", t) for t in texts if not unicodedata.is_normalized("NFC", t)
    ]
    twice = [
        text
        for text, node in zip(joined, nodes.find(np.array(joined, str)), strict=True)
        if node >= 0
    ]
    for text in (its[0] for its in from_all(comm, twice[:1]) if its):
        raise ws.InvalidValueError(
            f"the id {text!r} is written in two forms of Unicode; save all files in one, such as "
            "NFC, or to keep two nodes, pass --text-ids"
        )


class Ordered(NamedTuple):
    table: ws.WholeTensor
    unused: int = 0  # rows of no node
    lacking: int = 0  # nodes without a row


def by_node(
    comm: ws.Communicator,
    rows: NodeRows,
    table: ws.WholeTensor,
    nodes: NodeIds,
    missing: float | None,
) -> Ordered:
    """Collective. Nodes without a row get the value `missing`, or an error if that is None."""
    job = job_of(comm, "convert")
    if rows.ids is None:
        with job.vote("convert"), naming(rows.path):
            _check_rows_are_ids(rows, nodes)
        if nodes.original_ids is None:
            return Ordered(table)
        ordered = ws.from_local(comm, table.gather(nodes.original_ids.local()))
        return Ordered(ordered, len(table) - nodes.count)

    places = nodes.find(rows.ids)
    known = places >= 0
    ordered = ws.create_tensor(
        comm, "distributed", "cpu", table.dtype, (nodes.count, *table.shape[1:])
    )
    counts = ws.create_tensor(comm, "distributed", "cpu", torch.int32, (nodes.count,))
    ordered.local().fill_(missing or 0)
    ordered.scatter(table.local()[torch.from_numpy(known)], places[known])
    counts.scatter_add(torch.ones(int(known.sum()), dtype=torch.int32), places[known])
    own, first = counts.local().numpy(), counts.row_range[0]
    twice, lacking = (nodes.ids_of(flags.nonzero()[0][:1] + first) for flags in (own > 1, own == 0))
    strays = [
        i.decode(errors="replace") if isinstance(i, bytes) else i
        for i in rows.ids[~known][:1].tolist()
    ]
    facts = from_all(comm, [int((~known).sum()), int((own == 0).sum()), strays, lacking])
    unused, without = (sum(fact[index] for fact in facts) for index in (0, 1))
    stray, bare = (next((f[index][0] for f in facts if f[index]), None) for index in (2, 3))
    with job.vote("convert"), naming(rows.path):
        if twice:
            raise ws.InvalidValueError(f"it has {own[own > 1][0]} rows for the node {twice[0]!r}")
        if unused == len(table) and nodes.count:
            raise ws.InvalidValueError(
                f"no id in it matches a node: it has {stray!r}, and the edges have {bare!r}; "
                "choose the ids with id=, or if the rows are in the nodes' order, pass id='none'"
            )
        if without and missing is None:
            sparse = "; for ids that do not count from 0, pass relabel=True"
            raise ws.InvalidValueError(
                f"it has no rows for the node {bare!r}, nor for {without - 1:,} others; to give "
                f"them zeros, pass --fill 0{sparse * (unused > 0 and nodes.original_ids is None)}"
            )
    return Ordered(ordered, unused, without)


def _check_rows_are_ids(rows: NodeRows, nodes: NodeIds) -> None:
    original, count = nodes.original_ids, rows.count
    if original is None:
        if count != nodes.count:
            one_more = count == nodes.count + 1 and rows.has_header is False
            raise ws.InvalidValueError(
                f"it has {count} rows, but the graph has {nodes.count} nodes"
                + "; if the first is a header, pass header=True" * one_more
            )
    elif nodes.have_words or ((original.local() < 0) | (original.local() >= count)).any():
        raise ws.InvalidValueError(
            f"its {count} rows stand for the ids 0 to {count - 1}, and the edges have other ids; "
            "use a table with a column of ids"
        )
