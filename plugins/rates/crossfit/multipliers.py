"""Finds the Lagrange multipliers at which the plug-in rule meets the constraints, by Newton's method on the dual.

Each affine function of the problem has a multiplier, and the rule gives each row the decision of least expected cost
under them. The dual's gradient is the functions' values, which come from exact counts of those decisions. Its Hessian
is estimated from the rows that are nearest to changing their decision.

The search has one unknown for each binding constraint, and stops where they just hold. It does not chase the counted
objective, whose noise it would learn.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import daqp
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.crossfit.directions import Directions

_MAX_ITERATIONS = 60
_PATIENT_ITERATIONS = 12
"""After these, a feasible rule ends the search, and a constraint that still fails is tightened."""
_MAX_MULTIPLIER = 1e4
"""The objective's multipliers sum to 1, so at this size it has no say."""
_MAX_FUNCTIONS = 200
"""A step moves this many multipliers, those of the most violated functions, besides any that are above 0."""
_BOUNDARY_SHARE = 0.1
_MIN_BOUNDARY_ROWS = 30
_MAX_BOUNDARY_ROWS = 1500
_DAMPING_ROWS = 300
_DAMPING = 0.02
"""The weight of rows from everywhere in the Hessian, which keeps a step sane where the boundary's rows see nothing."""
_RIDGE = 1e-6
_MAX_STEP = 3.0
"""In widths of the boundary, beyond which its rows say little."""
_MIN_DENOMINATOR = 1e-3
"""As a share of its size. It keeps the derivative of a ratio finite."""
_EQUALITY = 5
"""DAQP's code for a constraint whose two bounds are equal."""


@attrs.frozen(eq=False)
class ScoredRows:
    """Rows on which the constraints must hold by `margins`, with their `directions`, (directions, n)."""

    compiled: CompiledProblem
    directions: Array
    margins: Array

    def table(self, rule: Array) -> Array:
        return self.compiled.cells.table(decisions_of(rule_scores(rule, self.directions)))

    def shortfalls(self, table: Array) -> Array:
        _, excess = self.compiled.excess(self.compiled.values(table))
        return np.asarray(excess + self.margins)


class DualPoint(NamedTuple):
    """The multipliers, and the rates and relative denominators at which a ratio such as precision is linearised."""

    multipliers: Array
    rates: Array
    denominators: Array


class Iterate(NamedTuple):
    point: DualPoint
    rule: Array
    """A weight for each direction and decision. A row gets the decision of the highest weighted sum."""
    table: Array
    """On the first of the sets of rows."""
    objective: float
    shortfall: float
    """The most by which a constraint misses its margin on any of them."""

    @property
    def merit(self) -> tuple[float, float]:
        return max(self.shortfall, TOLERANCE), self.objective


def rule_scores(rule: Array, directions: Array) -> Array:
    """(n,) for two classes, and else (n, classes). A row's sum has one order, so no other row changes its rounding."""
    weights = rule[:, 1] - rule[:, 0] if rule.shape[1] == 2 else rule
    scores = np.zeros((directions.shape[1], *weights.shape[1:]))
    for direction, weight in zip(directions, weights, strict=True):
        scores += np.multiply.outer(direction, weight)
    return scores


def decisions_of(scores: Array) -> Array:
    return (scores > 0 if scores.ndim == 1 else scores.argmax(1)).astype(np.uint8)


class MultiplierSearch:
    """The search on one or more sets of rows. The objective counts on the first, and the constraints on all."""

    def __init__(self, directions: Directions, samples: Sequence[ScoredRows]) -> None:
        self._directions = directions
        self._samples = samples
        compiled = samples[0].compiled
        self._compiled = compiled
        output_of_function = compiled.output_of_max[compiled.max_of_affine]
        in_constraints = np.flatnonzero(output_of_function > 0)
        # Each further set of rows adds a copy of the constraints' functions.
        self._functions = [np.arange(len(output_of_function))] + [in_constraints] * (len(samples) - 1)
        functions = np.concatenate(self._functions)
        copy = np.repeat(np.arange(len(samples)), [len(each) for each in self._functions])
        self._slopes = sparse.csr_array(compiled.slopes[functions])
        self._maximum = np.unique(copy * len(compiled.output_of_max) + compiled.max_of_affine[functions], False, True)[
            1
        ]
        self._output = np.unique(copy * len(compiled.output_of_max) + output_of_function[functions], False, True)[1]

    def evaluate(self, rule: Array, point: DualPoint) -> Iterate:
        """How any rule does."""
        return self._iterate(point, rule, [sample.table(rule) for sample in self._samples])

    def first_point(self) -> DualPoint:
        """The objective alone, linearised where each class is decided as often as its probability stands out."""
        sample = self._samples[0]
        probabilities = sample.directions[: len(self._compiled.cells.classes)]
        lifts = probabilities / np.maximum(probabilities.mean(1, keepdims=True), TOLERANCE)
        is_objective = self._output == 0
        multipliers = is_objective / np.bincount(self._maximum)[self._maximum]
        return DualPoint(multipliers, *self._linearisation(self._table(sample, lifts.T)))

    def run(self, start: DualPoint) -> list[Iterate]:
        """Every rule that the search tries. `start` may come from a search on the first set of rows alone."""
        padding = len(self._output) - len(start.multipliers)
        point = start._replace(multipliers=np.append(start.multipliers, np.zeros(padding)))
        tightenings = [np.zeros_like(sample.margins) for sample in self._samples]
        few_rows = max(1.5, 0.02 * np.sqrt(len(self._compiled.rows)))
        iterates: list[Iterate] = []
        gain = 1.0
        last_change = np.zeros(1)
        for iteration in range(_MAX_ITERATIONS):
            rule = self._rule(point)
            scores = [rule_scores(rule, sample.directions) for sample in self._samples]
            tables = [self._table(sample, each) for sample, each in zip(self._samples, scores, strict=True)]
            iterates.append(self._iterate(point, rule, tables))
            is_feasible = iterates[-1].shortfall <= TOLERANCE

            boundary = _Boundary.of(self._samples[0], scores[0])
            multipliers = self._newton_multipliers(point, self._function_values(tables, tightenings), boundary, gain)
            target = DualPoint(multipliers, *self._linearisation(tables[0]))
            change = self._rule(target) - rule
            distance = boundary.distance(change)
            has_settled = distance * boundary.size < few_rows
            is_late = iteration >= _PATIENT_ITERATIONS
            if is_feasible and (has_settled or iteration >= 2 * _PATIENT_ITERATIONS):
                break
            if not is_feasible and (has_settled or (is_late and gain < 1)):
                for sample, table, tightening in zip(self._samples, tables, tightenings, strict=True):
                    tightening += np.maximum(sample.shortfalls(table), 0)
            if iteration and boundary.agreement(change, last_change) < 0:
                gain /= 2
            elif iteration and distance < _MAX_STEP:
                gain *= 1.3
            last_change = change
            share = min(1.0, _MAX_STEP / max(distance, TOLERANCE))
            point = _move(point, target, share, share * min(gain, 1.0))
        return iterates

    def prices(self, point: DualPoint) -> Array:
        """What the objective loses for a unit of each constraint's margin, which is its Lagrange multiplier."""
        compiled = self._compiled
        outputs = compiled.output_of_max[compiled.max_of_affine][np.concatenate(self._functions)]
        # The multipliers of each maximum in an output have the same sum, and that sum counts once.
        shares = point.multipliers / np.bincount(compiled.output_of_max)[outputs]
        return np.bincount(compiled.constraint_of_output[outputs], shares, 1 + len(compiled.names))[1:]

    def _table(self, sample: ScoredRows, scores: Array) -> Array:
        return sample.compiled.cells.table(decisions_of(scores))

    def _iterate(self, point: DualPoint, rule: Array, tables: Sequence[Array]) -> Iterate:
        objective, _ = self._compiled.excess(self._compiled.values(tables[0]))
        shortfalls = [sample.shortfalls(table) for sample, table in zip(self._samples, tables, strict=True)]
        return Iterate(point, rule, tables[0], float(objective), float(np.max(shortfalls, initial=-np.inf)))

    def _linearisation(self, table: Array) -> tuple[Array, Array]:
        compiled = self._compiled
        relative = np.where(compiled.denominator_varies, compiled.denominators @ table / compiled.sizes, 1.0)
        return compiled.values(table), np.maximum(relative, _MIN_DENOMINATOR)

    def _rate_costs(self, point: DualPoint) -> Array:
        """The derivative of each rate in a row's decision, (rates, directions * classes)."""
        directions = self._directions
        costs = directions.numerators - point.rates[:, None, None] * directions.denominators
        return np.asarray(costs.reshape(len(costs), -1) / point.denominators[:, None])

    def _rule(self, point: DualPoint) -> Array:
        costs = (self._slopes.T @ point.multipliers) @ self._rate_costs(point)
        return np.asarray(-costs.reshape(self._directions.numerators.shape[1:]))

    def _function_values(self, tables: Sequence[Array], tightenings: Sequence[Array]) -> Array:
        values = []
        for sample, table, tightening, functions in zip(
            self._samples, tables, tightenings, self._functions, strict=True
        ):
            compiled = sample.compiled
            offsets = compiled.offsets_with_margins(sample.margins + tightening)
            values.append((compiled.slopes @ compiled.values(table) + offsets)[functions])
        return np.concatenate(values)

    def _newton_multipliers(self, point: DualPoint, values: Array, boundary: "_Boundary", gain: float) -> Array:
        """The multipliers that maximise a quadratic model of the dual, whose steps are `gain` times Newton's."""
        moved = self._working_set(point.multipliers, values)
        hessian = boundary.hessian(self._slopes[moved] @ self._rate_costs(point)) / gain
        # DAQP's tolerances are absolute, so it gets variables of unit curvature.
        diagonal = np.diag(hessian)
        scales = 1 / np.sqrt(np.maximum(diagonal, _RIDGE * diagonal.max() or 1.0))
        scaled_hessian = hessian * np.outer(scales, scales) + _RIDGE * np.eye(len(moved))
        current = point.multipliers[moved]
        sums = self._tied_sums(moved) * scales
        upper = np.append((_MAX_MULTIPLIER - current) / scales, np.zeros(len(sums)))
        lower = np.append(-current / scales, np.zeros(len(sums)))
        kinds = np.repeat(np.array([0, _EQUALITY], np.int32), [len(moved), len(sums)])
        step, _, status, _ = daqp.solve(scaled_hessian, -values[moved] * scales, sums, upper, lower, kinds)
        multipliers = point.multipliers.copy()
        if status > 0:
            multipliers[moved] = np.maximum(current + step * scales, 0)
        return multipliers

    def _working_set(self, multipliers: Array, values: Array) -> Array:
        if len(values) <= _MAX_FUNCTIONS:
            return np.arange(len(values))
        maxima = np.full(self._maximum.max() + 1, -np.inf)
        np.maximum.at(maxima, self._maximum, values)
        below_maximum = values - maxima[self._maximum]
        _, first_functions = np.unique(self._maximum, return_index=True)
        outputs = np.bincount(self._output[first_functions], maxima)
        outputs[0] = 0
        is_moved = multipliers > TOLERANCE
        is_moved[np.argsort(-(outputs[self._output] + below_maximum))[:_MAX_FUNCTIONS]] = True
        is_moved |= (below_maximum == 0) & np.isin(self._output, self._output[is_moved])
        return np.flatnonzero(is_moved)

    def _tied_sums(self, moved: Array) -> Array:
        """Sums that a step leaves at 0. The maxima of one output have equal totals, and the objective's stay 1."""
        maxima, first_functions = np.unique(self._maximum[moved], return_index=True)
        outputs = self._output[moved][first_functions]
        members = (self._maximum[moved] == maxima[:, None]).astype(float)
        follows_own_output = (outputs[1:] == outputs[:-1]) & (outputs[1:] > 0)
        return np.vstack([members[outputs == 0], np.diff(members, axis=0)[follows_own_output]])


def _move(point: DualPoint, target: DualPoint, share: float, linearisation_share: float) -> DualPoint:
    return DualPoint(
        point.multipliers + share * (target.multipliers - point.multipliers),
        point.rates + linearisation_share * (target.rates - point.rates),
        point.denominators + linearisation_share * (target.denominators - point.denominators),
    )


@attrs.frozen(eq=False)
class _Boundary:
    """The rows whose best decision leads the next by less than `width`, followed by a few from everywhere.

    Attributes:
        contrasts: The derivative of each row's lead in the entries of a rule, (rows, directions * classes).
        densities: Each row's share of the weight, per unit of lead.
        near: How many of the rows are the near ones.
        size: How many rows those stand for.
    """

    contrasts: Array
    densities: Array
    width: float
    near: int
    size: int

    @classmethod
    def of(cls, sample: ScoredRows, scores: Array) -> "_Boundary":
        rows = len(scores)
        leads, best, second = _leads(scores)
        minority = rows - np.bincount(decisions_of(scores)).max()
        size = min(max(min(int(_BOUNDARY_SHARE * rows), minority // 2), _MIN_BOUNDARY_ROWS), rows)
        typical_lead = float(leads.mean()) or 1.0
        width = max(float(np.partition(leads, size - 1)[size - 1]), _DAMPING * typical_lead)
        all_near = np.flatnonzero(leads <= width)
        near = all_near[:: len(all_near) // _MAX_BOUNDARY_ROWS + 1]
        spread = np.arange(0, rows, rows // _DAMPING_ROWS + 1)
        weights = sample.compiled.rows.weights
        near_density = weights[all_near].sum() / weights.sum() / (2 * width)
        densities = [
            near_density * weights[near] / weights[near].sum(),
            _DAMPING / typical_lead * weights[spread] / weights[spread].sum(),
        ]
        chosen = np.append(near, spread)
        signs = np.zeros((len(chosen), 2 if scores.ndim == 1 else scores.shape[1]))
        signs[np.arange(len(chosen)), best[chosen]] = 1
        signs[np.arange(len(chosen)), second[chosen]] = -1
        contrasts = sample.directions[:, chosen].T[:, :, None] * signs[:, None, :]
        return cls(contrasts.reshape(len(chosen), -1), np.concatenate(densities), width, len(near), len(all_near))

    def hessian(self, costs: Array) -> Array:
        """How each function's value falls as each multiplier rises, from their costs (functions, entries)."""
        slopes = costs @ self.contrasts.T
        return np.asarray((slopes * self.densities) @ slopes.T)

    def distance(self, change: Array) -> float:
        """How far a change of the rule moves the near rows' leads, in widths."""
        return float(np.sqrt(np.mean((self.contrasts[: self.near] @ change.ravel()) ** 2)) / self.width)

    def agreement(self, change: Array, other_change: Array) -> float:
        """Below 0 if two changes move the near rows in opposite ways."""
        near = self.contrasts[: self.near]
        return float((near @ change.ravel()) @ (near @ other_change.ravel()))


def _leads(scores: Array) -> tuple[Array, Array, Array]:
    """The gap between each row's two best decisions, and those decisions. With two classes they are in class order."""
    if scores.ndim == 1:
        return np.abs(scores), np.broadcast_to(1, len(scores)), np.broadcast_to(0, len(scores))
    second, best = np.argpartition(scores, -2, 1)[:, -2:].T
    rows = np.arange(len(scores))
    return scores[rows, best] - scores[rows, second], best, second
