"""Columns of labels as classes, numbers, or several labels for each row."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import wholestore as ws
from wholestore.apps.conversion.folder import Conversion
from wholestore.comm.communicator import job_of
from wholestore.formats.roles.column_names import may_be_label, names_a_class
from wholestore.formats.source import naming
from wholestore.formats.tables.cells import Cells, as_array, doubtful_mark, texts
from wholestore.formats.tables.fields import is_code, is_missing, is_number, shown
from wholestore.formats.tables.table import ColumnRef

_MOST_VALUES = 2**16  # that are compared to tell what a column holds
_FEW_CLASSES, _NUMBERED_CLASSES = 20, 256
_MAY_MEAN_NONE = re.compile(r"unk(nown)?|un(label+ed|assigned|defined|classified)|missing", re.I)
_DASH = re.compile(r"-\d+(\.0*)?|[-.\u2013\u2014]+")
_CHOOSE = "pass kind='numbers' or kind='classes'"


@dataclass(frozen=True)
class LabelOptions:
    kind: str | None = None  # by default the values tell
    marks: Sequence[str] | None = None  # for no label, in place of the usual ones
    yes: Sequence[str] | None = None  # the values that make one class, against all others
    own_numbers: bool = False  # whether integers from 0 need no names, with -1 for no label
    integers_are_classes: bool = False
    like_run: bool = False
    classes: Sequence[str] | None = None  # that run's

    def like(self, run: Conversion | None) -> "LabelOptions":
        if run is None or "kind" not in run.target:
            return self
        if self.kind not in (None, run.kind):
            raise ws.InvalidValueError(f"the run predicts {run.kind}, not {self.kind}")
        return replace(self, kind=run.kind, like_run=True, classes=run.classes)


class LabelRows(NamedTuple):
    rows: np.ndarray  # this rank's: int64 with -1 for no label, or float32 with NaN
    kind: str
    classes: list[str] | None = None
    strangers: Sequence[str] = ()  # classes that the run does not know, which give no label


def make_labels(
    comm: ws.Communicator, columns: dict[ColumnRef, Cells], options: LabelOptions, source: object
) -> LabelRows:
    """Collective. `columns` are by their titles, and `source` begins a message."""
    job = job_of(comm, "convert")
    if len(columns) > 1 or options.kind == "labels":
        with job.vote("convert"), naming(source):
            return _several(columns, options)
    ((title, cells),) = columns.items()
    with job.vote("convert") as vote, naming(source):
        coded = cells.values.dictionary_encode(null_encoding="encode")
        most = None if options.kind == "classes" or options.yes else _MOST_VALUES
        own = (
            [] if options.kind == "numbers" else texts(Cells(coded.dictionary[:most], str).words())
        )
        found = vote.share((own, len(cells) > 0 and cells.three_decimals))
    with job.vote("convert"), naming(source):
        values = sorted({value for its, _ in found.value for value in its})
        spelled = _spellings(values, any(three for _, three in found.value))
        names = _without_marks(spelled, options)
        if options.yes is not None:
            numbers = _yes_or_no(spelled, names, options)
            return LabelRows(_numbered(own, coded, numbers), "classes", ["no", "yes"])
        if (options.kind or _kind_of(title, set(names.values()), options)) == "numbers":
            return LabelRows(_numbers(cells, options), "numbers")
        if len(own) < len(coded.dictionary):
            raise ws.InvalidValueError(f"the labels have over {_MOST_VALUES:,} values; {_CHOOSE}")
        numbers, classes = _classes(names, options)
        strangers = sorted(names.keys() - numbers.keys())
        return LabelRows(_numbered(own, coded, numbers), "classes", classes, strangers)


def describe(labels: LabelRows) -> str:
    if labels.kind == "classes":
        return f"{len(labels.classes):,} classes" if labels.classes else "classes by their numbers"
    return f"{len(labels.classes):,} labels for each" if labels.classes else "numbers"


def _several(columns: dict[ColumnRef, Cells], options: LabelOptions) -> LabelRows:
    if options.kind not in (None, "labels") or options.yes is not None:
        raise ws.InvalidValueError("several columns are labels of 0 and 1; other targets take one")
    rows = np.stack([_numbers(cells, options) for cells in columns.values()], 1)
    gaps = np.isnan(rows)
    partial = ~gaps.all(1)
    for index, (title, cells) in enumerate(columns.items()):
        cells.refuse(
            partial & ~np.isin(rows[:, index], (0, 1)),
            lambda text: f"the label {title!r} must be 0 or 1, not {shown(text)}",  # noqa: B023
        )
    names = list(map(str, columns))
    if options.like_run and names != options.classes:
        raise ws.InvalidValueError(f"its labels are {names}, and the run's {options.classes}")
    return LabelRows(rows, "labels", names)


def _numbers(cells: Cells, options: LabelOptions) -> np.ndarray:
    given = np.flatnonzero(~cells.missing(options.marks))
    numbers = np.full(len(cells), np.nan, np.float32)
    with np.errstate(over="ignore"):
        numbers[given] = cells.take(given).numbers()
    cells.refuse(np.isinf(numbers), lambda text: f"{text} is beyond the range of float32")
    return numbers


def _numbered(values: list[str], coded: pa.DictionaryArray, numbers: dict[str, int]) -> np.ndarray:
    return np.take(
        np.array([numbers.get(v, -1) for v in values], np.int64), as_array(coded.indices)
    )


def _spellings(values: list[str], three_decimals: bool) -> dict[str, str]:
    """Each value's name. 3.0 is 3, unless it stands beside fractions or codes such as 03."""
    numbers = [value for value in values if is_number(value)]
    integers, whole = Cells(pa.array(numbers, pa.string()), str, True, three_decimals).whole()
    plain = dict(zip(numbers, map(str, integers), strict=True)) if whole.all() else {}
    return {value: plain.get(value, value) for value in values}


def _without_marks(spelled: dict[str, str], options: LabelOptions) -> dict[str, str]:
    if options.marks is not None:
        marks = {"", *options.marks}
        return {value: name for value, name in spelled.items() if not {value, name} & marks}
    names = {value: name for value, name in spelled.items() if not is_missing(value)}
    others = {value: name for value, name in names.items() if not _DASH.fullmatch(name)}
    if not (options.like_run or options.kind == "numbers"):
        wanted = {value.lower() for value in options.yes or ()}
        _refuse_doubtful_marks([value for value in spelled if value.lower() not in wanted])
    if others and all(re.search(r"[^\W\d]", name) and not is_number(name) for name in others):
        return others  # among words, -1 or a dash stands for none
    if others and all(map(is_number, others)):
        return {value: name for value, name in names.items() if is_number(value)}
    return names


def _refuse_doubtful_marks(values: list[str]) -> None:
    if mark := doubtful_mark(values) or next(filter(_MAY_MEAN_NONE.fullmatch, values), None):
        raise ws.InvalidValueError(
            f"{mark!r} may be a class, or mark the rows without one; for a mark, pass "
            f"--no-label={mark}, and for a class, --no-label=''"
        )


def _kind_of(title: ColumnRef, names: set[str], options: LabelOptions) -> str:
    numbers = {name for name in names if is_number(name) and not is_code(name)}
    words = sorted(name for name in names if not is_number(name))
    chosen = options.marks is not None and len(numbers) <= _FEW_CLASSES
    if 0 < len(words) < len(numbers) and not chosen:
        raise ws.InvalidValueError(
            f"{shown(words[0])} stands among numbers; if it marks the rows without a label, pass "
            f"--no-label={shlex.quote(words[0])}, and if it is a class, kind='classes'"
        )
    if numbers != names:
        _refuse_two_spellings(names)
        return "classes"
    name = "label" if isinstance(title, int) else title
    is_class = names_a_class(name)
    if not all(re.fullmatch(r"-?\d+", number) for number in numbers):
        if is_class:
            raise ws.InvalidValueError(
                f"{title!r} is named as classes, but has fractions; {_CHOOSE}"
            )
        return "numbers"
    integers = sorted(set(map(int, numbers)) - ({-1} if options.own_numbers else set()))
    count = len(integers)
    numbered = count <= _NUMBERED_CLASSES and max(integers, default=0) < 2 * count
    likely = count <= _FEW_CLASSES or (numbered and name.lower() in ("label", "labels"))
    is_class = is_class or options.integers_are_classes
    if not (count <= 2 or is_class or (may_be_label(name) and likely)):
        raise ws.InvalidValueError(
            f"the labels are {count:,} different integers from {integers[0]} to {integers[-1]}, "
            f"which may be counts or classes; {_CHOOSE}"
        )
    return "classes"


def _refuse_two_spellings(names: set[str]) -> None:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise ws.InvalidValueError(
                f"{other!r} and {name!r} may be one class; spell them alike, or if they are two, "
                "pass kind='classes'"
            )


def _classes(
    names: dict[str, str], options: LabelOptions
) -> tuple[dict[str, int], list[str] | None]:
    """Each value's number, and the classes' names unless they are those numbers."""
    found = set(names.values())
    counting = {v: int(n) for v, n in names.items() if re.fullmatch(r"-1|0|[1-9]\d{0,17}", n)}
    if options.like_run and options.classes is None:
        return counting, None
    if not options.like_run and options.own_numbers and options.marks is None:
        if "-1" in found and (len(found) == 2 or len(counting) < len(names)):
            raise ws.InvalidValueError(
                "-1 may be a class, or mark the rows without one; for a mark, pass --no-label=-1, "
                "and for a class, --no-label=''"
            )
        if len(counting) == len(names):
            return counting, None
    classes = sorted(found)
    if all(is_number(name) and not is_code(name) for name in found):
        classes.sort(key=lambda name: float(name.replace(",", ".")))
    classes = list(options.classes or classes)
    places = {name: place for place, name in enumerate(classes)}
    known = {value: places.get(value, places.get(name)) for value, name in names.items()}
    return {value: place for value, place in known.items() if place is not None}, classes


def _yes_or_no(
    spelled: dict[str, str], names: dict[str, str], options: LabelOptions
) -> dict[str, int]:
    def plain(value: str) -> object:
        is_plain = is_number(value) and not is_code(value)
        return float(value.replace(",", ".")) if is_plain else value.lower()

    wanted = set(map(plain, options.yes or ()))
    chosen = [value for value in spelled if plain(value) in wanted]
    if not chosen and not options.like_run:
        raise ws.InvalidValueError(f"it holds none of the values {', '.join(options.yes or ())}")
    return dict.fromkeys(names, 0) | dict.fromkeys(chosen, 1)
