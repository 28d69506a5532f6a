"""Columns of numbers as people and spreadsheets spell them: 1,234.5, 1.234,5, $12, (3), 12% and 6:30.

A cell such as 1,234 has two meanings. So each distinct cell is read with a decimal point and with a decimal comma, and
`Readings` chooses one for the whole column. The column's unit (a currency, % or a clock) is saved too, so that a later
file in another unit is refused, and not misread by a factor of 100 or 60. Plain numbers take a fast path.
"""

import math
import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables.cells import fold, is_missing_number
from karush.toolkit.tables.parsing.clock import read_clock
from karush.toolkit.tables.parsing.conventions import Readings
from karush.toolkit.tables.table import Table

MAX_CELL_LENGTH = 64
"""Longer text is no number or date, and is not worth a search."""

_OTHER_NUMERALS = "No"
"""Unicode's category of superscripts and the like. `fold` makes plain digits of them, so 10² would be read as 102."""
_CURRENCIES = frozenset("$€£¥₹")
_SHORT_CLOCK = "h:mm"
_LONG_CLOCK = "h:mm:ss"
_STOPWATCH = "m:ss"
"""The unit of a column in which 59:30 comes just before 1:00:05. Like the other clocks, it is read as hours."""
_MAX_STOPWATCH_HOURS = 8
"""A column whose full times pass this, and whose short ones stay below 24, holds times of day."""

_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[$€£¥₹]?) ?(?P<late_sign>-?)(?P<digits>[\d.,' ]*\d\.?)(?P<power>e[-+]?\d+)?"
    r" ?(?P<after>[$€£¥₹%]?)"
)
_ACCOUNTING_MINUS = re.compile(r"\((.+)\)|(.+)-")
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?")
_WITH_COMMA = re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?")
"""The digits of a number under each decimal mark, with groups of three or, as in India, of two."""
_POINT_DIGITS = str.maketrans("", "", ",' ")
_COMMA_DIGITS = str.maketrans(",", ".", ".' ")
_PLAIN_CHARACTERS = re.compile(r"[-+0-9.eE \n]*")
_PLAIN_GAPS = frozenset([None, "", "?", "NA", "N/A", "NaN", "NULL", "null"])
_ONLY_DECIMAL_POINT = re.compile(r"\.(?!\d{3}(?!\d))\d|(?<!\d)0\.\d|\d{4}\.\d")
"""A point that cannot group thousands: it is not followed by exactly three digits, or it follows 0 or four digits."""
_ADVICE = "Say which is the decimal mark: decimal '.' or ','. In a data frame, convert the column to numbers."

_MAX_UNIT_DRIFT = 10
"""Half way, on a log scale, to the factor of 100 or 60 that a wrong unit brings."""
_MAX_MARK_DRIFT = 30
"""Half way to the factor of 1,000 that a wrong decimal mark brings."""


@attrs.frozen
class NumberFormat:
    """How a column spelt its numbers at the fit. The default knows nothing.

    Example:
        >>> training = Table.of({"price": np.array(["1.250,5", "980"], object)})
        >>> later = Table.of({"price": np.array(["5.300"], object)})
        >>> values, saved = NumberFormat.fit(training, "price")
        >>> saved.read(later, "price").tolist()
        [5300.0]
    """

    decimal: str | None = None
    has_thousands: bool = False
    """Whether the other one of the point and the comma grouped the digits."""
    unit: str | None = None
    """A currency sign, "%", a kind of clock, or "" for bare numbers."""
    magnitude: float = 0.0
    """The mean size of the values other than 0, as a power of 2. It can refuse a reading, and never chooses one."""

    @classmethod
    def fit(cls, table: Table, name: str) -> tuple[Array, "NumberFormat"]:
        """The column's values, and the format that it shows."""
        values, shown = cls()._read(table, name)
        if shown.decimal is None and _has_fractions(values):
            shown = attrs.evolve(shown, decimal=".")
        return values, attrs.evolve(shown, magnitude=magnitude_of(values))

    def read(self, table: Table, name: str) -> Array:
        """The column as float64 of the shape (rows,), with NaN for a gap. A percentage is a fraction."""
        return self._read(table, name)[0]

    def is_far_from(self, values: Array, factor: float = _MAX_MARK_DRIFT) -> bool:
        """Whether `values` are more than `factor` times larger or smaller than those of the fit."""
        found = magnitude_of(values)
        return bool(found and self.magnitude) and not 1 / factor <= found / self.magnitude <= factor

    def _read(self, table: Table, name: str) -> tuple[Array, "NumberFormat"]:
        column = table.column(name)
        if column.dtype.kind in "biuf":
            values = np.asarray(column, float)
            shown = _BARE
        elif column.dtype.kind == "M":
            raise table.error(name, np.ones(1, bool), "is not a number.")
        else:
            values, shown = self._parse_plain(table, name) or self._parse(table, name)
        is_infinite = np.isinf(values)
        if is_infinite.any():
            raise table.error(name, is_infinite, "is not finite.")
        if self.unit is not None and shown.unit != self.unit:
            self._check_new_unit(table, name, values, shown.unit or "")
        return values, shown

    def _parse_plain(self, table: Table, name: str) -> tuple[Array, "NumberFormat"] | None:
        """What `_parse` gives, for a column as programs write it."""
        source = table.source
        declared = source.notation.decimal
        if (declared or source.conventions.get(name) or self.decimal) == ",":
            return None
        values = read_plain_numbers(table[name].tolist())
        if values is None:
            return None
        if _has_fractions(values):
            source.conventions[name] = "."
        return values, NumberFormat(declared, has_thousands=declared is not None, unit="")

    def _parse(self, table: Table, name: str) -> tuple[Array, "NumberFormat"]:
        source = table.source
        declared = source.notation.decimal
        cells, positions = table.distinct(name)
        is_filled = ~np.fromiter(map(is_missing_number, cells), bool, len(cells))
        filled = cells[is_filled].tolist()
        with_point = np.full(len(cells), np.nan)
        with_comma = np.full(len(cells), np.nan)
        units = np.full(len(cells), "", object)
        if filled:
            with_point[is_filled], with_comma[is_filled], units[is_filled] = zip(*map(read_number, filled), strict=True)
        readings = Readings(table, name, positions, {".": with_point, ",": with_comma})
        problem = "is not a number. Correct it, or when fitting, declare the column 'categorical'."
        readings.refuse(is_filled & readings.unreadable(), problem)

        ambiguous = readings.ambiguous()
        decimal = readings.choose(declared, self._expected_decimal(cells[ambiguous], source.separator), _ADVICE)
        values = readings.under(decimal)
        # Semicolons hint at a decimal comma, so a point there must also give numbers like those of the fit.
        is_doubtful = declared is None and decimal == "." and source.separator == ";"
        if is_doubtful and not np.isnan(with_comma[is_filled]).any() and self.is_far_from(values):
            readings.refuse(ambiguous, f"can be read in two ways. {_ADVICE}")

        unit = self._column_unit(readings, values, units)
        if unit == _STOPWATCH:
            values = np.where(units == _SHORT_CLOCK, values / 60, values)
        grouping = "." if decimal == "," else ","
        has_thousands = declared is not None or any(grouping in cell for cell in filled if isinstance(cell, str))
        return values[positions], NumberFormat(decimal, has_thousands, unit)

    def _expected_decimal(self, ambiguous_cells: Array, separator: str) -> str | None:
        """A fit that saw no digits grouped has not said that 4,567 is above four thousand."""
        has_comma = any("," in cell for cell in ambiguous_cells)
        has_point = any("." in cell for cell in ambiguous_cells)
        if self.decimal is None:
            return None if has_comma or separator == ";" else "."
        needs_grouping = has_comma if self.decimal == "." else has_point
        return None if needs_grouping and not self.has_thousands else self.decimal

    def _column_unit(self, readings: Readings, values: Array, units: Array) -> str:
        """The one unit of the cells. Zero is the same in every unit, and an amount may lack its currency sign."""
        is_bare = units == ""
        marks = set(units[~is_bare].tolist())
        if not marks:
            return ""
        unit: str = units[~is_bare][0]
        if marks <= {_SHORT_CLOCK, _LONG_CLOCK}:
            unit = self._clock_unit(readings, values, units)
        else:
            readings.refuse(~is_bare & (units != unit), f"has another unit than the cells in {unit}. Use one unit.")
        if unit not in _CURRENCIES:
            readings.refuse(
                is_bare & (np.abs(values) > 0), f"has no unit, but other cells are in {unit}. Use one unit."
            )
        return unit

    def _clock_unit(self, readings: Readings, hours: Array, units: Array) -> str:
        is_short = units == _SHORT_CLOCK
        is_long = units == _LONG_CLOCK
        if self.unit == _STOPWATCH:
            return _STOPWATCH
        if not is_short.any() or not is_long.any():
            return _SHORT_CLOCK if is_short.any() else _LONG_CLOCK
        if hours[is_short].max() < 24 and hours[is_long].max() >= _MAX_STOPWATCH_HOURS:
            return _LONG_CLOCK
        if not 24 <= hours[is_short].max() < 60 or hours[is_long].max() >= 24:
            readings.refuse(is_short, "may be hours or minutes, as other cells have seconds. Write it as h:mm:ss.")
        return _STOPWATCH

    def _check_new_unit(self, table: Table, name: str, values: Array, unit: str) -> None:
        """A spreadsheet adds or drops a sign by the cell's format alone, so a new unit may be the same measure."""
        both = {unit, self.unit}
        if "" in both and both & _CURRENCIES:
            return
        is_text = table.column(name).dtype.kind == "O"
        lost_its_unit = unit == "" and is_text
        is_nonzero = np.abs(values) > 0
        if is_nonzero.any() and (lost_its_unit or both & _CURRENCIES or self.is_far_from(values, _MAX_UNIT_DRIFT)):
            before = f"numbers in {self.unit}" if self.unit else "bare numbers"
            raise table.error(name, is_nonzero, f"has another unit than at the fit, which had {before}. Write it so.")


_BARE = NumberFormat(unit="")


class NumberCell(NamedTuple):
    """A cell's value under each decimal mark, or NaN where it does not fit."""

    with_point: float = math.nan
    with_comma: float = math.nan
    unit: str = ""

    @property
    def is_number(self) -> bool:
        return not (math.isnan(self.with_point) and math.isnan(self.with_comma))

    def under(self, decimal: str) -> float:
        return self.with_point if decimal == "." else self.with_comma


def read_number(cell: object) -> NumberCell:
    """What one cell may mean. A time of day is in hours."""
    if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
        # By way of text, an integer that no float can hold becomes infinite and does not raise.
        value = float(str(cell)) if isinstance(cell, int) else float(cell)
        return NumberCell(value, value)
    text = str(cell)
    if not text.isascii() and any(unicodedata.category(character) == _OTHER_NUMERALS for character in text):
        return NumberCell()
    text = fold(text).replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if len(text) > MAX_CELL_LENGTH:
        return NumberCell()
    if ":" in text:
        return _read_hours(text)
    negative = _ACCOUNTING_MINUS.fullmatch(text)
    if negative:
        text = f"-{negative[1] or negative[2]}"
    parts = _NUMBER.fullmatch(text)
    if not parts or (parts["sign"] and parts["late_sign"]) or (parts["before"] and parts["after"]):
        return NumberCell()
    unit = parts["before"] or parts["after"]

    def value_under(pattern: re.Pattern[str], to_digits: dict[int, int | None]) -> float:
        if not pattern.fullmatch(parts["digits"]):
            return math.nan
        digits = parts["digits"].translate(to_digits)
        number = float(f"{parts['sign'] or parts['late_sign']}{digits}{parts['power'] or ''}")
        return number / 100 if unit == "%" else number

    return NumberCell(value_under(_WITH_POINT, _POINT_DIGITS), value_under(_WITH_COMMA, _COMMA_DIGITS), unit)


def read_plain_numbers(cells: list[Any]) -> Array | None:
    """The values of cells as programs write them, far faster than `read_number`. None if some need that."""
    try:
        if not _PLAIN_GAPS.isdisjoint(cells):
            cells = ["nan" if cell in _PLAIN_GAPS else cell for cell in cells]
        text = "\n".join(cells).replace("nan", "")
        if _PLAIN_CHARACTERS.fullmatch(text) and ("." not in text or _ONLY_DECIMAL_POINT.search(text)):
            return np.array(cells, float)
    except (TypeError, ValueError):
        pass
    return None


def magnitude_of(values: Array) -> float:
    """The mean size of the values other than 0, rounded to a power of 2. It is 0 if there are none."""
    sizes = np.abs(values)
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return 0.0
    largest = sizes.max()
    exponent = round(math.log2(largest) + math.log2((sizes / largest).mean()))
    return 2.0 ** min(exponent, np.finfo(float).maxexp - 1)


def _has_fractions(values: Array) -> bool:
    return bool((np.floor(values) < values).any())


def _read_hours(text: str) -> NumberCell:
    clock = read_clock(text)
    if clock is None:
        return NumberCell()
    hours = clock.seconds / 3600
    if clock.utc_offset is not None:
        hours = (hours - clock.utc_offset / 3600) % 24
    return NumberCell(hours, hours, _SHORT_CLOCK if clock.is_short else _LONG_CLOCK)
