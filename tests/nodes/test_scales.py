"""Answers and derivatives depend on no unit or origin, and are right however far their entries differ in size."""

import cvxpy as cp
import numpy as np
import pytest
from nodes import spans, units
from nodes.spans import declare, entropy, sums_to_one, uniform
from scipy import special

from karush import nodes, ops

SAMPLES = 16


@pytest.mark.parametrize("name", spans.FAMILIES)
def test_no_answer_is_both_ok_and_wrong(backend, name):
    solution, errors = spans.errors(name, 0, SAMPLES)
    assert errors[solution.ok].max() < 1e-6
    # These costs span twenty powers of ten, of which an interior-point solver sees about twelve. The rest are refused.
    assert solution.ok.mean() >= (0.3 if name == "reciprocal, Convex" else 0.9)


@pytest.mark.parametrize("name", units.PROBLEMS)
def test_units_and_origins_change_nothing(backend, name):
    for change in units.CHANGES:
        solution, errors = units.errors(name, change, 0, SAMPLES)
        assert errors[solution.ok].max() < 1e-6, change
        assert solution.ok.mean() >= 0.9, change


def test_a_softmax_has_its_derivative_beside_a_tiny_entry(backend):
    node, x = declare(entropy, uniform, equalities=sums_to_one), np.array([0.0, 0, -30])
    assert node.solve(x).status == "optimal"
    np.testing.assert_allclose(node.jacobian(x)[0], [0.25, -0.25, -np.exp(-30) / 4], rtol=1e-9)


@pytest.mark.parametrize("temperature", [0.03, 1e-3])
def test_a_softmax_at_a_low_temperature(backend, temperature):
    node = declare(entropy, uniform, equalities=sums_to_one)
    x = np.random.default_rng(0).normal(size=(SAMPLES, 4)) / temperature
    x[::2, 1] = x[::2].max(axis=1) + 0.5
    u, solution = special.softmax(x, -1), node.solve(x)
    assert solution.ok.all()
    np.testing.assert_allclose(solution.value, u, rtol=1e-9, atol=1e-99)
    np.testing.assert_allclose(node.jacobian(x), spans.diagonal(u) - u[..., None] * u[:, None], atol=1e-10)


@pytest.mark.parametrize("objective", [lambda x, u: 0.0, lambda x, u: 0 * ops.sum(u) + 7], ids=["zero", "constant"])
def test_a_level_objective_solves_its_equalities(backend, objective):
    node, x = declare(objective, equalities=lambda x, u: u**2 - x), np.array([[2.0], [3], [1e-6], [1e8]])
    solution = node.solve(x)
    assert set(solution.status) == {"optimal"}
    np.testing.assert_allclose(solution.value, np.sqrt(x), rtol=1e-14)
    np.testing.assert_array_equal(solution.multipliers, 0)
    np.testing.assert_allclose(node.jacobian(x)[..., 0], 0.5 / np.sqrt(x), rtol=1e-12)


@pytest.mark.parametrize(
    "tail", [ops.exp, lambda u: 1 / (1 + u**2), lambda u: ops.softplus(-u)], ids=["exp", "bump", "log"]
)
def test_a_lowest_value_that_is_never_reached_is_no_minimum(backend, tail):
    node = declare(lambda x, u: (u[0] - x[0]) ** 2 + tail(u[1]))
    assert not node.solve(np.array([[1.0, 1], [30, 1]])).ok.any()


def test_a_qp_resolves_a_thin_slack_far_from_the_origin(backend):
    limit, slack = 1e6, np.array([[1e-5], [-1e-5]])
    inputs = np.eye(1), slack - limit, np.eye(1), [limit]
    assert set(nodes.QP().solve(*inputs).status) == {"optimal"}
    np.testing.assert_allclose(nodes.QP().jacobian(*inputs, argument="q").ravel(), [-1, 0], atol=1e-12)


def test_a_variable_with_almost_no_curvature_follows_the_one_that_it_is_tied_to(backend):
    slight, ratio = 10 ** np.linspace(-16, -6, SAMPLES), np.linspace(0.3, 3, SAMPLES)
    ones = np.ones(SAMPLES)
    Q, A = np.stack([ones, slight], 1)[..., None] * np.eye(2), np.stack([ratio, -ones], 1)[:, None]
    along = np.stack([ones, ratio], 1)
    expected = -along[..., None] * along[:, None] / (1 + slight * ratio**2)[:, None, None]
    np.testing.assert_allclose(nodes.QP().jacobian(Q, [1.0, 0], A=A, b=[0.0], argument="q"), expected, rtol=1e-9)


def test_convex_gives_a_logarithm_of_no_weight_nothing(backend):
    node, x = spans.FAMILIES["kl, Convex"][1](), np.array([0.0, 1, 1, 2])
    np.testing.assert_allclose(node(x), x / 4, atol=1e-12)
    np.testing.assert_allclose(node.jacobian(x), (4 * spans.EYE - x[:, None]) / 16, atol=1e-9)


@pytest.mark.parametrize("size", [1e5, 1e6])
def test_convex_projects_a_far_point_onto_the_unit_ball(backend, size):
    node = spans.FAMILIES["ball, Convex"][1]()
    x = np.random.default_rng(0).normal(0, size, (SAMPLES, spans.SIZE))
    radius = np.linalg.norm(x, axis=1, keepdims=True)
    u = x / radius
    np.testing.assert_allclose(node(x), u, atol=1e-13)
    np.testing.assert_allclose(node.jacobian(x) * radius[..., None], spans.EYE - u[..., None] * u[:, None], atol=1e-9)


def test_convex_shares_out_a_tiny_budget(backend):
    budget, u = cp.Parameter(nonneg=True), cp.Variable(4)
    node = nodes.Convex(cp.Problem(cp.Maximize(cp.sum(cp.log(u))), [cp.sum(u) <= budget]), [budget], [u])
    budgets = np.array([1e-12, 1e-9, 1e-6, 1, 1e6])
    np.testing.assert_allclose(node(budgets), np.outer(budgets, [0.25] * 4), rtol=1e-12)
    np.testing.assert_allclose(node.jacobian(budgets), 0.25, rtol=1e-10)
