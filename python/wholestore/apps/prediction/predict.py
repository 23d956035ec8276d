"""From a run's folder to a file with a result for every node."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.prediction.inference import best_links, outputs_of
from wholestore.apps.prediction.trained import open_run, read_settings
from wholestore.apps.prediction.writers import NodeResults, writing
from wholestore.apps.training.link_split import choose_edge_type
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming

_NODES_AT_ONCE = 2**14

ResultsOf = Callable[[torch.Tensor], NodeResults]  # of these nodes; collective


@dataclass(frozen=True)
class PredictOptions:
    folder: Path
    output: Path
    data: Path | None  # in place of where it lay in training
    embeddings: bool
    top: int | None
    node_type: str | None
    memory_type: str
    memory_location: str
    keep_existing: bool = False


def predict(comm: ws.Communicator, options: PredictOptions) -> str:
    """Collective. Returns what to say of the file."""
    memory = options.memory_type, options.memory_location
    settings, saved = read_settings(comm, options.folder, options.data, *memory)
    links = settings.task == "link"
    _check_options(options, links)
    network, model, classes, notes = open_run(comm, options.folder, settings, saved)
    edge_type = choose_edge_type(settings, network.data) if links else None
    kind, other = edge_type[::2] if edge_type else (network.data.target,) * 2
    if options.node_type is not None:
        if not options.embeddings or (network.topology.timed and not links):
            raise ws.InvalidValueError(
                "--node-type goes with --embeddings, and with no timed labels"
            )
        kind = network.topology.nodes[network.topology.node_type(options.node_type)].name
    kinds = dict.fromkeys([kind, other] if options.top else [kind])
    for empty in (name for name in kinds if not network.data.counts[name]):
        raise ws.InvalidValueError(f"{settings.source} has no node{_of_type(empty)}")
    outputs = outputs_of(comm, network, model, kinds, hidden=options.embeddings and not links)

    def ids(node_type: Any, nodes: torch.Tensor) -> np.ndarray:
        if node_type not in network.data.conversion.ids:
            return nodes.numpy()
        if isinstance(graph := network.graph, ws.Graph):
            return graph.original_ids(nodes)
        return graph.original_ids(nodes, node_type)

    def of_embeddings(nodes: torch.Tensor) -> NodeResults:
        rows = outputs[kind].gather(nodes).cpu().numpy()
        return NodeResults({"node": ids(kind, nodes), "embedding": rows}, rows)

    def of_labels(nodes: torch.Tensor) -> NodeResults:
        rows = outputs[kind].gather(nodes).cpu()
        return NodeResults(*network.design.objective.answers(rows, ids(kind, nodes), classes))

    def of_links(nodes: torch.Tensor) -> NodeResults:
        scores, targets = (table.gather(nodes).cpu() for table in top)
        sources, found = nodes[:, None].expand_as(targets), targets >= 0
        pairs = {"node": ids(kind, sources[found]), "prediction": ids(other, targets[found])}
        confidence = (scores[found] + model.bias.item()).sigmoid().numpy()
        return NodeResults(pairs | {"confidence": confidence}, targets.numpy())

    results, what = of_labels, network.design.kind
    if options.embeddings:
        results, what = of_embeddings, "embeddings"
    elif options.top:
        ends, keep = (outputs[kind], outputs[other]), options.keep_existing
        top = best_links(comm, network, edge_type, *ends, options.top, keep)
        results, what = of_links, "best links" if keep else "best new links"
    _write(comm, options.output, count := len(outputs[kind]), results)
    wrote = f"Wrote {options.output}: the {what} of {count:,} nodes{_of_type(kind)}"
    return "\n".join([*notes, wrote])


def _check_options(options: PredictOptions, links: bool) -> None:
    if links and not (options.top or options.embeddings):
        raise ws.InvalidValueError("it is a model of links; pass --top K or --embeddings")
    if options.top and not links:
        raise ws.InvalidValueError("--top needs a model of links, from train --task link")
    if options.keep_existing and not options.top:
        raise ws.InvalidValueError("--keep-existing goes with --top")


def _of_type(kind: str | None) -> str:
    return "" if kind is None else f" of the type {kind!r}"


def _write(comm: ws.Communicator, path: Path, count: int, results: ResultsOf) -> None:
    """Rank 0 fetches and writes a part at a time."""
    job = job_of(comm, "predict")
    with ExitStack() as stack:
        with job.vote("predict"):
            write = stack.enter_context(writing(path, count)) if comm.rank == 0 else None
        for first in range(0, count, _NODES_AT_ONCE):
            piece = results(
                torch.arange(first, min(first + _NODES_AT_ONCE, count) if write else first)
            )
            with job.vote("predict"), naming(path):
                if write is not None:
                    write(piece)
        with job.vote("predict"):
            stack.close()
