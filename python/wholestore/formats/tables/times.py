"""A column of times as int64: dates as seconds since 1970, and numbers as they are."""

import calendar
import re
import zoneinfo
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wholestore.errors import InvalidValueError
from wholestore.formats.tables.cells import Cells, as_array, distinct, matches
from wholestore.formats.tables.fields import shown

NUMBERS, DATES, ZONED_DATES = "numbers", "dates", "dates with a zone"
DAY = 86_400
PLAIN = "plain"  # the unit of numbers that the user says are no dates, and can be compared
# In seconds, or below 0 in parts of one.
UNITS = {"days": DAY, "excel": DAY, "s": 1, "ms": -(10**3), "us": -(10**6), "ns": -(10**9)}
_EXCEL_DAYS = 25_569  # its serial number of 1 January 1970

ISO_DATE = r"\d{4}-\d\d-\d\d.*"
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%D": "%m/%d/%y", "%R": "%H:%M", "%e": "%d"}


@dataclass(frozen=True)
class TimeOptions:
    format: str | None = None  # as for strptime
    unit: str | None = None  # of numbers that count from 1970
    zone: str | None = None  # of dates that name none

    def checked(self) -> Self:
        if self.unit not in (None, *(units := [*UNITS, PLAIN])):
            raise InvalidValueError(f"time_unit= must be one of {units}, not {self.unit!r}")
        if self.zone not in (None, "UTC") and self.zone not in zoneinfo.available_timezones():
            raise InvalidValueError(f"{self.zone!r} is no time zone, such as UTC or Europe/Paris")
        return self


class Times(NamedTuple):
    values: np.ndarray
    kinds: dict[str, str]  # those among them, with an example of each
    ends: np.ndarray  # of those at midnight, the last second of their day, month or year
    only_dates: np.ndarray  # which are written without a time of day
    rounded: bool = False  # whether they are numbers that have lost fractions


def as_times(cells: Cells, options: TimeOptions) -> Times:
    """They are rounded down, so what seems earlier is so."""
    if not len(cells):
        return Times(none := np.empty(0, np.int64), {}, none, none.astype(bool))
    temporal = pa.types.is_temporal(cells.values.type)
    gaps = as_array(cells.values.is_null()) if temporal else cells.missing()
    cells.refuse(gaps, lambda _: "the row has no time, and every row needs one")
    first = cells.take(np.arange(1))
    if options.format is None and not temporal and np.isfinite(first.measures()[0]):
        return _numbers(cells, options)
    if options.unit is not None:
        raise InvalidValueError("time_unit= is for numbers, and these times are dates")

    seconds, zoned = as_dates(cells, options.format)
    wanted = f"of the form {options.format}" if options.format else "a date in ISO 8601"
    advice = "; give the form with time_format=, such as time_format='%d/%m/%Y'"
    advice = "" if options.format or not np.isnan(seconds[0]) else advice
    cells.refuse(np.isnan(seconds), lambda text: f"the time {shown(text)} is not {wanted}{advice}")
    only_dates = np.zeros(len(cells), bool)
    if not temporal and options.format is None:
        only_dates = matches(cells.words(), r"\d{4}-\d\d-\d\d")
    return _dates(cells, seconds.astype(np.int64), zoned, only_dates, options)


def _dates(
    cells: Cells, times: np.ndarray, zoned: np.ndarray, only_dates: np.ndarray, options: TimeOptions
) -> Times:
    period = "D"
    if options.format is not None and not re.search("%-?[dejFDxcuwaA]", options.format):
        period = "M" if re.search("%[mbB]", options.format) else "Y"
    periods = times.astype("M8[s]").astype(f"M8[{period}]")
    following = (periods + np.ones((), f"m8[{period}]")).astype("M8[s]")
    ends = np.where(times % DAY, times, following.astype(np.int64) - 1)
    for column in (times, ends) if options.zone not in (None, "UTC") else ():
        local = pa.array(column[~zoned], pa.timestamp("s"))
        known = pc.assume_timezone(local, options.zone, ambiguous="latest", nonexistent="latest")
        column[~zoned] = as_array(known.cast(pa.int64()))
    zoned = zoned | (options.zone is not None)
    rows = {DATES: np.flatnonzero(~zoned)[:1], ZONED_DATES: np.flatnonzero(zoned)[:1]}
    kinds = {kind: cells.take(row).words()[0].as_py() for kind, row in rows.items() if len(row)}
    return Times(times, kinds, ends, only_dates)


def as_dates(cells: Cells, pattern: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Whole seconds as float64, with NaN for what is no date, and whether each names a zone."""
    values = cells.values
    if not (pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)):
        values = words = cells.words()
        for zone in (None, "UTC") if pattern is None else ():
            with suppress(pa.ArrowInvalid):
                values = words.cast(pa.timestamp("us", zone))
                break
        if values is words:
            return _one_by_one(words, pattern)
    stamps = as_array(values).astype("datetime64[s]")
    zoned = np.full(len(values), getattr(values.type, "tz", None) is not None)
    return np.where(np.isnat(stamps), np.nan, stamps.astype(np.int64)), zoned


def _one_by_one(words: pa.Array, pattern: str | None) -> tuple[np.ndarray, np.ndarray]:
    """By Python's rules, since pyarrow's take 24 for a year, and know no fraction of a second."""
    if pattern is None:
        words = pc.if_else(matches(words, ISO_DATE), words, "")
    else:
        pattern = re.sub("%.", lambda code: _SHORTHANDS.get(code[0], code[0]), pattern)
    different, places = distinct(words)
    seconds, zoned = np.full(len(different), np.nan), np.zeros(len(different), bool)
    for index, text in enumerate(different):
        with suppress(ValueError, OverflowError, re.error):
            if pattern is None:
                date = datetime.fromisoformat(re.sub(r" UTC$", "Z", text))
            else:  # where %Z would also take the name of this machine's zone, and drop it
                date = datetime.strptime(re.sub("UTC|GMT", "Z", text), pattern.replace("%Z", "%z"))
            seconds[index], zoned[index] = calendar.timegm(date.utctimetuple()), bool(date.tzinfo)
    return seconds[places], zoned[places]


def _numbers(cells: Cells, options: TimeOptions) -> Times:
    times, whole = cells.whole(as_names=False)
    numbers = np.zeros(len(times)) if whole.all() else np.where(whole, 0, cells.measures())
    factor = UNITS.get(options.unit or "s", 1)
    times_by, parts = max(factor, 1), max(-factor, 1)
    cause = "is not a number of 64 bits, as the times before it are"
    fits = abs(numbers + times) * times_by < 2**63
    cells.refuse(~fits, lambda text: f"the time {shown(text)} {cause}")
    # A fraction of a day is seldom exact, and 09:00 must not become 08:59:59.
    scaled = np.round(numbers * DAY, 3) if factor == DAY else numbers
    times = (times * times_by + np.floor(scaled).astype(np.int64)) // parts
    nowhere = np.zeros(len(times), bool)
    if options.unit in (None, PLAIN):
        return Times(times, {NUMBERS: str(times[0])}, times, nowhere, bool((numbers % 1).any()))
    times -= _EXCEL_DAYS * DAY * (options.unit == "excel")
    return _dates(cells, times, nowhere | (factor != DAY), nowhere, options)


def calendar_forms(numbers: np.ndarray) -> list[str]:
    """Those such as %Y%m%d that fit all the numbers. No numbers fit every form."""
    fields = [("%m", 1, 12), ("%d", 1, 31), ("%H", 0, 23), ("%M", 0, 59), ("%S", 0, 59)]
    forms = []
    for count in range(1, len(fields) + 1):
        # Six or ten digits are also counters and seconds since 1970, so fewer years pass.
        first, last = (1900, 2099) if count in (1, 3) else (1000, 9999)
        years = numbers // 100**count
        if ((first <= years) & (years <= last)).all() and all(
            np.isin(numbers // 100**place % 100, range(least, most + 1)).all()
            for place, (_, least, most) in enumerate(reversed(fields[:count]))
        ):
            forms.append("%Y" + "".join(code for code, *_ in fields[:count]))
    return forms
