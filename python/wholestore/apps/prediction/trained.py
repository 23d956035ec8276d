"""A run's best model on the data that it is to score, which it reads right or refuses."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from wholestore.apps.conversion.folder import (
    Conversion,
    difference,
    first_difference,
    kept_conversion,
    trained_nodes,
)
from wholestore.apps.migration import runs as old_runs
from wholestore.apps.training import stored
from wholestore.apps.training.design import Design, outline
from wholestore.apps.training.network import Network, name_of_rows
from wholestore.apps.training.saving import BEST
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.stored import Stored
from wholestore.comm.communicator import Communicator, job_of
from wholestore.errors import InvalidValueError
from wholestore.graph.hetero import HeteroGraph
from wholestore.nn.embedding import Embedding
from wholestore.persist import load as checkpoint
from wholestore.persist.stored.manifest import NAME, Manifest
from wholestore.table.front.create import create_tensor, rows_per_chunk


class Trained(NamedTuple):
    network: Network
    model: Any
    classes: np.ndarray  # the name of each output
    notes: list[str]  # for the user


def read_settings(
    comm: Communicator, folder: Path, data: Path | None, memory_type: str, memory_location: str
) -> tuple[Settings, dict[str, Any]]:
    """Collective. With all that the run says of itself."""
    job, path = job_of(comm, "predict"), folder / BEST
    with job.vote("predict"):
        if not (path / NAME).exists() or "run" not in Manifest.read(path).objects:
            raise InvalidValueError(f"{folder} is no folder of `wholestore train --output`")
    saved = checkpoint.open(comm, path, names="run")["run"]
    data = data or (saved["data"] and Path(saved["data"]))
    with job.vote("predict"):
        if data and not data.exists():
            raise InvalidValueError(f"there is no data at {data}; say where it is with --data")
    settings = Settings(
        data,
        memory_type=memory_type,
        memory_location=memory_location,
        batch_size=saved["batch_size"],
        epochs=None,
        attach=None if data else saved["attach"],
        quantize=saved.get("quantize"),
        **saved["settings"],
    )
    return settings, saved


def open_run(
    comm: Communicator, folder: Path, settings: Settings, saved: dict[str, Any]
) -> Trained:
    """Collective."""
    is_old = old_runs.is_old(saved)
    data = stored.load(comm, settings, labelled=False, digests=not is_old)
    if is_old:
        design, trained, same = old_runs.design_of(saved, settings, data), data.conversion, True
        cause = old_runs.why_other_data(saved, settings, data)
    else:
        design, kept = Design(**saved["design"]), kept_conversion(comm, folder)
        if kept is None:
            raise InvalidValueError(f"{folder} lacks its conversion; copy the whole folder")
        trained, same = kept, data.fingerprint.items() <= saved["fingerprint"].items()
        cause = None if same else _why_misread(design, trained, outline(settings, data), data)
    if cause:
        raise InvalidValueError(f"{folder} cannot score {settings.source}: {cause}")

    learned, new = {}, {}
    for kind in design.learned:
        name = name_of_rows(kind)
        learned[kind] = checkpoint.open(comm, folder / BEST, names=name, **settings.memory)[name]
        if not same:
            learned[kind], new[kind] = _by_ids(comm, settings, learned[kind], trained, data, kind)
    if new == data.counts:
        raise InvalidValueError(
            f"{settings.source} has none of the run's ids, and no features, so the model knows "
            "nothing of its nodes"
        )
    notes = [
        f"{count:,} of {data.counts[kind]:,} {'nodes' if kind is None else f'{kind!r} nodes'} are "
        "new to the run, and have zeros for a learned row."
        for kind, count in new.items()
        if count
    ]
    network = Network(comm, settings, design, data, learned)
    model = network.make_model().to(comm.device).eval()
    checkpoint.load(folder / BEST, {"model": model}, comm=comm)
    return Trained(network, model, np.array(trained.classes or range(len(design.typical))), notes)


def _why_misread(design: Design, trained: Conversion, now: Design, data: Stored) -> str | None:
    """Of data that is not the run's own."""
    if cause := difference(trained, data.conversion) or first_difference(design.layout, now.layout):
        return cause
    if not isinstance(data.graph, HeteroGraph):
        return None
    if trained.recipe is None:
        return (
            "it is not the run's data, and neither says how it was encoded; convert and train again"
        )
    for kind in (kind for kind in design.learned if kind not in trained.ids):
        return f"the run learned a row for each of {kind!r}, which has no key to find them by"
    return None


def _by_ids(
    comm: Communicator,
    settings: Settings,
    rows: Embedding,
    trained: Conversion,
    data: Stored,
    kind: Any,
) -> tuple[Embedding, int]:
    """Collective. The learned rows in the order of the data's nodes, and how many have none."""
    old, count, found = rows.table, data.counts[kind], 0
    memory_type, location = settings.memory.values()
    table = create_tensor(comm, memory_type, location, old.dtype, (count, old.shape[1]))
    step = rows_per_chunk(4 * old.shape[1]) * comm.size
    for start in range(0, count, step):
        nodes = np.array_split(np.arange(start, min(start + step, count)), comm.size)[comm.rank]
        places = trained_nodes(trained, data.conversion, kind, nodes)
        known = (places >= 0) & (places < len(old))
        table.scatter(old.gather(places[known]), torch.from_numpy(nodes[known]))
        found += int(known.sum())
    with job_of(comm, "predict").vote("predict") as vote:
        everyones = vote.share(found)
    comm.barrier()
    old.close()
    return Embedding(table), count - sum(everyones.value)
