"""Columns of dates and times as days since 1970 in UTC. Today's date and the machine's zone play no part.

A cell such as 01/02/24 leaves two things open. Each distinct cell is read with the day first and with the month first,
and `Readings` chooses one for the whole column. A year of two digits is put in a window of a hundred years, which the
fit lays around its own dates. ISO 8601 text takes a fast path through Arrow.
"""

import math
import re
from functools import cache
from typing import NamedTuple

import attrs
import numpy as np
import pyarrow as pa

from karush.core.arrays import Array
from karush.toolkit.tables.cells import fold, is_missing_number
from karush.toolkit.tables.parsing.clock import read_clock
from karush.toolkit.tables.parsing.conventions import Readings
from karush.toolkit.tables.parsing.numbers import MAX_CELL_LENGTH
from karush.toolkit.tables.table import Table

SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_DAY = SECONDS_PER_DAY * 1e6

USUAL_FIRST_YEAR = 1950
"""A year of two digits lies from 1950 to 2049, as in RFC 5280, unless the column's own years say otherwise."""
_NEAR_YEARS = 5
"""Years this close on both sides of that limit, such as 47 and 52, are taken to be in one century."""
_SPARE_YEARS = 20
"""How far beyond the years of the fit a later year of two digits should still get their century."""
_MAX_RUN_OF_YEARS = 10
_MANY_MONTHS = 4
"""First fields that keep to so short a run, over this many months, look like years and not like days."""

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_IN_KNOWN_ORDER = (
    re.compile(r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"),
    re.compile(rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH}[-/ ,]*{_YEAR}"),
    re.compile(rf"{_WEEKDAY}{_MONTH}[- ]{_DAY}[-, ]+{_YEAR}"),
)
# With points or dashes, a short year needs a padded day and month, or the version 1.2.10 would be a date.
_IN_EITHER_ORDER = (
    re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})"),
    re.compile(r"(\d\d?)/(\d\d?)/(\d\d)"),
    re.compile(r"(\d\d)[-.](\d\d)[-.](\d\d)"),
)
_BEFORE_CLOCK = re.compile(r"(?:,? +|(?<=\d)[Tt])(?=\d\d?:\d\d)")
_ADVICE = "Say which comes first: date_order 'day' or 'month'. In a data frame, convert the column to dates."


@attrs.frozen
class DateFormat:
    """How a column spelt its dates at the fit. The default knows nothing.

    Example:
        >>> training = Table.of({"born": np.array(["31/01/1970"], object)})
        >>> later = Table.of({"born": np.array(["02/01/70"], object)})
        >>> days, saved = DateFormat.fit(training, "born")
        >>> saved.read(later, "born").tolist()
        [1.0]
    """

    order: str | None = None
    """Which of "day" and "month" came first."""
    first_year: int | None = None
    """The first of the hundred years that two digits stand for."""
    utc_offset: float = 0.0
    """The seconds ahead of UTC of a time that names no zone: the zone that all cells named, if they did."""

    @classmethod
    def fit(cls, table: Table, name: str) -> tuple[Array, "DateFormat"]:
        """The column's values, and the format that it shows."""
        days, shown = cls()._read(table, name)
        return days, attrs.evolve(shown, first_year=_first_year_around(days))

    def read(self, table: Table, name: str) -> Array:
        """The column as days since 1970, of the shape (rows,), with NaN for a gap."""
        return self._read(table, name)[0]

    def _read(self, table: Table, name: str) -> tuple[Array, "DateFormat"]:
        if table.column(name).dtype.kind == "M":
            return _days_since_1970(table[name]), DateFormat(table.source.notation.date_order)
        cells, positions = table.distinct(name)
        is_filled = ~np.fromiter(map(is_missing_number, cells), bool, len(cells))
        texts = list(map(str, cells[is_filled]))
        declared = table.source.notation.date_order
        days = {"day": np.full(len(cells), np.nan), "month": np.full(len(cells), np.nan)}

        moments = _read_iso(texts)
        if moments is not None:
            days["day"][is_filled] = _days_since_1970(moments - np.timedelta64(round(self.utc_offset), "s"))
            return days["day"][positions], DateFormat(declared)

        fields = read_date_fields(texts)
        first_year = self.first_year or _first_year_of_short(fields.year[fields.year_digits == 2])
        for order, values in days.items():
            values[is_filled] = fields.days(order, first_year, self.utc_offset)
        readings = Readings(table, name, positions, days)
        problem = (
            "is not a date. Write it as 2024-01-31 or 2024-01-31 10:00+02:00, "
            "or when fitting, declare the column 'categorical'."
        )
        readings.refuse(is_filled & readings.unreadable(), problem)
        if declared is None and self.order is None and fields.may_start_with_year():
            readings.refuse(is_filled, f"may start with its year. Write the year with four digits. Or: {_ADVICE}")
        chosen = readings.choose(declared, self.order, _ADVICE)
        has_one_zone = bool((fields.utc_offset == fields.utc_offset[0]).all())
        shown = DateFormat(chosen, utc_offset=float(fields.utc_offset[0]) if has_one_zone else 0.0)
        return readings.under(chosen)[positions], shown


class DateFields(NamedTuple):
    """An array for each field of some cells. The year or the seconds are NaN where a cell cannot be read."""

    year: Array
    year_digits: Array
    day: Array
    month: Array
    can_swap: Array
    """1 if the day and the month may be the other way round."""
    seconds: Array
    utc_offset: Array

    def may_start_with_year(self) -> bool:
        """Whether the last two digits look like days, as in 24-01-31 and 23-12-15, or the first two like years."""
        if not ((self.can_swap == 1) & (self.year_digits == 2)).all():
            return False
        firsts = np.unique(self.day)
        lasts = np.unique(self.year)
        if lasts[0] < 1 or lasts[-1] > 31:
            return False
        if lasts[-1] >= 30 and len(lasts) >= len(firsts):
            return True
        # Days of many months would not keep to a short run in the middle of the month, such as 19, 20 and 21.
        is_short_run = 1 < len(firsts) <= _MAX_RUN_OF_YEARS and bool((np.diff(firsts) == 1).all())
        is_mid_month = firsts[0] > 12 and firsts[-1] < 31
        has_many_months = len(np.unique(self.month)) >= _MANY_MONTHS and self.month.max() <= 12
        return bool(is_short_run and is_mid_month and has_many_months)

    def days(self, order: str, first_year: int = USUAL_FIRST_YEAR, usual_offset: float = 0.0) -> Array:
        """Days since 1970 with the "day" or the "month" first, or NaN where there is no such date."""
        is_swapped = (self.can_swap == 1) & (order == "month")
        day = np.where(is_swapped, self.month, self.day)
        month = np.where(is_swapped, self.day, self.month)
        year = np.where(self.year_digits == 2, first_year + (self.year - first_year) % 100, self.year)
        months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64)
        start = _first_day(months)
        exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= _first_day(months + 1) - start)
        offset = np.where(np.isnan(self.utc_offset), usual_offset, self.utc_offset)
        # Whole microseconds give the very same number as a frame's own type for times.
        microseconds = (start + day - 1) * _MICROSECONDS_PER_DAY + np.round((self.seconds - offset) * 1e6)
        return np.where(exists, microseconds / _MICROSECONDS_PER_DAY, np.nan)


def read_date_fields(texts: list[str]) -> DateFields:
    # Days and times repeat far more often than whole timestamps.
    read_day = cache(_read_day)
    read_time = cache(_read_time)
    rows = []
    for text in texts:
        day, *time = _BEFORE_CLOCK.split(text, maxsplit=1) if len(text) <= MAX_CELL_LENGTH else [""]
        rows.append(read_day(day) + read_time(*time))
    return DateFields(*np.array(rows, float).reshape(len(texts), len(DateFields._fields)).T)


def looks_like_date(text: str) -> bool:
    """Whether the text starts with a day that exists. What follows it may still be refused."""
    year, _, day, month, can_swap = _read_day(_BEFORE_CLOCK.split(text[:MAX_CELL_LENGTH], maxsplit=1)[0])
    if can_swap:
        day, month = max(day, month), min(day, month)
    return not math.isnan(year) and 1 <= month <= 12 and 1 <= day <= 31


def _read_day(text: str) -> tuple[float, ...]:
    """The fields of `DateFields` up to `can_swap`."""
    text = fold(text)
    for pattern in _IN_KNOWN_ORDER:
        fields = pattern.fullmatch(text)
        if fields:
            month = _MONTHS.index(fields["month"]) + 1 if fields["month"] in _MONTHS else int(fields["month"])
            return int(fields["year"]), len(fields["year"]), int(fields["day"]), month, 0
    for pattern in _IN_EITHER_ORDER:
        fields = pattern.fullmatch(text)
        if fields:
            return int(fields[3]), len(fields[3]), int(fields[1]), int(fields[2]), 1
    return math.nan, 0, math.nan, math.nan, 0


def _read_time(text: str = "0:00") -> tuple[float, ...]:
    """The last two fields of `DateFields`."""
    clock = read_clock(fold(text))
    if clock is None or clock.seconds > SECONDS_PER_DAY:
        return math.nan, math.nan
    return clock.seconds, math.nan if clock.utc_offset is None else clock.utc_offset


def _read_iso(texts: list[str]) -> Array | None:
    """Times as programs write them, far faster than `read_date_fields`. None if some need that."""
    try:
        return np.asarray(pa.array(texts, pa.string()).cast(pa.timestamp("us")))
    except (pa.ArrowInvalid, UnicodeError):
        return None


def _days_since_1970(moments: Array) -> Array:
    return np.asarray((moments.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def _first_day(months: Array) -> Array:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def _first_year_of_short(short_years: Array) -> int:
    """Years that run through the usual turn of the century, as births from 35 to 05 do, turn at their widest gap."""
    years = np.unique(short_years)
    distance = years - USUAL_FIRST_YEAR % 100
    has_just_before = ((distance < 0) & (distance >= -_NEAR_YEARS)).any()
    has_just_after = ((distance >= 0) & (distance < _NEAR_YEARS)).any()
    if not (has_just_before and has_just_after):
        return USUAL_FIRST_YEAR
    gaps_before = np.diff(years, prepend=years[-1] - 100)
    return 1900 + int(years[gaps_before.argmax()])


def _first_year_around(days: Array) -> int:
    """The hundred years nearest to the usual ones that hold these days, with room on both sides."""
    days = days[~np.isnan(days)]
    if not len(days):
        return USUAL_FIRST_YEAR
    ends = np.floor([days.min(), days.max()]).astype(np.int64).astype("datetime64[D]")
    earliest, latest = (1970 + ends.astype("datetime64[Y]").astype(np.int64)).tolist()
    spare = min(_SPARE_YEARS, (99 - (latest - earliest)) // 2)
    if spare < 0:
        return USUAL_FIRST_YEAR
    return int(np.clip(USUAL_FIRST_YEAR, latest + spare - 99, earliest - spare))
