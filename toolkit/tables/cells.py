"""When two cells are the same value: the spelling of a cell, and the differences that a reader ignores.

A CSV file gives "12", a workbook 12.0 and a frame 12, and all must be one category. So a cell becomes its `spelling`,
which is text, and spellings are matched by their `fold`, which drops letter case and spacing. A gap is a missing cell.
"""

import re
import unicodedata

from karush.toolkit.data.host import python_value

MISSING_MARKS = frozenset(["", "?", "-", ".", "na", "n/a", "nan", "nat", "none", "null", "#n/a", "<na>"])
"""A missing number or date. A category is missing only if it is empty, since "NA" may be Namibia."""

# Tools add a fraction of zeros to a whole number, and midnight to a date.
_PADDED = re.compile(r"(-?\d+)\.0+|(\d{4}-\d\d-\d\d)[T ]00:00:00(?:\.0+)?")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_BOOLEANS = {"true": True, "false": False}
_FLAG_ALIASES = {"true": "1", "false": "0", "1": "true", "0": "false"}


def fold(text: str) -> str:
    """Text without the differences that a reader ignores: letter case, spacing, Unicode form, a last full stop.

    Example:
        >>> fold("  New  YORK.")
        'new york'
    """
    words = unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split()
    return " ".join(words).removesuffix(".")


def spelling(value: object) -> str:
    """Any cell as text, so that a value is the same category in every kind of file. A missing one is empty.

    Example:
        >>> [spelling(cell) for cell in (12, 12.0, " 12.0", None, "3.10")]
        ['12', '12', '12', '', '3.10']
    """
    if not isinstance(value, str) and is_null(value):
        return ""
    text = str(value).strip()
    padded = _PADDED.fullmatch(text)
    return (padded[1] or padded[2]) if padded else text


def is_null(value: object) -> bool:
    """Whether this is None, NaN, NaT or another library's mark for a gap."""
    return python_value(value) is None


def is_missing_number(value: object) -> bool:
    """Whether this cell is a gap in a column of numbers or dates."""
    if isinstance(value, str):
        return value.strip().lower() in MISSING_MARKS
    return is_null(value)


def plain_value(text: str) -> str | int | float | bool | None:
    """The boolean or number that a `spelling` stands for, None if it is empty, or else the text itself.

    A number must spell back the same, or "3.10" would become the group "3.1".
    """
    if not text:
        return None
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text) and str(float(text)) == text:
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def alias_of(key: str) -> str | None:
    """What a spreadsheet may turn a folded category into: a flag as a number, or a code without its leading zeros."""
    if key in _FLAG_ALIASES:
        return _FLAG_ALIASES[key]
    if key.isdigit() and key.startswith("0"):
        return key.lstrip("0") or None
    return None
