"""Exact binomial confidence intervals for rates."""

from collections.abc import Sequence

import attrs
import numpy as np
from scipy.special import betaincinv

from karush.core.arrays import Array
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.language.expressions import Expression, Rate
from karush.toolkit.data.lazy import total


class Evidence:
    """The counts behind a program's rates, as trials and successes.

    Every rate is the share of successes among the rows that meet some condition, so given their number the count is
    binomial. An F-score is not, but it rises with its precision and its recall, which are.
    """

    def __init__(self, program: Program, table: Array) -> None:
        self._parts = {rate: _proportions(rate) for rate in program.rates}
        proportions = list(dict.fromkeys(part for parts in self._parts.values() for part in parts))
        self._places = {rate: place for place, rate in enumerate(proportions)}
        is_same = proportions == program.rates
        maps = (program.numerators, program.denominators) if is_same else program.tally.matrices(proportions)
        moments = total(lambda weights: weight_moments(weights).sum(1), program.rows.weights)
        scale = effective_rows(moments) / moments[0]
        self._successes, self._trials = (scale * (each @ table) for each in maps)

    def places(self, rates: Sequence[Expression]) -> list[int]:
        return list(
            dict.fromkeys(self._places[part] for rate in rates if isinstance(rate, Rate) for part in self._parts[rate])
        )

    def rows(self, rates: Sequence[Expression]) -> float:
        """The fewest rows behind any of `rates`."""
        return float(min(self._trials[self.places(rates)], default=0))

    def ranges(
        self, rates: Sequence[Expression], confidence: float, growth: Array | float = 1.0
    ) -> dict[Expression, tuple[Array, Array]]:
        """Intervals that all hold at once (Clopper-Pearson with Bonferroni), from `growth` times the rows."""
        places = self.places(rates)
        tail = (1 - confidence) / (2 * max(len(places), 1))
        successes, trials = (np.multiply.outer(each[places], growth) for each in (self._successes, self._trials))
        found = dict(zip(places, zip(*clopper_pearson(successes, trials, tail), strict=True), strict=True))
        return {
            rate: _combine(rate, [found[self._places[part]] for part in self._parts[rate]])
            for rate in rates
            if isinstance(rate, Rate)
        }


def weight_moments(weights: Array) -> Array:
    """Each weight, its square, and whether it has a fraction. Their sums over some rows give `effective_rows`."""
    return np.array([weights, weights**2, weights != np.rint(weights)])


def effective_rows(moments: Array) -> float:
    """Whole weights count as that many rows, and others for Kish's effective number."""
    weight, squares, fractions = moments
    return float(weight**2 / squares if fractions else weight)


def clopper_pearson(successes: Array, trials: Array, tail: float) -> tuple[Array, Array]:
    """Bounds on a binomial proportion, each of which is wrong with a chance of at most `tail`."""
    failures = np.maximum(trials - successes, 0)
    return _lower(successes, failures, tail), 1 - _lower(failures, successes, tail)


def _lower(successes: Array, failures: Array, tail: float) -> Array:
    return np.where(successes > 1e-9, betaincinv(np.maximum(successes, 1e-9), failures + 1, tail), 0)


def _proportions(rate: Rate) -> list[Rate]:
    kinds = ("precision", "recall") if rate.kind == "f_score" else ()
    return [attrs.evolve(rate, kind=kind, beta=1.0) for kind in kinds] or [rate]


def _combine(rate: Rate, parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    if rate.kind != "f_score":
        return parts[0]
    low, high = (
        (1 + rate.beta**2) * precision * recall / np.maximum(rate.beta**2 * precision + recall, 1e-300)
        for precision, recall in zip(*parts, strict=True)
    )
    return low, high
