"""The best random mixture of some classifiers, the candidates, by linear programming.

    minimise objective(w) subject to violations(w) <= 0, w >= 0, and sum(w) = 1 within each family

A family is a set of alternatives, such as the thresholds for one group. If no weights are feasible, the largest
violation is minimised first, and the objective second.

Rates with a fixed denominator mix linearly, so one linear program finds the best mixture (Cotter, Jiang and Sridharan,
2019, section 5). A ratio such as precision does not. Then the program is solved again around its last answer, as in
sequential linear programming, and the best answer by the true values is kept.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, Linearization

_MAX_ROUNDS = 20
_SAME = 1e-12
"""Weights or slopes that differ by less than this have converged."""
_OBJECTIVE_DIGITS = 12
"""Objectives that agree to this many digits of the first one are tied, and the earlier answer wins."""
_FEASIBILITY_TOLERANCE = 1e-10
"""The tightest that HiGHS takes, and below `TOLERANCE`."""
_MIN_WEIGHT = 1e-11
"""A smaller weight is rounding, and would cost a snapshot at every prediction."""
_MAX_SIMPLEX_FAMILIES = 100
"""With more, the interior-point method is faster. Its crossover ends on a vertex too."""


def best_mixture(
    linearize: Callable[[Array], Linearization],
    mix: Callable[[Array], tuple[float, Array]],
    start: Array,
    families: Array,
) -> Array:
    """Weights for k candidates that minimise the objective under the constraints, or else the largest violation.

    Args:
        linearize: From weights to a piecewise linear model of `mix` near them, as `Candidates.linearize`.
        mix: From weights to the true objective and violations, as `Candidates.mix`.
        start: Shape (k,): the first weights. The result is no worse.
        families: Shape (k,): a number from 0 for each candidate. The weights sum to 1 within each family.

    Returns:
        The weights, of shape (k,).

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> candidates = ks.Candidates(objectives=[1.0, 3.0], violations=[[0.1], [-0.3]])
        >>> best_mixture(candidates.linearize, candidates.mix, candidates.only(1), np.zeros(2, int)).round(3)
        array([0.75, 0.25])
    """
    found = [start]
    model = linearize(start)
    for _ in range(_MAX_ROUNDS):
        weights = _solve(model, families)
        if weights is None or any(np.allclose(weights, earlier, rtol=0, atol=_SAME) for earlier in found):
            break
        found.append(weights)
        previous = model
        model = linearize(weights)
        if abs(previous.slopes - model.slopes).max() + abs(previous.offsets - model.offsets).max() < _SAME:
            break

    first_objective = abs(mix(start)[0])
    unit = first_objective if 0 < first_objective < np.inf else 1.0

    def violation_then_objective(weights: Array) -> tuple[float, float]:
        objective, violations = mix(weights)
        return violations.max(initial=TOLERANCE), round(objective / unit, _OBJECTIVE_DIGITS)

    return min(found, key=violation_then_objective)


class _LinearProgram:
    """The epigraph form of a `Linearization`, in which an output is a sum of blocks, each a maximum of affine pieces.

    Its variables are the weights w, the mixed statistics s, a bound t on each block, and the largest violation v:

        s = statistics' w
        slopes[i] · s + offsets[i] <= t[block of piece i]
        the sum of t over a constraint's blocks <= v

    The objective is the sum of t over the blocks of output 0.
    """

    def __init__(self, model: Linearization, statistics: sparse.csr_array, families: Array) -> None:
        self.candidates, width = statistics.shape
        blocks = len(model.output_of_block)
        family_sums = _one_hot(families).T
        constraint_sums = _one_hot(model.output_of_block).T.tocsr()[1:]
        family_count = family_sums.shape[0]
        constraints = constraint_sums.shape[0]
        matrix = sparse.block_array(
            [
                # Equalities: each family's weights sum to 1, and the statistics mix.
                [family_sums, None, None, None],
                [statistics.T, -sparse.eye_array(width), None, None],
                # Inequalities: a piece is within its block's bound, and a constraint within the largest violation.
                [None, sparse.csr_array(model.slopes), -_one_hot(model.block_of_piece), None],
                [None, None, constraint_sums, sparse.csr_array(-np.ones((constraints, 1)))],
            ],
            format="csr",
        )
        equalities = family_count + width
        self._rows = {
            "A_eq": matrix[:equalities],
            "b_eq": np.concatenate([np.ones(family_count), np.zeros(width)]),
            "A_ub": matrix[equalities:],
            "b_ub": np.concatenate([-model.offsets, np.zeros(constraints)]),
        }
        self._bounds = [(0, np.inf)] * self.candidates + [(-np.inf, np.inf)] * (width + blocks)
        self._method = "highs-ds" if family_count <= _MAX_SIMPLEX_FAMILIES else "highs-ipm"
        self._objective = np.concatenate([np.zeros(self.candidates + width), model.output_of_block == 0, [0]])

    def minimize_objective(self, max_violation: float) -> Array | None:
        return self._minimize(self._objective, max_violation)

    def minimize_violation(self) -> Array | None:
        costs = np.zeros(len(self._objective))
        costs[-1] = 1
        return self._minimize(costs, np.inf)

    def _minimize(self, costs: Array, max_violation: float) -> Array | None:
        bounds = np.array([*self._bounds, (0, max_violation)])
        options = {"primal_feasibility_tolerance": _FEASIBILITY_TOLERANCE, "presolve": False}
        result = linprog(costs, **self._rows, bounds=bounds, method=self._method, options=options)
        return np.asarray(result.x) if result.success else None


def _solve(model: Linearization, families: Array) -> Array | None:
    """The best weights under one linear model, or None if the solver finds none."""
    statistics = sparse.csr_array(model.statistics)
    if not np.isfinite(statistics.data).all():
        return None
    program = _LinearProgram(model, statistics, families)
    solution = program.minimize_objective(max_violation=0)
    if solution is None:
        closest = program.minimize_violation()
        if closest is None:
            return None
        solution = program.minimize_objective(max_violation=closest[-1] + _FEASIBILITY_TOLERANCE)
        if solution is None:
            solution = closest
    weights = solution[: program.candidates]
    weights = np.where(weights > _MIN_WEIGHT, weights, 0)
    return np.asarray(weights / np.bincount(families, weights)[families])


def _one_hot(columns: Array) -> sparse.csr_array:
    """A matrix whose row i has a 1 in `columns[i]`."""
    return sparse.csr_array((np.ones(len(columns)), columns, np.arange(len(columns) + 1)))
