"""The columns of a table as features."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.report import ConversionReport
from wholestore.apps.conversion.typed.reading import LIKE_A_NUMBER, TablePart
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.formats.tables.cells import distinct
from wholestore.formats.tables.fields import shown
from wholestore.formats.tables.table import ColumnRef
from wholestore.formats.tables.times import as_dates

MOST_WORDS = 32
_MOST_DEVIATIONS = 10
_MOST_TIMES = 100  # that new numbers may be larger or smaller than a run's
_WORDS_OF_A_RANK = 4096
_LONGEST_WORD = 200
_DAMAGED_NUMBER = re.compile(r".*[\d#].*|[+-]?inf.*", re.IGNORECASE)  # among numbers

# Of one column, as a recipe stores it: its title under "column", and the fields of `_fit`.
Encoding = dict[str, Any]


class _Values(NamedTuple):
    """This rank's rows of a column."""

    measures: dict[str, np.ndarray]  # its "numbers" and its "dates", with NaN for other cells
    words: list[str]  # the different cells that are neither
    places: np.ndarray  # each row's among them, or -1
    gaps: np.ndarray


def encode(
    comm: ws.Communicator,
    part: TablePart,
    training: np.ndarray,
    given: list[Encoding] | None,
    report: ConversionReport,
) -> tuple[np.ndarray, list[Encoding]]:
    """Collective. This rank's rows of features, and the encodings of the columns that gave any.

    Unless those are given, they come from the rows for `training` alone.
    """
    features, encodings = list[np.ndarray](), list[Encoding]()
    titles = [its["column"] for its in given or ()] or map(part.table.title, part.features)
    for number, title in enumerate(titles):
        with job_of(comm, "convert").vote("convert"), naming(part.spec.file):
            values = _read(part, title)
        encoding = given[number] if given else {"column": title, **_fit(comm, values, training)}
        _check(comm, part, values, encoding, report)
        if given and encoding["measure"] == "numbers":
            _check_unit(comm, part, values.measures["numbers"], encoding, report)
        features += _apply(values, encoding)
        encodings.append(encoding)
    rows = np.stack(features, 1) if features else np.zeros((part.rows, 0), np.float32)
    return rows, encodings


def _read(part: TablePart, column: ColumnRef) -> _Values:
    cells = part[column]
    gaps, nothing = cells.missing(part.spec.missing), np.full(len(cells), np.nan)
    numbers = nothing if pa.types.is_temporal(cells.values.type) else cells.measures()
    cells.refuse_unclear_marks(numbers)
    numbers, dates = np.where(np.isfinite(numbers) & ~gaps, numbers, np.nan), nothing.copy()
    rest = np.flatnonzero(np.isnan(numbers) & ~gaps)
    dates[rest] = as_dates(cells.take(rest))[0]
    rest, places = rest[np.isnan(dates[rest])], np.full(len(cells), -1)
    words, places[rest] = distinct(cells.take(rest).words())
    return _Values({"numbers": numbers, "dates": dates}, words, places, gaps)


def _fit(comm: ws.Communicator, values: _Values, training: np.ndarray) -> Encoding:
    places = values.places[training]
    counts = np.bincount(places[places >= 0], minlength=len(values.words))
    common = np.argsort(-counts, kind="stable")[:_WORDS_OF_A_RANK]
    own = {values.words[i]: int(counts[i]) for i in common if len(values.words[i]) <= _LONGEST_WORD}
    total = sum(map(Counter, from_all(comm, own)), Counter[str]())
    repeated = sorted((word for word in total if total[word] > 1), key=lambda w: (-total[w], w))

    def summed(number: Any) -> float:
        return math.fsum(from_all(comm, float(number)))

    known = {name: its[training & ~np.isnan(its)] for name, its in values.measures.items()}
    sizes = {name: summed(len(its)) for name, its in known.items()}
    found: Encoding = {"measure": None, "words": repeated[:MOST_WORDS]}
    if count := sizes[measure := max(sizes, key=sizes.__getitem__)]:
        mean = summed(known[measure].sum()) / count
        scale = math.sqrt(summed(((known[measure] - mean) ** 2).sum()) / count)
        scale = scale if abs(mean) * 1e-12 < scale < math.inf else 1.0
        digits = 6 - math.floor(math.log10(scale))  # so that the number of ranks changes nothing
        found |= {"measure": measure, "mean": round(mean, digits), "scale": round(scale, digits)}
    gaps = summed(values.gaps[training].sum()) > 0
    return found | {"gaps": gaps and bool(count or repeated)}


def _apply(values: _Values, encoding: Encoding) -> list[np.ndarray]:
    """Numbers or dates in standard deviations, a flag for each common word, and one for gaps."""
    features = []
    if encoding["measure"] is not None:
        scaled = (values.measures[encoding["measure"]] - encoding["mean"]) / encoding["scale"]
        features.append(np.nan_to_num(scaled).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
    places = {word: place for place, word in enumerate(values.words)}
    features += [values.places == places.get(word, -2) for word in encoding["words"]]
    return [its.astype(np.float32) for its in (*features, *[values.gaps] * encoding["gaps"])]


def _check_unit(
    comm: ws.Communicator,
    part: TablePart,
    numbers: np.ndarray,
    encoding: Encoding,
    report: ConversionReport,
) -> None:
    """Of new data. Zeros are left out, since they are the same in every unit."""
    mean, scale, numbers = encoding["mean"], encoding["scale"], numbers[abs(numbers) > 0]
    far = abs(numbers - mean) > _MOST_DEVIATIONS * scale
    facts = from_all(comm, [len(numbers), int(far.sum()), float(abs(numbers).max(initial=0))])
    (count, outside, _), largest = np.sum(facts, 0), max(its[2] for its in facts)
    if 2 * outside > count or 0 < _MOST_TIMES * largest < math.hypot(mean, scale):
        report.warn(
            f"{part.spec.file}: the numbers of {encoding['column']!r}, of sizes up to {largest:g}, "
            f"are far from the run's, which had the mean {mean:g} and the deviation {scale:g}. If "
            "their unit has changed, the predictions will be wrong; write them in the run's"
        )


def _check(
    comm: ws.Communicator,
    part: TablePart,
    values: _Values,
    encoding: Encoding,
    report: ConversionReport,
) -> None:
    measure, where = encoding["measure"], f"{part.spec.file}: {encoding['column']!r}"
    pattern = _DAMAGED_NUMBER if measure else LIKE_A_NUMBER
    odd = [word for word in values.words[:_WORDS_OF_A_RANK] if pattern.fullmatch(word)][:1]
    held = [name for name, its in values.measures.items() if not np.isnan(its).all()]
    facts = from_all(comm, [odd, held + ["words"] * bool(values.words)])
    odd, held = ([value for its in facts for value in its[index]] for index in (0, 1))
    wanted = {measure, *["words"] * bool(encoding["words"])}
    if measure and held and not wanted & set(held):
        raise ws.InvalidValueError(f"{where} holds {held[0]}, and the run was trained on {measure}")
    if measure and {"numbers", "dates"} <= set(held):
        report.warn(f"{where} has both numbers and dates, and only its {measure} are used")
    if odd:
        report.warn(
            f"{where} has values such as {shown(odd[0])}, which count as words; write plain "
            "numbers and ISO 8601 dates, or leave it out of features"
        )
