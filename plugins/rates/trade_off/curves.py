"""The trade-off between the objective and each constraint, as a few figures that tell of no single row."""

from collections.abc import Iterable
from typing import Self

import attrs

from karush.core.storage import Record


def _as_floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))


@attrs.frozen(kw_only=True)
class TradeOff:
    """What one constraint costs while all the others hold.

    Its value is its left side less any rates on its right, for the group that is worst off. If its parts have different
    limits, the value is its violation, and the limit is 0.

    Attributes:
        name: The constraint as it was stated.
        sense: "<=" or ">=".
        limit: The number on its right side.
        cost: How much better the objective is without it. It is NaN if no classifier was found that meets all.
        value: The fitted classifier's own value.
        values: With `objectives`, the Pareto front: the best that was found at each value, from strict to loose. Both
            are empty, and `value` is NaN, if a group is too small to hide a row.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> scores = np.array([0.1, 0.3, 0.4, 0.5, 0.6, 0.9])
        >>> problem = rates.RateProblem("error()", ["recall() >= 1"])
        >>> classifier = rates.fit(None, problem, scores, [0, 1, 0, 0, 1, 1], solver="thresholds", selector="best")
        >>> (recall,) = classifier.with_trade_offs().trade_offs.constraints
        >>> round(6 * recall.cost, 2)  # One more mistake in six rows.
        1.0
    """

    name: str
    sense: str
    limit: float
    cost: float
    value: float
    values: tuple[float, ...] = attrs.field(converter=_as_floats)
    objectives: tuple[float, ...] = attrs.field(converter=_as_floats)


@attrs.frozen(kw_only=True)
class TradeOffs:
    """The trade-offs of one fit. All are counted on the same rows, with no margins for new data.

    Attributes:
        constraints: One for each constraint, or for the tightest few if there are many.
        objective: The fitted classifier's own, with any margins.
        rows: The number of rows.
        is_held_out: Whether the model that scored each row never saw it. If not, the objectives are too good.

    Example:
        >>> from karush import rates
        >>> problem = rates.RateProblem("error()", ["recall() >= 0.5"])
        >>> classifier = rates.fit(None, problem, [0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], solver="thresholds")
        >>> [(each.name, each.cost) for each in classifier.with_trade_offs().trade_offs.constraints]
        [('recall() >= 0.5', 0.0)]
    """

    constraints: tuple[TradeOff, ...]
    objective: float
    rows: float
    is_held_out: bool

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The reverse of `attrs.asdict`."""
        return cls(**{**record, "constraints": tuple(TradeOff(**each) for each in record["constraints"])})
