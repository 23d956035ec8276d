"""The target's split, and the outcomes of a timed one."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import wholestore as ws
from wholestore.apps.conversion.report import ConversionReport
from wholestore.apps.conversion.splits import count_splits, split_at_random
from wholestore.apps.conversion.typed.reading import TablePart
from wholestore.apps.conversion.typed.schema import TableSpec, TargetSpec
from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.times import DAY, NUMBERS, TimeOptions, Times, as_times

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY}


def delay_of(target: TargetSpec, kind: str) -> int:
    """In the unit of the times, which are of this kind."""
    delay = target.delay or 0
    if isinstance(delay, int) and delay >= 0 and (kind == NUMBERS or delay == 0):
        return delay
    found = re.fullmatch(rf"(\d{{1,9}}) ?({'|'.join(_SECONDS)})s?", str(delay).strip().lower())
    if found and kind != NUMBERS:
        return int(found[1]) * _SECONDS[found[2]]
    wanted = "30, in their unit" if kind == NUMBERS else f'"30 days", or in {"s, ".join(_SECONDS)}s'
    advice = "; if they are dates, give their time_unit or time_format" * (kind == NUMBERS)
    raise ws.InvalidValueError(
        f"the times are {kind}, so delay must be like {wanted}, not {delay!r}{advice}"
    )


def outcomes_of(
    part: TablePart, whole: TableSpec, target: TargetSpec, rows: np.ndarray, delay: int
) -> TablePart:
    """The labelled `rows` once more, with all their columns, at the time when those are known."""
    assert part.times is not None
    spec = replace(whole, name=target.outcomes, key=None)
    columns = {index: cells.take(rows) for index, cells in part.columns.items()}
    times = Times(known := part.times.ends[rows] + delay, {}, known, part.times.only_dates[rows])
    return TablePart(spec, part.table, columns, list(part.of_outcomes), len(rows), times)


def split_by_time(
    nodes: np.ndarray,
    times: np.ndarray,
    bounds: Sequence[int] | None,
    shares: Sequence[float],
    delay: int,
    report: ConversionReport,
) -> list[torch.Tensor]:
    """The earliest are for training. `times` are those of the labelled `nodes`."""
    last = np.iinfo(np.int64).max
    ends = [*bounds, last] if bounds else _ends_by_shares(times, shares, delay)
    uses = np.searchsorted(ends, times, "right")
    # A model that is judged from some time on cannot have learned what was not known by then.
    starts = np.array([times[(uses > use) & (uses < 3)].min(initial=last) for use in range(4)])
    early = times <= starts[uses] - delay
    report.lines.append("Split: by time")
    if dropped := int((~early).sum()):
        report.count(f"{dropped:,} rows are in no part, since their outcomes reach into the next")
    return [torch.from_numpy(nodes[(uses == use) & early]) for use in range(3)]


def _ends_by_shares(times: np.ndarray, shares: Sequence[float], delay: int) -> list[int]:
    """Validation begins early enough to keep its share, in spite of the delay."""
    rising = np.append(np.sort(times), np.iinfo(np.int64).max)
    first, second, third = (np.cumsum(shares) * len(times)).round().astype(int)
    if delay and second < third:
        known = np.searchsorted(rising, rising[second] - delay, "right")
        first = max(known - (second - first), min(known // 2, first))
    return [int(rising[place]) for place in (first, second, third)]


def split_rows(
    labelled: np.ndarray,
    times: np.ndarray | None,
    kind: str,
    spec: TableSpec,
    target: TargetSpec,
    shares: Sequence[float],
    seed: int,
    report: ConversionReport,
) -> list[torch.Tensor]:
    """Of all nodes. `kind` is that of their times."""
    nodes = np.flatnonzero(labelled)
    if times is None:
        splits = split_at_random(nodes, shares, seed)
        report.lines.append(f"Split: at random, with the seed {seed}")
    else:
        given = {"validation_from": target.validation_from, "test_from": target.test_from}
        bounds = [_bound(n, v, spec.time_options, kind) for n, v in given.items() if v is not None]
        if bounds != sorted(bounds):
            raise ws.InvalidValueError("validation_from must not be later than test_from")
        splits = split_by_time(nodes, times[nodes], bounds, shares, delay_of(target, kind), report)
    count_splits(splits, report)
    report.count(f"{len(labelled) - len(nodes):,} nodes without a label")
    return splits


def _bound(name: str, value: Any, options: TimeOptions, kind: str) -> int:
    """Written as the table's times are, or as a date of TOML or in ISO 8601."""
    cells, plain = Cells(pa.array([str(value)]), str), TimeOptions(zone=options.zone)
    for reading in [plain] if isinstance(value, datetime.date) else [options, plain]:
        with suppress(ws.InvalidValueError):
            (time,), kinds, *_ = as_times(cells, reading)
            if (NUMBERS in kinds) == (kind == NUMBERS):
                return int(time)
    example = "a number too" if kind == NUMBERS else "a date such as 2024-12-31"
    raise ws.InvalidValueError(f"the times are {kind}, so {name} must be {example}, not {value}")
