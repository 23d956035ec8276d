"""A folder with a timed target that release 0.1 converted, as one that cannot leak.

That release left each row's outcome among its features, and all of its links in the graph. The
folder says which features are known in time, but not which links, nor when an outcome is.
"""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.conversion.folder import SPLITS, read_conversion
from wholestore.apps.conversion.report import ConversionReport
from wholestore.apps.conversion.splits import count_splits
from wholestore.apps.conversion.typed.edges import EdgesByType
from wholestore.apps.conversion.typed.schema import TargetSpec
from wholestore.apps.conversion.typed.target import delay_of, split_by_time
from wholestore.formats.tables.times import DATES, DAY, NUMBERS, calendar_forms
from wholestore.graph.graph import topology_of

_SECONDS = range(10**8, 10**11)  # since 1970. The folder does not say whether times were dates


def migrate(
    comm: ws.Communicator,
    folder: Path,
    known: Collection[str] | None,
    delay: str | int | None,
    report: ConversionReport,
) -> dict[str, Any]:
    """Collective. The objects of the new folder. `known` and `delay` are as in a [target]."""
    conversion, old = read_conversion(comm, folder), ws.open(comm, folder)
    target = TargetSpec(conversion.target.get("table", ""), delay=delay)
    if "known" not in conversion.target or target.table not in old["graph"].node_time:
        raise ws.InvalidValueError(
            f"{folder} is converted already, and has no timed target of release 0.1 to migrate"
        )
    graph = old["graph"]
    if delay is not None and target.outcomes in graph.num_nodes:
        raise ws.InvalidValueError(f"{target.outcomes} would name the outcomes, and is a table")
    times = {name: table[:].numpy() for name, table in graph.node_time.items()}
    own_times, counts, x = times[target.table], graph.num_nodes, old["x"]
    known_at, lag = _when_known(times, target)
    times = known_at | {target.table: own_times}

    edges = EdgesByType()
    for kind in _known_edge_types(graph, target.table, known, report):
        edges.add(kind, torch.stack(graph.local_edges(kind)[:2]).numpy(), None)
    whole = x[target.table]
    features = whole[slice(*whole.row_range)][:, torch.tensor(conversion.target["known"])]
    features = features if features.shape[1] else features.new_zeros(len(features), 1)
    x[target.table] = ws.from_local(comm, features)
    if delay is not None:
        rows = np.flatnonzero(old["y"][:].numpy() >= 0)
        own = np.array_split(rows, comm.size)[comm.rank]
        counts[target.outcomes] = len(rows)
        times[target.outcomes] = known_at[target.table][rows] + lag
        x[target.outcomes] = ws.from_local(comm, whole.gather(own))
        _link_outcomes(edges, target, rows, own)

    sizes = np.array([len(old[name]) for name in SPLITS])
    nodes = np.sort(np.concatenate([old[name] for name in SPLITS]))
    splits = split_by_time(nodes, own_times[nodes], None, sizes / max(len(nodes), 1), lag, report)
    count_splits(splits, report)
    new = ws.HeteroGraph.from_local_edges(comm, edges.ends, num_nodes=counts, node_time=times)
    new = ws.HeteroGraph(topology_of(new).with_original_ids(old["ids"]))
    stated = {"table": target.table, "kind": "classes"}
    return old | {"graph": new, "target": stated} | dict(zip(SPLITS, splits, strict=True))


def _known_edge_types(
    graph: ws.HeteroGraph, table: str, known: Collection[str] | None, report: ConversionReport
) -> list[tuple[str, str, str]]:
    """Without their reverses, each of which follows its type."""
    kinds = graph.edge_types[::2]
    # As in a [target]: the row's own links by their columns, and other tables by their names.
    names = {kind: kind[1] if kind[0] == table else kind[0] for kind in kinds if table in kind[::2]}
    choices = list(dict.fromkeys(names.values()))
    if (known is None and choices) or not set(known or ()) <= set(choices):
        raise ws.InvalidValueError(
            f"name the links of {table} that are known before the outcome, since any other gives "
            f"it away; if all of them are, pass --known {shlex.join(choices)}. For later rows to "
            "see the outcomes of earlier ones, also say how long those take, with --delay"
        )
    if later := [name for name in choices if name not in (known or ())]:
        report.lines.append(f"Left out, since they are not known in time: {', '.join(later)}")
    return [kind for kind in kinds if names.get(kind) not in later]


def _when_known(
    times: dict[str, np.ndarray], target: TargetSpec
) -> tuple[dict[str, np.ndarray], int]:
    """The time from which each row is surely known, and the delay in the unit of the times."""
    dated = {name: int(abs(its).max()) in _SECONDS for name, its in times.items()}
    own = times[target.table]
    for name in (name for name in dated if dated[name] != dated[target.table]):
        raise ws.InvalidValueError(
            f"the times of {name} and of {target.table} seem to be in different units; convert "
            "the tables themselves again, and give each its time_unit"
        )
    lag = delay_of(target, DATES if dated[target.table] else NUMBERS)
    if lag and (forms := calendar_forms(own)):
        raise ws.InvalidValueError(
            f"the times of {target.table} look like dates, to which no delay can be added; convert "
            f"the tables themselves again, with time_format='{forms[0]}'"
        )
    if dated[target.table] and (own % DAY).any():  # then a row at midnight may be of any hour
        return {name: np.where(its % DAY, its, its + DAY - 1) for name, its in times.items()}, lag
    return times, lag


def _link_outcomes(
    edges: EdgesByType, target: TargetSpec, rows: np.ndarray, own: np.ndarray
) -> None:
    """Outcome i is that of `rows[i]`, and has its links. `own` are this rank's among those."""
    kinds = list(edges.ends)[::2]
    for source, name, other in (kind for kind in kinds if kind[0] == target.table):
        ends = edges.ends[source, name, other]
        sources, targets = ends[:, np.isin(ends[0], rows)]
        ends = np.stack([np.searchsorted(rows, sources), targets])
        edges.add((target.outcomes, name, other), ends, None)
    if any(kind[2] == target.table for kind in kinds):
        ends = np.stack([np.searchsorted(rows, own), own])
        edges.add((target.outcomes, "of", target.table), ends, None)
