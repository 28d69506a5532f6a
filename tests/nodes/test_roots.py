"""`Root` and `FixedPoint` against closed forms, SciPy and dense linear algebra."""

import numpy as np
import pytest
from nodes.reference import pull
from scipy import linalg, optimize, special

import karush as ks
from karush import nodes, ops
from karush.testing import check_node

SMALL, LARGE = 3, 40
BOTH_PATHS = pytest.mark.parametrize("size", [SMALL, LARGE])


def root_of(residual, start=ops.ones_like, **options):
    members = {"residual": lambda self, x, u: residual(x, u), "start": lambda self, x: start(x)}
    return type("Equation", (nodes.Root,), members)(**options)


def fixed_point_of(step, start=ops.zeros_like, **options):
    members = {"step": lambda self, x, u: step(x, u), "start": lambda self, x: start(x)}
    return type("Iteration", (nodes.FixedPoint,), members)(**options)


class Equilibrium(nodes.FixedPoint):
    def __init__(self, size, radius=0.9, **options):
        super().__init__(**options)
        self.add_parameter("weight", radius * np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0])

    def step(self, x, u):
        return ops.tanh(ops.matmul(self.read("weight", u), u) + x)

    def start(self, x):
        return ops.zeros_like(x)


def test_a_square_root_is_exact_at_any_scale(backend):
    x = np.array([[2.0, 1e-20], [1e12, 3e-8], [1e-30, 1e30]])
    node = root_of(lambda x, u: u**2 - x)
    assert node.solve(x).status.tolist() == ["optimal"] * 3
    np.testing.assert_allclose(node(x), np.sqrt(x), rtol=1e-13)
    np.testing.assert_allclose(pull(backend, node, [x], 1.0)[0], 0.5 / np.sqrt(x), rtol=1e-12)


def test_damping_and_a_trust_region_reach_roots_that_newton_alone_misses(backend):
    x = np.array([[0.5], [30.0], [1e6]])
    np.testing.assert_allclose(root_of(lambda x, u: u * ops.exp(u) - x)(x), special.lambertw(x).real, rtol=1e-13)
    np.testing.assert_allclose(root_of(lambda x, u: ops.atan(u - x))(x[:2]), x[:2], rtol=1e-13)
    np.testing.assert_allclose(root_of(lambda x, u: ops.log(u) + x)(x[:2]), np.exp(-x[:2]), rtol=1e-12)


def test_a_tuple_of_unknowns_and_a_warm_start(backend):
    node = root_of(lambda x, u: [u[0] + u[1][0] - x[0], u[0] * u[1] - x[1]], lambda x: (10.0, np.zeros(1)))
    np.testing.assert_allclose(np.hstack(node([5.0, 6.0])), [3, 2])
    np.testing.assert_allclose(np.hstack(node([5.0, 6.0], start=(0.0, [10.0]))), [2, 3])


@pytest.mark.parametrize(
    "residual", [lambda x, u: u**2 + x, lambda x, u: x * ops.exp(-u), lambda x, u: x / u, lambda x, u: u**2 + 1e-40 * x]
)
def test_an_equation_with_no_root_is_never_ok(backend, residual):
    assert root_of(residual, max_iterations=60, on_failure="mask").solve([1.0]).status == "not_converged"


def test_a_root_that_is_not_unique_is_degenerate_with_the_least_norm_derivative(backend):
    node = root_of(lambda x, u: [ops.sum(u) - x[0], 2 * ops.sum(u) - 2 * x[0]], lambda x: np.zeros(2))
    assert node.solve([4.0]).status == "degenerate"
    np.testing.assert_allclose(node.jacobian([4.0]), [[0.5], [0.5]])


def test_both_keep_every_promise():
    check_node(root_of(lambda x, u: u**3 + u - x), [1.0, 2.0])
    check_node(Equilibrium, np.linspace(-1, 1, LARGE), size=LARGE)


@BOTH_PATHS
def test_an_equilibrium_and_its_gradients_match_dense_algebra(backend, size):
    node = Equilibrium(size).build(dtype="float64")
    weight = node.state()["weight"]
    x, cotangent = np.random.default_rng(1).normal(size=(2, 3, size))
    u = np.stack([optimize.fsolve(lambda u, x=row: np.tanh(weight @ u + x) - u, 0 * row, xtol=1e-13) for row in x])
    slopes = 1 - u**2
    adjoint = np.linalg.solve((np.eye(size) - slopes[..., None] * weight).mT, cotangent[..., None])[..., 0]
    np.testing.assert_allclose(node(x), u, atol=1e-10)

    variable = backend.variable(x)
    _, gradients = backend.gradients(
        lambda: ops.sum(ops.multiply(node(variable), cotangent)), [variable, *node.parameters()]
    )
    np.testing.assert_allclose(ops.to_numpy(gradients[0]), adjoint * slopes, atol=1e-8)
    np.testing.assert_allclose(ops.to_numpy(gradients[1]), (adjoint * slopes).T @ u, atol=1e-8)
    assert node(x[:0]).shape == (0, size)


def test_the_jacobian_of_a_large_fixed_point(backend):
    node = fixed_point_of(lambda x, u: 0.5 * ops.flip(u) + x)
    expected = np.linalg.inv(np.eye(LARGE) - 0.5 * np.eye(LARGE)[::-1])
    np.testing.assert_allclose(node.jacobian(np.ones(LARGE)), expected, atol=1e-9)


def test_a_fixed_point_too_large_for_a_jacobian(backend):
    """That of 200,000 unknowns would take 320 GB."""
    x = np.linspace(-2, 2, 200_000)
    node = fixed_point_of(lambda x, u: x + 0.5 * ops.sin(u))
    u = node(x)
    np.testing.assert_allclose(u - 0.5 * np.sin(u), x, atol=1e-9)
    np.testing.assert_allclose(pull(backend, node, [x], 1.0)[0], 1 / (1 - 0.5 * np.cos(u)), rtol=1e-7)


@BOTH_PATHS
@pytest.mark.parametrize("step", [lambda x, u: u + x, lambda x, u: u + x * ops.exp(-u), lambda x, u: u**2 + x])
def test_an_iteration_with_no_fixed_point_is_never_ok(backend, size, step):
    assert fixed_point_of(step, max_iterations=150, on_failure="mask").solve(np.ones(size)).status == "not_converged"


def test_a_sample_that_runs_out_of_iterations_fails_alone(backend):
    node = Equilibrium(LARGE, max_iterations=4, on_failure="mask")
    x = np.stack([np.full(LARGE, 50.0), np.linspace(-1, 1, LARGE)])
    assert node.solve(x).status.tolist() == ["optimal", "not_converged"]
    node.on_failure = "raise"
    with pytest.raises(ks.SolveError, match="sample 1, it did not converge"):
        node(x)


@BOTH_PATHS
def test_it_finds_the_fixed_point_that_attracts_and_one_at_zero(backend, size):
    attracting = optimize.brentq(lambda u: np.tanh(2 * u) - u, 0.5, 1)
    node = fixed_point_of(lambda x, u: ops.tanh(x * u), lambda x: 0.05 * ops.ones_like(x))
    np.testing.assert_allclose(node(np.full(size, 2.0)), attracting, rtol=1e-9)
    np.testing.assert_allclose(node(np.full(size, 0.5)), 0, atol=1e-15)


def test_value_iteration_with_a_discount_near_one(backend):
    random = np.random.default_rng(0)
    transitions, rewards = random.dirichlet(np.full(LARGE, 0.05), (3, LARGE)), random.random((3, LARGE))
    node = fixed_point_of(
        lambda x, u: ops.max(ops.reshape(x, (3, LARGE)) + 0.999 * ops.sum(ops.multiply(transitions, u), -1), 0),
        lambda x: np.zeros(LARGE),
    )
    values = node(rewards.ravel())
    policy = (rewards + 0.999 * transitions @ values).argmax(axis=0), np.arange(LARGE)
    np.testing.assert_allclose(values, np.linalg.solve(np.eye(LARGE) - 0.999 * transitions[policy], rewards[policy]))


def test_value_iteration_on_a_long_chain(backend):
    states = np.arange(60)
    moves = np.eye(60)[np.clip([states - 1, states + 1], 0, 59)]
    rewards = np.random.default_rng(0).normal(size=(4, 2, 60))
    node = fixed_point_of(
        lambda x, u: ops.logsumexp(ops.reshape(x, (2, 60)) + 0.999 * ops.sum(ops.multiply(moves, u), -1), 0),
        lambda x: np.zeros(60),
    )
    values = node(rewards.reshape(4, -1))
    stepped = special.logsumexp(rewards + 0.999 * np.einsum("aij,bj->bai", moves, values), axis=1)
    np.testing.assert_allclose(values, stepped, rtol=1e-10)


def test_the_gradient_of_an_ill_conditioned_riccati_equation(backend):
    class Riccati(nodes.FixedPoint):
        input_ranks = (2, 2)

        def step(self, A, B, P):
            At, Bt = ops.matrix_transpose(A), ops.matrix_transpose(B)
            return ops.eye(7, A) + At @ P @ A - At @ P @ B @ (Bt @ P @ A) / (1 + Bt @ P @ B)

        def start(self, A, B):
            return np.eye(7)

    draws = [np.random.default_rng(seed) for seed in range(20)]
    As = np.stack([np.eye(7) + 0.1 * random.normal(size=(7, 7)) for random in draws])
    Bs = np.stack([0.3 * random.normal(size=(7, 1)) for random in draws])
    for A, B, gradient in zip(As, Bs, pull(backend, Riccati(), [As, Bs], 1.0)[0], strict=True):
        P = linalg.solve_discrete_are(A, B, np.eye(7), np.eye(1))
        closed_loop = A - B @ B.T @ P @ A / (1 + B.T @ P @ B)
        expected = 2 * P @ closed_loop @ linalg.solve_discrete_lyapunov(closed_loop, np.ones((7, 7)))
        np.testing.assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())


def test_a_derivative_that_does_not_exist_is_an_error(backend):
    node = fixed_point_of(lambda x, u: u + x, max_iterations=40)
    with pytest.raises(ks.SolveError, match="derivative of a FixedPoint did not converge"):
        pull(backend, node, [np.zeros(LARGE)], 1.0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (root_of(lambda x, u: ops.sum(u)), "each of the 3 unknowns"),
        (root_of(lambda x, u: u, lambda x: np.zeros(5000)), "A FixedPoint has no such limit"),
        (fixed_point_of(lambda x, u: u[:2]), "step must give the shapes"),
        (fixed_point_of(lambda x, u: u, lambda x: None), "start must give"),
    ],
)
def test_a_mistake_is_named(backend, node, message):
    with pytest.raises(ks.InputError, match=message):
        node(np.ones(3))
