"""Reading WholeGraph's part files into the objects of a checkpoint."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.comm.communicator import job_of
from wholestore.formats.source import Source, naming
from wholestore.formats.wholegraph_parts import WEIGHT, count_rows, get_part_file_list, open_parts
from wholestore.persist.from_files import read_rows
from wholestore.table.front.create import rows_per_chunk

# For Adam, Adagrad and RMSprop: our names of WholeGraph's states.
STATE_NAMES = (
    {"m": "exp_avg", "v": "exp_avg_sq", "beta12t": "row_step"},
    {"state_sum": "sum"},
    {"v": "square_avg"},
)
_MOST_STEPS = 2**24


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


class BetaPowers:
    """Between Adam's step count for a row and WholeGraph's `beta12t`, the two betas to that power.

    WholeGraph multiplies in float32 at each step, so its bits are not those of `beta ** n`.
    """

    def __init__(self, betas: Sequence[float]) -> None:
        self._betas = np.array(betas, np.float32)
        powers = np.ones((1, 2), np.float32)
        # A product ends at zero, or at a subnormal number that rounds back to itself.
        while len(powers) < _MOST_STEPS and (powers[-1] * self._betas != powers[-1]).any():
            factors = np.vstack([powers[-1:], np.tile(self._betas, (len(powers), 1))])
            powers = np.vstack([powers[:-1], np.multiply.accumulate(factors)])
        self._powers = powers
        self._slower = int(self._betas.argmax())
        self._rising = -powers[:, self._slower]

    def from_steps(self, steps: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._powers[steps.numpy().clip(0, len(self._powers) - 1)])

    def to_steps(self, powers: torch.Tensor, first_row: int) -> torch.Tensor:
        given = powers.numpy()
        above = np.searchsorted(self._rising, -given[:, self._slower]).clip(
            1, len(self._rising) - 1
        )
        gaps = [abs(self._rising[steps] + given[:, self._slower]) for steps in (above - 1, above)]
        steps = above - (gaps[0] <= gaps[1])
        fits = np.isclose(given, self._powers[steps], rtol=1e-3, atol=1e-30).all(1)
        if not fits.all():
            row = int(fits.argmin())
            raise ws.InvalidValueError(
                f"beta12t holds {given[row]} for row {first_row + row}, which is no power of the "
                f"betas {self._betas}; pass those of the training as --betas"
            )
        return torch.from_numpy(steps.astype(np.int32))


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
