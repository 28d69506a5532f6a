"""Confidence bounds on an expression of several rates, by melding their exact intervals.

The Clopper-Pearson bounds on a proportion are quantiles of two beta distributions: those that the counts give with
one more failure, and with one more success. Melding (Fay, Proschan and Brittain, 2015) pushes these distributions
through the expression, and takes a quantile of the result. So errors add in squares, where adding up each rate's
interval would add them in full.

Here each kind of row gets a gamma variable with the mean and variance of its count, which is a Bayesian bootstrap.
Rates that share rows share variables, and so have the right correlation. Each rate also gets one imaginary row, the
heaviest and least favourable that it could have. For one proportion this is Clopper and Pearson's bound, and for
weighted counts it is the gamma interval of Fay and Feuer (1997). Its coverage is known from enumeration and
simulation, not from a proof: see `benchmarks/quality/certificates.py`.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.compile.arithmetic import Intervals, interval, possible_range, safe_divide
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.intervals import extreme_outcomes, proportion_interval, rate_intervals
from karush.plugins.rates.language.expressions import Expression, Extreme, Quotient, RateTerm, Sum, rates_of

_DRAWS_IN_TAIL = 800
"""Enough that the allowance for the error of simulation costs only a tenth of the tail."""
_MAX_DRAWS = 2**17
_SIMULATION_ERRORS = 3
"""The quantile is taken this many standard errors of the simulation too far out, so that the draws cannot flatter."""
_MAX_CASES = 2500
_MAX_RATES = 100
"""A gap between 50 groups. Beyond these, the closed form is used, which is wider but costs nothing."""
_MAX_VALUES_DRAWN = 2**25


def bound_expression(evidence: Evidence, tree: Expression, lower_tail: float, upper_tail: float) -> tuple[float, float]:
    """A lower and an upper confidence bound on `tree`, which are wrong with at most these probabilities.

    A maximum is at most 0 only if each of its cases is. So the upper bound takes every case at the full tail, as an
    intersection-union test does (Berger, 1982), while the lower bound shares its tail among them. A `lower_tail` of 0
    saves the work for that bound.
    """
    rates = rates_of(tree)
    low = float(interval(tree, rate_intervals(evidence, rates, lower_tail, worst_case=True))[0])
    high = float(interval(tree, rate_intervals(evidence, rates, upper_tail, worst_case=True))[1])
    cases = _cases(tree, is_maximum=True)
    if cases is None:
        return low, high
    if all(_has_one_proportion(evidence, case) for case in cases):
        case_lows = [_bound_proportion(evidence, case, lower_tail / len(cases))[0] for case in cases]
        return max(case_lows), max(_bound_proportion(evidence, case, upper_tail)[1] for case in cases)

    draws = min(math.ceil(_DRAWS_IN_TAIL / upper_tail), _MAX_DRAWS)
    upper_rank = _rank(draws, upper_tail)
    lower_rank = _rank(draws, lower_tail / len(cases))
    drawn = _draw_rates(evidence, rates, draws) if upper_rank >= 0 and len(rates) <= _MAX_RATES else None
    if drawn is None:
        return low, high
    lows = []
    highs = []
    for case in cases:
        low_draws, high_draws = (np.broadcast_to(each, draws) for each in interval(case, drawn))
        highs.append(-np.partition(-high_draws, upper_rank)[upper_rank])
        if lower_rank >= 0:
            lows.append(np.partition(low_draws, lower_rank)[lower_rank])
    return float(max(lows, default=low)), float(max(highs))


def _rank(draws: int, tail: float) -> int:
    """The position, from the nearer end, of the draw that is the bound. It is negative if the draws are too few."""
    expected = draws * tail
    return math.floor(expected - _SIMULATION_ERRORS * math.sqrt(expected)) - 1


def _has_one_proportion(evidence: Evidence, case: Expression) -> bool:
    """Whether it depends on one proportion alone, and so has bounds in closed form."""
    rates = rates_of(case)
    return len(rates) <= 1 and all(evidence.compiled.cells.ratio(rate).is_proportion for rate in rates)


def _bound_proportion(evidence: Evidence, case: Expression, tail: float) -> tuple[float, float]:
    low, high = interval(case, {rate: proportion_interval(evidence, rate, tail) for rate in rates_of(case)})
    return float(low), float(high)


def _cases(tree: Expression, is_maximum: bool) -> list[Expression] | None:
    """Expressions with no extreme inside, of which `tree` is the maximum or the minimum. None if there are too many."""
    match tree:
        case Sum(terms, constant):
            choices = _combinations([_cases(term, is_maximum == (factor >= 0)) for factor, term in terms])
            factors = [factor for factor, _ in terms]
            if choices is None:
                return None
            return [Sum(tuple(zip(factors, choice, strict=True)), constant) for choice in choices]
        case Quotient(dividend, divisor):
            divisors = _cases(divisor, not is_maximum)
            # A larger divisor lowers the quotient only if the dividend is positive.
            if divisors is None or (len(divisors) > 1 and not _is_never_negative(dividend)):
                return None
            choices = _combinations([_cases(dividend, is_maximum), divisors])
            return None if choices is None else [Quotient(*choice) for choice in choices]
        case Extreme(kind, terms):
            if len(terms) > 1 and (kind == "maximum") != is_maximum:
                return None
            cases: list[Expression] = []
            for term in terms:
                inner = _cases(term, is_maximum)
                if inner is None:
                    return None
                cases += inner
            return cases if len(cases) <= _MAX_CASES else None
    return [tree]


def _is_never_negative(tree: Expression) -> bool:
    # A rate's declared bounds are those of the sum of its ratios, and say nothing of one of them.
    return all(rate.part is None for rate in rates_of(tree)) and possible_range(tree)[0] >= 0


def _combinations(options: Sequence[list[Expression] | None]) -> list[tuple[Expression, ...]] | None:
    known = [each for each in options if each is not None]
    if len(known) < len(options) or math.prod(map(len, known)) > _MAX_CASES:
        return None
    return list(product(*known))


def _draw_rates(evidence: Evidence, rates: Sequence[RateTerm], draws: int) -> Intervals | None:
    """Draws from each rate's lower and upper confidence distributions. None if they would not fit in memory."""
    compiled = evidence.compiled
    measures = len(evidence.heaviest)
    indices = [compiled.terms[rate] for rate in rates]
    maps = np.vstack([compiled.numerators[indices].toarray(), compiled.denominators[indices].toarray()])
    table = evidence.table.reshape(measures, -1)
    by_entry = maps.reshape(len(maps) * measures, -1).T
    entries = np.flatnonzero(by_entry.any(1) & table.any(0))

    # Entries that every rate treats alike are one kind of row, and need only one variable.
    kinds, kind_of_entry = np.unique(by_entry[entries], axis=0, return_inverse=True)
    if len(kinds) * measures * draws > _MAX_VALUES_DRAWN:
        return None
    coefficients = kinds.reshape(len(kinds), len(maps), measures)
    means = np.zeros((len(kinds), measures))
    covariances = np.zeros((len(kinds), measures, measures))
    np.add.at(means, kind_of_entry.ravel(), table[:, entries].T)
    np.add.at(covariances, kind_of_entry.ravel(), evidence.products[..., entries].T)

    # A fixed seed gives the same rows the same certificate.
    random = np.random.default_rng(0)
    sums = np.zeros((len(maps), draws))
    for own, mean, covariance in zip(coefficients, means, covariances, strict=True):
        used = np.flatnonzero(own.any(0) & (mean > 0))
        sums += own[:, used] @ _draw_gammas(mean[used], covariance[np.ix_(used, used)], draws, random)

    drawn: dict[Expression, tuple[Array, Array]] = {}
    for rate, numerator, denominator in zip(rates, *np.split(sums, 2), strict=True):
        imaginary_row = extreme_outcomes(evidence, rate)[..., None] * random.standard_exponential(draws)
        values = safe_divide(numerator + imaginary_row[:, 0], denominator + imaginary_row[:, 1])
        drawn[rate] = values.min(0), values.max(0)
    return drawn


def _draw_gammas(means: Array, covariance: Array, draws: int, random: np.random.Generator) -> Array:
    """Gamma variables with these means and variances, (variables, draws), joined by a Gaussian copula."""
    variances = np.diagonal(covariance)
    scales = (variances / means)[:, None]
    gammas = scales * random.standard_gamma(means[:, None] / scales, (len(means), draws))
    if len(means) < 2:
        return np.asarray(gammas)
    correlation = covariance / np.sqrt(np.outer(variances, variances))
    normals = random.multivariate_normal(np.zeros(len(means)), correlation, draws, check_valid="ignore").T
    ranks = normals.argsort(1).argsort(1)
    return np.take_along_axis(np.sort(gammas, 1), ranks, 1)
