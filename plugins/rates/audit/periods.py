"""Puts periods in the order of time, however they are spelt. Where the order is in doubt, it refuses."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import CodedColumn, Scalar
from karush.toolkit.tables import DateFormat, Notation, Table, fold, kind_of, spelling

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_PARTS_IN_YEAR = {"m": 12, "q": 4, "h": 2, "w": 53}

_YEAR = r"(?:fy ?)?(?P<year>[12]\d{3})"
_PART = r"(?:(?P<unit>[mqhw])?(?P<number>\d\d?)|(?P<month>[a-z]{3,9})\.?)"
_WITH_YEAR = (re.compile(rf"{_YEAR}(?:[-/._, ]+|(?=[a-z])){_PART}"), re.compile(rf"{_PART}[-/._, ]+{_YEAR}"))
_WITH_SHORT_YEAR = re.compile(r"(?:(?P<unit>[qh])(?P<number>\d)|(?P<month>[a-z]{3,9})\.?)[-/' ]+(?P<year>\d\d)")
_WITHOUT_YEAR = re.compile(r"(?P<unit>q)(?P<number>\d)|(?P<month>[a-z]{3,9})")
_NUMBERED = re.compile(r"(?P<prefix>[^\d]*?)(?P<number>-?\d+(?:\.\d+)?)")
_DATE_RANGE = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
_MONTH_THEN_YEAR = re.compile(r"(?:0?[1-9]|1[0-2])(?:19|20)\d\d")

_ADVICE = "Write them as 2024-01-31, 2024-01, 2024-Q1, 2024-W05, Jan 2024, or as numbers."
_MAX_SPAN_PER_PERIOD = 2
"""Jan-24 is taken for a month, and not for a day, only if such months fill half of the time that they span."""


class _PartOfYear(NamedTuple):
    unit: str
    year: int
    number: int

    @property
    def time(self) -> int:
        return self.year * _PARTS_IN_YEAR[self.unit] + self.number - 1


def order_periods(column: CodedColumn, date_order: str | None = None) -> tuple[CodedColumn, tuple[str, ...]]:
    """The column with its values as text in the order of time, and what that order assumes.

    Two spellings of one time are one period. `date_order` says whether "day" or "month" is first in 01/02/2024.
    """
    used, codes = np.unique(column.codes, return_inverse=True)
    names = [spelling(column.values[code]) for code in used]
    if "" in names:
        raise InputError("Some rows have no period. Give them one, or leave them out.")
    times, assumptions = _read_times(names, date_order) if len(names) > 1 else (np.zeros(1), ())
    _, examples, ranks = np.unique(times, return_index=True, return_inverse=True)
    ordered: tuple[Scalar, ...] = tuple(names[example] for example in examples)
    return CodedColumn(ranks[codes], ordered), assumptions


def _read_times(names: list[str], date_order: str | None) -> tuple[Array, tuple[str, ...]]:
    texts = [fold(name) for name in names]
    parts = _read_parts(texts, _WITH_YEAR)
    if parts:
        return np.array([part.time for part in parts]), ()
    parts = _read_parts(texts, [_WITH_SHORT_YEAR])
    if parts:
        return _times_with_short_years(parts, names), ()
    parts = _read_parts(texts, [_WITHOUT_YEAR])
    if parts:
        return _times_in_one_year(parts, names), ("The periods name no year, so they are taken to be of one year.",)

    numbered = [found for found in map(_NUMBERED.fullmatch, texts) if found]
    if len(numbered) == len(texts) and len({found["prefix"] for found in numbered}) == 1:
        return _read_numbers(numbered, names), ()
    return _read_dates([_DATE_RANGE.sub(r"\1", name) for name in names], date_order), ()


def _read_parts(texts: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> list[_PartOfYear]:
    """Each text as a month, a quarter, a half or a week. Nothing unless all are of one of those."""
    parts = []
    for text in texts:
        found = next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)
        if found is None:
            return []
        fields = found.groupdict()
        unit = fields["unit"] or "m"
        number = _month_number(fields["month"]) if fields["month"] else int(fields["number"])
        if not 1 <= number <= _PARTS_IN_YEAR[unit]:
            return []
        parts.append(_PartOfYear(unit, int(fields.get("year", 0)), number))
    return parts if len({part.unit for part in parts}) == 1 else []


def _month_number(word: str) -> int:
    """From 1 to 12, or 0 for a word that starts no month's name."""
    return next((number for number, month in enumerate(_MONTHS, 1) if month.startswith(word)), 0)


def _times_with_short_years(parts: Sequence[_PartOfYear], names: list[str]) -> Array:
    times = np.array([part.time for part in parts])
    if np.ptp(times) >= _MAX_SPAN_PER_PERIOD * len(set(times.tolist())):
        raise InputError(f"The period {names[0]!r} may end with a day or with a year. {_ADVICE}")
    return times


def _times_in_one_year(parts: Sequence[_PartOfYear], names: list[str]) -> Array:
    """November, December and January are more likely a winter than the two ends of one year."""
    times = np.array([part.time for part in parts])
    gap_at_new_year = _PARTS_IN_YEAR[parts[0].unit] - np.ptp(times)
    if np.diff(np.sort(times)).max() > gap_at_new_year:
        first = names[times.argmin()]
        last = names[times.argmax()]
        raise InputError(f"The period {first!r} may come before or after {last!r}, as they name no year. {_ADVICE}")
    return times


def _read_numbers(numbered: Sequence[re.Match[str]], names: list[str]) -> Array:
    texts = [found["number"] for found in numbered]
    if all(map(_MONTH_THEN_YEAR.fullmatch, texts)) and len({text[-4:] for text in texts}) > 1:
        raise InputError(f"The period {names[0]!r} may be a number, or a month and a year. {_ADVICE}")
    numbers = np.array([float(text) for text in texts])
    # In "week-3", the dash is no sign.
    return np.abs(numbers) if numbered[0]["prefix"] else numbers


def _read_dates(names: list[str], date_order: str | None) -> Array:
    """Dates that can be read in two ways will do if both give one order, as the firsts of some months do."""
    readings = []
    for order in [date_order] if date_order else ["day", "month"]:
        table = Table.of({"period": np.array(names, object)})
        table.source.notation = Notation(date_order=date_order)
        if kind_of(table, "period") != "date":
            raise InputError(f"Cannot put periods such as {names[0]!r} and {names[-1]!r} in order. {_ADVICE}")
        try:
            days = DateFormat(order).read(table, "period")
        except InputError as error:
            # The place that it names is one among the distinct periods, which means nothing to the user.
            raise InputError(f"The period {str(error).partition(': ')[2]}") from error
        if np.isnan(days).any():
            raise InputError(f"The period {names[np.isnan(days).argmax()]!r} is no date. {_ADVICE}")
        readings.append(np.unique(days, return_inverse=True)[1])
    is_in_doubt = readings[0] != readings[-1]
    if is_in_doubt.any():
        raise InputError(
            f"The period {names[is_in_doubt.argmax()]!r} can be read in two ways. Write it as 2024-01-31, "
            "or on the command line, pass --date-order day or --date-order month."
        )
    return readings[0]
