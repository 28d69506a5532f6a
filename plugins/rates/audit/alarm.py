"""An alarm that a rule is violated, which stays valid however often someone looks.

It is a mixture of e-processes over the period in which a change may start (Shin, Ramdas and Rinaldo, "E-detectors",
2023), with weights that sum to 1. So by Ville's inequality, the chance that it ever reaches 1 / alpha while the rule
holds is at most alpha. A start after a long good run has lost nothing by that run.

A rule holds if each of its cases does, and a case is c · rates + c₀ ≤ 0. Take rates m with c · m + c₀ = 0. If row i of
a period adds nᵢⱼ and dᵢⱼ to the numerator and the denominator Dⱼ of rate j, let

    xᵢ = Σⱼ cⱼ (nᵢⱼ - mⱼ dᵢⱼ) / Dⱼ.

These sum to the case's observed excess. Given the denominators and the weights, independent rows whose expected excess
is at most 0 have E ∏ (1 + λ xᵢ) ≤ exp(λ Σ E xᵢ) ≤ 1, so that product is the period's e-value: a bet in the sense of
Waudby-Smith and Ramdas (2024). Neither m nor λ looks at the period's numerators, or at any later period.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from karush.core.arrays import Array
from karush.plugins.rates.audit.counted_rule import CountedRule, check_size
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.convex_form import Affine, convex_form, excess_of
from karush.plugins.rates.language.expressions import Extreme, RateTerm

_BETS = np.array([2.4, 0.8, 0.27, 0.09])
"""Each is the best bet on an excess of that many standard errors a period, and gains on any above half of that."""
_MAX_STAKE = 0.75
"""The most that one row can take of the wealth."""
_MEDIAN_START = 30
"""Half of the weight is on a change within this many periods. Later ones cost only a logarithm more evidence."""
_FORECAST_MEMORY = 0.7
"""Each period counts this much of the next in a forecast, which so catches up with a change in a few periods."""
_MIN_RELATIVE_VARIANCE = 1e-3
"""A rate at the end of its range has no variance, which would call for an infinite bet."""


class Crossing(NamedTuple):
    """The positions of the period in which the alarm went off, and of that in which the change most likely began."""

    period: int
    since: int


def period_weights(periods: int) -> Array:
    """A weight for each of the first periods. Those of all periods, for ever, sum to 1."""
    shifted = np.arange(periods) + _MEDIAN_START
    return np.asarray(_MEDIAN_START / (shifted * (shifted + 1.0)))


def find_crossings(rule: CountedRule, alpha: float) -> dict[str, Crossing]:
    """The lines of `rule` whose alarm has gone off. The chance that any does so falsely, ever, is at most `alpha`."""
    periods = len(rule.tables)
    cases = {}
    for name, comparison in rule.compiled.comparisons.items():
        (functions,) = convex_form(Extreme("maximum", (excess_of(comparison),)))
        cases[name] = [each for each in functions if any(factor for term, factor in each.items() if term is not None)]
    check_size(periods * len(_BETS) * sum(map(len, cases.values())), rule.name)

    bettor = _Bettor(rule)
    has_rows = {name: np.array([bettor.has_rows(case) for case in own]) for name, own in cases.items() if own}
    # A period's weight goes to the cases that have rows in it, so a group that comes later changes nothing earlier.
    open_cases = sum(each.sum(0) for each in has_rows.values())
    log_share = np.log(period_weights(periods) / (np.maximum(open_cases, 1) * len(_BETS)))

    crossings = {}
    for name, is_open in has_rows.items():
        log_e_values = np.array([bettor.log_e_values(case) for case in cases[name]])
        log_capital = np.where(is_open, log_share, -np.inf)[:, None]
        crossing = _first_crossing(log_e_values, log_capital, -math.log(alpha))
        if crossing is not None:
            crossings[name] = crossing
    return crossings


def _first_crossing(log_e_values: Array, log_capital: Array, threshold: float) -> Crossing | None:
    """The wealth is W(t) = (W(t - 1) + capital(t)) e(t), for each case and bet. Both arrays end with the periods."""
    growth = np.cumsum(log_e_values, -1)
    discounted_capital = log_capital - (growth - log_e_values)
    wealth = growth + np.logaddexp.accumulate(discounted_capital, -1)
    has_crossed = logsumexp(wealth, (0, 1)) >= threshold
    if not has_crossed.any():
        return None
    period = int(has_crossed.argmax())
    wealth_by_start = logsumexp(discounted_capital[..., : period + 1] + growth[..., period, None], (0, 1))
    return Crossing(period, int(wealth_by_start.argmax()))


class _RateSeries(NamedTuple):
    """What a bet may know of one rate in each period. Each array ends with the periods."""

    denominator: Array
    inverse_rows: Array
    """1 over Kish's effective number of rows."""
    forecast: Array
    """The rate over the earlier periods."""
    least: Array
    most: Array
    """With `least`, the range of the rate. For a cost, it is that of a typical amount."""
    extremes: Array
    """The most that one row can add to the numerator and the denominator, (2, outcomes, periods)."""


class _Bettor:
    """Works out the e-values of a rule's cases."""

    def __init__(self, rule: CountedRule) -> None:
        compiled = rule.compiled
        self._rule = rule
        self._numerators, self._denominators = compiled.counts(rule.tables)
        squares = np.einsum("pmme->pme", rule.products).reshape(len(rule.tables), -1)
        self._squared_denominators = (compiled.denominators.power(2) @ squares.T).T
        self._series = {rate: self._describe(rate, index) for index, rate in enumerate(compiled.rates)}

    def has_rows(self, case: Affine) -> Array:
        """In which periods all of the case's rates are defined."""
        return np.asarray(np.all([self._series[rate].denominator > 0 for rate in _factors(case)], 0))

    def log_e_values(self, case: Affine) -> Array:
        """For each bet and period, a lower bound on log ∏ (1 + λ xᵢ), of shape (bets, periods)."""
        rates = _factors(case)
        series = [self._series[rate] for rate in rates]
        factors = np.array(list(rates.values()))[:, None]
        inverse_rows = np.array([each.inverse_rows for each in series])
        forecasts = np.array([each.forecast for each in series])
        least = np.array([each.least for each in series])
        most = np.array([each.most for each in series])

        # The rates m: the nearest to the forecast, in standard errors, at which the case holds with equality.
        direction = factors * inverse_rows * (most - least) ** 2
        forecast_excess = (factors * forecasts).sum(0) + case.get(None, 0.0)
        centres = forecasts - direction * safe_divide(forecast_excess, (factors * direction).sum(0))
        scales = safe_divide(factors, np.array([each.denominator for each in series]))

        row_variances = np.maximum((most - centres) * (centres - least), _MIN_RELATIVE_VARIANCE * (most - least) ** 2)
        standard_error = np.sqrt((factors**2 * inverse_rows * row_variances).sum(0))
        worst_loss = np.zeros_like(standard_error)
        for each, scale, centre in zip(series, scales, centres, strict=True):
            numerators, denominators = each.extremes
            worst_loss += np.maximum(scale * (centre * denominators - numerators), 0).max(0)
        bets = safe_divide(np.ones(1), np.maximum(standard_error / _BETS[:, None], worst_loss / _MAX_STAKE))

        rows, total, total_square = self._moments(list(rates), scales, centres)
        is_open = self.has_rows(case) & (standard_error > 0)
        bets = np.where(is_open, bets, 0.0)
        return _least_log_product(rows, bets * total, bets**2 * total_square, bets * worst_loss)

    def _moments(self, rates: list[RateTerm], scales: Array, centres: Array) -> tuple[Array, Array, Array]:
        """For each period: the number of rows that the rates count, the sum of their xᵢ, and that of xᵢ²."""
        rule = self._rule
        indices = [rule.compiled.terms[rate] for rate in rates]
        shape = len(rates), -1, rule.rows.shape[1]
        numerators = rule.compiled.numerators[indices].toarray().reshape(shape)
        denominators = rule.compiled.denominators[indices].toarray().reshape(shape)
        entries = np.flatnonzero(denominators.any((0, 1)))
        coefficients = np.einsum("rp,rme->pme", scales, numerators[..., entries])
        coefficients -= np.einsum("rp,rme->pme", scales * centres, denominators[..., entries])
        sums = rule.tables.reshape(len(rule.tables), *shape[1:])[..., entries]
        total_square = np.einsum("pme,pmne,pne->p", coefficients, rule.products[..., entries], coefficients)
        return rule.rows[:, entries].sum(1), (coefficients * sums).sum((1, 2)), total_square

    def _describe(self, rate: RateTerm, index: int) -> _RateSeries:
        rule = self._rule
        ratio = rule.compiled.cells.ratio(rate)
        numerator_measure, denominator_measure = rule.compiled.cells.measures_of(rate)
        extremes = ratio.outcomes.T[..., None] * rule.heaviest[:, denominator_measure]
        values = (ratio.outcomes[:, 0] / ratio.outcomes[:, 1])[:, None] * np.ones(len(rule.tables))
        if ratio.amount is not None:
            at_largest = np.stack([extremes[0] * rule.largest[ratio.amount], extremes[1]])
            at_zero = np.stack([np.zeros_like(extremes[0]), extremes[1]])
            extremes = np.concatenate([at_largest, at_zero], 1)
            products = rule.products[:, numerator_measure].sum(-1)
            typical_amount = safe_divide(products[:, numerator_measure], products[:, denominator_measure])
            values = values * typical_amount

        denominator = self._denominators[:, index]
        least = values.min(0)
        most = values.max(0)
        # One imaginary row in the middle of the range gives the first period a forecast too.
        one_row = rule.heaviest[:, denominator_measure]
        earlier_numerator = _sum_of_earlier(self._numerators[:, index]) + one_row * (least + most) / 2
        forecast = safe_divide(earlier_numerator, _sum_of_earlier(denominator) + one_row)
        inverse_rows = safe_divide(self._squared_denominators[:, index], denominator**2)
        return _RateSeries(denominator, inverse_rows, forecast, least, most, extremes)


def _factors(case: Affine) -> dict[RateTerm, float]:
    return {term: factor for term, factor in case.items() if isinstance(term, RateTerm) and factor}


def _sum_of_earlier(values: Array) -> Array:
    sums = np.zeros(len(values))
    for period, value in enumerate(values[:-1], 1):
        sums[period] = _FORECAST_MEMORY * sums[period - 1] + value
    return sums


def _least_log_product(rows: Array, total: Array, total_square: Array, worst_loss: Array) -> Array:
    """The least that Σ log(1 + xᵢ) can be, given their number, Σ xᵢ, Σ xᵢ², and that no xᵢ is below -`worst_loss`.

    The logarithm's third derivative is positive, so the least is where they take two values, of which one is the worst.
    For a single proportion they do.
    """
    mean = safe_divide(total, rows)
    variance = np.maximum(safe_divide(total_square, rows) - mean**2, 0)
    distance = np.maximum(mean + worst_loss, 0)
    share_at_worst = safe_divide(variance, variance + distance**2)
    other_value = mean + safe_divide(variance, distance)
    return np.asarray(rows * (share_at_worst * np.log1p(-worst_loss) + (1 - share_at_worst) * np.log1p(other_value)))
