"""A run's best model on the data that it is to score, which it reads right or refuses."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.folder import (
    Conversion,
    difference,
    first_difference,
    kept_conversion,
    names_in,
    trained_nodes,
)
from wholestore.apps.migration import runs as old_runs
from wholestore.apps.training import task_data
from wholestore.apps.training.design import Design, outline
from wholestore.apps.training.network import Network, name_of_rows
from wholestore.apps.training.saving import BEST
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.comm.communicator import job_of
from wholestore.table.front.create import rows_per_chunk


class Trained(NamedTuple):
    network: Network
    model: Any
    classes: np.ndarray  # the name of each output
    notes: list[str]  # for the user


def read_settings(
    comm: ws.Communicator, folder: Path, data: Path | None, memory_type: str, memory_location: str
) -> tuple[Settings, dict[str, Any]]:
    """Collective. With all that the run says of itself."""
    job, path = job_of(comm, "predict"), folder / BEST
    with job.vote("predict"):
        if "run" not in names_in(path):
            raise ws.InvalidValueError(f"{folder} is no folder of `wholestore train --output`")
    saved = ws.open(comm, path, names="run")["run"]
    data = data or (saved["data"] and Path(saved["data"]))
    with job.vote("predict"):
        if data and not data.exists():
            raise ws.InvalidValueError(f"there is no data at {data}; say where it is with --data")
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
    comm: ws.Communicator, folder: Path, settings: Settings, saved: dict[str, Any]
) -> Trained:
    """Collective."""
    is_old = old_runs.is_old(saved)
    data = task_data.load(comm, settings, labelled=False, digests=not is_old)
    if is_old:
        design, trained, same = old_runs.design_of(saved, settings, data), data.conversion, True
        cause = old_runs.why_other_data(saved, settings, data)
    else:
        design, kept = Design(**saved["design"]), kept_conversion(comm, folder)
        if kept is None:
            raise ws.InvalidValueError(f"{folder} lacks its conversion; copy the whole folder")
        trained, same = kept, data.fingerprint.items() <= saved["fingerprint"].items()
        cause = None if same else _why_misread(design, trained, outline(settings, data), data)
    if cause:
        raise ws.InvalidValueError(f"{folder} cannot score {settings.source}: {cause}")

    learned, new = {}, {}
    for kind in design.learned:
        name = name_of_rows(kind)
        learned[kind] = ws.open(comm, folder / BEST, names=name, **settings.memory)[name]
        if not same:
            learned[kind], new[kind] = _by_ids(comm, settings, learned[kind], trained, data, kind)
    if new == data.counts:
        raise ws.InvalidValueError(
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
    ws.load(folder / BEST, {"model": model}, comm=comm)
    return Trained(network, model, np.array(trained.classes or range(len(design.typical))), notes)


def _why_misread(design: Design, trained: Conversion, now: Design, data: TaskData) -> str | None:
    """Of data that is not the run's own."""
    if cause := difference(trained, data.conversion) or first_difference(design.layout, now.layout):
        return cause
    if not isinstance(data.graph, ws.HeteroGraph):
        return None
    if trained.recipe is None:
        return (
            "it is not the run's data, and neither says how it was encoded; convert and train again"
        )
    for kind in (kind for kind in design.learned if kind not in trained.ids):
        return f"the run learned a row for each of {kind!r}, which has no key to find them by"
    return None


def _by_ids(
    comm: ws.Communicator,
    settings: Settings,
    rows: ws.Embedding,
    trained: Conversion,
    data: TaskData,
    kind: Any,
) -> tuple[ws.Embedding, int]:
    """Collective. The learned rows in the order of the data's nodes, and how many have none."""
    old, count, found = rows.table, data.counts[kind], 0
    table = ws.create_tensor(comm, dtype=old.dtype, sizes=(count, old.shape[1]), **settings.memory)
    step = rows_per_chunk(4 * old.shape[1]) * comm.size
    for start in range(0, count, step):
        nodes = np.array_split(np.arange(start, min(start + step, count)), comm.size)[comm.rank]
        places = trained_nodes(trained, data.conversion, kind, nodes)
        known = (places >= 0) & (places < len(old))
        table.scatter(old.gather(places[known]), torch.from_numpy(nodes[known]))
        found += int(known.sum())
    comm.barrier()
    old.close()
    return ws.Embedding(table), count - sum(from_all(comm, found))
