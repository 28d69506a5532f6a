"""The time between two columns of dates.

Admission and discharge over five years differ by a week. On the scale of the years that difference is lost to a
gradient method, and a tree cannot subtract. So the encoder supplies it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables.cells import fold
from karush.toolkit.tables.encoding.quantity import Quantity
from karush.toolkit.tables.encoding.survey import Survey

_MAX_RELATIVE_SCALE = 0.5
"""A difference is supplied if it varies less than this share of either date. A wider one is easy to learn."""
_EARLIER_COLUMNS_TRIED = 8


@attrs.frozen(eq=False)
class Interval:
    """The days from the date in the column `start` to the one in `end`."""

    start: str
    end: str
    days: Quantity

    def to_record(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "days": self.days.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(record["start"], record["end"], Quantity.from_record(record["days"]))


def find_intervals(dates: Sequence[Quantity], values: Mapping[str, Array], survey: Survey, bins: int) -> list[Interval]:
    """For each column of dates, the interval from the earlier column that it follows most closely, if any does.

    The `start` of an interval is never the `end` of a later one in the list.
    """
    in_order = sorted(dates, key=lambda date: (date.mean, fold(date.name)))
    intervals = []
    for position, end in enumerate(in_order):
        candidates = []
        for start in in_order[:position][-_EARLIER_COLUMNS_TRIED:]:
            days = values[end.name] - values[start.name]
            if survey.evidence.total(~np.isnan(days)) < survey.min_rows:
                continue
            quantity = Quantity.fit(f"{end.name} - {start.name}", "number", days, survey, bins)
            if quantity.scale < _MAX_RELATIVE_SCALE * min(start.scale, end.scale):
                candidates.append(Interval(start.name, end.name, quantity))
        if candidates:
            intervals.append(min(candidates, key=lambda interval: interval.days.scale))
    return intervals
