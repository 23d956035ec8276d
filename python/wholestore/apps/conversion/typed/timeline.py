"""Making sure that the times of all tables can be compared."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.typed.reading import TablePart
from wholestore.formats.tables.times import DATES, DAY, NUMBERS, PLAIN, calendar_forms

_UNITS = (
    "time_unit='days' if they count from 1970 (or s, ms, us, ns), time_unit='excel' for Excel's "
    "serial dates, or for dates such as 20241231 time_format='%Y%m%d'"
)
_SECONDS = 10**8  # since 1970, from 1973 on
_SPAN_FOR_ROUNDING = 1000


class Span(NamedTuple):
    """Of one table's times, on all ranks."""

    name: str
    kind: str
    first: int
    last: int
    whole_days: bool = False
    plain: bool = False  # whether the user has said that they are just numbers
    form: str | None = None  # of dates, such as %Y%m%d, that fits all of these numbers

    @property
    def as_dates(self) -> str:
        """Advice for numbers that have such a form."""
        return (
            f"the times of {self.name}, {self}, look like dates; give it time_format='{self.form}'"
            f", or time_unit='{PLAIN}' if they are plain numbers"
        )

    def __str__(self) -> str:
        ends = self.first, self.last
        if self.kind == NUMBERS:
            return "from {} to {}".format(*ends)
        unit = "D" if self.whole_days and self.kind == DATES else "s"
        dates = np.datetime_as_string(np.array(ends, "M8[s]"), unit)  # type: ignore[call-overload]
        return "from {} to {}".format(*dates) + " in UTC" * (self.kind != DATES)


def span_of(comm: ws.Communicator, part: TablePart) -> Span:
    """Collective."""
    assert part.times is not None
    times, own_kinds, day_ends, _, rounded = part.times
    unit, extremes = part.spec.time_options.unit, [times.min(), times.max()] if len(times) else []
    forms = calendar_forms(times) if unit is None and set(own_kinds) <= {NUMBERS} else []
    whole_days = bool((day_ends > times).all())
    facts = from_all(comm, [list(map(int, extremes)), own_kinds, whole_days, rounded, forms])
    ends = [end for its in facts for end in its[0]]
    kinds = {kind: example for its in facts for kind, example in its[1].items()}
    if len(kinds) > 1:
        listed = " and ".join(f"{kind}, such as {example!r}," for kind, example in kinds.items())
        advice = "write them alike" if NUMBERS in kinds else "give the zone with time_zone='UTC'"
        raise ws.InvalidValueError(f"{part.spec.file}: its times are {listed} together; {advice}")
    span = Span(part.spec.name, next(iter(kinds)), min(ends), max(ends), all(f[2] for f in facts))
    form = next((form for form in facts[0][4] if all(form in its[4] for its in facts)), None)
    span = span._replace(plain=unit == PLAIN, form=form)
    between = (times // 10 > span.first) & (times < span.last // 10)
    far = span.first >= _SECONDS and span.last >= 500 * span.first
    if (
        span.kind == NUMBERS
        and far
        and not span.plain
        and not any(from_all(comm, bool(between.any())))
    ):
        raise ws.InvalidValueError(
            f"{part.spec.file}: its times, {span}, seem to be in two units; write them in one"
        )
    if (
        any(its[3] for its in facts)
        and span.last < _SECONDS
        and span.last - span.first < _SPAN_FOR_ROUNDING
    ):
        raise ws.InvalidValueError(
            f"{part.spec.file}: its times, {span}, have fractions, and as whole numbers they "
            "would lose their order; write them in a smaller unit"
        )
    return span


def check_alike(spans: Sequence[Span], of_run: Sequence[Span]) -> None:
    """New data may lie wholly after a run's, and the files of one list after each other."""
    for one, other in itertools.permutations([*spans, *of_run], 2):
        both = f"the times of {one.name} are {one.kind} {one}, and those of {other.name}"
        if one.kind != other.kind:
            advice = f"say what the numbers are, with {_UNITS}"
            if form := one.form or other.form:
                advice = f"give the form of the numbers with time_format='{form}'"
            elif NUMBERS not in (one.kind, other.kind):
                advice = "give the zone of the dates without one, as with time_zone='UTC'"
            raise ws.InvalidValueError(f"{both} {other.kind} {other}; {advice}")
        if one.kind != NUMBERS or (one.plain and other.plain):
            continue
        meet = one in spans and other in spans and one.name != other.name
        if meet and one.form not in (None, other.form):
            raise ws.InvalidValueError(f"beside the numbers of {other.name}, {one.as_dates}")
        if (one.form or other.form) and meet:
            continue
        advice = f"give each {_UNITS}; if they are on one scale, give both time_unit='{PLAIN}'"
        if 0 < 10 * one.last < other.first and other.first > 10**4:
            raise ws.InvalidValueError(f"{both} {other}, so their units seem to differ; {advice}")
        if meet and one.last < other.first:
            raise ws.InvalidValueError(
                f"{both} {other}, so they may count from different days; {advice}"
            )


def end_days(
    comm: ws.Communicator, parts: Sequence[TablePart], spans: dict[str, Span], target: str
) -> list[str]:
    """Collective. A row with only a date may be from any hour of it, and so after a prediction.

    Such times are moved to the last second of their day, or month. The target's are not, since a
    prediction would then see its whole day. Returns the names of the tables.
    """
    if target not in spans or spans[target].kind == NUMBERS:
        return []
    moved, zones = [], {part.spec.name: part.spec.time_options.zone for part in parts}
    for part in parts:
        if (times := part.times) is None:
            continue
        name, at_midnight = part.spec.name, times.ends > times.values
        counts = from_all(comm, [int(at_midnight.sum()), part.rows])
        midnights, rows = np.sum(counts, 0)
        # Databases and pandas write a date as midnight, once one row has a time of day.
        late = at_midnight if 2 * midnights > rows else times.only_dates
        if spans[target].whole_days and zones[name] == zones[target]:
            late = late & (times.ends - times.values > 2 * DAY) & (name != target)
        part.times = times._replace(ends=np.where(late, times.ends, times.values))
        if name == target:
            _refuse_unordered_days(comm, part)
        elif any(from_all(comm, bool(late.any()))):
            part.times = part.times._replace(values=part.times.ends)
            moved.append(name)
    return moved


def _refuse_unordered_days(comm: ws.Communicator, part: TablePart) -> None:
    assert part.times is not None
    times, _, ends, only_dates, _ = part.times
    own = np.unique(times[only_dates & (ends > times)]).tolist()
    days = np.unique(np.array([day for its in from_all(comm, own) for day in its], np.int64))
    within = np.searchsorted(days, times) > np.searchsorted(days, times - DAY, "right")
    own = part[part.spec.time or 0].take(np.flatnonzero(within & ~only_dates)[:1]).words()
    for time in (time for its in from_all(comm, own.to_pylist()) for time in its):
        raise ws.InvalidValueError(
            f"{part.spec.file}: a row has the time {time!r}, and another only that date, so either "
            "could come first; give all rows of that day a time of day, or none"
        )
