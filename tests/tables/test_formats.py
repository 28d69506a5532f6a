"""A column is read by its own cells and by the format that the fit saved. What is left open is an error."""

import os
import time

import numpy as np
import pytest

import karush as ks
from karush.toolkit.tables import DateFormat, Notation, NumberFormat, Table
from karush.toolkit.tables.table import TableSource


def column(cells, separator=",", **notation):
    values = np.array(cells, object if isinstance(cells[0], str) else float)
    return Table({"a": values}, np.arange(len(cells)), TableSource("t", Notation(**notation), separator))


def read_later(kind, training, later):
    saved = kind.fit(training if isinstance(training, Table) else column(training), "a")[1]
    return saved.read(later if isinstance(later, Table) else column(later), "a")


def moments(days):
    return np.round(days * 1440).astype(np.int64).astype("datetime64[m]").astype(str).tolist()


@pytest.mark.parametrize(
    ("training", "later", "values"),
    [
        (column(["5.300"], "\t", decimal=","), column(["5.300"], "\t"), [5300]),
        (["1.200,5"], ["5.300"], [5300]),
        (["1,200.5"], ["5,300"], [5300]),
        (["0,5"], ["5,300"], [5.3]),
        (column(["0.5", "9.25"], ";"), column(["5.300"], ";"), [5.3]),
        (["1.200,5"], ["5.300", "0.25"], [5.3, 0.25]),
        (["1200.5"], column(["5.300", "0,25"], ";"), [5300, 0.25]),
        (["1.200,5"], column(["5.300"], decimal="."), [5.3]),
        (["12%", "0"], ["7%", "0", "n/a"], [0.07, 0, np.nan]),
        (["12%"], [0.25], [0.25]),
        ([0.25], ["12%"], [0.12]),
        (["$12"], ["15", "-$3", "($4)"], [15, -3, -4]),
        (["59:30", "1:00:05"], ["45:00"], [0.75]),
        (["6:30", "18:00"], ["06:30:00", "6:30 PM", "10:00 GMT+02:00"], [6.5, 18.5, 8]),
    ],
)
def test_a_later_column_of_numbers(training, later, values):
    np.testing.assert_allclose(read_later(NumberFormat, training, later), values)


@pytest.mark.parametrize(
    ("training", "later", "cause"),
    [
        (["12%", "30%"], ["12"], "'12' has another unit than at the fit, which had numbers in %"),
        (["12%", "30%"], [12.0], "another unit"),
        (["12", "30"], ["12%"], "another unit than at the fit, which had bare numbers"),
        (["$12"], ["12 €"], "another unit"),
        (["$12"], ["$12", "€12"], "Row 1.*another unit"),
        (["6:30"], ["390"], "another unit"),
        (["45:10", "59:30"], ["59:30", "1:00:05"], "another unit"),
        (["1:00:05"], ["12:30", "1:00:05"], "may be hours or minutes"),
        (["4.567"], ["4,567"], "two ways"),
        (["0,5"], ["4.567"], "two ways"),
        (["1200.5"], column(["4.567"], ";"), "two ways"),
        (["4.567"], ["4.567"] * 99 + ["1,2"], "Row 99.*'1,2' is spelt unlike"),
        (["1.200,5"], ["5.300"] * 99 + ["5.3"], "Row 99.*'5.3' is spelt unlike"),
    ],
)
def test_a_later_column_that_would_be_misread_is_refused(training, later, cause):
    with pytest.raises(ks.InputError, match=cause):
        read_later(NumberFormat, training, later)


def test_times_on_a_stopwatch_have_one_unit():
    np.testing.assert_allclose(NumberFormat().read(column(["59:30", "1:00:05"]), "a") * 3600, [3570, 3605])


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (["31/01/2024"], ["01/02/2024"], ["2024-02-01T00:00"]),
        (["01/31/2024"], ["01/02/2024"], ["2024-01-02T00:00"]),
        (["01/31/2024"], ["01/02/2024", "13/02/2024"], ["2024-02-01T00:00", "2024-02-13T00:00"]),
        (["1/31/55", "1/31/85"], ["1/31/55", "1/31/45"], ["1955-01-31T00:00", "1945-01-31T00:00"]),
        (["1/31/24"], ["1/31/35", "1/31/99"], ["2035-01-31T00:00", "1999-01-31T00:00"]),
        (["1925-01-31", "2005-01-31"], ["1/31/27"], ["1927-01-31T00:00"]),
        ([f"1/31/{year % 100:02}" for year in range(1935, 2005)], ["1/31/33"], ["1933-01-31T00:00"]),
        (["2024-01-31"], ["2024-01-31 10:00 GMT+02:00"], ["2024-01-31T08:00"]),
        (["2024-01-31"], ["Wed, 31 Jan 2024 10:00:00 -0330"], ["2024-01-31T13:30"]),
        (["2024-01-31"], ["January 31st, 2024, 12:15 am"], ["2024-01-31T00:15"]),
        (["2024-01-31T10:00+02:00"], ["2024-01-31 10:00"], ["2024-01-31T08:00"]),
        (["2024-01-31T10:00+02:00"], ["31.01.2024 10:00"], ["2024-01-31T08:00"]),
    ],
)
def test_a_later_column_of_dates(training, later, expected):
    assert moments(read_later(DateFormat, training, later)) == expected


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        (["01/02/2024"], "two ways.*date_order"),
        (["13/01/2024", "01/13/2024"], "spelt unlike"),
        (["24-01-31", "23-12-15", "24-02-03"], "may start with its year"),
        (["30.02.2024"], "is not a date"),
        (["2024-01-31 10:00 IST"], "is not a date"),
        (["45322"], "is not a date"),
        ([45322.0], "is not a date"),
    ],
)
def test_a_later_date_that_would_be_misread_is_refused(later, cause):
    with pytest.raises(ks.InputError, match=cause):
        read_later(DateFormat, ["2024-01-31"], later)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Australia/Sydney"])
def test_the_zone_of_the_machine_plays_no_part(zone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", zone)
        time.tzset()
        days = DateFormat().read(column(["2024-07-01 10:00 EST", "2024-07-01 10:00"]), "a")
    time.tzset()
    assert moments(days) == ["2024-07-01T15:00", "2024-07-01T10:00"]


@pytest.mark.parametrize("days", [[1], [7, 14, 21, 28], range(1, 28)])
def test_a_short_year_that_comes_first_is_not_read_as_the_day(days):
    cells = [f"{year}-{month:02}-{day:02}" for year in (19, 20, 21) for month in range(1, 13) for day in days]
    with pytest.raises(ks.InputError, match="may start with its year"):
        DateFormat.fit(column(cells), "a")


@pytest.mark.parametrize("days", [[15], [15, 25], range(1, 29)])
def test_fixed_days_of_the_month_are_not_taken_for_years(days):
    cells = [f"{day:02}-{month:02}-24" for month in range(1, 13) for day in days]
    values, _ = DateFormat.fit(column(cells), "a")
    assert moments(values)[-1] == f"2024-12-{days[-1]}T00:00"


@pytest.mark.parametrize("cell", ["10²", "12¹", "1,5₂", "④"])
def test_a_superscript_or_a_footnote_mark_is_no_digit(cell):
    with pytest.raises(ks.InputError, match="is not a number"):
        NumberFormat.fit(Table.of({"area": np.array(["7", cell], object)}), "area")
