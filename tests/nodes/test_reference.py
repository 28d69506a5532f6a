"""Problems with published answers."""

import cvxpy as cp
import numpy as np
import pytest
from nodes.reference import Circle, MinKL, OrderedCircle, circle_answer, kl_answer, pull
from scipy import optimize

import karush as ks
from karush import nodes, ops

SOLVERS = pytest.mark.parametrize("solver", ["newton", "scipy"])


def convex_kl(size):
    x, u = cp.Parameter(size, nonneg=True), cp.Variable(size)
    return nodes.Convex(cp.Problem(cp.Minimize(-x @ cp.log(u)), [cp.sum(u) == 1]), [x], [u])


@pytest.mark.parametrize("scale", [1, 1e-4, 1e4])
@pytest.mark.parametrize("solver", ["newton", "scipy", "convex"])
def test_kl(backend, solver, scale):
    node = convex_kl(3) if solver == "convex" else MinKL(solver=solver)
    x = scale * np.array([[1.0, 2, 3], [0.1, 10, 4], [1e-3, 1, 1]])
    value, jacobian = kl_answer(x)
    np.testing.assert_allclose(node(x), value, rtol=1e-10)
    np.testing.assert_allclose(found := node.jacobian(x), jacobian, rtol=1e-8)
    np.testing.assert_allclose(found[0, 0] * scale, np.array([5, -1, -1]) / 36)


@SOLVERS
def test_bilevel(backend, solver):
    node = MinKL(solver=solver)

    def loss(x):
        return ops.sum(node(x) ** 2) + (ops.vector_norm(x) - 10) ** 2

    def value_and_gradient(x):
        variable = backend.variable(x)
        value, (gradient,) = backend.gradients(lambda: loss(variable), [variable])
        return ops.to_numpy(value), ops.to_numpy(gradient)

    options = {"jac": True, "method": "L-BFGS-B", "bounds": [(1e-6, None)] * 5, "options": {"ftol": 0, "gtol": 1e-9}}
    x = optimize.minimize(value_and_gradient, np.arange(1.0, 6), **options).x
    np.testing.assert_allclose(x, 10 / 5**0.5, rtol=1e-6)
    np.testing.assert_allclose(node(x), 0.2, rtol=1e-6)


@SOLVERS
def test_circle(backend, solver):
    x = np.array([[0.50740436, 0.31461995, 0.4479928], [1, 1, 1], [0.9, 0.2, 0.1]])
    values, jacobians = map(np.array, zip(*map(circle_answer, x), strict=True))
    u = Circle(solver=solver)(x)
    signs = np.sign(np.vecdot(u, values))[:, None]
    np.testing.assert_allclose(u * signs, values, atol=1e-10)
    np.testing.assert_allclose(found := Circle(solver=solver).jacobian(x) * signs[..., None], jacobians, atol=1e-9)
    assert x[0] @ u[0] ** 2 == pytest.approx(0.400759, abs=1e-6)
    np.testing.assert_allclose(found[1, 0], [0.1768, -0.1768, 0], atol=1e-4)


@pytest.mark.parametrize(("solver", "samples"), [("newton", 200), ("scipy", 4)])
def test_several_starts_find_the_global_minimum_of_the_ordered_circle(backend, solver, samples):
    x = np.random.default_rng(0).random((samples, 3))
    values, jacobians = map(np.array, zip(*map(circle_answer, x), strict=True))
    node = OrderedCircle(solver=solver, starts=8)
    np.testing.assert_allclose(node(x), values, atol=1e-10)
    weights = np.array([1.0, -2, 0.5])
    np.testing.assert_allclose(pull(backend, node, [x], weights)[0], weights @ jacobians, rtol=1e-7, atol=1e-9)


class Started(nodes.DeclarativeNode):
    def start(self, x):
        return x


class HS7(Started):
    def objective(self, x, u):
        return ops.log(1 + u[0] ** 2) - u[1]

    def equalities(self, x, u):
        return (1 + u[0] ** 2) ** 2 + u[1] ** 2 - 4


class HS13(Started):
    def objective(self, x, u):
        return (u[0] - 2) ** 2 + u[1] ** 2

    def inequalities(self, x, u):
        return [u[1] - (1 - u[0]) ** 3, -u]


class HS21(Started):
    def objective(self, x, u):
        return 0.01 * u[0] ** 2 + u[1] ** 2 - 100

    def inequalities(self, x, u):
        return 10 - 10 * u[0] + u[1]

    def bounds(self, x):
        return [2, -50], 50


class HS28(Started):
    def objective(self, x, u):
        return (u[0] + u[1]) ** 2 + (u[1] + u[2]) ** 2

    def equalities(self, x, u):
        return u[0] + 2 * u[1] + 3 * u[2] - 1


class HS33(Started):
    """From its start, symmetry leads every descent method to a saddle."""

    def objective(self, x, u):
        return (u[0] - 1) * (u[0] - 2) * (u[0] - 3) + u[2]

    def inequalities(self, x, u):
        return [u[0] ** 2 + u[1] ** 2 - u[2] ** 2, 4 - ops.sum(u**2)]

    def bounds(self, x):
        return 0, [np.inf, np.inf, 5]


class HS71(Started):
    def objective(self, x, u):
        return u[0] * u[3] * ops.sum(u[:3]) + u[2]

    def equalities(self, x, u):
        return ops.sum(u**2) - 40

    def inequalities(self, x, u):
        return 25 - ops.prod(u)

    def bounds(self, x):
        return 1, 5


@pytest.mark.parametrize(
    ("node", "start", "answer"),
    [
        (HS7, [2, 2], [0, 3**0.5]),
        (HS21, [-1, -1], [2, 0]),
        (HS28, [-4, 1, 1], [0.5, -0.5, 0.5]),
        (HS33, [0, 0, 3], [0, 2**0.5, 2**0.5]),
        (HS71, [1, 5, 5, 1], [1, 4.7429996, 3.8211500, 1.3794083]),
    ],
)
def test_hock_schittkowski(backend, node, start, answer):
    np.testing.assert_allclose(node()(start), answer, atol=1e-7 if node is HS71 else 1e-10)


def test_a_minimum_without_multipliers_is_flagged(backend):
    with pytest.raises(ks.SolveError, match="no multipliers exist"):
        HS13()([-2, -2])
