"""Traces each constraint's trade-off with the objective, by the epsilon-constraint method, without a new fit.

The fit's own strategy searches again with one bound moved and the others as stated. For a model that fits itself that
gives new rules on the same held-out scores, and for a network it is a short run from the fitted weights. The candidates
of all searches go into one pool, and each point of a curve is their best mixture under its bounds. So a search that
falls short cannot make a cost negative, or a curve turn back.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.evaluate.disclosure import public_names
from karush.plugins.rates.language.expressions import Comparison, Sum
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier
from karush.plugins.rates.select.trial import largest_margins
from karush.plugins.rates.strategy import Strategy
from karush.plugins.rates.trade_off.curves import TradeOff, TradeOffs
from karush.toolkit.training import alone

_MAX_CONSTRAINTS = 8
_POINTS_PER_CURVE = 8
_SEARCHES_PER_CURVE = 3
_MAX_ROWS_SEARCHED = 2_000_000
"""Summed over the searches along all curves. A larger fit gets fewer of them, and so straighter curves."""
_LIFTED = -4.0
"""A margin that lifts a constraint, in units of its largest term. No gap between such terms is that wide."""
_STRICTER_SHARE = 1 / 3
_LEAST_STRICTER = 0.02
"""A curve goes on past the stated bound by this share of its length, and by at least this many units."""
_MIXTURE_TOLERANCE = 1e-6
"""A linear program meets its bounds only this closely."""


class _Point(NamedTuple):
    """One classifier's figures. The objective is in the problem's own units, and lower is better."""

    objective: float
    excess: Array
    violations: Array


@attrs.define(eq=False)
class _CandidateCounts:
    """The counts of the fitted classifier, and then of every candidate that a search has found, on the same rows."""

    strategy: Strategy
    fitted: StochasticClassifier
    compiled: CompiledProblem
    _counts: list[tuple[Array, Array]] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._counts = [self._count([self.fitted])]

    @property
    def fitted_point(self) -> _Point:
        numerators, denominators = self._counts[0]
        return self._point(numerators[0], denominators[0])

    def search(self, margins: Array) -> None:
        with alone(), self.strategy.aside(self.fitted) as explorer:
            selection = explorer.find_candidates(margins)
        run = selection.mixable or selection.run
        found = run.candidates
        if not isinstance(found, RateCandidates) or found.compiled is not self.compiled:
            singles = [StochasticClassifier(selection.scorer, [each], np.ones(1)) for each in run.snapshots]
            self._counts.append(self._count(singles))
            return
        self._counts.append((found.numerators, found.denominators))
        if found.shifted is not None:
            self._counts.append((found.shifted.numerators, found.shifted.denominators))

    def best(self, margins: Array) -> _Point | None:
        """The best mixture that meets the constraints with these margins, if any does."""
        numerators, denominators = map(np.concatenate, zip(*self._counts, strict=True))
        candidates = RateCandidates.of(self.compiled, numerators, denominators, margins)
        weights = registry.create("selector", "shrink").select(candidates)
        point = self._point(weights @ numerators, weights @ denominators)
        return point if (point.excess + margins <= _MIXTURE_TOLERANCE).all() else None

    def _count(self, mixtures: Sequence[StochasticClassifier]) -> tuple[Array, Array]:
        expected_tables = np.array([each.tables(self.compiled)[0] for each in mixtures])
        return self.compiled.counts(expected_tables, np.array([each.criteria(self.compiled) for each in mixtures]))

    def _point(self, numerators: Array, denominators: Array) -> _Point:
        values = safe_divide(numerators, denominators)
        objective, violations = self.compiled.violations(values)
        _, excess = self.compiled.excess(values)
        return _Point(float(objective), excess, violations)


def trace_trade_offs(strategy: Strategy, fitted: StochasticClassifier) -> TradeOffs:
    """The trade-offs around the classifier `fitted`, which was chosen among the candidates of `strategy`."""
    splits = strategy.splits
    compiled = splits.unseen or splits.fitting
    pool = _CandidateCounts(strategy, fitted, compiled)
    traced = _tightest_constraints(compiled, pool.fitted_point)
    affordable = _MAX_ROWS_SEARCHED // (len(splits.fitting.rows) * max(len(traced), 1))

    pool.search(np.zeros(len(compiled.names)))
    for lines in traced.values():
        pool.search(np.where(lines, _LIFTED, 0.0))
        for margins in _margins_along_curve(pool, lines, min(affordable, _SEARCHES_PER_CURVE)):
            pool.search(margins)

    sign = 1.0 if splits.problem.maximize is None else -1.0
    constraints = [_trade_off(name, lines, pool, sign) for name, lines in traced.items()]
    if public_names(splits.given) or public_names(compiled):
        constraints = [attrs.evolve(each, value=math.nan, values=(), objectives=()) for each in constraints]
    return TradeOffs(
        constraints=tuple(constraints),
        objective=sign * pool.fitted_point.objective,
        rows=compiled.rows.data.row_count,
        is_held_out=splits.unseen is not None,
    )


def _tightest_constraints(compiled: CompiledProblem, fitted: _Point) -> dict[str, Array]:
    """By name and in the stated order, a mask of each constraint's lines, which are its parts and its groups."""
    longest_first = sorted(compiled.constraint_names, key=len, reverse=True)
    owners = [next(each for each in longest_first if line.startswith(each)) for line in compiled.names]
    lines = {name: np.array([owner == name for owner in owners]) for name in dict.fromkeys(owners)}
    tightest = sorted(lines, key=lambda name: -fitted.excess[lines[name]].max())[:_MAX_CONSTRAINTS]
    return {name: mask for name, mask in lines.items() if name in tightest}


def _margins_along_curve(pool: _CandidateCounts, lines: Array, count: int) -> list[Array]:
    """In even steps, from where the constraint stands when it is lifted to a little past its bound."""
    free = pool.best(np.where(lines, _LIFTED, 0.0))
    if free is None:
        return []
    start = -float(free.excess[lines].max())
    past_bound = max(-_STRICTER_SHARE * start, _LEAST_STRICTER)
    end = min(max(start, 0.0) + past_bound, float(largest_margins(pool.compiled)[lines].min()))
    if end <= start:
        return []
    return [np.where(lines, margin, 0.0) for margin in np.linspace(start, end, count + 1)[1:]]


def _trade_off(name: str, lines: Array, pool: _CandidateCounts, sign: float) -> TradeOff:
    """`sign` is -1 for an objective to maximise."""
    stated = pool.best(np.zeros(len(lines)))
    free = pool.best(np.where(lines, _LIFTED, 0.0))
    cost = math.nan
    if stated is not None and free is not None:
        cost = max(stated.objective - free.objective, 0.0)
    along = map(pool.best, _margins_along_curve(pool, lines, _POINTS_PER_CURVE))
    front = _pareto_front([point for point in (stated, free, *along) if point is not None], lines)

    comparisons = [each for each, is_own in zip(pool.compiled.comparisons.values(), lines, strict=True) if is_own]
    sense, limit = _common_limit(comparisons)

    def value_of(point: _Point) -> float:
        violation = float(point.violations[lines].max())
        return limit + violation if sense == "<=" else limit - violation

    return TradeOff(
        name=name,
        sense=sense,
        limit=limit,
        cost=cost,
        value=value_of(pool.fitted_point),
        values=[value_of(point) for point in front],
        objectives=[sign * point.objective for point in front],
    )


def _pareto_front(points: Sequence[_Point], lines: Array) -> list[_Point]:
    """Those whose objective is better than that of every point with less violation."""
    front: list[_Point] = []
    for point in sorted(points, key=lambda each: (each.violations[lines].max(), each.objective)):
        if not front or point.objective < front[-1].objective:
            front.append(point)
    return front


def _common_limit(comparisons: Sequence[Comparison]) -> tuple[str, float]:
    """The sense and the number on the right that all share, or else those of a violation."""
    limits = {(each.sense, each.right.constant if isinstance(each.right, Sum) else 0.0) for each in comparisons}
    return limits.pop() if len(limits) == 1 else ("<=", 0.0)
