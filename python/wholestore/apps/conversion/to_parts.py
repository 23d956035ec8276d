"""Writing a table of a checkpoint, with its optimizer's state, as WholeGraph's part files."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.conversion.from_parts import STATE_NAMES, BetaPowers
from wholestore.checks import whole_number
from wholestore.device.host import host_empty
from wholestore.formats.source import naming
from wholestore.formats.wholegraph_parts import MAX_PARTS, WEIGHT, Drafts, get_part_file_list
from wholestore.memory.partition import Partition
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import arrays_in, decode
from wholestore.table.front.create import rows_per_chunk

# Gives an array's rows from the first number to the second, in pieces.
Reader = Callable[[int, int], Iterator[torch.Tensor]]


def write_parts(
    checkpoint: Path, prefix: Path, count: int, name: str | None, optimizer: str | None
) -> list[str]:
    """Returns the prefixes written. An `optimizer` of "" means the only one, and None, none."""
    manifest = Manifest.read(checkpoint)
    tables = [
        array
        for entry in manifest.objects.values()
        for tag, array in arrays_in(entry["value"])
        if tag == "table" and entry["kind"] != "state"
    ]
    wanted = [array for array in tables if name is None or array in (name, f"{name}.weight")]
    if len(wanted) != 1:
        raise ws.InvalidValueError(
            f"{checkpoint} holds the tables {tables}; choose one with --name"
        )
    (table,) = wanted
    shape = manifest.array(table).shape
    embeddings = [array for array in tables if array.endswith(".weight")]
    readers = {
        f"{prefix}_{WEIGHT}" if table in embeddings else f"{prefix}": _reader(manifest, table)
    }
    if table in embeddings:
        alike = [array for array in embeddings if manifest.array(array).shape == shape]
        if optimizer is not None and (found := _find_state(manifest, shape, optimizer, alike)):
            states = _state_readers(manifest, *found)
            readers |= {f"{prefix}_{state}": reader for state, reader in states.items()}
    elif optimizer:
        raise ws.InvalidValueError(f"{table} is no embedding, so it takes no --optimizer")

    partition = Partition.even(shape[0], whole_number("the part count", count, 1, MAX_PARTS))
    with naming(prefix.parent):
        prefix.parent.mkdir(parents=True, exist_ok=True)
    with Drafts() as drafts:
        for start, reader in readers.items():
            for part, file in enumerate(get_part_file_list(start, count)):
                drafts.write(file, reader(*partition.range_of(part)))
        drafts.commit()
    return list(readers)


def _find_state(
    manifest: Manifest, shape: tuple[int, ...], chosen: str, alike: list[str]
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The state and the settings. A checkpoint does not record which table they belong to."""
    fitting = {}
    for name, entry in manifest.objects.items():
        if entry["kind"] != "state" or all(tag != "table" for tag, _ in arrays_in(entry["value"])):
            continue
        saved = decode(entry["value"], lambda _, array: array)
        for group in saved.get("param_groups", ()):
            for index in group["params"]:
                state = saved["state"][index]
                shapes = {
                    manifest.array(array).shape for key, array in state.items() if key != "step"
                }
                if shapes and shapes <= {shape, shape[:1]}:
                    fitting[f"{name}.{index}"] = state, group
    wanted = [key for key in fitting if chosen in ("", key, key.rpartition(".")[0])]
    if len(wanted) == 1 and (chosen or len(alike) == 1):
        return fitting[wanted[0]]
    if wanted or chosen:
        raise ws.InvalidValueError(
            f"the optimizer states of the table's shape are {list(fitting)}, numbered by their "
            "embeddings; pass the table's own as --optimizer, or --optimizer none"
        )
    return None


def _state_readers(
    manifest: Manifest, state: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Reader]:
    kept = state.keys() - {"step", "row_step"}
    names = next((names for names in STATE_NAMES if {*names.values()} - {"row_step"} == kept), None)
    if names is None or any(len(manifest.array(state[name]).shape) == 1 for name in kept):
        raise ws.InvalidValueError(
            "WholeGraph has no state for momentum or row-wise Adagrad; pass --optimizer none"
        )
    readers = {new: _reader(manifest, state[old]) for new, old in names.items() if old in state}
    if "beta12t" in names:
        powers, counted = BetaPowers(settings["betas"]), readers.get("beta12t")

        def steps(first: int, end: int) -> Iterator[torch.Tensor]:
            yield from torch.tensor(state["step"]).expand(end - first).split(rows_per_chunk(8))

        readers["beta12t"] = lambda *span: map(powers.from_steps, (counted or steps)(*span))
    return readers


def _reader(manifest: Manifest, array: str) -> Reader:
    for file in manifest.files_of([array]):
        manifest.data.verify(file)

    def read(first: int, end: int) -> Iterator[torch.Tensor]:
        saved = manifest.array(array)
        dtype, (_, *row_shape) = saved.dtype, saved.shape
        step = rows_per_chunk(math.prod(row_shape) * dtype.itemsize)
        for start in range(first, end, step):
            piece = host_empty((min(step, end - start), *row_shape), dtype)
            saved.read(start, piece)
            yield piece

    return read
