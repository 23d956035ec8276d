"""A schema's tables as the objects of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.folder import SPLITS, Conversion, has_label
from wholestore.apps.conversion.labels import LabelOptions, LabelRows, describe, make_labels
from wholestore.apps.conversion.report import ConversionReport
from wholestore.apps.conversion.splits import USES
from wholestore.apps.conversion.typed import timeline
from wholestore.apps.conversion.typed.edges import EdgesByType, make_edges
from wholestore.apps.conversion.typed.encoding import encode
from wholestore.apps.conversion.typed.numbering import NodeNumbering, number_nodes
from wholestore.apps.conversion.typed.reading import TablePart, read_part
from wholestore.apps.conversion.typed.schema import Schema, TargetSpec, check_known
from wholestore.apps.conversion.typed.target import delay_of, outcomes_of, split_rows
from wholestore.comm.communicator import job_of
from wholestore.graph.graph import topology_of


@dataclass
class TypedConversion:
    """Each method is collective."""

    comm: ws.Communicator
    schema: Schema
    like: Conversion | None  # a run's, to encode alike
    shares: Sequence[float]
    seed: int
    report: ConversionReport
    _parts: list[TablePart] = field(default_factory=list)
    _spans: dict[str, timeline.Span] = field(default_factory=dict)
    _numbering: NodeNumbering = field(default_factory=NodeNumbering)
    _form: dict[str, Any] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        comm, target = self.comm, self.schema.target
        self._read_tables()
        if target is not None:
            check_known(target, self.schema.tables)
        asked = next((p for p in self._parts if target and p.spec.name == target.table), None)
        labels = self._labels(asked, target) if asked and target and asked.labels else None
        labelled = (
            np.flatnonzero(has_label(torch.from_numpy(labels.rows))) if labels else np.arange(0)
        )
        if asked and target and target.delay is not None:
            self._add_outcomes(asked, target, labelled)
        self._numbering = number_nodes(comm, self._parts, self.schema.text_ids)
        edges = self._edges(labelled)
        times = {
            part.spec.name: self._by_node(part, part.times.values)[:].numpy()
            for part in self._parts
            if part.times is not None and not part.spec.edges
        }

        objects: dict[str, Any] = {"target": {"table": target.table}} if target else {}
        training: dict[str, np.ndarray] = {}
        if asked and target and labels:
            objects = self._labelled(asked, target, labels, times.get(target.table))
            splits = [objects[name] for name in SPLITS]
            training = self._training_rows(target, splits, times.get(target.table), labelled)
        x = self._features(training)

        nodes = self._numbering.nodes
        counts = {name: its.count for name, its in nodes.items()}
        graph = ws.HeteroGraph.from_local_edges(
            comm, edges.ends, num_nodes=counts, edge_time=edges.times, node_time=times
        )
        for name, count in counts.items():
            features = f"{x[name].shape[1]} features" if name in x else "no features"
            self.report.lines.append(f"Nodes of the type {name!r}: {count:,}, with {features}")
        ids = {name: n.original_ids for name, n in nodes.items() if n.original_ids is not None}
        graph = ws.HeteroGraph(topology_of(graph).with_original_ids(ids))
        form = {"its types of node": list(counts), "its types of edge": list(map(list, edges.ends))}
        form |= {"its target": target and target.table} | self._form
        recipe = {"form": form, "times": [list(span) for span in self._spans.values()]}
        found = {"graph": graph, "x": x, "ids": ids, "recipe": recipe}
        return found | self._held_out(edges) | objects

    def _trained(self, table: str) -> list[dict[str, Any]] | None:
        """The run's encodings of a table's columns."""
        return self.like.form.get(f"the features of {table}", []) if self.like else None

    def _read_tables(self) -> None:
        comm, target, report = self.comm, self.schema.target, self.report
        for spec in self.schema.tables:
            its_target = target if target and target.table == spec.name else None
            trained = self._trained(spec.name)
            if trained is not None and its_target and its_target.delay is not None:
                trained = self._trained(its_target.outcomes) or trained
            columns = None if trained is None else [encoding["column"] for encoding in trained]
            with job_of(comm, "convert").vote("convert"):
                part = read_part(spec, its_target, columns, comm.rank, comm.size)
            self._parts.append(part)
            report.describe("Edges" if spec.edges else spec.name, spec.file, part.summary)
            report.count(f"{(rows := sum(from_all(comm, part.rows))):,} rows")
            if not rows:
                raise ws.InvalidValueError(f"{spec.file}: it holds no row")
            for warning in part.warnings if not self.like else ():
                report.warn(f"{spec.file}: {warning}")
            if part.times is not None:
                span = self._spans[spec.held_out or spec.name] = timeline.span_of(comm, part)
                report.count(f"times {span}")
                self._form["its kind of times"] = span.kind
        trained_spans = self.like.recipe.get("times", []) if self.like and self.like.recipe else []
        earlier = [timeline.Span(f"the run's {its[0]}", *its[1:]) for its in trained_spans]
        timeline.check_alike(list(self._spans.values()), earlier)
        if target and target.delay and (span := self._spans[target.table]).form:
            raise ws.InvalidValueError(f"a delay is to be added, but {span.as_dates}")
        moved = timeline.end_days(comm, self._parts, self._spans, target.table) if target else []
        for name in moved:
            report.lines.append(f"Rows of {name} with only a date count as known at its end.")

    def _labels(self, part: TablePart, target: TargetSpec) -> LabelRows:
        marks = part.spec.missing if self.schema.no_label is None else self.schema.no_label
        options = LabelOptions(target.kind, marks, target.yes).like(self.like)
        columns = {part.table.title(index): part.columns[index] for index in part.labels}
        labels = make_labels(self.comm, columns, options, f"{part.spec.file}: the target")
        self.report.lines.append(f"Target: {describe(labels)}")
        self.report.warn_of_strangers(part.spec.file, labels.strangers)
        return labels

    def _labelled(
        self, part: TablePart, target: TargetSpec, labels: LabelRows, times: np.ndarray | None
    ) -> dict[str, Any]:
        """The folder's objects that come from the labels."""
        y, kind = self._by_node(part, labels.rows), self._form.get("its kind of times", "")
        arguments = kind, part.spec, target, self.shares, self.seed, self.report
        splits = split_rows(has_label(y[:]).numpy(), times, *arguments)
        for use, split in zip(USES, splits, strict=True):
            if not len(split) and not self.like:
                self.report.warn(f"no row of {target.table} with a label is left for {use}")
        found = {"target": {"table": target.table, "kind": labels.kind}, "y": y}
        classes = {"classes": labels.classes} if labels.classes else {}
        return found | dict(zip(SPLITS, splits, strict=True)) | classes

    def _add_outcomes(self, part: TablePart, target: TargetSpec, labelled: np.ndarray) -> None:
        delay = self._form["its delay"] = delay_of(target, self._spans[target.table].kind)
        whole = next(spec for spec in self.schema.tables if spec.name == target.table)
        self._parts.append(outcomes_of(part, whole, target, labelled, delay))

    def _edges(self, labelled: np.ndarray) -> EdgesByType:
        edges = make_edges(self.comm, self._parts, self._numbering, self.like is None, self.report)
        target, tables, rows = self.schema.target, self.schema.tables, self._numbering.of_rows
        linked = target is not None and any(target.table in t.links.values() for t in tables)
        if target and linked and target.delay is not None:
            ends = np.stack([rows[target.outcomes], rows[target.table][labelled]])
            edges.add((target.outcomes, "of", target.table), ends, None)
        if self.like is not None:
            edges.arrange(list(map(tuple, self.like.form.get("its types of edge", []))))
        return edges

    def _training_rows(
        self,
        target: TargetSpec,
        splits: list[torch.Tensor],
        times: np.ndarray | None,
        labelled: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """Which of this rank's rows the encodings may learn from, by table. By default all."""
        own = np.isin(self._numbering.of_rows[target.table], splits[0].numpy())
        found = {target.table: own, target.outcomes: own[labelled]}
        if times is not None and len(later := torch.cat(splits[1:]).numpy()):
            timed = [(p.spec.name, p.times.values) for p in self._parts if p.times is not None]
            found = {name: values < times[later].min() for name, values in timed} | found
        return found

    def _features(self, training: dict[str, np.ndarray]) -> dict[str, ws.WholeTensor]:
        x = {}
        for part in (part for part in self._parts if not part.spec.edges):
            name = part.spec.name
            rows = training.get(name, np.ones(part.rows, bool))
            features, encodings = encode(self.comm, part, rows, self._trained(name), self.report)
            self._form[f"the features of {name}"] = encodings
            # Training learns a row for each node that has no features, which only suits entities.
            if features.shape[1]:
                x[name] = self._by_node(part, features)
            elif part.spec.key is None or part.times is not None:
                x[name] = self._by_node(part, np.zeros((part.rows, 1), np.float32))
        return x

    def _held_out(self, edges: EdgesByType) -> dict[str, Any]:
        found = {}
        for name, by_type in edges.held_out.items():
            known = {kind[1]: ends for kind, ends in by_type.items() if kind in edges.ends}
            found[name] = {r: ws.from_local(self.comm, ends.T.copy()) for r, ends in known.items()}
            if strange := [kind[1] for kind in by_type if kind not in edges.ends]:
                self.report.warn(f"{name}: the relations {strange} are not in the graph")
        return found

    def _by_node(self, part: TablePart, rows: np.ndarray) -> ws.WholeTensor:
        nodes = self._numbering.nodes[part.spec.name]
        if nodes.original_ids is None:
            return ws.from_local(self.comm, rows)
        values, shape = torch.from_numpy(rows), (nodes.count, *rows.shape[1:])
        table = ws.create_tensor(self.comm, "distributed", "cpu", values.dtype, shape)
        table.scatter(values, self._numbering.of_rows[part.spec.name])
        return table
