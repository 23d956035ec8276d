"""Reading WholeGraph's part files into the objects of a checkpoint."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.conversion.beta_powers import BetaPowers
from wholestore.apps.conversion.part_files import WEIGHT, count_rows, get_part_file_list, open_parts
from wholestore.comm.communicator import job_of
from wholestore.formats.source import Source, naming
from wholestore.persist.from_files import read_rows
from wholestore.table.front.create import rows_per_chunk

# For Adam, Adagrad and RMSprop: our names of WholeGraph's states.
STATE_NAMES = (
    {"m": "exp_avg", "v": "exp_avg_sq", "beta12t": "row_step"},
    {"state_sum": "sum"},
    {"v": "square_avg"},
)


@dataclass(frozen=True)
class PartFiles:
    prefix: Path
    dtype: torch.dtype
    dim: int  # 0 for a 1-D table
    count: int | None
    rows: int | None  # to keep
    betas: Sequence[float]


@dataclass
class SavedOptimizer:
    """Part files hold no settings, so whoever loads this keeps their own."""

    state: dict[str, Any]
    settings: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return {"state": {0: self.state}, "param_groups": [{**self.settings, "params": [0]}]}


def read_parts(
    comm: ws.Communicator, files: PartFiles, name: str | None, optimizer: str | None
) -> dict[str, Any]:
    """Collective. A table, or an embedding and, unless `optimizer` is None, the state beside it."""
    with job_of(comm, "convert").vote("convert"):
        sources = _open_all(files, with_states=optimizer is not None)
        first = next(iter(sources))
        name = name or ("emb" if first else "table")
        states = sources.keys() - {first}
        names = next((names for names in STATE_NAMES if names.keys() == states), {})
        if states and not names:
            raise ws.InvalidValueError(
                f"the states {sorted(states)} are not those of one optimizer, which has m, v and "
                "beta12t, or state_sum, or v; move the others away, or pass --optimizer none"
            )
        if states and name == optimizer:
            raise ws.InvalidValueError(f"--name and --optimizer are both {name!r}")
        rows = _agreed_rows(sources, files.rows)
    weight = _read(comm, sources[first], rows)
    objects: dict[str, Any] = {name: ws.Embedding(weight) if first else weight}
    if optimizer is not None and names:
        state: dict[str, Any] = {"step": 0}
        state |= {ours: _read(comm, sources[theirs], rows) for theirs, ours in names.items()}
        settings = {}
        if "row_step" in state:
            state["row_step"], state["step"] = _as_steps(comm, state["row_step"], files.betas)
            settings = {"betas": tuple(files.betas), "per_row_step": True}
        objects[optimizer] = SavedOptimizer(state, settings)
    return objects


def _open_all(files: PartFiles, with_states: bool) -> dict[str, list[Source]]:
    """The weights and then the states, by their names. A plain table's name is empty."""
    prefix = files.prefix
    pattern = re.compile(
        rf"{re.escape(prefix.name)}(?:_({WEIGHT}|m|v|beta12t|state_sum))?_part_\d+_of_(\d+)"
    )
    with naming(prefix.parent):
        matches = [pattern.fullmatch(entry.name) for entry in prefix.parent.iterdir()]
    found = {(m[1] or "", int(m[2])) for m in matches if m and files.count in (None, int(m[2]))}
    tables = sorted((kind, count) for kind, count in found if kind in ("", WEIGHT))
    if not tables:
        first = f"part_0_of_{files.count or 'N'}"
        raise ws.FileError(
            f"there is no {prefix}_{first} or {prefix}_{WEIGHT}_{first}; give the files' prefix"
        )
    if len(tables) > 1:
        listed = ", ".join(f"{prefix}{kind and '_'}{kind}_part_*_of_{n}" for kind, n in tables)
        raise ws.InvalidValueError(
            f"there are {listed}; choose with --part-count, or move some away"
        )
    ((table, count),) = tables
    states = sorted(kind for kind, n in found - set(tables) if n == count and table and with_states)

    def sources(kind: str) -> list[Source]:
        paths = get_part_file_list(f"{prefix}_{kind}" if kind else prefix, count)
        shape = [2] if kind == "beta12t" else [files.dim] if files.dim else []
        return open_parts(paths, files.dtype if kind == table else torch.float32, shape)

    return {kind: sources(kind) for kind in (table, *states)}


def _agreed_rows(sources: dict[str, list[Source]], wanted: int | None) -> int:
    counts = {kind or "the table": count_rows(parts) for kind, parts in sources.items()}
    if wanted is not None and min(counts.values()) < wanted:
        raise ws.InvalidValueError(f"--num-rows is {wanted}, but the files' rows are {counts}")
    if wanted is None and len(set(counts.values())) > 1:
        raise ws.InvalidValueError(
            f"the files' rows disagree: {counts}. One is cut short, --dtype or --dim is wrong, or "
            "a cache has padded them, for which pass --num-rows"
        )
    return min(counts.values()) if wanted is None else wanted


def _read(comm: ws.Communicator, sources: list[Source], rows: int) -> ws.WholeTensor:
    model = sources[0]
    table = ws.create_tensor(comm, "distributed", "cpu", model.dtype, [rows, *model.shape[1:]])
    with job_of(comm, "convert").vote("convert"):
        read_rows(sources, table.row_range[0], table.local(), lambda _: None)
    return table


def _as_steps(
    comm: ws.Communicator, powers: ws.WholeTensor, betas: Sequence[float]
) -> tuple[ws.WholeTensor, int]:
    """Each row's steps, and the most of any."""
    steps = ws.create_tensor(comm, "distributed", "cpu", torch.int32, [len(powers)])
    with job_of(comm, "convert").vote("convert") as vote:
        known, own, chunk = BetaPowers(betas), steps.local(), rows_per_chunk(64)
        for done in range(0, len(own), chunk):
            piece = slice(done, done + chunk)
            own[piece] = known.to_steps(powers.local()[piece], steps.row_range[0] + done)
        latest = vote.greatest(int(own.max()) if len(own) else 0)
    return steps, latest.value[0]
