"""The linear program over weights, repeated where ratios make it a local model."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, Linearization

_MAX_ROUNDS = 20
_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "presolve": False}
_MAX_SIMPLEX_FAMILIES = 100
"""With more, the interior-point method is faster. Its crossover ends on a vertex too."""


def best_mixture(
    linearize: Callable[[Array], Linearization],
    mix: Callable[[Array], tuple[float, Array]],
    start: Array,
    families: Array,
) -> Array:
    """The best weights found, which sum to 1 within each family and are no worse than `start`."""

    def merit(weights: Array) -> tuple[float, float]:
        objective, violations = mix(weights)
        return violations.max(initial=TOLERANCE), round(objective, 12)

    found, model = [start], linearize(start)
    for _ in range(_MAX_ROUNDS):
        weights = _solve(model, families)
        if weights is None or any(np.allclose(weights, earlier, rtol=0, atol=1e-12) for earlier in found):
            break
        found.append(weights)
        previous, model = model, linearize(weights)
        if abs(previous.slopes - model.slopes).max() + abs(previous.offsets - model.offsets).max() < 1e-12:
            break
    return min(found, key=merit)


def _solve(model: Linearization, families: Array) -> Array | None:
    """The variables are the weights, the mixed statistics, a slack for each block, and the largest violation."""
    statistics = sparse.csr_array(model.statistics)
    (count, width), blocks = statistics.shape, len(model.output_of_block)
    if not np.isfinite(statistics.data).all():
        return None
    outputs, sums = _indicator(model.output_of_block).T.tocsr(), _indicator(families).T
    excess = sparse.csr_array(-np.ones((outputs.shape[0] - 1, 1)))
    matrix = sparse.block_array(
        [
            [sums, None, None, None],
            [statistics.T, -sparse.eye_array(width), None, None],
            [None, sparse.csr_array(model.slopes), -_indicator(model.block_of_piece), None],
            [None, None, outputs[1:], excess],
        ],
        format="csr",
    )
    equalities = sums.shape[0] + width
    targets = np.concatenate([np.ones(sums.shape[0]), np.zeros(width), -model.offsets, np.zeros(excess.shape[0])])
    method = "highs-ds" if sums.shape[0] <= _MAX_SIMPLEX_FAMILIES else "highs-ipm"

    def minimize(costs: Array, most_violation: float) -> Array | None:
        bounds = np.array([(0, np.inf)] * count + [(-np.inf, np.inf)] * (width + blocks) + [(0, most_violation)])
        rows = matrix[equalities:], targets[equalities:], matrix[:equalities], targets[:equalities]
        result = linprog(costs, *rows, bounds, method=method, options=_OPTIONS)
        return np.asarray(result.x) if result.status == 0 else None

    objective = np.concatenate([np.zeros(count + width), model.output_of_block == 0, [0]])
    solution = minimize(objective, 0)
    if solution is None and (closest := minimize(np.eye(1, len(objective), len(objective) - 1)[0], np.inf)) is not None:
        solution = minimize(objective, closest[-1] + 1e-10)
        solution = closest if solution is None else solution
    if solution is None:
        return None
    weights = np.where(solution[:count] > 1e-11, solution[:count], 0)
    return np.asarray(weights / np.bincount(families, weights)[families])


def _indicator(columns: Array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(columns)), columns, np.arange(len(columns) + 1)))
