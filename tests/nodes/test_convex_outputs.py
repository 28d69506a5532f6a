"""Dual variables, geometric programs and power cones in `Convex`, against closed forms and cvxpy's own answers."""

import cvxpy as cp
import numpy as np
import pytest
from nodes.reference import differences, pull

import karush as ks
from karush import nodes, ops
from karush.plugins.nodes.conic.cones.base import Cone
from karush.plugins.nodes.conic.cones.exponential import Exponential

X = np.random.default_rng(0).normal(size=(6, 3)) * 2
TIGHT = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}


def assert_two_derivatives(backend, function, exact, x):
    weights, direction = np.random.default_rng(1).normal(size=(2, *x.shape))

    def gradient(x):
        return backend.vjp(function, [x], backend.tensor(weights))[0]

    np.testing.assert_allclose(function(x), exact(x), atol=1e-10)
    expected = differences(lambda x: np.sum(weights * exact(x)), x)
    np.testing.assert_allclose(ops.to_numpy(gradient(backend.tensor(x))), expected, atol=1e-6)
    expected = differences(lambda t: ops.to_numpy(gradient(backend.tensor(x + t * direction))), np.array(0.0), 1e-5)
    np.testing.assert_allclose(pull(backend, gradient, [x], direction)[0], expected, atol=1e-5)


def test_a_shadow_price_has_two_derivatives(backend):
    x, u = cp.Parameter(3), cp.Variable(3)
    limit = u <= 0.5
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [limit]), [x], [u, *limit.dual_variables])
    assert_two_derivatives(backend, lambda x: node(x)[1] ** 2, lambda x: 4 * np.maximum(x - 0.5, 0) ** 2, X)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_the_duals_of_every_kind_of_constraint_are_cvxpys(backend, tmp_path):
    x, u, matrix = cp.Parameter(3), cp.Variable(3), cp.Variable((2, 2), symmetric=True)
    constraints = [
        cp.sum(u) == 1,
        matrix <= np.array([[0.4, 9], [8, 9]]),
        matrix >> 0,
        cp.SOC(cp.Constant(1.5), u),
        cp.ExpCone(matrix[1, 1], cp.Constant(1.0), u[0] + 0.1),
    ]
    distance = cp.sum_squares(u - x) + cp.sum_squares(matrix - np.array([[1, 2], [2, 1]]))
    problem = cp.Problem(cp.Maximize(-distance), constraints)
    duals = [dual for constraint in constraints for dual in constraint.dual_variables]
    nodes.Convex(problem, [x], duals).save(tmp_path / "node.karush")
    assert all(dual.value is None for dual in duals)
    node = ks.load(tmp_path / "node.karush")
    x.value = np.array([1.0, 3, -3])
    problem.solve(**TIGHT)
    for ours, dual in zip(node(x.value), duals, strict=True):
        assert np.abs(ours).max() > 0.01
        np.testing.assert_allclose(ours, np.reshape(dual.value, dual.shape), atol=1e-4)
    assert nodes.check(node, x.value).error < 1e-6


def test_a_dual_that_is_not_unique_is_flagged(backend):
    x, u = cp.Parameter(3), cp.Variable(3)
    twice = [cp.sum(u) == 1, 2 * cp.sum(u) == 2]
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), twice), [x], twice[0].dual_variables)
    assert set(node.solve(X).status) == {"degenerate"}


def largest_box(**options):
    """Its sides are budget * exponents / (sum(exponents) * prices)."""
    prices, budget, exponent = cp.Parameter(3, pos=True), cp.Parameter(pos=True), cp.Parameter()
    sides = cp.Variable(3, pos=True)
    problem = cp.Problem(cp.Maximize(sides[0] ** exponent * sides[1] * sides[2]), [prices @ sides <= budget])
    return nodes.Convex(problem, [prices, budget, exponent], [sides], **options)


def test_a_geometric_program_has_two_derivatives(backend, tmp_path):
    largest_box(gp=True).save(tmp_path / "node.karush")
    node = ks.load(tmp_path / "node.karush")
    assert_two_derivatives(backend, lambda x: node(x, 2.0, 3.0), lambda x: np.array([1.2, 0.4, 0.4]) / x, np.exp(X / 4))
    np.testing.assert_allclose(node.jacobian(np.ones(3), 1.0, 2.0, argument=2), np.array([2, -1, -1]) / 16)


def test_a_geometric_program_needs_the_option_and_positive_values(backend):
    with pytest.raises(ks.InputError, match="pass gp=True"):
        largest_box()
    node = largest_box(gp=True, on_failure="mask")
    with pytest.raises(ks.InputError, match="against its declared sign"):
        node(-np.ones(3), 1.0, 1.0)
    budgets = np.array([3.0, 0.0])
    assert node.solve(np.ones(3), budgets, 1.0).ok.tolist() == [True, False]
    np.testing.assert_allclose(pull(backend, lambda b: node(np.ones(3), b, 1.0), [budgets], 1.0)[0], [1, 0])


@pytest.mark.parametrize("power", [1.3, 2.0, 3.7])
def test_a_power_cone_has_two_derivatives(backend, power):
    x, u, bound = cp.Parameter(3), cp.Variable(3), cp.Variable(3)
    cone = cp.PowCone3D(bound, np.ones(3), u, 1 / power)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum(bound) / power - x @ u), [cone]), [x], [u])
    x = np.sign(X) * (0.3 + np.abs(X) / 3)
    assert_two_derivatives(backend, node, lambda x: np.sign(x) * np.abs(x) ** (1 / (power - 1)), x)


def test_a_power_cone_of_many_dimensions_is_taken(backend):
    prices, u, shares = cp.Parameter(3, nonneg=True), cp.Variable(3), np.array([0.2, 0.3, 0.5])
    utility = cp.Variable()
    problem = cp.Problem(cp.Maximize(utility), [cp.PowConeND(u, utility, shares), prices @ u <= 1])
    assert_two_derivatives(backend, nodes.Convex(problem, [prices], [u]), lambda x: shares / x, np.exp(X / 4))


@pytest.mark.parametrize("power", [1.5, 3.0])
def test_a_power_cone_on_its_edge_and_in_its_interior(backend, power):
    x, u, bound = cp.Parameter(3), cp.Variable(3), cp.Variable(3)
    cone = cp.PowCone3D(bound, np.ones(3), u, 1 / power)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum(bound) / power - x @ u), [cone, u >= 0]), [x], [u])
    np.testing.assert_allclose(node(X), np.maximum(X, 0) ** (1 / (power - 1)), atol=1e-9)
    assert nodes.check(node, X).error < 1e-6
    ball = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cone, cp.sum(bound) <= 8]), [x], [u])
    sizes = np.sum(np.abs(X) ** power, axis=1)
    assert sizes.min() < 8 < sizes.max()
    np.testing.assert_allclose(np.sum(np.abs(ball(X)) ** power, axis=1), np.minimum(sizes, 8))
    assert nodes.check(ball, X).error < 1e-6


def test_the_exponential_cones_jacobians_are_those_of_its_equations():
    random = np.random.default_rng(0)
    s, y = random.normal(size=(2, 40, 6, 3))
    cases = np.broadcast_to(np.arange(6.0)[:, None], (40, 6, 1))
    by_complex_steps = Cone.jacobians(Exponential(), s, y, cases)
    np.testing.assert_allclose(Exponential().jacobians(s, y, cases), by_complex_steps, rtol=1e-9, atol=1e-12)
