"""Making sure that the times of all tables can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wholestore.apps.conversion.report import from_all
from wholestore.apps.conversion.typed.reading import Part
from wholestore.comm.communicator import Communicator
from wholestore.errors import InvalidValueError
from wholestore.formats.tables.times import DATES, DAY, NUMBERS

_UNITS = "time_unit=, such as time_unit='ms', or of dates such as 20241231 time_format='%Y%m%d'"
_SECONDS = 10**8  # since 1970, from 1973 on
_SPAN_FOR_ROUNDING = 1000


class Span(NamedTuple):
    """Of one table's times, on all ranks."""

    name: str
    kind: str
    first: int
    last: int
    whole_days: bool = False

    def __str__(self) -> str:
        ends = self.first, self.last
        if self.kind == NUMBERS:
            return "from {} to {}".format(*ends)
        unit = "D" if self.whole_days and self.kind == DATES else "s"
        dates = np.datetime_as_string(np.array(ends, "M8[s]"), unit)  # type: ignore[call-overload]
        return "from {} to {}".format(*dates) + " in UTC" * (self.kind != DATES)


def span_of(comm: Communicator, part: Part) -> Span:
    """Collective."""
    assert part.times is not None
    times, *own = part.times
    facts = from_all(comm, [[int(times.min()), int(times.max())] if len(times) else [], *own])
    ends = [end for its in facts for end in its[0]]
    kinds = {kind: example for its in facts for kind, example in its[1].items()}
    if len(kinds) > 1:
        listed = " and ".join(f"{kind}, such as {example!r}," for kind, example in kinds.items())
        advice = "write them alike" if NUMBERS in kinds else "give the zone with time_zone='UTC'"
        raise InvalidValueError(f"{part.spec.file}: its times are {listed} together; {advice}")
    span = Span(part.spec.name, next(iter(kinds)), min(ends), max(ends), all(f[2] for f in facts))
    between = (times // 10 > span.first) & (times < span.last // 10)
    far = span.first >= _SECONDS and span.last >= 500 * span.first
    if span.kind == NUMBERS and far and not any(from_all(comm, bool(between.any()))):
        raise InvalidValueError(
            f"{part.spec.file}: its times, {span}, seem to be in two units; write them in one"
        )
    if (
        any(its[3] for its in facts)
        and span.last < _SECONDS
        and span.last - span.first < _SPAN_FOR_ROUNDING
    ):
        raise InvalidValueError(
            f"{part.spec.file}: its times, {span}, have fractions, and as whole numbers they "
            "would lose their order; write them in a smaller unit"
        )
    return span


def check_alike(spans: Sequence[Span]) -> None:
    for one in spans:
        for other in spans:
            both = f"the times of {one.name} are {one.kind} {one}, and those of {other.name}"
            if one.kind != other.kind:
                advice = f"give the unit of the numbers with {_UNITS}"
                if NUMBERS not in (one.kind, other.kind):
                    advice = "give the zone of the dates without one, as with time_zone='UTC'"
                raise InvalidValueError(f"{both} {other.kind} {other}; {advice}")
            if one.kind == NUMBERS and 0 < 10 * one.last < other.first and other.first > 10**4:
                raise InvalidValueError(
                    f"{both} {other}, so their units seem to differ; give each with {_UNITS}"
                )


def end_days(parts: Sequence[Part], spans: dict[str, Span], target: str) -> list[str]:
    """A row with only a date may be from any hour of that day, and so later than a prediction.

    Such times are moved to the day's last second. Returns the names of their tables.
    """
    if target not in spans or spans[target].kind == NUMBERS or spans[target].whole_days:
        return []
    moved = [part for part in parts if part.times is not None and spans[part.spec.name].whole_days]
    for part in moved:
        assert part.times is not None
        part.times = part.times._replace(values=part.times.values + DAY - 1)
    return [part.spec.name for part in moved]
