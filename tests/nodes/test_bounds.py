"""An active bound holds exactly, so that the next layer can rely on it."""

import cvxpy as cp
import numpy as np
import pytest
from nodes.spans import declare

from karush import nodes, ops

SIZE = 8
RANDOM = np.random.default_rng(0)
FACTORS = RANDOM.normal(size=(SIZE, SIZE))
RETURNS = 3 * RANDOM.normal(size=(32, SIZE))
EYE, ONES = np.eye(SIZE), np.ones(SIZE)


def by_qp(low, high, factors=FACTORS, slope=1.0, **options):
    limits = {"G": slope * np.vstack([-EYE, EYE]), "h": slope * np.repeat([-low, high], SIZE)}
    return nodes.QP(**options)(factors @ factors.T, -RETURNS, **limits, A=ONES[None], b=[1])


def risk(x, u):
    return ops.sum(ops.matmul(ops.asarray(FACTORS.T, u), u) ** 2) / 2 - ops.sum(x * u)


def by_bounds(low, high):
    return declare(risk, equalities=lambda x, u: ops.sum(u) - 1, bounds=lambda x: (low, high))(RETURNS)


def by_inequalities(low, high):
    node = declare(risk, equalities=lambda x, u: ops.sum(u) - 1, inequalities=lambda x, u: [low - u, u - high])
    return node(RETURNS)


def by_convex(low, high):
    x, u = cp.Parameter(SIZE), cp.Variable(SIZE)
    objective = cp.Minimize(cp.sum_squares(FACTORS.T @ u) / 2 - x @ u)
    return nodes.Convex(cp.Problem(objective, [cp.sum(u) == 1, u >= low, u <= high]), [x], [u])(RETURNS)


WAYS = {
    "qp": by_qp,
    "singular qp": lambda *box: by_qp(*box, factors=FACTORS[:, :2]),
    "linear program": lambda *box: by_qp(*box, factors=0 * FACTORS),
    "uneven qp": lambda *box: by_qp(*box, factors=FACTORS * np.logspace(-2, 1, SIZE)[:, None], slope=4.0),
    "interior point": lambda *box: by_qp(*box, solver="cvxpy"),
    "bounds": by_bounds,
    "inequalities": by_inequalities,
    "convex": by_convex,
}


@pytest.mark.parametrize("solve", WAYS.values(), ids=WAYS)
def test_weights_lie_exactly_on_their_bounds(backend, solve):
    for low, high in [(0.0, 0.25), (0.01, 0.3)]:
        weights = solve(low, high)
        np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-12)
        for bound, slacks in [(low, weights - low), (high, high - weights)]:
            active = slacks < 1e-9
            assert active.any()
            np.testing.assert_array_equal(weights[active], bound)


def test_long_only_weights_are_masses_for_transport(backend):
    weights = by_qp(0.0, np.inf)[:4]
    plan = nodes.OptimalTransport(1.0)(np.abs(FACTORS), weights, ONES / SIZE)
    np.testing.assert_allclose(plan.sum(axis=2), weights, atol=1e-9)
