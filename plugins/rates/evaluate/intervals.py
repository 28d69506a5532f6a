"""Confidence intervals for rates in closed form, from the binomial distribution (Clopper and Pearson, 1934).

A rate such as recall is the share of successes among the rows that meet some condition, so given their number its
count is binomial. Any other ratio is rescaled to lie between 0 and 1, and its rows count as fractions of a trial.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from karush.core.arrays import Array
from karush.plugins.rates.compile.arithmetic import Intervals, safe_divide
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.language.expressions import RateTerm

_NO_SUCCESS = 1e-9
"""A count below this is the rounding error of 0."""


def clopper_pearson(successes: Array, trials: Array, tail: float) -> tuple[Array, Array]:
    """Bounds on a binomial proportion, each of which is wrong with a probability of at most `tail`."""
    failures = np.maximum(trials - successes, 0)
    return _lower_bound(successes, failures, tail), 1 - _lower_bound(failures, successes, tail)


def rate_intervals(evidence: Evidence, rates: Sequence[RateTerm], tail: float, *, worst_case: bool) -> Intervals:
    """Bounds on each rate. By Bonferroni's inequality, all lower ones hold but for `tail`, and so do all upper ones.

    Args:
        evidence: The counts.
        rates: Some of the compiled rates.
        tail: The probability of error on each side.
        worst_case: With unequal weights, count a unit as its share of the heaviest one, which is safe. Otherwise use
            Kish's effective number of rows, which is an approximation.
    """
    if not rates:
        return {}
    indices = [evidence.compiled.terms[rate] for rate in rates]
    numerators, denominators = (each[indices] for each in evidence.counts)
    outcomes = [extreme_outcomes(evidence, rate) for rate in rates]
    values = [safe_divide(*pairs.T) for pairs in outcomes]
    least = np.array([each.min() for each in values])
    spans = np.array([each.max() for each in values]) - least
    if worst_case:
        trials = safe_divide(denominators, np.array([pairs[:, 1].max() for pairs in outcomes]))
    else:
        trials = evidence.effective_rows[indices]
    shares = np.clip(safe_divide(safe_divide(numerators, denominators) - least, spans), 0, 1)
    lows, highs = (least + spans * each for each in clopper_pearson(shares * trials, trials, tail / len(rates)))
    return dict(zip(rates, zip(lows, highs, strict=True), strict=True))


def proportion_interval(evidence: Evidence, rate: RateTerm, tail: float) -> tuple[Array, Array]:
    """Bounds on a weighted share of successes, each of which is wrong with a probability of about `tail` at most.

    The weighted successes and failures are gamma variables with their own means and variances, and the side that the
    bound moves towards gets one more unit of the heaviest kind (Fay and Feuer, 1997). With equal weights, these are
    Clopper and Pearson's bounds.
    """
    compiled = evidence.compiled
    index = compiled.terms[rate]
    sums = np.column_stack([evidence.table, evidence.squares])
    successes = (compiled.numerators @ sums)[index]
    failures = np.maximum((compiled.denominators @ sums)[index] - successes, 0)
    heaviest = float(extreme_outcomes(evidence, rate).max())
    low = _weighted_lower_bound(successes, failures, heaviest, tail)
    high = 1 - _weighted_lower_bound(failures, successes, heaviest, tail)
    return np.asarray(low), np.asarray(high)


def extreme_outcomes(evidence: Evidence, rate: RateTerm) -> Array:
    """What one more unit of the heaviest kind could add to the numerator and the denominator, (outcomes, 2)."""
    cells = evidence.compiled.cells
    ratio = cells.ratio(rate)
    _, denominator_measure = cells.measures_of(rate)
    outcomes: Array = ratio.outcomes * evidence.heaviest[denominator_measure]
    if ratio.amount is None:
        return outcomes
    return np.vstack([outcomes * [evidence.largest_amounts[ratio.amount], 1], outcomes * [0, 1]])


def _lower_bound(successes: Array, failures: Array, tail: float) -> Array:
    quantile = betaincinv(np.maximum(successes, _NO_SUCCESS), failures + 1, tail)
    return np.where(successes > _NO_SUCCESS, quantile, 0)


def _weighted_lower_bound(successes: Array, failures: Array, heaviest: float, tail: float) -> float:
    """`successes` and `failures` are each a sum of weights and the sum of their squares."""
    success_mean, success_variance = successes
    if success_mean <= _NO_SUCCESS * heaviest or success_variance <= 0:
        return 0.0
    failure_mean = failures[0] + heaviest
    failure_variance = failures[1] + heaviest**2
    success_scale = success_variance / success_mean
    failure_scale = failure_variance / failure_mean
    # Divided by their scales, two gamma variables share their sum by a beta distribution.
    share = betaincinv(success_mean / success_scale, failure_mean / failure_scale, tail)
    return float(success_scale * share / (success_scale * share + failure_scale * (1 - share)))
