"""cvxpy problems as nodes, against closed forms and finite differences."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import torch
from nodes.reference import differences, pull
from scipy import special

import karush as ks
from karush import nodes, ops

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 3)) * np.array([0.2, 0.5, 1, 2, 4])[:, None]


def projection(constraints, shape=3, **options):
    x, u = cp.Parameter(shape), cp.Variable(shape)
    return nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), constraints(u)), [x], [u], **options)


def softmax(**options):
    x, u = cp.Parameter(3), cp.Variable(3)
    return nodes.Convex(cp.Problem(cp.Maximize(x @ u + cp.sum(cp.entr(u))), [cp.sum(u) == 1]), [x], [u], **options)


def nearest_psd(**options):
    x, u = cp.Parameter((3, 3), symmetric=True), cp.Variable((3, 3), PSD=True)
    return nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x))), [x], [u], **options)


def clip_spectrum(x):
    values, vectors = np.linalg.eigh((x + x.mT) / 2)
    return vectors * np.maximum(values, 0)[:, None] @ vectors.mT


CASES = {
    "linear": (lambda **o: projection(lambda u: [u >= 0, cp.sum(u) == 1], **o), nodes.Sparsemax(), X),
    "l1": (lambda **o: projection(lambda u: [cp.norm1(u) <= 1], **o), nodes.L1Ball(), X),
    "second_order": (lambda **o: projection(lambda u: [cp.norm(u) <= 1], **o), nodes.L2Ball(), X),
    "exponential": (softmax, lambda x: special.softmax(x, -1), X * 3),
    "semidefinite": (
        nearest_psd,
        clip_spectrum,
        RANDOM.normal(size=(5, 3, 3)) + np.multiply.outer([9, -9, 0, 0, 0], np.eye(3)),
    ),
}
EVERY_CONE = pytest.mark.parametrize(("make", "exact", "x"), CASES.values(), ids=CASES)


@EVERY_CONE
def test_values_and_two_derivatives_are_exact(backend, make, exact, x):
    node, (weights, direction) = make(), np.random.default_rng(1).normal(size=(2, *x.shape))
    solution = node.solve(x)
    np.testing.assert_allclose(solution.value, exact(x), atol=1e-11)
    assert solution.ok.all()

    def gradient(x):
        return backend.vjp(node, [x], backend.tensor(weights))[0]

    expected = differences(lambda x: np.sum(weights * exact(x)), x)
    np.testing.assert_allclose(ops.to_numpy(gradient(backend.tensor(x))), expected, atol=1e-7)
    expected = differences(lambda t: ops.to_numpy(gradient(backend.tensor(x + t * direction))), np.array(0.0), 1e-5)
    np.testing.assert_allclose(pull(backend, gradient, [x], direction)[0], expected, atol=1e-6)


@EVERY_CONE
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_nests_in_torch(make, exact, x):
    node = make()
    hessian = torch.func.jacfwd(torch.func.jacfwd(lambda x: (node(x) ** 3).sum()))(torch.tensor(x[3:4]))
    expected = differences(lambda x: differences(lambda x: np.sum(exact(x) ** 3), x, 1e-4), x[3:4], 1e-4)
    np.testing.assert_allclose(hessian, expected, atol=1e-5)


@EVERY_CONE
@pytest.mark.parametrize("method", ["clarabel", "scs"])
def test_either_solver_is_polished(backend, make, exact, x, method):
    np.testing.assert_allclose(make(solver=ks.create("node_solver", "cvxpy", method=method))(x), exact(x), atol=1e-11)


def test_several_parameters_and_variables_agree_with_cvxpy(backend):
    matrix, target, weight = cp.Parameter((6, 3)), cp.Parameter(6), cp.Parameter(nonneg=True)
    slope, intercept = cp.Variable(3, nonneg=True), cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.norm(matrix @ slope + intercept - target) + weight * cp.norm1(slope)))
    node, random = nodes.Convex(problem, [matrix, target, weight], [slope, intercept]), np.random.default_rng(2)
    inputs = random.normal(size=(6, 3)), random.normal(size=(4, 6)), 0.1
    for row, ours, our_intercept in zip(inputs[1], *node(*inputs), strict=True):
        matrix.value, target.value, weight.value = inputs[0], row, inputs[2]
        problem.solve(cp.CLARABEL)
        np.testing.assert_allclose([*ours, our_intercept], [*slope.value, intercept.value], atol=1e-3)
    assert nodes.check(node, *inputs).error < 1e-6
    with pytest.raises(ks.InputError, match="against its declared sign"):
        node(*inputs[:2], -0.1)


def test_a_matrix_keeps_its_layout(backend):
    x = RANDOM.normal(size=(2, 3))
    np.testing.assert_allclose(projection(lambda u: [u >= 0], (2, 3))(x), np.maximum(x, 0), atol=1e-12)


@pytest.mark.filterwarnings("ignore:This Convex is a linear program")
def test_failures_are_named_and_masked(backend):
    slope, limit, u = cp.Parameter(), cp.Parameter(), cp.Variable(2)
    problem = cp.Problem(cp.Minimize(u[0] + slope * u[1]), [cp.abs(u[0]) <= limit, u[1] >= 0])
    inputs = np.array([1.0, 1, -1, np.nan]), np.array([2.0, -1, 2, 2])
    with pytest.raises(ks.SolveError, match="sample 1, it is infeasible"):
        nodes.Convex(problem, [slope, limit], [u])(*inputs)
    node = nodes.Convex(problem, [slope, limit], [u], on_failure="mask")
    assert node.solve(*inputs).status.tolist() == ["optimal", "infeasible", "unbounded", "not_finite"]
    np.testing.assert_allclose(pull(backend, node, inputs, np.ones(2)), [[0] * 4, [-1, 0, 0, 0]], atol=1e-12)


def test_degenerate_points_are_flagged_and_slack_norms_are_not(backend):
    ball = projection(lambda u: [cp.norm(u) <= 1])
    solution = ball.solve(x := np.array([[0.6, 0.8, 0], [0.1, 0.2, 0], [3, 4, 0]]))
    assert solution.status.tolist() == ["degenerate", "optimal", "optimal"]
    np.testing.assert_allclose(solution.value[0], x[0], atol=1e-9)
    assert np.abs(ball.jacobian(x)).max() < 1 + 1e-6
    doubled = projection(lambda u: [cp.sum(u) == 1, 2 * cp.sum(u) == 2])
    np.testing.assert_allclose(doubled.jacobian(X[0]), np.eye(3) - 1 / 3, atol=1e-12)


def test_it_is_saved_without_its_cvxpy_problem(backend, tmp_path):
    softmax().save(tmp_path / "node.karush")
    np.testing.assert_allclose(ks.load(tmp_path / "node.karush")(X), special.softmax(X, -1), atol=1e-11)


P, Q, U = cp.Parameter(name="p"), cp.Parameter(name="q"), cp.Variable()


@pytest.mark.parametrize(
    ("objective", "parameters", "message"),
    [
        (cp.square(U - P * Q), [P, Q], "not DPP"),
        (-cp.square(U - P), [P], "not DCP"),
        (cp.square(U - P - Q), [P], "must list each of"),
        (cp.square(U - P + cp.Variable(integer=True)), [P], "integer"),
    ],
)
def test_a_problem_that_cannot_be_a_node_says_why(objective, parameters, message):
    with pytest.raises(ks.InputError, match=message):
        nodes.Convex(cp.Problem(cp.Minimize(objective)), parameters, [U])


@pytest.mark.parametrize("radius", [1e5, 1e7])
def test_a_projection_onto_a_large_ball(backend, radius):
    p, u = cp.Parameter(3), cp.Variable(3)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - p)), [cp.norm(u) <= radius]), [p], [u])
    x = np.random.default_rng(0).normal(0, 2 * radius, (20, 3))
    np.testing.assert_allclose(node(x), x * np.minimum(1, radius / np.linalg.norm(x, axis=1, keepdims=True)), 1e-9)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_finite_set_is_refused_and_not_dropped():
    with pytest.raises(ks.InputError, match="FiniteSet"):
        projection(lambda u: [cp.FiniteSet(u, [0, 1, 2])])


@pytest.mark.filterwarnings("ignore:Reading from a sparse")
@pytest.mark.parametrize("declared", [{"diag": True}, {"sparsity": ([0, 1], [0, 1])}], ids=["diag", "sparsity"])
def test_a_value_outside_a_parameters_pattern_is_refused(backend, tmp_path, declared):
    matrix, u = cp.Parameter((2, 2), **declared), cp.Variable(2)
    node = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(matrix @ u - 1))), [matrix], [u])
    node.save(tmp_path / "node.karush")
    for each in (node, ks.load(tmp_path / "node.karush")):
        np.testing.assert_allclose(each(np.diag([2.0, 4])), [0.5, 0.25])
        with pytest.raises(ks.InputError, match=r"In sample 1, .* outside its diag or sparsity"):
            each(np.array([[[2.0, 0], [0, 4]], [[2, 1], [0, 4]]]))


def test_a_limit_of_infinity_turns_its_row_off(backend):
    high, x = np.array([np.inf, 0.1, np.inf]), X[2:]
    constant = projection(lambda u: [u <= high, u >= -np.inf])
    np.testing.assert_allclose(constant(x), np.minimum(x, high), atol=1e-14)

    def gradient(x):
        return backend.vjp(lambda x: constant(x) ** 2, [x], ops.ones_like(x))[0]

    np.testing.assert_allclose(pull(backend, gradient, [x], 1.0)[0], 2.0 * (x < high), atol=1e-12)
    target, limit, u = cp.Parameter(3), cp.Parameter(3), cp.Variable(3)
    given = nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - target)), [u <= limit]), [target, limit], [u])
    in_target, in_limit = pull(backend, given, [x, high], 1.0)
    np.testing.assert_allclose(in_target, x < high, atol=1e-12)
    np.testing.assert_allclose(in_limit, (x > high).sum(axis=0), atol=1e-12)


def test_a_linear_program_warns_once_that_its_cost_gets_no_gradient(backend):
    cost, limit, u = cp.Parameter(2), cp.Parameter(), cp.Variable(2)
    node = nodes.Convex(cp.Problem(cp.Minimize(cost @ u), [cp.abs(u) <= limit]), [cost, limit], [u])
    with warnings.catch_warnings(action="error"):
        pull(backend, lambda limit: node([1.0, 2], limit), [np.array(1.0)], 1.0)
    with pytest.warns(UserWarning, match="Add a small quadratic term") as caught:
        gradients = [pull(backend, lambda cost: node(cost, 1.0), [np.array([1.0, 2])], 1.0) for _ in range(2)]
    assert len(caught) == 1
    np.testing.assert_allclose(gradients, 0, atol=1e-14)
