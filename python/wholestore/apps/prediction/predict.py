"""From a run's folder to a file with a result for every node."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wholestore.apps.prediction.new_links import best_links
from wholestore.apps.prediction.output import Piece, writing
from wholestore.apps.prediction.outputs import outputs_of
from wholestore.apps.prediction.trained import open_run, read_settings
from wholestore.apps.training.link_split import choose_edge_type
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.formats.source import naming
from wholestore.graph.original_ids import ids_of_nodes

_NODES_AT_ONCE = 2**14

Results = Callable[[torch.Tensor], Piece]  # of these nodes; collective


@dataclass(frozen=True)
class Request:
    folder: Path
    output: Path
    data: Path | None  # in place of where it lay in training
    embeddings: bool
    top: int | None
    node_type: str | None
    memory_type: str
    memory_location: str
    keep_existing: bool = False


def predict(comm: Communicator, request: Request) -> str:
    """Collective. Returns what to say of the file."""
    memory = request.memory_type, request.memory_location
    settings, saved = read_settings(comm, request.folder, request.data, *memory)
    links = settings.task == "link"
    _check_request(request, links)
    network, model, classes, notes = open_run(comm, request.folder, settings, saved)
    edge_type = choose_edge_type(settings, network.data) if links else None
    kind, other = edge_type[::2] if edge_type else (network.data.target,) * 2
    if request.node_type is not None:
        if not request.embeddings or (network.topology.timed and not links):
            raise InvalidValueError("--node-type goes with --embeddings, and with no timed labels")
        kind = network.topology.nodes[network.topology.node_type(request.node_type)].name
    kinds = dict.fromkeys([kind, other] if request.top else [kind])
    for empty in (name for name in kinds if not network.data.counts[name]):
        raise InvalidValueError(f"{settings.source} has no node{_of_type(empty)}")
    outputs = outputs_of(comm, network, model, kinds, hidden=request.embeddings and not links)

    def ids(node_type: Any, nodes: torch.Tensor) -> np.ndarray:
        table = network.data.conversion.ids.get(node_type)
        return nodes.numpy() if table is None else ids_of_nodes(table, nodes)

    def of_embeddings(nodes: torch.Tensor) -> Piece:
        rows = outputs[kind].gather(nodes).cpu().numpy()
        return Piece({"node": ids(kind, nodes), "embedding": rows}, rows)

    def of_labels(nodes: torch.Tensor) -> Piece:
        rows = outputs[kind].gather(nodes).cpu()
        return Piece(*network.design.objective.answers(rows, ids(kind, nodes), classes))

    def of_links(nodes: torch.Tensor) -> Piece:
        scores, targets = (table.gather(nodes).cpu() for table in top)
        sources, found = nodes[:, None].expand_as(targets), targets >= 0
        pairs = {"node": ids(kind, sources[found]), "prediction": ids(other, targets[found])}
        confidence = (scores[found] + model.bias.item()).sigmoid().numpy()
        return Piece(pairs | {"confidence": confidence}, targets.numpy())

    results, what = of_labels, network.design.kind
    if request.embeddings:
        results, what = of_embeddings, "embeddings"
    elif request.top:
        ends, keep = (outputs[kind], outputs[other]), request.keep_existing
        top = best_links(comm, network, edge_type, *ends, request.top, keep)
        results, what = of_links, "best links" if keep else "best new links"
    _write(comm, request.output, count := len(outputs[kind]), results)
    wrote = f"Wrote {request.output}: the {what} of {count:,} nodes{_of_type(kind)}"
    return "\n".join([*notes, wrote])


def _check_request(request: Request, links: bool) -> None:
    if links and not (request.top or request.embeddings):
        raise InvalidValueError("it is a model of links; pass --top K or --embeddings")
    if request.top and not links:
        raise InvalidValueError("--top needs a model of links, from train --task link")
    if request.keep_existing and not request.top:
        raise InvalidValueError("--keep-existing goes with --top")


def _of_type(kind: str | None) -> str:
    return "" if kind is None else f" of the type {kind!r}"


def _write(comm: Communicator, path: Path, count: int, results: Results) -> None:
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
