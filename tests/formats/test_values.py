"""The one converter of ids, numbers and times, against Python's own."""

import random
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.times import TimeOptions, as_dates, as_times


def cells(*values, kind=None):
    return Cells(pa.array(values, kind), lambda row: f"row {row}", True)


def test_integers_in_any_spelling():
    rng = random.Random(0)
    numbers = [-(2**63), 2**63 - 1, 0, *(rng.randrange(-(10**n), 10**n) for n in range(1, 19))]
    for spelling in ("{}", "{}.0", "{},00", "{}."):
        assert cells(*map(spelling.format, numbers)).integers(True).tolist() == numbers
    assert cells("+7", "007", "1e3", "1.200000e+01").integers().tolist() == [7, 7, 1000, 12]
    assert not cells("+7", "007", "1e3", "-0", "", "1.5", str(2**63), "1.000").whole()[1].any()


def test_numbers_in_any_spelling():
    found = cells("1,5", "\N{MINUS SIGN}2", "+.5", "TRUE", "-Inf", "1E-2", "NA", "-").numbers()
    np.testing.assert_array_equal(found, [1.5, -2, 0.5, 1, -np.inf, 0.01, np.nan, np.nan])
    grouped = cells("1,726.5", "1.726,5", "1 726,5", "1,000,000", "-1'726").numbers()
    assert grouped.tolist() == [1726.5, 1726.5, 1726.5, 10**6, -1726]
    for column, cause in [(("1", "1,250"), "thousands"), (("0,5", "1.250"), "thousands")]:
        with pytest.raises(ValueError, match=f"row 1.*{cause}"):
            cells(*column).numbers()


def test_times_in_any_spelling():
    moment = datetime(2024, 3, 1, 8, 0, 5, 999_000, UTC)
    for column, options in [
        (cells("2024-03-01T09:00:05.999999999+01:00"), {}),
        (cells("2024-03-01 08:00:05 UTC"), {}),
        (cells(moment, kind=pa.timestamp("ns", "Asia/Tokyo")), {}),
        (cells("01/03/2024 08:00:05.999"), {"format": "%d/%m/%Y %T.%f"}),
        (cells("1 Mar 24 8:00:05 GMT"), {"format": "%d %b %y %T %Z"}),
        (cells("2024-03-01 03:00:05"), {"zone": "America/New_York"}),
        (cells(str(moment.timestamp())), {}),
        (cells(moment.timestamp() * 1000), {"unit": "ms"}),
    ]:
        assert as_times(column, TimeOptions(**options)).values.tolist() == [1709280005]
    assert as_times(cells("1969-12-31T23:59:59.5"), TimeOptions()).values.tolist() == [-1]
    for column, pattern, message in [
        (("15/01/2024", "15/12/24"), "%d/%m/%Y", "'15/12/24' is not of the form %d/%m/%Y$"),
        (("2024-01-02", ""), None, "the row has no time"),
        (("2024-01-02", "20240103"), None, "'20240103' is not a date in ISO 8601$"),
        (("5", "2024-01-03"), None, "'2024-01-03' is not a number"),
    ]:
        with pytest.raises(ValueError, match=f"row 1: .*{message}"):
            as_times(cells(*column), TimeOptions(pattern))
    dates = as_dates(cells("1970-01-02", "0000-00-00", "soon"))[0]
    np.testing.assert_array_equal(dates, [86_400, np.nan, np.nan])
