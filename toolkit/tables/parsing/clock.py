"""Times of day and time zones. Nothing here depends on the machine's own zone."""

import re
from typing import NamedTuple

CLOCK = re.compile(
    r"(?P<hours>\d{1,6}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>[a-z+-][a-z\d:+ -]{0,12})?"
)
_OFFSET = re.compile(r"(?:utc|gmt)? ?(?P<sign>[-+])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?(?: [a-z]{3,4})?")
_ZONE_HOURS = {
    "z": 0,
    "ut": 0,
    "utc": 0,
    "gmt": 0,
    "est": -5,
    "edt": -4,
    "cst": -6,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
    "wet": 0,
    "west": 1,
    "bst": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "jst": 9,
    "kst": 9,
    "aest": 10,
    "aedt": 11,
}
"""The names of RFC 2822, and some common others. One such as IST, which means several zones alike, is refused."""


class ClockTime(NamedTuple):
    seconds: float
    """Since midnight, on the clock that the cell was read from."""
    utc_offset: int | None
    """How many seconds that clock is ahead of UTC, if the cell says."""
    is_short: bool
    """Whether it is two bare fields, which may also be minutes and seconds."""


def read_clock(text: str) -> ClockTime | None:
    """Folded text such as 6:30, 6:30:15 pm or 10:00 gmt+02:00. The hours of a duration may pass 24."""
    fields = CLOCK.fullmatch(text)
    if not fields:
        return None
    hours = int(fields["hours"])
    if fields["half"]:
        if hours > 12:
            return None
        hours = hours % 12 + (12 if fields["half"] == "p" else 0)
    utc_offset = _read_zone(fields["zone"]) if fields["zone"] else None
    if fields["zone"] and utc_offset is None:
        return None
    seconds = float(fields["seconds"].replace(",", ".")) if fields["seconds"] else 0.0
    is_short = not (fields["seconds"] or fields["half"] or fields["zone"])
    return ClockTime(3600 * hours + 60 * int(fields["minutes"]) + seconds, utc_offset, is_short)


def _read_zone(text: str) -> int | None:
    if text in _ZONE_HOURS:
        return 3600 * _ZONE_HOURS[text]
    offset = _OFFSET.fullmatch(text)
    if not offset:
        return None
    seconds = 3600 * int(offset["hours"]) + 60 * int(offset["minutes"] or 0)
    return -seconds if offset["sign"] == "-" else seconds
