"""What the text in one cell says, as people and spreadsheets spell it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from datetime import UTC, date, datetime
from numbers import Real
from typing import Any

from dateutil import parser

NO_VALUE = frozenset(["", "?", "-", "na", "n/a", "nan", "none", "null", "#n/a"])
"""A missing number or date. A category is missing only if it is empty, since "NA" may be Namibia."""

_NUMBER = re.compile(r"(?P<sign>[-+]?)[$€£¥]? ?(?P<digits>[\d.,' ]*\d\.?)(?P<power>e[-+]?\d+)? ?(?P<unit>[$€£¥%]?)")
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d)")
_YEAR_LAST = re.compile(r"\d\d?([-/.]\d\d?[-/.]\d{4}|/\d\d?/\d\d)(?!\d)")
_NAMED_MONTH = re.compile(rf"(\d\d?[- ]{_MONTH}[- ,]+(\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})(?!\d)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST = 64


def fold(text: str) -> str:
    """Text without the differences that a reader ignores: letter case, spacing, Unicode form, a last full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split()).removesuffix(".")


def spelling(value: Any) -> str:
    """Any cell as text, so that 12, 12.0 and "12.0" are one category. A missing one is empty."""
    if value is None or (isinstance(value, Real | date) and value != value):
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def plain_value(text: str) -> Any:
    """The boolean or plain number that a `spelling` stands for, None if it is empty, or else the text itself."""
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?", text):
        return float(text) if "." in text else int(text)
    return {"": None, "true": True, "false": False}.get(text.lower(), text)


def aliases(key: str) -> list[str]:
    """Other spellings of a folded category: a flag as a number, or a code that lost its leading zeros."""
    flags = {"true": "1", "false": "0", "1": "true", "0": "false"}
    return [flags[key]] if key in flags else [key.lstrip("0")] if key.isdigit() and key.strip("0") else []


def is_code(text: str) -> bool:
    """Whether these digits would lose something as a number: leading zeros, or precision."""
    return text.isdigit() and (len(text) > 15 or (len(text) > 1 and text[0] == "0"))


def mostly_readable(texts: Counter[str], read: Callable[[str], dict[str, float]]) -> bool:
    """Whether the cells that `read` cannot read look like slips. Otherwise the column holds codes."""
    odd = Counter({text: count for text, count in texts.items() if not read(text)})
    is_scale = len(texts) <= 12 and min(odd.values(), default=0) >= 5  # 0, 1, 2, 3+
    is_register = len(odd) > 20 and all(text.isdigit() or text in odd for text in texts)  # 113803, A/5 21171
    return odd.total() < 0.4 * texts.total() and not is_scale and not is_register


def read_number(text: str) -> dict[str, float]:
    """The value of folded text under each decimal mark that it fits. A time of day is in hours."""
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", text):
        return dict.fromkeys(_DIGITS, int(clock[1]) + int(clock[2]) / 60 + float(clock[3] or 0) / 3600)
    text = text.replace("\N{MINUS SIGN}", "-")
    if accountants := re.fullmatch(r"\((.+)\)|(.+)-", text):
        text = f"-{accountants[1] or accountants[2]}"
    if len(text) > _LONGEST or not (parts := _NUMBER.fullmatch(text)):
        return {}
    readings = {}
    for mark, pattern in _DIGITS.items():
        if pattern.fullmatch(parts["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", parts["digits"]).replace(",", ".")
            readings[mark] = float(f"{parts['sign']}{digits}{parts['power'] or ''}") / (
                100 if parts["unit"] == "%" else 1
            )
    return readings


def read_date(text: str) -> dict[str, float]:
    """The days since 1970 of folded text, under each of "day" first and "month" first that it fits."""
    if len(text) > _LONGEST:
        return {}
    try:
        if _YEAR_LAST.match(text):
            first, second = map(int, re.findall(r"\d+", text)[:2])
            orders = [order for order, month in (("day", second), ("month", first)) if 1 <= month <= 12]
            return {order: days(parser.parse(text, dayfirst=order == "day")) for order in orders}
        if _YEAR_FIRST.match(text) or _NAMED_MONTH.match(text):
            return dict.fromkeys(("day", "month"), days(parser.parse(text.upper())))
    except (ValueError, OverflowError):
        pass
    return {}


def days(moment: date) -> float:
    """Days since 1970. A time with no zone counts as UTC."""
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86400
